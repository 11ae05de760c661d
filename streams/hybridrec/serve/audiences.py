"""Audiences: the users most likely to buy an item.

Candidate users are retrieved by their topic distributions, which are held in memory, and then scored by the
whole model from their histories.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import batched

import numpy as np

from hybridrec.domain.responses import ScoredUser, round_score
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.serve.buyers import BuyerIndex
from hybridrec.serve.follower import StateFollower
from hybridrec.serve.user_topics import UserTopicTable
from hybridrec.store.changelog import ChangeBlock, ChangelogReader
from hybridrec.store.connection import Store, hash_id
from hybridrec.store.histories import read_joined_histories
from hybridrec.store.records import compute_item_key, is_recipient, unpack_records
from hybridrec_core.data.profiles import MAX_WEIGHTED_ITEMS
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.ranking.audience import compute_audience_scores, compute_topic_affinity
from hybridrec_core.ranking.topics import infer_user_topics

CANDIDATES_PER_USER = 1.3  # retrieved in each round, for each user of the audience
EXTRA_CANDIDATES = 20
MAX_RETRIEVAL_ROUNDS = 8  # more than one is needed when candidates have already bought the item
MAX_BLOCK_BYTES = 200_000  # of histories decoded without yielding
MAX_BLOCK_USERS = 128
MAX_BLOCK_DIVISOR = 4  # of the size of the publisher's blocks, under HTTP requests
USER_BATCH_SIZE = 500  # whose histories are read at once
ACTIVE_SYNC_INTERVAL_SECONDS = 0.25
IDLE_SYNC_INTERVAL_SECONDS = 2

type BetweenBlocks = Callable[[], Awaitable[object]]


class AudienceIndex:
    """Every recipient's topic distribution under the served model's full fit, and cold items' buyers."""

    def __init__(self, store: Store, follower: StateFollower, scheduler: Scheduler) -> None:
        self._store = store
        self._follower = follower
        self._scheduler = scheduler
        self._lock = asyncio.Lock()
        self._removed_hashes: set[int] = set()
        self._reset_index()

    async def follow_store(self) -> None:
        """Index changed users until cancelled, in small steps, so that a request has little left to read."""
        while True:
            block_count = await self.sync_index()
            await self._scheduler.wait_for_tick(
                ACTIVE_SYNC_INTERVAL_SECONDS if block_count else IDLE_SYNC_INTERVAL_SECONDS
            )

    @property
    def is_complete(self) -> bool:
        """Whether the index has caught up with the store at least once under the served model's full fit."""
        return self._has_caught_up and not self._is_outdated()

    def find_cold_customers(self, product_id: str) -> set[int] | None:
        """Return the hashes of the users who bought, returned or dismissed a cold product; else None.

        A cold product has content, is not discontinued, and has fewer than `cold_buyers` buyers. The result
        is valid only while `is_complete`.
        """
        state = self._follower.state
        product = state.catalogue.products.get(product_id)
        if not product or not product.has_content or product_id in state.discontinued_ids:
            return None
        return self._buyers.find_cold_customers(
            map(compute_item_key, state.catalogue.list_item_ids(product_id))
        )

    def take_changed_ids(self) -> set[str]:
        """Return the ids of the products with few buyers whose customers have changed since the last call."""
        item_ids = self._follower.replica.item_ids_by_key
        catalogue = self._follower.state.catalogue
        return {catalogue.get_product_id(item_ids[item_key]) for item_key in self._buyers.take_changed_keys()}

    def take_removed_hashes(self) -> Array:
        """Return the hashes of the users who have left the index since the last call, as after a merge."""
        removed_hashes = np.fromiter(self._removed_hashes, np.uint64)
        self._removed_hashes = set()
        return removed_hashes

    async def list_user_hashes(self) -> Array:
        """Return the uint64 `hash_id` of every user who may join an audience."""
        await self.sync_index()
        return np.fromiter(self._rows_by_hash, np.uint64, len(self._rows_by_hash))

    async def find_audience(
        self, item_id: str, size: int, between_blocks: BetweenBlocks | None = None
    ) -> list[ScoredUser]:
        """Return up to `size` users, most likely to buy `item_id` first.

        The audience is empty for an unknown or discontinued item, and before the first model.
        `between_blocks` is as for `score_users`.
        """
        (users,), scores_by_user = await self.find_audiences([item_id], size, between_blocks)
        return [ScoredUser(user, round_score(scores_by_user[user].item())) for user in users]

    async def score_users(
        self, item_ids: Sequence[str], users: Sequence[str], between_blocks: BetweenBlocks | None = None
    ) -> dict[str, Array]:
        """Return, for each of `users` who is a recipient, a score for each of `item_ids`.

        A merged visitor is keyed as their user. An unknown or discontinued item scores 0. Blocks of users are
        scored on a thread, and `between_blocks` is awaited between them. With it, blocks shrink under load.
        """
        settings = self._store.settings
        recipients = [
            (joined.root, joined.history)
            for joined in await read_joined_histories(self._store, users)
            if is_recipient(joined.history, include_visitors=settings.visitors)
        ]
        if not recipients:
            return {}
        mean_history_bytes = sum(len(history) for _, history in recipients) / len(recipients)
        block_size = min(math.ceil(MAX_BLOCK_BYTES / mean_history_bytes), MAX_BLOCK_USERS)
        scores_by_user: dict[str, Array] = {}
        start = 0
        while start < len(recipients):
            if start and between_blocks:
                await between_blocks()
            divisor = min(self._scheduler.load_factor, MAX_BLOCK_DIVISOR) if between_blocks else 1
            stop = start + math.ceil(block_size / divisor)
            block_users, histories = zip(*recipients[start:stop], strict=True)
            start = stop
            state, events = await self._follower.decode_events(histories)
            rows = [
                None
                if state.catalogue.get_product_id(item_id) in state.discontinued_ids
                else state.find_item_row(item_id)
                for item_id in item_ids
            ]
            scored_rows = np.array([row for row in rows if row is not None], np.int32)
            scores = np.zeros((len(block_users), len(item_ids)), np.float32)
            scores[:, [row is not None for row in rows]] = await asyncio.to_thread(
                compute_audience_scores,
                state.model,
                events.to_histories(),
                scored_rows,
                state.eligible,
                settings.repeats,
                settings.threads,
            )
            scores_by_user.update(zip(block_users, scores, strict=True))
        return scores_by_user

    async def find_audiences(
        self, item_ids: Sequence[str], size: int, between_blocks: BetweenBlocks | None = None
    ) -> tuple[list[Array], dict[str, Array]]:
        """Return the ids of each item's `size` best users, and each candidate's scores for all `item_ids`.

        A user who is a candidate for several items is scored once. Ids are in object arrays, which the
        garbage collector does not traverse.
        """
        await self.sync_index()
        audiences = [np.empty(0, object)] * len(item_ids)
        scores_by_user: dict[str, Array] = {}
        pending_indices = list(range(len(item_ids)))
        round_size = math.ceil(CANDIDATES_PER_USER * size) + EXTRA_CANDIDATES
        for count in range(round_size, (MAX_RETRIEVAL_ROUNDS + 1) * round_size, round_size):
            candidates = {}
            unscored_users: dict[str, None] = {}  # an ordered set
            for index in pending_indices:
                users = self._retrieve_users(item_ids[index], count)
                candidates[index] = np.array(users, object)
                unscored_users |= dict.fromkeys(user for user in users if user not in scores_by_user)
                await self._scheduler.yield_to_requests()
            for batch in batched(unscored_users, USER_BATCH_SIZE, strict=False):
                scores_by_user |= await self.score_users(item_ids, batch, between_blocks)
            for index in pending_indices:
                scored_users = scores_by_user.keys() & {*audiences[index], *candidates[index]}
                pairs = [(scores_by_user[user].item(index), user) for user in scored_users]
                pairs.sort(reverse=True)
                audiences[index] = np.array([user for score, user in pairs[:size] if score > 0], object)
                await self._scheduler.yield_to_requests()
            pending_indices = [
                index
                for index in pending_indices
                if len(audiences[index]) < size and len(candidates[index]) == count
            ]
        return audiences, scores_by_user

    def _retrieve_users(self, item_id: str, count: int) -> list[str]:
        """Return up to `count` users whose topics fit `item_id` best; none if the index cannot tell."""
        state = self._follower.state
        row = state.find_item_row(item_id)
        if row is None or not self._rows_by_hash or self._is_outdated():
            return []
        affinities = self._user_topics.compute_products(compute_topic_affinity(state.model, row))
        user_rows = find_top_indices(affinities, count)
        return [self._user_ids[user_row] for user_row in user_rows[affinities[user_rows] > 0].tolist()]

    def _reset_index(self) -> None:
        """Empty the index, to be rebuilt under the served model's topics."""
        self._full_fit_version = self._follower.state.model.full_fit_version
        self._reader = ChangelogReader("users", self._store.shards)
        self._has_caught_up = False
        self._buyers = BuyerIndex(self._store.settings.cold_buyers)
        self._user_ids: list[str] = []  # by row; "" for a user who has been removed
        self._rows_by_hash: dict[int, int] = {}
        self._user_topics = UserTopicTable()  # scaled by activity

    def _is_outdated(self) -> bool:
        """Return whether a full fit has renumbered the topics since the index was reset."""
        return self._full_fit_version != self._follower.state.model.full_fit_version

    async def sync_index(self) -> int:
        """Catch up with the user changelog and the served model. Return the number of blocks read."""
        block_count = 0
        async with self._lock:
            while True:
                if self._is_outdated():
                    self._reset_index()
                if not self._full_fit_version:
                    return block_count
                store_state = await self._follower.sync_state()
                async for block in self._reader.poll_blocks(self._store, store_state, MAX_BLOCK_BYTES):
                    await self._index_block(block)
                    block_count += 1
                    await self._scheduler.yield_to_requests()
                    if self._is_outdated():
                        break
                if not self._is_outdated():
                    self._has_caught_up = True
                    return block_count

    async def _index_block(self, block: ChangeBlock) -> None:
        """Update the rows of the recipients in `block`, and remove its other users."""
        recipients = {
            user: history
            for user, history in block.values.items()
            if is_recipient(history, include_visitors=self._store.settings.visitors)
        }
        removed_hashes = set()
        for user_hash in (*block.erased_hashes, *map(hash_id, block.values.keys() - recipients.keys())):
            if (row := self._rows_by_hash.pop(user_hash, None)) is not None:
                self._user_ids[row] = ""
                self._user_topics.clear_row(row)
                removed_hashes.add(user_hash)
        self._buyers.remove_users(removed_hashes)
        self._removed_hashes |= removed_hashes
        state, events = await self._follower.decode_events(list(recipients.values()))
        if self._is_outdated():
            return
        item_keys = unpack_records(list(recipients.values())).item_keys
        self._buyers.update_users(list(map(hash_id, recipients)), item_keys, events)
        histories = events.to_histories()
        user_topics = infer_user_topics(state.model, histories)
        user_topics *= np.sqrt(
            histories.lengths[:, None].clip(max=MAX_WEIGHTED_ITEMS)
        )  # as in audience scores
        rows = np.array([self._allocate_row(user) for user in recipients], int)
        self._user_topics.set_rows(rows, user_topics)

    def _allocate_row(self, user: str) -> int:
        """Return the row of `user`, appending one if there is none."""
        row = self._rows_by_hash.setdefault(hash_id(user), len(self._user_ids))
        if row == len(self._user_ids):
            self._user_ids.append(user)
        return row
