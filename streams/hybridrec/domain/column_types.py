"""Debezium's logical types: finding a column's type in a schema, and converting its values."""

import base64
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from hybridrec_core.data.columns.timestamps import DAY_MS, MAX_TIMESTAMP_MS

DECIMAL_TYPE = "org.apache.kafka.connect.data.Decimal"
JSON_TYPE = "io.debezium.data.Json"
DATE_TYPES = ("io.debezium.time.Date", "org.apache.kafka.connect.data.Date")
TIMESTAMP_UNITS_PER_MS = {
    "org.apache.kafka.connect.data.Timestamp": 1,
    "io.debezium.time.Timestamp": 1,
    "io.debezium.time.MicroTimestamp": 1000,
    "io.debezium.time.NanoTimestamp": 1_000_000,
}
MAX_DECIMAL_DIGITS = 1000  # PostgreSQL's greatest precision
MAX_EPOCH_DAYS = MAX_TIMESTAMP_MS // DAY_MS
LAST_YEAR_START_MS = MAX_TIMESTAMP_MS - 365 * DAY_MS
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_PADDED_BASE64_NUMBER = re.compile(r"([\w+/]{4}){0,2}([\w+/][AQgw]==|[\w+/]{3}=)")  # of up to 8 bytes


class ColumnType(NamedTuple):
    """A column's logical type."""

    name: str | None = None  # None for a plain type
    scale: int = 0  # of a decimal
    is_decoded: bool = False  # whether the Avro reader has converted the value to text


def find_connect_types(struct: Any, member: str | None) -> dict[str, ColumnType]:
    """Return the column types in the JSON converter's schema `struct`, or in its field `member`."""
    if member:
        struct = next((field for field in struct["fields"] if field["field"] == member), {})
    return {
        field["field"]: _build_type(field.get("name"), field.get("parameters"))
        for field in struct.get("fields", ())
    }


def find_avro_types(record: Mapping[str, Any], member: str | None) -> dict[str, ColumnType]:
    """Return the column types in the Avro schema `record`, or in the row type of its field `member`."""
    if member:  # whichever of the two comes first defines the row type, and the other names it
        images = [field["type"] for field in record["fields"] if field["name"] in ("before", "after")]
        record = next(filter(None, map(_get_definition, images)), {})
    column_types = {}
    for field in record.get("fields", ()):
        definition = _get_definition(field["type"])
        column_type = _build_type(definition.get("connect.name"), definition.get("connect.parameters"))
        if definition.get("logicalType") == "decimal":
            column_type = ColumnType(DECIMAL_TYPE, is_decoded=True)
        column_types[field["name"]] = column_type
    return column_types


def find_json_schema_types(schema: Mapping[str, Any], member: str | None) -> dict[str, ColumnType]:
    """Return the column types in the JSON Schema `schema`, or in its property `member`."""
    if member:
        schema = _get_definition(schema.get("properties", {}).get(member))
    definitions = {name: _get_definition(value) for name, value in schema.get("properties", {}).items()}
    return {
        name: _build_type(definition.get("title"), definition.get("connect.parameters"))
        for name, definition in definitions.items()
    }


def convert_value(value: Any, column_type: ColumnType) -> Any:
    """Return a column's `value` with a time as ISO 8601, a decimal as a number, and JSON parsed.

    Raises:
        ValueError: `value` is not of `column_type`.
    """
    match value:
        case int() if column_type.name in DATE_TYPES:
            return _format_date(value)
        case int() if column_type.name in TIMESTAMP_UNITS_PER_MS:
            return _format_time(value // TIMESTAMP_UNITS_PER_MS[column_type.name])
        case str() if column_type.name == DECIMAL_TYPE:
            return (
                _to_number(Decimal(value))
                if column_type.is_decoded
                else _decode_decimal(value, column_type.scale)
            )
        case str() if column_type.name == JSON_TYPE:
            return msgspec.json.decode(value)
        case {"scale": int(scale), "value": str(encoded)} if len(value) == 2:  # VariableScaleDecimal
            return _decode_decimal(encoded, scale)
    return value


def convert_untyped_time(value: Any) -> Any:
    """Return `value` as ISO 8601 if it is a time that the normalizer would misread, else unchanged.

    These are a number of days, and the year 9999 or `infinity` in milliseconds or microseconds.
    """
    if type(value) is not int:
        return value
    if 0 < value <= MAX_EPOCH_DAYS:
        return _format_date(value)
    is_last_year = any(LAST_YEAR_START_MS <= value // units <= MAX_TIMESTAMP_MS for units in (1, 1000))
    is_infinity = value > 9 * 10**18
    return _format_time(MAX_TIMESTAMP_MS) if is_last_year or is_infinity else value


def is_encoded_decimal(value: Any) -> bool:
    """Return whether `value`, whose type is unknown, is evidently a decimal in base64."""
    return isinstance(value, str) and _PADDED_BASE64_NUMBER.fullmatch(value) is not None


def _build_type(name: str | None, parameters: Mapping[str, Any] | None) -> ColumnType:
    return ColumnType(name, int((parameters or {}).get("scale", 0)))


def _get_definition(schema: Any) -> Mapping[str, Any]:
    """Return the object that defines the Avro or JSON type `schema`, without its null branch; or {}."""
    branches = schema.get("oneOf", [schema]) if isinstance(schema, dict) else schema
    if not isinstance(branches, list):
        return {}
    return next(
        (branch for branch in branches if isinstance(branch, dict) and branch.get("type") != "null"), {}
    )


def _format_date(epoch_days: int) -> str:
    """Return the date, limited to the years 1 to 9999: PostgreSQL's infinities are beyond them."""
    ordinal = max(1, _EPOCH.toordinal() + min(epoch_days, MAX_EPOCH_DAYS))
    return date.fromordinal(ordinal).isoformat()


def _format_time(epoch_ms: int) -> str:
    """Return the time, limited to the years 1969 to 9999. The normalizer rejects one before 1970."""
    limited_ms = max(-1, min(epoch_ms, MAX_TIMESTAMP_MS))
    return (_EPOCH + timedelta(milliseconds=limited_ms)).isoformat(timespec="milliseconds")


def _decode_decimal(encoded: str, scale: int) -> int | float:
    """Return the number whose unscaled value is the two's complement in the base64 text `encoded`."""
    unscaled = int.from_bytes(base64.b64decode(encoded, validate=True), signed=True)
    return _to_number(Decimal(f"{unscaled}e{-scale}"))


def _to_number(number: Decimal) -> int | float:
    """Return `number` as an exact int if it is integral, so that 42.00 is the id 42."""
    if abs(number.adjusted()) > MAX_DECIMAL_DIGITS:
        raise ValueError(f"a decimal has more than {MAX_DECIMAL_DIGITS} digits")
    return int(number) if number == number.to_integral_value() else float(number)
