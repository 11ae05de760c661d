"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008).

A user's embedding x solves (YᵀY + λI + Σ c w y yᵀ) x = Σ (1 + c) w y, summed over the weights w and
embeddings y of their items, and an item's likewise over its buyers. Embeddings are rotated so that YᵀY
is diagonal, and that diagonal preconditions the conjugate gradient solver.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.profiles import BINARY, FAST_DECAY, SLOW_DECAY, WEIGHTING_NAMES, UserProfiles
from hybridrec_core.numeric.arrays import EPSILON, Array, CsrArrays, CsrMatrix, get_csr_arrays, grow_rows
from hybridrec_core.numeric.linalg import advance_conjugate_gradient, start_conjugate_gradient
from hybridrec_core.numeric.parallel import kernel, map_in_threads, split_range
from hybridrec_core.numeric.vectors import gather_rows
from hybridrec_core.signals.base import SignalSet, SimilarityScorer, UserEmbedder
from hybridrec_core.signals.context import FitContext

RANK = 96
CONFIDENCE = 8.0  # c: the extra weight of an observed pair over an unobserved one
L2_PENALTY = 30.0  # λ
COLD_START_ITERATIONS = 8
WARM_START_ITERATIONS = 4

# Conjugate gradient steps.
INITIAL_USER_STEPS = 5  # in the first iteration, which starts from zero
USER_STEPS = 2
ITEM_STEPS = 2
INFERENCE_STEPS = 3

TASK_ROWS = 512  # solved by one thread at a time
CACHE_BLOCK_ROWS = 8  # solved together, so that the embeddings they read stay in the CPU cache
ROTATION_BLOCK_ROWS = 4096

_WEIGHTINGS = (BINARY, SLOW_DECAY, FAST_DECAY)
EMBEDDING_NAMES = tuple(WEIGHTING_NAMES[weighting] for weighting in _WEIGHTINGS)  # of a user's embeddings


@dataclass(frozen=True, eq=False, kw_only=True)
class AlsSignal(UserEmbedder, SimilarityScorer):
    """Item embeddings for other signals to build on. A user's embedding is solved for at scoring time."""

    name: ClassVar = "als"
    about: ClassVar = "who else buys it (ALS)"
    is_iterative: ClassVar = True

    item_embeddings: Array  # float32, (items, RANK); zero for an item without buyers
    gram_diagonal: Array  # float32, (RANK,): the diagonal of YᵀY + λI

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        users = context.dataset.purchase_matrices.map_partitions(_UserPartition, context.options.threads)
        embeddings = context.create_rng().standard_normal((context.item_count, RANK), np.float32) / 100
        iteration_count = COLD_START_ITERATIONS
        if previous:
            embeddings[: len(previous.item_embeddings)] = previous.item_embeddings
            iteration_count = 1 if context.previous_weight else WARM_START_ITERATIONS
        for iteration in range(iteration_count):
            rotation, diagonal = _diagonalize_gram(embeddings.T @ embeddings)
            embeddings = embeddings @ rotation
            step_count = USER_STEPS if iteration else INITIAL_USER_STEPS
            user_gram = users.map_sum(_UserPartition.solve_users, rotation, embeddings, diagonal, step_count)

            rotation, diagonal = _diagonalize_gram(user_gram)
            users.map_collect(_UserPartition.rotate_embeddings, rotation)
            embeddings = embeddings @ rotation
            state = start_conjugate_gradient(embeddings)
            directions, _, _ = state
            for step in range(ITEM_STEPS + 1):
                products = users.map_sum(_UserPartition.compute_item_products, directions, step == 0)
                advance_conjugate_gradient(embeddings, state, products, diagonal)
        embeddings *= (context.dataset.buyer_counts > 0)[:, None]
        rotation, diagonal = _diagonalize_gram(embeddings.T @ embeddings)
        return cls(item_embeddings=embeddings @ rotation, gram_diagonal=diagonal)

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        return replace(self, item_embeddings=grow_rows(self.item_embeddings, len(content)))

    def embed_users(self, profiles: UserProfiles) -> Array:
        """Return an embedding for each of `EMBEDDING_NAMES`."""
        entries, weights = profiles.recent
        return _solve_users(entries.indptr, entries.items, weights, self.item_embeddings, self.gram_diagonal)

    def compute_similarities(self, content: ItemContent, item: int) -> Array:
        embeddings = self.item_embeddings
        norms = np.sqrt(np.einsum("ik,ik->i", embeddings, embeddings))
        return np.asarray(embeddings @ embeddings[item] / (norms * norms[item] + EPSILON))


