"""Reads the rows of a tags file as votes."""

from collections import Counter

import polars as pl

from hybridrec.domain.events import MAX_ID_LENGTH
from hybridrec.errors import Problem
from hybridrec.files import parsing
from hybridrec.files.reader import FieldReader
from hybridrec.files.report import format_flag, format_values

REMOVAL_ALIASES = ("removed", "isremoved", "deleted", "isdeleted", "action", "operation", "status")


def read_tags(reader: FieldReader) -> None:
    """Fill `reader.frame` with a row for each valid vote. Raise a `Problem` if a column is unclear."""
    reader.apply_filters()
    reader.require_field("item")
    for field_name in ("tag", "tags", "user", "id", "remove", "timestamp"):
        reader.add_field(field_name)
    if "tags" not in reader.frame and "tag" not in reader.frame:
        reader.require_field("tag")
    reader.skip_malformed_rows()
    reader.skip_rows("no item", pl.col("item").is_null())
    for field_name in ("item", "tag", "user", "id"):
        if field_name in reader.frame:
            reader.parse_id_field(field_name, is_required=field_name in ("item", "tag"))
    if "remove" in reader.frame:
        texts = reader.frame["remove"]
        removals = parsing.parse_booleans(texts)
        reader.set_column(removals)
        is_unreadable = texts.is_not_null() & removals.is_null() & ~parsing.is_null_marker(texts)
        example = format_values(texts.filter(is_unreadable)[:1])
        reader.skip_rows(f"an unreadable remove, such as {example}", is_unreadable)
    elif reader.is_unmapped("remove"):
        _check_removal_columns(reader)
    reader.frame = explode_tags(reader.frame)
    reader.skip_rows("no tag", pl.col("tag").is_null())
    is_too_long = pl.col("tag").str.len_chars() > MAX_ID_LENGTH
    reader.skip_rows(f"a tag of over {MAX_ID_LENGTH} characters", is_too_long)
    removal_count = int(reader.frame["remove"].sum()) if "remove" in reader.frame else 0
    reader.report.row_counts = +Counter(vote=len(reader.frame) - removal_count, removal=removal_count)


def explode_tags(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with its `tag` and `tags` columns as one column `tag`, null in a row without any."""
    if "tags" not in frame:
        return frame
    if "tag" not in frame:
        frame = frame.with_columns(tag=pl.lit(None, pl.String))
    tag_lists = [_collect_tags(tag, tags) for tag, tags in frame.select("tag", "tags").iter_rows()]
    return frame.drop("tags").with_columns(tag=pl.Series(tag_lists, dtype=pl.List(pl.String))).explode("tag")


def _collect_tags(tag: str | None, tags_cell: str | None) -> list[str | None]:
    """Return `tag` and the tags listed in `tags_cell`; or [None], which keeps the row to be counted."""
    tags: list[str | None] = [] if tag is None else [tag]
    tags += map(str, parsing.parse_list(tags_cell or "", parsing.TAG_SEPARATOR_PATTERN))
    return tags or [None]


def _check_removal_columns(reader: FieldReader) -> None:
    """Raise a `Problem` if an unused column may say that a vote is taken back."""
    for name in reader.find_aliased(REMOVAL_ALIASES):
        texts = parsing.list_distinct(reader.sample_column(name))
        if len(texts) > 1 and name in reader.list_undecided_columns():
            raise Problem(
                f"the column {name!r} may decide whether a row is a vote: it has {format_values(texts)}. "
                f"Select the votes with {format_flag('--where', f'{name}=VALUE')}; read it with "
                f"{format_flag('--column', f'remove={name}')}; or ignore it with --column remove="
            )
