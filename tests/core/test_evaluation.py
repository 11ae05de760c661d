"""Ranking metrics, the baselines, and a whole experiment."""

import msgspec
import numpy as np
import pytest

from hybridrec_core import Item, Options, Shop
from hybridrec_core.evaluation import baselines
from hybridrec_core.evaluation.experiment import ExperimentPlan, run_experiment
from hybridrec_core.numeric.arrays import CsrMatrix
from hybridrec_core.ranking import metrics
from synthetic import make_purchases, make_shop


def test_metrics_on_a_worked_example():
    gains = np.array([[0, 2, 0], [1, 0, 1]])
    relevant_counts = np.array([1, 4])
    expected_ndcg = [1 / np.log2(3), 1.5 / (1.5 + 1 / np.log2(3))]
    assert metrics.compute_ndcg(gains, relevant_counts) == pytest.approx(expected_ndcg)
    assert metrics.compute_recall(gains, relevant_counts).tolist() == [1, 0.5]
    assert metrics.compute_accuracy(gains).tolist() == [[0, 1, 1], [1, 1, 1]]
    utility, ideal_utility = metrics.compute_utility(gains, CsrMatrix(np.array([[2.0, 0, 0], [1, 2, 1]])))
    assert utility == pytest.approx([2 * 2**-0.25, 1 + 2**-0.5])
    assert ideal_utility == pytest.approx([2, 2 + 2**-0.25 + 2**-0.5])
    assert metrics.compute_entropy(np.array([3, 3, 5, 7])) == pytest.approx(1.5 * np.log(2))


def test_user_cf_is_weighted_by_pearson_correlation():
    shop = make_shop(make_purchases(20))
    counts = shop.purchase_matrix.toarray()
    correlations = np.corrcoef(counts) - np.eye(len(counts))
    np.testing.assert_allclose(baselines.fit_user_cf(shop)(np.arange(20)), correlations @ counts, atol=1e-4)


def test_naive_bayes_follows_equation_20():
    items = [Item("a", {"red": 2}), Item("b", {"blue": 1}), Item("c", {"red": 1, "blue": 1})]
    scores = baselines.fit_naive_bayes(Shop.of("u", "a", catalogue=items), Options())(np.array([0]))
    red_log_odds = np.log((3 / 4) / (2 / 5))
    blue_log_odds = np.log((1 / 4) / (3 / 5))
    assert scores[0] == pytest.approx([red_log_odds, blue_log_odds, red_log_odds + blue_log_odds])


@pytest.fixture(scope="module")
def results():
    """An experiment whose external lists are exactly the held-out purchases."""
    purchases = make_purchases()
    split_time = 1_708_000_000
    oracle_lists = {}
    for purchase in purchases:
        if purchase["timestamp"] > split_time:
            oracle_lists.setdefault(purchase["user"], []).append(purchase["item"])
    options = Options(tastes=8, sweeps=60)
    plan = ExperimentPlan(options=options, split_time=split_time, external_lists=oracle_lists)
    return run_experiment(make_shop(purchases), plan)


def test_a_perfect_list_scores_one_and_every_model_beats_the_unigram(results):
    warm = {result.method: result for result in results.warm}
    cold = {result.method: result for result in results.cold}
    assert list(warm) == ["hybrid", "relevance", "plsi", "LDA", "user CF", "unigram", "compared"]
    assert warm["compared"].ndcg.mean == 1
    assert warm["compared"].utility.mean == 100
    assert warm["hybrid"].ndcg_gain.mean == pytest.approx(warm["hybrid"].ndcg.mean - 1, abs=1e-4)
    for kind in ("hybrid", "relevance", "plsi"):
        assert warm[kind].ndcg.mean - warm[kind].ndcg.margin > 2 * warm["unigram"].ndcg.mean
        assert cold[kind].auc.mean > 0.8
        assert [(rates[0], rates[-1]) for rates in cold[kind].roc] == [(0, 1), (0, 1)]


def test_results_encode_with_the_public_field_names(results):
    encoded = msgspec.to_builtins(results)
    assert " ".join(encoded) == "users items purchases hidden asked top warm cold smoothings tastes"
    assert " ".join(encoded["warm"][0]) == "method ndcg recall utility accuracy coverage entropy gain"
    assert " ".join(encoded["cold"][0]) == "method auc ndcg roc"
    assert " ".join(encoded["cold"][0]["auc"]) == "mean margin"
