"""Compiling kernels, and running them on several threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from threading import get_ident
from typing import Any, cast

import numba


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorator: compile `function` to machine code that releases the GIL.

    It is cached on disk if Numba finds a writable directory, and otherwise compiled in each process.
    """
    fastmath_flags = {"reassoc", "contract", "arcp", "nsz"}  # allow vectorization, but preserve inf and NaN
    compiled: Any = numba.njit(nogil=True, fastmath=fastmath_flags, error_model="numpy")(function)
    if numba.extending.is_jitted(compiled):  # it is not under NUMBA_DISABLE_JIT
        with suppress(RuntimeError):  # no directory is writable
            compiled.enable_caching()
    return cast(Function, compiled)


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], thread_count: int
) -> list[Result]:
    """Return `function(task)` for each of `tasks`, in order, computed on `thread_count` threads.

    The calling thread is one of them, and runs every `thread_count`-th task. Calls must not nest.
    """
    futures = [
        _get_thread_pool(thread_count - 1, get_ident()).submit(function, task) if n % thread_count else None
        for n, task in enumerate(tasks)
    ]
    local_results = iter([function(task) for task in tasks[::thread_count]])
    return [future.result() if future else next(local_results) for future in futures]


def split_range(count: int, max_size: int) -> list[slice]:
    """Split `range(count)` into consecutive slices of at most `max_size`; one empty slice if `count` is 0."""
    boundaries = [*range(0, max(count, 1), max_size), count]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


@cache
def _get_thread_pool(worker_count: int, caller_thread_id: int) -> ThreadPoolExecutor:
    """Return the pool of `caller_thread_id`: one per caller, so ranking never queues behind training."""
    return ThreadPoolExecutor(worker_count, thread_name_prefix="hybridrec-core")
