"""Decoding packed histories."""

import numpy as np

from hybridrec.store.records import CACHE_SLOT_BITS, HistoryDecoder


def test_item_keys_that_share_a_cache_slot_keep_their_rows():
    rng = np.random.default_rng(0)
    high_bits = [0, 1, 2, 2 ** (56 - CACHE_SLOT_BITS) - 1]
    keys = np.array([high << CACHE_SLOT_BITS | low for high in high_bits for low in (0, 5)], np.uint64)
    rows_by_key = {key: row for row, key in enumerate(keys.tolist())}
    decoder = HistoryDecoder(rows_by_key.__getitem__, np.zeros(256), 3)
    for _ in range(50):
        rows = rng.integers(len(keys), size=rng.integers(6))
        np.testing.assert_array_equal(decoder.find_item_rows(keys[rows]), rows)
