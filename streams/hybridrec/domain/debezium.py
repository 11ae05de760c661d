"""Reading row changes from Debezium's records: change-event envelopes and tombstones."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from hybridrec.domain import column_types
from hybridrec.domain.changes import InvalidRowError, Operation, RowChange
from hybridrec.domain.column_types import ColumnType
from hybridrec.domain.events import TIMESTAMP_FIELDS, InvalidEventError, Purchase, normalize_id
from hybridrec.domain.mapping import FieldMapping, format_value
from hybridrec.domain.normalize import RecordEvents, normalize_record
from hybridrec.domain.payloads import Payload, PayloadDecoder, Record
from hybridrec.domain.timestamps import MAX_PLAIN_EPOCH_MS, encode_timestamp
from hybridrec.settings import Settings, Source

# PostgreSQL leaves a large (TOASTed) value out of an update that does not change it.
UNAVAILABLE_VALUES = ("__debezium_unavailable_value", "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==")
OPERATIONS: dict[str, Operation] = {
    "c": "create",
    "r": "update",
    "u": "update",
    "d": "delete",
    "t": "truncate",
}
IRREVERSIBLE_TYPES = ("forget", "merge")  # deleting their row undoes nothing
MALFORMED_ERRORS = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError)

type _EpochMs = Annotated[int, msgspec.Meta(ge=0, lt=MAX_PLAIN_EPOCH_MS)]


class _SourceInfo(msgspec.Struct):
    ts_ms: _EpochMs | None = None  # when the database made the change, or when a snapshot began


class _Envelope(msgspec.Struct):
    op: Literal["c", "r", "u", "d", "t", "m"]
    before: dict[str, Any] | None = None
    after: dict[str, Any] | None = None
    source: _SourceInfo | None = None
    ts_ms: _EpochMs | None = None  # when the connector read the change
    ts_us: Annotated[int, msgspec.Meta(ge=0, lt=1000 * MAX_PLAIN_EPOCH_MS)] | None = None


class _TypedContent(NamedTuple):
    """A key or an envelope, and the types of its columns. They are None if the record has no schema."""

    content: Any
    types: Mapping[str, ColumnType] | None


class TableReader:
    """Reads one table's topic for events of one kind. A row's events are those of all its `sources`."""

    def __init__(self, sources: Sequence[Source], decoder: PayloadDecoder, settings: Settings) -> None:
        self._topic = sources[0].topic
        self._kind = sources[0].kind
        self._mappers = [_RowMapper(source) for source in sources]
        self._decoder = decoder
        self._settings = settings

    def read_changes(self, record: Record) -> RecordEvents:
        """Return the `row_changes` of `record`. A `forget` or a `merge` is among the `events` instead.

        Raises:
            InvalidRowError: The row's new state cannot be mapped.
            InvalidEventError: The record is not one of Debezium's. This may be any of DECODE_ERRORS.
        """
        key = _unwrap_payload(self._decoder.decode_key(record), None)
        has_key = key.content not in (None, "", {})
        deletion = RowChange(
            topic=self._topic,
            partition=record.partition,
            offset=record.offset,
            operation="delete",
            row_key=_build_row_key(key.content),
        )
        value = None if record.value is None else _unwrap_payload(self._decoder.decode_value(record), "after")
        if value is None or value.content is None:
            return RecordEvents(row_changes=[self._add_deleted_item(deletion, key)] if has_key else [])
        envelope = _parse_envelope(value.content)
        if envelope.op == "m":  # a logical decoding message, which changes no row
            return RecordEvents()
        capture_time_us = envelope.ts_us or 1000 * (envelope.ts_ms or max(record.timestamp, 0))
        deletion = replace(deletion, capture_time_us=capture_time_us)
        if envelope.op == "t":
            return RecordEvents(row_changes=[replace(deletion, operation="truncate", row_key=b"")])
        if envelope.op == "d" and has_key:
            return RecordEvents(row_changes=[self._add_deleted_item(deletion, key)])

        change = replace(deletion, operation=OPERATIONS[envelope.op])
        earlier_changes = []
        if not has_key:  # a table without a primary key: a row is identified by all its columns
            if envelope.op in ("u", "d"):
                if not envelope.before:
                    raise InvalidEventError(
                        "invalid", "it has neither a key nor `before`, to identify its row"
                    )
                earlier_changes.append(replace(deletion, row_key=_build_row_key(envelope.before)))
            if envelope.op == "d":
                return RecordEvents(row_changes=earlier_changes)
            change = replace(change, row_key=_build_row_key(envelope.after))
            earlier_changes = [earlier for earlier in earlier_changes if earlier.row_key != change.row_key]
        row = self._get_available_columns(envelope)
        change = replace(change, is_partial=row.keys() != (envelope.after or {}).keys())
        try:
            objects = [fields for mapper in self._mappers for fields in mapper.map_row(row, value.types)]
            result = normalize_record(self._kind, objects, self._settings)
        except InvalidEventError as error:
            raise InvalidRowError(error, [*earlier_changes, change]) from error
        result.row_changes = [*earlier_changes, _move_events(result, change, envelope, record.timestamp)]
        return result

    def _get_available_columns(self, envelope: _Envelope) -> dict[str, Any]:
        """Return the new row without the columns that an update left out, unless `before` has them."""
        if envelope.after is None:
            raise InvalidEventError("invalid", f"its operation `{envelope.op}` has no row at `after`")
        row = dict(envelope.after)
        for column, value in envelope.after.items():
            if not _is_unavailable(value):
                continue
            row[column] = (envelope.before or {}).get(column)
            if row[column] and not _is_unavailable(row[column]):
                continue
            del row[column]
            if any(column in mapper.required_columns for mapper in self._mappers):
                message = (
                    f"the update lacks the large column `{column}`: set REPLICA IDENTITY FULL on the table"
                )
                raise InvalidEventError("invalid", message)
        return row

    def _add_deleted_item(self, deletion: RowChange, key: _TypedContent) -> RowChange:
        """Return `deletion` with the item that `key` names, which is hidden even if no row was read."""
        if self._kind == "items" and isinstance(key.content, dict) and len(key.content) == 1:
            for mapper in self._mappers:
                if item_id := mapper.find_item_id(key):
                    return replace(deletion, deleted_item=item_id)
        return deletion


class _RowMapper:
    """Applies one source's mapping to rows, after converting the columns that it uses.

    Attributes:
        required_columns: Those without which a row's events are unknown. An item keeps an omitted field.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._mapping = FieldMapping(
            fields=source.fields, each=source.each, values=source.values, where=source.where
        )
        array_paths = [source.each] if source.each else []
        field_paths = [path for name in source.fields for path in self._mapping.get_paths(name)]
        paths = [*array_paths, *source.where, *field_paths]
        self._columns = {*paths, *map(_get_column, paths)}
        self._json_columns = {_get_column(path) for path in paths if "." in path or path in array_paths}
        self._json_columns.update(self._mapping.get_paths("attributes"))
        self._has_attributes = any(_get_column(name) == "attributes" for name in source.fields)
        item_paths = [*array_paths, *source.where, *self._mapping.get_paths("item")]
        self.required_columns = set(map(_get_column, item_paths if source.kind == "items" else paths))

    def map_row(self, row: Mapping[str, Any], types: Mapping[str, ColumnType] | None) -> list[dict[str, Any]]:
        """Return the fields of each event in `row`, or raise InvalidEventError."""
        columns = {
            name: self._convert_column(name, row[name], types) for name in self._columns if name in row
        }
        objects = self._mapping.map_record(columns)
        for fields in objects:
            for name in TIMESTAMP_FIELDS:
                if name in fields:
                    fields[name] = column_types.convert_untyped_time(fields[name])
            if self._source.kind == "items":
                fields["tombstone"] = None
            if self._has_attributes and not fields.get("attributes"):
                fields["attributes"] = {}  # a NULL clears this row's attributes, and not another table's
        return objects

    def find_item_id(self, key: _TypedContent) -> str | None:
        """Return the item id in a `key` of one column, or None if that column is not the item's."""
        ((column, value),) = key.content.items()
        if (
            self._source.each
            or "item" in self._source.values
            or column not in self._mapping.get_paths("item")[:1]
        ):
            return None
        item_id = self._convert_column(column, value, key.types)
        return normalize_id(item_id) if isinstance(item_id, str | int) else None

    def _convert_column(self, name: str, value: Any, types: Mapping[str, ColumnType] | None) -> Any:
        """Return the `value` of the column `name` by its type, or raise InvalidEventError."""
        if types is not None and name in types:
            column_type = types[name]
        elif name in self._source.decimals:
            column_type = ColumnType(column_types.DECIMAL_TYPE, self._source.decimals[name])
        elif types is None and column_types.is_encoded_decimal(value):
            remedy = f"add `decimals = {{ {name} = SCALE }}` to the source"
            raise InvalidEventError("invalid", f"`{name}` holds {value!r}, a decimal in base64: {remedy}")
        else:
            column_type = ColumnType()
        try:
            value = column_types.convert_value(value, column_type)
        except MALFORMED_ERRORS as error:
            raise InvalidEventError("invalid", f"the column `{name}` is not of its type: {error}") from error
        if name in self._json_columns and isinstance(value, str):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(value)
        return value


