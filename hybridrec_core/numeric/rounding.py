"""Rounding float32 values to fewer mantissa bits, which makes them compressible."""

import numpy as np

from hybridrec_core.numeric.arrays import Array, CsrMatrix

FLOAT32_MANTISSA_BITS = 23
MIN_ROUNDED_ELEMENTS = 2**16  # a smaller array is not worth any error


def round_mantissas[Matrix: (Array, CsrMatrix)](matrix: Matrix, mantissa_bits: int) -> Matrix:
    """Return `matrix` with each value rounded to the nearest float32 of `mantissa_bits` mantissa bits.

    The relative error is at most 2 ** -(`mantissa_bits` + 1). Rounding is idempotent and monotonic.
    `matrix` is not modified, and is returned itself if it has fewer than `MIN_ROUNDED_ELEMENTS` values.
    A sparse result shares its indices.
    """
    if matrix.size < MIN_ROUNDED_ELEMENTS:
        return matrix
    if isinstance(matrix, CsrMatrix):
        values = round_mantissas(matrix.data, mantissa_bits)
        return CsrMatrix((values, matrix.indices, matrix.indptr), matrix.shape)
    step = np.uint32(1 << (FLOAT32_MANTISSA_BITS - mantissa_bits))
    bits = matrix.astype(np.float32, order="C").view(np.uint32)
    bits += step // 2
    bits &= ~(step - 1)
    return bits.view(np.float32)
