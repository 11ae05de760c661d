"""The filters and rules of `recommend_items`."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from hybridrec_core import Item
from hybridrec_core.numeric.arrays import get_csr_arrays
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.request import Boost, Promotion
from hybridrec_core.ranking.rules import _find_max_similarities
from hybridrec_core.ranking.similar import get_buyer_embeddings
from hybridrec_core.ranking.state import ServingState, StaticCatalogue
from hybridrec_core.ranking.topics import get_topic_signal, infer_user_topics
from synthetic import get_theme


@pytest.fixture
def state(model, large_shop):
    category_index = defaultdict(set)
    for item in large_shop.items:
        category_index[get_theme(item.id)].add(item.id)
    category_index["toys"].add("not in the model")
    catalogue = StaticCatalogue({item.id: item for item in large_shop.items}, dict(category_index))
    return replace(ServingState.from_model(model), catalogue=catalogue)


@pytest.fixture
def histories(large_shop):
    """Twenty users, five of each theme."""
    return large_shop.histories[::30]


def recommend_rows(state, histories, **request_fields):
    """Return each user's item rows, without padding."""
    lists = recommend_items(state, histories, RankingRequest(**request_fields))
    return [items[items >= 0].tolist() for items in lists.items]


def get_themes(state, lists):
    return {get_theme(state.model.item_ids[row]) for rows in lists for row in rows}


@pytest.mark.parametrize("categories", [{"toys"}, {"toys", "tea"}, {"toys", "unknown"}])
def test_the_category_filter_applies_before_top_k(state, histories, categories):
    lists = recommend_rows(state, histories, categories=frozenset(categories))
    assert get_themes(state, lists) == categories - {"unknown"}
    assert {len(rows) for rows in lists} == {10}


def test_an_unknown_category_gives_empty_lists(state, histories):
    assert recommend_rows(state, histories, categories=frozenset({"unknown"})) == [[]] * len(histories)


def test_a_category_never_restores_an_ineligible_item(state, histories):
    mask = np.arange(len(state.model.item_ids)) % 2 == 0
    state = replace(state, eligible=state.model.create_eligible_items(mask))
    assert mask[recommend_rows(state, histories, categories=frozenset({"toys"}))].all()


def test_purchases_are_recommended_only_with_repeats(state, histories):
    history = histories[:1]
    mask = np.isin(np.arange(len(state.model.item_ids)), history.items)
    state = replace(state, eligible=state.model.create_eligible_items(mask))
    assert recommend_rows(state, history, top=20) == [[]]
    assert sorted(recommend_rows(state, history, top=20, repeats=True)[0]) == sorted(history.items)


def test_excluded_items_are_replaced_by_the_next_best(state, histories):
    [ranking] = recommend_rows(state, histories[:1], top=13)
    excluded_rows = frozenset({ranking[0], ranking[4], -1})
    expected = [row for row in ranking if row not in excluded_rows][:10]
    assert recommend_rows(state, histories[:1], excluded_rows=excluded_rows) == [expected]


@pytest.mark.parametrize(("per_group", "top", "expected_length"), [(2, 10, 10), (1, 10, 10), (1, 20, 12)])
def test_the_group_cap_holds_and_lists_are_refilled(
    state, histories, large_shop, per_group, top, expected_length
):
    for rows in recommend_rows(state, histories, per_group=per_group, top=top):
        assert len(set(rows)) == len(rows) == expected_length  # the catalogue has 12 groups
        assert max(Counter(large_shop.items[row].group for row in rows).values()) <= per_group


def test_items_without_a_group_are_not_capped(state, histories):
    products = {item_id: Item(item_id) for item_id in state.model.item_ids[::2]}
    state = replace(state, catalogue=StaticCatalogue(products))
    assert recommend_rows(state, histories, per_group=1) == recommend_rows(state, histories)


def test_topic_weights_of_one_are_neutral(state, histories):
    assert recommend_rows(state, histories, topic_weights={0: 1.0}) == recommend_rows(state, histories)


