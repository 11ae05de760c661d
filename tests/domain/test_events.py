"""Validation, normalization and encoding of input events."""

import json

import pytest

from hybridrec import Settings
from hybridrec.domain import events
from hybridrec.domain.events import InvalidEventError
from hybridrec.domain.normalize import encode_batch, encode_event, normalize_event
from hybridrec_core.data.columns.timestamps import MAX_TIMESTAMP_MS, parse_timestamp_ms

SETTINGS = Settings()


def decode_event(kind, **fields):
    return normalize_event(kind, fields, SETTINGS).event


@pytest.mark.parametrize(
    "timestamp",
    [
        "2023-11-14T22:13:20Z",
        "2023-11-14 22:13:20",
        "2023-11-15T00:13:20+02:00",
        "20231114T221320Z",
        "2023-11-14 22:13:20 UTC",
        "20231114221320",
        20231114221320,
        1700000000,
        1.7e9,
        "1700000000",
        1700000000000,
        17 * 10**14,
        17 * 10**17,
    ],
)
def test_timestamp_formats_and_units_parse_to_epoch_ms(timestamp):
    assert parse_timestamp_ms(timestamp) == 1_700_000_000_000


def test_eight_digit_string_is_a_date():
    assert parse_timestamp_ms("20231114") == parse_timestamp_ms("2023-11-14")


@pytest.mark.parametrize("timestamp", ["", "soon", -1, 10**400, float("nan"), "1969-01-01", "²"])
def test_invalid_timestamp_is_rejected(timestamp):
    with pytest.raises(ValueError, match="is not a time"):
        parse_timestamp_ms(timestamp)


def test_purchase_has_string_ids_and_a_millisecond_timestamp():
    purchase = decode_event("purchases", user=42, item=7, timestamp=1_700_000_000, unknown_field=1)
    assert purchase == events.Purchase(user="42", item="7", timestamp=1_700_000_000_000)


def test_erasure_needs_no_item():
    assert decode_event("purchases", user="ada", type="forget").item is None


def test_tagging_merges_tag_into_tags():
    tagging = decode_event("tags", item=7, tag="tea", tags=[1, "pot"])
    assert tagging.item == "7"
    assert tagging.tag is None
    assert tagging.tags == ["tea", "1", "pot"]


def test_item_update_distinguishes_null_from_omitted_fields():
    update = decode_event(
        "items", item="pot", title=None, categories="tea", tags=["b", "a", "b"], timestamp=1
    )
    assert update.get_assigned_fields() == {"title": None, "categories": ["tea"], "tags": ["a", "b"]}


@pytest.mark.parametrize(
    ("kind", "fields", "expected_code"),
    [
        ("purchases", [], "invalid"),
        ("purchases", {"user": "ada"}, "invalid"),
        ("purchases", {"user": "", "item": "pot"}, "invalid"),
        ("purchases", {"user": "x" * (events.MAX_ID_LENGTH + 1), "item": "pot"}, "invalid"),
        ("purchases", {"user": "ada", "item": "pot", "type": ["view"]}, "invalid"),
        ("purchases", {"user": "ada", "item": "pot", "type": "like"}, "unknown-type"),
        ("tags", {"item": "pot"}, "invalid"),
        ("tags", {"item": "pot", "tag": "tea", "remove": "perhaps"}, "invalid"),
        ("items", {"item": "pot", "launches": -1}, "bad-timestamp"),
    ],
)
def test_event_without_a_valid_essential_field_is_rejected(kind, fields, expected_code):
    with pytest.raises(InvalidEventError) as raised:
        normalize_event(kind, fields, SETTINGS)
    assert raised.value.code == expected_code


@pytest.mark.parametrize(
    ("kind", "valid_fields", "invalid_field", "expected_code"),
    [
        ("purchases", {"user": "ada", "item": "pot", "rating": 5}, {"quantity": 1e10}, "invalid"),
        ("purchases", {"user": "ada", "item": "pot", "quantity": 2}, {"timestamp": "soon"}, "bad-timestamp"),
        ("purchases", {"user": "ada", "type": "forget"}, {"id": [1]}, "invalid"),
        ("items", {"item": "pot", "available": False}, {"categories": ["x" * 257]}, "invalid"),
        ("items", {"item": "pot", "available": False}, {"features": "a teapot"}, "invalid"),
    ],
)
def test_invalid_optional_field_is_reported_and_the_rest_applies(
    kind, valid_fields, invalid_field, expected_code
):
    event, (error,), _ = normalize_event(kind, valid_fields | invalid_field, SETTINGS)
    assert event == decode_event(kind, **valid_fields)
    assert error.code == expected_code
    assert min(invalid_field) in str(error)


def test_blank_field_is_omitted_without_an_error():
    fields = {"user": "ada", "item": "pot", "timestamp": "", "quantity": "", "type": "", "id": ""}
    assert normalize_event("purchases", fields, SETTINGS) == (events.Purchase("ada", "pot"), [], [])


def test_erasure_with_a_bare_date_covers_that_day():
    erasure = decode_event("purchases", user="ada", type="forget", timestamp="2026-03-01")
    assert erasure.timestamp == parse_timestamp_ms("2026-03-01T23:59:59.999")


@pytest.mark.parametrize(
    "timestamp",
    ["1970-01-01", "1970-01-02T00:00:00.5Z", "1972-06-01", "2026-01-01", "2612-01-01", "9999-12-31"],
)
def test_encoded_event_normalizes_to_an_equal_event(timestamp):
    update = decode_event("items", item="pot", group=None, launches=timestamp, expires=timestamp)
    assert update.expires == parse_timestamp_ms(timestamp)
    assert decode_event("items", **json.loads(encode_event(update))) == update


def test_end_of_the_year_9999_is_valid_in_any_zone():
    assert parse_timestamp_ms("9999-12-31T23:59:59-08:00") == MAX_TIMESTAMP_MS


def test_encoded_tag_event_has_its_idempotency_key_and_no_user():
    event = decode_event("tags", item="pot", tag="tea", id=1, user="ada")
    value = encode_event(event)
    assert b"ada" not in value
    assert decode_event("tags", **json.loads(value)).vote_key == event.vote_key
    assert decode_event("tags", item="pot", tag="tea", id=1, user="bo").vote_key != event.vote_key


def test_batch_keeps_the_names_of_unknown_fields_and_warns():
    (value,), warnings = encode_batch("items", [{"item": "pot", "availible": False}], SETTINGS)
    assert json.loads(value) == {"item": "pot", "availible": None}
    assert warnings == ["the unknown field 'availible' is ignored"]


def test_custom_event_type_needs_a_weight():
    fields = {"user": "ada", "item": "pot", "type": "like"}
    assert normalize_event("purchases", fields, Settings(weights={"like": 0.3})).event.type == "like"
    with pytest.raises(InvalidEventError, match="`weights` setting"):
        normalize_event("purchases", fields, SETTINGS)
