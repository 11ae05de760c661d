"""Adding row changes to a batch's write, as the last argument of lua/write_KIND_rows.lua."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import msgspec
import numpy as np

from hybridrec.domain.changes import RowChange
from hybridrec.domain.events import ItemUpdate, Purchase, Tagging
from hybridrec.domain.semantics import TypeCodes
from hybridrec.runtime.tasks import record_heartbeat
from hybridrec.settings import InputKind
from hybridrec.store.connection import Store
from hybridrec.store.purchase_writes import pack_event_entries
from hybridrec.store.records import RECORD_BYTES
from hybridrec.store.revenue import NO_VALUE
from hybridrec.store.rows import ROWS_KEY, RowEdit, RowPlan, build_row_plan, list_field_shards
from hybridrec.store.writer import (
    ROW_ATTRIBUTES_FIELD_PREFIX,
    BatchWrite,
    apply_batch_write,
    encode_item_fields,
)

MSGPACK_STR32 = b"\xdb"
_pack = msgspec.msgpack.encode
_NO_CHECKPOINTS = [_pack([]), _pack({})]  # the first arguments of a write that reads no partition


async def add_row_changes(
    store: Store, kind: InputKind, write: BatchWrite, changes: Sequence[RowChange], type_codes: TypeCodes
) -> BatchWrite:
    """Return `write` with `changes` in the same atomic scripts. Call it once earlier writes are applied.

    A truncation is applied at once, in pages, so that it does not block Redis. Repeating it is harmless.
    """
    if not changes:
        return write
    plan = await build_row_plan(store, kind, changes)
    if plan.truncations:
        await _truncate_tables(store, kind, plan.truncations)
    row_arguments = _pack_plan(kind, plan, type_codes, store.shards)
    arguments = {shard: [*write.arguments[shard], row_arguments[shard]] for shard in store.shards}
    return BatchWrite(f"write_{kind}_rows", arguments)


async def write_row_changes(
    store: Store, kind: InputKind, changes: Sequence[RowChange], type_codes: TypeCodes
) -> None:
    """Apply replayed `changes`, without moving a checkpoint. Each undoes no later change of its row."""
    empty_write = BatchWrite(f"write_{kind}", dict.fromkeys(store.shards, _NO_CHECKPOINTS))
    was_applied = False
    while not was_applied:  # a worker changed one of the rows in the meantime
        write = await add_row_changes(store, kind, empty_write, changes, type_codes)
        was_applied = (await apply_batch_write(store, write)).was_applied


async def _truncate_tables(store: Store, kind: InputKind, truncations: Mapping[str, str]) -> None:
    """Store `truncations`, and retract every row that is older than its table's."""

    async def write_owners(shard: int, owner_fields: Sequence[str]) -> None:
        owners = [(owner_field, "", ()) for owner_field in owner_fields]
        arguments = [*_NO_CHECKPOINTS, _pack(([], truncations, owners))]
        await store.run_script(f"write_{kind}_rows", {shard: arguments})

    for shard in store.shards:
        await write_owners(shard, [])
        async for page in store.scan_pages("HSCAN", shard, ROWS_KEY):
            record_heartbeat()
            await write_owners(shard, [name.decode() for name in page if name.endswith(f" {kind}".encode())])


def _pack_plan(kind: InputKind, plan: RowPlan, type_codes: TypeCodes, shards: range) -> dict[int, bytes]:
    """Return each shard's argument for `plan`. lua/rows.lua describes it."""
    states_by_shard = defaultdict(list)
    for row_field, values in plan.states.items():
        (shard,) = list_field_shards(row_field, shards)
        states_by_shard[shard].append((row_field, *map(_pack_binary, values)))
    all_edits = [edit for owner in plan.owners.values() for edit in owner.edits]
    contents = (
        _iter_records(all_edits, type_codes) if kind == "purchases" else map(_encode_content, all_edits)
    )
    owners_by_shard = defaultdict(list)
    for owner_hash, owner in plan.owners.items():
        edits = [(edit.row_field, edit.version, *next(contents)) for edit in owner.edits]
        owners_by_shard[owner_hash % len(shards)].append((f"{owner_hash:x} {kind}", owner.owner_id, edits))
    return {
        shard: _pack((states_by_shard[shard], plan.truncations, owners_by_shard[shard])) for shard in shards
    }


def _iter_records(edits: Sequence[RowEdit], type_codes: TypeCodes) -> Iterator[tuple[Any, ...]]:
    """Yield the packed records of each of `edits` or False, their items' ids, and any revenue entries."""
    events = [cast(Purchase, event) for edit in edits for event in edit.events]
    times_ms = np.array([edit.event_time_ms for edit in edits for _ in edit.events], np.int64)
    record_array, entries = pack_event_entries(events, times_ms, type_codes)
    records = record_array.tobytes()
    has_value = (entries["value"] != NO_VALUE).tolist()
    start = 0
    for edit in edits:
        stop = start + len(edit.events)
        packed = records[RECORD_BYTES * start : RECORD_BYTES * stop]
        content = _pack_binary(packed) if packed and not edit.is_stale else False
        item_ids = [event.item for event in edit.events]
        if any(has_value[start:stop]):
            yield content, item_ids, _pack_binary(entries[start:stop][has_value[start:stop]].tobytes())
        else:
            yield content, item_ids
        start = stop


def _encode_content(edit: RowEdit) -> tuple[Any, Any]:
    """Return the tag votes of `edit` or True for an item, or False if it has none; and the item's fields."""
    votes = [(-1 if event.remove else 1, event.tags) for event in edit.events if isinstance(event, Tagging)]
    item_fields: dict[str, str] = {}
    for event in edit.events:
        if isinstance(event, ItemUpdate):
            item_fields |= encode_item_fields(event)
    item_fields.pop("tombstone", None)  # the script derives it from all of the item's rows
    attributes = [
        event.attributes
        for event in edit.events
        if isinstance(event, ItemUpdate) and isinstance(event.attributes, dict)
    ]
    if attributes and not edit.is_partial:
        names = msgspec.json.encode(sorted(set().union(*attributes))).decode()
        item_fields[ROW_ATTRIBUTES_FIELD_PREFIX + edit.row_field] = names
    has_content = bool(edit.events) and not edit.is_stale
    return has_content and (votes or True), item_fields


def _pack_binary(value: bytes) -> msgspec.Raw:
    """Return `value` as a MessagePack string, since Redis's Lua cannot read the binary type."""
    return msgspec.Raw(MSGPACK_STR32 + len(value).to_bytes(4) + value)
