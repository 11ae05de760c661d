"""Decoding Debezium's records into row changes."""

import json
from decimal import Decimal

import hypothesis
import pytest
from hypothesis import strategies as st

from debezium_records import LINE_SOURCE, START_TIME_MS, encode_change, make_envelope, make_line
from hybridrec import Problem, Settings
from hybridrec.domain.changes import InvalidRowError
from hybridrec.domain.events import DECODE_ERRORS, InvalidEventError, Purchase
from hybridrec.domain.sources import RecordReader
from hybridrec.settings import load_settings
from hybridrec_core.data.columns.timestamps import MAX_TIMESTAMP_MS, parse_timestamp_ms
from schema_registry import Registry, SourceRecord, serialize_avro

KEY = {"id": 1}
DECIMAL_TYPE = "org.apache.kafka.connect.data.Decimal"
PRODUCT_SOURCE = {
    "topic": "products",
    "kind": "items",
    "format": "debezium",
    "fields": {"item": "sku", "title": "name", "expires": "until"},
}
JSON_VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.sampled_from(["c", "d", "Kg==", "after", DECIMAL_TYPE, "io.debezium.time.Date"]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(st.sampled_from(["scale", "value", "fields", "field", "name"]), values)
    ),
    max_leaves=6,
)


def make_connect_schema(**columns):
    fields = [{"field": name} | definition for name, definition in columns.items()]
    return {"type": "struct", "fields": [{"field": name, "fields": fields} for name in ("before", "after")]}


def read_changes(source, record):
    reader = RecordReader(source.get("kind", "purchases"), Settings(sources=[source]))
    return reader.read_events(source["topic"], record).row_changes


def read_event(source, row, value_schema=None):
    (change,) = read_changes(source, encode_change(KEY, make_envelope("c", row), value_schema))
    (event,) = change.events
    return event


@pytest.mark.parametrize("has_schema", [True, False], ids=["schema", "no schema"])
@pytest.mark.parametrize(
    ("type_name", "value", "expected_time"),
    [
        ("Date", 20513, "2026-03-01"),
        ("Timestamp", 1772359200123, "2026-03-01T10:00:00.123"),
        ("MicroTimestamp", 1772359200123000, "2026-03-01T10:00:00.123"),
        ("NanoTimestamp", 1772359200123000000, "2026-03-01T10:00:00.123"),
        ("ZonedTimestamp", "2026-03-01T10:00:00.000000+02:00", "2026-03-01T08:00:00"),
        ("Date", 2932896, "9999-12-31"),
        ("Timestamp", MAX_TIMESTAMP_MS, "9999-12-31T23:59:59.999"),
        ("MicroTimestamp", MAX_TIMESTAMP_MS * 1000, "9999-12-31T23:59:59.999"),
        ("MicroTimestamp", 2**63 - 1, "9999-12-31T23:59:59.999"),
    ],
)
def test_temporal_types_are_converted(type_name, value, expected_time, has_schema):
    schema = make_connect_schema(until={"name": f"io.debezium.time.{type_name}"}) if has_schema else None
    event = read_event(PRODUCT_SOURCE, {"sku": "a", "until": value}, schema)
    assert event.expires == parse_timestamp_ms(expected_time)


@pytest.mark.parametrize(
    ("encoded", "scale", "expected_user"), [("Kg==", 0, "42"), ("EGg=", 2, "42"), ("AYag", 0, "100000")]
)
def test_decimals_are_converted_by_the_schema_or_the_setting(encoded, scale, expected_user):
    row = make_line(1, encoded, "a", qty={"scale": 1, "value": "5w=="})
    expected_event = Purchase(user=expected_user, item="a", quantity=-2.5)
    schema = make_connect_schema(customer={"name": DECIMAL_TYPE, "parameters": {"scale": str(scale)}})
    assert read_event(LINE_SOURCE, row, schema) == expected_event
    assert read_event(LINE_SOURCE | {"decimals": {"customer": scale}}, row) == expected_event


def test_base64_number_without_a_schema_is_rejected_with_the_remedy():
    row = make_line(1, "Kg==", "a")
    with pytest.raises(InvalidRowError, match=r"decimals = \{ customer = SCALE \}"):
        read_event(LINE_SOURCE, row)
    assert read_event(LINE_SOURCE, row, make_connect_schema(customer={"type": "string"})).user == "Kg=="


