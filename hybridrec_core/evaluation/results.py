"""The results of an evaluation. Their encoded field names are the public format of evaluation.json."""

import numpy as np
from msgspec import Struct, field

from hybridrec_core.numeric.arrays import Array

Z_SCORE_95 = 1.96


class Estimate(Struct):
    """A mean, and half the width of its 95% confidence interval."""

    mean: float
    margin: float


def estimate_mean(values: Array, weights: Array | None = None, scale: float = 1) -> Estimate:
    """Estimate the mean of the per-query `values` or, given `weights`, the ratio Σ values / Σ weights.

    The metric is at most 1, and the result is multiplied by `scale`. A few queries may happen to score alike,
    so the margin is at least the width of Wilson's interval for a sample without variance.
    """
    if weights is None:
        weights = np.ones(len(values))
    mean = values.sum() / weights.sum()
    standard_error = np.sqrt(((values - mean * weights) ** 2).sum()) / weights.sum()
    min_margin = Z_SCORE_95**2 / (len(values) + Z_SCORE_95**2)
    margin = max(Z_SCORE_95 * float(standard_error), min_margin)
    return Estimate(mean=round(scale * float(mean), 5), margin=round(scale * margin, 5))


class WarmMetrics(Struct, kw_only=True):
    """One method's metrics on items that have training purchases."""

    method: str
    ndcg: Estimate
    recall: Estimate
    utility: Estimate  # expected utility, as a percentage of the ideal
    accuracy: list[Estimate]  # the hit rate in the top 1, 2, and so on
    coverage: float  # the fraction of eligible items that are in any list
    entropy: float  # of the first-ranked items
    ndcg_gain: Estimate | None = field(default=None, name="gain")  # over the external lists, paired by user


class ColdMetrics(Struct, kw_only=True):
    """One method's metrics on items that have no training events."""

    method: str
    auc: Estimate
    ndcg: Estimate
    roc: tuple[list[float], list[float]]  # false positive rates, true positive rates


class EvaluationResults(Struct, kw_only=True):
    """Everything that one experiment measured."""

    user_count: int = field(name="users")
    item_count: int = field(name="items")
    event_count: int = field(name="purchases")
    holdout_description: str = field(name="hidden")
    query_count: int = field(name="asked")
    top: int  # the list length
    warm: list[WarmMetrics]
    cold: list[ColdMetrics]
    smoothings: list[WarmMetrics]  # continuous pLSI under each combination of smoothings
    by_topic_count: dict[int, list[WarmMetrics]] = field(name="tastes")


class ReplayStep(Struct, kw_only=True):
    """One step of a replay. Scores are by method, and empty if the step has no query for them."""

    time_ms: float  # of the last event that the step's models were trained on
    training: str  # of the served model: "full fit" or "refresh"
    query_count: int
    ndcg: dict[str, Estimate]
    new_item_query_count: int
    new_item_ndcg: dict[str, Estimate]  # counting only items that had no buyer when the replay began


class ReplayResults(Struct, kw_only=True):
    """NDCG@10 by method over all the queries of a replay, and for each step."""

    event_count: int  # replayed
    new_item_count: int  # the items that had no buyer when the replay began
    ndcg: dict[str, Estimate]
    new_item_ndcg: dict[str, Estimate]
    steps: list[ReplayStep]
