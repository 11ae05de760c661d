"""Carrying a change of one id to the other ids of the same person, which are in other shards.

The script that changes an id with aliases also queues a task for it, in the sorted set `alias_tasks`. A task
reads the present state, and writes only what follows from that, so any worker may run it any number of times:

1. A visitor inherits the erasure of the user that they are merged into. That queues the visitor's task.
2. An inherited erasure is written to Kafka, since a store that is rebuilt may no longer find the merge.
3. The users whose joined history has changed enter the user changelog, and the counter `users` is corrected.

A task runs twice. The second run, its confirmation, repairs the writes that a failover of Redis has lost, and
only then removes the merges that were erased. A new task's score is minus the time at which it was queued,
and a confirmation's score the time at which the first run started, both in epoch microseconds.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from hashlib import sha1
from itertools import batched
from typing import Any

import msgspec

from hybridrec.runtime.tasks import record_heartbeat
from hybridrec.store.aliases import AliasGraph
from hybridrec.store.connection import Store, hash_id

CONFIRMATION_DELAY_SECONDS = 5  # longer than the span of writes that a failover loses
PAGE_TASKS = 1000  # over all shards
ALWAYS_US = 2**53  # later than every sequence number of a changelog
NO_CUTOFF_MS = -1

# Takes (user, cutoff in epoch milliseconds) pairs, and returns once Kafka has a `forget` for each.
type AnnounceErasures = Callable[[list[tuple[str, int]]], Awaitable[None]]
type _Operation = tuple[str, str, *tuple[Any, ...]]  # as lua/update_aliases.lua takes it


class AliasTaskRunner:
    """Runs the alias tasks of every shard of a store."""

    def __init__(self, store: Store, announce_erasures: AnnounceErasures) -> None:
        self._store = store
        self._announce_erasures = announce_erasures
        self._lock = asyncio.Lock()

    async def run_tasks(self, confirmation_delay_seconds: float | None = None) -> int:
        """Run the new tasks and, if it is given, the confirmations `confirmation_delay_seconds` old.

        Returns:
            The number of tasks that were run.
        """
        store = self._store
        page_size = PAGE_TASKS // len(store.shards) + 1
        delay_us = "" if confirmation_delay_seconds is None else int(confirmation_delay_seconds * 10**6)
        task_count = 0
        has_more = True
        while has_more:
            async with self._lock:
                arguments = dict.fromkeys(store.shards, (page_size, delay_us))
                replies = await store.run_script("read_alias_tasks", arguments)
                start_times_us = {shard: time_us for shard, (time_us, _) in replies.items()}
                pages = [page for _, page in replies.values()]
                scores = {
                    user.decode(): int(float(score))
                    for page in pages
                    for user, score in batched(page, 2, strict=True)
                }
                has_erased = bool(scores) and await self._run_page(scores, start_times_us)
            has_more = has_erased or any(len(page) >= 2 * page_size for page in pages)
            task_count += len(scores)
        return task_count

    async def _run_page(self, scores: Mapping[str, int], start_times_us: Mapping[int, int]) -> bool:
        """Run the task of each user in `scores`, which were read at `start_times_us` by each shard's clock.

        Returns:
            True if it only got as far as erasing visitors, and left the tasks in the queue.
        """
        record_heartbeat()
        store = self._store
        graph = AliasGraph(store)
        await graph.load_ancestors(scores)
        neighbors = {
            link.user
            for record in map(graph.records.__getitem__, scores)
            for link in (*record.merges, *record.erased_merges, *record.visitors)
        }
        await graph.load_ancestors(neighbors)
        cutoffs_ms = await _read_cutoffs(store, {*scores, *neighbors})
        if erasures := [erasure for user in scores for erasure in _plan_erasures(graph, cutoffs_ms, user)]:
            await _apply_operations(store, erasures)
            return True
        if unannounced := [(user, cutoffs_ms[user]) for user in scores if graph.records[user].is_unannounced]:
            await self._announce_erasures(unannounced)
        operations = await _plan_refreshes(store, graph, scores)
        for user, score in scores.items():
            if score > 0:
                operations += _plan_repairs(graph, cutoffs_ms, user)
        await _apply_operations(store, operations)
        await _apply_operations(
            store,
            (
                ("complete", user, score, start_times_us[store.get_shard(user)])
                for user, score in scores.items()
            ),
        )
        return False


async def count_new_alias_tasks(store: Store) -> int:
    """Return the number of alias tasks that have not run yet."""
    return sum(
        await store.execute_commands(("ZCOUNT", shard, "alias_tasks", "-inf", 0) for shard in store.shards)
    )


def _plan_erasures(graph: AliasGraph, cutoffs_ms: Mapping[str, int], user: str) -> Iterator[_Operation]:
    """Yield the erasures that `user` inherits, and those that their visitors inherit from them."""
    visitors = [link.user for link in graph.records[user].visitors if graph.parents.get(link.user) == user]
    for visitor in (user, *visitors):
        parent = graph.parents.get(visitor)
        if parent is not None and cutoffs_ms[parent] > cutoffs_ms[visitor]:
            yield (
                "erase",
                visitor,
                f"{hash_id(visitor):x}",
                cutoffs_ms[parent],
                graph.records[parent].limit_ms,
            )


async def _plan_refreshes(store: Store, graph: AliasGraph, scores: Mapping[str, int]) -> list[_Operation]:
    """Return a refresh of each user in `scores`, and of each id that their events count or counted for."""
    changed_us: dict[str, int] = {}
    for user, score in scores.items():
        record = graph.records[user]
        ancestors_changed_us = ALWAYS_US if score < 0 else score
        for link in (*record.merges, *record.erased_merges):
            ancestor: str | None = link.user
            while ancestor is not None and changed_us.get(ancestor, 0) < ancestors_changed_us:
                changed_us[ancestor] = ancestors_changed_us
                ancestor = graph.parents.get(ancestor)
    for user, score in scores.items():
        changed_us[user] = max(changed_us.get(user, 0), -score)
    groups = await graph.load_groups(changed_us)
    visitors = [visitor for _, *group_visitors in groups.values() for visitor in group_visitors]
    replies = await store.execute_commands(
        ("EXISTS", store.get_shard(visitor), f"history:{visitor}") for visitor in visitors
    )
    active_roots = {
        graph.find_root(visitor) for visitor, exists in zip(visitors, replies, strict=True) if exists
    }
    return [
        ("refresh", user, user in graph.parents, user in active_roots, time_us)
        for user, time_us in changed_us.items()
    ]


def _plan_repairs(graph: AliasGraph, cutoffs_ms: Mapping[str, int], user: str) -> Iterator[_Operation]:
    """Yield the operations that remove the erased merges of `user` from both ends, and complete a winner."""
    record = graph.records[user]
    pairs = [(user, link.user, link.time_ms) for link in record.erased_merges]
    pairs += [(user, link.user, NO_CUTOFF_MS) for link in record.merges]
    pairs += [(link.user, user, NO_CUTOFF_MS) for link in record.visitors]
    for visitor, into, erased_time_ms in pairs:
        times_ms = [link.time_ms for link in graph.records[visitor].merges if link.user == into]
        if graph.parents.get(visitor) == into:
            if not graph.has_visitor(into, visitor):
                yield "add_visitor", into, visitor, max(times_ms)
        elif (until_ms := max(erased_time_ms, cutoffs_ms[visitor], cutoffs_ms[into])) > NO_CUTOFF_MS:
            yield "unlink", visitor, "merges", into, cutoffs_ms[into]
            if max(times_ms, default=NO_CUTOFF_MS) <= cutoffs_ms[into]:
                yield "unlink", into, "visitors", visitor, until_ms


async def _read_cutoffs(store: Store, users: Iterable[str]) -> dict[str, int]:
    """Return the cutoff in the tombstone of each of `users`, or NO_CUTOFF_MS."""
    users_by_shard = store.group_by_shard(users)
    replies = await store.execute_commands(
        (
            "HMGET",
            shard,
            "forgotten",
            *(sha1(user.encode(), usedforsecurity=False).hexdigest() for user in users),
        )
        for shard, users in users_by_shard.items()
    )
    return {
        user: int(tombstone.rpartition(b" ")[2]) if tombstone else NO_CUTOFF_MS
        for shard_users, tombstones in zip(users_by_shard.values(), replies, strict=True)
        for user, tombstone in zip(shard_users, tombstones, strict=True)
    }


async def _apply_operations(store: Store, operations: Iterable[_Operation]) -> None:
    """Apply each of `operations` in the shard of its user, in order."""
    operations_by_shard = defaultdict(list)
    for operation in operations:
        operations_by_shard[store.get_shard(operation[1])].append(operation)
    arguments = {shard: [msgspec.msgpack.encode(entries)] for shard, entries in operations_by_shard.items()}
    await store.run_script("update_aliases", arguments)