def _get_column(path: str) -> str:
    return path.partition(".")[0]


def _is_unavailable(value: Any) -> bool:
    return (value[0] if isinstance(value, list) and len(value) == 1 else value) in UNAVAILABLE_VALUES


def _unwrap_payload(payload: Payload, member: str | None) -> _TypedContent:
    """Return `payload` without the JSON converter's wrapper, and the types in it or in its `member`."""
    content, schema = payload
    try:
        if schema and schema.schema_type == "AVRO":
            return _TypedContent(content, column_types.find_avro_types(schema.definition, member))
        if schema:
            return _TypedContent(content, column_types.find_json_schema_types(schema.definition, member))
        if not isinstance(content, dict) or content.keys() - {"schema"} != {"payload"}:
            return _TypedContent(content, None)
        has_types = content.get("schema") and "fields" in content["schema"]
        types = column_types.find_connect_types(content["schema"], member) if has_types else None
        return _TypedContent(content["payload"], types)
    except MALFORMED_ERRORS as error:
        raise InvalidEventError("invalid", f"its schema is not one of Debezium's: {error!r}") from error


def _parse_envelope(content: Any) -> _Envelope:
    try:
        return msgspec.convert(content, _Envelope)
    except msgspec.ValidationError as error:
        remedy = "Flattened rows need another `format`"
        raise InvalidEventError("invalid", f"it is not a Debezium envelope: {error}. {remedy}") from None


