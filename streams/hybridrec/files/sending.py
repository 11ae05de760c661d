"""Encodes a file's rows as Kafka records with idempotency keys, so that sending it again has no effect."""

import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
import polars as pl

from hybridrec.domain.events import ItemUpdate, hash_vote_identities
from hybridrec.domain.timestamps import MAX_PLAIN_EPOCH_MS, encode_timestamp
from hybridrec.errors import Problem
from hybridrec.files.items import NO_PARENT_IDS
from hybridrec.files.keys import derive_purchase_keys, derive_vote_identities
from hybridrec.files.rows import ParsedRows
from hybridrec.settings import Settings
from hybridrec_core.data.columns.timestamps import MIN_EPOCH_MS
lazy from hybridrec.domain.catalogue import Catalogue  # it imports SciPy

MAX_DELETED_FRACTION = 0.2  # of the catalogue, that a complete file may omit without --force


def count_erasures(rows: ParsedRows) -> int:
    """Return the number of rows whose type is `forget`."""
    return rows.report.row_counts["forget"]


def encode_purchases(rows: ParsedRows, settings: Settings) -> Iterator[bytes]:
    """Return a JSON record for each row of a purchases file.

    Without a timestamp column, the rows get consecutive milliseconds that end at the current time, so that
    row order is time order. If they are all erasures they get no keys, so that each sending erases anew.
    """
    frame = rows.frame
    if "timestamp" in frame or count_erasures(rows) < len(frame):
        frame = frame.with_columns(derive_purchase_keys(rows.reader, settings))
    if "timestamp" not in frame:
        now_ms = time.time_ns() // 10**6
        frame = frame.with_columns(timestamp=now_ms - pl.int_range(pl.len(), 0, -1, dtype=pl.Int64))
    return chain.from_iterable(map(_encode_purchase_chunk, frame.iter_slices()))


def encode_votes(rows: ParsedRows, settings: Settings) -> Iterator[bytes]:
    """Return a JSON record for each row of a tags file. It has a `vote_key` in place of its id and user."""
    frame = rows.frame.drop("id", "user", "timestamp", strict=False)
    frame = frame.with_columns(derive_vote_identities(rows.reader, settings))
    return chain.from_iterable(map(_encode_vote_chunk, frame.iter_slices()))


def find_omitted_ids(rows: ParsedRows, catalogue: Catalogue, *, force: bool) -> list[str]:
    """Return the ids of the items of `catalogue` that are not deleted, and that a complete file omits.

    Raises:
        Problem: The file is empty; or, unless `force`, it omits several items and over MAX_DELETED_FRACTION
            of the catalogue.
    """
    active_ids = {item_id for item_id, record in catalogue.records.items() if not record.deleted}
    omitted_ids = sorted(active_ids - _find_present_ids(rows, catalogue))
    exceeds_limit = len(omitted_ids) > max(MAX_DELETED_FRACTION * len(active_ids), 1)
    if (exceeds_limit and not force) or not rows.item_updates:
        raise Problem(
            f"the file is suspiciously short: it would hide {len(omitted_ids):,} of {len(active_ids):,} "
            "items. Nothing was sent; if that is right, add --force"
        )
    return omitted_ids


def build_complete_updates(
    rows: ParsedRows, catalogue: Catalogue, omitted_ids: list[str]
) -> list[ItemUpdate]:
    """Return the updates that make a complete file the whole of `catalogue`.

    They delete `omitted_ids`, and restore the items that are present. Both happen at the time of sending,
    since a row's own timestamp may be older than the deletion that it has to undo. An item also loses the
    attributes that the file has only for other items.
    """
    updates = []
    attribute_names = {name for update in rows.item_updates for name in update.attributes or ()}
    for update in rows.item_updates:
        if omitted_attributes := _find_omitted_attributes(update, attribute_names, catalogue):
            updates.append(ItemUpdate(update.item, attributes=omitted_attributes, timestamp=update.timestamp))
        current_fields: dict[str, Any] = {"deleted": update.deleted or None}
        if not update.parent and _has_placeholder_parent(str(update.item), rows, catalogue):
            current_fields["parent"] = None
        if update.timestamp is None:
            updates.append(msgspec.structs.replace(update, **current_fields))
        else:
            updates.append(msgspec.structs.replace(update, deleted=msgspec.UNSET))
            updates.append(ItemUpdate(update.item, **current_fields))
    stored_ids = _find_present_ids(rows, catalogue) & catalogue.records.keys()
    ids_without_update = stored_ids.difference(update.item for update in rows.item_updates)
    updates += (ItemUpdate(item_id, deleted=None) for item_id in sorted(ids_without_update))
    updates += (ItemUpdate(item_id, deleted=True) for item_id in omitted_ids)
    return updates


def _find_omitted_attributes(update: ItemUpdate, names: set[str], catalogue: Catalogue) -> dict[str, Any]:
    """Return None for each attribute among `names` that the item has in `catalogue`, and `update` lacks."""
    record = catalogue.records.get(str(update.item))
    stored_names = (
        {name for name, value in record.attributes.items() if value is not None} if record else set()
    )
    return dict.fromkeys(sorted(stored_names.intersection(names).difference(update.attributes or ())))


def _find_present_ids(rows: ParsedRows, catalogue: Catalogue) -> set[str]:
    """Return the ids that an items file lists, even in a skipped row, and the ids of their ancestors."""
    parents: dict[object, object] = {
        item_id: record.parent
        for item_id, record in catalogue.records.items()
        if record.parent and not _has_placeholder_parent(item_id, rows, catalogue)
    }
    parents |= {
        update.item: update.parent for update in rows.item_updates if update.parent is not msgspec.UNSET
    }
    present_ids: set[str] = set()
    new_ids = rows.listed_ids
    while new_ids:
        present_ids |= new_ids
        new_ids = {str(parents[item_id]) for item_id in new_ids if parents.get(item_id)} - present_ids
    return present_ids


def _has_placeholder_parent(item_id: str, rows: ParsedRows, catalogue: Catalogue) -> bool:
    """Return whether the item's stored parent is one of NO_PARENT_IDS, which the file does not list."""
    record = catalogue.records.get(item_id)
    return record is not None and record.parent in NO_PARENT_IDS and record.parent not in rows.listed_ids


def _encode_purchase_chunk(chunk: pl.DataFrame) -> list[bytes]:
    """Return the JSON records of `chunk`, with each timestamp as `encode_timestamp` gives it."""
    if chunk["timestamp"].is_between(MIN_EPOCH_MS, MAX_PLAIN_EPOCH_MS, closed="left").all():
        return _encode_chunk(chunk)
    rows = chunk.to_dicts()
    for row in rows:
        if row["timestamp"] is not None:
            row["timestamp"] = encode_timestamp(row["timestamp"])
    return list(map(msgspec.json.encode, rows))


def _encode_vote_chunk(chunk: pl.DataFrame) -> list[bytes]:
    """Return the JSON records of `chunk`, with its `id` and `user` hashed into `vote_key`."""
    is_removal = pl.col("remove").fill_null(False) if "remove" in chunk else pl.lit(False)
    identities = chunk.select("id", "item", pl.col("user").fill_null("None"), sign=1 - 2 * is_removal)
    columns = [column.to_list() for column in identities]
    hashes = hash_vote_identities(zip(*columns, zip(chunk["tag"].to_list()), strict=True))
    return _encode_chunk(chunk.drop("id", "user").with_columns(vote_key=pl.Series(list(hashes))))


def _encode_chunk(chunk: pl.DataFrame) -> list[bytes]:
    return chunk.to_struct().struct.json_encode().cast(pl.Binary).to_list()
