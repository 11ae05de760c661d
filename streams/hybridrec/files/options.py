"""The user's options for reading files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hybridrec.settings import InputKind

type FileKind = InputKind | Literal["lists"]
type AttributeType = Literal["text", "number", "boolean", "list"]


class AttributeColumn(NamedTuple):
    """Where an items file has one attribute."""

    paths: Sequence[str]  # the first non-empty one counts
    type: AttributeType | None = None  # None infers it


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What cannot be detected from a file. `columns`, `each`, `where` and `values` mean what a source's do.

    Attributes:
        columns: The paths of each field, of which the first non-empty one counts. No path omits the field.
            A key `KIND.FIELD` applies only to the file of that kind, and so does one in `values`.
        each: The path of an array that yields one row for each element.
        where: The allowed values at each path. `*` allows any non-empty value, and `null` an empty one.
        values: For each field, the replacement of each value. `*` matches any other, and None is no value.
        attributes: The column of each attribute, by name. In `values`, its field is `attributes.NAME`.
        sheets: The names of the sheets to choose from in a workbook.
        has_header: If false, the columns of a delimited file or a sheet are named 1, 2, 3 and so on.
        is_shared: Whether the options are for several files, so that each takes only those that fit it.
    """

    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    each: str | None = None
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)
    values: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    attributes: Mapping[str, AttributeColumn] = field(default_factory=dict)
    sheets: Sequence[str] = ()
    has_header: bool = True
    encoding: str = "utf-8"
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal["point", "comma"] | None = None
    is_shared: bool = False

    def get_paths(self, kind: FileKind, field_name: str) -> Sequence[str] | None:
        """Return the paths that the user gave for a field of a file of `kind`, or None if there are none."""
        return self.columns.get(f"{kind}.{field_name}", self.columns.get(field_name))

    def get_replacements(self, kind: FileKind, field_name: str) -> dict[str, str | None]:
        """Return the replacement of each value of a field of a file of `kind`."""
        return {**self.values.get(field_name, {}), **self.values.get(f"{kind}.{field_name}", {})}
