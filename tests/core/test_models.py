"""What every kind of model must do, on shops with a known ground truth."""

import subprocess
import sys
from copy import deepcopy
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import numpy as np
import pytest

import synthetic
from hybridrec_core import Item, Options, Shop, fit, recommend
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.snapshot import dump_snapshot, load_snapshot
from synthetic import get_theme, make_catalogue, make_item, make_purchases, make_shop


def recommend_pairs(model, shop, top=10, **keywords):
    """Return the (user id, item id) pairs of every user's list."""
    lists = recommend(model, shop, top, **keywords)
    return list(zip(lists["user"], lists["item"], strict=True))


def rank_items(model, histories, top, eligible=None):
    return recommend_items(ServingState.from_model(model, eligible), histories, RankingRequest(top=top))


def make_empty_history(shop):
    return shop.histories.filter_events(np.zeros(len(shop.histories.items), bool))[:1]


def get_iteration_label(options):
    """Return what `fit` reports to `progress` after each iteration of the main topic model."""
    return "EM step" if options.model == "plsi" else "Gibbs sweep"


def test_lists_are_full_match_the_user_theme_and_exclude_purchases(model, large_shop, items_per_theme):
    pairs = recommend_pairs(model, large_shop)
    purchases = make_purchases(600, items_per_theme, 12)
    assert len(set(pairs)) == 10 * len(large_shop.users)
    assert np.mean([get_theme(user) == get_theme(item) for user, item in pairs]) > 0.95
    assert not set(pairs) & {(purchase["user"], purchase["item"]) for purchase in purchases}


@pytest.mark.parametrize("eligible_count", [0, 3, 600])
def test_a_list_is_as_long_as_the_eligible_items_allow(model, large_shop, eligible_count):
    eligible = np.arange(len(model.item_ids)) < eligible_count
    lists = rank_items(model, large_shop.histories[:40], 700, eligible)
    for user, items in enumerate(lists.items):
        purchased = set(large_shop.histories[user : user + 1].items)
        assert sorted(items[items >= 0]) == sorted(set(range(eligible_count)) - purchased)


def test_a_user_without_history_gets_the_popular_items(model, large_shop):
    lists = rank_items(model, make_empty_history(large_shop), 5)
    assert not lists.is_personalized[0]
    assert large_shop.buyer_counts[lists.items[0]].min() > np.quantile(large_shop.buyer_counts, 0.9)


def test_a_new_item_and_its_first_buyer_are_matched_to_its_theme(model, large_shop, items_per_theme):
    new_item = make_item(make_catalogue()[0] | {"item": "new"})
    assert model.find_changed_items([large_shop.items[0], new_item]) == [new_item]
    model = model.add_items([large_shop.items[0], new_item])
    assert model.add_items([new_item]) is model
    new_row = model.item_rows["new"]

    eligible = np.isin(model.item_ids, ["new", f"toys-{items_per_theme - 1}"])
    first_items = rank_items(model, large_shop.histories, 1, eligible).items[:, 0]
    recipient_themes = [get_theme(large_shop.users[user]) for user in np.flatnonzero(first_items == new_row)]
    assert recipient_themes.count("tea") > 140
    assert recipient_themes.count("toys") < 15

    history = replace(Shop.of(["u"], ["x"]).histories, items=np.array([new_row], np.int32))
    assert {get_theme(model.item_ids[row]) for row in rank_items(model, history, 5).items[0]} == {"tea"}


@pytest.mark.parametrize("seed", range(8))
def test_a_new_item_with_less_content_than_any_other_is_recommended_only_within_its_theme(seed):
    shop = make_shop(make_purchases(seed=seed))  # each user has nine items of their theme left
    model = fit(shop, Options(seed=seed)).add_items([Item("tools-new", {"tools": 1, "toolskind1": 1})])
    assert all(get_theme(user) == get_theme(item) for user, item in recommend_pairs(model, shop, 5))
    recipients = {user for user, item in recommend_pairs(model, shop, 15) if item == "tools-new"}
    assert recipients >= {user for user in shop.users if get_theme(user) == "tools"}


@pytest.mark.parametrize(
    "new_item", [Item("new", group="toys maker 1"), Item("new", features=(0.0, 0.0, 4.0, 0.0))]
)
def test_plsi_predicts_a_cold_item_from_its_group_or_its_features(new_item):
    shop = make_shop()
    model = fit(shop, Options(model="plsi", tastes=8, feature_power=1)).add_items([new_item])
    candidates = np.full((len(shop.users), 1), model.item_rows["new"], np.int32)
    logits = model.score_candidates(model.build_context(shop.histories, repeats=False), candidates)
    assert {get_theme(shop.users[user]) for user in np.argsort(-logits[:, 0])[:30]} == {"toys"}


def test_adding_or_editing_items_leaves_the_original_model_unchanged(model):
    model = model.add_items([Item("cold", {"tea": 1})])  # its arrays now have spare capacity
    snapshot = dump_snapshot(model)
    for item_id in ("new", "cold", "tea-0"):
        successor = model.add_items([Item(item_id, {"toys": 1}, group="toys maker 1")])
        assert dump_snapshot(successor) != snapshot
        assert dump_snapshot(model) == snapshot
    assert "new" not in model.item_rows
    with pytest.raises(FrozenInstanceError):
        model.version = 1


def test_two_successors_of_one_model_are_independent(model):
    model = model.add_items([Item("cold", {"tea": 1})])
    items = [Item("a", {"toys": 1}, group="toys maker 1"), Item("b", {"books": 1}, group="books maker 1")]
    expected = [dump_snapshot(deepcopy(model).add_items([item])) for item in items]
    successors = [model.add_items([item]) for item in items]
    assert [dump_snapshot(successor) for successor in successors] == expected
    assert "b" not in successors[0].item_rows


