"""New items: their exposure from launch to first sales, exploration's bounds, and dead stock."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from hybridrec_core import Item, Options, fit
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.data.splits import split_by_time
from hybridrec_core.ranking.audience import compute_audience_scores
from hybridrec_core.ranking.metrics import evaluate_ndcg
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.signals.popularity import HALF_LIFE_FRACTIONS
from hybridrec_core.snapshot import dump_snapshot, load_snapshot
from hybridrec_core.training.exploration import MIN_AFFINITY, ExplorationPolicy, fit_exploration, match_users
from small_rankers import use_small_rankers
from synthetic import THEMES, get_theme, make_catalogue, make_item, make_purchases, make_shop

OPTIONS = Options(tastes=8, sweeps=30, threads=1)
ITEMS_PER_THEME = 170
PURCHASES = make_purchases(800, ITEMS_PER_THEME, 12)
NOW = PURCHASES[-1]["timestamp"]
LONG_AGO = PURCHASES[0]["timestamp"]


def make_new_items(count):
    """Return copies of the least popular items, of each theme in turn, with ids that sort last."""
    catalogue = make_catalogue(ITEMS_PER_THEME)
    rows = [
        (n % len(THEMES) + 1) * ITEMS_PER_THEME - 1 - n // len(THEMES) % ITEMS_PER_THEME for n in range(count)
    ]
    return [make_item(catalogue[row] | {"item": f"z{n:05}"}) for n, row in enumerate(rows)]


def make_dated_shop(new_items, launch_time, extra_purchases=()):
    shop = make_shop([*PURCHASES, *extra_purchases], new_items, ITEMS_PER_THEME)
    is_new = np.array([item.id.startswith("z") for item in shop.items])
    return replace(shop, launch_times=np.where(is_new, launch_time, np.nan))


def make_sales(item_id, buyer_count):
    return [
        {"user": f"tea-fan{4 * n}", "item": item_id, "timestamp": NOW + 1 + n} for n in range(buyer_count)
    ]


def rank_all_users(model, shop, top=10):
    return recommend_items(ServingState.from_model(model), shop.histories, RankingRequest(top=top))


@pytest.fixture(scope="module", autouse=True)
def small_rankers():
    with use_small_rankers(300):
        yield


@pytest.fixture(scope="module")
def base_model():
    return fit(make_dated_shop([], NOW), OPTIONS, repeats=False, unseen=False)


@pytest.fixture(scope="module")
def launch(base_model):
    """A shop with 40 items that have just been launched, and its refreshed model."""
    shop = make_dated_shop(make_new_items(40), NOW)
    return shop, fit(shop, OPTIONS, previous=base_model)


@pytest.fixture(scope="module")
def earned_items(launch):
    """Every user's list without exploration."""
    shop, model = launch
    return rank_all_users(replace(model, exploration=None), shop).items


def test_exposure_does_not_fall_as_a_new_item_gains_buyers(base_model):
    (item,) = make_new_items(1)
    model = base_model
    exposures = []
    for buyer_count in (0, 1, 3, 10, 25):
        shop = make_dated_shop([item], NOW, make_sales(item.id, buyer_count))
        model = fit(shop, OPTIONS, previous=model)
        assert model.drift > 0
        fitting_users = [shop.users.index(f"tea-fan{4 * n}") for n in range(25, 200)]
        histories = shop.histories[np.array(fitting_users)]
        lists = recommend_items(ServingState.from_model(model), histories, RankingRequest())
        exposures.append((lists.items == model.item_rows[item.id]).sum())
    assert exposures[0] >= 5
    assert all(earlier <= later for earlier, later in pairwise(exposures)), exposures


def test_a_full_fit_keeps_the_exposure_that_an_item_had_while_unsold(launch):
    _, unsold_model = launch
    row = unsold_model.exploration.unsold_exposures.argmax()
    item_id = unsold_model.item_ids[row]
    shop = make_dated_shop(make_new_items(40)[1:], NOW, make_sales(item_id, 1))  # so that the rows differ
    model = fit(shop, OPTIONS, previous=unsold_model, full=True, repeats=False, unseen=False)
    expected = unsold_model.exploration.unsold_exposures[row]
    assert model.exploration.unsold_exposures[model.item_rows[item_id]] == expected > 0


def test_a_first_view_does_not_lower_a_new_items_rank_without_exploration(base_model):
    viewed_item, control_item = [Item(item_id, group="tea maker 1") for item_id in ("z1", "z2")]
    shop = make_dated_shop([viewed_item, control_item], NOW, make_sales(viewed_item.id, 1))
    histories = shop.histories
    is_view = histories.items == len(base_model.item_ids)
    histories = replace(
        histories, weights=np.where(is_view, np.float32(0.2), histories.weights), exclusion_flags=~is_view
    )
    policy = ExplorationPolicy(share=0)
    model = fit(
        replace(shop, histories=histories), OPTIONS, previous=base_model, thorough=True, exploration=policy
    )
    fitting_users = np.array([shop.users.index(f"tea-fan{4 * n}") for n in range(1, 200)])
    candidates = np.tile(np.int32([model.item_rows["z1"], model.item_rows["z2"]]), (len(fitting_users), 1))
    logits = model.score_candidates(model.build_context(histories[fitting_users], False), candidates)
    viewed_logit, control_logit = logits.mean(axis=0)
    assert viewed_logit > control_logit - 0.05


