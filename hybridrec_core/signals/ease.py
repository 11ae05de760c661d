"""Block-wise EASE (Steck, 2019).

EASE inverts the items × items Gram matrix. Here it is inverted for one block of similar items at a
time, together with the items most often bought with them, and each item keeps its largest weights.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np

from hybridrec_core.numeric.arrays import Array, CsrArrays, CsrMatrix, get_csr_arrays, normalize_l2
from hybridrec_core.numeric.linalg import invert_positive_definite
from hybridrec_core.numeric.parallel import kernel, map_in_threads
from hybridrec_core.numeric.partitions import Partitions
from hybridrec_core.signals.als import AlsSignal
from hybridrec_core.signals.context import FitContext
from hybridrec_core.signals.item_to_item import MAX_NEIGHBORS, ItemToItemRetriever, build_neighbor_matrix

MAX_BLOCK_ITEMS = 1024  # whose weights one inverse gives
MAX_GRAM_ITEMS = 2048  # in that inverse
MAX_SOURCE_ITEMS = 16384  # only the most purchased items get weights


@dataclass(frozen=True, eq=False, kw_only=True)
class EaseSignal(ItemToItemRetriever):
    """Item-to-item weights from a ridge regression of each item's purchases on the other items'."""

    name: ClassVar = "ease"
    about: ClassVar = "bought together"
    requires: ClassVar = (AlsSignal,)
    prior_weights: ClassVar = {"binary": 7.5, "slow_decay": 5.0, "fast_decay": 1.25}

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        dataset = context.dataset
        buyer_counts = dataset.buyer_counts
        top_items = np.argsort(-buyer_counts, kind="stable")[:MAX_SOURCE_ITEMS]
        rows = top_items[context.is_stale[top_items] & (buyer_counts[top_items] > 0)]
        embeddings = normalize_l2(context.signals.get_signal(AlsSignal).item_embeddings[rows])
        item_blocks = _split_into_blocks(rows, embeddings)
        # The penalty follows the noise in the counts, which grows with the mean history length.
        l2_penalty = 20 + 5 * float(buyer_counts.sum()) / max(dataset.user_count, 1)
        solve_block = partial(_solve_block, dataset.purchase_matrices, buyer_counts, l2_penalty)
        weight_blocks = map_in_threads(solve_block, item_blocks, context.options.threads)
        return cls.from_blocks(previous, np.concatenate(item_blocks), weight_blocks)


def _split_into_blocks(items: Array, embeddings: Array) -> list[Array]:
    """Bisect `items` along the principal component of their `embeddings`, down to `MAX_BLOCK_ITEMS`."""
    if len(items) <= MAX_BLOCK_ITEMS:
        return [items]
    centered = embeddings - embeddings.mean(axis=0)
    principal_component = np.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]
    halves = np.array_split(np.argsort(centered @ principal_component, kind="stable"), 2)
    return [block for half in halves for block in _split_into_blocks(items[half], embeddings[half])]


def _solve_block(
    purchases: Partitions[CsrMatrix], buyer_counts: Array, l2_penalty: float, items: Array
) -> CsrMatrix:
    """Return the rows `items` of B = I - P / diag(P), where P = (XᵀX + l2_penalty × I)⁻¹, pruned to top-k.

    X is the columns of `purchases` for `items` and for the items most often bought with them.
    """
    if not len(items):
        return CsrMatrix(np.zeros((0, len(buyer_counts)), np.float32))
    block_weights = np.zeros(len(buyer_counts), np.float32)
    block_weights[items] = 1 / np.sqrt(buyer_counts[items])
    affinities = purchases.map_sum(_compute_affinities, block_weights) / np.sqrt(buyer_counts + 10)
    affinities[items] = 0
    related_items = np.argsort(-affinities, kind="stable")[: MAX_GRAM_ITEMS - len(items)]
    gram_items = np.concatenate([items, related_items[affinities[related_items] > 0]])
    matrix = purchases.map_sum(_compute_gram, gram_items)
    matrix[np.diag_indices_from(matrix)] += l2_penalty
    invert_positive_definite(matrix)
    weights = np.array(matrix[:, : len(items)].T, order="C")
    weights[:, : len(items)] += weights[:, : len(items)].T.copy()  # only one triangle was computed
    weights /= -np.diag(matrix)
    np.fill_diagonal(weights, 0)
    neighbor_count = min(MAX_NEIGHBORS, len(gram_items))
    largest = np.argpartition(-np.abs(weights), neighbor_count - 1, axis=1)[:, :neighbor_count]
    return build_neighbor_matrix(
        gram_items[largest], np.take_along_axis(weights, largest, 1), len(buyer_counts)
    )


def _compute_affinities(purchases: CsrMatrix, item_weights: Array) -> Array:
    """Return for each item the sum, over its buyers, of the mean of `item_weights` in their history."""
    return np.asarray((purchases @ item_weights / (purchases.sum(axis=1) + 1)) @ purchases)


def _compute_gram(purchases: CsrMatrix, items: Array) -> Array:
    """Return the dense lower triangle of XᵀX, where X is the columns `items` of `purchases`."""
    by_item = purchases[:, items].T.tocsr()
    return _accumulate_gram(get_csr_arrays(by_item), get_csr_arrays(by_item.T.tocsr()))


@kernel
def _accumulate_gram(by_item: CsrArrays, by_user: CsrArrays) -> Array:
    """Return the lower triangle of XᵀX, given Xᵀ as `by_item` and X, with sorted indices, as `by_user`."""
    item_count = len(by_item.indptr) - 1
    gram = np.zeros((item_count, item_count), np.float32)
    user_stops = by_user.indptr[:-1].copy()  # the end of each user's entries up to the current item
    for item in range(item_count):
        for entry in range(by_item.indptr[item], by_item.indptr[item + 1]):
            user = by_item.indices[entry]
            value = by_item.data[entry]
            user_stops[user] += 1
            for n in range(by_user.indptr[user], user_stops[user]):
                gram[item, by_user.indices[n]] += value * by_user.data[n]
    return gram
