"""A dismissed item is in none of its user's lists or audiences, and changes nothing else."""

from itertools import pairwise

import numpy as np
import pytest

from hybridrec_core import Options, Shop, fit
from hybridrec_core.data.interactions import DISMISSAL_INTEREST, Events, Histories
from hybridrec_core.data.profiles import UserProfiles
from hybridrec_core.ranking.audience import compute_audience_scores
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.retrieval.filters import Exclusions


def build_histories(purchased_rows, dismissed_rows):
    """Return one history for each pair of lists of item rows. Its dismissals are its latest events."""
    rows = [
        (user, row, interest)
        for user, pair in enumerate(zip(purchased_rows, dismissed_rows, strict=True))
        for item_rows, interest in zip(pair, (np.nan, DISMISSAL_INTEREST), strict=True)
        for row in item_rows
    ]
    users, items, interest = map(np.array, zip(*rows, strict=True))
    return Events(
        user_count=len(purchased_rows),
        users=users,
        items=items,
        times=np.arange(len(rows)),
        quantities=np.ones(len(rows)),
        ratings=np.full(len(rows), np.nan),
        interest=interest,
    ).to_histories()


def list_excluded(exclusions):
    indptr, items = exclusions
    return [set(items[start:stop].tolist()) - {-1} for start, stop in pairwise(indptr)]


def test_exclusions_follow_their_users_through_selection_and_concatenation():
    dismissing = build_histories([[1, 2], [], [3], []], [[4], [5, 6], [], [7]])
    histories = Histories.concatenate([build_histories([[8]], [[]]), dismissing])[np.array([4, 2, 0, 1, 3])]
    dismissed = [{7}, {5, 6}, set(), {4}, set()]
    with_purchases = [{7}, {5, 6}, {8}, {1, 2, 4}, {3}]
    profiles = UserProfiles.from_histories(histories.filter_events(histories.weights > 0), 9)
    assert histories.items.tolist() == [8, 1, 2, 3]
    assert list_excluded(Exclusions.from_dismissals(histories)) == dismissed
    assert list_excluded(Exclusions.from_profiles(profiles, repeats=True)) == dismissed
    assert list_excluded(Exclusions.from_profiles(profiles, repeats=False)) == with_purchases
    assert list_excluded(Exclusions.from_histories(histories)) == with_purchases
    assert list_excluded(Exclusions.from_dismissals(build_histories([[1], [2]], [[], []]))) == [set(), set()]


@pytest.mark.parametrize("flags", [{}, {"repeats": True}, {"unseen": True}])
def test_dismissed_items_are_replaced_by_the_next_best(small_model, small_shop, flags):
    state = ServingState.from_model(small_model)
    purchased_rows = [small_shop.histories[user : user + 1].items.tolist() for user in range(40)] + [[]]
    plain = build_histories(purchased_rows, [[]] * len(purchased_rows))
    rankings = recommend_items(state, plain, RankingRequest(top=13, **flags)).items
    histories = build_histories(purchased_rows, rankings[:, :3].tolist())
    lists = recommend_items(state, histories, RankingRequest(top=10, **flags)).items
    assert not any(set(items) & set(ranking[:3]) for items, ranking in zip(lists, rankings, strict=True))
    assert np.mean(lists == rankings[:, 3:]) > 0.9  # apart from ties


@pytest.mark.parametrize("repeats", [False, True])
def test_a_dismissal_zeroes_only_that_users_audience_score(small_model, repeats):
    histories = build_histories([[1, 2], [1, 2]], [[], [3]])
    eligible = small_model.create_eligible_items()
    scores = compute_audience_scores(small_model, histories, np.array([3, 4], np.int32), eligible, repeats)
    assert (scores > 0).tolist() == [[True, True], [False, True]]


def test_training_gives_a_dismissal_no_weight():
    shop = Shop.of(
        "aabbc", "xyxyz", interest=[np.nan, np.nan, np.nan, DISMISSAL_INTEREST, DISMISSAL_INTEREST]
    )
    assert fit(shop, Options(model="plsi", tastes=2)).buyer_counts.tolist() == [2, 1, 0]
