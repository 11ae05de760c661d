"""How ratings weigh a user's events."""

import numpy as np
import pytest

from hybridrec_core import Shop


@pytest.mark.parametrize(
    ("ratings", "neutral_rating", "expected_weights"),
    [
        ([1, 5], 3, [0, 2]),
        ([5, 2], 3, [0, 0]),
        ([5, 4], 3, [0, 1]),
        ([np.nan, 2], 3, [0, 0]),
        ([1, np.nan, 5], 3, [0, 1, 2]),
        ([5], 5, [0]),
        ([8], 5, [3]),
    ],
)
def test_only_the_latest_rating_counts(ratings, neutral_rating, expected_weights):
    count = len(ratings)
    shop = Shop.of(["ada"] * count, ["pot"] * count, ratings=ratings, neutral_rating=neutral_rating)
    assert shop.histories.weights.tolist() == expected_weights
    assert shop.histories.exclusion_flags.all()
