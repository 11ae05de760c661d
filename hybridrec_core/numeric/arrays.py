"""Array types, and row operations on dense and sparse matrices."""

from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import sparse

type Array = npt.NDArray[Any]
CsrMatrix = sparse.csr_array

EPSILON = 1e-20  # keeps a float32 quotient or logarithm finite


class CsrArrays(NamedTuple):
    """A CSR matrix as kernels read it. Unsigned indices let Numba omit its negative-index check."""

    indptr: Array  # uint32, (rows + 1,): row r is entries indptr[r]:indptr[r + 1]
    indices: Array  # uint32, (entries,): column indices
    data: Array  # (entries,)


def get_csr_arrays(matrix: CsrMatrix) -> CsrArrays:
    """Return the arrays of `matrix` for a kernel; they share its memory if its indices are int32."""
    indptr = matrix.indptr.astype(np.int32, copy=False).view(np.uint32)
    indices = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
    return CsrArrays(indptr, indices, matrix.data)


def build_csr_matrix(
    row_indices: Array, column_indices: Array, values: Array, shape: tuple[int, int]
) -> CsrMatrix:
    """Build a float32 matrix from coordinates, summing the `values` of duplicate coordinates."""
    coordinates = (row_indices.astype(np.int32), column_indices.astype(np.int32))
    return CsrMatrix((values.astype(np.float32), coordinates), shape=shape)


def replace_values(matrix: CsrMatrix, values: Array) -> CsrMatrix:
    """Return a float32 matrix with the sparsity pattern of `matrix` and one of `values` per entry."""
    return CsrMatrix((values.astype(np.float32), matrix.indices.copy(), matrix.indptr.copy()), matrix.shape)


def get_row_indices(indptr: Array) -> Array:
    """Return the int32 row index of each entry of a CSR matrix whose row offsets are `indptr`."""
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))


def normalize_l2[Matrix: (Array, CsrMatrix)](matrix: Matrix) -> Matrix:
    """Return `matrix` with each row scaled to unit Euclidean norm; a zero row stays zero."""
    norms = np.sqrt((matrix * matrix).sum(axis=1)) + np.float32(EPSILON)
    if isinstance(matrix, CsrMatrix):
        return replace_values(matrix, matrix.data / norms[get_row_indices(matrix.indptr)])
    return np.asarray(matrix / norms[:, None])


def normalize_l1(weights: Array, axis: int = -1) -> Array:
    """Return non-negative `weights` scaled to sum to one along `axis`; all zeros stay zeros."""
    totals = weights.sum(axis=axis, keepdims=True, dtype=np.float64) + EPSILON
    return np.asarray(weights / totals.astype(weights.dtype))


def stack_rows(matrices: list[CsrMatrix]) -> CsrMatrix:
    """Stack `matrices` vertically, padded to the widest. The order of entries in a row is preserved."""
    column_count = max(matrix.shape[1] for matrix in matrices)
    padded = [
        CsrMatrix((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], column_count))
        for matrix in matrices
    ]
    return CsrMatrix(sparse.vstack(padded, format="csr"))


def set_rows[Matrix: (Array, CsrMatrix)](matrix: Matrix, row_indices: Array, values: Matrix) -> Matrix:
    """Return `matrix` with row `row_indices[n]` set to `values[n]`, grown with zero rows if necessary.

    Nothing visible through `matrix` changes. For a dense `matrix`, appending rows is amortized O(rows
    appended), and overwriting an existing row copies the whole array. The result may share memory
    with `matrix`, so treat both as read-only.
    """
    old_row_count = matrix.shape[0]
    row_count = max(old_row_count, int(row_indices.max(initial=-1)) + 1)
    if isinstance(matrix, CsrMatrix):
        if np.array_equal(row_indices, np.arange(old_row_count, row_count)):
            return stack_rows([matrix, values])
        zero_row = CsrMatrix((1, 0), dtype=matrix.dtype)
        source_rows = np.minimum(np.arange(row_count), old_row_count)
        source_rows[row_indices] = old_row_count + 1 + np.arange(len(row_indices))
        return CsrMatrix(stack_rows([matrix, zero_row, values])[source_rows])
    if not len(row_indices):
        return matrix
    is_append = row_indices.min() >= old_row_count
    result = grow_rows(matrix, row_count) if is_append else _copy_to_new_buffer(matrix, row_count)
    result[row_indices] = values
    return result


def set_rows_in_place(array: Array, row_indices: Array, values: Array) -> Array:
    """Like `set_rows`, but overwrite existing rows of the dense `array` without a copy.

    The caller must be the only owner of `array`, and must replace it with the result.
    """
    result = grow_rows(array, int(row_indices.max(initial=-1)) + 1)
    result[row_indices] = values
    return result


def grow_rows(array: Array, row_count: int) -> Array:
    """Return `array` with zero rows appended up to `row_count`, or `array` itself if it has as many.

    Nothing visible through `array` changes, and the appended rows belong to this result alone. The
    existing rows may be shared with `array`, which makes repeated growth amortized O(rows appended).
    """
    if row_count <= len(array):
        return array
    buffer = array.base
    if isinstance(buffer, _RowBuffer) and buffer.claim_rows(array, row_count):
        return buffer.get_view(row_count)
    return _copy_to_new_buffer(array, row_count)


def _copy_to_new_buffer(array: Array, row_count: int) -> Array:
    """Return a copy of `array`, zero-padded to `row_count` rows, in a buffer with spare capacity."""
    capacity = row_count + row_count // 16
    buffer = _RowBuffer((capacity, *array.shape[1:]), array.dtype)
    buffer.used_row_count = row_count
    result = buffer.get_view(row_count)
    result[: len(array)] = array
    result[len(array) :] = 0
    return result


class _RowBuffer(np.ndarray[Any, Any]):
    """Memory whose first `used_row_count` rows are visible through arrays; the rest is spare capacity."""

    used_row_count: int
    _claim_lock = Lock()

    def get_view(self, row_count: int) -> Array:
        """Return the first `row_count` rows as a plain array whose `base` is this buffer."""
        return np.ndarray((row_count, *self.shape[1:]), self.dtype, self)

    def claim_rows(self, array: Array, row_count: int) -> bool:
        """Extend the used rows to `row_count` with zeros, and return whether that was possible.

        It is possible only if there is capacity and `array` is exactly the used rows, so at most one
        successor of an array extends it.
        """
        with self._claim_lock:
            is_latest = array.__array_interface__ == self.get_view(self.used_row_count).__array_interface__
            if not is_latest or row_count > len(self):
                return False
            self.used_row_count = row_count
        self[len(array) : row_count] = 0
        return True
