"""Prices, attributes, dismissals and merges in the normalizer."""

import msgspec
import pytest

from hybridrec.domain.events import MAX_ATTRIBUTES_PER_UPDATE, InvalidEventError
from hybridrec.domain.normalize import encode_event, normalize_event, normalize_record
from hybridrec.settings import Settings

SETTINGS = Settings()
INVALID_PRICES = ["£5", -1, {"amount": 5}, [5], True, "nan", "inf", 1e13]


@pytest.mark.parametrize(("price", "expected"), [(12, 12), ("12.99", 12.99), (0, 0)])
def test_price_is_a_number(price, expected):
    for kind, fields in [("purchases", {"user": "u", "item": "a"}), ("items", {"item": "a"})]:
        event, errors, _ = normalize_event(kind, fields | {"price": price}, SETTINGS)
        assert (event.price, errors) == (expected, [])


@pytest.mark.parametrize("field", [*({"price": price} for price in INVALID_PRICES), {"into": "v"}])
def test_purchase_counts_without_an_invalid_field(field):
    event, errors, _ = normalize_event("purchases", {"user": "u", "item": "a"} | field, SETTINGS)
    assert msgspec.to_builtins(event) == {"user": "u", "item": "a"}
    assert [next(iter(field)) in str(error) for error in errors] == [True]


@pytest.mark.parametrize("field", [{"price": "£5"}, {"attributes": "red"}, {"attributes": [{"a": 1}]}])
def test_item_exists_although_its_only_field_is_invalid(field):
    event, errors, _ = normalize_event("items", {"item": "a"} | field, SETTINGS)
    assert (event.item, event.get_assigned_fields(), len(errors)) == ("a", {}, 1)


def test_attributes_keep_their_types_through_encoding():
    attributes = {"zip": "01234", "size": 42, "vegan": False, "stores": ["b", 7, "b"], "a": None, "b": ""}
    event, errors, _ = normalize_event("items", {"item": "a", "attributes": attributes}, SETTINGS)
    assert event.attributes == attributes | {"stores": ["7", "b"], "b": None}
    assert event.attributes["vegan"] is False
    assert normalize_event("items", msgspec.json.decode(encode_event(event)), SETTINGS) == (event, errors, [])


@pytest.mark.parametrize(
    ("name", "value"),
    [("size", {"cm": 4}), ("text", "x" * 1025), ("n", float("nan")), ("price", 3), ("$eq", 1), ("", 1)],
)
def test_invalid_attribute_is_left_out_alone(name, value):
    fields = {"item": "a", "attributes": {"color": "red", name: value}}
    event, (error,), _ = normalize_event("items", fields, SETTINGS)
    assert event.attributes == {"color": "red"}
    assert str(error).startswith(f"the attribute {name!r}")


def test_too_many_attributes_are_left_out():
    attributes = {f"a{index}": 1 for index in range(MAX_ATTRIBUTES_PER_UPDATE + 1)}
    event, (error,), _ = normalize_event("items", {"item": "a", "attributes": attributes}, SETTINGS)
    assert not event.attributes
    assert "at most 200" in str(error)


def test_merge_keeps_into_beside_an_invalid_field():
    fields = {"user": 1, "type": "merge", "into": 2, "timestamp": "never"}
    event, errors, _ = normalize_event("purchases", fields, SETTINGS)
    assert (event.user, event.into, event.item, len(errors)) == ("1", "2", None, 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "merge"}, "needs `into`"),
        ({"type": "merge", "into": "", "item": "a"}, "needs `into`"),
        ({"type": "merge", "into": "v", "item": "a"}, "has no `item`"),
        ({"type": "merge", "into": {}}, r"\$.into"),
        ({"type": "dismiss"}, "`item`"),
    ],
)
def test_incomplete_merge_or_dismissal_is_refused(fields, message):
    with pytest.raises(InvalidEventError, match=message):
        normalize_event("purchases", {"user": "u"} | fields, SETTINGS)


def test_equal_order_lines_keep_their_revenue():
    line = {"user": "u", "item": "a", "id": "order"}
    lines = [line | {"quantity": 3, "price": 2}, line | {"price": 6}]
    (event,) = normalize_record("purchases", lines, SETTINGS).events
    assert (event.quantity, event.price) == (4, 3)


@pytest.mark.parametrize("name", ["dismiss", "merge"])
def test_builtin_type_has_no_weight(name):
    with pytest.raises(ValueError, match=f"{name} has no weight to set.*another name"):
        Settings(weights={name: 0.5})