async def test_registry_framed_envelopes_are_converted():
    columns = {
        "customer": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        "sku": "string",
        "day": ["null", {"type": "int", "connect.name": "io.debezium.time.Date"}],
    }
    row_schema = {"type": "record", "name": "Value"}
    row_schema["fields"] = [{"name": name, "type": definition} for name, definition in columns.items()]
    members = {"before": ["null", row_schema], "after": ["null", "Value"], "op": "string"}
    avro_schema = {"type": "record", "name": "Envelope"}
    avro_schema["fields"] = [{"name": name, "type": definition} for name, definition in members.items()]
    key_schema = {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "int"}]}
    decimal = {"oneOf": [{"type": "null"}, {"title": DECIMAL_TYPE, "connect.parameters": {"scale": "2"}}]}
    json_schema = {
        "properties": {"after": {"oneOf": [{"type": "null"}, {"properties": {"customer": decimal}}]}}
    }
    source = {
        "topic": "t",
        "format": "debezium",
        "fields": {"user": "customer", "item": "sku", "timestamp": "day"},
    }

    with Registry() as registry:
        row = {"customer": Decimal("42.00"), "sku": "a", "day": 20513}
        avro_record = serialize_avro(registry, avro_schema, make_envelope("c", row))
        avro_record = avro_record._replace(key=serialize_avro(registry, key_schema, KEY).value)
        schema_id = registry.register_schema(
            "json", {"schema": json.dumps(json_schema), "schemaType": "JSON"}
        )["id"]
        json_record = encode_change(KEY, make_envelope("c", row | {"customer": "EGg="}))
        json_record = json_record._replace(value=schema_id.to_bytes(5) + json_record.value)
        reader = RecordReader("purchases", Settings(sources=[source], schema_registry=registry.url))
        await reader.fetch_schemas("t", [avro_record, json_record])
    (avro_change,) = reader.read_events("t", avro_record).row_changes
    assert avro_change.events == [Purchase(user="42", item="a", timestamp="2026-03-01")]
    (json_change,) = reader.read_events("t", json_record).row_changes
    assert (json_change.row_key, json_change.events) == (avro_change.row_key, avro_change.events)


def test_purchase_without_a_time_has_that_of_the_commit():
    record = encode_change(KEY, make_envelope("c", make_line(1, 7, "a")))
    (change,) = read_changes(LINE_SOURCE, record._replace(timestamp=START_TIME_MS + 60_000))
    assert change.event_time_ms == START_TIME_MS


def test_every_form_of_a_deletion_names_the_same_row():
    wrapped_key = {"schema": {"fields": [{"field": "id"}]}, "payload": KEY}
    records = [
        encode_change(KEY, make_envelope("d", before=make_line(1, 0, ""))),
        encode_change(KEY, make_envelope("d")),
        encode_change(wrapped_key, None),
        encode_change(wrapped_key, {"schema": None, "payload": None}),
    ]
    changes = [change for record in records for change in read_changes(LINE_SOURCE, record)]
    assert [(change.operation, change.row_key) for change in changes] == [("delete", b'[["id","1"]]')] * 4


def test_update_without_a_key_replaces_the_row_in_before():
    before = make_line(1, 7, "a")
    (creation,) = read_changes(LINE_SOURCE, encode_change(None, make_envelope("c", before)))
    deletion, update = read_changes(
        LINE_SOURCE, encode_change(None, make_envelope("u", make_line(1, 7, "b"), before))
    )
    assert (deletion.operation, deletion.row_key) == ("delete", creation.row_key)
    assert update.events[0].item == "b"


def test_json_column_gives_an_event_for_each_element():
    source = LINE_SOURCE | {"each": "lines", "fields": {"user": "customer", "item": "lines.sku"}}
    row = make_line(1, 7, None, lines='[{"sku": "a"}, {"sku": "b"}]')
    (change,) = read_changes(source, encode_change(KEY, make_envelope("c", row)))
    assert [event.item for event in change.events] == ["a", "b"]


def test_unavailable_column_keeps_an_item_field_and_never_becomes_an_id():
    unavailable = "__debezium_unavailable_value"
    assert "title" not in read_event(PRODUCT_SOURCE, {"sku": "a", "name": unavailable}).get_assigned_fields()
    with pytest.raises(InvalidEventError, match="REPLICA IDENTITY FULL"):
        read_event(LINE_SOURCE, make_line(1, 7, unavailable))


def test_flattened_row_is_rejected():
    with pytest.raises(InvalidEventError, match="not a Debezium envelope"):
        read_changes(LINE_SOURCE, encode_change(KEY, make_line(1, 7, "a")))


def test_sources_of_one_table_need_the_same_format():
    with pytest.raises(Problem, match="need the same `format`"):
        load_settings({"sources": [LINE_SOURCE, LINE_SOURCE | {"format": "json"}]})


@hypothesis.given(key=JSON_VALUES, schema=JSON_VALUES, column_schema=JSON_VALUES, customer=JSON_VALUES)
def test_arbitrary_record_gives_one_change_or_a_dead_letter(key, schema, column_schema, customer):
    envelope = make_envelope("c", make_line(1, customer, "a"))
    for value_schema in (schema, make_connect_schema(customer={"name": column_schema, "parameters": schema})):
        record = SourceRecord(encode_change(KEY, envelope, value_schema).value, json.dumps(key).encode())
        try:
            assert len(read_changes(LINE_SOURCE, record)) == 1
        except DECODE_ERRORS as error:
            assert str(error)


def test_line_of_no_units_has_no_event():
    record = encode_change(KEY, make_envelope("u", make_line(1, "ann", "pot", qty=0)))
    assert [change.events for change in read_changes(LINE_SOURCE, record)] == [[]]


def test_merge_is_an_event_that_outlives_its_row():
    fields = {"user": "visitor", "into": "customer", "type": "kind"}
    source = {"topic": "logins", "format": "debezium", "fields": fields, "values": {"type": {"*": "merge"}}}
    record = encode_change(KEY, make_envelope("c", {"visitor": "v", "customer": 7}))
    result = RecordReader("purchases", Settings(sources=[source])).read_events("logins", record)
    events = [(event.user, event.type, event.into, event.timestamp) for event in result.events]
    assert events == [("v", "merge", "7", START_TIME_MS)]
    assert [change.events for change in result.row_changes] == [[]]
