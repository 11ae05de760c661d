"""A file's content as named columns of strings, whether it is flat or holds nested records."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, override

import msgspec
import polars as pl

from hybridrec.domain.mapping import ABSENT, FieldMapping, resolve_path
from hybridrec.files.names import normalize_name
from hybridrec_core.data.columns.cells import format_cells, format_column, strip_cells

MAX_PATH_COUNT = 2000  # beyond this, a nested value is found only if the user names its path
MAX_PATH_DEPTH = 6
type Record = dict[str, Any]


class Table(ABC):
    """Columns of equal length, which are converted to strings on first use.

    Attributes:
        names: The name, or dotted path, of each column.
        format_1_names: The columns that idempotency keys of format 1 are derived from; see format_1.py.
        object_names: The paths that hold objects, whose members are further columns.
        each: The path of the array that yields the rows, if there is one.
        record_indices: With `each`, the index of the record that each row comes from.
        overflow: The first cell of each row beyond the header's width, if the format allows one.
        is_typed: Whether the format tells numbers and Booleans from text, as JSON and Parquet do.
        has_explicit_nulls: Whether the format tells a null from an absent key.
        sheet_name: The sheet, if the file is a workbook.
        notes: What the user should know about how the file was opened.
    """

    def __init__(self, names: Sequence[str], row_count: int) -> None:
        self.names = list(names)
        self.row_count = row_count
        self.format_1_names = list(names)
        self.object_names: set[str] = set()
        self.each: str | None = None
        self.record_indices: pl.Series | None = None
        self.overflow: pl.Series | None = None
        self.is_typed = False
        self.has_explicit_nulls = False
        self.sheet_name = ""
        self.notes: list[str] = []
        self._columns: dict[str, pl.Series] = {}

    def read_column(self, name: str) -> pl.Series:
        """Return the column `name`. Cells are stripped, empty cells are null, and nested values are JSON."""
        if name not in self._columns:
            self._columns[name] = strip_cells(self._load_column(name)).alias(name)
        return self._columns[name]

    def read_values(self, name: str) -> list[Any]:
        """Return the column `name` as JSON types. A time is ISO 8601 text, and NaN is None."""
        encoder = msgspec.json.Encoder(decimal_format="number")
        return msgspec.json.decode(encoder.encode(self._load_values(name)), type=list[Any])

    def find_column(self, path: str) -> str | None:
        """Return the name of the column that the user's `path` refers to, in any case, or None."""
        if path in self.names:
            return path
        return next((name for name in self.names if normalize_name(name) == normalize_name(path)), None)

    def is_element_path(self, name: str) -> bool:
        """Return whether the column `name` is inside the array `each`."""
        return self.each is not None and f"{name}.".startswith(f"{self.each}.")

    def get_match_name(self, name: str) -> str:
        """Return the column name `name` as it is compared with aliases."""
        return normalize_name(name.removeprefix(f"{self.each}.") if self.each else name)

    def find_explicit_nulls(self, name: str) -> set[int]:
        """Return the indices of the rows in which the column `name` is a JSON null, rather than absent."""
        return set()

    def find_absent_cells(self, name: str) -> set[int]:
        """Return the indices of the rows that lack the column `name`, rather than have it empty."""
        return set()

    @abstractmethod
    def _load_column(self, name: str) -> pl.Series:
        """Return the column `name` as strings."""

    @abstractmethod
    def _load_values(self, name: str) -> list[Any]:
        """Return the column `name` as Python objects."""


class FlatTable(Table):
    """The columns of a data frame."""

    def __init__(self, frame: pl.DataFrame) -> None:
        super().__init__(frame.columns, len(frame))
        self._frame = frame

    @override
    def _load_column(self, name: str) -> pl.Series:
        return format_column(self._frame.get_column(name))

    @override
    def _load_values(self, name: str) -> list[Any]:
        return self._frame.get_column(name).to_list()


