"""The response of `GET /v1/experiments`. The class names are public, as OpenAPI schema names."""

from typing import Literal

from msgspec import Struct

MetricName = Literal["conversion", "purchases", "revenue"]
METRIC_NAMES: tuple[MetricName, ...] = ("conversion", "purchases", "revenue")


class Estimate(Struct):
    """A mean for each user, and its confidence interval. The bounds are null without enough data."""

    mean: float
    low: float | None = None
    high: float | None = None


class Outcomes(Struct):
    """The share of users who bought, and a user's purchases and revenue, since their first request."""

    conversion: Estimate
    purchases: Estimate
    revenue: Estimate


class ArmResult(Outcomes):
    """One arm. `difference` is this arm minus the control, and null for the control itself."""

    arm: str
    scenario: str
    users: int
    expected_share: float
    difference: Outcomes | None


class ExperimentResult(Struct):
    """One experiment, whose first arm is the control.

    `winners` has, for each metric that has one, the arm that beats every other. `winner` is that arm if the
    metrics do not disagree. Both are empty under a sample ratio mismatch, which `warnings` then describes.
    """

    experiment: str
    arms: list[ArmResult]
    winner: str | None
    winners: dict[MetricName, str]
    sample_ratio_mismatch: bool
    warnings: list[str]


class Experiments(Struct):
    """Every configured experiment. Its intervals have this `confidence`, however often they are read."""

    experiments: list[ExperimentResult]
    confidence: float