def test_fitting_is_deterministic_and_a_snapshot_gives_the_same_lists(model, large_shop, options):
    snapshot = dump_snapshot(model)
    assert dump_snapshot(fit(large_shop, options)) == snapshot
    assert recommend_pairs(load_snapshot(snapshot), large_shop) == recommend_pairs(model, large_shop)


def test_a_refresh_warm_starts_and_keeps_other_lists_stable(model, large_shop, options, items_per_theme):
    snapshot = dump_snapshot(model)
    purchases = make_purchases(600, items_per_theme, 12)
    new_purchases = [
        purchase | {"user": f"z{purchase['user']}", "timestamp": purchases[-1]["timestamp"]}
        for purchase in make_purchases(6, items_per_theme, 12, seed=1)
    ]
    updated_shop = make_shop(purchases + new_purchases, [Item("zz-new", {"tea": 1})], items_per_theme)
    steps = []
    refreshed = fit(updated_shop, options, previous=model, progress=steps.append)
    assert dump_snapshot(model) == snapshot
    assert 0 < steps.count(get_iteration_label(options)) <= 24
    assert refreshed.item_ids == [*model.item_ids, "zz-new"]
    old_lists = rank_items(model, large_shop.histories, 10).items
    new_lists = rank_items(refreshed, large_shop.histories, 10).items
    assert (
        np.mean([len(set(old) - set(new)) >= 3 for old, new in zip(old_lists, new_lists, strict=True)]) < 0.1
    )


@pytest.mark.usefixtures("short_ranker_training")
def test_high_drift_triggers_a_full_fit(model, options, items_per_theme):
    shop = make_shop(make_purchases(900, items_per_theme, 12), items_per_theme=items_per_theme)
    assert fit(shop, options, previous=model).drift == 0


@pytest.mark.usefixtures("short_ranker_training")
@pytest.mark.parametrize("sweep_count", [1, 7, 200])
def test_exactly_the_requested_sweeps_are_run(options, sweep_count):
    steps = []
    fit(make_shop(), options.model_copy(update={"sweeps": sweep_count}), progress=steps.append)
    assert steps.count(get_iteration_label(options)) == sweep_count


@pytest.mark.parametrize(
    ("users", "items", "expected"),
    [
        ("aabbbccdde", "xyxyzxyzwx", {"a": "z", "e": "y"}),
        ("aaa", "xyz", {}),
        ("ab", "xy", {"a": "y", "b": "x"}),
        ("", "", {}),
    ],
    ids=["ten purchases", "one user", "disjoint users", "empty"],
)
def test_tiny_shops_get_the_expected_lists(options, users, items, expected):
    shop = Shop.of(users, items)
    model = fit(shop, options)
    pairs = recommend_pairs(model, shop, 1)
    purchases = set(zip(users, items, strict=True))
    assert np.isfinite(recommend(model, shop, 1)["score"]).all()
    assert not set(pairs) & purchases
    assert dict(pairs).keys() == {user for user in users for item in items if (user, item) not in purchases}
    assert dict(pairs).items() >= expected.items()


def test_the_hybrid_model_learns_sequences_and_repurchases():
    rng = np.random.default_rng(0)
    events = []
    next_items = {}
    repurchased_items = {}
    for user in map(str, range(400)):
        first_item = rng.integers(100)
        repurchased_items[user] = f"staple{rng.integers(30)}"
        next_items[user] = str((first_item + 12) % 100)
        for time in range(12):
            events += [(user, (first_item + time) % 100, time), (user, repurchased_items[user], time)]
    users, items, times = zip(*events, strict=True)
    shop = Shop.of(users, items, times=times)
    model = fit(shop, Options(tastes=8))
    assert np.mean([next_items[user] == item for user, item in recommend_pairs(model, shop, 1)]) > 0.9
    pairs = recommend_pairs(model, shop, 3, repeats=True)
    assert sum(repurchased_items[user] == item for user, item in pairs) > 380


def test_a_bot_does_not_dominate_other_lists():
    purchases = make_purchases()
    bot_purchases = [
        {"user": "bot", "item": item, "timestamp": purchases[-1]["timestamp"] + n}
        for n, item in enumerate(["tea-0", "toys-14"] * 300)
    ]
    shop = make_shop(purchases + bot_purchases)
    model = fit(shop, Options(tastes=8))
    assert {get_theme(user) for user, item in recommend_pairs(model, shop, 3) if item == "toys-14"} <= {
        "toys"
    }
    assert model.item_rows["toys-14"] not in rank_items(model, make_empty_history(shop), 5).items


def test_a_second_run_compiles_nothing(items_per_theme):
    program = (
        "from numba.core import event\n"
        "from hybridrec_core import fit, recommend\n"
        "from functools import partial\n"
        "from hybridrec_core.ranking import mlp\n"
        "from synthetic import make_purchases, make_shop\n"
        "mlp.train_network = partial(mlp.train_network, max_steps=5)\n"
        f"shop = make_shop(make_purchases(200, {items_per_theme}, 12), items_per_theme={items_per_theme})\n"
        "with event.install_recorder('numba:compile') as compilations:\n"
        "    recommend(fit(shop), shop)\n"
        "print(len(compilations.buffer))"
    )
    command = [sys.executable, "-c", program]
    outputs = (subprocess.check_output(command, cwd=Path(synthetic.__file__).parent) for _ in range(2))
    assert b"0\n" in outputs  # the first run is enough if an earlier process has filled the cache
