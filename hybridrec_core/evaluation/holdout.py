"""Evaluating one fitted model against purchases that it has not seen."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from hybridrec_core.data.dataset import Shop, check_shop
from hybridrec_core.data.splits import HoldoutSet
from hybridrec_core.errors import InvalidInputError
from hybridrec_core.evaluation.results import Estimate, estimate_mean
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking import metrics
from hybridrec_core.ranking.batch import (
    align_shop,
    get_item_rows,
    map_item_rows,
    rank_histories,
    select_items,
)
from hybridrec_core.ranking.model import DEFAULT_LIST_LENGTH, Model
from hybridrec_core.ranking.pipeline import RankingRequest


class ModelMetrics(Struct, frozen=True, kw_only=True):
    """The result of `evaluate_model`. Each estimate is a mean over users, with its 95% margin."""

    user_count: int  # who have both a history and a held-out purchase that a list may hold
    ndcg: Estimate
    recall: Estimate
    hit_rate: Estimate  # the fraction of lists that hold a held-out purchase
    coverage: float  # the fraction of the items that may be recommended which are in any list


def evaluate_model(
    model: Model,
    shop: Shop,
    holdout: Shop,
    top: int = DEFAULT_LIST_LENGTH,
    *,
    only: Iterable[object] | None = None,
    repeats: bool = False,
    unseen: bool = False,
    threads: int = 1,
) -> ModelMetrics:
    """Score the lists that `recommend` gives the users of `shop` against their purchases in `holdout`.

    Users and items are matched by id. A held-out purchase counts only if a list may hold its item. With
    `unseen`, any positive event counts. The other arguments are those of `recommend`.

    Raises:
        InvalidInputError: No user has both a history and such a purchase, or as `recommend` does.
    """
    check_shop(holdout, "holdout")
    model, histories, is_offered = align_shop(model, shop)
    user_indices = {user: index for index, user in enumerate(shop.users)}
    input_users = np.array([user_indices.get(user, -1) for user in holdout.users], np.int64)
    targets = holdout.histories[np.flatnonzero(input_users >= 0)]
    queries = HoldoutSet(
        inputs=histories[input_users[input_users >= 0]],
        targets=map_item_rows(targets, get_item_rows(model, holdout)),
        eligible=select_items(model, only, is_offered),
        repeats=repeats,
        unseen=unseen,
    ).select_scorable()
    if not len(queries):
        raise InvalidInputError(
            "nothing to evaluate: no user has both a history in shop and a purchase to predict in holdout"
        )
    request = RankingRequest(top=top, repeats=repeats, unseen=unseen)
    lists = rank_histories(model, queries.inputs, queries.eligible, request, threads)
    return _compute_metrics(queries, lists.items)


def _compute_metrics(queries: HoldoutSet, ranked_items: Array) -> ModelMetrics:
    """Return the metrics of `ranked_items`: (queries, top) item rows, padded with -1."""
    gains = queries.get_gains(ranked_items)
    return ModelMetrics(
        user_count=len(queries),
        ndcg=estimate_mean(metrics.compute_ndcg(gains, queries.relevant_counts)),
        recall=estimate_mean(metrics.compute_recall(gains, queries.relevant_counts)),
        hit_rate=estimate_mean((gains > 0).any(axis=1)),
        coverage=round(len(np.setdiff1d(ranked_items, [-1])) / int(queries.eligible.sum()), 4),
    )
