"""Opens a CSV, TSV, Excel, JSON, Parquet or XML file as a table."""

import csv
import gzip
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import fastexcel
import msgspec
import polars as pl

from hybridrec.errors import Problem
from hybridrec.files.delimited import read_delimited
from hybridrec.files.names import COLUMN_ALIASES, REQUIRED_FIELDS, find_fields
from hybridrec.files.options import FileKind, ReadOptions
from hybridrec.files.report import format_flag, format_values
from hybridrec.files.tables import FlatTable, Record, RecordTable, Table

READ_ERRORS = (
    OSError,
    EOFError,
    RecursionError,
    zlib.error,
    csv.Error,
    msgspec.DecodeError,
    fastexcel.FastExcelError,
    pl.exceptions.PolarsError,
)


def read_table(path: Path, kind: FileKind, options: ReadOptions) -> Table:
    """Read the file at `path`, which holds rows of `kind`, in the format that its suffix indicates.

    Raises:
        Problem: The content is malformed, or does not fit `options`.
        Exception: One of READ_ERRORS, if the file is unreadable.
    """
    content = path.read_bytes()
    suffix = path.suffix.lower()
    if suffix == ".gz":
        content = gzip.decompress(content)
        suffix = Path(path.stem).suffix.lower()
    table: Table
    if suffix in (".parquet", ".pq"):
        table = _read_parquet(content, options)
        table.is_typed = True
    elif suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        table = _read_workbook(content, kind, options)
    else:
        text = decode_text(content, options)
        if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
            table = RecordTable(_decode_json(text), has_explicit_nulls=True)
            table.is_typed = True
        elif suffix == ".xml" or re.match(r"\s*<[?!a-z]", text):
            table = RecordTable(_decode_xml_feed(text), has_explicit_nulls=False)
        else:
            table = read_delimited(text, kind, options)
    if isinstance(table, RecordTable) and (array_path := _select_array(table, kind, options)):
        table.expand_array(array_path)
        table.notes.append(f"each element of {array_path!r} is a row")
    return table


def decode_text(content: bytes, options: ReadOptions) -> str:
    """Return `content` decoded with `options.encoding`, without a byte order mark, or raise a `Problem`."""
    try:
        return content.decode(options.encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise Problem(
            f"it is not {options.encoding} text ({error}). Name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16"
        ) from error


def _read_parquet(content: bytes, options: ReadOptions) -> Table:
    """Read the Parquet file `content`: as records if it has structs, or if `options.each` is in it."""
    frame = pl.read_parquet(content)
    is_nested = any(pl.Struct in (dtype, getattr(dtype, "inner", None)) for dtype in frame.dtypes)
    if is_nested or options.each in frame.columns:
        return RecordTable(frame.to_dicts(), has_explicit_nulls=False)
    return FlatTable(frame)


def _read_workbook(content: bytes, kind: FileKind, options: ReadOptions) -> Table:
    """Read the sheet that `options.sheets` names, or else the only one that has the required columns."""
    workbook = fastexcel.read_excel(content)
    named_sheets = [name for name in workbook.sheet_names if name in options.sheets]
    if options.sheets and not named_sheets and not options.is_shared:
        raise Problem(f"no sheet {format_values(options.sheets)} among {format_values(workbook.sheet_names)}")
    tables = {}
    problems = []
    for name in named_sheets or workbook.sheet_names:
        frame = workbook.load_sheet(name, header_row=None, dtypes="string").to_polars()
        if not frame.is_empty():
            try:
                tables[name] = read_delimited(frame.write_csv(include_header=False), kind, options)
            except Problem as problem:
                problems.append(problem)
    if not tables:
        raise problems[0] if problems else Problem("the sheet is empty")
    fields = {name: find_fields(table.names, kind, options) for name, table in tables.items()}
    candidates = [name for name in tables if fields[name] >= set(REQUIRED_FIELDS[kind])] or list(tables)
    if named_sheets and options.is_shared:  # the files of several kinds may be sheets of one workbook
        max_field_count = max(len(fields[name]) for name in candidates)
        candidates = [name for name in candidates if len(fields[name]) == max_field_count]
    sheet_name = candidates[0]
    if len(candidates) > 1:
        flag = format_flag("--sheet", sheet_name)
        raise Problem(f"it has the sheets {format_values(candidates)}: name one, as in {flag}")
    table = tables[sheet_name]
    table.sheet_name = sheet_name
    if other_sheets := [name for name in workbook.sheet_names if name != sheet_name]:
        table.notes.append(f"read the sheet {sheet_name!r}, and ignored {format_values(other_sheets)}")
    return table


def _decode_json(text: str) -> list[Record]:
    """Return the objects of JSON Lines or of a JSON array, which may be the only member of an object."""
    if text.lstrip().startswith("["):
        return msgspec.json.decode(text, type=list[Record])
    records: list[Record] = msgspec.json.Decoder(dict[str, Any]).decode_lines(text)
    if len(records) == 1 and len(records[0]) == 1:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(next(iter(records[0].values())), list[Record])
    return records


def _decode_xml_feed(text: str) -> list[Record]:
    """Return the children of each `item` or `entry` of an RSS or Atom feed. A repeated child is a list."""
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise Problem(f"it is not well-formed XML: {error}") from error
    records = []
    for entry in (*root.iterfind("{*}channel/{*}item"), *root.iterfind("{*}entry")):
        texts_by_name: dict[str, list[str]] = {}
        for child in entry:
            texts_by_name.setdefault(child.tag.rpartition("}")[2], []).append((child.text or "").strip())
        records.append(
            {name: texts if len(set(texts)) > 1 else texts[0] for name, texts in texts_by_name.items()}
        )
    if not records:
        raise Problem("it is XML, but not an RSS or Atom feed with items: export it as CSV or JSON Lines")
    return records


def _select_array(table: RecordTable, kind: FileKind, options: ReadOptions) -> str | None:
    """Return the path of the array whose elements are the rows, or None if the records are.

    Without `options.each`, that is the array which the user's item path leads through; or else the one
    which holds the item ids of records that have none elsewhere.
    """
    if options.each:
        path = table.find_column(options.each) or options.each
        if table.find_array_holders(path).any():
            return path
    item_paths = options.get_paths(kind, "item") or ()
    for array_path in table.array_keys:
        if any(path.startswith(f"{array_path}.") and not table.find_column(path) for path in item_paths):
            return array_path
    item_names = [name for name in table.names if table.get_match_name(name) in COLUMN_ALIASES[kind]["item"]]
    item_names += filter(None, map(table.find_column, item_paths))
    candidates = []
    for path, keys in table.array_keys.items():
        if "item" in find_fields(keys, kind, ReadOptions()):
            has_array = table.find_array_holders(path)
            if all(table.read_column(name).filter(has_array).null_count() for name in item_names):
                candidates.append(path)
    if len(candidates) > 1:
        raise Problem(
            f"the arrays {format_values(candidates)} all hold items: name the one that yields the rows, "
            f"as in {format_flag('--each', candidates[0])}"
        )
    return candidates[0] if candidates else None
