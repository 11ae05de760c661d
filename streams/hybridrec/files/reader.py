"""Maps a table's columns to fields, and records every decision in a report."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl

from hybridrec.domain.events import MAX_AMOUNT, MAX_ID_LENGTH
from hybridrec.domain.mapping import WILDCARD
from hybridrec.errors import Problem
from hybridrec.files import parsing
from hybridrec.files.names import COLUMN_ALIASES, find_fields
from hybridrec.files.options import FileKind, ReadOptions
from hybridrec.files.report import ReadReport, format_flag, format_values
from hybridrec.files.tables import Table
from hybridrec.files.times import TimestampParser
from hybridrec_core.data.columns.ids import parse_ids

ROW_INDEX = "row index"  # the column of `FieldReader.frame` that refers to the table
SAMPLE_ROW_COUNT = 10_000
MIN_EVIDENCE_COUNT = 5  # fewer values say nothing about their column
MAX_LISTED_COLUMNS = 100
LINE_FIELDS = ("item", "quantity", "rating", "type", "price", "total")  # of a line, not of its order
OBJECT_FIELDS = ("tags", "categories", "attributes")  # these may be read from a JSON object


class FieldReader:
    """Builds `frame`, a column for each field, from the `table` of a file of `kind`.

    Attributes:
        frame: The rows that have not been skipped, with ROW_INDEX.
        explicit_columns: The columns that `options` name for each field; none if they omit the field.
        filter_columns: The column that each path of `options.where` was applied to.
        dropped_rows: For each field, the indices of the rows whose cell was unreadable.
    """

    def __init__(self, path: Path, table: Table, kind: FileKind, options: ReadOptions) -> None:
        """Raise a `Problem` if `options` are for this file alone, and name a column that it lacks."""
        self.table = table
        self.kind = kind
        self.options = options
        self.report = ReadReport(path, notes=list(table.notes))
        self.frame = pl.select(pl.int_range(table.row_count, dtype=pl.UInt32).alias(ROW_INDEX))
        self.timestamp_parser = TimestampParser(options)
        self.explicit_columns = self._resolve_explicit_columns()
        self.filter_columns: dict[str, str] = {}
        self.dropped_rows: dict[str, set[int]] = {}
        self._group_starts: pl.Series | None = None

    def find_columns(self, field_name: str, aliases: Sequence[str] | None = None) -> list[str]:
        """Return the user's columns for a field, or else the unused ones that match its first alias.

        An empty column matches only if no other does. By default, `aliases` are those of COLUMN_ALIASES.
        """
        if field_name in self.explicit_columns:
            return self.explicit_columns[field_name]
        names = self.find_aliased(aliases or COLUMN_ALIASES[self.kind][field_name], field_name)
        if not names:
            return []
        best_name = next((name for name in names if self.table.read_column(name).count()), names[0])
        if field_name not in LINE_FIELDS:
            return [best_name]
        match_name = self.table.get_match_name(best_name)
        names = [name for name in names if self.table.get_match_name(name) == match_name]
        return sorted(names, key=lambda name: not self.table.is_element_path(name))

    def find_aliased(self, aliases: Iterable[str], field_name: str = "") -> list[str]:
        """Return the unused columns that match `aliases` and may hold `field_name`, in the aliases' order."""
        names_by_alias: dict[str, list[str]] = {}
        for name in self.list_unused_columns(include_objects=field_name in OBJECT_FIELDS):
            names_by_alias.setdefault(self.table.get_match_name(name), []).append(name)
        return [name for alias in aliases for name in names_by_alias.get(alias, ())]

    def list_unused_columns(self, *, include_objects: bool = False) -> list[str]:
        """Return the columns that no field has been read from, and that the user has named for none."""
        assignments = (*self.report.columns.values(), *self.explicit_columns.values())
        used_names = {name for names in assignments for name in names}
        used_prefixes = tuple(f"{name}." for name in used_names & self.table.object_names)
        return [
            name
            for name in self.table.names
            if name not in used_names
            and not name.startswith(used_prefixes)
            and (include_objects or name not in self.table.object_names)
        ]

    def list_undecided_columns(self) -> list[str]:
        """Return the unused columns that the user has not filtered on either."""
        return [name for name in self.list_unused_columns() if name not in self.filter_columns.values()]

    def is_unmapped(self, field_name: str) -> bool:
        """Return whether a field has no column, although the user did not omit it."""
        return field_name not in self.frame and field_name not in self.explicit_columns

    def group_rows(self, name: str) -> None:
        """Treat adjacent rows with equal values in the column `name` as the lines of one order or product.

        From then on, a column that is empty on all but the first lines of groups applies to all their lines.
        """
        column = self.table.read_column(name)
        is_continuation = (column == column.shift()).fill_null(False)
        if is_continuation.any():
            row_indices = pl.int_range(len(column), dtype=pl.UInt32, eager=True)
            self._group_starts = row_indices.set(is_continuation, None).forward_fill()

    def is_group_column(self, name: str) -> bool:
        """Return whether the column `name` has values only on the first lines of groups; see `group_rows`."""
        column = self.table.read_column(name)
        if self._group_starts is None or not column.null_count():
            return False
        return not column.filter(self._group_starts == self._group_starts.shift()).count()

    def read_column(self, name: str, *, is_line_field: bool = False) -> pl.Series:
        """Return the column `name` for the rows of `frame`. A line field never applies to a whole group."""
        column = self.table.read_column(name)
        if self._group_starts is not None and not is_line_field and self.is_group_column(name):
            column = column.gather(self._group_starts)
        return self.select_rows(column)

    def select_rows(self, column: pl.Series) -> pl.Series:
        """Return the elements of `column`, which is as long as the table, for the rows of `frame`."""
        return column if len(column) == len(self.frame) else column.gather(self.frame[ROW_INDEX])

    def sample_column(self, name: str) -> pl.Series:
        """Return evenly spaced non-empty cells of the column `name`, among the rows of `frame`."""
        cells = self.read_column(name).drop_nulls()
        cells = cells.gather_every(len(cells) // SAMPLE_ROW_COUNT + 1)
        return cells.filter(~parsing.is_null_marker(cells))

    def add_field(self, field_name: str, names: Sequence[str] | None = None) -> bool:
        """Add a string column to `frame`: the first non-empty cell of the columns `names`, after `--value`.

        By default, `names` are those of `find_columns`. Returns whether there are any.
        """
        names = self.find_columns(field_name) if names is None else names
        if not names:
            return False
        column, *fallbacks = (
            self.read_column(name, is_line_field=field_name in LINE_FIELDS) for name in names
        )
        for fallback in fallbacks:
            column = column.fill_null(fallback)
        replacements = self.options.get_replacements(self.kind, field_name)
        self.set_column(parsing.replace_values(column.alias(field_name), replacements))
        self.report.columns[field_name] = list(names)
        return True

    def require_field(self, field_name: str, names: Sequence[str] | None = None) -> None:
        """Do as `add_field` does, but raise a `Problem` if there is no column."""
        if not self.add_field(field_name, names):
            raise self._build_missing_column_error(field_name)

    def set_column(self, column: pl.Series | pl.Expr) -> None:
        """Add `column` to `frame`, or replace the column of its name."""
        self.frame = self.frame.with_columns(column)

    def apply_filters(self) -> None:
        """Skip the rows that `options.where` excludes.

        Raises:
            Problem: A filter has no column, or matches no row. If it is shared, it does not apply instead.
        """
        excluded_rows = {}
        line_fields = COLUMN_ALIASES[self.kind].keys() & LINE_FIELDS
        for path, allowed_values in self.options.where.items():
            name = self.table.find_column(path)
            if name is None:
                if not self.options.is_shared:
                    raise Problem(f"--where: no column {path!r} among {self.format_columns()}")
                continue
            is_line_field = any(name in self.find_columns(field_name) for field_name in line_fields)
            column = self.read_column(name, is_line_field=is_line_field)
            is_allowed = column.fill_null(parsing.EMPTY_CELL).is_in(list(allowed_values))
            if WILDCARD in allowed_values:
                is_allowed |= column.is_not_null()
            flag = format_flag("--where", f"{path}={','.join(allowed_values)}")
            if is_allowed.any() or column.is_empty():
                self.filter_columns[path] = name
                excluded_rows[flag] = self.frame[ROW_INDEX].filter(~is_allowed)
            elif self.options.is_shared:
                self.report.notes.append(f"{flag} matches no row, so it is not applied to this file")
            else:
                values = format_values(parsing.list_distinct(column))
                raise Problem(f"{flag} matches no row: the values are {values}")
        for flag, row_indices in excluded_rows.items():
            self.skip_rows(f"a value that {flag} excludes", pl.col(ROW_INDEX).is_in(row_indices.implode()))

    def skip_malformed_rows(self) -> None:
        """Skip the rows that are wider than the header, and remove those whose fields are all empty."""
        if self.table.overflow is not None and self.table.overflow.count():
            self.skip_rows("more cells than the header", self.select_rows(self.table.overflow).is_not_null())
        self.frame = self.frame.filter(pl.any_horizontal(pl.col(pl.String).is_not_null()))

    def skip_rows(self, cause: str, is_skipped: pl.Series | pl.Expr) -> None:
        """Remove the rows where `is_skipped` is true from `frame`, and count them under `cause`."""
        kept_rows = self.frame.filter(~is_skipped.fill_null(False))
        self.report.skipped_counts += Counter({cause: len(self.frame) - len(kept_rows)})
        self.frame = kept_rows

    def parse_id_field(self, field_name: str, *, is_required: bool) -> None:
        """Normalize a field's ids. An over-long id skips its row if `is_required`, or else is dropped."""
        ids = parse_ids(self.frame[field_name])
        self.set_column(ids)
        if (ids.str.len_bytes() > MAX_ID_LENGTH).any():  # faster than counting characters
            is_too_long = (ids.str.len_chars() > MAX_ID_LENGTH).fill_null(False)
            cause = f"a {field_name} of over {MAX_ID_LENGTH} characters"
            if is_required:
                self.skip_rows(cause, is_too_long)
            else:
                self.drop_cells(field_name, cause, is_too_long)
                self.set_column(ids.set(is_too_long, None))

    def parse_number_field(self, field_name: str) -> None:
        """Convert a field to Float64, as `set_parsed_column` does."""
        parsing.check_decimal_point(self.frame[field_name], self.options)
        numbers = parsing.parse_numbers(self.frame[field_name], self.options)
        self.set_parsed_column(numbers.set((numbers.abs() > MAX_AMOUNT).fill_null(False), None))

    def parse_timestamp_field(self, field_name: str) -> None:
        """Convert a field to epoch milliseconds, as `set_parsed_column` does."""
        self.set_parsed_column(self.timestamp_parser.parse_column(self.frame[field_name]))

    def set_parsed_column(self, parsed: pl.Series) -> None:
        """Replace the string column `parsed.name` of `frame`, and report the cells that did not parse.

        Raises:
            Problem: Most cells did not parse, so that the column does not hold this field.
        """
        field_name = parsed.name
        texts = self.frame[field_name]
        self.set_column(parsed)
        if parsed.null_count() == texts.null_count():
            return
        is_unreadable = texts.is_not_null() & parsed.is_null() & ~parsing.is_null_marker(texts)
        unreadable_texts = texts.filter(is_unreadable)
        example = format_values(unreadable_texts[:1])
        is_majority = len(unreadable_texts) >= max(MIN_EVIDENCE_COUNT, parsed.count() + 1)
        if is_majority and field_name != "launches":  # most items may have launched before 1970
            raise Problem(
                f"most values of the column {format_values(self.report.columns[field_name])} are no "
                f"{field_name}, such as {example}. Name another column with --column {field_name}=COLUMN, "
                f"replace values with --value {field_name}:OLD=NEW, or omit it with --column {field_name}="
            )
        self.drop_cells(field_name, f"an unreadable {field_name}, such as {example}", is_unreadable)

    def get_field_frame(self) -> pl.DataFrame:
        """Return the columns of `frame` that are fields, in the order of COLUMN_ALIASES."""
        return self.frame.select(name for name in COLUMN_ALIASES[self.kind] if name in self.frame)

    def drop_cells(self, field_name: str, cause: str, is_dropped: pl.Series) -> None:
        """Report the cells of a field where `is_dropped` is true, under `cause`."""
        row_indices = self.frame[ROW_INDEX].filter(is_dropped)
        self.dropped_rows.setdefault(field_name, set()).update(row_indices)
        self.report.dropped_counts += Counter({cause: len(row_indices)})

    def format_columns(self) -> str:
        """Return the names of the table's columns, for a message."""
        return f"[{format_values(self.table.names, MAX_LISTED_COLUMNS)}]"

    def _resolve_explicit_columns(self) -> dict[str, list[str]]:
        columns = {}
        for field_name in COLUMN_ALIASES[self.kind]:
            paths = self.options.get_paths(self.kind, field_name)
            if paths is None:
                continue
            names = [name for name in map(self.table.find_column, paths) if name is not None]
            is_for_this_file = (
                not self.options.is_shared or f"{self.kind}.{field_name}" in self.options.columns
            )
            if paths and not names and is_for_this_file:
                raise self._build_missing_column_error(field_name)
            if is_for_this_file and len(names) < len(paths):
                absent_paths = [path for path in paths if self.table.find_column(path) is None]
                self.report.notes.append(f"there is no column {format_values(absent_paths)}")
            if names or not paths:
                columns[field_name] = list(dict.fromkeys(names))
        return columns

    def _build_missing_column_error(self, field_name: str) -> Problem:
        message = (
            f"no column for the {field_name} among {self.format_columns()}. "
            f"Name it, as in --column {field_name}=COLUMN"
        )
        if self.options.has_header and not find_fields(self.table.names, self.kind, ReadOptions()):
            message += "; if the first line is data, pass --no-header and a column number from 1"
        return Problem(message)
