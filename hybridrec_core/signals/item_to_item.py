"""The base of signals that score through a sparse top-k item-to-item weight matrix."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from hybridrec_core.data.profiles import WEIGHTING_COUNT, WEIGHTING_NAMES, ProfileItems
from hybridrec_core.numeric.arrays import Array, CsrArrays, CsrMatrix, get_csr_arrays, set_rows, stack_rows
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.prefetch import PREFETCH_DISTANCE_ROWS
from hybridrec_core.numeric.scratch import get_scratch_table
from hybridrec_core.numeric.simd import add_scaled_quad
from hybridrec_core.numeric.topk import replace_heap_root
from hybridrec_core.numeric.vectors import find_row_ranges, prefetch_sparse_row
from hybridrec_core.retrieval.candidates import fill_table
from hybridrec_core.retrieval.filters import EligibleItems
from hybridrec_core.signals.base import FeatureExtractor, Retriever
from hybridrec_core.signals.context import ScoringContext
from hybridrec_core.signals.kernels import write_signed_roots

MAX_NEIGHBORS = 160  # per item
MIN_RETRIEVAL_NEIGHBORS = 24  # read for each history item; more for one with a large weight
MIN_CANDIDATES = 70
MASK_BITS = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class ItemToItemSignal(FeatureExtractor):
    """Scores a candidate by the weighted mean of its weights from the user's items."""

    feature_names: ClassVar = WEIGHTING_NAMES

    # (source items, target items), each row sorted by descending weight. Later items may have no row.
    neighbor_weights: CsrMatrix

    @classmethod
    def from_blocks(cls, previous: Self | None, rows: Array, blocks: list[CsrMatrix]) -> Self:
        """Build a signal whose `rows` are those of the stacked `blocks`; the rest come from `previous`."""
        new_weights = stack_rows(blocks)
        old_weights = previous.neighbor_weights if previous else new_weights[:0]
        return cls(neighbor_weights=set_rows(old_weights, rows, new_weights))

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        neighbors = get_csr_arrays(self.neighbor_weights)
        table = get_scratch_table(len(context.content))
        _score_candidates(neighbors, context.profiles.recent.entries, candidates, table, out)


@dataclass(frozen=True, eq=False, kw_only=True)
class ItemToItemRetriever(ItemToItemSignal, Retriever):
    """Also retrieves the top neighbors of the user's items."""

    def retrieve_candidates(self, context: ScoringContext, eligible: EligibleItems, count: int) -> Array:
        return _retrieve_neighbors(
            get_csr_arrays(self.neighbor_weights),
            context.profiles.recent.entries,
            eligible.mask,
            *context.exclusions,
            get_scratch_table(len(eligible.mask)).view(np.float32),
            max(context.scale_count(MIN_CANDIDATES), count),
        )


def build_neighbor_matrix(neighbors: Array, weights: Array, item_count: int) -> CsrMatrix:
    """Return a (rows, item_count) matrix of each row's `MAX_NEIGHBORS` largest weights, in descending order.

    `neighbors` (item rows) and `weights` are dense, with equal shapes. Zero weights are dropped.
    """
    order = np.argsort(-weights, axis=1)[:, :MAX_NEIGHBORS]
    neighbors = np.take_along_axis(neighbors, order, 1)
    weights = np.take_along_axis(weights, order, 1)
    is_nonzero = weights != 0
    indptr = np.concatenate([[0], is_nonzero.sum(axis=1).cumsum()]).astype(np.int32)
    indices = neighbors[is_nonzero].astype(np.int32)
    return CsrMatrix((weights[is_nonzero], indices, indptr), (len(neighbors), item_count))


@kernel
def _retrieve_neighbors(
    neighbors: CsrArrays,
    entries: ProfileItems,
    is_eligible: Array,
    excluded_indptr: Array,
    excluded_items: Array,
    scores: Array,
    count: int,
) -> Array:
    """Return each user's `count` best allowed items, scored by the top neighbors of their own items.

    `scores` is a scratch table, as float32.
    """
    indptr, indices, values = neighbors
    candidates = np.full((len(entries.indptr) - 1, count), -1, np.int32)
    for user in range(len(candidates)):
        first_entry = entries.indptr[user]
        starts, stops = find_row_ranges(indptr, entries.items[first_entry : entries.indptr[user + 1]])
        weights = np.zeros(len(starts), np.float32)
        read_count = 0
        for entry in range(len(starts)):
            for weighting in range(WEIGHTING_COUNT):
                weights[entry] += entries.normalized_weights[first_entry + entry, weighting]
            max_count = np.uint32(MIN_RETRIEVAL_NEIGHBORS + weights[entry] * MAX_NEIGHBORS)
            stops[entry] = min(stops[entry], starts[entry] + max_count * (weights[entry] > 0))
            read_count += stops[entry] - starts[entry]

        scored_items = np.empty(read_count + 1, np.int32)
        scored_count = np.uint64(0)
        for entry in range(len(starts)):
            prefetch_sparse_row(indices, values, starts, stops, entry + PREFETCH_DISTANCE_ROWS)
            weight = weights[entry]
            for n in range(starts[entry], stops[entry]):
                neighbor = indices[n]
                score = scores[neighbor]
                scores[neighbor] = score + max(weight * values[n], np.float32(1e-20))
                scored_items[scored_count] = neighbor
                scored_count += np.uint64(score == 0)
        fill_table(scores, excluded_items[excluded_indptr[user] : excluded_indptr[user + 1]], 0)
        heap_items = candidates[user]
        heap_scores = np.zeros(count, np.float32)
        for item in scored_items[:scored_count]:
            if scores[item] > heap_scores[0] and is_eligible[item]:
                replace_heap_root(heap_scores, heap_items, scores[item], item)
            scores[item] = 0
    return candidates


@kernel
def _score_candidates(
    neighbors: CsrArrays, entries: ProfileItems, candidates: Array, table: Array, out: Array
) -> None:
    """Write to `out` the signed root of the weighted mean weight from a user's items to each candidate."""
    indptr, indices, values = neighbors
    user_count, slot_count = candidates.shape
    weights = entries.normalized_weights
    for user in range(user_count):
        for slot in range(slot_count):
            table[candidates[user, slot]] = slot + 1
        sums = np.zeros((slot_count, WEIGHTING_COUNT), np.float32)
        first_entry = entries.indptr[user]
        starts, stops = find_row_ranges(indptr, entries.items[first_entry : entries.indptr[user + 1]])
        for index in range(len(starts)):
            prefetch_sparse_row(indices, values, starts, stops, index + PREFETCH_DISTANCE_ROWS)
            stop = np.int64(stops[index])
            for start in range(np.int64(starts[index]), stop, MASK_BITS):
                matches = _find_matches(indices, start, stop, table)
                while matches:
                    n = np.uint64(start) + trailing_zeros(matches)
                    add_scaled_quad(sums, table[indices[n]] - 1, weights, first_entry + index, values[n])
                    matches &= matches - np.uint64(1)
        fill_table(table, candidates[user], 0)
        write_signed_roots(sums, user, out)


@kernel
def _find_matches(indices: Array, start: int, stop: np.int64, table: Array) -> np.uint64:
    """Return a mask whose bit n says that `table[indices[start + n]]` is not 0, for up to MASK_BITS of them.

    Few entries match, and which do is unpredictable, so this is far faster than a branch for each.
    """
    mask = np.uint64(0)
    for bit in range(np.uint64(min(int(stop) - start, MASK_BITS))):
        mask |= np.uint64(table[indices[np.uint64(start) + bit]] != 0) << bit
    return mask
