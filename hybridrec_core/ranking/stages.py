"""A ranking that is computed in stages, as deep as it is read.

Each stage retrieves more candidates than the last, and appends the best that are not ranked yet. The stages
are the same for every request, so a deeper page never reorders an earlier one.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import count
from typing import NamedTuple

import numpy as np

from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.model import DEFAULT_LIST_LENGTH, MAX_EXHAUSTIVE_ITEMS
from hybridrec_core.ranking.request import Boost, RankingRequest
from hybridrec_core.ranking.scorers import Scorer
from hybridrec_core.retrieval.candidates import merge_candidates
from hybridrec_core.retrieval.filters import EligibleItems

FIRST_STAGE_DEPTH = 40  # no more than every retriever finds for a list of the default length
DEPTH_GROWTH_FACTOR = 5
MIN_BOOST_FACTOR = 1e-12  # so that a factor of 0 keeps the order of the items that it buries


class RankedItem(NamedTuple):
    """One entry of a user's list."""

    row: int
    score: float
    is_promoted: bool


class StagedRanking:
    """The items of `eligible` in the order of their boosted scores, for each user of a scorer.

    Attributes:
        items: int32, (users, slots): the rows ranked so far, best first, padded with -1.
        scores: float64, of the same shape. A later stage may score an item above an earlier one's last.
        explored_items: int32, (users,): the row of a new item that exploration moved up, or -1.
    """

    def __init__(
        self, scorer: Scorer, eligible: EligibleItems, request: RankingRequest, *, explores: bool = False
    ) -> None:
        user_count = len(scorer.is_personalized)
        self.items = np.zeros((user_count, 0), np.int32)
        self.scores = np.zeros((user_count, 0))
        self.explored_items = np.full(user_count, -1, np.int32)
        self._scorer = scorer
        self._eligible = eligible
        self._request = request
        self._explores = explores
        self._depth = 0
        self._is_complete = not (user_count and len(eligible.rows))
        self._ranked_items = self.items  # also the excluded ones
        favored_masks = [*scorer.favored_masks, *_list_favored_masks(request.boosts)]
        self._retrieval_sets = [eligible, *map(eligible.restrict, favored_masks)]

    def extend_to(self, length: int) -> None:
        """Add stages until every user has `length` items, or all that they may get."""
        while not self._is_complete and (self.items.shape[1] < length or self.items[:, length - 1].min() < 0):
            self._add_stage()

    def iter_items(self, user: int) -> Iterator[RankedItem]:
        """Iterate over the whole ranking of the user at index `user`."""
        for position in count():
            while position >= self.items.shape[1] or self.items[user, position] < 0:
                if self._is_complete:
                    return
                self._add_stage()
            row = int(self.items[user, position])
            yield RankedItem(row, float(self.scores[user, position]), row == self.explored_items[user])

    def _add_stage(self) -> None:
        """Append the next stage's items and scores."""
        scorer = self._scorer
        eligible = self._eligible
        is_first = not self._depth
        depth = DEPTH_GROWTH_FACTOR * self._depth or FIRST_STAGE_DEPTH
        self._is_complete = self._request.ranks_all_items or len(eligible.rows) <= max(
            depth, MAX_EXHAUSTIVE_ITEMS
        )
        if self._is_complete:
            candidate_sets = [np.tile(eligible.rows, (len(self.items), 1))]
        else:
            retrieval_count = DEFAULT_LIST_LENGTH if is_first and self._request.item_scores is None else depth
            candidate_sets = [
                scorer.retrieve_candidates(items, retrieval_count) for items in self._retrieval_sets
            ]
        exploration = scorer.select_explored_items(eligible) if is_first and self._explores else None
        if exploration:
            candidate_sets.append(exploration[0][:, None])
        candidates = merge_candidates(
            candidate_sets, eligible, scorer.exclusions.add_items(self._ranked_items)
        )
        scores = _apply_boosts(scorer.score_candidates(candidates), candidates, self._request.boosts)
        scores[candidates < 0] = -np.inf
        if exploration:
            self.explored_items = _promote_items(candidates, scores, *exploration)
        slots = np.argsort(-scores, axis=1, kind="stable")
        if not self._is_complete:
            slots = slots[:, : depth - self._depth]
        users = np.arange(len(slots))[:, None]
        self._depth = depth
        self._append_items(candidates[users, slots], scores[users, slots])

    def _append_items(self, items: Array, scores: Array) -> None:
        """Append `items`, other than the request's excluded ones, and their `scores` to each user's."""
        self._ranked_items = np.hstack([self._ranked_items, items])
        excluded_rows = self._request.excluded_rows
        if not (excluded_rows or self.items.size):
            self.items = items
            self.scores = scores
            return
        items = np.hstack([self.items, np.where(np.isin(items, list(excluded_rows)), -1, items)])
        slots = np.argsort(items < 0, axis=1, kind="stable")
        self.items = np.take_along_axis(items, slots, 1)
        self.scores = np.take_along_axis(np.hstack([self.scores, scores]), slots, 1)


def _list_favored_masks(boosts: Sequence[Boost]) -> list[Array]:
    """Return the items that each of `boosts` favors and, of several, those that all of them do."""
    masks = [boost.mask if boost.factor > 1 else ~boost.mask for boost in boosts if boost.factor != 1]
    return [*masks, reduce(np.logical_and, masks)] if len(masks) > 1 else masks


def _apply_boosts(scores: Array, candidates: Array, boosts: Sequence[Boost]) -> Array:
    """Return the `scores` of `candidates` times their boosts. A negative score is divided instead."""
    for mask, factor in boosts:
        boosted_scores = scores * max(factor, MIN_BOOST_FACTOR) ** np.sign(scores)
        scores = np.where(mask[candidates], boosted_scores, scores)
    return scores


def _promote_items(candidates: Array, scores: Array, items: Array, rank: int) -> Array:
    """Raise the score of each user's entry of `items` to rank `rank` (from 1), in place, if it ranks lower.

    `candidates` and the positive `scores` are (users, slots). Each of `items` is among its user's candidates,
    or is -1. Returns `items` with -1 for those that were not moved.
    """
    promoted_items = np.full_like(items, -1)
    for user in np.flatnonzero(items >= 0):
        is_item = candidates[user] == items[user]
        descending = -np.sort(-scores[user, candidates[user] >= 0])
        if len(descending) > rank and scores[user, is_item][0] < descending[rank - 1]:
            upper_score = descending[rank - 2] if rank > 1 else 2 * descending[0]
            scores[user, is_item] = (upper_score + descending[rank - 1]) / 2
            promoted_items[user] = items[user]
    return promoted_items
