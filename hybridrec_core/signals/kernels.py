"""Feature computations shared by several signals: dense and sparse dot products with candidates.

A kernel's `table` is from `get_scratch_table`, and its `out` is float32 (features, users, slots).
"""

import numpy as np

from hybridrec_core.data.profiles import (
    BINARY,
    FAST_DECAY,
    FREQUENCY,
    SLOW_DECAY,
    WEIGHTING_COUNT,
    WEIGHTING_NAMES,
    ProfileItems,
)
from hybridrec_core.numeric.arrays import Array, CsrArrays, CsrMatrix, get_csr_arrays
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.prefetch import PREFETCH_DISTANCE_ROWS, prefetch_row
from hybridrec_core.numeric.scratch import get_scratch_table
from hybridrec_core.numeric.simd import add_scaled_quad
from hybridrec_core.numeric.vectors import find_row_ranges, prefetch_sparse_row

OVERLAP_FEATURE_NAMES = (*WEIGHTING_NAMES, "coherence")
_COHERENCE = OVERLAP_FEATURE_NAMES.index("coherence")


@kernel
def gather_item_features(item_features: Array, candidates: Array, out: Array) -> None:
    """Set `out[f, u, c]` to `item_features[candidates[u, c], f]`."""
    for user in range(candidates.shape[0]):
        for slot in range(candidates.shape[1]):
            item = np.uint32(max(candidates[user, slot], 0))
            for feature in range(item_features.shape[1]):
                out[feature, user, slot] = item_features[item, feature]


@kernel
def compute_dot_products(
    user_embeddings: Array, item_embeddings: Array, candidates: Array, out: Array
) -> None:
    """Set `out[w, u, c]` to `user_embeddings[w, u] · item_embeddings[candidates[u, c]]`; 0 at padding.

    `user_embeddings` has three or four weightings w. Extra columns of `item_embeddings` are ignored.
    """
    last_weighting = len(user_embeddings) - 1
    for user in range(candidates.shape[0]):
        for slot in range(candidates.shape[1]):
            if slot + PREFETCH_DISTANCE_ROWS < candidates.shape[1]:
                upcoming_item = candidates[user, slot + PREFETCH_DISTANCE_ROWS]
                prefetch_row(item_embeddings, np.uint32(max(upcoming_item, 0)))
            # Four accumulators read the item's row once for all weightings.
            first = second = third = last = np.float32(0)
            if candidates[user, slot] >= 0:
                item = np.uint32(candidates[user, slot])
                for k in range(user_embeddings.shape[2]):
                    first += user_embeddings[0, user, k] * item_embeddings[item, k]
                    second += user_embeddings[1, user, k] * item_embeddings[item, k]
                    third += user_embeddings[2, user, k] * item_embeddings[item, k]
                    last += user_embeddings[last_weighting, user, k] * item_embeddings[item, k]
            out[0, user, slot] = first
            out[1, user, slot] = second
            out[2, user, slot] = third
            out[last_weighting, user, slot] = last


def compute_overlap(entries: ProfileItems, vectors: CsrMatrix, candidates: Array, out: Array) -> None:
    """Write to `out` the signed roots of the features `OVERLAP_FEATURE_NAMES` of sparse item `vectors`.

    Under each weighting, it is the candidate's vector · the weighted mean of the user's. Coherence is the
    weighted sum of dot products over pairs of distinct items of the user's, for all their candidates.
    """
    table = get_scratch_table(vectors.shape[1])
    _compute_overlap(get_csr_arrays(vectors), entries, candidates, table, out)


@kernel
def multiply_candidate_rows(vectors: CsrArrays, table: Array, weights: Array, candidates: Array) -> Array:
    """Return (slots, weightings): the products of the rows `candidates` of `vectors` with sparse weights.

    Those of column j are `weights[table[j]]`. `weights[0]` is zero, so an absent column needs no branch.
    """
    indptr, indices, values = vectors
    starts, stops = find_row_ranges(indptr, candidates)
    sums = np.empty((len(candidates), WEIGHTING_COUNT), np.float32)
    for slot in range(len(candidates)):
        prefetch_sparse_row(indices, values, starts, stops, slot + PREFETCH_DISTANCE_ROWS)
        binary = frequency = slow_decay = fast_decay = np.float32(0)
        for n in range(starts[slot], stops[slot]):
            row = table[indices[n]]
            binary += weights[row, BINARY] * values[n]
            frequency += weights[row, FREQUENCY] * values[n]
            slow_decay += weights[row, SLOW_DECAY] * values[n]
            fast_decay += weights[row, FAST_DECAY] * values[n]
        sums[slot, BINARY] = binary
        sums[slot, FREQUENCY] = frequency
        sums[slot, SLOW_DECAY] = slow_decay
        sums[slot, FAST_DECAY] = fast_decay
    return sums


@kernel
def write_signed_roots(sums: Array, user: int, out: Array) -> None:
    """Set `out[w, user, c]` to sign(x) × sqrt(|x|) of x = `sums[c, w]`, which compresses a long tail."""
    for weighting in range(WEIGHTING_COUNT):
        for slot in range(out.shape[2]):
            out[weighting, user, slot] = _compute_signed_root(sums[slot, weighting])


@kernel
def _compute_signed_root(value: np.float32) -> np.float32:
    return np.float32(np.copysign(np.sqrt(np.abs(value)), value))


@kernel
def _compute_overlap(
    vectors: CsrArrays, entries: ProfileItems, candidates: Array, table: Array, out: Array
) -> None:
    """The kernel of `compute_overlap`."""
    indptr, indices, values = vectors
    weights = entries.normalized_weights
    for user in range(len(candidates)):
        first_entry = entries.indptr[user]
        starts, stops = find_row_ranges(indptr, entries.items[first_entry : entries.indptr[user + 1]])
        max_column_count = 0
        for index in range(len(starts)):
            prefetch_sparse_row(indices, values, starts, stops, index)
            max_column_count += stops[index] - starts[index]
        means = np.zeros((max_column_count + 1, WEIGHTING_COUNT), np.float32)
        columns = np.empty(max_column_count + 1, np.uint32)  # of each row of `means` after the first
        column_count = 0
        coherence = np.float32(0)
        for index in range(len(starts)):
            entry = first_entry + index
            weight = weights[entry, BINARY]
            if weight > 0:
                for n in range(starts[index], stops[index]):
                    column = indices[n]
                    # Without a branch: a new column takes the next row.
                    is_new = table[column] == 0
                    columns[column_count] = column
                    column_count += is_new
                    position = np.uint32(table[column] + is_new * column_count)
                    table[column] = position
                    coherence += means[position, BINARY] * weight * values[n]
                    add_scaled_quad(means, position, weights, entry, values[n])
        sums = multiply_candidate_rows(vectors, table, means, candidates[user])
        for n in range(column_count):
            table[columns[n]] = 0
        write_signed_roots(sums, user, out)
        out[_COHERENCE, user] = _compute_signed_root(coherence + coherence)
