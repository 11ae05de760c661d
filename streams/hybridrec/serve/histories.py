"""Reading the histories of concurrent requests in one round trip."""

import asyncio
from collections import defaultdict
from functools import partial

from hybridrec.runtime.batching import Batcher
from hybridrec.store.client.latency import current_limit
from hybridrec.store.connection import Store
from hybridrec.store.histories import read_node_histories

MAX_BATCH_USERS = 32

type _Lane = tuple[str, bool]  # a Redis node, and whether the reads have a latency limit


class HistoryReader:
    """Keeps one read in flight for each Redis node, so that a frozen node delays only its own users."""

    def __init__(self, store: Store) -> None:
        self._store = store
        locks: defaultdict[_Lane, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._batcher: Batcher[_Lane, str, bytes] = Batcher(
            partial(read_node_histories, store), locks.__getitem__, MAX_BATCH_USERS
        )

    async def read_history(self, user: str) -> bytes:
        """Return the packed history of `user`, from a read that starts after this call."""
        node_name = self._store.get_node_name(self._store.get_shard(user))
        return await self._batcher.submit_item((node_name, current_limit.get() is not None), user)

    async def wait_for_reads(self, timeout_seconds: float) -> None:
        """Wait until the callers of the pending reads have resumed, but at most `timeout_seconds`."""
        if self._batcher.tasks:
            await asyncio.wait(self._batcher.tasks, timeout=timeout_seconds)