def test_a_refresh_without_new_data_changes_no_list(launch):
    shop, model = launch
    refreshed = fit(shop, OPTIONS, previous=model)
    np.testing.assert_array_equal(rank_all_users(refreshed, shop).items, rank_all_users(model, shop).items)


def test_each_new_item_reaches_users_whom_it_fits(launch):
    shop, model = launch
    lists = rank_all_users(load_snapshot(dump_snapshot(model)), shop)
    for item in make_new_items(40):
        users, _ = np.nonzero(lists.items == model.item_rows[item.id])
        assert len(users) >= 10
        assert {get_theme(shop.users[user]) for user in users} == set(item.categories)
    assert (np.diff(lists.scores, axis=1) <= 0).all()


def test_an_explored_list_depends_on_neither_the_batch_nor_its_length(launch):
    shop, model = launch
    lists = rank_all_users(model, shop)
    users = np.flatnonzero(lists.is_promoted.any(axis=1))[:20]
    assert len(users) == 20
    for user in users:
        history = shop.histories[user : user + 1]
        items = recommend_items(ServingState.from_model(model), history, RankingRequest(top=30)).items[0]
        assert items[:10].tolist() == lists.items[user].tolist()
        assert np.flatnonzero(lists.is_promoted[user]).tolist() == [9]


@pytest.mark.parametrize(("share", "top"), [(0.01, 10), (0.04, 10), (0.1, 10), (0.04, 5)])
def test_exploration_stays_within_its_share(launch, earned_items, share, top):
    shop, model = launch
    exploration = fit_exploration(
        model, PartitionedShop.from_shop(shop), ExplorationPolicy(share, top), seed=0
    )
    explored = rank_all_users(replace(model, exploration=exploration), shop, top).items
    earned = earned_items[:, :top]
    changed_share = 1 - (explored[:, :, None] == earned[:, None, :]).any(axis=2).mean()
    assert share / 4 < changed_share <= share


def test_a_share_of_zero_turns_exploration_off(launch):
    shop, model = launch
    assert fit(shop, OPTIONS, previous=model, exploration=ExplorationPolicy(share=0)).exploration is None


def test_an_unsold_item_gives_way_as_it_ages(base_model):
    half_life = (NOW - LONG_AGO) * HALF_LIFE_FRACTIONS["sales_medium"]
    slot_counts = []
    for age in (0, 2, 20):
        shop = make_dated_shop(make_new_items(40), NOW - age * half_life)
        model = fit(shop, OPTIONS, previous=base_model)
        slot_counts.append((rank_all_users(model, shop).items >= len(base_model.item_ids)).sum())
    assert slot_counts[0] > slot_counts[1] > slot_counts[2]
    assert not model.exploration.logit_bonuses.any()


@cache
def measure_ndcg(unsold_count, launch_time):
    """Return the NDCG of a full fit whose catalogue also has `unsold_count` items without a sale."""
    shop = make_dated_shop(make_new_items(unsold_count), launch_time)
    split = split_by_time(shop, PURCHASES[-2400]["timestamp"], False, np.random.default_rng(0))
    holdout = replace(split.holdout, eligible=np.ones(len(shop.items), bool))
    return evaluate_ndcg(fit(split.train, OPTIONS, repeats=False, unseen=False), holdout).mean()


@pytest.mark.parametrize("launch_time", [LONG_AGO, np.nan], ids=["old", "undated"])
def test_ten_thousand_unsold_items_cost_under_two_percent(launch_time):
    assert measure_ndcg(10_000, launch_time) > 0.98 * measure_ndcg(0, LONG_AGO)


def test_a_new_brand_with_buyers_shapes_its_next_items_audience_after_one_training(base_model):
    first_item = Item("z1", group="new brand")
    next_item = Item("z2", group="new brand")
    assert not base_model.add_items([next_item]).is_described[-1]
    shop = make_dated_shop([first_item], NOW, make_sales(first_item.id, 25))
    model = fit(shop, OPTIONS, previous=base_model).add_items([next_item])
    assert model.drift > 0
    assert model.is_described[-1]
    rows = np.array([model.item_rows[next_item.id]], np.int32)
    scores = compute_audience_scores(model, shop.histories, rows, model.create_eligible_items(), False)
    assert {get_theme(shop.users[user]) for user in np.argsort(-scores[:, 0])[:50]} == {"tea"}


@pytest.mark.parametrize("seed", range(5))
def test_matching_equals_the_greedy_assignment(seed):
    rng = np.random.default_rng(seed)
    affinities = rng.uniform(-0.5, 1, (30, 8)).astype(np.float32)
    quotas = rng.integers(1, 8, size=8)
    expected = np.full(8, MIN_AFFINITY, np.float32)
    remaining = quotas.copy()
    free_users = set(range(30))
    for user, item in zip(
        *np.unravel_index(np.argsort(-affinities, axis=None), affinities.shape), strict=True
    ):
        if user in free_users and remaining[item] and affinities[user, item] > MIN_AFFINITY:
            free_users.remove(user)
            remaining[item] -= 1
            if not remaining[item]:
                expected[item] = affinities[user, item]
    np.testing.assert_array_equal(match_users(affinities, quotas), expected)
