"""Packing purchase events into the arguments of write_purchases.lua."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from hybridrec.domain.events import Id, Purchase
from hybridrec.domain.semantics import ERASURE_CODE, MERGE_CODE, RETURN_CODE, TypeCodes, classify_events
from hybridrec.store.connection import hash_id, hash_ids
from hybridrec.store.erasures import EXACT_ID_PREFIX, Erasure, EventTimes, resolve_erasures
from hybridrec.store.records import RECORD_DTYPE, TYPE_CODE_BITS, pack_records
from hybridrec.store.revenue import NO_VALUE, REVENUE_DTYPE, VALUE_DTYPE
from hybridrec_core.numeric.arrays import Array


class PurchaseHeader(msgspec.Struct, array_like=True, kw_only=True):
    """The first of one shard's arguments."""

    users: Sequence[Id] = []
    record_counts: list[int] = []  # of each user
    item_ids: Sequence[Id] = []  # of each record
    erasures: list[tuple[Any, ...]] = []  # as `erase_user` takes them
    merges: list[tuple[Any, ...]] = []  # the arguments of `add_merge`
    visitors: list[tuple[Any, ...]] = []  # the arguments of `add_visitor`


def pack_purchases(
    events: list[Purchase], user_hashes: Array, times: EventTimes, type_codes: TypeCodes, shard_count: int
) -> dict[int, tuple[bytes, ...]]:
    """Return the header, records, alternate idempotency hashes and values, for each shard with `events`.

    `user_hashes` selects each event's shard. For a merge, it also selects the side: `user` or `into`.
    """
    codes, amounts, values = _compute_columns(events, type_codes)
    shards = user_hashes % shard_count
    idempotency_hashes = _hash_idempotency_keys([event.id for event in events])
    alternate_ids = [event.alternate_id for event in events]
    has_alternates = alternate_ids.count(None) < len(events)
    alternate_hashes = _hash_idempotency_keys(alternate_ids) if has_alternates else None

    is_erasure = codes == ERASURE_CODE
    erasure_indices = np.flatnonzero(is_erasure).tolist()
    exact_indices = {index for index in erasure_indices if str(events[index].id).startswith(EXACT_ID_PREFIX)}
    erasures, times_ms = resolve_erasures(user_hashes, is_erasure, times, exact_indices)
    headers: dict[int, PurchaseHeader] = defaultdict(PurchaseHeader)
    for erasure in erasures:
        index = erasure.event_index
        entry = _encode_erasure(str(events[index].user), int(idempotency_hashes[index]), erasure)
        headers[int(shards[index])].erasures.append(entry)
    for index in np.flatnonzero(codes == MERGE_CODE).tolist():
        header = headers[int(shards[index])]
        merge = events[index]
        if merge.user == merge.into:
            continue
        if int(user_hashes[index]) == hash_id(str(merge.user)):
            header.merges.append(
                (merge.user, (int(times_ms[index]), merge.into, int(idempotency_hashes[index])))
            )
        else:
            header.visitors.append((merge.into, merge.user, int(times.times_ms[index])))

    item_ids = [event.item or "" for event in events]  # an erasure or a merge has no item
    records = pack_records(
        item_keys=hash_ids(item_ids) >> TYPE_CODE_BITS,
        type_codes=codes,
        idempotency_hashes=idempotency_hashes,
        times_ms=times_ms,
        amounts=amounts,
    )
    order = np.lexsort((user_hashes, shards))
    order = order[codes[order] >= 0]
    shard_bounds = np.searchsorted(shards[order], np.arange(shard_count + 1, dtype=np.uint64))
    payloads: dict[int, tuple[bytes, ...]] = {}
    for shard in {*np.flatnonzero(np.diff(shard_bounds)).tolist(), *headers}:
        shard_order = order[shard_bounds[shard] : shard_bounds[shard + 1]]
        indices = shard_order.tolist()
        event_counts = Counter([events[index].user for index in indices])
        header = headers[shard]
        header.users = list(event_counts)
        header.record_counts = list(event_counts.values())
        header.item_ids = [item_ids[index] for index in indices]
        columns = (records, alternate_hashes, values)
        packed_columns = (b"" if column is None else column[shard_order].tobytes() for column in columns)
        payloads[shard] = (msgspec.msgpack.encode(header), *packed_columns)
    return payloads


def pack_event_entries(
    events: Sequence[Purchase], times_ms: Array, type_codes: TypeCodes
) -> tuple[Array, Array]:
    """Return the record and the revenue entry of each of `events`, which are neither erasures nor merges.

    The entry of an event without revenue has NO_VALUE.
    """
    codes, amounts, values = _compute_columns(events, type_codes)
    records = pack_records(
        item_keys=hash_ids([event.item for event in events]) >> TYPE_CODE_BITS,
        type_codes=codes,
        idempotency_hashes=_hash_idempotency_keys([event.id for event in events]),
        times_ms=times_ms,
        amounts=amounts,
    )
    entries = np.empty(len(events), REVENUE_DTYPE)
    entries[list(RECORD_DTYPE.names or ())] = records
    entries["value"] = NO_VALUE if values is None else values
    return records, entries


def _encode_erasure(user: str, idempotency_hash: int, erasure: Erasure) -> tuple[Any, ...]:
    """Return `erasure` as lua/erasure.lua takes it."""
    _, *times_ms = erasure
    return user, f"{hash_id(user):x}", idempotency_hash, *times_ms


def _compute_columns(events: Sequence[Purchase], type_codes: TypeCodes) -> tuple[Array, Array, Array | None]:
    """Return the stored type code, the amount and the value of each of `events`; no values without prices."""
    quantities = _convert_numbers([event.quantity for event in events])
    codes, amounts = classify_events(
        np.array([type_codes[event.type] for event in events], np.int16),
        quantities,
        _convert_numbers([event.rating for event in events]),
    )
    prices = _convert_numbers([event.price for event in events])
    has_value = ~np.isnan(prices) & (codes <= RETURN_CODE)
    if not has_value.any():
        return codes, amounts, None
    values = np.abs(prices * np.nan_to_num(quantities, nan=1))
    return codes, amounts, np.where(has_value, values, NO_VALUE).astype(VALUE_DTYPE)


def _convert_numbers(numbers: list[float | None]) -> Array:
    """Return `numbers` as float64, with NaN for None."""
    if numbers.count(None) == len(numbers):
        return np.full(len(numbers), np.nan)
    return np.array([np.nan if number is None else number for number in numbers])


def _hash_idempotency_keys(keys: Sequence[Any]) -> Array:
    """Return the stored hash of each of `keys`, as big-endian uint32: 0 for None, and never 0 otherwise."""
    if keys.count(None) == len(keys):
        return np.zeros(len(keys), ">u4")
    hashes = hash_ids(["" if key is None else str(key) for key in keys])
    return np.where(hashes == hash_id(""), 0, hashes % (2**32 - 1) + 1).astype(">u4")
