"""Anytime-valid statistics: bounds that hold at every sample size at once, however often they are read.

- A mean has the asymptotic normal-mixture confidence sequence of Waudby-Smith, Arbour, Sinha, Kennedy and
  Ramdas, "Time-uniform central limit theory and asymptotic confidence sequences".
- A proportion has Robbins's exact beta-binomial mixture.
- The arms' sizes have the Dirichlet-multinomial test of Lindon and Malek, "Anytime-valid inference for
  multinomial count data".
"""

import math
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import NamedTuple, Self

lazy from scipy.optimize import brentq

from hybridrec.domain.experiments import METRIC_NAMES, Estimate, MetricName
from hybridrec_core.numeric.arrays import Array

ERROR_RATE = 0.05  # of one arm's interval; and of all the differences of an experiment together
MISMATCH_ERROR_RATE = 0.001
TUNED_USER_COUNT = 1000  # in an arm: the sample size at which a sequence is tightest
MISMATCH_PRIOR_USERS = 100  # the concentration of the Dirichlet prior about the configured split
# Below these counts the central limit theorem says too little, and a mean has no interval.
MIN_USERS = 20
MIN_NONZERO_VALUES = 10


class Sample(NamedTuple):
    """The summary of one metric's values, of which each user of an arm has one."""

    size: int
    nonzero_count: int
    mean: float
    variance: float

    @classmethod
    def from_values(cls, values: Array) -> Self:
        """Summarize `values`, which may be empty."""
        return cls(
            size=len(values),
            nonzero_count=int((values != 0).sum()),
            mean=float(values.mean()) if len(values) else 0.0,
            variance=float(values.var(ddof=1)) if len(values) > 1 else 0.0,
        )


type ArmSamples = Mapping[MetricName, Sample]


def summarize_arm(purchase_counts: Array, revenues: Array) -> ArmSamples:
    """Return each metric's sample, from one purchase count and one revenue for each user of an arm."""
    return {
        "conversion": Sample.from_values(purchase_counts > 0),
        "purchases": Sample.from_values(purchase_counts),
        "revenue": Sample.from_values(revenues),
    }


def estimate_metric(metric: MetricName, sample: Sample) -> Estimate:
    """Return the mean of one arm's `sample`, with its interval at ERROR_RATE."""
    if metric == "conversion" and sample.size:
        return _estimate_proportion(sample.nonzero_count, sample.size)
    if sample.size < MIN_USERS or sample.nonzero_count < MIN_NONZERO_VALUES:
        return Estimate(sample.mean)
    radius = math.sqrt(sample.variance / sample.size) * _compute_multiplier(sample.size, ERROR_RATE)
    return Estimate(sample.mean, max(sample.mean - radius, 0), sample.mean + radius)


def estimate_difference(sample: Sample, control: Sample, arm_count: int) -> Estimate:
    """Return the mean of `sample` minus that of `control`.

    ERROR_RATE is divided among every metric and every pair of an experiment's `arm_count` arms.
    """
    difference = sample.mean - control.mean
    if (
        min(sample.size, control.size) < MIN_USERS
        or sample.nonzero_count + control.nonzero_count < MIN_NONZERO_VALUES
    ):
        return Estimate(difference)
    # An arm that has yet to see a rare large value underestimates its variance, hence the pooled minimum.
    pooled_variance = (sample.size * sample.variance + control.size * control.variance) / (
        sample.size + control.size
    )
    variance = sum(max(arm.variance, pooled_variance) / arm.size for arm in (sample, control))
    effective_size = 2 / (1 / sample.size + 1 / control.size)
    error_rate = ERROR_RATE / (len(METRIC_NAMES) * math.comb(arm_count, 2))
    radius = math.sqrt(variance) * _compute_multiplier(effective_size, error_rate)
    return Estimate(difference, difference - radius, difference + radius)


def clip_estimate(estimate: Estimate, minimum: float, maximum: float) -> Estimate:
    """Return `estimate` with its interval, if it has one, cut to the possible range."""
    if estimate.low is None or estimate.high is None:
        return estimate
    return Estimate(estimate.mean, max(estimate.low, minimum), min(estimate.high, maximum))


def find_winners(arms: Mapping[str, ArmSamples]) -> dict[MetricName, str]:
    """Return, for each metric that has one, the arm whose difference from every other arm is above zero."""
    winners: dict[MetricName, str] = {}
    for metric in METRIC_NAMES:
        unbeaten_arms = set(arms)
        for arm, other_arm in permutations(arms, 2):
            low = estimate_difference(arms[arm][metric], arms[other_arm][metric], len(arms)).low
            if low is None or low <= 0:
                unbeaten_arms.discard(arm)
        if unbeaten_arms:
            (winners[metric],) = unbeaten_arms
    return winners


def has_sample_ratio_mismatch(user_counts: Sequence[int], shares: Sequence[float]) -> bool:
    """Return whether the arms' `user_counts` refute their expected `shares`, at MISMATCH_ERROR_RATE."""
    log_ratio = math.lgamma(MISMATCH_PRIOR_USERS) - math.lgamma(MISMATCH_PRIOR_USERS + sum(user_counts))
    for user_count, share in zip(user_counts, shares, strict=True):
        prior_count = MISMATCH_PRIOR_USERS * share
        log_ratio += (
            math.lgamma(prior_count + user_count) - math.lgamma(prior_count) - user_count * math.log(share)
        )
    return log_ratio > -math.log(MISMATCH_ERROR_RATE)


def _compute_multiplier(size: float, error_rate: float) -> float:
    """Return how many standard errors the normal-mixture sequence spans on each side, at `size` users."""
    log_term = -2 * math.log(error_rate)
    scaled_size = size / TUNED_USER_COUNT * (log_term + math.log1p(log_term))
    return math.sqrt((1 + 1 / scaled_size) * (math.log1p(scaled_size) + log_term))


def _estimate_proportion(success_count: int, size: int) -> Estimate:
    """Return the proportions whose likelihood is at least ERROR_RATE times that of a uniform mixture."""

    def find_lower_bound(successes: int, failures: int) -> float:
        log_mixture = math.lgamma(successes + 1) + math.lgamma(failures + 1) - math.lgamma(size + 2)

        def compute_margin(proportion: float) -> float:
            log_likelihood = successes * math.log(proportion) + failures * math.log1p(-proportion)
            return log_likelihood - log_mixture - math.log(ERROR_RATE)

        return float(brentq(compute_margin, 1e-300, min(successes / size, 1 - 1e-15))) if successes else 0.0

    failure_count = size - success_count
    return Estimate(
        mean=success_count / size,
        low=find_lower_bound(success_count, failure_count),
        high=1 - find_lower_bound(failure_count, success_count),
    )
