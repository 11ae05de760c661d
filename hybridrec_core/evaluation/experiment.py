"""An offline experiment: the models and the baselines, evaluated on the same test splits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, product
from typing import get_args

import numpy as np

from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.splits import (
    EvaluationSplit,
    split_by_time,
    split_cold_items,
    split_last_purchase,
    split_random_folds,
)
from hybridrec_core.evaluation import baselines
from hybridrec_core.evaluation.methods import (
    Method,
    make_baseline_method,
    make_external_method,
    make_model_method,
)
from hybridrec_core.evaluation.results import ColdMetrics, EvaluationResults, WarmMetrics, estimate_mean
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.options import ModelKind, Options, Smoothing
from hybridrec_core.ranking import metrics
from hybridrec_core.signals.context import ProgressCallback

UTILITY_RANK_COUNT = 50  # over which expected utility is summed; the last has a weight of 0.0002
MAX_ROC_POINTS = 101


@dataclass(frozen=True, kw_only=True)
class ExperimentPlan:
    """What to evaluate. Without `fold_count` or `split_time`, each user's last purchase is held out."""

    options: Options  # every model kind is evaluated, unless `options.model` was set explicitly
    top: int = 10  # the list length
    repeats: bool = False  # whether a user's own purchases may be recommended
    split_time: float | None = None  # hold out every event after it; in the unit of the shop's times
    fold_count: int | None = None  # cross-validate over random folds; overrides `split_time`
    external_lists: Mapping[str, Sequence[str]] | None = None  # another system's item ids, by user id
    compare_smoothings: bool = False  # also evaluate continuous pLSI under each combination of smoothings
    topic_counts: Sequence[int] = ()  # also evaluate the models with each of these numbers of topics


def run_experiment(
    shop: Shop, plan: ExperimentPlan, progress: ProgressCallback = lambda _: None
) -> EvaluationResults:
    """Fit and evaluate every method of `plan` on `shop`, passing each one's name to `progress` first.

    Raises InvalidInputError if a split leaves no user with both a history and a held-out purchase.
    """
    options = plan.options
    rng = np.random.default_rng(options.seed)
    splits, holdout_description = _create_splits(shop, plan, rng)
    external_method = None if plan.external_lists is None else make_external_method(plan.external_lists)

    def evaluate_methods(methods: Mapping[str, Method]) -> list[WarmMetrics]:
        results = []
        for name, method in methods.items():
            progress(name)
            results.append(_evaluate_warm(name, method, splits, plan.top, external_method))
        return results

    warm_methods = _make_warm_model_methods(options, options.tastes)
    warm_methods["user CF"] = make_baseline_method(baselines.fit_user_cf)
    warm_methods["unigram"] = make_baseline_method(baselines.fit_unigram)
    if external_method:
        warm_methods["compared"] = external_method
    return EvaluationResults(
        user_count=len(shop.users),
        item_count=len(shop.items),
        event_count=len(shop.histories.items),
        holdout_description=holdout_description,
        query_count=sum(len(split.holdout) for split in splits),
        top=plan.top,
        warm=evaluate_methods(warm_methods),
        cold=_evaluate_cold_start(shop, plan, rng, progress),
        smoothings=evaluate_methods(_make_smoothing_methods(options)) if plan.compare_smoothings else [],
        by_topic_count={
            topic_count: evaluate_methods(_make_warm_model_methods(options, topic_count))
            for topic_count in plan.topic_counts
        },
    )


def _create_splits(
    shop: Shop, plan: ExperimentPlan, rng: np.random.Generator
) -> tuple[list[EvaluationSplit], str]:
    """Return the test splits of `plan`, and the report's description of what they hold out."""
    if plan.fold_count:
        return split_random_folds(shop, plan.fold_count, rng), f"each of {plan.fold_count} random folds"
    if plan.split_time is not None:
        return [split_by_time(shop, plan.split_time, plan.repeats, rng)], "everything after the split"
    return [split_last_purchase(shop, plan.repeats, rng)], "each user's last purchase"


def _make_model_methods(options: Options) -> dict[str, Method]:
    """Return a method for each model kind, or only for `options.model` if that was set explicitly."""
    kinds = [options.model] if "model" in options.model_fields_set else get_args(ModelKind)
    return {kind: make_model_method(options.model_copy(update={"model": kind})) for kind in kinds}


def _make_warm_model_methods(options: Options, topic_count: int) -> dict[str, Method]:
    """Return the methods of `_make_model_methods` and the LDA baseline, all with `topic_count` topics."""
    options = options.model_copy(update={"tastes": topic_count})
    lda = make_model_method(options.model_copy(update={"model": "relevance"}), use_content=False)
    return _make_model_methods(options) | {"LDA": lda}


