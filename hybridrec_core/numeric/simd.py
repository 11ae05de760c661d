"""Numba intrinsics for two vector operations that the compiler does not derive from loops.

They emit portable LLVM vector code, and check no bounds. Every array must be C-contiguous.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK_ROWS = 32  # of a matrix of codes, multiplied at once
_INT32 = ir.IntType(32)


@intrinsic  # type: ignore[untyped-decorator]
def add_scaled_quad(
    _typing_context: Any, target: Any, _target_row: Any, source: Any, _source_row: Any, _factor: Any
) -> tuple[Any, Any]:
    """Add `factor` × `source[source_row]` to `target[target_row]`. Both arrays are float32, (rows, 4)."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        quad_type = ir.VectorType(ir.FloatType(), 4)
        target_value, target_row, source_value, source_row, factor = arguments
        target_rows = _get_vector_pointer(context, builder, target, target_value, quad_type)
        source_rows = _get_vector_pointer(context, builder, source, source_value, quad_type)
        target_pointer = builder.gep(target_rows, [target_row])
        addend = builder.load(builder.gep(source_rows, [source_row]), align=4)
        addend = builder.fmul(addend, _broadcast(builder, factor, quad_type.count), flags=["contract"])
        total = builder.fadd(builder.load(target_pointer, align=4), addend, flags=["contract"])
        builder.store(total, target_pointer, align=4)

    return types.void(target, types.intp, source, types.intp, types.float32), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def multiply_code_block(
    _typing_context: Any, codes: Any, _block: Any, queries: Any, _query: Any, products: Any
) -> tuple[Any, Any]:
    """Set `products[n]` to Σ `codes[block, pair, n, j]` × `queries[query, 2 × pair + j]`, over pair and j.

    `codes` is int8 (blocks, pairs, BLOCK_ROWS, 2), `queries` is int16 (queries, 2 × pairs), and `products`
    is int32 (BLOCK_ROWS,). Columns are paired because processors multiply and add two in one instruction.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        codes_value, block, queries_value, query, products_value = arguments
        lane_count = 2 * BLOCK_ROWS
        wide_type = ir.VectorType(_INT32, lane_count)
        sum_type = ir.VectorType(_INT32, BLOCK_ROWS)
        code_type = ir.VectorType(ir.IntType(8), lane_count)
        pair_count = cgutils.unpack_tuple(
            builder, context.make_array(codes)(context, builder, codes_value).shape
        )[1]
        code_pairs = _get_vector_pointer(context, builder, codes, codes_value, code_type)
        code_pairs = builder.gep(code_pairs, [builder.mul(block, pair_count)])
        query_pairs = _get_vector_pointer(context, builder, queries, queries_value, _INT32)
        query_pairs = builder.gep(query_pairs, [builder.mul(query, pair_count)])
        sums = cgutils.alloca_once_value(builder, sum_type(None))
        with cgutils.for_range(builder, pair_count) as loop:
            query_pair = builder.load(builder.gep(query_pairs, [loop.index]), align=2)
            factors = builder.bitcast(
                _broadcast(builder, query_pair, BLOCK_ROWS), ir.VectorType(ir.IntType(16), lane_count)
            )
            values = builder.load(builder.gep(code_pairs, [loop.index]), align=1)
            terms = builder.mul(builder.sext(values, wide_type), builder.sext(factors, wide_type))
            even_terms = builder.shuffle_vector(terms, terms, sum_type(list(range(0, lane_count, 2))))
            odd_terms = builder.shuffle_vector(terms, terms, sum_type(list(range(1, lane_count, 2))))
            builder.store(builder.add(builder.load(sums), builder.add(even_terms, odd_terms)), sums)
        output = _get_vector_pointer(context, builder, products, products_value, sum_type)
        builder.store(builder.load(sums), output, align=4)

    return types.void(codes, types.intp, queries, types.intp, products), generate_code


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, element_type: Any) -> Any:
    """Return the data of `array` as a pointer to `element_type`."""
    return builder.bitcast(
        context.make_array(array_type)(context, builder, array).data, element_type.as_pointer()
    )


def _broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Return a vector of `lane_count` copies of `scalar`."""
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, lane_count)(None))
