"""The core's public functions: a model serves any data by id, and can be saved, loaded and evaluated."""

import math

import pandas as pd
import pytest

from harness import run_command
from hybridrec_core import (
    InvalidInputError,
    Item,
    Options,
    Shop,
    evaluate_model,
    find_similar_items,
    fit,
    load_model,
    recommend,
    save_model,
)
from synthetic import get_theme, make_catalogue, make_item, make_purchases

OPTIONS = Options(tastes=4, sweeps=9)
USER = "tea-fan0"


def build_shop(frame, **arguments):
    return Shop.of(frame.user, frame["item"], times=frame.timestamp, quantities=frame.quantity, **arguments)


def get_lists(columns):
    """Return each user's item ids from the result of `recommend`."""
    return pd.DataFrame(columns).groupby("user")["item"].agg(list).to_dict()


@pytest.fixture(scope="module")
def frame():
    """Purchases, a guest's purchase, and a refund of postage."""
    other_rows = [
        {"user": None, "item": "tea-0", "timestamp": 1_700_000_000},
        {"user": "toys-fan2", "item": "postage", "timestamp": 1_700_000_000, "quantity": -1},
    ]
    return pd.DataFrame([*make_purchases(120), *other_rows])


@pytest.fixture(scope="module")
def shop(frame):
    return build_shop(frame, catalogue=map(make_item, make_catalogue()))


@pytest.fixture(scope="module")
def fitted_model(shop):
    return fit(shop, OPTIONS)


def test_a_data_frame_gives_the_lists_of_the_recommend_command(frame, tmp_path):
    frame.to_csv(tmp_path / "in.csv", index=False)
    flags = ["--purchases", tmp_path / "in.csv", "--out", tmp_path / "out.csv", "--tastes", 4, "--sweeps", 9]
    result = run_command("recommend", *flags)
    assert result.returncode == 0, result.stderr
    shop = build_shop(pd.read_csv(tmp_path / "in.csv"))
    lists = pd.DataFrame(recommend(fit(shop, OPTIONS), shop))
    pd.testing.assert_frame_equal(lists, pd.read_csv(tmp_path / "out.csv"), check_dtype=False)


def test_a_user_gets_the_same_list_from_their_rows_alone(frame, shop, fitted_model):
    all_lists = get_lists(recommend(fitted_model, shop, 100))
    assert len(all_lists[USER]) == 60 - 6  # neither the user's purchases nor the postage
    for user in (USER, "toys-fan2"):
        user_shop = build_shop(frame[frame.user == user])
        assert get_lists(recommend(fitted_model, user_shop, 100)) == {user: all_lists[user]}


def test_unknown_users_and_items_are_served_by_content(fitted_model):
    catalogue = [Item(item_id, {"tools": 1}, title="tools") for item_id in ("tools-new", "tools-newer")]
    shop = Shop.of(
        ["ada", "ada", "bo", "cy", "di"],
        ["books-1", "unknown", "tools-new", "unknown", "also-unknown"],
        times="2023-12-01",
        catalogue=catalogue,
    )
    lists = get_lists(recommend(fitted_model, shop, 100))
    assert {get_theme(item) for item in lists["ada"][:3]} == {"books"}
    assert {get_theme(item) for item in lists["bo"][:3]} == {"tools"}
    assert "tools-newer" in lists["bo"]
    assert {"tools-new", "unknown"}.isdisjoint(lists["bo"])
    assert lists["cy"] == lists["di"]
    assert len({get_theme(item) for item in lists["cy"][:10]}) > 1  # the popular items
    assert "tools-new" not in fitted_model.item_rows
    assert not len(recommend(fitted_model, Shop.of([], []))["item"])


