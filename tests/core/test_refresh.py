"""What a refresh renews, when a full fit is due instead, and the replay that measures both."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from hybridrec_core import Item, Options, Shop, fit
from hybridrec_core.errors import InvalidInputError
from hybridrec_core.evaluation import report
from hybridrec_core.evaluation.replay import STEP_COUNT, ReplayPlan, run_replay
from hybridrec_core.evaluation.results import estimate_mean
from hybridrec_core.ranking import mlp
from hybridrec_core.ranking.mlp import MlpRanker
from hybridrec_core.ranking.ranker import Objective, RankingExamples, WeightedExamples
from hybridrec_core.signals.popularity import ITEM_FEATURE_NAMES, SALES_DEADBAND, PopularitySignal
from hybridrec_core.training.schedule import DAY_SECONDS, is_full_fit_due
from small_rankers import use_small_rankers
from synthetic import make_purchases, make_shop

OPTIONS = Options(tastes=8, sweeps=9, threads=1)


def make_examples(true_weights, seed):
    """Return queries whose label is drawn from the softmax of a linear function of two features."""
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((2000, 10, 2), np.float32)
    utilities = features @ true_weights + rng.gumbel(size=features.shape[:2])
    labels = (utilities == utilities.max(axis=1, keepdims=True)).astype(np.float32)
    return RankingExamples(features=features, log_sampling_weights=0 * labels, labels=labels)


def test_a_ranker_update_follows_new_examples_as_far_as_they_weigh():
    prior = MlpRanker.from_linear_weights(("a", "b"), [0, 0])
    with use_small_rankers(300):
        ranker = prior.fit([WeightedExamples(make_examples([1, 0], seed=0), 1)])
    new_examples = make_examples([0, 1], seed=1)
    test_examples = make_examples([0, 1], seed=2)
    losses = [
        ranker.update(new_examples, weight).compute_losses(test_examples).mean() for weight in (0, 0.1, 3)
    ]
    assert losses[0] > losses[1] > losses[2]
    assert losses[0] - losses[1] < (losses[0] - losses[2]) / 2
    assert prior.update(new_examples, 1) is prior


def test_a_few_purchases_of_an_improbable_kind_of_item_raise_its_logit_only_slightly():
    examples = make_examples([1, 0], seed=0)
    is_unsold = (np.arange(10) == 0) & (examples.labels == 0)  # like dead stock, never purchased in training
    examples.features[:, :, 1] = is_unsold
    with use_small_rankers(300):
        ranker = MlpRanker.from_linear_weights(("a", "b"), [0, -20]).fit([WeightedExamples(examples, 1)])
    purchases = replace(examples[:12], labels=is_unsold[:12].astype(np.float32))
    features = np.float32([[0, 0], [0, 1]])  # of a sold and of an unsold item
    logit_changes = ranker.update(purchases, 0.04).predict_scores(features) - ranker.predict_scores(features)
    assert 0 < logit_changes[1] - logit_changes[0] < 1


def test_a_refresh_updates_the_ranker_only_on_later_events(large_shop):
    def get_weights(model):
        return model.rankers[Objective.NEW_ITEMS].weights

    times = large_shop.histories.times
    start_time, end_time = np.quantile(times, [0.05, 0.95])
    with use_small_rankers():
        previous = fit(large_shop.filter_events((start_time < times) & (times < end_time)), OPTIONS)
    backfilled = fit(large_shop.filter_events(times < end_time), OPTIONS, previous=previous)
    np.testing.assert_array_equal(get_weights(backfilled), get_weights(previous))
    advanced = fit(large_shop.filter_events(start_time < times), OPTIONS, previous=previous)
    assert advanced.drift > 0
    assert not np.array_equal(get_weights(advanced), get_weights(previous))
    assert previous.ndcg is not None
    assert advanced.ndcg is None  # the full fit's figure is not this model's


@pytest.mark.parametrize(("buyer_count", "is_followed"), [(1, False), (20, True)])
def test_a_refresh_follows_only_a_significant_change_in_sales(small_model, buyer_count, is_followed):
    def get_log_sales(model):
        features = model.signals.get_signal(PopularitySignal).item_features
        return features[model.item_rows["tea-0"], ITEM_FEATURE_NAMES.index("sales_long")]

    purchases = make_purchases(120)
    timestamp = purchases[-1]["timestamp"]
    purchases += [{"user": f"new{n}", "item": "tea-0", "timestamp": timestamp} for n in range(buyer_count)]
    shop = make_shop(purchases)
    model = fit(shop, OPTIONS, previous=small_model)
    assert model.drift > 0
    assert (get_log_sales(model) > get_log_sales(small_model)) == is_followed
    exact = get_log_sales(fit(shop, OPTIONS, previous=small_model, thorough=True))
    assert 0 < exact - get_log_sales(model) < 1.001 * SALES_DEADBAND / np.exp(exact / 2)


def test_refreshes_recompute_every_item_in_rotation(small_model):
    purchases = make_purchases(120)
    model = replace(small_model, recomputed_buyer_counts=small_model.buyer_counts * 1.01)
    recomputed_shares = []
    for user_count in (15, 30, 45):  # 2% of the events each
        late_purchases = [
            purchase | {"user": f"new{n}"} for n, purchase in enumerate(purchases[-user_count:])
        ]
        model = fit(make_shop([*purchases, *late_purchases]), OPTIONS, previous=model)
        recomputed_shares.append((model.recomputed_buyer_counts % 1 == 0).mean())
    assert model.drift > 0
    assert recomputed_shares[0] < recomputed_shares[1] < recomputed_shares[2] == 1


def test_a_refresh_appends_new_terms_and_groups(options):
    with use_small_rankers():
        previous = fit(make_shop(), options)
    new_item = Item("z", {"matcha": 1}, title="whisk", group="new maker")
    model = fit(make_shop(extra_items=[new_item]), options, previous=previous)
    assert model.drift > 0
    assert list(model.encoder.term_labels) == [*previous.encoder.term_labels, "matcha", "whisk"]
    assert model.content.tfidf[[-1]].nnz == 2
    extended = model.add_items([Item("z2", {"matcha": 1}, group="new maker")])
    assert extended.content.group_indices[-1] == extended.content.group_indices[-2] > 0


@pytest.mark.parametrize(
    ("elapsed_days", "drift", "duration_seconds", "expected"),
    [
        (0.5, 0.2, 10, False),
        (1, 0.05, 10, True),
        (1, 0.01, 10, False),
        (14, 0.01, 10, True),
        (100, 0, 10, False),
        (4, 0.2, 6 * 3600, False),
        (6, 0.2, 6 * 3600, True),
    ],
)
def test_full_fits_are_scheduled_by_time_drift_and_cost(
    small_model, elapsed_days, drift, duration_seconds, expected
):
    model = replace(
        small_model, drift=drift, full_fit_time_seconds=5, full_fit_duration_seconds=duration_seconds
    )
    assert is_full_fit_due(model, 5 + elapsed_days * DAY_SECONDS) == expected


def test_a_replay_shows_that_a_frozen_model_misses_new_items(monkeypatch):
    monkeypatch.setattr(MlpRanker, "fit", lambda ranker, *_, **__: ranker)  # eight trainings would be slow
    purchases = make_purchases(120)
    late_purchases = purchases[-80::2]
    purchases += [{**purchase, "item": "hit"} for purchase in late_purchases]
    shop = make_shop([purchase | {"timestamp": 1000 * purchase["timestamp"]} for purchase in purchases])
    results = run_replay(shop, ReplayPlan(options=OPTIONS))
    assert len(results.steps) == STEP_COUNT
    assert {step.training for step in results.steps} == {"full fit", "refresh"}
    first_step = results.steps[0].ndcg
    assert first_step["served"] == first_step["full fit"] == first_step["frozen"]
    document = report.build_replay_report(results)
    assert "All items: NDCG@10" in report.render_text(document)
    assert results.new_item_ndcg["served"].mean > results.new_item_ndcg["frozen"].mean
    assert report.render_html(document).count("<svg") == 2
    assert document.sections[0].rows[-1][2] == str(sum(step.query_count for step in results.steps))
    assert all(0 < step.new_item_query_count <= step.query_count for step in results.steps)
    for new_item_count, reason in [(0, "every item had a buyer"), (3, "no returning user bought")]:
        results = structs.replace(results, new_item_ndcg={}, new_item_count=new_item_count)
        assert f"New items are not scored: {reason}" in report.build_replay_report(results).summary


@pytest.mark.parametrize(("values", "expected_margin"), [([1], 0.79), ([0] * 5, 0.43), ([0, 1] * 50, 0.1)])
def test_a_small_sample_without_variance_has_a_wide_interval(values, expected_margin):
    assert estimate_mean(np.array(values)).margin == pytest.approx(expected_margin, abs=0.005)


def test_a_full_fits_ndcg_is_at_chance_on_random_purchases(monkeypatch):
    monkeypatch.setattr(mlp, "QUERIES_PER_EPOCH", 1)  # so that the ranker memorizes its queries
    rng = np.random.default_rng(0)
    shop = Shop.of(rng.integers(150, size=1500), rng.integers(100, size=1500), times=np.arange(1500))
    with use_small_rankers(300):
        assert fit(shop, OPTIONS, repeats=False, unseen=False).ndcg < 0.12  # random lists score about 0.06


def test_a_replay_without_returning_users_is_an_error():
    with pytest.raises(InvalidInputError, match="nothing to replay"):
        run_replay(Shop.of("abc", "xyz"), ReplayPlan(options=OPTIONS))
