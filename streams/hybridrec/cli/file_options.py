"""The flags of commands that read or write files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast, get_args

import click

lazy from hybridrec.domain.events import MAX_ATTRIBUTES_PER_UPDATE, InvalidEventError, validate_attribute_name
lazy from hybridrec.domain.mapping import ATTRIBUTE_PREFIX
lazy from hybridrec.files.names import COLUMN_ALIASES
lazy from hybridrec.files.options import AttributeColumn, AttributeType, ReadOptions
lazy from hybridrec.files.parsing import EMPTY_CELL

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def validate_output_path(_context: click.Context, _parameter: click.Parameter, path: Path) -> Path:
    """Return `path` if its directory exists. As a click callback, it fails before any work is done."""
    if not path.resolve().parent.is_dir():
        raise click.BadParameter(f"there is no directory {path.parent}")
    return path


def add_read_flags[Callback: Callable[..., Any]](callback: Callback) -> Callback:
    """Decorate a command's `callback` with the flags that `build_read_options` takes."""
    flags = [
        click.option(
            "--column",
            "column_flags",
            multiple=True,
            metavar="FIELD=PATH",
            help="The column, dotted path or column number of a field, as in user=CustomerID. "
            "Repeat it to take the first non-empty one. FIELD= omits the field.",
        ),
        click.option("--each", metavar="PATH", help="Make a row of each element of this array."),
        click.option(
            "--where",
            "where_flags",
            multiple=True,
            metavar="PATH=VALUE[,VALUE]",
            help="Take only the rows with one of these values. * is any non-empty value.",
        ),
        click.option(
            "--value",
            "value_flags",
            multiple=True,
            metavar="FIELD:SOURCE=TARGET",
            help="Replace a field's value, as in type:kauf=purchase. * is any other value.",
        ),
        click.option(
            "--attribute",
            "attribute_flags",
            multiple=True,
            metavar="NAME[=PATH]",
            help="Read a column of items as an attribute for filters, as in color=Farbe. Its type is "
            "inferred, or is given as in zip:text, with text, number, boolean or list.",
        ),
        click.option(
            "--no-header", is_flag=True, help="The first line is data; columns are numbered from 1."
        ),
        click.option("--sheet", "sheets", multiple=True, metavar="NAME", help="The sheet of a workbook."),
        click.option("--encoding", default="utf-8", show_default=True, help="The text encoding."),
        click.option(
            "--date-order",
            type=click.Choice(["dmy", "mdy"]),
            help="Day or month first, if a date is ambiguous.",
        ),
        click.option(
            "--decimal",
            type=click.Choice(["point", "comma"]),
            help="The decimal mark, if a number is ambiguous.",
        ),
    ]
    for add_flag in reversed(flags):
        add_flag(callback)
    return callback


def build_read_options(
    column_flags: tuple[str, ...],
    where_flags: tuple[str, ...],
    value_flags: tuple[str, ...],
    attribute_flags: tuple[str, ...],
    no_header: bool,
    **other_flags: Any,
) -> ReadOptions:
    """Return the options for the flags of `add_read_flags`. Raise BadParameter for a malformed one."""
    return ReadOptions(
        columns=_parse_column_flags(column_flags),
        where=_parse_where_flags(where_flags),
        values=_parse_value_flags(value_flags),
        attributes=_parse_attribute_flags(attribute_flags),
        has_header=not no_header,
        **other_flags,
    )


def _parse_column_flags(flags: tuple[str, ...]) -> dict[str, list[str]]:
    """Return the paths of each field."""
    columns: dict[str, list[str]] = {}
    for flag in flags:
        field_name, separator, path = flag.partition("=")
        if not separator or not _is_field(field_name):
            raise _build_field_error("--column", flag, "FIELD=PATH")
        paths = columns.setdefault(field_name, [])
        if path:
            paths.append(path)
    return columns


def _parse_attribute_flags(flags: tuple[str, ...]) -> dict[str, AttributeColumn]:
    """Return the column of each attribute, from flags of the form NAME[:TYPE][=PATH]."""
    columns: dict[str, AttributeColumn] = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        column = columns.get(name, AttributeColumn([]))
        base_name, separator, type_name = name.rpartition(":")
        if separator and type_name in get_args(AttributeType.__value__):
            name = base_name
            column = columns.get(name, column)._replace(type=cast(AttributeType, type_name))
        try:
            validate_attribute_name(name)
        except InvalidEventError as error:
            raise click.BadParameter(f"{flag!r}: {error}", param_hint="--attribute") from error
        columns[name] = column._replace(paths=[*column.paths, path or name])
    if len(columns) > MAX_ATTRIBUTES_PER_UPDATE:
        raise click.BadParameter(f"at most {MAX_ATTRIBUTES_PER_UPDATE} are allowed", param_hint="--attribute")
    return columns


def _parse_where_flags(flags: tuple[str, ...]) -> dict[str, list[str]]:
    """Return the allowed values at each path."""
    where: dict[str, list[str]] = {}
    for flag in flags:
        path, separator, values = flag.partition("=")
        if not separator or not path:
            raise click.BadParameter(f"{flag!r} is not PATH=VALUE[,VALUE]", param_hint="--where")
        where.setdefault(path, []).extend(value.strip() or EMPTY_CELL for value in values.split(","))
    return where


def _parse_value_flags(flags: tuple[str, ...]) -> dict[str, dict[str, str | None]]:
    """Return the replacement of each value of each field; None for an empty target."""
    values: dict[str, dict[str, str | None]] = {}
    for flag in flags:
        field_name, _, replacement = flag.partition(":")
        source, separator, target = replacement.rpartition("=")
        is_attribute = field_name.removeprefix("items.").startswith(ATTRIBUTE_PREFIX)
        if not separator or not (is_attribute or _is_field(field_name)):
            raise _build_field_error("--value", flag, "FIELD:SOURCE=TARGET")
        if field_name.endswith("type") and not target and not is_attribute:
            message = f"{flag!r} would make those rows purchases: name a type, or leave them out with --where"
            raise click.BadParameter(message, param_hint="--value")
        values.setdefault(field_name, {})[source or EMPTY_CELL] = target or None
    return values


def _is_field(name: str) -> bool:
    """Return whether `name` is a field of any kind of file, or is KIND.FIELD."""
    return any(name.removeprefix(f"{kind}.") in fields for kind, fields in COLUMN_ALIASES.items())


def _build_field_error(flag_name: str, flag: str, syntax: str) -> click.BadParameter:
    field_names = ", ".join(sorted({name for fields in COLUMN_ALIASES.values() for name in fields}))
    message = f"{flag!r} is not {syntax}, with a field among {field_names}"
    return click.BadParameter(message, param_hint=flag_name)
