"""Columns of ids: their normal form, and the values that stand for no id."""

from collections.abc import Collection, Set
from typing import Any

lazy import polars as pl  # slow to import, and a worker needs only the constants

from hybridrec_core.errors import InvalidInputError
lazy from hybridrec_core.data.columns.cells import convert_to_series, format_column, strip_cells

MISSING_IDS = ("(not set)", "\\N", "#N/A")  # null in Google Analytics, in SQL dumps and in spreadsheets
NULL_WORDS = ("NULL", "null", "None", "NaN", "nan", "N/A")  # null among numbers, but possible names
PLACEHOLDER_IDS = (*MISSING_IDS, *NULL_WORDS)
GUEST_WORDS = ("guest", "Guest", "GUEST", "anonymous", "Anonymous")
FORMULA_PREFIX_PATTERN = r"[=+\-@\t\r]"  # the first character of a cell that a spreadsheet would evaluate
_SPREADSHEET_ID_PATTERN = rf"""^(?:(-?\d+)\.0+|="(.*)"|'('*{FORMULA_PREFIX_PATTERN}.*))$"""


def parse_ids(column: pl.Series) -> pl.Series:
    """Return the strings of `column` without spreadsheet artifacts: `17850.0`, `="007"`, or `'` before `=`.

    Idempotency keys are derived from the result, so it is part of the stored format.

    Raises:
        InvalidInputError: An id is in scientific notation, and so has lost digits.
    """
    if not column.str.contains_any([".0", "=", "'", "E+"]).any():  # much faster than the patterns
        return column
    rounded_ids = column.filter(column.str.contains(r"^\d[.,]\d+E\+\d\d$"))
    if len(rounded_ids):
        raise InvalidInputError(
            f"a spreadsheet has rounded the {column.name} {rounded_ids[0]}: export that column as text"
        )
    return column.str.replace(_SPREADSHEET_ID_PATTERN, "$1$2$3")


def find_missing_ids(
    ids: pl.Series, null_words: Collection[str], kept_ids: Set[str | None] = frozenset()
) -> pl.Series:
    """Return whether each of the strings `ids` is null, in MISSING_IDS, or one of `null_words` among numbers.

    A value in `kept_ids` is always an id.
    """
    is_placeholder = ids.is_in({*MISSING_IDS, *null_words} - kept_ids)
    if is_placeholder.any():
        other_ids = ids.filter(~is_placeholder)
        if other_ids.is_empty() or not other_ids.str.contains(r"^(?:0|[1-9]\d*)(?:\.0+)?$").all():
            is_placeholder &= ids.is_in(MISSING_IDS)
    return is_placeholder.fill_null(True)


def convert_ids(name: str, column: Any, null_words: Collection[str] = NULL_WORDS) -> pl.Series:
    """Return any `column` of ids as strings in normal form, with null where `find_missing_ids` finds none.

    Raises:
        InvalidInputError: An id has lost digits, or `column` is not one-dimensional. It names `name`.
    """
    series = convert_to_series(name, column)
    if series.dtype.is_float():
        series = _convert_float_ids(series)
    texts = strip_cells(format_column(series)).alias(name)
    return parse_ids(texts.set(find_missing_ids(texts, null_words), None))


def _convert_float_ids(ids: pl.Series) -> pl.Series:
    """Return `ids` as integers if all are whole. Raise `InvalidInputError` if one may have been rounded."""
    mantissa_bits = 53 if ids.dtype == pl.Float64 else 24
    rounded_ids = ids.filter(ids.abs() >= 2.0**mantissa_bits)
    if len(rounded_ids):
        raise InvalidInputError(
            f"{ids.name} has the float {rounded_ids[0]:.0f}, which is too large to be exact: "
            "read that column as text, as with dtype=str"
        )
    return ids.cast(pl.Int64) if (ids == ids.floor()).all() else ids
