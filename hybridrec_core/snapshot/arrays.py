"""The lossless encoding of arrays in a snapshot.

A dense array is [dtype, shape, payload]. The payload of a small array is its bytes. A large one is stored
after the body, as a Zstandard frame for each byte plane of each block of elements: the first byte of every
element, then the second, and so on. A plane of exponents compresses well, and one of zeros to almost nothing.
Its payload lists, for each block, the [start, stop] offsets of those frames.

A CSR matrix is [data, indices, indptr, shape], followed by True if `indices` is delta-encoded.
"""

import math
from compression import zstd
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridrec_core.numeric.arrays import Array, CsrMatrix
from hybridrec_core.numeric.parallel import split_range

MIN_COMPRESSED_ELEMENTS = 1024
BLOCK_ELEMENTS = 2**20
# Longer matches than the default leave noisy planes to the entropy coder.
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.min_match: 7,
}


class ArrayEncoder:
    """Encodes the arrays of one snapshot, and collects their compressed `frames` in order."""

    def __init__(self) -> None:
        self.frames: list[bytes] = []
        self._byte_count = 0

    def encode_array(self, value: Any) -> Any:
        """Return a dense array, a CSR matrix or a NumPy scalar as a value for MessagePack to encode."""
        if isinstance(value, CsrMatrix):
            if value.nnz >= MIN_COMPRESSED_ELEMENTS and value.has_sorted_indices:
                return [value.data, _encode_deltas(value), value.indptr, value.shape, True]
            return [value.data, value.indices, value.indptr, value.shape]
        if isinstance(value, np.generic):
            return value.item()
        element_bytes = _view_element_bytes(np.ascontiguousarray(value))
        if value.size < MIN_COMPRESSED_ELEMENTS:
            return [value.dtype.str, value.shape, element_bytes.tobytes()]
        blocks = [
            [self._append_frame(plane) for plane in element_bytes[block].T]
            for block in split_range(value.size, BLOCK_ELEMENTS)
        ]
        return [value.dtype.str, value.shape, blocks]

    def _append_frame(self, plane: Array) -> tuple[int, int]:
        """Compress the uint8 `plane`, and return the offsets at which its frame starts and stops."""
        start = self._byte_count
        self.frames.append(zstd.compress(plane.copy().data, options=_ZSTD_OPTIONS))
        self._byte_count += len(self.frames[-1])
        return start, self._byte_count


@dataclass(frozen=True)
class ArrayDecoder:
    """Decodes the arrays of one snapshot."""

    frames: memoryview  # the concatenation of `ArrayEncoder.frames`

    def decode_array(self, expected_type: Any, encoded: Any) -> Any:
        """Invert `encode_array`: return a CSR matrix if that is the `expected_type`, else a dense array.

        Raises ValueError or TypeError if `encoded` is malformed, or its size is not what its shape declares.
        """
        if expected_type is CsrMatrix:
            return self._decode_matrix(*encoded)
        dtype, shape, payload = encoded
        if isinstance(payload, bytes):
            return np.frombuffer(payload, dtype).reshape(shape).copy()
        if np.dtype(dtype).kind not in "biuf":
            raise ValueError(f"an array has the non-numeric dtype {dtype!r}")
        if len(payload) != math.ceil(math.prod(map(int, shape)) / BLOCK_ELEMENTS):
            raise ValueError(f"an array of shape {shape} has {len(payload)} compressed blocks")
        array = np.empty(shape, dtype)
        element_bytes = _view_element_bytes(array)
        for block, offsets in zip(split_range(array.size, BLOCK_ELEMENTS), payload, strict=True):
            for plane, (start, stop) in zip(element_bytes[block].T, offsets, strict=True):
                plane[:] = _decompress_frame(self.frames[start:stop], len(plane))
        return array

    def _decode_matrix(
        self, data: Any, indices: Any, indptr: Any, shape: Any, has_deltas: bool = False
    ) -> CsrMatrix:
        """Build a CSR matrix from its encoded parts. Raises ValueError if an index is out of range."""
        data, indices, indptr = (self.decode_array(np.ndarray, array) for array in (data, indices, indptr))
        _, column_count = shape
        if has_deltas:
            _decode_deltas_in_place(indices, column_count)
        matrix = CsrMatrix((data, indices, indptr), tuple(shape))
        matrix.check_format()  # kernels do not check their indices
        return matrix


def _view_element_bytes(array: Array) -> Array:
    """Return a uint8 view of the C-contiguous `array`: (elements, bytes of an element)."""
    return array.reshape(-1).view(np.uint8).reshape(array.size, array.itemsize)


def _decompress_frame(frame: memoryview, byte_count: int) -> Array:
    """Return the uint8 content of `frame`. Raises ValueError unless that is exactly `byte_count` bytes."""
    decompressor = zstd.ZstdDecompressor()
    try:
        content = decompressor.decompress(frame, max_length=byte_count + 1)
    except zstd.ZstdError as error:
        raise ValueError(f"a compressed array is damaged: {error}") from error
    if len(content) != byte_count or not decompressor.eof or decompressor.unused_data:
        raise ValueError(f"a compressed block does not hold the {byte_count} bytes that its array declares")
    return np.frombuffer(content, np.uint8)


def _encode_deltas(matrix: CsrMatrix) -> Array:
    """Return each column index of `matrix` minus the one before it, modulo the column count."""
    deltas = np.diff(matrix.indices, prepend=matrix.indices.dtype.type(0))
    deltas[deltas < 0] += matrix.shape[1]
    return deltas


def _decode_deltas_in_place(deltas: Array, column_count: int) -> None:
    """Invert `_encode_deltas`, a block at a time so that no call holds the GIL for long."""
    for block in split_range(len(deltas), BLOCK_ELEMENTS // 4):
        previous_index = deltas[block.start - 1] if block.start else 0
        deltas[block] = (deltas[block].cumsum(dtype=np.int64) + previous_index) % max(column_count, 1)
