"""Surfaces: each route that returns items says which scores and filters the one pipeline ranks by."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, override

import numpy as np

from hybridrec.domain.requests import DEFAULT_TRENDING_HOURS, ListQuery, TrendingQuery
from hybridrec.domain.responses import ListSource
from hybridrec.serve.state import StoreServingState
from hybridrec.serve.trending import RecentPurchases
from hybridrec_core.data.interactions import Histories
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.buy_again import score_repurchases
from hybridrec_core.ranking.complements import score_complements
from hybridrec_core.ranking.pipeline import select_eligible_items
from hybridrec_core.ranking.preferences import compute_popularity_scores
from hybridrec_core.ranking.request import RankingRequest
from hybridrec_core.ranking.similar import compute_similarities


@dataclass(frozen=True)
class Surface:
    """A user's own list, which the model ranks."""

    is_cacheable: ClassVar[bool] = (
        True  # whether a list depends only on the state, the history and the request
    )
    ranks_unknown_items: ClassVar[bool] = True  # among a request's `candidates`

    def prepare_request(
        self, state: StoreServingState, history: Histories, request: RankingRequest, query: ListQuery
    ) -> tuple[RankingRequest, ListSource | None]:
        """Return the request that ranks this surface for the one user of `history`, and the list's source.

        `request` is the translation of `query`. The source is None if it depends on whether the model could
        personalize the list.
        """
        return request, None


PERSONAL_SURFACE = Surface()


@dataclass(frozen=True)
class RelatedItems(Surface):
    """The items most similar to `item_id` or, if `are_complements`, those bought together with it."""

    item_id: str
    are_complements: bool

    @override
    def prepare_request(
        self, state: StoreServingState, history: Histories, request: RankingRequest, query: ListQuery
    ) -> tuple[RankingRequest, ListSource]:
        row = state.find_item_row(self.item_id)
        item_count = len(state.model.item_ids)
        if row is None or not state.model.version:
            return _rank_by_scores(request, np.zeros(item_count)), "popular"
        score_items = score_complements if self.are_complements else compute_similarities
        excluded_rows = request.excluded_rows | {row}
        return replace(
            request, item_scores=score_items(state.model, row), excluded_rows=excluded_rows
        ), "popular"


@dataclass(frozen=True)
class BuyAgain(Surface):
    """The user's own purchases, those due soonest first."""

    ranks_unknown_items: ClassVar = False

    @override
    def prepare_request(
        self, state: StoreServingState, history: Histories, request: RankingRequest, query: ListQuery
    ) -> tuple[RankingRequest, ListSource]:
        scores = score_repurchases(state.model, history, state.reference_time_ms)
        request = replace(request, repeats=True, unseen=False).restrict_items(scores > 0)
        return replace(request, item_scores=scores), "personal"


@dataclass(frozen=True)
class Trending(Surface):
    """The items with the most buyers in the query's last `hours`; the popular items if no item has any."""

    is_cacheable: ClassVar = False

    purchases: RecentPurchases = field(repr=False)

    @override
    def prepare_request(
        self, state: StoreServingState, history: Histories, request: RankingRequest, query: ListQuery
    ) -> tuple[RankingRequest, ListSource]:
        hours = query.hours if isinstance(query, TrendingQuery) else None
        buyer_counts = self.purchases.count_buyers(state, hours or DEFAULT_TRENDING_HOURS)
        if not buyer_counts.any():
            return replace(request, item_scores=compute_popularity_scores(state.model)), "popular"
        return _rank_by_scores(request, buyer_counts), "trending"


@dataclass(frozen=True)
class NewArrivals(Surface):
    """The newest items, in the user's order if they have a history."""

    @override
    def prepare_request(
        self, state: StoreServingState, history: Histories, request: RankingRequest, query: ListQuery
    ) -> tuple[RankingRequest, ListSource]:
        scores = state.arrival_order.score_items(select_eligible_items(state, request), history, request)
        return _rank_by_scores(request, scores), "newest"


def _rank_by_scores(request: RankingRequest, scores: Array) -> RankingRequest:
    """Return `request` ranked by `scores`. Unless it has candidates, it omits the items that score 0."""
    request = replace(request, item_scores=scores)
    return request if request.ranks_all_items else request.restrict_items(scores > 0)
