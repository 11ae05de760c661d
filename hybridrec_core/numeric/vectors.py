"""Kernels on the rows of dense and sparse float32 matrices, for other kernels to call."""

import numpy as np

from hybridrec_core.numeric.arrays import EPSILON, Array
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.prefetch import PREFETCH_DISTANCE_ROWS, prefetch_range, prefetch_row


@kernel
def gather_rows(matrix: Array, row_indices: Array) -> Array:
    """Return `matrix[row_indices]`, with each row prefetched. The indices must not be negative."""
    rows = np.empty((len(row_indices), matrix.shape[1]), np.float32)
    for n in range(len(row_indices)):
        if n + PREFETCH_DISTANCE_ROWS < len(row_indices):
            prefetch_row(matrix, row_indices[n + PREFETCH_DISTANCE_ROWS])
        row = np.uint32(row_indices[n])
        for k in range(matrix.shape[1]):
            rows[n, k] = matrix[row, k]
    return rows


@kernel
def find_row_ranges(indptr: Array, row_indices: Array) -> tuple[Array, Array]:
    """Return the start and the stop of each of `row_indices` in a CSR matrix; 0 and 0 if it lacks the row.

    Read in a loop of their own, their cache misses overlap.
    """
    starts = np.zeros(len(row_indices), np.uint32)
    stops = np.zeros(len(row_indices), np.uint32)
    for n, row in enumerate(row_indices):
        if 0 <= row < len(indptr) - 1:
            starts[n] = indptr[row]
            stops[n] = indptr[row + 1]
    return starts, stops


@kernel
def prefetch_sparse_row(indices: Array, values: Array, starts: Array, stops: Array, index: int) -> None:
    """Prefetch the entries `starts[index]:stops[index]` of a CSR matrix, unless `index` is past the end."""
    if index < len(starts):
        prefetch_range(indices, starts[index], stops[index])
        prefetch_range(values, starts[index], stops[index])


@kernel
def write_unit_vector(vector: Array, out: Array) -> None:
    """Set `out` to `vector` scaled to unit Euclidean norm; a zero vector stays zero."""
    squared_norm = np.float32(0)
    for k in range(len(vector)):
        squared_norm += vector[k] * vector[k]
    scale = np.float32(1) / (np.sqrt(squared_norm) + np.float32(EPSILON))
    for k in range(len(vector)):
        out[k] = vector[k] * scale
