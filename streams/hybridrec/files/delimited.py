"""Reads delimited text: finds its header and its delimiter, and splits its rows."""

import csv
import io
import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import polars as pl

from hybridrec.errors import Problem
from hybridrec.files.names import COLUMN_ALIASES, REQUIRED_FIELDS, find_fields
from hybridrec.files.options import FileKind, ReadOptions
from hybridrec.files.tables import FlatTable

UNIT_SEPARATOR = "\x1f"  # replaces the delimiter `::`, since a CSV parser takes one character
DELIMITERS = f",;\t|{UNIT_SEPARATOR}"
HEADER_SEARCH_LINES = 30
HEADER_SEARCH_CHARACTERS = 2**20
_QUOTED_CELL_PATTERN = r'"(?:[^"]|"")*"'


class _Header(NamedTuple):
    line_count: int  # of the lines before the first row
    delimiter: str
    cells: list[str]


def read_delimited(text: str, kind: FileKind, options: ReadOptions) -> FlatTable:
    """Return the rows of `text` below its header, except those that repeat the header.

    Raises:
        Problem: The first line is data although `options.has_header`, or the quotes do not pair up.
    """
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = _read_first_lines(text)
    has_double_colons = all("::" in line for line in lines if line.strip())
    if has_double_colons and not find_fields(re.split(f"[{DELIMITERS}]", lines[0]), kind, options):
        text = text.replace("::", UNIT_SEPARATOR)
        lines = _read_first_lines(text)
    header = _detect_header(lines, kind, options)
    has_aliases = find_fields(header.cells, kind, ReadOptions()) >= set(REQUIRED_FIELDS[kind])
    has_header = options.has_header or (options.is_shared and has_aliases)
    if not has_header:
        header = _build_numbered_header(lines)
    elif _is_data_row(header.cells, kind):
        flags = (f"--column {name}={number}" for number, name in enumerate(REQUIRED_FIELDS[kind], 1))
        raise Problem(
            "its first line is data, not a header. Pass --no-header, and number the columns from 1, "
            f"as in {' '.join(flags)}"
        )
    body = text[sum(map(len, lines[: header.line_count])) :]
    frame = _split_rows(body, header.delimiter, len(header.cells) + 1)  # one extra, for overflow
    if has_header:
        frame = _drop_repeated_headers(frame, header.cells)
    table = FlatTable(_assign_column_names(frame, header.cells))
    table.overflow = frame.to_series(-1).str.strip_chars().replace("", None)
    if not has_header:
        table.format_1_names = []
    return table


def _read_first_lines(text: str) -> list[str]:
    return list(islice(io.StringIO(text[:HEADER_SEARCH_CHARACTERS]), HEADER_SEARCH_LINES)) or [""]


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _detect_header(lines: list[str], kind: FileKind, options: ReadOptions) -> _Header:
    """Return the first of `lines` that has all required fields, or else the one that has the most fields.

    A tie between delimiters goes to the one that yields the most cells.
    """
    candidates = [
        _Header(line_number, delimiter, _split_line(line, delimiter))
        for line_number, line in enumerate(lines, 1)
        for delimiter in DELIMITERS
    ]

    def score_header(header: _Header) -> tuple[int, bool, int, int]:
        fields = find_fields(header.cells, kind, options)
        is_complete = fields >= set(REQUIRED_FIELDS[kind])
        field_count = len(COLUMN_ALIASES[kind]) if is_complete else len(fields)
        return field_count, any(header.cells), -header.line_count, len(header.cells)

    return max(candidates, key=score_header)


def _build_numbered_header(lines: list[str]) -> _Header:
    """Return a header of column numbers, with the delimiter that splits the most `lines`, or else a space."""

    def count_cells(delimiter: str) -> list[int]:
        return [len(_split_line(line.strip("\n "), delimiter)) for line in lines]

    def score_delimiter(delimiter: str) -> tuple[int, bool]:
        split_line_count = sum(cell_count > 1 for cell_count in count_cells(delimiter))
        return split_line_count, delimiter not in ",|"  # these also occur in decimals and in lists

    delimiter = max(DELIMITERS, key=score_delimiter)
    if max(count_cells(delimiter)) <= 1:
        delimiter = " "
    return _Header(0, delimiter, [str(index + 1) for index in range(max(count_cells(delimiter)))])


def _is_data_row(cells: list[str], kind: FileKind) -> bool:
    """Return whether `cells` have no known column name, and a third are numbers but not column numbers."""
    is_numbered = any(cells == [str(start + index) for index in range(len(cells))] for start in (0, 1))
    if is_numbered or find_fields(cells, kind, ReadOptions()):
        return False
    number_count = sum(bool(re.fullmatch(r"\d[\d\s:./TZ+-]*", cell)) for cell in cells)
    return 3 * number_count >= len(cells)


def _split_rows(body: str, delimiter: str, column_count: int) -> pl.DataFrame:
    """Return the first `column_count` cells of each row of `body`. A quote inside a cell is text."""
    separators = rf"\n\x{ord(delimiter):02x}"
    cell = rf'(?:{_QUOTED_CELL_PATTERN}|[^"{separators}]*)'
    if '"' not in body or pl.Series([body]).str.contains(rf"\A{cell}(?:[{separators}]{cell})*\z").item():
        return _parse_csv(body, delimiter, column_count, '"')
    with suppress(csv.Error):
        lines = io.StringIO(re.sub(rf'" +(?=[{separators}])', '"', body))
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        padded_rows = [(row + [""] * column_count)[:column_count] for row in rows]
        schema = {str(index): pl.String for index in range(column_count)}
        return pl.DataFrame(padded_rows, schema, orient="row")
    if delimiter in ",;":
        raise Problem(
            'its quotes do not pair up: a cell that starts with a " must end with one, and double any other'
        )
    cells = pl.all()  # this delimiter does not occur in text, so its writer may not quote at all
    unquoted = cells.str.slice(1).str.head(-1).str.replace_all('""', '"', literal=True)
    is_quoted = cells.str.contains(f"^{_QUOTED_CELL_PATTERN}$")
    frame = _parse_csv(body, delimiter, column_count, None)
    return frame.select(pl.when(is_quoted).then(unquoted).otherwise(cells))


def _parse_csv(body: str, delimiter: str, column_count: int, quote: str | None) -> pl.DataFrame:
    numbered_header = delimiter.join(map(str, range(column_count)))
    return pl.read_csv(
        f"{numbered_header}\n{body}".encode(),
        separator=delimiter,
        quote_char=quote,
        infer_schema=False,
        truncate_ragged_lines=True,
    )


def _drop_repeated_headers(frame: pl.DataFrame, header_cells: list[str]) -> pl.DataFrame:
    """Return `frame` without the rows that equal `header_cells`, as in concatenated exports."""
    matches = [pl.nth(index).eq_missing(cell) for index, cell in enumerate(header_cells) if cell]
    if len(matches) > 2:  # the first cell may carry a byte order mark, and two others are evidence enough
        matches = matches[1:3]
    return frame.filter(~pl.all_horizontal(matches)) if matches else frame


def _assign_column_names(frame: pl.DataFrame, header_cells: list[str]) -> pl.DataFrame:
    """Return the columns of `frame` under `header_cells`. A repeated or blank name gets its number."""
    columns: dict[str, pl.Series] = {}
    for index, name in enumerate(map(str.strip, header_cells)):
        column = frame.to_series(index)
        if name and name not in columns:
            columns[name] = column
        elif column.count():
            columns[f"{name} #{index + 1}".strip()] = column
    return pl.DataFrame(columns)
