"""Writing a batch of events to every shard, exactly once.

1. `build_batch_write` splits the batch by shard, and omits the records that a shard has already read.
2. `apply_batch_write` runs one script on each shard, which compares and sets the shard's offset
   checkpoints and, only if they were as expected, applies its events.

A replay, a retry or a worker that resumes after a pause finds the checkpoints changed, and writes nothing.
"""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from aiokafka import TopicPartition

from hybridrec.domain.changes import RowChange
from hybridrec.domain.events import ItemUpdate, Tagging
from hybridrec.domain.responses import DeadLetter
from hybridrec.domain.semantics import BUILTIN_TYPE_CODES, TypeCodes
from hybridrec.settings import InputKind
from hybridrec.store.connection import Store, hash_id, hash_ids
from hybridrec.store.erasures import EventTimes
from hybridrec.store.offsets import Checkpoint, build_checkpoint_field
from hybridrec.store.purchase_writes import pack_purchases
from hybridrec.store.state import DEAD_LETTER_PREFIX, MAX_DELAY_MS
from hybridrec_core.numeric.arrays import Array

ATTRIBUTE_FIELD_PREFIX = "@"
ROW_ATTRIBUTES_FIELD_PREFIX = "%"
WRITE_VERSION_LENGTH = 39  # characters of the time, partition and offset that order writes of an item field
_pack = msgspec.msgpack.encode


@dataclass
class PartitionBatch:
    """The decoded records in one offset range of a partition. It starts at or before every checkpoint."""

    partition: TopicPartition
    start_checkpoints: list[Checkpoint]  # by shard
    end_checkpoint: Checkpoint
    events: list[Any] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each event's record
    kafka_timestamps: list[int] = field(default_factory=list)  # of each event's record
    row_changes: list[RowChange] = field(default_factory=list)  # row_writes.py adds them to the write
    row_timestamps: list[int] = field(default_factory=list)  # the Kafka timestamp of each row change
    dead_letters: list[DeadLetter] = field(default_factory=list)
    ignored_fields: Counter[str] = field(default_factory=Counter)  # events, by the field's name

    @property
    def end_checkpoints(self) -> list[Checkpoint]:
        """Each shard's checkpoint once the batch is applied."""
        return [max(checkpoint, self.end_checkpoint) for checkpoint in self.start_checkpoints]

    @property
    def new_dead_letters(self) -> list[DeadLetter]:
        """The dead letters that shard 0, which counts them, has not yet read."""
        return [
            letter for letter in self.dead_letters if letter.offset >= self.start_checkpoints[0].next_offset
        ]


@dataclass(frozen=True)
class BatchWrite:
    """The name of a Lua script, and its arguments for each shard."""

    script: str
    arguments: dict[int, list[bytes]]


class WriteResult(NamedTuple):
    was_applied: bool  # if not, reread the checkpoints and fetch again
    extended_erasures: list[tuple[str, int]]  # (user, cutoff) where that is later than the `forget`'s time
    has_alias_tasks: bool


async def register_event_types(store: Store) -> TypeCodes:
    """Return the code of each event type that the settings allow, assigning codes to new types."""
    names = list(store.settings.weights)
    codes = await store.run_meta_script("register_event_types", *names)
    return {**BUILTIN_TYPE_CODES, **dict(zip(names, codes, strict=True))}


async def apply_batch_write(store: Store, write: BatchWrite) -> WriteResult:
    """Apply `write` to each shard whose checkpoints are as expected."""
    replies = (await store.run_script(write.script, write.arguments)).values()
    applied_replies = [reply for reply in replies if isinstance(reply, list)]
    purchase_replies = list(filter(None, applied_replies))  # any other is empty
    return WriteResult(
        was_applied=len(applied_replies) == len(replies),
        extended_erasures=[
            (user.decode(), cutoff_ms) for erasures, _ in purchase_replies for user, cutoff_ms in erasures
        ],
        has_alias_tasks=any(has_tasks for _, has_tasks in purchase_replies),
    )


def build_batch_write(
    kind: InputKind, batches: Sequence[PartitionBatch], type_codes: TypeCodes, *, is_live: bool = False
) -> BatchWrite:
    """Return the write that applies `batches` of events of `kind`, and advances their checkpoints.

    `is_live` says that the consumer had read every record just before it fetched these.
    """
    shard_count = len(batches[0].start_checkpoints)
    unread = [_select_unread_events(kind, batch) for batch in batches]
    events = [event for selection in unread for event in selection.events]
    id_hashes = np.concatenate([selection.id_hashes for selection in unread])
    payloads: Mapping[int, tuple[bytes, ...]]
    if kind == "purchases":
        times = EventTimes(
            times_ms=np.concatenate([selection.compute_times() for selection in unread]),
            kafka_times_ms=np.concatenate([selection.kafka_timestamps for selection in unread]),
            partition_indices=np.repeat(
                np.arange(len(unread)), [len(selection.events) for selection in unread]
            ),
            is_live=is_live,
        )
        payloads = pack_purchases(events, id_hashes, times, type_codes, shard_count)
    elif kind == "tags":
        payloads = _pack_by_shard([_encode_vote(event) for event in events], id_hashes % shard_count)
    else:
        versions = [version for selection in unread for version in selection.build_write_versions()]
        updates = list(map(_encode_item_update, events, versions, strict=True))
        payloads = _pack_by_shard(updates, id_hashes % shard_count)

    transitions = [
        (build_checkpoint_field(kind, batch.partition), batch.start_checkpoints, batch.end_checkpoints)
        for batch in batches
    ]
    arguments = {
        shard: [
            _pack([(name, old[shard].to_text(), new[shard].to_text()) for name, old, new in transitions]),
            _pack(_count_new_records(kind, batches) if shard == 0 else {}),
            *payloads.get(shard, ()),
        ]
        for shard in range(shard_count)
    }
    return BatchWrite(f"write_{kind}", arguments)


