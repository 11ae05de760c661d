"""The idempotency keys of a file's rows. They are a stored format: with other keys, a file counts again.

A row without an id gets `PREFIX#N`, where N counts the equal rows before it. PREFIX is its timestamp, so that
overlapping exports agree; in a file without timestamps, it is a hash that identifies the file.

Stores also hold the keys of format 1, which depend on the columns that it knows and on every value in them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import polars as pl
from xxhash import xxh3_64_hexdigest

from hybridrec.files import format_1
from hybridrec.files.reader import ROW_INDEX, FieldReader
from hybridrec.settings import Settings

UNDATED_PREFIX = "undated"  # for a row without a time, in a file whose other rows have one
_IDENTITY_FIELDS = ("user", "item", "tag", "type", "timestamp")


class _Format1Rows(NamedTuple):
    frame: pl.DataFrame  # the rows that format 1 reads, with ROW_INDEX and with a key as each `id`
    is_timed: bool  # whether the derived keys start with the rows' timestamps
    has_ids: bool  # whether any key may come from a column, rather than be derived


def derive_purchase_keys(reader: FieldReader, settings: Settings) -> pl.DataFrame:
    """Return `id` for each row of `reader.frame` and, if it differs in any, format 1's as `alternate_id`."""
    frame = reader.frame
    columns = format_1.match_columns(reader, reader.explicit_columns)
    format_1_rows = _read_format_1_rows(reader, columns, settings)
    format_1_keys = _look_up_keys(format_1_rows, frame)
    if "id" in frame and not frame["id"].null_count():
        keys = frame["id"]
    else:
        is_reusable = format_1_rows is not None and _has_current_keys(format_1_rows, frame)
        keys = format_1_keys if is_reusable and not format_1_keys.null_count() else _derive_keys(reader)
        if "id" in frame:
            keys = frame["id"].fill_null(keys)

    alternate_keys = _drop_equal_keys(format_1_keys, keys)
    # The file may have been sent before the user named the columns that format 1 does not know.
    default_fields = {"user", "item", *format_1.match_columns(reader, {})}
    if not columns.keys() <= default_fields:
        default_columns = {field: name for field, name in columns.items() if field in default_fields}
        earlier_keys = _look_up_keys(_read_format_1_rows(reader, default_columns, settings), frame)
        alternate_keys = alternate_keys.fill_null(_drop_equal_keys(earlier_keys, keys))
    if not alternate_keys.count():
        return pl.DataFrame({"id": keys})
    # An alternate key that is another row's id, for the same user and item, would make a row a resend of it.
    pairs = frame.select("user", "item")
    key_hashes = pairs.with_columns(key=keys).hash_rows()
    is_taken = pairs.with_columns(key=alternate_keys).hash_rows().is_in(key_hashes.implode())
    return pl.DataFrame({"id": keys, "alternate_id": alternate_keys.set(is_taken, None)})


def derive_vote_identities(reader: FieldReader, settings: Settings) -> pl.DataFrame:
    """Return the `id` and the `user` that identify each vote of `reader.frame`: format 1's, if it has any."""
    frame = reader.frame
    columns = format_1.match_columns(reader, reader.explicit_columns)
    format_1_rows = _read_format_1_rows(reader, columns, settings)
    old_frame = frame.clear() if format_1_rows is None else format_1_rows.frame
    old_identities = _select_vote_identities(old_frame)
    votes = frame.select(ROW_INDEX, "tag")
    old_votes = old_frame.select(ROW_INDEX, "tag")
    if votes.equals(old_votes):
        return old_identities
    votes = votes.with_columns(repeat=_count_earlier_duplicates(votes))
    old_votes = old_votes.with_columns(*old_identities, repeat=_count_earlier_duplicates(old_votes))
    votes = votes.join(old_votes, on=[ROW_INDEX, "tag", "repeat"], how="left", maintain_order="left")
    identities = _select_vote_identities(frame)
    keys = votes["id"].fill_null(identities["id"]).fill_null(_derive_keys(reader))
    users = votes["user"].zip_with(votes["id"].is_not_null(), identities["user"])
    return pl.DataFrame({"id": keys, "user": users})


