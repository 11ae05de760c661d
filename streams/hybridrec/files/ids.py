"""The user and the item of each row of a purchases file, and the values that stand for neither."""

import polars as pl

from hybridrec.errors import Problem
from hybridrec.files.reader import FieldReader
from hybridrec.files.report import format_flag
from hybridrec_core.data.columns.ids import GUEST_WORDS, NULL_WORDS, PLACEHOLDER_IDS, find_missing_ids

ITEMLESS_TYPES = ["forget", "merge"]


def add_id_fields(reader: FieldReader) -> None:
    """Add the fields `user` and, if it has a column, `item`. Raise a `Problem` if either is ambiguous."""
    reader.require_field("user")
    if "user" not in reader.explicit_columns and (names := reader.find_aliased(["customeruniqueid"])):
        raise _build_ambiguity_error(reader, "user", names[0], "may differ between a customer's orders")
    if not reader.add_field("item", _find_item_columns(reader)) or "item" in reader.explicit_columns:
        return
    items = reader.frame["item"].drop_nulls()
    if reader.table.get_match_name(reader.report.columns["item"][0]) == "itemid":
        for name in reader.find_aliased(["sku", "productid"]):
            if reader.read_column(name).drop_nulls().is_duplicated().any() and items.is_unique().all():
                raise _build_ambiguity_error(reader, "item", name, "never repeats, as a line's id does not")


def add_into_field(reader: FieldReader) -> None:
    """Add the field `into`, if the file may have merges. With neither items nor types, every row is one."""
    if "type" in reader.frame:
        reader.add_field("into")
    elif "item" not in reader.frame and reader.add_field("into"):
        reader.set_column(pl.lit("merge").alias("type"))


def skip_rows_without_ids(reader: FieldReader) -> None:
    """Skip the rows that lack a valid user or item, and normalize those ids. ITEMLESS_TYPES need no item."""
    is_itemless = pl.lit(False)
    if "type" in reader.frame:
        is_itemless = pl.col("type").str.contains_any(ITEMLESS_TYPES, ascii_case_insensitive=True)
        is_itemless = is_itemless.fill_null(False)
    if "item" not in reader.frame:
        if not reader.frame.select(is_itemless.any()).item():
            reader.require_field("item")
        reader.set_column(pl.lit(None, pl.String).alias("item"))
    reader.skip_malformed_rows()
    reader.skip_rows("no user", _is_missing(reader, "user", (*NULL_WORDS, *GUEST_WORDS)))
    reader.skip_rows("no item", pl.lit(_is_missing(reader, "item", NULL_WORDS)) & ~is_itemless)
    for field_name in ("user", "item"):
        reader.parse_id_field(field_name, is_required=True)


def skip_incomplete_events(reader: FieldReader) -> None:
    """Skip the rows whose ids do not fit their converted `type`. Only a merge keeps its `into`."""
    is_merge = pl.col("type").eq_missing("merge")
    is_itemless = pl.col("type").is_in(ITEMLESS_TYPES).fill_null(False)
    reader.set_column(pl.when(~is_merge | ~pl.col("item").is_in(PLACEHOLDER_IDS)).then("item"))
    reader.skip_rows("no item", pl.col("item").is_null() & ~is_itemless)
    reader.skip_rows("a merge that has an item", is_merge & pl.col("item").is_not_null())
    if "into" not in reader.frame:
        reader.skip_rows("a merge, and no column for `into` (--column into=COLUMN takes them)", is_merge)
        return
    reader.set_column(pl.when(is_merge).then("into"))
    is_missing = _is_missing(reader, "into", (*NULL_WORDS, *GUEST_WORDS))
    reader.skip_rows("a merge into no user", is_merge & pl.lit(is_missing))
    reader.parse_id_field("into", is_required=True)


def check_guest_ids(reader: FieldReader, *, has_orders: bool) -> None:
    """Raise a `Problem` if the commonest customer has an id that shop systems write for every guest."""
    name = reader.report.columns["user"][0]
    if not reader.table.get_match_name(name).startswith("customer"):
        return
    guest_ids = {*NULL_WORDS, *GUEST_WORDS, *(["0"] if has_orders else [])}
    guest_ids -= reader.options.get_replacements(reader.kind, "user").keys()
    users = reader.frame["user"]
    if users.is_in(guest_ids).sum() <= 1:
        return
    if commonest_ids := guest_ids.intersection(users.mode()):
        guest_id = min(commonest_ids)
        raise Problem(
            f"the commonest value of the column {name!r} is {guest_id}, which may stand for all guests. "
            f"Skip those rows with --value user:{guest_id}= or keep them as one user with "
            f"--value user:{guest_id}={guest_id}"
        )


def _find_item_columns(reader: FieldReader) -> list[str]:
    """Return the item's columns. Beside a SKU, an `Item #` that is mostly 1, 2 or 3 numbers the lines."""
    names = reader.find_columns("item")
    if names and names[0].endswith("#") and reader.is_unmapped("item"):
        sample = reader.sample_column(names[0])
        if 2 * sample.is_in(["1", "2", "3"]).sum() > len(sample):
            return reader.find_aliased(["sku"])[:1] or names
    return names


def _is_missing(reader: FieldReader, field_name: str, null_words: tuple[str, ...]) -> pl.Series:
    """Return whether each id of a field is empty, in MISSING_IDS, or one of `null_words` among numbers.

    A value that `--value` produces is an id.
    """
    kept_ids = set(reader.options.get_replacements(reader.kind, field_name).values())
    return find_missing_ids(reader.frame[field_name], null_words, kept_ids)


def _build_ambiguity_error(reader: FieldReader, field_name: str, other_name: str, reason: str) -> Problem:
    """Return the error that asks to choose between a field's column, doubtful for `reason`, and another."""
    name = reader.report.columns[field_name][0]
    return Problem(
        f"the column {name!r} {reason}, and {other_name!r} may hold the {field_name}. Choose with "
        f"{format_flag('--column', f'{field_name}={other_name}')} or "
        f"{format_flag('--column', f'{field_name}={name}')}"
    )
