"""Decoding of JSON records by source mappings. test_schemas.py has the formats with a registry."""

import json
import tomllib
from types import SimpleNamespace

import pytest

from hybridrec import Settings
from hybridrec.domain.events import MAX_RECORD_BYTES, InvalidEventError, Purchase
from hybridrec.domain.sources import RecordReader

ORDER_SOURCE = {
    "topic": "orders",
    "each": "lines",
    "where": {"status": ["paid", "refunded"]},
    "fields": {"user": "customer.id", "item": "lines.sku", "quantity": "lines.qty", "type": "status"},
    "values": {"type": {"refunded": "return", "*": "purchase"}},
}
PRODUCT_SOURCE = {
    "topic": "products",
    "kind": "items",
    "fields": {"item": "sku", "title": "name", "available": "in_stock"},
}
ORDER = {"status": "paid", "customer": {"id": 42}, "lines": [{"sku": "pot", "qty": 2}, {"sku": "cup"}]}


def make_record(value, key=None, timestamp=0):
    return SimpleNamespace(key=key, value=value, headers=(), timestamp=timestamp)


def read_events(source, record, kafka_timestamp_ms=0, key=None):
    """Return the events that `source` maps `record` to. A `record` of None is a tombstone."""
    reader = RecordReader(source.get("kind", "purchases"), Settings(sources=[source]))
    value = None if record is None else json.dumps(record).encode()
    return reader.read_events(source["topic"], make_record(value, key, kafka_timestamp_ms)).events


def test_each_array_element_becomes_an_event():
    assert read_events(ORDER_SOURCE, ORDER) == [
        Purchase(user="42", item="pot", quantity=2, type="purchase"),
        Purchase(user="42", item="cup", type="purchase"),
    ]


def test_exact_value_translation_precedes_the_wildcard():
    events = read_events(ORDER_SOURCE, ORDER | {"status": "refunded"})
    assert [event.type for event in events] == ["return", "return"]


@pytest.mark.parametrize("record", [None, ORDER | {"status": "draft"}, {"status": "draft"}])
def test_tombstone_or_filtered_record_has_no_events(record):
    assert read_events(ORDER_SOURCE, record) == []


def test_matching_record_without_the_array_is_invalid():
    with pytest.raises(InvalidEventError, match="no array at `lines`"):
        read_events(ORDER_SOURCE, {"status": "paid"})


def test_since_skips_records_by_kafka_timestamp():
    source = ORDER_SOURCE | {"since": "1970-01-01T00:00:10"}
    assert read_events(source, ORDER, kafka_timestamp_ms=9_999) == []
    assert len(read_events(source, ORDER, kafka_timestamp_ms=10_000)) == 2
    assert len(read_events(source, ORDER, kafka_timestamp_ms=-1)) == 2


def test_field_takes_the_first_path_that_has_a_value():
    source = {"topic": "rows", "fields": {"user": ["after.user", "before.user"], "item": "skus.1"}}
    record = {"after": None, "before": {"user": "ada"}, "skus": ["pot", "cup"]}
    assert read_events(source, record) == [Purchase(user="ada", item="cup")]


def test_absent_path_leaves_an_item_field_and_null_clears_it():
    (update,) = read_events(PRODUCT_SOURCE, {"sku": "pot", "name": None})
    assert update.get_assigned_fields() == {"title": None, "tombstone": None}


@pytest.mark.parametrize("key", [b"007", b'"007"', b'{"sku": "007"}', b'{"payload": {"sku": "007"}}'])
def test_tombstone_hides_the_item_in_its_key(key):
    (update,) = read_events(PRODUCT_SOURCE, None, key=key)
    assert update.item == "007"
    assert update.get_assigned_fields() == {"tombstone": True}


@pytest.mark.parametrize("customer", [None, {}, {"id": None}, {"id": ""}])
def test_wildcard_filter_skips_guest_orders(customer):
    source = ORDER_SOURCE | {"where": {"customer.id": "*"}}
    assert read_events(source, ORDER | {"customer": customer}) == []
    assert len(read_events(source, ORDER)) == 2


def test_equal_lines_of_one_order_add_up():
    source = ORDER_SOURCE | {"fields": ORDER_SOURCE["fields"] | {"id": "number"}}
    order = ORDER | {"number": 7, "lines": [{"sku": "pot"}, {"sku": "cup"}, {"sku": "pot", "qty": 2}]}
    assert [(event.item, event.quantity) for event in read_events(source, order)] == [
        ("pot", 3),
        ("cup", None),
    ]


def test_builtin_topic_needs_no_mapping():
    reader = RecordReader("purchases", Settings())
    events = reader.read_events("hybridrec.purchases", make_record(b'{"user": 1, "item": 2}')).events
    assert events == [Purchase(user="1", item="2")]


@pytest.mark.parametrize(
    ("topic", "value", "expected_code"),
    [
        ("hybridrec.purchases", None, "not-json"),
        ("hybridrec.purchases", b" " * (MAX_RECORD_BYTES + 1), "too-large"),
        ("hybridrec.purchases", b'{"user": 1, "item": 2, "type": "like"}', "unknown-type"),
        ("unmapped", b'{"user": 1, "item": 2}', "invalid"),
    ],
    ids=["tombstone", "too large", "unknown type", "unmapped topic"],
)
def test_invalid_record_raises_its_dead_letter_code(topic, value, expected_code):
    with pytest.raises(InvalidEventError) as raised:
        RecordReader("purchases", Settings()).read_events(topic, make_record(value))
    assert raised.value.code == expected_code


@pytest.mark.parametrize("single", ['attributes.sale = "offer.on"', '"attributes.sale" = "offer.on"'])
def test_attributes_are_mapped_as_an_object_and_singly(single):
    source = tomllib.loads(f"""
        topic = "products"
        kind = "items"
        values.attributes.sale = {{ Y = true, N = false }}
        fields = {{ item = "sku", price = "offer.price", {single} }}
    """)
    product = {"sku": "pot", "offer": {"price": "9.50", "on": "Y"}, "specs": {"size": 4, "sale": "no"}}
    (event,) = read_events(source, product)
    assert (event.price, event.attributes) == (9.5, {"sale": True})
    source["fields"] = {"item": "sku", "attributes": "specs", "attributes.sale": "offer.on"}
    assert read_events(source, product)[0].attributes == {"size": 4, "sale": True}
    assert read_events(source, {"sku": "pot"})[0].get_assigned_fields() == {"tombstone": None}
