"""Planning the writes that keep the store equal to the rows of database tables.

A deletion names only its row's key, and a row's events are in the shard of their owner: a user or an item.
So the hash `rows` of each shard has three kinds of field. The first word of a field's name gives its shard.

    ROW_HASH TABLE_ID    a `_RowState`: the row's latest change, and who has owned its events
    OWNER_HASH KIND      the owner's id, and for each of its rows a version and the events; see lua/rows.lua
    * TABLE_ID           in every shard, the version of the table's latest truncation

An edit carries a version, and replaces only an earlier one. It is sent to its shard even if that has read the
record before, so shards at different checkpoints converge, and a replay needs no checkpoint.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest, xxh32_hexdigest

from hybridrec.domain.changes import RowChange
from hybridrec.domain.events import Event, Purchase
from hybridrec.settings import InputKind
from hybridrec.store.connection import Store, hash_id

ROWS_KEY = "rows"
EVERY_SHARD = "*"
MAX_OWNERS_PER_ROW = 100  # former owners beyond these have long been told
READ_CHUNK_FIELDS = 2000


class _RowState(msgspec.Struct, array_like=True):
    """What a row's next change needs to know of the earlier ones. It is kept after the row is deleted."""

    partition: int = -1
    offset: int = -1
    time_us: int = 0  # the greatest capture time so far
    event_time_ms: int | None = None  # the earliest since the row was created, so that an erasure covers it
    owner_hashes: list[int] = []  # the latest first


class RowEdit(NamedTuple):
    """The events that one row has for one owner, as of `version`."""

    row_field: str
    version: str
    events: list[Event]
    event_time_ms: int = 0
    is_stale: bool = False  # a later change of the row is known, so its `events` only supply an item's fields
    is_partial: bool = False  # as in `RowChange`


@dataclass
class OwnerEdits:
    """The edits of one owner, in order. `owner_id` is empty if only its stored rows can tell it."""

    owner_id: str = ""
    edits: list[RowEdit] = field(default_factory=list)


@dataclass
class RowPlan:
    """The writes for some row changes.

    Attributes:
        states: The expected and the new value of each row's field. b"" is an absent field.
        owners: The edits by owner hash.
        truncations: The version of each truncation, by table id.
    """

    states: dict[str, tuple[bytes, bytes]] = field(default_factory=dict)
    owners: defaultdict[int, OwnerEdits] = field(default_factory=lambda: defaultdict(OwnerEdits))
    truncations: dict[str, str] = field(default_factory=dict)


def list_field_shards(name: str, shards: range) -> Sequence[int]:
    """Return those of `shards` that hold the field `name` of the hash `rows`."""
    first_word = name.partition(" ")[0]
    return shards if first_word == EVERY_SHARD else [int(first_word, 16) % len(shards)]


async def build_row_plan(store: Store, kind: InputKind, changes: Sequence[RowChange]) -> RowPlan:
    """Read the state of the rows of `changes`, which are in offset order, and return their writes."""
    plan = RowPlan()
    row_changes = []
    for change in changes:
        table_id = xxh32_hexdigest(f"{kind} {change.topic}".encode())
        if change.operation == "truncate":
            version = _format_version(change.capture_time_us, change.offset)
            plan.truncations[table_id] = max(version, plan.truncations.get(table_id, ""))
        else:
            row_changes.append((f"{xxh3_64_intdigest(change.row_key):x} {table_id}", change))
    stored_values = await _read_fields(store, {row_field for row_field, _ in row_changes})
    states = {
        row_field: msgspec.msgpack.decode(value, type=_RowState) if value else _RowState()
        for row_field, value in stored_values.items()
    }
    for row_field, change in row_changes:
        _add_edits(plan, row_field, change, states[row_field])
    plan.states = {
        name: (stored_values[name], msgspec.msgpack.encode(state)) for name, state in states.items()
    }
    return plan


def _add_edits(plan: RowPlan, row_field: str, change: RowChange, state: _RowState) -> None:
    """Add the edits of `change` to `plan`, and advance the row's `state` unless `change` is stale."""
    events_by_hash: dict[int, list[Event]] = defaultdict(list)
    for event in change.events:
        owner_id = str(event.user if isinstance(event, Purchase) else event.item)
        plan.owners[hash_id(owner_id)].owner_id = owner_id
        events_by_hash[hash_id(owner_id)].append(event)
    if change.deleted_item:
        plan.owners[hash_id(change.deleted_item)].owner_id = change.deleted_item
        events_by_hash[hash_id(change.deleted_item)] = []
    if _is_stale(change, state):
        version = _format_version(change.capture_time_us, change.offset)
        for owner_hash, events in events_by_hash.items():
            edit = RowEdit(row_field, version, events, is_stale=True, is_partial=change.is_partial)
            plan.owners[owner_hash].edits.append(edit)
        return

    is_reused_key = change.operation == "create" and events_by_hash.keys().isdisjoint(state.owner_hashes)
    if change.operation == "delete" or is_reused_key:
        state.event_time_ms = None
    if change.events and (state.event_time_ms is None or change.event_time_ms < state.event_time_ms):
        state.event_time_ms = change.event_time_ms
    state.partition = change.partition
    state.offset = change.offset
    state.time_us = max(state.time_us, change.capture_time_us)
    owner_hashes = list(dict.fromkeys([*events_by_hash, *state.owner_hashes]))
    state.owner_hashes = owner_hashes[: len(events_by_hash) + MAX_OWNERS_PER_ROW]
    version = _format_version(state.time_us, change.offset)
    for owner_hash in owner_hashes:
        events = events_by_hash.get(owner_hash, [])
        edit = RowEdit(row_field, version, events, state.event_time_ms or 0, is_partial=change.is_partial)
        plan.owners[owner_hash].edits.append(edit)


def _is_stale(change: RowChange, state: _RowState) -> bool:
    """Return whether the row has had a later change than `change`.

    Offsets order one partition whatever the clocks say. Times order a row that moved to another partition,
    and a topic that was recreated.
    """
    if change.partition == state.partition and change.offset >= state.offset:
        return False
    if change.partition == state.partition:
        return change.capture_time_us <= state.time_us
    return (change.capture_time_us, change.offset) < (state.time_us, state.offset)


def _format_version(time_us: int, offset: int) -> str:
    """Return a text that sorts by `time_us` and then `offset`, and compares with an item's write versions."""
    time_ms, microseconds = divmod(time_us, 1000)
    return f"{time_ms:014}{microseconds:06}{offset:019}"


async def _read_fields(store: Store, names: Iterable[str]) -> dict[str, bytes]:
    """Return the stored value of each row's field in `names`, or b"" if it has none."""
    names_by_shard = defaultdict(list)
    for name in names:
        (shard,) = list_field_shards(name, store.shards)
        names_by_shard[shard].append(name)
    chunks = [
        (shard, chunk)
        for shard, shard_names in names_by_shard.items()
        for chunk in batched(shard_names, READ_CHUNK_FIELDS, strict=False)
    ]
    replies = await store.execute_commands(("HMGET", shard, ROWS_KEY, *chunk) for shard, chunk in chunks)
    return {
        name: value or b""
        for (_, chunk), values in zip(chunks, replies, strict=True)
        for name, value in zip(chunk, values, strict=True)
    }
