"""Reads the attributes of an items file: a column of objects, and the columns that `--attribute` names."""

from contextlib import suppress
from typing import Any

import msgspec
import polars as pl

from hybridrec.domain.mapping import ATTRIBUTE_PREFIX
from hybridrec.errors import Problem
from hybridrec.files import parsing
from hybridrec.files.options import AttributeType
from hybridrec.files.reader import ROW_INDEX, FieldReader
from hybridrec.files.report import format_flag, format_values
from hybridrec_core.data.columns.ids import MISSING_IDS

SPREADSHEET_ERRORS = ("#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
NULL_TEXTS = (*MISSING_IDS, *SPREADSHEET_ERRORS, "NULL")  # among text; `NA` and `None` may be values
MOSTLY_NUMBERS_SHARE = 0.9  # of a column's cells, for its other cells to get a warning
BOOLEAN_WORDS = ("true", "false", "yes", "no")
MAX_INFERRED_ELEMENT_LENGTH = 100  # characters; a column with more between separators holds prose
MIN_SEMICOLON_SHARE = 0.1  # of a column's distinct values; rarer semicolons are punctuation
_ARRAY_PATTERN = r"^\[.*\]$"
_HTML_ENTITY_PATTERN = r"&#?\w+;"
# A leading zero or plus sign, more digits than a float holds, or a letter other than an exponent's.
_CODE_PATTERN = r"^(?:0\d|\+\d|\d{16,}$)|\p{L}(?:[^-+]|$)"
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def add_object_field(reader: FieldReader) -> None:
    """Add the field `attributes` as JSON text, if a column has objects. Its members are no other field."""
    names = reader.find_columns("attributes")
    if "attributes" not in reader.explicit_columns:
        names = [name for name in names if _may_hold_objects(reader.sample_column(name))]
    reader.add_field("attributes", names)


def read_attributes(
    reader: FieldReader, frame: pl.DataFrame, *, complete: bool
) -> dict[str, dict[str, Any] | None]:
    """Return the attributes of each item that has any, merged over the rows of `frame` in order.

    Args:
        frame: The rows of `reader.frame`, in any order.
        complete: Whether an empty cell of an `--attribute` column clears that attribute.

    Raises:
        Problem: A column is absent, has ambiguous numbers, or is mostly not of the type that was given.
    """
    rows = list(zip(frame[ROW_INDEX].to_list(), frame["item"].to_list(), strict=True))
    attributes_by_item = _merge_objects(reader, rows) if "attributes" in frame else {}
    for name in reader.options.attributes:
        values_by_row = _read_attribute(reader, name)
        unchanged_rows = reader.dropped_rows.get(ATTRIBUTE_PREFIX + name, set())
        for row_index, item_id in rows:
            if row_index in values_by_row or (complete and row_index not in unchanged_rows):
                attributes = attributes_by_item[item_id] = attributes_by_item.get(item_id) or {}
                attributes[name] = values_by_row.get(row_index, attributes.get(name))
    return attributes_by_item


def _may_hold_objects(cells: pl.Series) -> bool:
    return cells.is_empty() or bool(cells.str.starts_with("{").any())


def _merge_objects(reader: FieldReader, rows: list[tuple[int, str]]) -> dict[str, dict[str, Any] | None]:
    """Return each item's field `attributes` over `rows`, (row index, item id); None if it clears them all."""
    table = reader.table
    objects = [_parse_object(cell) for cell in reader.frame["attributes"].to_list()]
    is_invalid = reader.frame["attributes"].is_not_null() & pl.Series([value is None for value in objects])
    reader.drop_cells("attributes", "attributes that are no JSON object", is_invalid)
    objects_by_row = dict(zip(reader.frame[ROW_INDEX].to_list(), objects, strict=True))
    cleared_rows = table.find_explicit_nulls(reader.report.columns["attributes"][0])
    attributes_by_item: dict[str, dict[str, Any] | None] = {}
    for row_index, item_id in rows:
        earlier_attributes = attributes_by_item.get(item_id) or {}
        if row_index in cleared_rows:
            attributes_by_item[item_id] = None
        elif attributes := objects_by_row[row_index]:
            if table.is_typed and not table.has_explicit_nulls:  # a Parquet struct has every member
                attributes = {name: value for name, value in attributes.items() if value is not None}
            attributes_by_item[item_id] = earlier_attributes | attributes
    return attributes_by_item


def _parse_object(cell: str | None) -> dict[str, Any] | None:
    """Return the JSON object in `cell`, or None."""
    with suppress(msgspec.DecodeError):
        return _decode_object(cell or "")
    return None


def _read_attribute(reader: FieldReader, name: str) -> dict[int, Any]:
    """Return the attribute `name` by row index, for the rows that set it or, with None, clear it."""
    field_name = ATTRIBUTE_PREFIX + name
    column = reader.options.attributes[name]
    names = [found for found in map(reader.table.find_column, column.paths) if found is not None]
    if not names:
        raise Problem(f"--attribute {name}: no column {column.paths[0]!r} among {reader.format_columns()}")
    reader.add_field(field_name, names)
    has_replacements = bool(reader.options.get_replacements(reader.kind, field_name))
    if reader.table.is_typed and not column.type and not has_replacements:
        values = _read_typed_values(reader, names)
    else:
        texts = reader.frame[field_name]
        texts = texts.set(texts.is_in(NULL_TEXTS).fill_null(False), None)
        attribute_type = column.type or _infer_type(texts)
        reader.report.notes.append(f"the attribute {name!r} has the type {attribute_type}")
        if attribute_type == "text" and not column.type:
            _warn_of_stray_text(reader, name, texts.drop_nulls())
        reader.set_column(texts)
        values = _convert_texts(reader, texts, attribute_type)
    cleared_rows = reader.table.find_explicit_nulls(names[0])
    pairs = zip(reader.frame[ROW_INDEX].to_list(), values, strict=True)
    return {row_index: value for row_index, value in pairs if value is not None or row_index in cleared_rows}


def _read_typed_values(reader: FieldReader, names: list[str]) -> list[Any]:
    """Return, for each row of `reader.frame`, the first value of the columns `names` that is not empty."""
    columns = [reader.table.read_values(name) for name in names]
    return [
        next((column[row_index] for column in columns if column[row_index] not in (None, "")), None)
        for row_index in reader.frame[ROW_INDEX].to_list()
    ]


def _infer_type(texts: pl.Series) -> AttributeType:
    """Return the type that every one of `texts` has, other than a null marker, or `list` if any is a list."""
    values = pl.Series(parsing.list_distinct(texts), dtype=pl.String)
    words = set(values.str.to_lowercase())
    if not words:
        return "text"
    if words <= set(BOOLEAN_WORDS) or words == {"y", "n"} or words == {"t", "f"}:
        return "boolean"
    if parsing.has_number_shape(values).all() and not values.str.contains(_CODE_PATTERN).any():
        return "number"
    values = values.str.replace_all(_HTML_ENTITY_PATTERN, "")
    if values.str.contains(_ARRAY_PATTERN).all():
        return "list"
    is_prose = values.str.contains(f"[^|;]{{{MAX_INFERRED_ELEMENT_LENGTH + 1}}}").any()
    has_semicolons = values.str.contains(";").sum() >= MIN_SEMICOLON_SHARE * len(values)
    has_lists = has_semicolons or values.str.contains(rf"{_ARRAY_PATTERN}|\|").any()
    return "list" if has_lists and not is_prose else "text"


def _warn_of_stray_text(reader: FieldReader, name: str, texts: pl.Series) -> None:
    """Add a warning to the report if only a few of `texts` keep the attribute `name` from being numbers."""
    stray_texts = texts.filter(~parsing.has_number_shape(texts))
    if 0 < len(stray_texts) <= (1 - MOSTLY_NUMBERS_SHARE) * len(texts):
        examples = format_values(stray_texts.unique(maintain_order=True))
        flag = format_flag("--attribute", f"{name}:number={reader.report.columns[texts.name][0]}")
        reader.report.warnings.append(
            f"the attribute {name!r} is text because of {examples}: {flag} drops them"
        )


def _convert_texts(reader: FieldReader, texts: pl.Series, attribute_type: AttributeType) -> list[Any]:
    """Return the field `texts` of `reader.frame` as `attribute_type`, with None for an unreadable cell."""
    match attribute_type:
        case "text":
            return texts.str.replace(r'^="(.*)"$', "$1").to_list()  # as a spreadsheet keeps leading zeros
        case "list":
            separator_pattern = "[|;]" if texts.str.contains("[|;]").any() else ","
            return [cell and parsing.parse_list(cell, separator_pattern) for cell in texts.to_list()]
        case "boolean":
            reader.set_parsed_column(parsing.parse_booleans(texts))
        case "number":
            reader.set_parsed_column(parsing.parse_amounts(texts, reader.options))
    return reader.frame[texts.name].to_list()