@dataclass(frozen=True)
class _UnreadEvents:
    """The events of one partition batch that their shards have not read, with one array element each."""

    partition_number: int
    events: list[Any]
    id_hashes: Array  # of the user or item id that selects the shard
    offsets: Array
    kafka_timestamps: Array  # the time of reading, for a record without one

    def compute_times(self) -> Array:
        """Return each event's time in epoch milliseconds, capped at its record's Kafka timestamp."""
        event_times = np.array([event.timestamp for event in self.events], np.float64)
        return np.asarray(np.fmin(event_times, self.kafka_timestamps), np.int64)

    def build_write_versions(self) -> list[str]:
        """Return for each event a text of WRITE_VERSION_LENGTH that sorts later writes after earlier."""
        pairs = zip(self.compute_times().tolist(), self.offsets.tolist(), strict=True)
        return [f"{time_ms:014}{self.partition_number:06}{offset:019}" for time_ms, offset in pairs]


def _select_unread_events(kind: InputKind, batch: PartitionBatch) -> _UnreadEvents:
    """Return the events of `batch` whose offsets are at or after their shard's checkpoint.

    A merge is an event in the shard of `user`, followed by one in the shard of `into`.
    """
    events = batch.events
    shard_ids = [event.user for event in events] if kind == "purchases" else [event.item for event in events]
    id_hashes = hash_ids(shard_ids)
    offsets = np.array(batch.offsets, np.int64)
    kafka_timestamps = np.array(batch.kafka_timestamps, np.int64)
    if kind == "purchases" and any([event.into for event in events]):  # noqa: C419 - a list is quicker
        source_indices = np.repeat(np.arange(len(events)), [2 if event.into else 1 for event in events])
        id_hashes = id_hashes[source_indices]
        id_hashes[np.diff(source_indices, prepend=-1) == 0] = hash_ids(
            [event.into for event in events if event.into]
        )
        events = [events[index] for index in source_indices.tolist()]
        offsets = offsets[source_indices]
        kafka_timestamps = kafka_timestamps[source_indices]
    next_offsets = np.array([checkpoint.next_offset for checkpoint in batch.start_checkpoints])
    is_unread = offsets >= next_offsets[id_hashes % len(next_offsets)]
    kafka_timestamps = kafka_timestamps[is_unread]
    kafka_timestamps[kafka_timestamps <= 0] = time.time_ns() // 10**6
    return _UnreadEvents(
        partition_number=batch.partition.partition,
        events=events if is_unread.all() else [events[index] for index in np.flatnonzero(is_unread)],
        id_hashes=id_hashes[is_unread],
        offsets=offsets[is_unread],
        kafka_timestamps=kafka_timestamps,
    )


def _count_new_records(kind: InputKind, batches: Sequence[PartitionBatch]) -> Counter[str]:
    """Return the increments of shard 0's counters: events read, their delay, and dead letters by code."""
    increments: Counter[str] = Counter()
    now_ms = int(time.time() * 1000)
    for batch in batches:
        next_offset = batch.start_checkpoints[0].next_offset
        first_event_index = bisect_left(batch.offsets, next_offset)
        first_change_index = bisect_left(batch.row_changes, next_offset, key=lambda change: change.offset)
        kafka_timestamps = np.array(
            batch.kafka_timestamps[first_event_index:] + batch.row_timestamps[first_change_index:], np.int64
        )
        delays_ms = (now_ms - kafka_timestamps).clip(0, MAX_DELAY_MS)
        increments.update(read=len(delays_ms), read_ms=int(delays_ms.sum()))
        increments.update(DEAD_LETTER_PREFIX + letter.code for letter in batch.new_dead_letters)
        increments[f"accepted:{kind}"] += len(delays_ms)
        increments[f"rejected:{kind}"] += sum(not letter.partial for letter in batch.new_dead_letters)
    return increments


def _pack_by_shard(entries: Sequence[object], shards: Array) -> dict[int, tuple[bytes]]:
    """Return each shard's `entries` as one MessagePack array, where `shards[n]` is that of `entries[n]`."""
    entries_by_shard = defaultdict(list)
    for entry, shard in zip(entries, shards.tolist(), strict=True):
        entries_by_shard[shard].append(entry)
    return {shard: (_pack(shard_entries),) for shard, shard_entries in entries_by_shard.items()}


def _encode_vote(event: Tagging) -> tuple[Any, ...]:
    """Return the entry of write_tags.lua for `event`."""
    # The key starts with the item's hash, by which a restore finds its shard.
    idempotency_key = f"{hash_id(str(event.item)):x} {event.vote_key}" if event.vote_key else ""
    return event.item, idempotency_key, -1 if event.remove else 1, event.tags


def _encode_item_update(event: ItemUpdate, write_version: str) -> tuple[Any, ...]:
    """Return the entry of write_items.lua for `event`."""
    return event.item, write_version, encode_item_fields(event)


def encode_item_fields(event: ItemUpdate) -> dict[str, str]:
    """Return the JSON of each field that `event` sets or clears, named as in item_hashes.lua."""
    fields = event.get_assigned_fields()
    if fields.get("attributes") is not None:
        fields |= {ATTRIBUTE_FIELD_PREFIX + name: value for name, value in fields.pop("attributes").items()}
    return {name: msgspec.json.encode(value).decode() for name, value in fields.items()}
