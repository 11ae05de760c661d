"""Basket statistics, and the surfaces that they score: complements, repurchases and new arrivals."""

from dataclasses import replace

import numpy as np
import pytest

from hybridrec_core import Item, Model, Shop
from hybridrec_core.data import baskets
from hybridrec_core.data.baskets import BasketStatistics
from hybridrec_core.data.columns.timestamps import DAY_MS
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.ranking.arrivals import ArrivalOrder
from hybridrec_core.ranking.buy_again import score_repurchases
from hybridrec_core.ranking.complements import MAX_BEST_SELLER_LISTS, add_basket_statistics, score_complements
from hybridrec_core.ranking.request import RankingRequest


def build_shop(events, **columns):
    """Return the dataset of (user, item, day) `events`."""
    users, items, days = zip(*events, strict=True)
    return Shop.from_parsed_columns(users, items, times=np.array(days) * DAY_MS, **columns)


def build_model(shop):
    """Return a model of `shop` that has only sales and basket statistics."""
    model = Model.from_sales([item.id for item in shop.items], shop.buyer_counts)
    return add_basket_statistics(model, PartitionedShop.from_shop(shop))


def list_best_ids(model, scores, count):
    return [model.item_ids[row] for row in find_top_indices(scores, count) if scores[row] > 0]


def list_complements(model, item_id):
    scores = score_complements(model, model.item_rows[item_id])
    scores[model.item_rows[item_id]] = 0
    return list_best_ids(model, scores, 10)


def test_pair_weights_match_a_dense_reference():
    rng = np.random.default_rng(0)
    item_count = baskets.MAX_COMPANIONS + 20
    lines = rng.random((150, item_count)) < 0.2
    shop = build_shop([(f"u{basket:03}", f"i{item:03}", basket) for basket, item in np.argwhere(lines)])
    dataset = PartitionedShop.from_shop(shop)
    ages = dataset.event_clock.compute_ages(np.arange(len(lines)) * float(DAY_MS))
    weights = np.exp2(-ages / baskets.HALF_LIFE_FRACTION) / np.sqrt(lines.sum(axis=1))
    expected = lines.T @ (weights[:, None] * lines)
    np.fill_diagonal(expected, 0)
    statistics = BasketStatistics.fit(dataset)
    actual = statistics.pair_weights.toarray()
    np.testing.assert_allclose(actual[actual > 0], expected[actual > 0], rtol=1e-4)
    largest = slice(-baskets.MAX_COMPANIONS, None)
    np.testing.assert_allclose(np.sort(actual)[:, largest], np.sort(expected)[:, largest], rtol=1e-4)
    np.testing.assert_allclose(statistics.companion_weights, expected.sum(axis=1), rtol=1e-4)


def test_a_basket_is_purchases_that_were_made_within_seconds_and_kept():
    second = 1 / 86_400
    events = [("u", "a", 0), ("u", "b", 2 * second), ("u", "viewed", 0), ("u", "returned", 0)]
    events += [("u", "returned", 1), ("u", "later", 1), ("v", "other user's", 1)]
    interest = [np.nan, np.nan, 0.2, *[np.nan] * 4]
    model = build_model(build_shop(events, interest=interest, quantities=[1, 1, 1, 1, -1, 1, 1]))
    pairs = zip(*model.baskets.pair_weights.nonzero(), strict=True)
    assert {model.item_ids[first] + model.item_ids[second] for first, second in pairs} == {"ab", "ba"}


def test_a_complement_beats_a_staple_and_no_staple_is_in_most_answers():
    rng = np.random.default_rng(0)
    events = []
    for basket in range(4000):
        product = rng.integers(100)
        items = [f"device{product}", f"filler{rng.integers(200)}", *(["bag"] if rng.random() < 0.9 else [])]
        items += [f"battery{product}"] if rng.random() < 0.5 else []
        events += [(f"u{basket}", item, basket / 100) for item in items]
    model = build_model(build_shop(events))
    answers = [list_complements(model, f"device{product}") for product in range(100)]
    assert [answer[0] for answer in answers] == [f"battery{product}" for product in range(100)]
    best_seller_answers = [list_complements(model, model.item_ids[row]) for row in model.baskets.best_sellers]
    assert sum("bag" in answer for answer in best_seller_answers) <= MAX_BEST_SELLER_LISTS


