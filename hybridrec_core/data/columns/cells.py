"""Converting a column of any library to a Polars series, and a series of any type to text."""

from collections.abc import Iterable
from datetime import date
from numbers import Integral, Real
from typing import Any
from uuid import UUID

import msgspec
import polars as pl
lazy import numpy as np  # `hybridrec send` never needs it

from hybridrec_core.errors import InvalidInputError

UUID_BYTES = 16
_PANDAS_NULL_TYPE_NAMES = ("NAType", "NaTType")  # compared by name, because pandas may not be installed
_MAX_EXACT_INTEGER = 2**53  # of a float64


def convert_to_series(name: str, column: Any) -> pl.Series:
    """Return a pandas, Polars or NumPy `column`, or any iterable, as a series called `name`.

    Every kind of missing value becomes null. Objects that are not all numbers become text.

    Raises:
        InvalidInputError: `column` is not one-dimensional.
    """
    if not isinstance(column, Iterable) or len(getattr(column, "shape", (0,))) != 1:
        raise InvalidInputError(f"{name} must be one column, not a {type(column).__name__}")
    dtype = getattr(column, "dtype", None)
    if isinstance(column, pl.Series):
        series = _convert_objects(column.to_list()) if dtype == pl.Object else column
    elif getattr(dtype, "kind", None) == "M" and hasattr(column, "to_numpy"):  # pandas converts a zone to UTC
        series = pl.Series(column.to_numpy(dtype="datetime64[ms]", na_value=np.datetime64("NaT", "ms")))
    elif isinstance(dtype, np.dtype) and dtype.kind in "Mm":
        series = pl.Series(np.asarray(column).astype(f"{dtype.kind}8[ms]"))
    elif isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        series = pl.Series(np.asarray(column))
    else:
        series = _convert_objects(column.tolist() if hasattr(column, "tolist") else list(column))
    return (series.fill_nan(None) if series.dtype.is_float() else series).alias(name)


def format_column(column: pl.Series) -> pl.Series:
    """Return `column` as strings: times in ISO 8601 with an offset, and nested values as JSON."""
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration):
        return format_cells(column.to_list())
    if column.dtype == pl.Datetime:
        time_zone = getattr(column.dtype, "time_zone", None) or "UTC"
        return column.dt.replace_time_zone(time_zone).dt.to_string("%+")
    return (column.fill_nan(None) if column.dtype.is_float() else column).cast(pl.String)


def format_cells(values: list[Any]) -> pl.Series:
    """Return `values` as a column of strings."""
    texts = [value if value is None or type(value) is str else _format_cell(value) for value in values]
    return pl.Series(texts, dtype=pl.String)


def strip_cells(column: pl.Series) -> pl.Series:
    """Return the strings of `column` without surrounding white space, and with null for an empty one."""
    return column.str.strip_chars().replace("", None)


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, NaT or pandas' NA."""
    return value is None or type(value).__name__ in _PANDAS_NULL_TYPE_NAMES or bool(value != value)


def _convert_objects(values: list[Any]) -> pl.Series:
    """Return Python `values` as Int64 or Float64 if that type holds them all exactly, and else as text."""
    if all(type(value) is str for value in values):
        return pl.Series(values, dtype=pl.String)
    values = [None if is_missing(value) else value for value in values]
    value_types = {type(value) for value in values if value is not None}
    is_numeric = bool not in value_types and all(issubclass(value_type, Real) for value_type in value_types)
    if is_numeric and all(issubclass(value_type, Integral) for value_type in value_types):
        integers = pl.Series([value and int(value) for value in values], dtype=pl.Int64, strict=False)
        if integers.null_count() == values.count(None):
            return integers
    elif is_numeric and not any(isinstance(n, Integral) and abs(int(n)) > _MAX_EXACT_INTEGER for n in values):
        return pl.Series([None if value is None else float(value) for value in values], dtype=pl.Float64)
    return pl.Series([None if value is None else _format_object(value) for value in values], dtype=pl.String)


def _format_object(value: object) -> str:
    """Return `value` as text: a date or a time in ISO 8601, and any other type but bytes by `str`."""
    if isinstance(value, date):
        return value.isoformat()
    return _format_cell(value) if isinstance(value, bytes) else str(value)


def _format_cell(value: Any) -> str:
    """Return a number, a boolean or a nested `value` as JSON, and bytes as text, a UUID or hexadecimal."""
    if isinstance(value, bytes):
        text = value.decode(errors="replace")
        if text.isprintable() and text.encode() == value:
            return text
        return str(UUID(bytes=value)) if len(value) == UUID_BYTES else value.hex()
    return msgspec.json.encode(value).decode().strip('"')  # a date or a decimal is encoded as a string
