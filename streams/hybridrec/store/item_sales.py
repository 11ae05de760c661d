"""Counting the stored purchases of a few items."""

from collections.abc import Iterable

from hybridrec.store.connection import Store
from hybridrec.store.records import TYPE_CODE_OFFSET, compute_item_key


async def count_purchases(store: Store, item_ids: Iterable[str]) -> int:
    """Return the number of stored purchases of any of `item_ids`, of which there must be at least one."""
    fields = [compute_item_key(item_id).to_bytes(TYPE_CODE_OFFSET) for item_id in item_ids]
    replies = await store.execute_commands(("HMGET", shard, "sold", *fields) for shard in store.shards)
    return sum(int(count or 0) for shard_counts in replies for count in shard_counts)