def test_one_user_cannot_make_a_pair_common():
    events = [("bot", item, day) for day in range(2000) for item in ("lamp", "spam")]
    events += [(f"u{n}", item, 20 * n) for n in range(100) for item in ("lamp", "bulb")]
    assert list_complements(build_model(build_shop(events)), "lamp")[0] == "bulb"


def test_an_item_that_the_statistics_lack_has_scores():
    model = build_model(build_shop([("u", "a", 0), ("u", "b", 0)])).add_items([Item("new", title="new")])
    assert sorted(list_complements(model, "new")) == ["a", "b"]
    assert sorted(list_complements(replace(model, baskets=BasketStatistics()), "a")) == ["b", "new"]


@pytest.mark.parametrize(
    ("milk_days", "coffee_days", "expected"),
    [
        (range(36, 100, 7), (11, 41, 71), ["coffee", "milk"]),  # milk was bought yesterday
        ((85, 92, 99), (11, 41, 71), ["coffee", "milk"]),
        (range(30, 94, 7), (38, 68, 98), ["milk", "coffee"]),
        (range(0, 22, 7), (11, 41, 71), ["coffee", "milk"]),  # milk was given up
    ],
)
def test_the_item_that_is_due_by_the_users_own_interval_comes_first(milk_days, coffee_days, expected):
    events = [("u", "milk", day) for day in milk_days] + [("u", "coffee", day) for day in coffee_days]
    events += [(f"v{day}", item, day) for day in range(100) for item in ("milk", "coffee", "never bought")]
    shop = build_shop(events)
    model = build_model(shop)
    assert list_best_ids(model, score_repurchases(model, shop.histories[:1], 100 * DAY_MS), 3) == expected


def test_an_item_bought_once_is_due_by_other_users_intervals():
    events = [("u", "filter", 90), ("u", "kettle", 90)]
    events += [(f"v{n}", "filter", day) for n in range(20) for day in (70, 80, 90)]
    events += [(f"w{n}", "kettle", 70 + 10 * (n % 3)) for n in range(60)]
    shop = build_shop(events)
    model = build_model(shop)
    assert list_best_ids(model, score_repurchases(model, shop.histories[:1], 100 * DAY_MS), 1) == ["filter"]


def test_arrivals_are_ordered_by_launch_or_first_sale_and_omit_dead_stock():
    events = [("u", "old", 1), ("u", "recently sold", 50), ("u", "declared", 2)]
    shop = build_shop(events, catalogue=[Item("dead stock"), Item("arrived")])
    launch_times = np.array([60.0 * DAY_MS if item.id == "arrived" else np.nan for item in shop.items])
    model = replace(build_model(shop), launch_times=launch_times, version=1).add_items([Item("untrained")])
    order = ArrivalOrder(model, {"declared": 70 * DAY_MS})
    scores = order.score_items(model.create_eligible_items(), shop.histories[:1], RankingRequest())
    assert list_best_ids(model, scores, 10) == ["untrained", "declared", "arrived", "recently sold", "old"]


@pytest.mark.parametrize("block_events", [1, 7, 150])
def test_statistics_do_not_depend_on_the_block_size(monkeypatch, block_events):
    rng = np.random.default_rng(0)
    days = rng.integers(20, size=400)
    shop = Shop.of(rng.integers(25, size=400), rng.integers(12, size=400), times=1.7e9 + days * 86_400)
    expected = BasketStatistics.fit(PartitionedShop.from_shop(shop))
    monkeypatch.setattr("hybridrec_core.data.interactions.BLOCK_EVENTS", block_events)
    actual = BasketStatistics.fit(PartitionedShop.from_shop(shop))
    assert expected.pair_weights.nnz
    np.testing.assert_array_equal(actual.pair_weights.toarray(), expected.pair_weights.toarray())
    for name in ("companion_weights", "sales", "recent_sales", "log_intervals", "repurchase_rates"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-6)
