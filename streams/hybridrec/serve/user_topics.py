"""Users' topic weights in one byte each, from which an item's likely buyers are retrieved."""

import numpy as np

from hybridrec_core.numeric.arrays import EPSILON, Array, set_rows_in_place
from hybridrec_core.ranking.audience import compute_quantized_products

MAX_CODE = 255


class UserTopicTable:
    """A table of non-negative weights, (users, topics), in topics + 4 bytes a user.

    A weight is stored as the square root of its fraction of the row's largest, which keeps small ones apart.
    """

    def __init__(self) -> None:
        self._codes = np.zeros((0, 0), np.uint8)
        self._scales = np.zeros(0, np.float32)

    def set_rows(self, rows: Array, weights: Array) -> None:
        """Store `weights[n]` as row `rows[n]`, and grow the table if necessary."""
        max_weights = weights.max(axis=1, initial=0)
        codes = np.rint(MAX_CODE * np.sqrt(weights / (max_weights[:, None] + EPSILON))).astype(np.uint8)
        self._codes = set_rows_in_place(self._codes if self._codes.size else codes[:0], rows, codes)
        self._scales = set_rows_in_place(self._scales, rows, (max_weights / MAX_CODE**2).astype(np.float32))

    def clear_row(self, row: int) -> None:
        """Set the weights of `row` to 0."""
        self._codes[row] = 0

    def compute_products(self, vector: Array) -> Array:
        """Return the dot product of each row with `vector`, (topics,)."""
        return compute_quantized_products(self._codes, self._scales, vector.astype(np.float32))
