"""The recommendation pipeline: filter, retrieve, score, and apply rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybridrec_core.data.interactions import Histories
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import map_in_threads, split_range
from hybridrec_core.ranking.request import RankingRequest
from hybridrec_core.ranking.rules import ListBuilder
from hybridrec_core.ranking.scorers import FixedScorer, ModelScorer, Scorer
from hybridrec_core.ranking.stages import StagedRanking
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.retrieval.filters import EligibleItems

__all__ = ["RankedLists", "RankingRequest", "recommend_items", "select_eligible_items"]

MAX_BLOCK_USERS = 32  # scored together, so that their features stay in the CPU cache
MIN_BLOCK_USERS = 8


class RankedLists(NamedTuple):
    """One list for each user of a batch."""

    items: Array  # int32, (users, top): item rows, best first, padded with -1
    scores: Array  # float32, (users, top): never increasing down a list; meaningless at padding
    is_promoted: Array  # bool, (users, top): whether a promotion or exploration placed the item
    is_personalized: Array  # bool, (users,); if false, the list depends on nothing that its user did

    def to_columns(
        self, user_ids: Sequence[str], item_ids: Sequence[str], offset: int = 0
    ) -> dict[str, Array]:
        """Return the columns `user`, `item`, `rank` (from `offset` + 1) and `score`, without padding."""
        users, positions = np.nonzero(self.items >= 0)
        return {
            "user": np.array(user_ids, object)[users],
            "item": np.array(item_ids, object)[self.items[users, positions]],
            "rank": positions + offset + 1,
            "score": self.scores[users, positions],
        }


def recommend_items(
    state: ServingState, histories: Histories, request: RankingRequest, *, threads: int = 1
) -> RankedLists:
    """Return the `request.top` best items for each of `histories`, or all allowed items if there are fewer.

    The item rows of `histories` and `request` are those of `state.model`. Only the caches of `state`
    are modified, so concurrent calls are safe.
    """
    eligible = select_eligible_items(state, request)
    blocks = split_users(len(histories), threads)
    if len(blocks) == 1:
        return _rank_block(state, eligible, histories, request)
    block_lists = map_in_threads(
        lambda users: _rank_block(state, eligible, histories[users], request), blocks, threads
    )
    return RankedLists(*map(np.concatenate, zip(*block_lists, strict=True)))


def select_eligible_items(state: ServingState, request: RankingRequest) -> EligibleItems:
    """Return the eligible items of `state` that pass the categories and the mask of `request`."""
    eligible = state.get_eligible_items(request.categories)
    return eligible if request.mask is None else eligible.restrict(request.mask)


def _rank_block(
    state: ServingState, eligible: EligibleItems, histories: Histories, request: RankingRequest
) -> RankedLists:
    """Return the lists of one block of users."""
    scorer: Scorer
    if request.item_scores is None:
        scorer = ModelScorer(state.model, eligible, histories, request)
    else:
        scorer = FixedScorer(request.item_scores, histories, request)
    length = request.offset + request.top
    items = np.full((len(histories), length), -1, np.int32)
    scores = np.zeros(items.shape, np.float32)
    is_promoted = np.zeros(items.shape, bool)
    ranking = StagedRanking(scorer, eligible, request, explores=True)
    ranking.extend_to(length)
    if request.promotions or request.per_group or request.diversity:
        promotion_rankings = [
            StagedRanking(scorer, eligible.restrict(promotion.mask), request)
            for promotion in request.promotions
        ]
        for user in range(len(histories)):
            promoted_items = [promoted.iter_items(user) for promoted in promotion_rankings]
            builder = ListBuilder(state, request, ranking.iter_items(user), promoted_items)
            for position, entry in enumerate(builder.build_list(length)):
                items[user, position], scores[user, position], is_promoted[user, position] = entry
    else:
        width = min(length, ranking.items.shape[1])
        items[:, :width] = ranking.items[:, :width]
        scores[:, :width] = ranking.scores[:, :width]
        is_promoted = (items == ranking.explored_items[:, None]) & (items >= 0)
    page = slice(request.offset, None)
    scores = np.minimum.accumulate(scores, axis=1)
    return RankedLists(items[:, page], scores[:, page], is_promoted[:, page], scorer.is_personalized)


def split_users(user_count: int, thread_count: int) -> list[slice]:
    """Split a batch into blocks of at most `MAX_BLOCK_USERS`, sized to give each thread equal work."""
    blocks_per_thread = math.ceil(user_count / MAX_BLOCK_USERS / thread_count) or 1
    block_size = math.ceil(user_count / blocks_per_thread / thread_count)
    return split_range(user_count, max(block_size, MIN_BLOCK_USERS))
