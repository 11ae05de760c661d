"""Looking up single items in the shards' sales counts."""

from collections.abc import Iterable
from itertools import batched

from hybridrec.store.connection import SCAN_PAGE_SIZE, Store
from hybridrec.store.records import TYPE_CODE_OFFSET, compute_item_key


async def find_unsold_items(store: Store, item_ids: Iterable[str]) -> set[str]:
    """Return those of `item_ids` that have had an event, such as a return, and have no stored purchase."""
    unsold_ids = set()
    for batch in batched(item_ids, SCAN_PAGE_SIZE, strict=False):
        fields = [compute_item_key(item_id).to_bytes(TYPE_CODE_OFFSET) for item_id in batch]
        replies = await store.execute_commands(("HMGET", shard, "sold", *fields) for shard in store.shards)
        for item_id, *shard_counts in zip(batch, *replies, strict=True):
            if set(shard_counts) - {None} == {b"0"}:
                unsold_ids.add(item_id)
    return unsold_ids
