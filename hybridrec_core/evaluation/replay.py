"""Replaying a dataset in time order through the training schedule, to measure what a deployment serves."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.splits import MAX_TEST_USERS, HoldoutSet
from hybridrec_core.errors import InvalidInputError
from hybridrec_core.evaluation.results import Estimate, ReplayResults, ReplayStep, estimate_mean
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.options import Options
from hybridrec_core.ranking.metrics import compute_ndcg, rank_holdout
from hybridrec_core.ranking.model import Model
from hybridrec_core.signals.context import ProgressCallback
from hybridrec_core.training.exploration import ExplorationPolicy
from hybridrec_core.training.fit import fit
from hybridrec_core.training.schedule import is_full_fit_due

REPLAYED_FRACTION = 0.16  # the latest events
STEP_COUNT = 8

type ScoresByMethod = dict[str, Array]  # NDCG@10 of each query


@dataclass(frozen=True, kw_only=True)
class ReplayPlan:
    """How to train, and which lists to score. The fields are as for `fit`."""

    options: Options
    repeats: bool = False
    unseen: bool = False
    exploration: ExplorationPolicy = ExplorationPolicy()  # noqa: RUF009 (it is immutable)


def run_replay(shop: Shop, plan: ReplayPlan, progress: ProgressCallback = lambda _: None) -> ReplayResults:
    """Score three models on each step of the latest events of `shop`, whose times are epoch milliseconds.

    `served` is trained after each step as a deployment's trainer would, with event time as its clock.
    `full fit` is fitted from scratch after each step, and `frozen` only before the first.

    Raises InvalidInputError if no step has a scorable query.
    """
    fit_model = partial(
        fit,
        options=plan.options,
        repeats=plan.repeats,
        unseen=plan.unseen,
        exploration=plan.exploration,
        progress=progress,
    )
    times = shop.histories.times
    quantiles = np.linspace(1 - REPLAYED_FRACTION, 1, STEP_COUNT + 1)
    boundaries = np.unique(np.quantile(times, quantiles, method="lower")).tolist()
    is_new_item = shop.filter_events(times <= boundaries[0]).buyer_counts == 0
    models: dict[str, Model] = {}
    steps = []
    all_scores = []
    new_item_scores = []
    for start_ms, end_ms in pairwise(boundaries):
        train = shop.filter_events(times <= start_ms)
        full_fit = fit_model(train, previous=models.get("full fit"), full=True)
        served = models.get("served")
        is_refresh = False
        if served and not is_full_fit_due(served, start_ms / 1000):
            served = fit_model(train, previous=served)
            is_refresh = served.drift > 0
        if not (served and is_refresh):
            served = replace(full_fit, full_fit_time_seconds=start_ms / 1000)
        models = {"served": served, "full fit": full_fit, "frozen": models.get("frozen", full_fit)}

        holdout = _build_step_holdout(shop, train, start_ms, end_ms, plan)
        lists = {method: rank_holdout(model, holdout) for method, model in models.items()}
        all_scores.append(_score_lists(lists, holdout))
        new_item_scores.append(_score_lists(lists, replace(holdout, eligible=holdout.eligible & is_new_item)))
        steps.append(
            ReplayStep(
                time_ms=start_ms,
                training="refresh" if is_refresh else "full fit",
                query_count=len(all_scores[-1].get("served", ())),
                ndcg=_estimate_means(all_scores[-1:]),
                new_item_query_count=len(new_item_scores[-1].get("served", ())),
                new_item_ndcg=_estimate_means(new_item_scores[-1:]),
            )
        )
    if not any(all_scores):
        raise InvalidInputError("nothing to replay: no user has both earlier events and a later purchase")
    return ReplayResults(
        event_count=int((times > boundaries[0]).sum()),
        new_item_count=int(is_new_item.sum()),
        ndcg=_estimate_means(all_scores),
        new_item_ndcg=_estimate_means(new_item_scores),
        steps=steps,
    )


def _build_step_holdout(
    shop: Shop, train: Shop, start_ms: float, end_ms: float, plan: ReplayPlan
) -> HoldoutSet:
    """Return a query for each user of `train` who has a relevant event in the step (`start_ms`, `end_ms`]."""
    times = shop.histories.times
    is_launched = np.ones(len(shop.items), bool)
    if shop.launch_times is not None:
        is_launched = ~(shop.launch_times > end_ms)
    targets = shop.histories.filter_events((start_ms < times) & (times <= end_ms))
    holdout = HoldoutSet(train.histories, targets, is_launched, plan.repeats, plan.unseen)
    queries = np.random.default_rng(plan.options.seed).permutation(holdout.find_scorable_queries())
    return holdout.take_queries(queries[:MAX_TEST_USERS])


def _score_lists(lists: Mapping[str, Array], holdout: HoldoutSet) -> ScoresByMethod:
    """Score each method's `lists` on the queries of `holdout` that have a relevant item, if any do."""
    queries = holdout.find_scorable_queries()
    if not len(queries):
        return {}
    return {
        method: compute_ndcg(holdout.get_gains(items), holdout.relevant_counts)[queries]
        for method, items in lists.items()
    }


def _estimate_means(steps: list[ScoresByMethod]) -> dict[str, Estimate]:
    """Return each method's mean over all the queries of `steps`."""
    scores_by_method = defaultdict(list)
    for step in steps:
        for method, scores in step.items():
            scores_by_method[method].append(scores)
    return {method: estimate_mean(np.concatenate(scores)) for method, scores in scores_by_method.items()}
