"""Item embeddings from a truncated SVD of the purchase matrix."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.profiles import BINARY, WEIGHTING_COUNT, ProfileItems, UserProfiles
from hybridrec_core.numeric.arrays import Array, grow_rows, normalize_l2
from hybridrec_core.numeric.linalg import compute_truncated_svd
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.vectors import gather_rows, write_unit_vector
from hybridrec_core.signals.base import SignalSet, SimilarityScorer, UserEmbedder
from hybridrec_core.signals.context import FitContext

RANK = 64
DAMPING = 0.4  # see `compute_truncated_svd`
COLD_START_ITERATIONS = 5
WARM_START_ITERATIONS = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class SvdSignal(UserEmbedder, SimilarityScorer):
    """Item embeddings for other signals to build on. A user's embedding is the mean of their items'."""

    name: ClassVar = "svd"
    about: ClassVar = "who else buys it (SVD)"
    is_iterative: ClassVar = True

    item_embeddings: Array  # float32, (items, RANK): unit norm, or zero for an item without buyers
    item_norms: Array  # (items,), before normalization

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        initial_vectors = context.create_rng().standard_normal((context.item_count, RANK), np.float32) / 1e6
        iteration_count = COLD_START_ITERATIONS
        if previous:
            previous_vectors = previous.item_embeddings * previous.item_norms[:, None]
            initial_vectors[: len(previous_vectors)] += previous_vectors
            iteration_count = 1 if context.previous_weight else WARM_START_ITERATIONS
        vectors, singular_values = compute_truncated_svd(
            context.dataset.purchase_matrices, DAMPING, initial_vectors, iteration_count
        )
        vectors *= singular_values**0.5
        return cls(item_embeddings=normalize_l2(vectors), item_norms=np.linalg.norm(vectors, axis=1))

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        return replace(
            self,
            item_embeddings=grow_rows(self.item_embeddings, len(content)),
            item_norms=grow_rows(self.item_norms, len(content)),
        )

    def embed_users(self, profiles: UserProfiles) -> Array:
        """Return unit vectors for each of `WEIGHTING_NAMES`."""
        return _compute_mean_directions(profiles.entries, self.item_embeddings)

    def compute_similarities(self, content: ItemContent, item: int) -> Array:
        return np.asarray(self.item_embeddings @ self.item_embeddings[item])


@kernel
def _compute_mean_directions(entries: ProfileItems, item_embeddings: Array) -> Array:
    """Return (weightings, users, dimensions): the weighted mean embedding of each user, of unit norm."""
    directions = np.zeros((WEIGHTING_COUNT, len(entries.indptr) - 1, item_embeddings.shape[1]), np.float32)
    for user in range(len(entries.indptr) - 1):
        start = entries.indptr[user]
        stop = entries.indptr[user + 1]
        while stop > start and entries.normalized_weights[stop - 1, BINARY] == 0:
            stop -= 1
        if stop > start:
            rows = gather_rows(item_embeddings, entries.items[start:stop])
            means = np.dot(entries.normalized_weights[start:stop].T, rows)
            for weighting in range(WEIGHTING_COUNT):
                write_unit_vector(means[weighting], directions[weighting, user])
    return directions
