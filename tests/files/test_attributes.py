"""Prices and attributes in items files, and prices in purchases files."""

from datetime import date
from decimal import Decimal

import click
import polars as pl
import pytest

from file_reading import get_item_fields, get_purchase_records, parse_flags, read_content, read_file
from hybridrec import Problem, Settings
from hybridrec.domain.catalogue import Catalogue, ItemRecord
from hybridrec.files.loading import load_files
from hybridrec.files.sending import build_complete_updates


def format_column(name, cells):
    """Return an items file with one quoted column `name`."""
    quoted_cells = (cell.replace('"', '""') for cell in cells)
    return f"item,{name}\n" + "".join(f'i{index},"{cell}"\n' for index, cell in enumerate(quoted_cells))


def read_item_values(directory, content, field_name, flags="", **options):
    rows = read_content(directory, content, flags, kind="items", **options)
    return [fields.get(field_name, "unset") for fields in get_item_fields(rows).values()]


def read_purchase_prices(directory, content, flags="", **options):
    records = get_purchase_records(read_content(directory, content, flags, **options))
    return [record.get("price") for record in records]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12.99", "5", "0"], [12.99, 5, 0]),
        (["£5", "£1,299.50"], [5, 1299.5]),
        (["12,99 €", "1.299 €", "1\u00a0299,50\u00a0€"], [12.99, 1299, 1299.5]),
        (["15.00 USD", "USD 7"], [15, 7]),
        (["R$ 9,90", "R$ 12,-"], [9.9, 12]),
        (["CHF 1\u2019299.50", "CHF 3.\u2013"], [1299.5, 3]),
        (["\uffe5\uff11\uff12\uff10", "80円"], [120, 80]),
        (["₹1,29,999.00"], [129_999]),
        (["5", "", "n/a", "call us", "-1", "10-20", "inf"], [5, *["unset"] * 6]),
    ],
)
def test_price_is_read_as_shops_write_it(tmp_path, cells, expected):
    assert read_item_values(tmp_path, format_column("Price", cells), "price") == expected


@pytest.mark.parametrize("cells", [["1,299", "40"], ["1.299 €", "40 €"]])
def test_ambiguous_price_is_left_out_with_a_warning_unless_its_column_is_named(tmp_path, cells):
    content = format_column("price", cells)
    rows = read_content(tmp_path, content, kind="items")
    assert get_item_fields(rows) == {"i0": {}, "i1": {}}
    assert "--decimal comma" in rows.report.warnings[0]
    with pytest.raises(Problem, match="--decimal"):
        read_content(tmp_path, content, "--column price=price", kind="items")
    flags = "--decimal point" if "," in cells[0] else "--decimal comma"
    assert read_item_values(tmp_path, content, "price", flags) == [1299, 40]


def test_several_currencies_get_a_warning(tmp_path):
    rows = read_content(tmp_path, format_column("price", ["$5", "€5"]), kind="items")
    assert rows.report.warnings == ["prices in '$', '€' are taken as one currency"]


def test_sale_price_without_a_period_replaces_the_price(tmp_path):
    content = (
        "SKU,Date sale price ends,Sale price,Regular price\na,,8,10\nb,,,10\nc,2020-01-01,8,10\nd,,0,9\n"
    )
    assert read_item_values(tmp_path, content, "price") == [8, 10, 10, 9]
    assert read_item_values(tmp_path, content, "price", "--column 'price=Regular price'") == [10, 10, 10, 9]


def test_variants_have_their_own_price_and_their_products_attributes(tmp_path):
    content = (
        "Handle,Vendor,Option1 Value,Variant SKU,Variant Price,Variant Compare At Price\n"
        "tee,Acme,S,tee-s,10.00,15.00\ntee,,M,tee-m,12.00,15.00\n"
    )
    flags = "--attribute vendor --attribute 'size=Option1 Value'"
    fields = get_item_fields(read_content(tmp_path, content, flags, kind="items"))["tee-m"]
    assert fields == {
        "parent": "tee",
        "group": "Acme",
        "price": 12,
        "attributes": {"vendor": "Acme", "size": "M"},
    }


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("user,item,Quantity,UnitPrice,Total\nu,a,3,2.5,99\n", "", [2.5]),
        ("user,item,Quantity,Line Total\nu,a,4,10\nu,b,-2,-6\nu,c,0,5\n", "", [2.5, 3, None]),
        ("user,item,Quantity,Total,Subtotal,Revenue\nu,a,4,10,10,10\n", "", [None]),
        ("user,item,Quantity,Umsatz,price\nu,a,4,10,7\n", "--column total=Umsatz", [2.5]),
        ("user,item,price,line_total\nu,a,4,4\n", "--column price=", [None]),
        ("user,item,type,price\nu,a,return,-4\nu,b,purchase,-4\n", "", [4, None]),
        ("order_id,user,item,price\n1,u,a,30\n1,u,b,\n", "", [None, None]),
        ("order_id,user,item,quantity,price\n1,u,a,3,2\n1,u,a,1,6\n2,u,a,1,5\n", "", [3, 5]),
        (
            [{"user": "u", "price": 30, "lines": [{"sku": "a", "price": 1.299}, {"sku": "b"}]}],
            "",
            [1.299, None],
        ),
    ],
)
def test_purchase_has_the_price_of_one_unit(tmp_path, content, flags, expected):
    assert read_purchase_prices(tmp_path, content, flags) == expected


def test_price_that_grows_with_the_quantity_is_a_line_total(tmp_path):
    content = "user,item,quantity,price\n" + "".join(f"u{n},a,{n},{2.5 * n}\n" for n in range(1, 8))
    assert read_purchase_prices(tmp_path, content) == [2.5] * 7
    assert read_purchase_prices(tmp_path, content, "--column price=price")[-1] == 17.5


