"""Linear algebra: batched conjugate gradient, Cholesky inversion and truncated SVD."""

from ctypes import CFUNCTYPE, byref, c_int, c_void_p

import numpy as np
from numba.extending import get_cython_function_address

from hybridrec_core.numeric.arrays import EPSILON, Array, CsrMatrix, get_row_indices, replace_values
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.partitions import Partitions

# Search directions, residuals (both systems × unknowns), and preconditioned squared residual norms.
type ConjugateGradientState = tuple[Array, Array, Array]

# Called through ctypes, which releases the GIL; SciPy's wrappers hold it.
_CHOLESKY_INVERSE_ROUTINES = [
    CFUNCTYPE(None, *[c_void_p] * 5)(get_cython_function_address("scipy.linalg.cython_lapack", name))
    for name in ("spotrf", "spotri")
]


@kernel
def start_conjugate_gradient(solutions: Array) -> ConjugateGradientState:
    """Return the initial state for many systems A x = b, given guesses `solutions` (systems × unknowns)."""
    return solutions.copy(), np.zeros_like(solutions), np.zeros(len(solutions), np.float32)


@kernel
def advance_conjugate_gradient(
    solutions: Array, state: ConjugateGradientState, products: Array, diagonal: Array
) -> None:
    """Take one preconditioned step on every system, where A = diag(`diagonal`) + B.

    Mutates `solutions`, `state` and `products`. The first call only computes the residuals.

    Args:
        solutions: float32 (systems, unknowns), the current x.
        state: from `start_conjugate_gradient`.
        products: (systems, unknowns), B times the search directions `state[0]`; on the first call, minus b.
        diagonal: (unknowns,), shared by all systems; also the preconditioner.
    """
    directions, residuals, squared_norms = state
    for row in range(len(solutions)):
        curvature = np.float32(1e-20)
        squared_norm = np.float32(0)
        for k in range(len(diagonal)):
            products[row, k] += diagonal[k] * directions[row, k]
            curvature += directions[row, k] * products[row, k]
        is_first_step = squared_norms[row] == 0
        step_size = squared_norms[row] / curvature
        residual_step = np.float32(1) if is_first_step else step_size
        for k in range(len(diagonal)):
            solutions[row, k] += step_size * directions[row, k]
            residuals[row, k] -= residual_step * products[row, k]
            squared_norm += residuals[row, k] * residuals[row, k] / diagonal[k]
        beta = np.float32(0) if is_first_step else squared_norm / squared_norms[row]
        squared_norms[row] = squared_norm + np.float32(1e-25)
        for k in range(len(diagonal)):
            directions[row, k] = residuals[row, k] / diagonal[k] + beta * directions[row, k]


def invert_positive_definite(matrix: Array) -> None:
    """Overwrite the lower triangle of the C-contiguous float32 `matrix` with that of its inverse.

    The upper triangle is neither read nor written. Raises ArithmeticError if `matrix` is not
    positive definite.
    """
    order = byref(c_int(len(matrix)))
    status = c_int()
    for routine in _CHOLESKY_INVERSE_ROUTINES:
        routine(b"U", order, matrix.ctypes.data, order, byref(status))
        if status.value:
            raise ArithmeticError(f"the matrix is not positive definite (LAPACK info={status.value})")


def compute_truncated_svd(
    matrix: Partitions[CsrMatrix], damping: float, initial_vectors: Array, iteration_count: int
) -> tuple[Array, Array]:
    """Compute the leading singular vectors of a row-partitioned `matrix` by subspace iteration.

    Args:
        matrix: the row partitions, all with the same columns.
        damping: each entry is first divided by (its row sum × its column sum) ** `damping`.
        initial_vectors: (columns, rank), random or an earlier result.
        iteration_count: the number of subspace iterations.

    Returns:
        The right singular vectors, float32 (columns, rank), and the singular values in descending
        order. Directions beyond the rank of `matrix` are zero.
    """
    column_sums = matrix.map_sum(lambda partition: partition.sum(axis=0))
    scaled = matrix.map_partitions(_scale_by_marginals, column_sums, damping)
    vectors = initial_vectors.astype(np.float32)
    singular_values = np.zeros(initial_vectors.shape[1])
    for _ in range(iteration_count):
        left_gram, product = scaled.map_sum(_multiply_by_gram, vectors)
        product = product @ _compute_whitening(left_gram)[0]
        whitening, singular_values = _compute_whitening(product.T @ product)
        vectors = product @ whitening
    return vectors, singular_values


def _scale_by_marginals(matrix: CsrMatrix, column_sums: Array, damping: float) -> CsrMatrix:
    marginals = matrix.sum(axis=1)[get_row_indices(matrix.indptr)] * column_sums[matrix.indices]
    return replace_values(matrix, matrix.data / marginals**damping)


def _multiply_by_gram(matrix: CsrMatrix, vectors: Array) -> tuple[Array, Array]:
    """Return (AV)ᵀ(AV) and AᵀAV, for A = `matrix` and V = `vectors`."""
    left_vectors = matrix @ vectors
    return left_vectors.T @ left_vectors, matrix.T @ left_vectors


def _compute_whitening(gram: Array) -> tuple[Array, Array]:
    """For `gram` = XᵀX, return W such that XW is orthonormal, and X's singular values, descending."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram.astype(np.float64))
    is_significant = eigenvalues > 1e-5 * eigenvalues.max() + EPSILON
    singular_values = np.sqrt(eigenvalues * is_significant)
    whitening = eigenvectors * is_significant / (singular_values + EPSILON)
    return whitening[:, ::-1].astype(np.float32), singular_values[::-1]
