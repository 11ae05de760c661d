"""The one normalizer, for events from Kafka, source topics, HTTP, the client, replays and files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from hybridrec.domain.changes import RowChange
from hybridrec.domain.events import (
    EVENT_CLASSES,
    MAX_ATTRIBUTES_PER_UPDATE,
    TIMESTAMP_FIELDS,
    Event,
    InvalidEventError,
    ItemUpdate,
    Purchase,
    Tagging,
    to_invalid_event_error,
    validate_event_type,
    validate_record_size,
)
from hybridrec.domain.timestamps import encode_timestamp
from hybridrec.settings import InputKind, Settings

# An event means nothing, or its opposite, without these, as does a merge without `into`.
ESSENTIAL_FIELDS: dict[InputKind, tuple[str, ...]] = {
    "purchases": ("user", "item", "type"),
    "tags": ("item", "tag", "tags", "remove"),
    "items": ("item",),
}
FILTER_FIELDS = ("price", "attributes")  # an item exists even if these, its only fields, are invalid
TEXT_FIELDS = ("title", "group", "parent")  # in which "" is a value; elsewhere it is an omitted field
MAX_FORWARDED_UNKNOWN_FIELDS = 20
MAX_FIELD_NAME_LENGTH = 64
MAX_WARNINGS = 20


class NormalizedEvent(NamedTuple):
    """An event, and what was left out of it."""

    event: Event
    field_errors: list[InvalidEventError]  # one for each invalid optional field
    unknown_fields: list[str]


@dataclass
class RecordEvents:
    """The events of one Kafka record, and what was left out of them."""

    events: list[Event] = field(default_factory=list)
    row_changes: list[RowChange] = field(default_factory=list)  # of a Debezium source
    field_errors: list[InvalidEventError] = field(default_factory=list)
    unknown_fields: list[str] = field(default_factory=list)

    def list_all_events(self) -> list[Event]:
        """Return `events`, and those of `row_changes`."""
        return [*self.events, *(event for change in self.row_changes for event in change.events)]


def normalize_record(kind: InputKind, objects: Iterable[Any], settings: Settings) -> RecordEvents:
    """Return the events in the JSON `objects` of one record. Raise InvalidEventError if any is invalid."""
    result = RecordEvents()
    for fields in objects:
        event, field_errors, unknown_fields = normalize_event(kind, fields, settings)
        result.events.append(event)
        result.field_errors += field_errors
        result.unknown_fields += unknown_fields
    if len(result.events) > 1:
        result.events = merge_order_lines(result.events)
    return result


def normalize_event(kind: InputKind, fields: Any, settings: Settings) -> NormalizedEvent:
    """Return the event of `kind` in the JSON object `fields`, without its invalid optional fields.

    Raises:
        InvalidEventError: An essential field is missing or invalid, or an item update has no valid field.
    """
    if not isinstance(fields, Mapping):
        raise InvalidEventError("invalid", f"an event must be a JSON object, not `{type(fields).__name__}`")
    known_names = EVENT_CLASSES[kind].__struct_fields__
    unknown_fields = [str(name)[:MAX_FIELD_NAME_LENGTH] for name in fields if name not in known_names]
    present_fields = {
        name: value
        for name, value in fields.items()
        if name in known_names and (value != "" or name in TEXT_FIELDS)
    }
    field_errors: list[InvalidEventError] = []
    try:
        event = _convert_fields(kind, present_fields)
    except InvalidEventError:
        event, field_errors = _convert_valid_fields(kind, present_fields)
    if isinstance(event, Purchase):
        validate_event_type(event.type, settings)
    return NormalizedEvent(event, field_errors, unknown_fields)


def encode_event(event: Event, unknown_fields: Sequence[str] = ()) -> bytes:
    """Return a normalized `event` as a record that normalizes to an equal event, and is no dead letter.

    The names of `unknown_fields` are kept, without their values, for ingest to count. A tag event loses its
    user, since the tags topic is kept for ever.

    Raises:
        InvalidEventError: The record is too large.
    """
    fields = msgspec.to_builtins(event)
    for name in TIMESTAMP_FIELDS:
        if fields.get(name) is not None:
            fields[name] = encode_timestamp(fields[name])
    if isinstance(event, Tagging):
        fields.pop("user", None)
        fields.pop("id", None)
    if isinstance(event, ItemUpdate) and event.features:
        fields["checked"] = True
    value = msgspec.json.encode(dict.fromkeys(unknown_fields[:MAX_FORWARDED_UNKNOWN_FIELDS]) | fields)
    validate_record_size(value)
    return value


def encode_batch(kind: InputKind, batch: Iterable[Any], settings: Settings) -> tuple[list[bytes], list[str]]:
    """Normalize and encode a `batch` of JSON objects, all or none.

    Returns:
        The records, and up to MAX_WARNINGS messages about the fields that were left out.

    Raises:
        InvalidEventError: Names the first event that is invalid.
    """
    values = []
    warnings: dict[str, None] = {}  # an ordered set
    for index, fields in enumerate(batch):
        try:
            event, field_errors, unknown_fields = normalize_event(kind, fields, settings)
            values.append(encode_event(event, unknown_fields))
        except InvalidEventError as error:
            raise InvalidEventError(error.code, f"event {index}: {error}") from error
        warnings |= dict.fromkeys(f"event {index}: a field is ignored: {error}" for error in field_errors)
        warnings |= dict.fromkeys(f"the unknown field {name!r} is ignored" for name in unknown_fields)
    return values, list(warnings)[:MAX_WARNINGS]


def merge_order_lines(events: Sequence[Event]) -> list[Event]:
    """Return the `events` of one record, with purchases that have the same idempotency key added up.

    Two equal lines of one order would otherwise be taken for a resend. The first of them is modified.
    """
    merged = []
    first_lines: dict[tuple[object, ...], Purchase] = {}
    for event in events:
        if isinstance(event, Purchase) and event.id is not None and event.rating is None:
            is_negative = event.quantity is not None and event.quantity < 0
            key = (str(event.id), event.user, event.item, event.into, event.type or "purchase", is_negative)
            first_line = first_lines.setdefault(key, event)
            if first_line is not event:
                _add_order_line(first_line, event)
                continue
        merged.append(event)
    return merged


def _add_order_line(total: Purchase, line: Purchase) -> None:
    """Add the quantity of `line` to `total`, whose price becomes their revenue for each unit."""
    total_quantity = 1 if total.quantity is None else total.quantity
    line_quantity = 1 if line.quantity is None else line.quantity
    total.quantity = total_quantity + line_quantity
    if total.price != line.price and total.quantity:
        revenue = (total.price or 0) * total_quantity + (line.price or 0) * line_quantity
        total.price = revenue / total.quantity


def _convert_fields(kind: InputKind, fields: Mapping[str, Any]) -> Event:
    """Return the event with exactly these `fields`, or raise InvalidEventError."""
    try:
        return msgspec.convert(fields, EVENT_CLASSES[kind], strict=False)
    except ValueError as error:
        raise to_invalid_event_error(error) from None


def _convert_valid_fields(
    kind: InputKind, fields: Mapping[str, Any]
) -> tuple[Event, list[InvalidEventError]]:
    """Return the event without those optional `fields` that are invalid, and the error of each."""
    essential_fields = {name: value for name, value in fields.items() if name in ESSENTIAL_FIELDS[kind]}
    if fields.get("type") == "merge":
        essential_fields["into"] = fields.get("into")
    _convert_fields(kind, essential_fields)
    valid_fields = {}
    errors: dict[str, InvalidEventError] = {}
    attribute_errors: list[InvalidEventError] = []
    if isinstance(attributes := fields.get("attributes"), Mapping):
        valid_attributes, attribute_errors = _select_valid_attributes(attributes)
        fields = {**fields, "attributes": valid_attributes}
    for name, value in fields.items():
        try:
            _convert_fields(kind, essential_fields | {name: value})
            valid_fields[name] = value
        except InvalidEventError as error:
            errors[name] = error
    event = _convert_fields(kind, valid_fields)
    if isinstance(event, ItemUpdate) and not event.get_assigned_fields():
        for name, field_error in errors.items():
            if name not in FILTER_FIELDS:
                raise field_error
    return event, [*errors.values(), *attribute_errors]


def _select_valid_attributes(attributes: Mapping[str, Any]) -> tuple[dict[str, Any], list[InvalidEventError]]:
    """Return those of `attributes` that are valid, and the error of each other. Too many are all invalid."""
    if len(attributes) > MAX_ATTRIBUTES_PER_UPDATE:
        message = f"{len(attributes):,} attributes, where an update has at most {MAX_ATTRIBUTES_PER_UPDATE}"
        return {}, [InvalidEventError("invalid", message)]
    valid_attributes = {}
    errors = []
    for name, value in attributes.items():
        try:
            _convert_fields("items", {"item": 0, "attributes": {name: value}})
            valid_attributes[name] = value
        except InvalidEventError as error:
            label = repr(str(name)[:MAX_FIELD_NAME_LENGTH])
            errors.append(InvalidEventError(error.code, f"the attribute {label}: {error}"))
    return valid_attributes, errors
