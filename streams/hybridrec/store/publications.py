"""Publication records: a summary of what was last published for each user and each cold item.

They let the publisher find and skip lists without reading Kafka. Ids appear in them as 32-bit hashes.
"""

from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
lazy import numpy as np

from hybridrec.store.alias_tasks import count_new_alias_tasks
from hybridrec.store.changelog import build_tombstone
from hybridrec.store.connection import Store, hash_id
from hybridrec.store.state import (
    BACKFILL_FIELDS,
    BACKFILL_INPUTS_FIELD,
    PENDING_COLD_STARTS_FIELD,
    Backfill,
    StoreState,
)
lazy from hybridrec_core.numeric.arrays import Array

SHORT_HASH_BYTES = 4
STALE_COLD_START = b"????"  # the packed publication record of a cold-start record that must be rebuilt
# Starts a packed `ColdStartPublication`. A record without it is a fingerprint and the audience's hashes.
COLD_START_PREFIX = b"cold/2"


class ListPublication(msgspec.Struct, array_like=True, gc=False):
    """One user's latest published list. The order of the fields is the stored format."""

    item_hashes: bytes  # concatenated short hashes, best first
    is_personal: bool
    computed_at_ms: int
    event_count: int  # of the history that the list was computed from
    pending_views: bytes = b""  # the hit-rate tracker's state for items viewed and not yet bought
    model_version: int = 0
    settings_fingerprint: int = 0
    is_uncertain: bool = False  # a replacement was about to be published, so the topic may hold either list
    visitor_count: int = 0  # of the ids whose histories were joined to the user's