def _make_smoothing_methods(options: Options) -> dict[str, Method]:
    """Return continuous pLSI under each combination of smoothings (Yoshii and Goto, table 2).

    It is fitted by the paper's plain EM, except for what `options` sets explicitly.
    """
    base_options = {"tempering": 1.0, "feature_power": 1.0} | options.model_dump(exclude_unset=True)
    names = get_args(Smoothing)
    methods = {}
    for flags in product((False, True), repeat=len(names)):
        smoothing = list(compress(names, reversed(flags)))
        plsi_options = Options.model_validate(base_options | {"model": "plsi", "smoothing": smoothing})
        methods[" + ".join(smoothing) or "none"] = make_model_method(plsi_options)
    return methods


def _evaluate_warm(
    name: str, method: Method, splits: list[EvaluationSplit], top: int, external_method: Method | None
) -> WarmMetrics:
    """Return the metrics of the first `top` items from `method`, over the queries of all `splits`."""
    reference_method = None if method is external_method else external_method
    query_metrics: dict[str, list[Array]] = defaultdict(list)
    coverages = []
    entropies = []
    for split in splits:
        holdout = split.holdout
        ranked_items = method(split, max(top, UTILITY_RANK_COUNT))
        gains = holdout.get_gains(ranked_items)
        utility, ideal_utility = metrics.compute_utility(gains, holdout.ground_truth)
        query_metrics["ndcg"].append(metrics.compute_ndcg(gains[:, :top], holdout.relevant_counts))
        query_metrics["recall"].append(metrics.compute_recall(gains[:, :top], holdout.relevant_counts))
        query_metrics["utility"].append(utility)
        query_metrics["ideal_utility"].append(ideal_utility)
        query_metrics["hits"].append(metrics.compute_accuracy(gains[:, :top]))
        if reference_method:
            reference_gains = holdout.get_gains(reference_method(split, top))
            query_metrics["reference_ndcg"].append(
                metrics.compute_ndcg(reference_gains, holdout.relevant_counts)
            )
        coverages.append(len(np.setdiff1d(ranked_items[:, :top], [-1])) / holdout.eligible.sum())
        entropies.append(metrics.compute_entropy(ranked_items[:, 0]))
    values = {metric: np.concatenate(arrays, dtype=np.float64) for metric, arrays in query_metrics.items()}
    return WarmMetrics(
        method=name,
        ndcg=estimate_mean(values["ndcg"]),
        recall=estimate_mean(values["recall"]),
        utility=estimate_mean(values["utility"], weights=values["ideal_utility"], scale=100),
        accuracy=[estimate_mean(hits) for hits in values["hits"].T],
        coverage=round(float(np.mean(coverages)), 4),
        entropy=round(float(np.mean(entropies)), 3),
        ndcg_gain=estimate_mean(values["ndcg"] - values["reference_ndcg"]) if reference_method else None,
    )


def _evaluate_cold_start(
    shop: Shop, plan: ExperimentPlan, rng: np.random.Generator, progress: ProgressCallback
) -> list[ColdMetrics]:
    """Evaluate the models and naive Bayes on a cold-item split; nothing if too few items have content."""
    split = split_cold_items(shop, rng)
    if split is None:
        return []
    methods = _make_model_methods(plan.options)
    methods["naive Bayes"] = make_baseline_method(partial(baselines.fit_naive_bayes, options=plan.options))
    results = []
    for name, method in methods.items():
        progress(f"{name}, cold items")
        results.append(_evaluate_cold(name, method, split, plan.top))
    return results


def _evaluate_cold(name: str, method: Method, split: EvaluationSplit, top: int) -> ColdMetrics:
    """Return the metrics of `method` when each query ranks all cold items (Sumi et al., section 4.1)."""
    item_count = int(split.holdout.eligible.sum())
    relevant_counts = split.holdout.relevant_counts
    is_relevant = split.holdout.get_gains(method(split, item_count)) > 0
    inversion_counts = ((~is_relevant).cumsum(axis=1) * is_relevant).sum(axis=1)
    pair_counts = relevant_counts * (item_count - relevant_counts)
    cutoffs = np.unique(np.linspace(0, item_count, MAX_ROC_POINTS).astype(int))
    return ColdMetrics(
        method=name,
        auc=estimate_mean(1 - inversion_counts / pair_counts.clip(1)),
        ndcg=estimate_mean(metrics.compute_ndcg(is_relevant[:, :top], relevant_counts)),
        roc=(
            _compute_cumulative_rates(~is_relevant, cutoffs),
            _compute_cumulative_rates(is_relevant, cutoffs),
        ),
    )


def _compute_cumulative_rates(mask: Array, cutoffs: Array) -> list[float]:
    """Return the fraction of the true entries of `mask` (queries × ranks) within each of `cutoffs`."""
    rates = np.append(0, mask.sum(axis=0).cumsum() / max(int(mask.sum()), 1))
    return list(rates[cutoffs].round(4).tolist())