class _UserPartition:
    """One partition's purchases, and its users' embeddings during a fit."""

    def __init__(self, purchases: CsrMatrix, thread_count: int) -> None:
        self.by_user = get_csr_arrays(purchases)
        self.by_item = get_csr_arrays(purchases.T.tocsr())
        self.thread_count = thread_count
        self.embeddings = np.zeros((purchases.shape[0], RANK), np.float32)

    def rotate_embeddings(self, rotation: Array) -> None:
        """Multiply the user embeddings by `rotation`, (RANK, RANK), in place."""
        for rows in split_range(len(self.embeddings), ROTATION_BLOCK_ROWS):
            self.embeddings[rows] = self.embeddings[rows] @ rotation

    def solve_users(self, rotation: Array, item_embeddings: Array, diagonal: Array, step_count: int) -> Array:
        """Apply the items' `rotation` to the user embeddings, improve them, and return their Gram matrix."""

        def solve_block(rows: slice) -> None:
            weights = _slice_rows(self.by_user, rows)
            _solve_rows(weights, item_embeddings, diagonal, self.embeddings[rows], step_count)

        self.rotate_embeddings(rotation)
        map_in_threads(solve_block, split_range(len(self.embeddings), TASK_ROWS), self.thread_count)
        return np.asarray(self.embeddings.T @ self.embeddings)

    def compute_item_products(self, directions: Array, is_first_step: bool) -> Array:
        """Return these users' terms of `_compute_products` for every item: (items, RANK)."""
        products = np.empty_like(directions)

        def compute_block(rows: slice) -> None:
            weights = _slice_rows(self.by_item, rows)
            _compute_products(weights, self.embeddings, directions[rows], is_first_step, products[rows])

        map_in_threads(compute_block, split_range(len(directions), TASK_ROWS), self.thread_count)
        return products


def _diagonalize_gram(gram: Array) -> tuple[Array, Array]:
    """Return the rotation that diagonalizes `gram`, and the resulting diagonal plus `L2_PENALTY`."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return eigenvectors, eigenvalues + np.float32(L2_PENALTY)


def _slice_rows(matrix: CsrArrays, rows: slice) -> CsrArrays:
    """Return a view of `rows` of `matrix`."""
    return matrix._replace(indptr=matrix.indptr[rows.start : rows.stop + 1])


@kernel
def _solve_users(
    indptr: Array, items: Array, weights: Array, item_embeddings: Array, diagonal: Array
) -> Array:
    """Return `AlsSignal.embed_users` of the entries `indptr` and `items` of `RecentItems`, with `weights`."""
    embeddings = np.zeros((len(_WEIGHTINGS), len(indptr) - 1, RANK), np.float32)
    for user in range(len(indptr) - 1):
        rows = gather_rows(item_embeddings, items[indptr[user] : indptr[user + 1]])
        row_indptr = np.array([0, len(rows)], np.uint32)
        row_indices = np.arange(np.uint32(len(rows)), dtype=np.uint32)
        for index, weighting in enumerate(_WEIGHTINGS):
            row_weights = CsrArrays(
                row_indptr, row_indices, weights[weighting, indptr[user] : indptr[user + 1]]
            )
            _solve_rows(row_weights, rows, diagonal, embeddings[index, user : user + 1], INFERENCE_STEPS)
    return embeddings


@kernel
def _solve_rows(
    weights: CsrArrays, fixed_embeddings: Array, diagonal: Array, solutions: Array, step_count: int
) -> None:
    """Improve `solutions`, one embedding for each row of `weights`, in place, by `step_count` steps.

    `fixed_embeddings` has a row for each column of `weights`, and `diagonal` is its Gram matrix + λI.
    """
    for start in range(0, len(solutions), CACHE_BLOCK_ROWS):
        block = solutions[start : start + CACHE_BLOCK_ROWS]
        indptr = weights.indptr[start : start + CACHE_BLOCK_ROWS + 1]
        state = start_conjugate_gradient(block)
        directions, _, _ = state
        products = np.empty_like(block)
        for step in range(step_count + 1):
            block_weights = CsrArrays(indptr, weights.indices, weights.data)
            _compute_products(block_weights, fixed_embeddings, directions, step == 0, products)
            advance_conjugate_gradient(block, state, products, diagonal)


@kernel
def _compute_products(
    weights: CsrArrays, fixed_embeddings: Array, directions: Array, is_first_step: bool, out: Array
) -> None:
    """Set `out[row]` = Σ c w y (y · directions[row]), minus Σ (1 + c) w y if `is_first_step`.

    The sums run over the row's `weights` w, and the rows y of `fixed_embeddings` that they index.
    """
    target = np.float32((1 + CONFIDENCE) * is_first_step)
    for row in range(len(directions)):
        for k in range(fixed_embeddings.shape[1]):
            out[row, k] = 0
        for entry in range(weights.indptr[row], weights.indptr[row + 1]):
            if weights.data[entry] > 0:
                column = weights.indices[entry]
                dot_product = np.float32(0)
                for k in range(fixed_embeddings.shape[1]):
                    dot_product += fixed_embeddings[column, k] * directions[row, k]
                coefficient = weights.data[entry] * (np.float32(CONFIDENCE) * dot_product - target)
                for k in range(fixed_embeddings.shape[1]):
                    out[row, k] += coefficient * fixed_embeddings[column, k]