def _build_row_key(key: Any) -> bytes:
    """Return `key` in a stored format, which neither the source's settings nor column order affect."""
    if isinstance(key, dict):
        key = sorted((name, format_value(value)) for name, value in key.items() if value is not None)
    return msgspec.json.encode(key)


def _follows_row(event: Purchase) -> bool:
    """Return whether `event` is stored for as long as its row is. An order line of no units is not."""
    is_empty_line = event.quantity == 0 and event.rating is None and event.type in (None, "purchase")
    return not is_empty_line and event.type not in IRREVERSIBLE_TYPES


def _move_events(
    result: RecordEvents, change: RowChange, envelope: _Envelope, kafka_time_ms: int
) -> RowChange:
    """Return `change` with the events of `result` and their time. IRREVERSIBLE_TYPES stay there."""
    received_ms = kafka_time_ms if kafka_time_ms > 0 else time.time_ns() // 10**6
    commit_time_ms = (envelope.source and envelope.source.ts_ms) or envelope.ts_ms or received_ms
    purchases = [event for event in result.events if isinstance(event, Purchase)]
    stated_times_ms = [int(event.timestamp) for event in purchases if event.timestamp is not None]
    events = [event for event in result.events if not isinstance(event, Purchase) or _follows_row(event)]
    result.events = [
        Purchase(
            user=event.user,
            type=event.type,
            into=event.into,
            timestamp=encode_timestamp(int(event.timestamp or commit_time_ms)),
            id=event.id or xxh3_64_hexdigest(change.row_key),  # a later snapshot must not erase again
        )
        for event in purchases
        if event.type in IRREVERSIBLE_TYPES
    ]
    return replace(
        change, events=events, event_time_ms=min(min(stated_times_ms, default=commit_time_ms), received_ms)
    )