class RecordTable(Table):
    """The values at each dotted path of nested records.

    Attributes:
        array_keys: For the path of each array of objects, the keys that its elements have.
    """

    def __init__(self, records: list[Record], *, has_explicit_nulls: bool) -> None:
        super().__init__([], len(records))
        self._records = records
        self.has_explicit_nulls = has_explicit_nulls
        self.array_keys: dict[str, list[str]] = {}
        self._top_level_keys = self._add_paths(records, "")
        self.format_1_names = self._top_level_keys

    def expand_array(self, path: str) -> None:
        """Make a row of each element of the array at `path`. A record without elements stays one row."""
        arrays = [_get_array(record, path) for record in self._records]
        indices = [index for index, array in enumerate(arrays) for _ in array or [None]]
        self.each = path
        self.record_indices = pl.Series(indices, dtype=pl.UInt32)
        self.row_count = len(indices)
        self.format_1_names = []
        self._columns.clear()
        elements = [element for array in arrays for element in array if isinstance(element, dict)]
        if elements:
            self.names = [name for name in self.names if name != path]
            self._add_paths(elements, f"{path}.")

    def find_array_holders(self, path: str) -> pl.Series:
        """Return, for each record, whether it has a non-empty array at `path`."""
        return pl.Series([bool(_get_array(record, path)) for record in self._records], dtype=pl.Boolean)

    @override
    def find_column(self, path: str) -> str | None:
        if path not in self.names and "." in path and self.read_column(path).count():
            return path  # such as a path with an array index
        return super().find_column(path)

    @override
    def find_explicit_nulls(self, name: str) -> set[int]:
        if self.each or not self.has_explicit_nulls:
            return set()
        return {index for index, record in enumerate(self._records) if resolve_path(record, name) is None}

    @override
    def find_absent_cells(self, name: str) -> set[int]:
        return set(self._load_column(name).is_null().arg_true())

    @override
    def _load_column(self, name: str) -> pl.Series:
        return format_cells(self._load_values(name))

    @override
    def _load_values(self, name: str) -> list[Any]:
        if self.is_element_path(name):
            return self._resolve_in_elements(name)
        if name in self._top_level_keys:  # faster than resolving a path
            values = [record.get(name) for record in self._records]
        else:
            resolved = (resolve_path(record, name) for record in self._records)
            values = [None if value is ABSENT else value for value in resolved]
        if self.record_indices is None:
            return values
        return [values[index] for index in self.record_indices.to_list()]

    def _resolve_in_elements(self, path: str) -> list[Any]:
        """Return the value at `path`, which starts with `each`, for each row."""
        mapping = FieldMapping(each=self.each, fields={"value": path})
        values: list[Any] = []
        for record in self._records:
            rows = mapping.map_record(record) if _get_array(record, self.each or "") else [{}]
            values += (row.get("value") for row in rows)
        return values

    def _add_paths(self, objects: list[Record], prefix: str) -> list[str]:
        """Add a column for each key, however nested, of the `objects` at `prefix`. Return their own keys."""
        keys = list({key: None for members in objects for key in members})
        for key in keys:
            if prefix and len(self.names) >= MAX_PATH_COUNT:
                break
            path = f"{prefix}{key}"
            self.names.append(path)
            values = (members.get(key) for members in objects)
            first_value = next(filter(None, values), None)
            if isinstance(first_value, dict) and prefix.count(".") < MAX_PATH_DEPTH:
                self.object_names.add(path)
                children = [first_value, *(value for value in values if isinstance(value, dict))]
                self._add_paths(children, f"{path}.")
            elif isinstance(first_value, list) and isinstance(first_value[0], dict):
                arrays = [first_value, *(value for value in values if isinstance(value, list))]
                elements = (element for array in arrays for element in array if isinstance(element, dict))
                self.array_keys[path] = list({name: None for element in elements for name in element})
        return keys


def _get_array(record: Record, path: str) -> list[Any]:
    """Return the array at `path`, or an empty one if `record` has none there."""
    value = resolve_path(record, path)
    return value if isinstance(value, list) else []
