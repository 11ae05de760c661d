"""Predict an item's embedding and popularity by kernel ridge regression on its content neighbors."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.profiles import BINARY, WEIGHTING_COUNT, WEIGHTING_NAMES, ProfileItems
from hybridrec_core.numeric.arrays import (
    Array,
    CsrArrays,
    CsrMatrix,
    get_csr_arrays,
    get_row_indices,
    normalize_l2,
    set_rows,
)
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.scratch import get_scratch_table
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.retrieval.candidates import create_empty_candidates, fill_table
from hybridrec_core.retrieval.embedding_index import EmbeddingIndex
from hybridrec_core.retrieval.filters import EligibleItems
from hybridrec_core.signals.base import (
    FeatureExtractor,
    HistoryExpander,
    Retriever,
    SignalSet,
    SimilarityScorer,
    find_feature_slice,
)
from hybridrec_core.signals.context import FitContext, ScoringContext
from hybridrec_core.signals.kernels import (
    compute_dot_products,
    gather_item_features,
    multiply_candidate_rows,
    write_signed_roots,
)
from hybridrec_core.signals.neighbor_index import NeighborIndex
from hybridrec_core.signals.svd import SvdSignal

COLD_BUYER_THRESHOLD = 3  # this signal retrieves only items with fewer buyers
MAX_POOL_ITEMS = 4096
MIN_CANDIDATES = 16
MAX_EXTRA_CANDIDATES = 1500
POPULARITY_WEIGHT = 0.1  # of the predicted popularity in a retrieval score, against a cosine
EXPANSION_NEIGHBORS = 3  # added to a history for each item that has no buyers

NEIGHBOR_FEATURE_NAMES = tuple(f"neighbors_{name}" for name in WEIGHTING_NAMES)
_EMBEDDING_NAMES = tuple(f"embedding_{name}" for name in WEIGHTING_NAMES)
ITEM_FEATURE_NAMES = ("popularity", "total_weight", "tag_votes", "term_count")
_FEATURE_NAMES = (*NEIGHBOR_FEATURE_NAMES, *_EMBEDDING_NAMES, *ITEM_FEATURE_NAMES)

_NEIGHBOR_FEATURES = find_feature_slice(_FEATURE_NAMES, NEIGHBOR_FEATURE_NAMES)
_EMBEDDING_FEATURES = find_feature_slice(_FEATURE_NAMES, _EMBEDDING_NAMES)
_ITEM_FEATURES = find_feature_slice(_FEATURE_NAMES, ITEM_FEATURE_NAMES)
_POPULARITY_COLUMN = ITEM_FEATURE_NAMES.index("popularity")


@dataclass(frozen=True, eq=False, kw_only=True)
class ContentKnnSignal(Retriever, FeatureExtractor, HistoryExpander, SimilarityScorer):
    """Retrieves and scores items from their content alone, so that they need no purchases."""

    name: ClassVar = "content_knn"
    about: ClassVar = "foreseen from its kin"
    requires: ClassVar = (SvdSignal,)
    feature_names: ClassVar = _FEATURE_NAMES
    prior_weights: ClassVar = {"neighbors_binary": 2.0, "neighbors_slow_decay": 1.0, "embedding_binary": 1.0}

    index: NeighborIndex
    centered_popularity: Array  # (indexed items,): log(1 + buyers), minus its mean over purchased items
    neighbor_weights: CsrMatrix  # (items, indexed items)
    predicted_embeddings: Array  # (items, SVD rank)
    item_features: Array  # float32, (items, ITEM_FEATURE_NAMES)

    @classmethod
    def is_applicable(cls, context: FitContext) -> bool:
        return context.content.has_content

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        content = context.content
        buyer_counts = context.dataset.buyer_counts
        index = NeighborIndex.from_content(content, buyer_counts)
        stale_rows = np.flatnonzero(context.is_stale)
        weights = index.compute_weights(content, stale_rows, context.options.threads)
        weights = set_rows(previous.neighbor_weights if previous else weights[:0], stale_rows, weights)
        log_buyers = np.log1p(buyer_counts)
        popularity = log_buyers - log_buyers.sum() / max(np.count_nonzero(log_buyers), 1)
        predictions = _predict_items(content, slice(None), weights, popularity, context.signals)
        return cls(
            index=index,
            centered_popularity=popularity,
            neighbor_weights=weights,
            predicted_embeddings=predictions.embeddings,
            item_features=predictions.item_features,
        )

    @property
    def predicted_popularity(self) -> Array:
        """(items,): each item's `centered_popularity`, as its neighbors predict it."""
        return self.item_features[:, _POPULARITY_COLUMN]

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        weights = self.index.compute_weights(content, rows)
        predictions = _predict_items(content, rows, weights, self.centered_popularity, signals)
        return replace(
            self,
            neighbor_weights=set_rows(self.neighbor_weights, rows, weights),
            predicted_embeddings=set_rows(self.predicted_embeddings, rows, predictions.embeddings),
            item_features=set_rows(self.item_features, rows, predictions.item_features),
        )

    def expand_histories(self, histories: Histories, buyer_counts: Array) -> Histories:
        """Add the nearest neighbors of each item without buyers, which collaborative signals cannot use."""
        cold_events = np.flatnonzero(buyer_counts[histories.items] == 0)
        if not len(cold_events):
            return histories
        weights = self.neighbor_weights[histories.items[cold_events]]
        rows = get_row_indices(weights.indptr)
        order = np.lexsort((-weights.data, rows))
        ranks = np.arange(weights.nnz) - weights.indptr[rows]
        nearest = order[(ranks < EXPANSION_NEIGHBORS) & (weights.data[order] > 0)]
        event_indices = cold_events[rows[nearest]]
        return histories.insert_events(event_indices, weights.indices[nearest], 1 / EXPANSION_NEIGHBORS)

    def retrieve_candidates(self, context: ScoringContext, eligible: EligibleItems, count: int) -> Array:
        """Return cold items, scored by their predicted embedding and popularity."""
        index = eligible.get_index(
            self.name, lambda eligible: self._build_index(eligible, context.buyer_counts)
        )
        cold_count = np.count_nonzero(eligible.mask[index.items]) if eligible.superset else len(index.items)
        if not cold_count:
            return create_empty_candidates(context.user_count)
        # The count grows steeply with the cold fraction, since other retrievers then find little.
        cold_fraction = cold_count / len(eligible.rows)
        candidate_count = MIN_CANDIDATES + int(MAX_EXTRA_CANDIDATES * cold_fraction**4)
        queries = context.get_user_embeddings(SvdSignal)[BINARY]
        return index.find_top_items(
            queries, eligible, context.exclusions, context.scale_count(candidate_count)
        )

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        neighbors = get_csr_arrays(self.neighbor_weights)
        table = get_scratch_table(len(self.item_features))
        _sum_neighbor_weights(neighbors, context.profiles.entries, candidates, table, out[_NEIGHBOR_FEATURES])
        user_embeddings = context.get_user_embeddings(SvdSignal)
        compute_dot_products(user_embeddings, self.predicted_embeddings, candidates, out[_EMBEDDING_FEATURES])
        gather_item_features(self.item_features, candidates, out[_ITEM_FEATURES])

    def compute_similarities(self, content: ItemContent, item: int) -> Array:
        return np.asarray(self.predicted_embeddings @ normalize_l2(self.predicted_embeddings[[item]])[0])

    def _build_index(self, eligible: EligibleItems, buyer_counts: Array) -> EmbeddingIndex:
        """Index up to MAX_POOL_ITEMS eligible cold items by their predicted embedding and popularity.

        Items added since the fit come first, then the others by descending predicted popularity.
        """
        items = eligible.rows[buyer_counts[eligible.rows] < COLD_BUYER_THRESHOLD]
        is_added = items >= len(self.centered_popularity)
        priorities = np.where(is_added, np.inf, self.item_features[items, _POPULARITY_COLUMN])
        items = items[find_top_indices(priorities, MAX_POOL_ITEMS)]
        popularity = self.item_features[items, _POPULARITY_COLUMN]
        return EmbeddingIndex.from_embeddings(
            items, self.predicted_embeddings[items], POPULARITY_WEIGHT * popularity
        )


