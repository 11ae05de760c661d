"""Where a request is ranked: in a batch with concurrent ones, alone, or on a thread if it may take long."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec

from hybridrec.domain.filters import iter_conditions, parse_filters
from hybridrec.domain.requests import ListQuery
from hybridrec.domain.responses import Recommendations
from hybridrec.runtime.batching import Batcher
from hybridrec.serve.follower import StateFollower
from hybridrec.serve.histories import HistoryReader
from hybridrec.serve.lists import build_response, rank_list
from hybridrec.serve.state import StoreServingState
from hybridrec.serve.surfaces import PERSONAL_SURFACE, Surface
from hybridrec.store.records import count_events
from hybridrec_core.ranking.pipeline import recommend_items

THREAD_COUNT = 4
MAX_BATCH_REQUESTS = 16  # ranked without yielding to the event loop
MAX_LINGER_SECONDS = 0.005  # that a batch waits for the requests whose histories are being read
# A request past any of these limits is ranked on a thread.
MAX_INLINE_EVENTS = 10_000
MAX_INLINE_DEPTH = 100
MAX_INLINE_RETRIEVALS = 4  # one for each boost, promotion and interest
MAX_INLINE_CONDITIONS = 20
MAX_INLINE_DIVERSE_ITEMS = 20

_executor = ThreadPoolExecutor(THREAD_COUNT, thread_name_prefix="hybridrec-rank")

type RankedList = tuple[StoreServingState, Recommendations]  # the state is the one that ranked it


class _PendingRequest(NamedTuple):
    query: ListQuery
    history: bytes


class RequestRanker:
    """Ranks requests so that none holds the event loop for long. Call it from the event loop."""

    def __init__(self, follower: StateFollower, histories: HistoryReader) -> None:
        self._follower = follower
        self._histories = histories
        self._batcher = Batcher(self._rank_batch, self._admit_batch, MAX_BATCH_REQUESTS)

    async def rank_request(self, surface: Surface, query: ListQuery, history: bytes) -> RankedList:
        """Return the list of `surface` for `query`, which has its defaults applied, and a packed `history`.

        Raises:
            ConflictError: The query's `tastes` are not those of the served model.
            UnreachableError: The history has an item that the catalogue lacks, and Redis fails.
        """
        is_slow = _may_take_long(query, history)
        if surface == PERSONAL_SURFACE and query.candidates is None and not is_slow:
            return await self._join_batch(query, history)
        state, events = await self._follower.decode_events([history])

        def rank_events() -> Recommendations:
            return rank_list(state, surface, query, events.to_histories())

        if is_slow:
            return state, await asyncio.get_running_loop().run_in_executor(_executor, rank_events)
        return state, rank_events()

    def _join_batch(self, query: ListQuery, history: bytes) -> asyncio.Future[RankedList]:
        """Add a request to the batch of those that differ from it only in their user."""
        excluded_rows = frozenset(self._follower.state.find_item_rows(query.exclude))
        shared_fields = msgspec.json.encode(msgspec.structs.replace(query, user=None, exclude=[]))
        key = (self._follower.state.generation, shared_fields, excluded_rows)
        return self._batcher.submit_item(key, _PendingRequest(query, history))

    @asynccontextmanager
    async def _admit_batch(self, _key: Hashable) -> AsyncIterator[None]:
        """Let the requests that have already arrived join a batch. A request that is alone does not wait."""
        await self._histories.wait_for_reads(MAX_LINGER_SECONDS)
        yield

    async def _rank_batch(self, batch: list[_PendingRequest]) -> list[RankedList]:
        state, events = await self._follower.decode_events([request.history for request in batch])
        ranked = recommend_items(state, events.to_histories(), state.translate_request(batch[0].query))
        return [
            (state, build_response(state, None if query.user is None else str(query.user), ranked, index))
            for index, (query, _) in enumerate(batch)
        ]


def _may_take_long(query: ListQuery, history: bytes) -> bool:
    """Return whether ranking `query` for the packed `history` may take over a few tens of milliseconds."""
    depth = (query.offset or 0) + (query.top or 0)
    retrieval_count = sum(len(rules or ()) for rules in (query.boosts, query.promotions, query.tags))
    conditions = [*iter_conditions(parse_filters(query.list_filters()))]
    return (
        query.explain
        or bool(query.per_group)  # it reads the whole ranking if there are too few groups
        or count_events(history) > MAX_INLINE_EVENTS
        or (depth > MAX_INLINE_DEPTH and query.candidates is None)
        or (depth > MAX_INLINE_DIVERSE_ITEMS and bool(query.diversity))
        or retrieval_count > MAX_INLINE_RETRIEVALS
        or len(conditions) > MAX_INLINE_CONDITIONS
    )
