"""Confidence sequences, read daily in simulation. benchmarks/experiments.py is the long run."""

import numpy as np
import pytest
from scipy import stats

from hybridrec.domain.confidence import (
    ERROR_RATE,
    Sample,
    estimate_metric,
    has_sample_ratio_mismatch,
    summarize_arm,
)
from hybridrec.serve.experiments import build_result
from hybridrec.settings import Experiment

DAY_COUNT = 30


def simulate_results(seed, daily_user_counts, purchase_rates):
    """Return each day's result. An arm gains its `daily_user_counts`, and prices have no variance bound."""
    rng = np.random.default_rng(seed)
    split = dict(zip("abc", daily_user_counts, strict=False))
    experiment = Experiment(arms=dict.fromkeys(split, "external"), split=split)
    outcomes = {}
    for (arm, user_count), rate in zip(split.items(), purchase_rates, strict=True):
        purchase_counts = rng.poisson(rate, (DAY_COUNT, user_count))
        outcomes[arm] = (purchase_counts, purchase_counts * (1 + rng.pareto(1.5, purchase_counts.shape)))
    return [
        build_result(
            "test",
            experiment,
            {
                arm: summarize_arm(*(column[:day].ravel() for column in columns))
                for arm, columns in outcomes.items()
            },
        )
        for day in range(1, DAY_COUNT + 1)
    ]


@pytest.mark.parametrize("daily_user_counts", [(100, 100), (190, 10)])
def test_equal_arms_rarely_have_a_winner_and_their_intervals_hold_the_truth(daily_user_counts):
    runs = [simulate_results(seed, daily_user_counts, (0.2, 0.2)) for seed in range(60)]
    assert np.mean([any(result.winners for result in results) for results in runs]) <= ERROR_RATE
    for metric, expected in (("conversion", 1 - np.exp(-0.2)), ("purchases", 0.2)):
        estimates = [[getattr(result.arms[0], metric) for result in results] for results in runs]
        has_missed = [
            any(entry.low is not None and not entry.low <= expected <= entry.high for entry in run)
            for run in estimates
        ]
        assert np.mean(has_missed) <= 2 * ERROR_RATE


def test_a_lift_of_a_tenth_is_found():
    result = simulate_results(0, (2500, 2500), (0.15, 0.165))[-1]
    assert result.winner == result.winners["conversion"] == "b"
    assert result.arms[0].difference is None
    assert 0 < result.arms[1].difference.purchases.low < 0.015 < result.arms[1].difference.purchases.high


@pytest.mark.parametrize(("purchase_rates", "expected"), [((0.1, 0.3, 0.3), None), ((0.3, 0.1, 0.1), "a")])
def test_a_winner_beats_every_other_arm(purchase_rates, expected):
    assert simulate_results(0, (100, 100, 100), purchase_rates)[-1].winner == expected


def test_metrics_that_disagree_name_no_winner():
    purchase_counts = np.arange(1000) % 10
    samples = {
        "a": summarize_arm(purchase_counts < 2, (purchase_counts < 2) * 100.0),
        "b": summarize_arm(purchase_counts < 8, (purchase_counts < 8) * 1.0),
    }
    result = build_result("test", Experiment(arms=dict.fromkeys("ab", "external")), samples)
    assert result.winners == {"conversion": "b", "purchases": "b", "revenue": "a"}
    assert result.winner is None


def test_a_sample_ratio_mismatch_is_reported_in_place_of_a_winner():
    samples = {
        "a": summarize_arm(np.zeros(5400), np.zeros(5400)),
        "b": summarize_arm(np.ones(4600), np.ones(4600)),
    }
    result = build_result("test", Experiment(arms=dict.fromkeys("ab", "external")), samples)
    assert (result.sample_ratio_mismatch, result.winner, result.winners) == (True, None, {})
    assert "a has 54.0%, not 50.0%" in result.warnings[0]


def test_the_configured_split_is_no_mismatch_at_any_size():
    counts = np.random.default_rng(0).multinomial(50, [0.9, 0.1], 2000).cumsum(axis=0)
    assert not any(has_sample_ratio_mismatch(row, [0.9, 0.1]) for row in [[0, 0], *counts.tolist()])


@pytest.mark.parametrize(("buyer_count", "user_count"), [(0, 1), (1, 1), (0, 500), (3, 40), (5000, 10**7)])
def test_conversion_bounds_are_where_the_likelihood_ratio_reaches_its_threshold(buyer_count, user_count):
    estimate = estimate_metric("conversion", Sample(user_count, buyer_count, buyer_count / user_count, 0))
    assert (estimate.low == 0, estimate.high == 1) == (buyer_count == 0, buyer_count == user_count)
    for bound in {estimate.low, estimate.high} - {0, 1}:
        ratio = stats.binom.pmf(buyer_count, user_count, bound) / stats.betabinom.pmf(
            buyer_count, user_count, 1, 1
        )
        assert ratio == pytest.approx(ERROR_RATE, rel=1e-4)
