"""Live counts of recent buyers, from the changelog of users. They are kept from the first request on."""

import asyncio
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from hybridrec.domain.requests import MAX_TRENDING_HOURS
from hybridrec.errors import Problem
from hybridrec.runtime.batching import Batcher
from hybridrec.runtime.scheduler import DutyCycle, Scheduler
from hybridrec.serve.follower import StateFollower
from hybridrec.serve.state import StoreServingState
from hybridrec.store.changelog import ChangelogPage, ChangelogReader
from hybridrec.store.connection import Store, hash_id
from hybridrec.store.records import HistoryDecoder, unpack_records
from hybridrec_core.numeric.arrays import Array

HOUR_MS = 3_600_000
SYNC_TIMEOUT_SECONDS = 2  # how long a request waits for the counts to catch up
MAX_SYNC_REQUESTS = 10_000  # that share one read of the changes
SYNC_IDLE_RATIO = 10  # reading and counting take at most about a tenth of the time
SYNC_EXEMPT_SECONDS = 0.05
PURCHASE_DTYPE = np.dtype([("user_hash", np.uint64), ("key_index", np.int32), ("time_ms", np.int64)])


@dataclass(frozen=True, eq=False)
class RecentPurchases:
    """The index at one moment. Any thread may read it.

    Attributes:
        purchases: Of PURCHASE_DTYPE, by ascending time.
        item_keys: By key index.
        time_ms: The present.
    """

    purchases: Array
    item_keys: Sequence[int]
    time_ms: float
    # The latest rows of `item_keys` and their inputs, shared by the index's successive moments.
    row_cache: list[tuple[Sequence[int], HistoryDecoder, Array]]

    def count_buyers(self, state: StoreServingState, hours: float) -> Array:
        """Return the buyers in the last `hours` of each row of the model of `state`, which is no older."""
        start = bisect_left(self.purchases["time_ms"], self.time_ms - hours * HOUR_MS)
        counts = np.bincount(self.purchases["key_index"][start:], minlength=len(self.item_keys))
        return np.bincount(self._get_item_rows(state.decoder), counts, len(state.model.item_ids))

    def _get_item_rows(self, decoder: HistoryDecoder) -> Array:
        for item_keys, cached_decoder, rows in self.row_cache:
            if item_keys is self.item_keys and cached_decoder is decoder:
                return rows
        rows = decoder.find_item_rows(np.array(self.item_keys, np.uint64))
        self.row_cache[:] = [(self.item_keys, decoder, rows)]
        return rows


class TrendingIndex:
    """Each user's latest purchase of each item, if it is within MAX_TRENDING_HOURS."""

    def __init__(self, store: Store, follower: StateFollower, scheduler: Scheduler) -> None:
        self._store = store
        self._follower = follower
        self._scheduler = scheduler
        self._reader = ChangelogReader("users", store.shards)
        lock = asyncio.Lock()
        self._syncs: Batcher[None, None, None] = Batcher(self._sync_index, lambda _: lock, MAX_SYNC_REQUESTS)
        self._sync_cycle = DutyCycle(scheduler.clock, exempt_seconds=SYNC_EXEMPT_SECONDS)
        self._purchases = np.zeros(0, PURCHASE_DTYPE)  # by ascending time; empty until it has caught up once
        self._item_keys: Sequence[int] = ()  # by key index, for all of `_purchases`
        self._pending_purchases: dict[int, Array] = {}  # by user hash; they replace that user's
        self._key_indices: dict[int, int] = {}  # by item key, numbered in order
        self._row_cache: list[tuple[Sequence[int], HistoryDecoder, Array]] = []

    async def read_purchases(self) -> RecentPurchases:
        """Catch up with the store, unless that was done just now or fails, and return the index.

        After SYNC_TIMEOUT_SECONDS it returns the index as it is, and catching up continues in the background.
        """
        with suppress(TimeoutError, Problem):
            await asyncio.wait_for(self._syncs.submit_item(None, None), SYNC_TIMEOUT_SECONDS)
        return RecentPurchases(self._purchases, self._item_keys, self._get_start_time(0), self._row_cache)

    async def _sync_index(self, requests: list[None]) -> list[None]:
        """Read the changes once for all waiting `requests`, if the duty cycle allows."""
        if not self._sync_cycle.remaining_delay_seconds:
            await self._sync_cycle.run_job(self._read_changes, SYNC_IDLE_RATIO)
        return requests

    async def _read_changes(self) -> bool:
        """Read the changed users, and merge their purchases into the index. Return True."""
        async for page in self._reader.poll_pages(self._store, await self._follower.sync_state()):
            await self._read_page(page)
            await self._scheduler.yield_to_requests()
        if self._pending_purchases:
            changed_hashes = np.fromiter(self._pending_purchases, np.uint64)
            is_kept = ~np.isin(self._purchases["user_hash"], changed_hashes)
            is_kept &= self._purchases["time_ms"] >= self._get_start_time(MAX_TRENDING_HOURS)
            new_purchases = filter(len, self._pending_purchases.values())
            purchases = np.concatenate([self._purchases[is_kept], *new_purchases])
            self._purchases = purchases[np.argsort(purchases["time_ms"], kind="stable")]
            self._pending_purchases = {}
        if len(self._item_keys) < len(self._key_indices):
            self._item_keys = tuple(self._key_indices)
        return True

    async def _read_page(self, page: ChangelogPage) -> None:
        """Put the recent purchases of the users of `page`, net of returns, among the pending ones."""
        histories = list(page.values.values())
        _, events = await self._follower.decode_events(histories)
        records = unpack_records(histories)
        is_recent = records.times_ms >= self._get_start_time(MAX_TRENDING_HOURS)
        indices = np.flatnonzero(is_recent & (events.compute_net_quantities() > 0))
        indices = indices[
            np.lexsort((records.times_ms[indices], events.items[indices], events.users[indices]))
        ]
        users = events.users[indices]
        is_latest = (np.diff(users, append=-1) != 0) | (np.diff(events.items[indices], append=-1) != 0)
        indices = indices[is_latest]
        users = users[is_latest]

        user_hashes = list(map(hash_id, page.values))
        purchases = np.empty(len(indices), PURCHASE_DTYPE)
        purchases["user_hash"] = np.array(user_hashes, np.uint64)[users]
        purchases["time_ms"] = records.times_ms[indices]
        purchases["key_index"] = [
            self._key_indices.setdefault(item_key, len(self._key_indices))
            for item_key in records.item_keys[indices].tolist()
        ]
        no_purchases = purchases[:0].copy()
        self._pending_purchases |= dict.fromkeys(page.erased_hashes, no_purchases)
        bounds = np.searchsorted(users, np.arange(len(user_hashes) + 1)).tolist()
        for user_hash, start, stop in zip(user_hashes, bounds, bounds[1:], strict=False):
            if start < stop:
                self._pending_purchases[user_hash] = purchases[start:stop]
            elif len(self._purchases) or user_hash in self._pending_purchases:
                self._pending_purchases[user_hash] = no_purchases

    def _get_start_time(self, hours: float) -> int:
        """Return the time `hours` ago, in epoch milliseconds."""
        return int(self._scheduler.clock.get_epoch_seconds() * 1000 - hours * HOUR_MS)
