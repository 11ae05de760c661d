"""Top-k selection."""

import numpy as np

from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import kernel


@kernel
def replace_heap_root(keys: Array, values: Array, key: float, value: int) -> None:
    """Replace the root of the min-heap (`keys`, `values`) with (`key`, `value`), in place.

    `key` must be greater than the root's, `keys[0]`.
    """
    parent = 0
    child = 1
    while child < len(keys):
        if child + 1 < len(keys):
            child += keys[child + 1] < keys[child]
        if keys[child] >= key:
            break
        keys[parent] = keys[child]
        values[parent] = values[child]
        parent = child
        child = 2 * child + 1
    keys[parent] = key
    values[parent] = value


def find_top_indices(scores: Array, count: int) -> Array:
    """Return the indices of the `count` highest of the 1-D `scores`, by descending score, then by index."""
    if not 0 < count < len(scores):
        return np.argsort(-scores, kind="stable")[:count]
    threshold = -np.partition(-scores, count - 1)[count - 1]
    higher_indices = np.flatnonzero(scores > threshold)
    higher_indices = higher_indices[np.argsort(-scores[higher_indices], kind="stable")]
    return np.concatenate(
        [higher_indices, np.flatnonzero(scores == threshold)[: count - len(higher_indices)]]
    )