class ColdStartPublication(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One item's latest cold-start record. The order of the fields is the stored format."""

    fingerprint: bytes  # of what its audience and tags depend on
    audience_hashes: bytes = b""  # concatenated short hashes
    similar_hashes: bytes = b""
    model_version: int = 0
    computed_at_ms: int = 0


STALE_COLD_START_PUBLICATION = ColdStartPublication(STALE_COLD_START)


@dataclass
class ShardProgress:
    """The changes to a shard's cursors and counters that are stored atomically with its publications."""

    cursor: int | None = None  # in the user changelog
    backfill: Backfill | None = None
    backfill_inputs: str | None = None
    pending_cold_start_count: int | None = None
    counter_increments: Counter[str] = field(default_factory=Counter)


_decode_list_publication = msgspec.msgpack.Decoder(ListPublication).decode


def compute_short_hashes(identifiers: Iterable[str]) -> list[bytes]:
    """Return the hash of SHORT_HASH_BYTES that stands for each of `identifiers` in publication records."""
    return [(hash_id(identifier) >> 32).to_bytes(SHORT_HASH_BYTES) for identifier in identifiers]


def match_short_hashes(packed: bytes, id_hashes: Array) -> Array:
    """Return whether each of the `packed` short hashes is that of one of the uint64 `hash_id` values."""
    return np.isin(np.frombuffer(packed, ">u4").astype(np.uint32), (id_hashes >> 32).astype(np.uint32))


def pack_short_hashes(identifiers: Iterable[str]) -> bytes:
    """Return the concatenated short hashes of `identifiers`."""
    return b"".join(compute_short_hashes(identifiers))


def split_entries(packed: bytes, entry_bytes: int = SHORT_HASH_BYTES) -> list[bytes]:
    """Split `packed` into consecutive entries of `entry_bytes`."""
    return [packed[start : start + entry_bytes] for start in range(0, len(packed), entry_bytes)]


async def read_list_publications(store: Store, users: Iterable[str]) -> dict[str, ListPublication]:
    """Return the publication record of each of `users` who has a published list."""
    values = await store.read_fields("lists", users)
    return {user: _decode_list_publication(packed) for user, packed in values.items()}


async def scan_list_publications(store: Store, shard: int) -> AsyncGenerator[tuple[str, ListPublication]]:
    """Yield each user of `shard` who has a published list, with its publication record."""
    async for page in store.scan_pages("HSCAN", shard, "lists"):
        for user, packed in page.items():
            yield user.decode(), _decode_list_publication(packed)


async def find_lists_containing(store: Store, shard: int, item_ids: Iterable[str]) -> list[str]:
    """Return the users of `shard` whose published list holds any of `item_ids`."""
    item_hashes = set(compute_short_hashes(item_ids))
    return [
        user
        async for user, publication in scan_list_publications(store, shard)
        if not item_hashes.isdisjoint(split_entries(publication.item_hashes))
    ]


async def mark_lists_pending(store: Store, users: Iterable[str]) -> None:
    """Have the lists of `users` published again, as after an event. An unknown user is ignored."""
    await store.run_script("mark_lists_pending", store.group_by_shard(users))


async def read_cold_start_publications(
    store: Store, shards: Iterable[int]
) -> dict[str, ColdStartPublication]:
    """Return the publication record of each item in `shards` that has a cold-start record."""
    return {
        item_id.decode(): decode_cold_start_publication(packed)
        for shard in shards
        async for page in store.scan_pages("HSCAN", shard, "cold")
        for item_id, packed in page.items()
    }


def decode_cold_start_publication(packed: bytes) -> ColdStartPublication:
    """Decode a stored publication record, with or without COLD_START_PREFIX."""
    if packed.startswith(COLD_START_PREFIX):
        return msgspec.msgpack.decode(packed.removeprefix(COLD_START_PREFIX), type=ColdStartPublication)
    return ColdStartPublication(packed[:SHORT_HASH_BYTES], packed[SHORT_HASH_BYTES:])


async def read_item_change_times(store: Store, item_ids: Sequence[str]) -> dict[str, float]:
    """Return when each of `item_ids` last changed in the catalogue, in epoch milliseconds; 0 for never."""
    sequence_numbers = await store.execute_commands(
        ("ZSCORE", store.get_shard(item_id), "catalogue", item_id) for item_id in item_ids
    )
    return {
        item_id: float(sequence_number or 0) / 1000
        for item_id, sequence_number in zip(item_ids, sequence_numbers, strict=True)
    }


async def count_backfill_lists(store: Store, store_state: StoreState) -> int:
    """Return the number of users whom running or due backfills have yet to check, without pending users."""
    ranges = {}
    columns = (store_state.backfills, store_state.backfill_inputs, store_state.publisher_cursors)
    for shard, (backfill, inputs, publisher_cursor) in enumerate(zip(*columns, strict=True)):
        if not inputs or backfill.model_version != store_state.active_model_version:
            ranges[shard] = (0, publisher_cursor)
        elif not backfill.is_complete:
            ranges[shard] = (backfill.cursor, backfill.end)
    counts = await store.execute_commands(
        ("ZCOUNT", shard, "users", f"({start}", end) for shard, (start, end) in ranges.items()
    )
    return sum(counts)


async def count_pending_lists(store: Store, store_state: StoreState) -> int:
    """Return the number of users whose history has changed since their list was published."""
    alias_task_count = await count_new_alias_tasks(store)
    counts = await store.execute_commands(
        ("ZCOUNT", shard, "users", f"({cursor}", "+inf")
        for shard, cursor in store_state.pending_cursors.items()
    )
    return sum(counts) + alias_task_count


async def read_daily_hit_counts(store: Store) -> dict[str, Counter[str]]:
    """Return the counters `judged`, `hits` and `popular_hits` for each UTC date, in ISO form."""
    counts_by_day: dict[str, Counter[str]] = defaultdict(Counter)
    for fields in await store.read_hashes("days", store.shards):
        for name, count in fields.items():
            day, counter = name.split()
            counts_by_day[day][counter] += int(count)
    return dict(counts_by_day)


async def write_list_publications(
    store: Store,
    publisher_id: str,
    publications: Mapping[str, ListPublication | None],
    progress: Mapping[int, ShardProgress],
) -> None:
    """Store the `publications` that Kafka has committed, by user, with each shard's `progress`.

    None stands for a tombstone. A shard that `publisher_id` no longer owns is left unchanged.
    """
    packed = {
        user: msgspec.msgpack.encode(record) if record else b"" for user, record in publications.items()
    }
    await _write_publications(store, publisher_id, "lists", packed, progress)


async def write_cold_start_publications(
    store: Store, publisher_id: str, publications: Mapping[str, ColdStartPublication | None]
) -> None:
    """Store `publications` by item, where None is a tombstone, in the shards that `publisher_id` owns."""
    packed = {
        item_id: COLD_START_PREFIX + msgspec.msgpack.encode(record) if record else b""
        for item_id, record in publications.items()
    }
    await _write_publications(store, publisher_id, "cold", packed, {})


async def write_pending_cold_start_counts(store: Store, publisher_id: str, counts: Mapping[int, int]) -> None:
    """Store `counts` by shard, in the shards that `publisher_id` owns."""
    progress = {shard: ShardProgress(pending_cold_start_count=count) for shard, count in counts.items()}
    await _write_publications(store, publisher_id, "cold", {}, progress)


async def _write_publications(
    store: Store,
    publisher_id: str,
    key: Literal["lists", "cold"],
    publications: Mapping[str, bytes],
    progress: Mapping[int, ShardProgress],
) -> None:
    """Run write_publications.lua on each shard that has `publications` or `progress`."""
    entries: dict[int, list[Any]] = defaultdict(list, {shard: [] for shard in progress})
    for identifier, packed in publications.items():
        tombstone = b"" if packed else build_tombstone(identifier)
        entries[store.get_shard(identifier)] += (identifier, packed, tombstone)
    arguments = {
        shard: (publisher_id, key, _pack_progress(progress.get(shard, ShardProgress())), *shard_entries)
        for shard, shard_entries in entries.items()
    }
    await store.run_script("write_publications", arguments)


def _pack_progress(progress: ShardProgress) -> bytes:
    """Return `progress` and today's date as write_publications.lua takes them."""
    cursors = {}
    if progress.cursor is not None:
        cursors["served"] = str(progress.cursor)
    if progress.backfill:
        cursors |= dict(zip(BACKFILL_FIELDS, map(str, progress.backfill), strict=True))
    if progress.backfill_inputs is not None:
        cursors[BACKFILL_INPUTS_FIELD] = progress.backfill_inputs
    if progress.pending_cold_start_count is not None:
        cursors[PENDING_COLD_STARTS_FIELD] = str(progress.pending_cold_start_count)
    today = datetime.now(UTC).date().isoformat()
    return msgspec.msgpack.encode((cursors, progress.counter_increments, today))
