"""Repairing publication records that Redis has lost, in a rollback or a failover, while Kafka kept the lists.

A backfill compares each list with its publication record. If that record describes an earlier list than the
topic holds, the backfill may skip a list that differs.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from hybridrec.runtime.clock import Clock
from hybridrec.store.connection import Store
from hybridrec.store.publications import ListPublication, mark_lists_pending, read_list_publications

CHECK_INTERVAL_SECONDS = 3
RETENTION_SECONDS = 60  # a write that Redis still has after this long is taken as durable


class _Entry(NamedTuple):
    """The lists of one shard in one transaction."""

    shard: int
    write_time: float
    computed_at_ms_by_user: dict[str, int]


class PublicationJournal:
    """The lists that this worker has recently published without an event. It outlives publisher sessions.

    A list that follows an event needs no entry: Redis loses the changelog cursor together with its record.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entries: deque[_Entry] = deque()  # oldest first
        self._check_time = -math.inf

    def add_publications(self, store: Store, publications: Mapping[str, ListPublication]) -> None:
        """Record that the lists of `publications`, by user, are about to be published."""
        now = self._clock.get_monotonic_seconds()
        for shard, users in store.group_by_shard(publications).items():
            times_ms = {user: publications[user].computed_at_ms for user in users}
            self._entries.append(_Entry(shard, now, times_ms))

    async def enqueue_lost_lists(self, store: Store) -> None:
        """Every CHECK_INTERVAL_SECONDS, make each list pending whose record is older than its entry here."""
        now = self._clock.get_monotonic_seconds()
        if now < self._check_time + CHECK_INTERVAL_SECONDS:
            return
        intact_shards = set()  # a shard loses only its latest writes, so one that it has proves all earlier
        for entry in reversed(list(self._entries)):
            if entry.shard not in intact_shards and await _verify_entry(store, entry):
                intact_shards.add(entry.shard)
        while self._entries and self._entries[0].write_time < now - RETENTION_SECONDS:
            self._entries.popleft()
        self._check_time = now


async def _verify_entry(store: Store, entry: _Entry) -> bool:
    """Requeue the users of `entry` whose record was lost, and return whether some record is still stored.

    Users whose record was lost, or has been replaced, are removed from `entry`.
    """
    times_ms = entry.computed_at_ms_by_user
    if not times_ms:
        return False
    records = await read_list_publications(store, times_ms)
    stored_times_ms = {user: records[user].computed_at_ms if user in records else 0 for user in times_ms}
    if lost_users := [user for user, time_ms in times_ms.items() if stored_times_ms[user] < time_ms]:
        await mark_lists_pending(store, lost_users)
    for user, stored_time_ms in stored_times_ms.items():
        if stored_time_ms != times_ms[user]:
            del times_ms[user]
    return bool(times_ms)
