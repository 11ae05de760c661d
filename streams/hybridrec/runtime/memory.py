"""Returning freed memory to the operating system."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def release_freed_memory() -> None:
    """Unmap the heap's free pages, which glibc keeps for the arrays of up to 32 MB that a training frees."""
    if _malloc_trim:
        _malloc_trim(0)
