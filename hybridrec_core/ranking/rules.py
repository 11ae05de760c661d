"""The rules that apply greedily down a list: promotions, the cap on a group, and diversity.

The item at a position depends only on those above it, so a list is a prefix of every longer one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from hybridrec_core.numeric.arrays import Array, CsrArrays, get_csr_arrays
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.ranking.request import Promotion, RankingRequest
from hybridrec_core.ranking.similar import get_buyer_embeddings
from hybridrec_core.ranking.stages import RankedItem
from hybridrec_core.ranking.state import ServingState

PROMOTION_PERIOD = 10  # the positions in which a promotion's `slots` count
DIVERSITY_WINDOW = 100  # the best remaining items, from which diversity chooses
DIVERSITY_MEMORY = 10  # the latest items of the list, from which it keeps the next one apart
_WINDOW_RELEVANCE = 1 - np.log1p(np.arange(DIVERSITY_WINDOW)) / np.log1p(DIVERSITY_WINDOW)


class ListBuilder:
    """Builds one user's list from their ranking, and from their ranking of each promotion's items."""

    def __init__(
        self,
        state: ServingState,
        request: RankingRequest,
        ranking: Iterator[RankedItem],
        promotion_rankings: Sequence[Iterator[RankedItem]],
    ) -> None:
        self._state = state
        self._request = request
        self._ranking = filter(self._is_allowed, ranking)
        self._promotion_rankings = [filter(self._is_allowed, items) for items in promotion_rankings]
        self._promotions_by_position = assign_positions(request.promotions)
        self._window: list[RankedItem] = []
        self._placed: dict[int, RankedItem] = {}  # by row, in the order of the list
        self._group_counts: Counter[str] = Counter()

    def build_list(self, length: int) -> list[RankedItem]:
        """Return the first `length` items of the list, or all if there are fewer.

        A promoted item has the score of the item that it displaced.
        """
        window_size = DIVERSITY_WINDOW if self._request.diversity else 1
        while len(self._placed) < length:
            self._window = list(filter(self._is_allowed, self._window))
            self._window += islice(self._ranking, window_size - len(self._window))
            if not self._window:
                break
            item = self._take_promoted_item() or self._select_diverse_item()
            self._placed[item.row] = item
            self._group_counts[self._get_group(item.row)] += 1
        return list(self._placed.values())

    def _take_promoted_item(self) -> RankedItem | None:
        """Return the best remaining item of the promotion that has the next position, if there are both."""
        promotion = self._promotions_by_position.get(len(self._placed) % PROMOTION_PERIOD)
        item = None if promotion is None else next(self._promotion_rankings[promotion], None)
        return item and RankedItem(item.row, self._window[0].score, is_promoted=True)

    def _select_diverse_item(self) -> RankedItem:
        """Return the item of the window with the highest marginal relevance (Carbonell and Goldstein)."""
        if len(self._window) == 1:
            return self._window[0]
        model = self._state.model
        similarities = _find_max_similarities(
            np.array([item.row for item in self._window], np.int32),
            np.array(list(islice(reversed(self._placed), DIVERSITY_MEMORY)), np.int32),
            get_csr_arrays(model.content.tfidf),
            model.content.tfidf.shape[1],
            get_buyer_embeddings(model),
        )
        diversity = self._request.diversity
        values = (1 - diversity) * _WINDOW_RELEVANCE[: len(similarities)] - diversity * similarities
        return self._window[int(values.argmax())]

    def _is_allowed(self, item: RankedItem) -> bool:
        """Return whether `item` is not in the list yet, and its group, if it has one, is below the cap."""
        if item.row in self._placed:
            return False
        group = self._get_group(item.row)
        return not group or self._group_counts[group] < (self._request.per_group or 0)

    def _get_group(self, row: int) -> str:
        """Return the group of the item `row` in the catalogue; "" if it has none, or if there is no cap."""
        if not self._request.per_group:
            return ""
        product = self._state.catalogue.products.get(self._state.model.item_ids[row])
        return product.group if product else ""


def assign_positions(promotions: Sequence[Promotion]) -> dict[int, int]:
    """Return, by position in each PROMOTION_PERIOD, the index of the promotion that it is reserved for.

    The positions are evenly spaced, and start at the second unless over half are reserved. Promotions
    take them in turn. Their slots must not add up to more than PROMOTION_PERIOD.
    """
    turns = sorted(
        (turn, index) for index, promotion in enumerate(promotions) for turn in range(promotion.slots)
    )
    first_position = 1 if 2 * len(turns) <= PROMOTION_PERIOD else 0
    return {
        first_position + slot * PROMOTION_PERIOD // len(turns): index for slot, (_, index) in enumerate(turns)
    }


@kernel
def _find_max_similarities(
    items: Array, other_items: Array, tfidf: CsrArrays, term_count: int, embeddings: Array
) -> Array:
    """Return for each of the rows `items` its highest cosine with any of `other_items`, or 0.

    A pair's cosine is the higher of those of their `tfidf` rows and their `embeddings`.
    """
    similarities = np.zeros(len(items), np.float32)
    term_weights = np.zeros(term_count, np.float32)
    for other in other_items:
        for entry in range(tfidf.indptr[other], tfidf.indptr[other + 1]):
            term_weights[tfidf.indices[entry]] = tfidf.data[entry]
        for index, item in enumerate(items):
            term_cosine = np.float32(0)
            for entry in range(tfidf.indptr[item], tfidf.indptr[item + 1]):
                term_cosine += term_weights[tfidf.indices[entry]] * tfidf.data[entry]
            embedding_cosine = np.float32(0)
            for dimension in range(embeddings.shape[1]):
                embedding_cosine += embeddings[item, dimension] * embeddings[other, dimension]
            similarities[index] = max(similarities[index], term_cosine, embedding_cosine)
        for entry in range(tfidf.indptr[other], tfidf.indptr[other + 1]):
            term_weights[tfidf.indices[entry]] = 0
    return similarities