@pytest.mark.parametrize(
    ("cells", "flag", "expected"),
    [
        (["4", "2,5", "n/a", "#REF!"], "x", [4, 2.5, "unset", "unset"]),
        (["01234", "90210"], "x", ["01234", "90210"]),
        (['="01234"'], "x", ["01234"]),
        (["90210"], "x:text", ["90210"]),
        (["+4930123456", "12345678901234567"], "x", ["+4930123456", "12345678901234567"]),
        (["38", "XL"], "x", ["38", "XL"]),
        (["38", "XL"], "x:number", [38, "unset"]),
        (["SKU123", "ABC7"], "x", ["SKU123", "ABC7"]),
        (["5'11", "1,2,3", "2026-01-02"], "x", ["5'11", "1,2,3", "2026-01-02"]),
        (["TRUE", "no", ""], "x", [True, False, "unset"]),
        (["1", "0"], "x", [1.0, 0.0]),
        (["1", "0"], "x:boolean", [True, False]),
        (["F", "F"], "x", ["F", "F"]),
        (["NA", "EU", "\\N"], "x", ["NA", "EU", "unset"]),
        (["north|south", "east"], "x", [["north", "south"], ["east"]]),
        (['["a", "b"]', "['c', 'd']", "[]"], "x", [["a", "b"], ["c", "d"], []]),
        (["Dolce &amp; Co", "Acme"], "x", ["Dolce &amp; Co", "Acme"]),
        (["soft; warm", "long " * 30 + "text"], "x", ["soft; warm", "long " * 30 + "text"]),
        (["a;b", "c"], "x", [["a", "b"], ["c"]]),
        (["a;b", *"cdefghijkl"], "x", ["a;b", *"cdefghijkl"]),
        (["red, blue"], "x", ["red, blue"]),
        (["red, blue"], "x:list", [["blue", "red"]]),
        (["ja", "nein"], "x --value attributes.x:ja=true --value attributes.x:nein=false", [True, False]),
    ],
)
def test_attribute_type_is_inferred_for_its_column(tmp_path, cells, flag, expected):
    objects = read_item_values(tmp_path, format_column("X", cells), "attributes", f"--attribute {flag}")
    values = [value if value == "unset" else value["x"] for value in objects]
    assert values == expected
    assert [type(value) is bool for value in values] == [type(value) is bool for value in expected]


def test_stray_text_among_numbers_gets_a_warning(tmp_path):
    rows = read_content(tmp_path, format_column("kg", ["2"] * 19 + ["ca. 3"]), "--attribute kg", kind="items")
    (warning,) = rows.report.warnings
    assert "text because of 'ca. 3': --attribute kg:number=kg" in warning


def test_json_lines_mean_what_their_messages_do(tmp_path):
    attributes = {"zip": "90210", "stock": 0, "status": "draft", "stores": ["north"], "color": None}
    records = [
        {"item": "a", "price": 1.299, "attributes": attributes | {"size": {"cm": 4}}},
        {"item": "b", "price": None, "attributes": None},
        {"item": "a", "attributes": {"vegan": True}},
        {"item": "c", "attributes": "red"},
    ]
    rows = read_content(tmp_path, records, kind="items")
    assert get_item_fields(rows) == {
        "a": {"price": 1.299, "attributes": attributes | {"vegan": True}},
        "b": {"price": None, "attributes": None},
        "c": {},
    }
    assert rows.report.dropped_counts.total() == 2


def test_parquet_keeps_its_types(tmp_path):
    columns = {"zip": "90210", "weight": Decimal("1.250"), "since": date(2026, 1, 2), "stores": ["north"]}
    pl.DataFrame([{"item": "a"} | columns]).write_parquet(tmp_path / "items.parquet")
    flags = " ".join(f"--attribute {name}" for name in columns)
    fields = get_item_fields(read_file(tmp_path / "items.parquet", flags, kind="items"))
    assert fields["a"]["attributes"] == columns | {"weight": 1.25, "since": "2026-01-02"}


def test_complete_file_clears_only_the_attributes_that_it_has(tmp_path):
    records = [{"item": "a", "attributes": {"color": "red"}, "size": 4}, {"item": "b"}]
    rows = read_content(tmp_path, records, "--attribute size", kind="items", complete=True)
    stored_record = ItemRecord(attributes={"color": "blue", "size": 5.0, "stock": 3.0})
    updates = build_complete_updates(rows, Catalogue().with_records({"b": stored_record}), [])
    assert [update.attributes for update in updates if update.item == "b"] == [
        {"color": None},
        {"size": None},
    ]


def test_attribute_flag_that_cannot_apply_is_an_error(tmp_path):
    with pytest.raises(Problem, match="no column 'colour' among"):
        read_content(tmp_path, "item,color\na,red\n", "--attribute colour", kind="items")
    with pytest.raises(Problem, match="for a file of items"):
        read_content(tmp_path, "user,item,color\nu,a,red\n", "--attribute color")
    with pytest.raises(click.BadParameter, match="is a field of an item"):
        parse_flags("--attribute price")


def test_offline_catalogue_has_prices_and_attributes(tmp_path):
    (tmp_path / "purchases.csv").write_text("user,item\nu,a\n")
    (tmp_path / "items.csv").write_text("item,price,color\na,$5,red\nb,,\n")
    options = parse_flags("--attribute color")
    files = load_files(Settings(), tmp_path / "purchases.csv", None, tmp_path / "items.csv", options)
    assert files.catalogue.records == {
        "a": ItemRecord(price=5, attributes={"color": "red"}),
        "b": ItemRecord(),
    }