def test_a_topic_weight_shifts_the_list_toward_or_away_from_the_topic(state, histories):
    history = histories[:1]
    topic = int(infer_user_topics(state.model, history)[0].argmax())
    probabilities = get_topic_signal(state.model).first_chain_probabilities
    topic_shares = probabilities[:, topic] / probabilities.sum(axis=1)
    suppressed, neutral, boosted = (
        topic_shares[recommend_rows(state, history, topic_weights={topic: weight})].mean()
        for weight in (0, 1, 5)
    )
    assert suppressed < neutral <= boosted


def test_scores_are_descending_probabilities(state, histories):
    lists = recommend_items(state, histories, RankingRequest())
    assert lists.is_personalized.all()
    assert (np.diff(lists.scores) <= 0).all()
    assert (lists.scores > 0).all()
    assert (lists.scores.sum(axis=1) <= 1 + 1e-6).all()


def test_lists_do_not_depend_on_threads_or_concurrent_requests(state, histories):
    request = RankingRequest(categories=frozenset({"tea", "toys"}), per_group=3)
    with ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(recommend_items, state, histories, request, threads=thread_count)
            for thread_count in (1, 2, 1, 2)
        ]
    expected = recommend_items(state, histories, request).items
    for future in futures:
        np.testing.assert_array_equal(future.result().items, expected)


def build_theme_mask(state, theme):
    return np.array([get_theme(item_id) == theme for item_id in state.model.item_ids])


@pytest.fixture
def rule_sets(state):
    toys = build_theme_mask(state, "toys")
    tea = build_theme_mask(state, "tea")
    return [
        {},
        {"mask": ~tea, "excluded_rows": frozenset(range(0, 600, 7))},
        {"boosts": [Boost(toys, 3), Boost(tea, 0.1)], "promotions": [Promotion(tea, 2)]},
        {"per_group": 20, "diversity": 0.5, "interest_masks": [toys]},
        {"cart_rows": [3, 400]},
        {"item_scores": np.arange(len(toys)) % 50.0, "boosts": [Boost(toys, 2)]},
    ]


def test_pages_are_parts_of_one_ranking(state, histories, rule_sets):
    history = histories[:1]
    for rules in rule_sets:
        whole = recommend_items(state, history, RankingRequest(top=1000, **rules))
        rows = whole.items[whole.items >= 0]
        assert len(set(rows)) == len(rows) >= 240
        assert (np.diff(whole.scores[0, : len(rows)]) <= 0).all()
        for offset, top in [(0, 10), (10, 10), (35, 10), (190, 20)]:
            page = recommend_items(state, history, RankingRequest(top=top, offset=offset, **rules))
            np.testing.assert_array_equal(page.items, whole.items[:, offset : offset + top])
            np.testing.assert_array_equal(page.scores, whole.scores[:, offset : offset + top])


def test_a_mask_fills_the_list_with_every_match(state, histories):
    rng = np.random.default_rng(0)
    item_count = len(state.model.item_ids)
    for match_count in (0, 3, item_count - 100):
        mask = rng.permutation(item_count) < match_count
        for user, rows in enumerate(recommend_rows(state, histories[:3], mask=mask, top=1000)):
            assert set(rows) == set(np.flatnonzero(mask)) - set(histories[user : user + 1].items)


def test_a_boost_multiplies_scores_and_reaches_items_that_were_no_candidates(state, histories):
    history = histories[:1]
    plain = recommend_items(state, history, RankingRequest(top=1000))
    rows = plain.items[plain.items >= 0]
    is_last = np.arange(len(state.model.item_ids)) == rows[-1]
    assert recommend_rows(state, history, boosts=[Boost(is_last, 1e12)])[0][0] == rows[-1]
    assert recommend_rows(state, history, boosts=[Boost(~is_last, 0)])[0][0] == rows[-1]
    is_best = np.arange(len(state.model.item_ids)) == rows[0]
    boosted = recommend_items(state, history, RankingRequest(boosts=[Boost(is_best, 4)]))
    ratios = [lists.scores[0, 0] / lists.scores[0, 1] for lists in (plain, boosted)]
    assert ratios[1] == pytest.approx(4 * ratios[0], rel=1e-3)