class _Predictions(NamedTuple):
    """Rows of the per-item arrays of a `ContentKnnSignal`."""

    embeddings: Array
    item_features: Array


def _predict_items(
    content: ItemContent,
    rows: Array | slice,
    weights: CsrMatrix,
    centered_popularity: Array,
    signals: SignalSet,
) -> _Predictions:
    """Predict the items `rows` from their neighbors' `weights`; small weights shrink toward the mean."""
    neighbors = np.flatnonzero(np.bincount(weights.indices))
    weights = weights[:, neighbors]
    columns = {
        "popularity": weights @ centered_popularity[neighbors],
        "total_weight": weights.sum(axis=1),
        "tag_votes": np.log1p(content.tag_votes[rows].sum(axis=1)),
        "term_count": np.log1p(np.diff(content.tfidf.indptr)[rows]),
    }
    return _Predictions(
        embeddings=weights @ signals.get_signal(SvdSignal).item_embeddings[neighbors],
        item_features=np.column_stack([columns[name] for name in ITEM_FEATURE_NAMES]).astype(np.float32),
    )


@kernel
def _sum_neighbor_weights(
    neighbors: CsrArrays, entries: ProfileItems, candidates: Array, table: Array, out: Array
) -> None:
    """Write to `out` the signed root of the weighted mean weight of the user's items for each candidate."""
    for user in range(len(candidates)):
        start = entries.indptr[user]
        stop = entries.indptr[user + 1]
        weights = np.zeros((stop - start + 1, WEIGHTING_COUNT), np.float32)
        for row, entry in enumerate(range(start, stop), 1):
            table[entries.items[entry]] = row
            for weighting in range(WEIGHTING_COUNT):
                weights[row, weighting] = entries.normalized_weights[entry, weighting]
        sums = multiply_candidate_rows(neighbors, table, weights, candidates[user])
        fill_table(table, entries.items[start:stop], 0)
        write_signed_roots(sums, user, out)
