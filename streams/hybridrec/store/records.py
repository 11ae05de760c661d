"""The stored layout of a user's history: 20-byte records, in order of arrival.

7 bytes   the item key, a hash of the item's id
1 byte    the event-type code
4 bytes   a hash of the idempotency key; zero for none
42 bits   the time, in epoch milliseconds
22 bits   the amount (quantity or rating): the high bits of a float32, without its sign
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hybridrec.domain.semantics import PURCHASE_CODE, RATING_CODE, expand_amounts
from hybridrec.errors import UnreachableError
from hybridrec.store.connection import hash_id
from hybridrec_core.data.interactions import Events, Histories
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import split_range

RECORD_DTYPE = np.dtype([("item_and_type", ">u8"), ("idempotency_hash", ">u4"), ("time_and_amount", ">u8")])
RECORD_BYTES = RECORD_DTYPE.itemsize
TYPE_CODE_OFFSET = 7
TYPE_CODE_BITS = 8
AMOUNT_BITS = 22
DROPPED_MANTISSA_BITS = 9
MAX_TIME_MS = 2**42 - 1
DECODE_BLOCK_USERS = 20_000
CACHE_SLOT_BITS = 19  # the low bits of an item key, which select its slot in a decoder's cache
CACHE_ROW_BITS = CACHE_SLOT_BITS + TYPE_CODE_BITS  # what the rest of the key leaves of a slot's 64 bits


class UnknownItemError(UnreachableError):
    """A history holds an item key that the catalogue does not, or not yet."""


def compute_item_key(item_id: str) -> int:
    """Return the 56-bit hash that stands for `item_id` in records."""
    return hash_id(item_id) >> TYPE_CODE_BITS


def count_events(history: bytes) -> int:
    """Return the number of events in a packed `history`."""
    return len(history) // RECORD_BYTES


def is_recipient(history: bytes, *, include_visitors: bool) -> bool:
    """Return whether the user with this packed `history` gets a published list and joins audiences.

    A user without a purchase or a rating does only if `include_visitors`.
    """
    if not history:
        return False
    return include_visitors or min(history[TYPE_CODE_OFFSET::RECORD_BYTES]) <= RATING_CODE


def pack_records(
    *,
    item_keys: Array,
    type_codes: Array | int,
    idempotency_hashes: Array | int,
    times_ms: Array | int,
    amounts: Array | float,
) -> Array:
    """Return an array of RECORD_DTYPE with one record for each of `item_keys`. A scalar applies to all."""
    records = np.empty(len(item_keys), RECORD_DTYPE)
    shifted_keys = item_keys.astype(np.uint64) << TYPE_CODE_BITS
    records["item_and_type"] = shifted_keys | np.asarray(type_codes).astype(np.uint64)
    records["idempotency_hash"] = idempotency_hashes
    float_bits = np.abs(amounts).astype(np.float32).view(np.uint32)
    rounded_amounts = (float_bits + (1 << DROPPED_MANTISSA_BITS - 1)) >> DROPPED_MANTISSA_BITS
    shifted_times = np.clip(times_ms, 0, MAX_TIME_MS).astype(np.uint64) << AMOUNT_BITS
    records["time_and_amount"] = shifted_times | rounded_amounts
    return records


def join_entries(parts: Sequence[bytes], dtype: np.dtype = RECORD_DTYPE) -> bytes:
    """Return the packed entries of one person's several ids as one sequence, in order of time.

    An event that was sent under two ids with one idempotency key is kept for the first id, unless only the
    other has its rating. `dtype` starts with the fields of RECORD_DTYPE. A single part is returned as it is.
    """
    parts = [part for part in parts if part]
    if len(parts) < 2:
        return b"".join(parts)
    entries = np.frombuffer(b"".join(parts), dtype)
    part_indices = np.repeat(np.arange(len(parts)), [len(part) // dtype.itemsize for part in parts])
    item_and_type = entries["item_and_type"].astype(np.uint64)
    is_rating = item_and_type.astype(np.uint8) == RATING_CODE
    item_and_type[is_rating] -= RATING_CODE - PURCHASE_CODE
    hashes = entries["idempotency_hash"]
    order = np.lexsort((part_indices, ~is_rating, hashes, item_and_type))
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(item_and_type[order]) != 0) | (np.diff(hashes[order]) != 0)
    first_parts = part_indices[order[is_first]][is_first.cumsum() - 1]
    kept = np.sort(order[(part_indices[order] == first_parts) | (hashes[order] == 0)])
    time_order = np.argsort(entries["time_and_amount"][kept] >> AMOUNT_BITS, kind="stable")
    return bytes(entries[kept[time_order]].tobytes())


@dataclass(frozen=True)
class RecordColumns:
    """The records of several histories, as one array for each field."""

    users: Array  # the index of the history that each record is from
    item_keys: Array
    type_codes: Array
    times_ms: Array
    amounts: Array


def unpack_records(histories: Sequence[bytes]) -> RecordColumns:
    """Return the records of the packed `histories`, in order."""
    return unpack_entries(histories, RECORD_DTYPE)


def unpack_entries(parts: Sequence[bytes], dtype: np.dtype) -> RecordColumns:
    """As `unpack_records`, for packed entries whose `dtype` starts with the fields of RECORD_DTYPE."""
    records = np.frombuffer(b"".join(parts), dtype)
    item_and_type = records["item_and_type"].astype(np.uint64)
    time_and_amount = records["time_and_amount"].astype(np.uint64)
    amount_bits = time_and_amount.astype(np.uint32) & (2**AMOUNT_BITS - 1)
    event_counts = [len(part) // dtype.itemsize for part in parts]
    return RecordColumns(
        users=np.repeat(np.arange(len(parts), dtype=np.int32), event_counts),
        item_keys=item_and_type >> TYPE_CODE_BITS,
        type_codes=item_and_type.astype(np.uint8),
        times_ms=time_and_amount >> AMOUNT_BITS,
        amounts=(amount_bits << DROPPED_MANTISSA_BITS).view(np.float32),
    )


@dataclass(frozen=True)
class HistoryDecoder:
    """Converts packed histories to the core's events.

    Attributes:
        get_item_row: Maps an item key to the model's row of its product. Raises KeyError if there is none.
        interest_by_code: The weight of each event-type code; NaN for purchases, ratings and returns.
        neutral_rating: The setting of that name.
    """

    get_item_row: Callable[[int], int]
    interest_by_code: Array
    neutral_rating: float

    @cached_property
    def _row_cache(self) -> Array:
        """A direct-mapped cache. A slot has a key's high bits and its row + 1, so a write is atomic."""
        return np.zeros(2**CACHE_SLOT_BITS, np.uint64)

    def copy_cached_rows(self, other: HistoryDecoder) -> None:
        """Start from the cache of `other`, which must map every key that it knows to the same row."""
        self._row_cache[:] = other._row_cache

    def find_item_rows(self, item_keys: Array) -> Array:
        """Return `get_item_row` of each of the uint64 `item_keys`, as int32."""
        slots = (item_keys & (2**CACHE_SLOT_BITS - 1)).view(np.int64)
        tags = item_keys >> CACHE_SLOT_BITS << CACHE_ROW_BITS
        rows = (self._row_cache[slots] ^ tags) - 1
        if len(misses := np.flatnonzero(rows >= 2**CACHE_ROW_BITS - 1)):
            missing_keys, key_indices = np.unique(item_keys[misses], return_inverse=True)
            rows[misses] = np.fromiter(map(self.get_item_row, missing_keys.tolist()), np.uint64)[key_indices]
            self._row_cache[slots[misses]] = tags[misses] | (rows[misses] + 1)
        return np.asarray(rows, np.int32)

    def decode_events(self, histories: Sequence[bytes]) -> Events:
        """Return the events of `histories` in stored order. User n is `histories[n]`.

        Raises:
            UnknownItemError: An item has no row.
        """
        records = unpack_records(histories)
        try:
            item_rows = self.find_item_rows(records.item_keys)
        except KeyError as error:
            raise UnknownItemError("Redis lost its last writes while they were being read") from error
        values = expand_amounts(records.type_codes, records.amounts, self.interest_by_code)
        return Events(
            user_count=len(histories),
            users=records.users,
            items=item_rows,
            times=records.times_ms,
            quantities=values.quantities,
            ratings=values.ratings,
            interest=values.interest,
            neutral_rating=self.neutral_rating,
        )

    def decode_histories(self, histories: Sequence[bytes]) -> Histories:
        """Return the weighted form of any number of packed `histories`, in bounded temporary memory."""
        blocks = split_range(len(histories), DECODE_BLOCK_USERS)
        return Histories.concatenate(
            [self.decode_events(histories[block]).to_histories() for block in blocks]
        )
