"""Parsers from string columns to numbers, booleans and lists.

An unparseable value becomes null. An ambiguous value raises a `Problem`. Idempotency keys are derived from
the results of `parse_numbers` and `parse_booleans`, so these are part of the stored format.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec
import polars as pl

from hybridrec.domain.mapping import WILDCARD, format_value
from hybridrec.errors import Problem
from hybridrec.files.options import ReadOptions

BOOLEAN_VALUES = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0", "0.0"), False),
}
NULL_MARKERS = ("na", "n/a", "#n/a", "nan", "null", "none", "nat", "-", "\\n")  # in an id, these are text
EMPTY_CELL = format_value(None)  # as `--where` and `--value` spell it
TAG_SEPARATOR_PATTERN = r"[|;,]"
# A sign with its country (`US$`), an ISO 4217 code, or an abbreviation.
CURRENCY_PATTERN = r"[A-Z]{0,3}\p{Sc}|[A-Z]{3}|(?:[Kk]r|zł|Kč|Ft|Fr|Rs|Rp|lei|TL|руб|грн|円|元|원)\.?"
_NUMBER_PATTERN = (
    r"^[-+(\u2212]?(?:\d+|\d{1,3}(?:[.,'\s]\d\d)*(?:[.,'\s]\d{3})+)?(?:[.,]\d+)?(?:[eE][-+]?\d+)?[-)]?$"
)


def parse_numbers(column: pl.Series, options: ReadOptions) -> pl.Series:
    """Return `column` as Float64. It may have digit grouping, a decimal comma, and `(1)` or `1-` for -1.

    Raises:
        Problem: The decimal mark is ambiguous, as in `1,234`, and `options.decimal` is not set.
    """
    numbers = column.cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count() and options.decimal != "comma":
        return numbers.fill_nan(None)
    text = column.str.normalize("NFKC").str.replace_all(r"[\s']", "").str.replace("\u2212", "-")
    text = text.str.replace(r"^\((.*)\)$|^(.*)-$", "-$1$2")
    decimal_mark = options.decimal
    if not decimal_mark and text.str.contains(r"\.\d{3},|,(\d\d?|\d{4,})$|^0,").any():
        decimal_mark = "comma"
    ambiguous_values = text.filter(text.str.contains(r"^-?\d+,\d{3}$"))
    if not decimal_mark and len(ambiguous_values) and not text.str.contains(r"\.|,.*,").any():
        raise _build_decimal_error(column.name, ambiguous_values[0])
    if decimal_mark == "comma":
        text = text.str.replace_all(r"\.(\d{3})\b", "$1").str.replace(",", ".")
    return text.str.replace_all(",", "").cast(pl.Float64, strict=False).fill_nan(None)


def check_decimal_point(column: pl.Series, options: ReadOptions) -> None:
    """Raise a `Problem` if the points in `column` may group digits, as in `9.000` beside `40`."""
    if options.decimal or not column.str.contains(".", literal=True).any():
        return
    dotted_values = column.filter(column.str.contains(".", literal=True))
    padded_values = dotted_values.filter(dotted_values.str.ends_with("0"))
    is_grouped = dotted_values.str.contains(r"^-?[1-9]\d{0,2}\.\d{3}$").all()
    if is_grouped and len(padded_values) and column.str.contains(r"^-?[1-9]\d*$").any():
        raise _build_decimal_error(column.name, padded_values[0])


def has_number_shape(column: pl.Series) -> pl.Series:
    """Return whether each cell of `column` is one number, which may have a currency before or after it."""
    texts = _strip_currencies(column)
    return texts.str.contains(_NUMBER_PATTERN) & texts.str.contains(r"^\D*\d")


def parse_amounts(column: pl.Series, options: ReadOptions) -> pl.Series:
    """Do as `parse_numbers` does, for cells that may have a currency. Any other text is null.

    Raises:
        Problem: The decimal mark is ambiguous, as it is if every point has three digits after it.
    """
    texts = _strip_currencies(column).set(~has_number_shape(column).fill_null(False), None)
    marked_texts = texts.filter(texts.str.contains("[.,]"))
    is_grouped = marked_texts.str.contains(r"^-?[1-9]\d{0,2}\.\d{3}$")
    if not options.decimal and len(marked_texts) and is_grouped.all():
        raise _build_decimal_error(column.name, marked_texts[0])
    return parse_numbers(texts, options)


def parse_booleans(column: pl.Series) -> pl.Series:
    """Return `column` as Boolean, by BOOLEAN_VALUES in any case."""
    return column.str.to_lowercase().replace_strict(BOOLEAN_VALUES, default=None, return_dtype=pl.Boolean)


def parse_marks(column: pl.Series) -> pl.Series:
    """Return whether each cell of a column such as `cancelled_at` is true or a date; an amount is neither."""
    is_date = column.str.contains(r"\d[-/ ]\w|\d\.\d+\.\d|^\d{5,}") & ~column.str.starts_with("0000")
    return parse_booleans(column).fill_null(is_date).fill_null(False)


def parse_list(cell: str, separator_pattern: str) -> list[object]:
    """Return the elements of a JSON array, the strings in a JSON object, or else `cell` split as text."""
    if cell.startswith(("[", "{")):
        with suppress(msgspec.DecodeError):
            value = msgspec.json.decode(cell)
            is_flat = isinstance(value, list) and not (value and isinstance(value[0], list | dict))
            return value if is_flat else list(_iter_strings(value))
    elements = (element.strip(" '\"") for element in re.split(separator_pattern, cell.strip("[]")))
    return [element for element in elements if element]


def is_null_marker(column: pl.Series) -> pl.Series:
    """Return, for each cell of `column`, whether it is one of NULL_MARKERS."""
    return column.str.to_lowercase().is_in(NULL_MARKERS).fill_null(False)


def list_distinct(column: pl.Series) -> list[str]:
    """Return the distinct values of `column` in order of appearance, without nulls and NULL_MARKERS."""
    values = column.drop_nulls().unique(maintain_order=True)
    return values.filter(~is_null_marker(values)).to_list()


def normalize_word(value: str) -> str:
    """Return a cell such as `Add to cart` or `wc-on-hold` as it is looked up: `addtocart`, `onhold`."""
    return re.sub(r"^wc-|^https?://schema\.org/|(?<=[\w,])[\s_-]+(?=\w)", "", value.casefold())


def replace_values(column: pl.Series, replacements: Mapping[str, str | None]) -> pl.Series:
    """Return `column` with `replacements` applied, as `FieldMapping.values` are."""
    if not replacements:
        return column
    default = pl.lit(replacements[WILDCARD], pl.String) if WILDCARD in replacements else pl.first()
    cells = pl.first().fill_null(EMPTY_CELL)
    replaced = cells.replace_strict(dict(replacements), default=default, return_dtype=pl.String)
    return column.to_frame().select(replaced).to_series()


def _strip_currencies(column: pl.Series) -> pl.Series:
    """Return `column` without each cell's currency, and without the dash for no cents, as in `12,-`."""
    texts = column.str.normalize("NFKC").str.replace(rf"\s*(?:{CURRENCY_PATTERN})\s*", "")
    return texts.str.replace(r"[.,][-\u2013]{1,2}$", "").str.replace_all("\u2019", "'")


def _build_decimal_error(field_name: str, text: str) -> Problem:
    return Problem(f"the {field_name} {text} can be read in two ways: say --decimal point or --decimal comma")


def _iter_strings(value: object) -> Iterator[str]:
    """Yield the strings among the leaves of the decoded JSON `value`."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(child)