@pytest.mark.parametrize(
    "dismissed", [[False, True, True], pd.Series([None, True, True]), pd.array([None, True, True])]
)
def test_a_dismissed_item_is_matched_by_id(fitted_model, dismissed):
    shop = Shop.of("uuu", ["tea-0", "tea-1", "unknown"], dismissed=dismissed)
    items = recommend(fitted_model, shop, 100, repeats=True)["item"]
    assert {item["item"] for item in make_catalogue()}.symmetric_difference(items) == {"tea-1"}


@pytest.mark.parametrize("only", [[2, 3, 99], {"2", "3"}, pd.Series([2, None, 3])])
def test_only_takes_ids_of_any_type(only):
    shop = Shop.of("abcd", [1, 2, 3, 4])
    model = fit(shop, Options(model="plsi", tastes=2, sweeps=1))
    assert sorted(get_lists(recommend(model, shop, only=only))["a"]) == ["2", "3"]
    assert sorted(find_similar_items(model, 1.0, only=only)["item"]) == ["2", "3"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"only": "tea-1"}, "only must be a collection of ids"),
        ({"only": ["absent"]}, "none of the items in only, such as 'absent'"),
        ({"top": 0}, "top must be at least 1, not 0"),
    ],
)
def test_invalid_arguments_are_named(shop, fitted_model, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        recommend(fitted_model, shop, **arguments)
    with pytest.raises(InvalidInputError, match=message):
        find_similar_items(fitted_model, "tea-0", **arguments)


def test_similar_items_share_the_theme(fitted_model):
    similar = pd.DataFrame(find_similar_items(fitted_model, "tea-0", 100))
    assert set(similar["item"][:5].map(get_theme)) == {"tea"}
    assert similar["rank"].tolist() == list(range(1, 60))
    assert similar.score.is_monotonic_decreasing
    with pytest.raises(InvalidInputError, match="the model has no item 'absent'"):
        find_similar_items(fitted_model, "absent")


def test_a_loaded_model_gives_the_same_lists(shop, fitted_model, tmp_path):
    path = tmp_path / "shop.model"
    path.write_text("an older model")
    save_model(fitted_model, str(path))
    assert list(tmp_path.iterdir()) == [path]
    assert get_lists(recommend(load_model(path), shop, 100)) == get_lists(recommend(fitted_model, shop, 100))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InvalidInputError, match=r"cannot load .*shop\.model: its checksum is wrong"):
        load_model(path)


def test_evaluation_scores_the_lists_of_recommend(frame, shop, fitted_model):
    lists = get_lists(recommend(fitted_model, shop, 4))
    bought_item = frame["item"][frame.user == USER].iloc[0]
    events = [
        (USER, lists[USER][1]),
        (USER, lists[USER][3]),
        (USER, bought_item),
        (USER, "unknown"),
        ("tools-fan1", lists["tools-fan1"][3]),
        ("stranger", "tea-0"),
    ]
    result = evaluate_model(fitted_model, shop, Shop.of(*zip(*events, strict=True)), top=3)
    discount = 1 / math.log2(3)
    assert result.user_count == 2
    assert result.ndcg.mean == pytest.approx(discount / (1 + discount) / 2, abs=1e-5)
    assert result.recall.mean == 0.25
    assert result.hit_rate.mean == 0.5
    assert result.coverage == 0.1
    with pytest.raises(InvalidInputError, match="nothing to evaluate"):
        evaluate_model(fitted_model, shop, Shop.of(["stranger"], ["tea-0"]))


def test_a_data_frame_in_place_of_a_shop_is_refused():
    frame = pd.DataFrame(make_purchases(20))
    shop = Shop.of(frame.user, frame["item"])
    model = fit(shop, Options(model="relevance", tastes=2, sweeps=3))
    message = r"must be a Shop, not DataFrame: .*Shop\.of"
    with pytest.raises(InvalidInputError, match=f"shop {message}"):
        fit(frame)
    with pytest.raises(InvalidInputError, match=f"shop {message}"):
        recommend(model, frame)
    with pytest.raises(InvalidInputError, match=f"holdout {message}"):
        evaluate_model(model, shop, frame)
