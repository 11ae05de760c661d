"""An items file gives each item its availability, its parent and its content."""

import json

import pytest

from file_reading import get_item_fields, read_content
from hybridrec import Problem
from hybridrec.domain.catalogue import Catalogue, ItemRecord
from hybridrec.domain.normalize import encode_event


def read_items(directory, content, flags="", **options):
    return get_item_fields(read_content(directory, content, flags, kind="items", **options))


def make_csv(column_name, values):
    rows = (f"i{index},{value}\n" for index, value in enumerate(values.split(",")))
    return f"sku,{column_name}\n{''.join(rows)}"


@pytest.mark.parametrize(
    ("column_name", "values", "expected_states"),
    [
        (
            "availability",
            "in_stock,Out of stock,backorder,https://schema.org/SoldOut",
            [True, False, True, False],
        ),
        ("in_stock", "2,0,yes,-3,perhaps", [True, False, True, False, None]),
        ("Inventory Qty", "12,0,", [True, False, None]),
        ("Published", "1,0,-1", [True, False, False]),
        ("Status", "active,draft,archived", [True, False, False]),
        ("IsHidden", "false,true", [True, False]),
        ("discontinued", "0,1", [True, False]),
        ("not_available", "0,1", [True, False]),
        ("deleted_at", ",2026-03-01", [True, False]),
        ("Allow Purchases?", "Y,N", [True, False]),
        ("note", "in stock,sold out", [True, False]),
        ("Tax status", "taxable,none", [None, None]),
        ("Attribute 1 visible", "1,0", [None, None]),
        ("Low stock amount", "0,5", [None, None]),
        ("published", "1999,2004", [None, None]),
        ("quantity", "500 g,1 l", [None, None]),
    ],
)
def test_availability_is_read_from_any_column_that_decides_it(tmp_path, column_name, values, expected_states):
    items = read_items(tmp_path, make_csv(column_name, values))
    assert [fields.get("available") for fields in items.values()] == expected_states


@pytest.mark.parametrize(
    ("column_name", "values", "flags"),
    [
        ("status", "active,retired", "--value status:retired=false"),
        (
            "availability",
            "auf Lager,vergriffen",
            "--value available:vergriffen=false --value available:*=true",
        ),
        ("Lagerbestand", "4,0", "--column available=Lagerbestand"),
    ],
)
def test_unclear_availability_stops_until_flags_settle_it(tmp_path, column_name, values, flags):
    text = make_csv(column_name, values)
    with pytest.raises(Problem, match=f"'{column_name}'.* --value "):
        read_items(tmp_path, text)
    assert read_items(tmp_path, text, flags) == {"i0": {"available": True}, "i1": {"available": False}}


def test_item_is_in_stock_if_any_location_has_it(tmp_path):
    assert read_items(tmp_path, "sku,depot,stock\na,north,3\na,south,0\n") == {"a": {"available": True}}


@pytest.mark.parametrize(
    ("text", "expected_parents"),
    [
        ("sku,parent_id\na,0\nb,NULL\nc,\nd,d\ne,a\n", [None, None, None, None, "a"]),
        ("sku,parent_id\n0,\n1,0\n", [None, "0"]),
        ("sku,parent_id\n0,0\n1,0\n", [None, None]),
        ("id,sku,parent\n4,a,\n5,b,id:4\n6,c,4\n7,d,a\n", [None, "a", "a", "a"]),
    ],
)
def test_parent_is_an_item_id_or_is_cleared(tmp_path, text, expected_parents):
    assert [fields["parent"] for fields in read_items(tmp_path, text).values()] == expected_parents


@pytest.mark.parametrize(
    ("column_name", "cell", "expected_names"),
    [
        ("Categories", r"Home > Pans, Pots\, large", ["Home > Pans", "Pots, large"]),
        ("category", "Food, Drink", ["Food, Drink"]),
        ("genres", "Crime, True|Drama", ["Crime, True", "Drama"]),
        ("class:token_seq", "Comedy Drama", ["Comedy", "Drama"]),
    ],
)
def test_categories_are_split(tmp_path, column_name, cell, expected_names):
    assert read_items(tmp_path, f'sku,{column_name}\na,"{cell}"\n') == {"a": {"categories": expected_names}}


def test_invalid_field_is_dropped_and_the_rest_of_its_item_applies(tmp_path):
    records = [
        {"item": "a", "features": ["Oven safe"], "available": False},
        {"item": "b", "categories": ["x" * 300], "expires": "someday", "title": "Pan"},
    ]
    rows = read_content(tmp_path, records, kind="items")
    assert get_item_fields(rows) == {"a": {"available": False}, "b": {"title": "Pan"}}
    assert rows.report.dropped_counts.total() == 3


def test_vector_of_an_unusual_length_is_reported(tmp_path):
    rows = read_content(tmp_path, "item,features\na,1\nb,1 2\nc,3 4\n", kind="items")
    assert rows.report.dropped_counts == {"features that are not 2 numbers": 1}


def test_product_with_a_handle_follows_the_stock_of_its_variants(tmp_path):
    header = "Handle,Variant SKU,Variant Inventory Tracker,Variant Inventory Qty,Image Src\n"
    records = {}
    for lines, expected_ids in (
        ("bag,,shopify,0,1.jpg\nbag,,,,2.jpg\n", {"bag"}),
        ("bag,bag-1,shopify,9,1.jpg\nbag,,,,2.jpg\n", set()),
        ("bag,bag-1,shopify,0,1.jpg\nbag,,,,2.jpg\n", {"bag"}),
    ):
        for item_id, fields in read_items(tmp_path, header + lines).items():
            records[item_id] = records.get(item_id, {}) | fields
        catalogue = Catalogue().with_records({key: ItemRecord(**fields) for key, fields in records.items()})
        assert catalogue.products.keys() & catalogue.find_ineligible(0) == expected_ids


def test_null_clears_a_field_and_an_absent_key_does_not(tmp_path):
    records = [{"item": "a", "title": None, "parent": "p"}, {"item": "b"}]
    assert read_items(tmp_path, records) == {"a": {"title": None, "parent": "p"}, "b": {}}


def test_complete_file_clears_empty_cells_but_not_unreadable_ones(tmp_path):
    items = read_items(tmp_path, "sku,available\na,\nb,perhaps\nc,no\n", complete=True)
    assert items == {"a": {"available": None}, "b": {}, "c": {"available": False}}


@pytest.mark.parametrize("cell", ["9999-12-31", "12/31/9999", "2958465"])
def test_far_expiry_survives_encoding(tmp_path, cell):
    update = read_content(tmp_path, f"sku,expires\na,{cell}\n", kind="items").item_updates[0]
    assert json.loads(encode_event(update))["expires"].startswith("9999-12-31T00:00")