@pytest.mark.parametrize(
    ("slots", "positions"), [(1, [1]), (3, [1, 4, 7]), (6, [0, 1, 3, 5, 6, 8]), (10, range(10))]
)
def test_a_promotion_takes_its_slots_in_each_ten_positions(state, histories, slots, positions):
    mask = np.arange(len(state.model.item_ids)) % 5 == 0
    lists = recommend_items(state, histories, RankingRequest(top=20, promotions=[Promotion(mask, slots)]))
    best_matches = recommend_rows(state, histories, mask=mask, top=20)
    for rows, is_promoted, expected in zip(lists.items, lists.is_promoted, best_matches, strict=True):
        assert np.flatnonzero(is_promoted).tolist() == [*positions, *(10 + index for index in positions)]
        assert len(set(rows)) == 20
        assert set(expected[: 2 * slots]) <= set(rows)


def test_a_promotion_without_matches_changes_nothing(state, histories):
    promotions = [Promotion(np.zeros(len(state.model.item_ids), bool), 5)]
    assert recommend_rows(state, histories, promotions=promotions) == recommend_rows(state, histories)


def test_diversity_keeps_the_best_item_and_spreads_out_similar_ones(state, histories):
    scores = np.zeros(len(state.model.item_ids))
    for best_score, theme in ((1000, "toys"), (100, "tea"), (10, "books")):
        scores[np.flatnonzero(build_theme_mask(state, theme))[:10]] = best_score - np.arange(10)
    lists = [
        recommend_rows(state, histories[:1], item_scores=scores, repeats=True, diversity=diversity)[0]
        for diversity in (0, 0.7)
    ]
    assert get_themes(state, [lists[0]]) == {"toys"}
    assert get_themes(state, [lists[1]]) >= {"toys", "tea", "books"}
    assert lists[1][0] == lists[0][0]


def test_the_similarity_kernel_matches_its_reference(state):
    tfidf = state.model.content.tfidf
    embeddings = get_buyer_embeddings(state.model)
    items = np.arange(0, 600, 9, dtype=np.int32)
    others = np.array([5, 300, 301], np.int32)
    cosines = np.maximum((tfidf[items] @ tfidf[others].T).toarray(), embeddings[items] @ embeddings[others].T)
    actual = _find_max_similarities(items, others, get_csr_arrays(tfidf), tfidf.shape[1], embeddings)
    np.testing.assert_allclose(actual, cosines.max(axis=1), atol=1e-5)


def test_a_purchase_may_repeat_only_up_to_the_cutoff(state, histories):
    history = histories[:1]
    mask = np.isin(np.arange(len(state.model.item_ids)), history.items)
    [rows] = recommend_rows(state, history, mask=mask, repeat_cutoff_time=history.times[3], top=20)
    assert sorted(rows) == sorted(history.items[:4])


def test_interests_shape_the_list_of_a_user_without_history(state, histories):
    no_history = histories[:1].filter_events(np.zeros(histories.lengths[0], bool))
    masks = [build_theme_mask(state, theme) for theme in ("toys", "tea")]
    assert get_themes(state, recommend_rows(state, no_history, interest_masks=masks)) == {"toys", "tea"}


def test_a_cart_leads_the_history(state, histories):
    history = histories[:1]
    other_theme = min({"toys", "tea"} - get_themes(state, [history.items]))
    cart_rows = np.flatnonzero(build_theme_mask(state, other_theme))[:2].tolist()
    [rows] = recommend_rows(state, history, cart_rows=cart_rows)
    assert build_theme_mask(state, other_theme)[rows].sum() >= 7
    assert set(rows).isdisjoint([*cart_rows, *history.items])
