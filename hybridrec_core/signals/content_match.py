"""Content match: a candidate's terms and group against those of the user's items."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.numeric.arrays import Array, CsrMatrix
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.signals.base import FeatureExtractor, SimilarityScorer, find_feature_slice
from hybridrec_core.signals.context import FitContext, ScoringContext
from hybridrec_core.signals.kernels import OVERLAP_FEATURE_NAMES, compute_overlap

SAME_GROUP_SIMILARITY = 0.25

_PEER_NAMES = ("peer_count", "peer_mean_buyers")  # peers are the group's other purchased items
_GROUP_FEATURE_NAMES = (*OVERLAP_FEATURE_NAMES, *_PEER_NAMES)
_OVERLAP_FEATURES = find_feature_slice(_GROUP_FEATURE_NAMES, OVERLAP_FEATURE_NAMES)
_PEER_FEATURES = find_feature_slice(_GROUP_FEATURE_NAMES, _PEER_NAMES)


@dataclass(frozen=True, eq=False, kw_only=True)
class TermMatchSignal(FeatureExtractor, SimilarityScorer):
    """The mean TF-IDF cosine between a candidate and the user's items."""

    name: ClassVar = "term_match"
    about: ClassVar = "shared words"
    feature_names: ClassVar = OVERLAP_FEATURE_NAMES
    prior_weights: ClassVar = {"binary": 2.0, "slow_decay": 1.0, "fast_decay": 0.5}

    @classmethod
    def is_applicable(cls, context: FitContext) -> bool:
        return bool(context.content.tfidf.data.any())

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        return cls()

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        compute_overlap(context.profiles.recent.entries, context.content.tfidf, candidates, out)

    def compute_similarities(self, content: ItemContent, item: int) -> Array:
        return _multiply_by_row(content.tfidf, item)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupMatchSignal(FeatureExtractor, SimilarityScorer):
    """The share of the user's items in a candidate's group (such as a brand), and that group's sales."""

    name: ClassVar = "group_match"
    about: ClassVar = "same group"
    feature_names: ClassVar = _GROUP_FEATURE_NAMES
    prior_weights: ClassVar = {"binary": 1.0, "slow_decay": 0.5, "fast_decay": 0.5}

    purchased_item_counts: Array  # (groups + 1,): the group's items that have buyers
    group_buyer_counts: Array  # (groups + 1,): the sum of its items' buyer counts

    @classmethod
    def is_applicable(cls, context: FitContext) -> bool:
        return bool(context.content.group_matrix.data.any())

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        buyer_counts = context.dataset.buyer_counts
        group_matrix = context.content.group_matrix
        return cls(
            purchased_item_counts=np.sign(buyer_counts) @ group_matrix,
            group_buyer_counts=buyer_counts @ group_matrix,
        )

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        content = context.content
        compute_overlap(
            context.profiles.recent.entries, content.group_matrix, candidates, out[_OVERLAP_FEATURES]
        )
        peer_features = out[_PEER_FEATURES]
        _count_peers(
            content.group_indices,
            context.buyer_counts,
            self.purchased_item_counts,
            self.group_buyer_counts,
            candidates,
            peer_features,
        )
        np.log1p(peer_features, out=peer_features)

    def compute_similarities(self, content: ItemContent, item: int) -> Array:
        return _multiply_by_row(content.group_matrix, item) * SAME_GROUP_SIMILARITY


def _multiply_by_row(matrix: CsrMatrix, row: int) -> Array:
    """Return the dot product of every row of `matrix` with its row `row`."""
    return np.asarray(matrix @ matrix[[row]].toarray()[0])


@kernel
def _count_peers(
    group_indices: Array,
    buyer_counts: Array,
    purchased_item_counts: Array,
    group_buyer_counts: Array,
    candidates: Array,
    out: Array,
) -> None:
    """Write to `out` the number of each candidate's peers, and their mean number of buyers."""
    for user in range(candidates.shape[0]):
        for slot in range(candidates.shape[1]):
            group = group_indices[candidates[user, slot]]
            buyer_count = buyer_counts[candidates[user, slot]]
            peer_count = max(purchased_item_counts[group] - (buyer_count > 0), 0)
            out[0, user, slot] = peer_count
            out[1, user, slot] = max(group_buyer_counts[group] - buyer_count, 0) / max(peer_count, 1)
