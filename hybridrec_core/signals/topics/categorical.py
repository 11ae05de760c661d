"""SIMD sampling of a topic from a categorical distribution, on LLVM vector types so that it is portable.

A row of weights is split into vectors of 16 lanes. `accumulate_weights` sums the vectors lane by lane,
`sample_lane` takes one prefix sum across the lanes, and `sample_topic_in_lane` selects the vector.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import kernel

LANE_COUNT = 16
_CACHE_LINE_BYTES = 64
_ELEMENT_BYTES = 4
_INT32 = ir.IntType(32)
_INT_VECTOR = ir.VectorType(_INT32, LANE_COUNT)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


def allocate_aligned(row_count: int, topic_count: int, dtype: type[np.generic]) -> Array:
    """Return zeros of a four-byte `dtype`, with rows padded to whole vectors and aligned to cache lines."""
    width = -(-topic_count // LANE_COUNT) * LANE_COUNT
    buffer = np.zeros(row_count * width + LANE_COUNT, dtype)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // _ELEMENT_BYTES
    return buffer[offset : offset + row_count * width].reshape(row_count, width)


@kernel
def draw_uniforms(rng_state: np.uint64) -> tuple[np.uint64, np.float32, np.float32, np.float32]:
    """Advance a SplitMix64 generator; return its new state and three uniforms in the open interval (0, 1)."""
    rng_state += np.uint64(0x9E3779B97F4A7C15)
    bits = (rng_state ^ (rng_state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    mask = np.uint64(2**22 - 1)
    low_bit = np.uint64(1)
    resolution = np.float32(2.0**-22)
    first = np.float32(np.int32(bits & mask | low_bit)) * resolution
    second = np.float32(np.int32(bits >> np.uint64(21) & mask | low_bit)) * resolution
    third = np.float32(np.int32(bits >> np.uint64(42) | low_bit)) * resolution
    return rng_state, first, second, third


def _emit_broadcast(builder: Any, scalar: Any, vector_type: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    vector = builder.insert_element(ir.Constant(vector_type, None), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, _INT_VECTOR([0] * LANE_COUNT))


def _emit_vector_pointer(
    builder: Any, row_pointer: Any, offset: Any, vector_type: Any = _FLOAT_VECTOR
) -> Any:
    """Emit a pointer to the vector that starts `offset` elements after `row_pointer`."""
    return builder.bitcast(builder.gep(row_pointer, [offset]), vector_type.as_pointer())


def _emit_row_pointer(context: Any, builder: Any, numba_types: Any, values: Any) -> tuple[Any, Any]:
    """Emit the address and the width of a row. `numba_types` and `values` begin with (matrix, row index)."""
    matrix = context.make_array(numba_types[0])(context, builder, values[0])
    width = builder.extract_value(matrix.shape, 1)
    row_index = context.cast(builder, values[1], numba_types[1], types.intp)
    return builder.gep(matrix.data, [builder.mul(row_index, width)]), width


@intrinsic  # type: ignore[untyped-decorator]
def accumulate_weights(
    _typing_context: Any, lane_sums: Any, row: Any, left: Any, right: Any, scales: Any
) -> tuple[Any, Any]:
    """Fill `lane_sums[row]` with each lane's cumulative sums of scales[k] × left[k] × right[k].

    `left` and `right` are tuples (matrix, row index, prior, excluded topic), whose value at topic k is
    matrix[row index, k] + prior. An int32 matrix has one subtracted at the excluded topic (-1 for none).
    The matrices come from `allocate_aligned`; `lane_sums` and `scales` are float32 of the same width.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def make_loader(factor_type: Any, factor: Any) -> Any:
            fields = cgutils.unpack_tuple(builder, factor)
            row_pointer, _ = _emit_row_pointer(context, builder, factor_type, fields)
            prior = context.cast(builder, fields[2], factor_type[2], types.float32)
            priors = _emit_broadcast(builder, prior, _FLOAT_VECTOR)
            excluded_topic = context.cast(builder, fields[3], factor_type[3], types.int32)
            excluded_topics = _emit_broadcast(builder, excluded_topic, _INT_VECTOR)

            def load_factor(offset: Any, topics: Any) -> Any:
                if factor_type[0].dtype == types.float32:
                    weights = builder.load(_emit_vector_pointer(builder, row_pointer, offset), align=4)
                    return builder.fadd(weights, priors)
                counts = builder.load(
                    _emit_vector_pointer(builder, row_pointer, offset, _INT_VECTOR), align=4
                )
                is_excluded = builder.icmp_signed("==", topics, excluded_topics)
                counts = builder.add(counts, builder.sext(is_excluded, _INT_VECTOR))  # true extends to -1
                return builder.fadd(builder.sitofp(counts, _FLOAT_VECTOR), priors)

            return load_factor

        output_pointer, width = _emit_row_pointer(context, builder, signature.args, arguments)
        loaders = [make_loader(signature.args[n], arguments[n]) for n in (2, 3)]
        scales_pointer = context.make_array(signature.args[4])(context, builder, arguments[4]).data
        totals = cgutils.alloca_once_value(builder, _FLOAT_VECTOR(None))
        topics = cgutils.alloca_once_value(builder, _INT_VECTOR(list(range(LANE_COUNT))))
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(LANE_COUNT)) as (offset, _):
            weights = builder.fmul(*(load(offset, builder.load(topics)) for load in loaders))
            scale_vector = builder.load(_emit_vector_pointer(builder, scales_pointer, offset), align=4)
            weights = builder.fmul(weights, scale_vector)
            builder.store(builder.fadd(builder.load(totals), weights), totals)
            builder.store(
                builder.load(totals), _emit_vector_pointer(builder, output_pointer, offset), align=4
            )
            builder.store(builder.add(builder.load(topics), _INT_VECTOR([LANE_COUNT] * LANE_COUNT)), topics)

    return types.void(lane_sums, row, left, right, scales), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def sample_lane(_typing_context: Any, lane_sums: Any, row: Any, uniform: Any) -> tuple[Any, Any]:
    """Return a lane of `lane_sums[row]`, chosen by `uniform` in proportion to weight, and the row total."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row_pointer, width = _emit_row_pointer(context, builder, signature.args, arguments)
        last_offset = builder.sub(width, width.type(LANE_COUNT))
        prefix_sums = builder.load(_emit_vector_pointer(builder, row_pointer, last_offset), align=4)
        for shift in (1, 2, 4, 8):  # a Sklansky scan; index LANE_COUNT selects zero
            sources = [n // shift * shift - 1 if n & shift else LANE_COUNT for n in range(LANE_COUNT)]
            addends = builder.shuffle_vector(prefix_sums, _FLOAT_VECTOR(None), _INT_VECTOR(sources))
            prefix_sums = builder.fadd(prefix_sums, addends)
        total_weight = builder.extract_element(prefix_sums, _INT32(LANE_COUNT - 1))
        thresholds = _emit_broadcast(builder, builder.fmul(total_weight, arguments[2]), _FLOAT_VECTOR)
        is_below = builder.fcmp_ordered("<", prefix_sums, thresholds)
        lane = builder.zext(builder.ctpop(builder.bitcast(is_below, ir.IntType(LANE_COUNT))), width.type)
        return context.make_tuple(builder, signature.return_type, [lane, total_weight])

    return types.Tuple([types.uint64, types.float32])(lane_sums, row, types.float32), generate_code


@kernel
def sample_topic_in_lane(lane_sums: Array, row: int, lane: np.uint64, uniform: np.float32) -> np.uint64:
    """Return a topic of `lane` in `lane_sums[row]`, chosen by `uniform` in proportion to weight."""
    stride = np.uint64(LANE_COUNT)
    last_column = np.uint64(lane_sums.shape[1]) - stride + lane
    threshold = lane_sums[row, last_column] * uniform
    topic = column = lane
    while column < last_column:
        topic += stride * np.uint64(lane_sums[row, column] < threshold)
        column += stride
    return topic


@kernel
def sample_topic(
    left: Any,
    right: Any,
    scales: Array,
    lane_sums: Array,
    lane_uniform: np.float32,
    topic_uniform: np.float32,
) -> tuple[Any, Any]:
    """Return a topic k sampled with weight scales[k] × left[k] × right[k], and the total weight.

    `accumulate_weights` describes `left`, `right` and `scales`. Row 0 of `lane_sums` is overwritten.
    """
    accumulate_weights(lane_sums, 0, left, right, scales)
    lane, total_weight = sample_lane(lane_sums, 0, lane_uniform)
    return sample_topic_in_lane(lane_sums, 0, lane, topic_uniform), total_weight
