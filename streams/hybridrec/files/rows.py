"""Reads a file of any kind as validated rows, with a report of how it was read."""

from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from hybridrec.domain.events import ItemUpdate
from hybridrec.errors import Problem
from hybridrec.files.formats import READ_ERRORS, read_table
from hybridrec.files.items import build_item_updates, read_items
from hybridrec.files.options import FileKind, ReadOptions
from hybridrec.files.purchases import read_purchases
from hybridrec.files.reader import FieldReader
from hybridrec.files.report import ReadReport, format_causes
from hybridrec.files.tags import read_tags
from hybridrec.settings import Settings
from hybridrec_core.errors import InvalidInputError


@dataclass(frozen=True)
class ParsedRows:
    """The valid rows of a file.

    Attributes:
        reader: The table that they come from, and the columns that were chosen.
        item_updates: For an items file, one update for each item.
        listed_ids: For an items file, the ids of all its items, including those of skipped rows.
    """

    reader: FieldReader
    item_updates: list[ItemUpdate] = field(default_factory=list)
    listed_ids: set[str] = field(default_factory=set)

    @property
    def frame(self) -> pl.DataFrame:
        """A column for each field, with times as epoch milliseconds. A tags file has a row for each tag."""
        return self.reader.get_field_frame()

    @property
    def report(self) -> ReadReport:
        """What was used, ignored and skipped."""
        return self.reader.report


def read_rows(
    kind: FileKind, path: Path, options: ReadOptions, settings: Settings, *, complete: bool = False
) -> ParsedRows:
    """Read and validate the file at `path`, which holds rows of `kind`.

    Args:
        complete: Whether an items file is the whole catalogue, so that an empty cell clears its field.

    Raises:
        Problem: The file is unreadable or ambiguous, lacks a required column, or has no valid row.
    """
    if options.attributes and kind != "items" and not options.is_shared:
        raise Problem("--attribute is for a file of items")
    try:
        table = read_table(path, kind, options)
        if options.each and not table.each and not options.is_shared:
            raise Problem(f"--each: no record has an array at {options.each!r}")
        reader = FieldReader(path, table, kind, options)
        rows = ParsedRows(reader)
        match kind:
            case "purchases":
                read_purchases(reader, settings)
            case "tags":
                read_tags(reader)
            case "lists":
                _read_lists(reader)
            case "items":
                listed_ids = read_items(reader)
                rows = ParsedRows(reader, build_item_updates(reader, settings, complete=complete), listed_ids)
        if reader.frame.is_empty() and reader.report.skipped_counts:
            raise Problem(f"no row can be used: {format_causes(reader.report.skipped_counts)}")
    except (Problem, InvalidInputError, *READ_ERRORS) as error:
        raise Problem(f"{path}: {str(error).splitlines()[0]}") from error
    reader.report.ignored_columns = reader.list_undecided_columns()
    if reader.filter_columns:
        reader.report.columns["where"] = list(reader.filter_columns.values())
    return rows


def _read_lists(reader: FieldReader) -> None:
    """Fill `reader.frame` with the entries of another recommender's lists."""
    reader.apply_filters()
    for field_name in ("user", "item"):
        reader.require_field(field_name)
    number_fields = [field_name for field_name in ("rank", "score") if reader.add_field(field_name)]
    reader.skip_malformed_rows()
    for field_name in ("user", "item"):
        reader.skip_rows(f"no {field_name}", pl.col(field_name).is_null())
        reader.parse_id_field(field_name, is_required=True)
    for field_name in number_fields:
        reader.parse_number_field(field_name)
    reader.report.row_counts["list entry"] = len(reader.frame)
