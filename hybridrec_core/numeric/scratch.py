"""A lookup table for kernels to work in, so that no call takes time in proportion to the catalogue."""

import threading

import numpy as np

from hybridrec_core.numeric.arrays import Array


class _ThreadBuffer(threading.local):
    table = np.zeros(0, np.uint32)


_buffer = _ThreadBuffer()


def get_scratch_table(index_count: int) -> Array:
    """Return this thread's uint32 table of zeros, for the indices from -1 to `index_count` - 1.

    A kernel that is given it must leave it all zero.
    """
    if len(_buffer.table) <= index_count:
        _buffer.table = np.zeros(2 * index_count + 1, np.uint32)
    return _buffer.table