def _select_vote_identities(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the columns `id` and `user` of `frame`, with nulls for an absent one."""
    absent_columns = {name: pl.lit(None, pl.String) for name in ("id", "user") if name not in frame}
    return frame.with_columns(**absent_columns).select("id", "user")


def _has_current_keys(format_1_rows: _Format1Rows, frame: pl.DataFrame) -> bool:
    """Return whether the keys of `format_1_rows` serve as the derived keys of the purchases in `frame`."""
    if format_1_rows.has_ids:
        return False
    if not format_1_rows.is_timed:  # they identify the file as well as any others
        return "timestamp" not in frame
    return _select_identity(frame).equals(_select_identity(format_1_rows.frame))


def _derive_keys(reader: FieldReader) -> pl.Series:
    """Return the key of each row of `reader.frame`, as if none had an id."""
    if "timestamp" in reader.frame:
        return _build_keys(reader.frame, pl.col("timestamp").cast(pl.String).fill_null(UNDATED_PREFIX))
    file_hash = xxh3_64_hexdigest(reader.report.path.read_bytes() + reader.table.sheet_name.encode())
    return _build_keys(reader.frame, pl.lit(file_hash))


def _read_format_1_rows(
    reader: FieldReader, columns: Mapping[str, str], settings: Settings
) -> _Format1Rows | None:
    """Return the rows and keys that format 1 reads from `columns`, or None if it refuses the file."""
    frame = format_1.read_frame(reader, columns, settings)
    if frame is None:
        return None
    is_timed = "timestamp" in frame and not frame["timestamp"].null_count()
    has_ids = "id" in frame
    if not has_ids or frame["id"].null_count():
        if is_timed:
            keys = _build_keys(frame, pl.col("timestamp"))
        else:
            keys = _build_keys(frame, pl.lit(xxh3_64_hexdigest(frame.drop(ROW_INDEX).write_csv().encode())))
        frame = frame.with_columns(id=frame["id"].fill_null(keys) if has_ids else keys)
    return _Format1Rows(frame, is_timed, has_ids)


def _look_up_keys(format_1_rows: _Format1Rows | None, frame: pl.DataFrame) -> pl.Series:
    """Return format 1's key for each row of `frame`; null for a row that it does not read."""
    if format_1_rows is None:
        return pl.repeat(None, len(frame), dtype=pl.String, eager=True)
    old_frame = format_1_rows.frame
    if old_frame[ROW_INDEX].equals(frame[ROW_INDEX]):
        return old_frame["id"]
    old_keys = old_frame.select(ROW_INDEX, "id")
    return frame.select(ROW_INDEX).join(old_keys, on=ROW_INDEX, how="left", maintain_order="left")["id"]


def _drop_equal_keys(other_keys: pl.Series, keys: pl.Series) -> pl.Series:
    """Return `other_keys` with null where they equal `keys`."""
    return other_keys.set((other_keys == keys).fill_null(False), None)


def _select_identity(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.select(name for name in _IDENTITY_FIELDS if name in frame)


def _build_keys(frame: pl.DataFrame, prefix: pl.Expr) -> pl.Series:
    """Return `PREFIX#N` for each row of `frame`."""
    counts = _count_earlier_duplicates(_select_identity(frame))
    return frame.select(pl.concat_str(prefix, counts, separator="#").alias("id")).to_series()


def _count_earlier_duplicates(frame: pl.DataFrame) -> pl.Series:
    """Return, for each row of `frame`, the number of equal rows before it."""
    # Grouping is slow, so it runs only on the few rows whose hash is not unique.
    row_indices = frame.hash_rows().is_duplicated().arg_true()
    counts = frame[row_indices].select(pl.int_range(pl.len()).over(frame.columns)).to_series()
    return pl.zeros(len(frame), pl.Int64, eager=True).scatter(row_indices, counts)
