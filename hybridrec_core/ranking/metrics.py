"""Ranking metrics. `gains` is (queries, ranks): the relevance gain of the item at each rank, or 0."""

import numpy as np

from hybridrec_core.data.splits import HoldoutSet
from hybridrec_core.numeric.arrays import Array, CsrMatrix, get_row_indices, normalize_l1
from hybridrec_core.ranking.model import Model
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.retrieval.candidates import select_first_candidates
from hybridrec_core.retrieval.filters import Exclusions
from hybridrec_core.signals.popularity import PopularitySignal

UTILITY_HALF_LIFE_RANK = 5  # γ: the rank at which an item is half as likely to be viewed as the first
VALIDATION_LIST_LENGTH = 10


def compute_ndcg(gains: Array, relevant_counts: Array) -> Array:
    """Return each query's NDCG with binary relevance, given its total number of relevant items."""
    discounts = 1 / np.log2(np.arange(gains.shape[1]) + 2)
    ideal_dcg = discounts.cumsum()[relevant_counts.clip(1, len(discounts)) - 1]
    return np.asarray((gains > 0) @ discounts / ideal_dcg)


def compute_recall(gains: Array, relevant_counts: Array) -> Array:
    """Return the fraction of each query's `relevant_counts` relevant items that its list holds."""
    return np.asarray((gains > 0).sum(axis=1) / relevant_counts.clip(1))


def compute_accuracy(gains: Array) -> Array:
    """Return (queries, ranks): whether any item up to each rank is relevant (Sumi et al., section 4.1)."""
    return np.maximum.accumulate(gains > 0, axis=1)


def compute_utility(gains: Array, ground_truth: CsrMatrix) -> tuple[Array, Array]:
    """Return each query's expected utility, and its maximum (Yoshii and Goto, equation 29).

    `ground_truth` is (queries, items), and holds the gain of every relevant item.
    """
    queries = get_row_indices(ground_truth.indptr)
    ideal_gains = ground_truth.data[np.lexsort((-ground_truth.data, queries))]
    ideal_positions = np.arange(len(ideal_gains)) - ground_truth.indptr[queries]
    ideal_utilities = ideal_gains * _compute_view_probabilities(ideal_positions)
    utilities = gains @ _compute_view_probabilities(np.arange(gains.shape[1]))
    return utilities, np.bincount(queries, ideal_utilities, len(gains))


def compute_entropy(first_items: Array) -> float:
    """Return the entropy in nats of the lists' `first_items`, ignoring -1 (Yoshii and Goto, equation 31).

    It is low when a few hub items are recommended to everyone.
    """
    _, counts = np.unique(first_items[first_items >= 0], return_counts=True)
    probabilities = normalize_l1(counts.astype(float))
    return float(-(probabilities * np.log(probabilities)).sum()) + 0.0  # turns -0.0 into 0.0


def rank_holdout(model: Model, holdout: HoldoutSet) -> Array:
    """Return (queries, 10): the list that `model` serves for each query of `holdout`."""
    state = ServingState.from_model(model, holdout.eligible)
    request = RankingRequest(top=VALIDATION_LIST_LENGTH, repeats=holdout.repeats, unseen=holdout.unseen)
    return recommend_items(state, holdout.inputs, request).items


def evaluate_ndcg(model: Model, holdout: HoldoutSet) -> Array:
    """Return the NDCG@10 of `model` on each query of `holdout`."""
    return compute_ndcg(holdout.get_gains(rank_holdout(model, holdout)), holdout.relevant_counts)


def is_popular_item(state: ServingState, item: int, top: int, excluded_rows: Array) -> bool:
    """Return whether the row `item` is among the `top` most popular eligible items not in `excluded_rows`."""
    items, _ = state.model.signals.get_signal(PopularitySignal).rank_items(state.eligible)
    exclusions = Exclusions(np.array([0, len(excluded_rows)]), excluded_rows)
    return item in select_first_candidates(items, state.eligible, exclusions, top)[0].tolist()


def _compute_view_probabilities(positions: Array) -> Array:
    """Return the probability that a user views each of the zero-based list `positions`."""
    return np.exp2(-positions / (UTILITY_HALF_LIFE_RANK - 1))
