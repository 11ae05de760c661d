"""Lists of unseen items, and the ranker that is trained for them on every event type."""

import numpy as np
import pytest

from hybridrec_core import Options, Shop, fit, recommend
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.data.splits import generate_folds
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.ranker import Objective
from hybridrec_core.ranking.state import ServingState
from small_rankers import use_small_rankers

OPTIONS = Options(tastes=8, sweeps=9, threads=1)
ITEM_COUNT = 100


@pytest.fixture(scope="module")
def click_shop():
    """Each visitor views four consecutive items, twice each, and every tenth visitor buys the first."""
    rng = np.random.default_rng(0)
    events = []
    for user, start in enumerate(rng.integers(ITEM_COUNT, size=1000)):
        events += [(user, f"{(start + n // 2) % ITEM_COUNT:02}", 0.1) for n in range(8)]
        if user % 10 == 0:
            events.append((user, f"{start:02}", np.nan))
    users, items, interest = zip(*events, strict=True)
    return Shop.of(users, items, interest=interest)


@pytest.fixture(scope="module")
def click_model(click_shop):
    with use_small_rankers():
        return fit(click_shop, OPTIONS)


def test_only_unseen_lists_exclude_viewed_items(click_shop, click_model):
    def count_seen_rows(**flags):
        columns = recommend(click_model, click_shop, **flags)
        return len(seen_pairs.intersection(zip(columns["user"], columns["item"], strict=True)))

    histories = click_shop.histories
    seen_pairs = {
        (click_shop.users[user], click_shop.items[item].id)
        for user, item in zip(histories.users, histories.items, strict=True)
    }
    assert count_seen_rows() > 0
    assert count_seen_rows(unseen=True) == count_seen_rows(unseen=True, repeats=True) == 0


def test_the_latest_views_predict_the_next_discovery(click_shop, click_model):
    assert Objective.UNSEEN in click_model.rankers
    starts = click_shop.histories.indptr[:-1]
    visits = click_shop.histories.take_ranges(starts, starts + 4)
    lists = recommend_items(ServingState.from_model(click_model), visits, RankingRequest(top=1, unseen=True))
    assert (lists.items[:, 0] == (visits.items[::4] + 2) % ITEM_COUNT).mean() > 0.9


def test_a_shop_of_purchases_alone_trains_no_ranker_for_unseen_items(small_model):
    assert Objective.UNSEEN not in small_model.rankers


def test_fold_queries_ask_for_a_first_event_that_follows_their_input(click_shop):
    for fold in generate_folds(PartitionedShop.from_shop(click_shop), seed=0):
        holdout = fold.unseen_holdout
        assert len(holdout) > 100
        assert (holdout.relevant_counts == 1).all()
        assert (holdout.inputs.times[holdout.inputs.indptr[1:] - 1] < holdout.targets.times).all()
        (train,) = fold.train.partitions.partitions
        assert not np.isin(holdout.targets.times, train.histories.times).any()
