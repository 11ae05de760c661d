"""Ridge regression from an item's content to its ALS embedding and popularity.

`content_knn` uses only an item's nearest neighbors; this learns each term's effect over the catalogue.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from hybridrec_core.data.content import ItemContent
from hybridrec_core.numeric.arrays import Array, CsrMatrix, normalize_l1, normalize_l2, set_rows
from hybridrec_core.numeric.linalg import advance_conjugate_gradient, start_conjugate_gradient
from hybridrec_core.numeric.parallel import map_in_threads, split_range
from hybridrec_core.signals.als import EMBEDDING_NAMES, RANK, AlsSignal
from hybridrec_core.signals.base import FeatureExtractor, SignalSet, find_feature_slice
from hybridrec_core.signals.context import FitContext, ScoringContext
from hybridrec_core.signals.kernels import compute_dot_products

L2_PENALTY = 0.7
SOLVER_STEPS = 15
TASK_TARGETS = 25  # solved by one thread at a time
NON_TEXT_SCALE = 0.7  # of the group and of the feature vector, relative to the TF-IDF vector

_FEATURE_NAMES = (*EMBEDDING_NAMES, "popularity")
_EMBEDDING_FEATURES = find_feature_slice(_FEATURE_NAMES, EMBEDDING_NAMES)
_POPULARITY_FEATURE = _FEATURE_NAMES.index("popularity")
_POPULARITY_COLUMN = RANK


@dataclass(frozen=True, eq=False, kw_only=True)
class ContentRidgeSignal(FeatureExtractor):
    """Scores a candidate by the dot product of the user's ALS embedding and one predicted from its content.

    The regression targets are the ALS embedding followed by log(1 + buyers).
    """

    name: ClassVar = "content_ridge"
    about: ClassVar = "foreseen from its traits"
    requires: ClassVar = (AlsSignal,)
    feature_names: ClassVar = _FEATURE_NAMES

    coefficients: Array  # (content features + 1, targets); the last row is the intercept
    predictions: Array  # (items, targets)

    @classmethod
    def is_applicable(cls, context: FitContext) -> bool:
        return context.content.has_content

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        buyer_counts = context.dataset.buyer_counts
        design = _build_design_matrix(context.content, slice(None))
        embeddings = context.signals.get_signal(AlsSignal).item_embeddings
        targets = np.column_stack([embeddings, np.log1p(buyer_counts)])
        sample_weights = np.sqrt(buyer_counts / (buyer_counts + 3))
        intercept = normalize_l1(sample_weights) @ targets
        weighted_transpose = CsrMatrix(design.multiply(sample_weights[:, None]).T.tocsr())
        gram_diagonal = (weighted_transpose * design.T).sum(axis=1)
        penalized_diagonal = gram_diagonal + np.float32(L2_PENALTY)

        def solve_targets(columns: slice) -> Array:
            right_sides = (weighted_transpose @ (targets[:, columns] - intercept[columns])).T
            solutions = np.zeros(right_sides.shape, np.float32)
            state = start_conjugate_gradient(solutions)
            directions, _, _ = state
            products = -right_sides
            for step in range(SOLVER_STEPS):
                if step:
                    products = (weighted_transpose @ (design @ directions.T)).T - gram_diagonal * directions
                advance_conjugate_gradient(
                    solutions, state, np.ascontiguousarray(products), penalized_diagonal
                )
            return solutions.T

        tasks = split_range(len(intercept), TASK_TARGETS)
        slopes = np.hstack(map_in_threads(solve_targets, tasks, context.options.threads))
        return cls(coefficients=np.vstack([slopes, intercept]), predictions=design @ slopes + intercept)

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        predictions = _build_design_matrix(content, rows) @ self.coefficients[:-1] + self.coefficients[-1]
        return replace(self, predictions=set_rows(self.predictions, rows, predictions))

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        user_embeddings = context.get_user_embeddings(AlsSignal)
        compute_dot_products(user_embeddings, self.predictions, candidates, out[_EMBEDDING_FEATURES])
        out[_POPULARITY_FEATURE] = self.predictions[candidates, _POPULARITY_COLUMN]


def _build_design_matrix(content: ItemContent, rows: Array | slice) -> CsrMatrix:
    """Return the regression inputs of the items `rows`: TF-IDF, group, feature vector and log tag votes."""
    log_votes = np.log1p(content.tag_votes[rows].sum(axis=1))[:, None] / 6
    dense_columns = CsrMatrix(np.hstack([normalize_l2(content.features[rows]) * NON_TEXT_SCALE, log_votes]))
    blocks = [content.tfidf[rows], content.group_matrix[rows] * NON_TEXT_SCALE, dense_columns]
    return CsrMatrix(sparse.hstack(blocks, format="csr", dtype=np.float32))
