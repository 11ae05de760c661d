"""Holdout splits: what each one holds out, and that none of it leaks into the inputs."""

from collections import Counter

import numpy as np
import pytest

from hybridrec_core import Shop
from hybridrec_core.data import splits
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.errors import InvalidInputError
from hybridrec_core.numeric.partitions import Partitions
from synthetic import make_shop

SHOP = make_shop()  # 200 users, each with 6 purchases of distinct items at distinct times
CUTOFF = 1_708_000_000
SPLITTERS = {
    "last purchase": lambda rng: [splits.split_last_purchase(SHOP, False, rng)],
    "time": lambda rng: [splits.split_by_time(SHOP, CUTOFF, False, rng)],
    "random folds": lambda rng: splits.split_random_folds(SHOP, 3, rng),
    "cold items": lambda rng: [splits.split_cold_items(SHOP, rng)],
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def get_events(histories):
    """Return the (item, time) pairs, which identify the events of `SHOP`."""
    return set(zip(histories.items.tolist(), histories.times.tolist(), strict=True))


@pytest.mark.parametrize("kind", SPLITTERS)
def test_a_split_divides_each_history_without_leakage(kind, rng):
    for split in SPLITTERS[kind](rng):
        inputs = get_events(split.holdout.inputs)
        targets = get_events(split.holdout.targets)
        assert not targets & get_events(split.train.histories)
        assert inputs == get_events(split.train.histories[split.users])
        assert inputs | targets == get_events(SHOP.histories[split.users])
        assert split.holdout.inputs.lengths.min() > 0
        assert split.holdout.relevant_counts.min() > 0


@pytest.mark.parametrize("kind", SPLITTERS)
def test_a_split_is_determined_by_its_seed(kind):
    first = SPLITTERS[kind](np.random.default_rng(1))
    second = SPLITTERS[kind](np.random.default_rng(1))
    assert [get_events(split.holdout.targets) for split in first] == [
        get_events(split.holdout.targets) for split in second
    ]


def test_the_last_purchase_of_each_user_is_held_out(rng):
    split = splits.split_last_purchase(SHOP, False, rng)
    last_times = SHOP.histories.times[SHOP.histories.indptr[1:] - 1]
    assert (split.holdout.targets.times == last_times[split.users]).all()
    assert split.train.histories.lengths.tolist() == [5] * 200


def test_a_simultaneous_view_and_later_events_are_held_out_with_the_last_purchase(rng):
    interest = [np.nan, 0.2, np.nan, 0.2, np.nan]
    shop = Shop.of("aaaab", "xyyzy", times=[1, 2, 2, 3, 1], interest=interest)
    split = splits.split_last_purchase(shop, False, rng)
    assert split.train.histories[:1].items.tolist() == [0]
    assert split.holdout.ground_truth.toarray().tolist() == [[0, 1, 0]]


def test_a_time_split_holds_out_exactly_the_events_after_the_cutoff(rng):
    cutoff = np.sort(SHOP.histories.times)[899]
    split = splits.split_by_time(SHOP, cutoff, False, rng)
    assert len(split.train.histories.times) == 900
    assert split.train.histories.times.max() == cutoff < split.holdout.targets.times.min()


@pytest.mark.parametrize(("repeats", "expected"), [(False, [0, 1, 0]), (True, [1, 1, 0])])
def test_the_ground_truth_omits_unsold_items_and_by_default_repeats(repeats, expected, rng):
    shop = Shop.of("aaaab", "xxyzy", times=[1, 2, 2, 2, 1])
    holdout = splits.split_by_time(shop, 1, repeats, rng).holdout
    assert holdout.eligible.tolist() == [True, True, False]
    assert holdout.ground_truth.toarray().tolist() == [expected]


def test_random_folds_hold_out_every_event_exactly_once(rng):
    events = get_events(SHOP.histories)
    folds = splits.split_random_folds(SHOP, 3, rng)
    held_out = Counter(event for fold in folds for event in events - get_events(fold.train.histories))
    assert held_out == dict.fromkeys(events, 1)
    assert held_out.total() == 1200


def test_random_folds_never_separate_the_events_of_one_user_and_item(rng):
    shop = Shop.of(np.tile(SHOP.histories.users, 2), np.tile(SHOP.histories.items, 2))
    for fold in splits.split_random_folds(shop, 3, rng):
        assert set(fold.train.build_count_matrix().data) == {2}


def test_cold_items_have_no_training_events(rng):
    split = splits.split_cold_items(SHOP, rng)
    assert split.holdout.eligible.sum() == 6
    assert not split.train.buyer_counts[split.holdout.eligible].any()


def test_there_is_no_cold_split_without_content(rng):
    assert splits.split_cold_items(Shop.of(SHOP.histories.users, SHOP.histories.items), rng) is None


def test_a_split_without_a_scorable_query_is_an_error(rng):
    with pytest.raises(InvalidInputError, match="nothing to evaluate"):
        splits.split_by_time(SHOP, np.inf, False, rng)


@pytest.mark.parametrize("partition_count", [1, 3])
def test_ranker_folds_never_train_on_their_targets(partition_count):
    user_groups = np.array_split(np.arange(200), partition_count)
    partitions = Partitions([Shop([], SHOP.items, SHOP.histories[users]) for users in user_groups])
    folds = list(splits.generate_folds(PartitionedShop(partitions, SHOP.items), seed=0))
    assert len(folds) == splits.FOLD_COUNT
    assert not (folds[0].cold_holdout.eligible & folds[1].cold_holdout.eligible).any()
    for fold in folds:
        train = set().union(*fold.train.partitions.map_collect(lambda shop: get_events(shop.histories)))
        is_cold = fold.cold_holdout.eligible
        assert not fold.train.buyer_counts[is_cold].any()
        for holdout in (fold.warm_holdout, fold.cold_holdout):
            assert len(holdout.select_scorable()) > 0
            assert not get_events(holdout.targets) & train
            assert not is_cold[holdout.inputs.items].any()
        warm = fold.warm_holdout.select_scorable()
        last_input_times = warm.inputs.times[warm.inputs.indptr[1:] - 1]
        assert (last_input_times < warm.targets.times[warm.targets.indptr[:-1]]).all()


def test_folds_of_untimed_purchases_sorted_by_user_keep_every_user():
    events = np.arange(1000)
    dataset = PartitionedShop.from_shop(Shop.of(events // 10, events % 37))
    for fold in splits.generate_folds(dataset, seed=0):
        (train,) = fold.train.partitions.partitions
        assert train.histories.lengths.min() >= 8
        assert len(fold.warm_holdout) >= 90
