"""Numba intrinsics that prefetch a matrix row, or a range of an array, into the CPU cache."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PREFETCH_DISTANCE_ROWS = 8  # between prefetching a row and reading it
_CACHE_LINE_ELEMENTS = 16  # of four bytes each
_INT32 = ir.IntType(32)
_READ_ACCESS = _INT32(0)
_HIGHEST_LOCALITY = _INT32(3)
_DATA_CACHE = _INT32(1)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch_row(_typing_context: Any, matrix: Any, row_index: Any) -> tuple[Any, Any]:
    """Prefetch row `row_index` of `matrix`, from inside a kernel.

    `matrix` is a C-contiguous 2-D array with four-byte elements. The row must exist.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        matrix_value, row = arguments
        array = context.make_array(matrix)(context, builder, matrix_value)
        column_count = cgutils.unpack_tuple(builder, array.shape)[1]
        row_start = builder.mul(row, column_count)
        _emit_prefetches(builder, array, row_start, builder.add(row_start, column_count))

    return types.void(matrix, types.intp), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def prefetch_range(_typing_context: Any, array: Any, _start: Any, _stop: Any) -> tuple[Any, Any]:
    """Prefetch `array[start:stop]`, from inside a kernel. It is contiguous, with four-byte elements."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array_value, start, stop = arguments
        _emit_prefetches(builder, context.make_array(array)(context, builder, array_value), start, stop)

    return types.void(array, types.intp, types.intp), generate_code


def _emit_prefetches(builder: Any, array: Any, start: Any, stop: Any) -> None:
    """Generate a loop that prefetches the elements of `array` from the flat index `start` to `stop`."""
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    with cgutils.for_range_slice(builder, start, stop, start.type(_CACHE_LINE_ELEMENTS)) as (offset, _):
        address = builder.bitcast(builder.gep(array.data, [offset]), cgutils.voidptr_t)
        builder.call(function, [address, _READ_ACCESS, _HIGHEST_LOCALITY, _DATA_CACHE])
