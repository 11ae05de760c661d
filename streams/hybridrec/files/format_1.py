"""How format 1 reads a purchases or tags file. Stored keys depend on it, so it must not change."""

import re
from collections.abc import Mapping, Sequence

import polars as pl

from hybridrec.errors import Problem
from hybridrec.files import parsing
from hybridrec.files.reader import ROW_INDEX, FieldReader
from hybridrec.files.tags import explode_tags
from hybridrec.files.times import append_time_of_day
from hybridrec.settings import Settings
from hybridrec_core.data.columns.ids import parse_ids
from hybridrec_core.errors import InvalidInputError

_MAX_ID_LENGTH = 256
_MAX_AMOUNT = 1e9
_USER_ALIASES = (
    "user userid customerid customer customerno customernumber clientid client householdid "
    "householdkey visitorid accountid memberid buyerid buyer shopperid"
)
_ITEM_ALIASES = (
    "item itemid sku stockcode productid product productcode movieid articleid artistid trackid asin"
)
_ALIASES = {
    "purchases": {
        "user": _USER_ALIASES,
        "item": _ITEM_ALIASES,
        "timestamp": (
            "timestamp datetime invoicedate orderdate purchasedate transactiondate "
            "eventtime createdat date time ts"
        ),
        "clock": "time",
        "quantity": "quantity qty units",
        "rating": "rating stars",
        "type": "type eventtype event action",
        "id": "id eventid orderid invoiceno invoice orderno ordernumber transactionid",
    },
    "tags": {
        "item": _ITEM_ALIASES,
        "tag": "tag tagname label keyword",
        "tags": "tags labels keywords",
        "user": _USER_ALIASES,
        "id": "id",
        "remove": "remove",
        "timestamp": "timestamp",
    },
}


def match_columns(reader: FieldReader, explicit_columns: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return the column of each field, by `explicit_columns` or by an alias, in the order of hashing."""
    names_by_alias: dict[str, str] = {}
    for name in reader.table.format_1_names:
        names_by_alias.setdefault(re.sub(r"[\W_]", "", name.casefold()), name)
    used_names = {names[0] for field, names in explicit_columns.items() if names and field != "status"}
    columns = {}
    for field_name, aliases in _ALIASES[reader.kind].items():
        if field_name in explicit_columns:
            names = [name for name in explicit_columns[field_name][:1] if name in reader.table.format_1_names]
        else:
            names = [names_by_alias[alias] for alias in aliases.split() if alias in names_by_alias]
            names = [name for name in names if name not in used_names]
        if names:
            columns[field_name] = names[0]
            used_names.add(names[0])
    return columns


def read_frame(reader: FieldReader, columns: Mapping[str, str], settings: Settings) -> pl.DataFrame | None:
    """Return the typed `columns` of the table and ROW_INDEX, without the rows that have an unreadable cell.

    Returns None if format 1 refuses the file.
    """
    required_fields = ["user", "item"] if reader.kind == "purchases" else ["item"]
    has_tags = reader.kind != "tags" or "tag" in columns or "tags" in columns
    if not (has_tags and columns.keys() >= set(required_fields)):
        return None
    table = reader.table
    frame = pl.DataFrame({field_name: table.read_column(name) for field_name, name in columns.items()})
    frame = frame.with_row_index(ROW_INDEX)
    if table.overflow is not None and table.overflow.count():
        frame = frame.filter(table.overflow.is_null())
    if "clock" in frame:
        if "timestamp" not in frame:
            return None
        frame = frame.with_columns(append_time_of_day(frame["timestamp"], frame["clock"])).drop("clock")
    for field_name in required_fields:
        if frame[field_name].null_count():
            is_present = pl.col(field_name).is_not_null()
            if field_name == "item" and "type" in frame:
                is_present |= pl.col("type").str.to_lowercase().eq_missing("forget")
            frame = frame.filter(is_present)
    try:
        for field_name in frame.columns:
            frame = _convert_field(reader, frame, field_name, settings)
    except Problem, InvalidInputError:
        return None
    return explode_tags(frame).drop_nulls("tag") if reader.kind == "tags" else frame


def _convert_field(
    reader: FieldReader, frame: pl.DataFrame, field_name: str, settings: Settings
) -> pl.DataFrame:
    """Return `frame` with one column converted to its field's type, and without the rows where that fails."""
    texts = frame[field_name]
    match field_name:
        case "user" | "item" | "id" | "tag":
            parsed = parse_ids(texts)
            if (parsed.str.len_bytes() > _MAX_ID_LENGTH).any():
                parsed = parsed.set((parsed.str.len_chars() > _MAX_ID_LENGTH).fill_null(False), None)
        case "quantity" | "rating":
            numbers = parsing.parse_numbers(texts, reader.options)
            parsed = numbers.set((numbers.abs() > _MAX_AMOUNT).fill_null(False), None)
        case "timestamp" if reader.kind == "purchases":
            parsed = reader.timestamp_parser.parse_standard_column(texts)
        case "remove":
            parsed = parsing.parse_booleans(texts)
        case "type":
            names = {name.lower(): name for name in ("purchase", "return", "forget", *settings.weights)}
            event_types = {text: names.get(text.lower()) for text in texts.drop_nulls().unique()}
            parsed = texts.replace_strict(event_types, default=None, return_dtype=pl.String)
        case _:
            return frame
    frame = frame.with_columns(parsed)
    if parsed.null_count() == texts.null_count():
        return frame
    return frame.filter(texts.is_null() | parsed.is_not_null() | parsing.is_null_marker(texts))
