"""Complements: the items that share a basket with an item more often than their popularity explains.

An item's own baskets are few, so its companions' shares are smoothed twice: toward those of the items with
the most similar content, and these toward a prior of popular and similar items.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridrec_core.data.baskets import BasketStatistics
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.numeric.arrays import Array, grow_rows
from hybridrec_core.numeric.rounding import round_mantissas
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.ranking.model import DEFAULT_LIST_LENGTH, Model
from hybridrec_core.ranking.similar import compute_similarity_parts

CONTENT_NEIGHBORS = 20
PRIOR_TERM_GAIN = 17  # of the prior share, for an item with the same words
PRIOR_BUYER_GAIN = 3  # for one with the same buyers
PRIOR_WEIGHT = 60  # against the companion weight of the content neighbors
NEIGHBOR_WEIGHT = 45  # of their smoothed shares, against an item's own companion weight
DIRECT_PRIOR_WEIGHT = 25  # of the prior, likewise
# The fraction of a companion's expected share that is subtracted. It nears 1 as the expected weight of the
# pair passes DISCOUNT_PAIR_WEIGHT, since the item's own baskets then tell a complement from a staple.
MIN_DISCOUNT = 0.3
DISCOUNT_PAIR_WEIGHT = 2
MIN_EXCESS_FRACTION = 0.01  # of its share that an item keeps, whatever is subtracted
SALES_PSEUDO_SHARE = 0.1  # of the mean item's sales, added to every item's
TREND_PSEUDO_SALES = 0.4
BEST_SELLER_COUNT = 150
MAX_BEST_SELLER_LISTS = 20  # that one item may be in
BEST_SELLER_DEPTH = 100  # the complements of each that may replace a hub
PAIR_WEIGHT_MANTISSA_BITS = 5  # so that a snapshot compresses
HUB_FACTOR = 1e-3


class Complements(NamedTuple):
    """For one item, a value for every item."""

    scores: Array  # positive; comparable only with one another
    lifts: Array  # its estimated share of the item's baskets, over its share of all baskets


def score_complements(model: Model, item: int) -> Array:
    """Return a positive score for every item as a complement of the row `item`, itself included."""
    baskets = model.baskets
    scores, lifts = _estimate_complements(model, item)
    if item in baskets.best_sellers:
        scores[lifts < grow_rows(baskets.min_lifts, len(lifts))] *= HUB_FACTOR
    return np.asarray(scores / scores.sum())


def add_basket_statistics(model: Model, dataset: PartitionedShop) -> Model:
    """Return `model` with the basket statistics of `dataset`, to which it was fitted."""
    baskets = BasketStatistics.fit(dataset)
    pair_weights = round_mantissas(baskets.pair_weights, PAIR_WEIGHT_MANTISSA_BITS)
    model = replace(model, baskets=replace(baskets, pair_weights=pair_weights))
    return replace(model, baskets=limit_hubs(model))


def limit_hubs(model: Model) -> BasketStatistics:
    """Return `model.baskets` with the lifts that keep a staple out of most best sellers' complements.

    An item may be among the top complements of MAX_BEST_SELLER_LISTS best sellers: those for which its lift
    is highest. Each other list takes its next complement, until no item exceeds the limit.
    """
    baskets = model.baskets
    best_sellers = find_top_indices(baskets.sales, BEST_SELLER_COUNT).astype(np.int32)
    min_lifts = np.zeros(len(baskets.sales), np.float32)
    if len(best_sellers) <= MAX_BEST_SELLER_LISTS:
        return baskets
    ranked_items = []
    ranked_lifts = []
    for item in best_sellers.tolist():
        scores, lifts = _estimate_complements(model, item)
        scores[item] = 0
        top_items = find_top_indices(scores, min(BEST_SELLER_DEPTH, len(scores) - 1))
        ranked_items.append(top_items)
        ranked_lifts.append(lifts[top_items])
    items = np.array(ranked_items)
    lifts = np.array(ranked_lifts)
    while True:
        is_allowed = lifts >= min_lifts[items]
        is_listed = is_allowed & (is_allowed.cumsum(axis=1) <= DEFAULT_LIST_LENGTH)
        previous_lifts = min_lifts.copy()
        for hub in np.flatnonzero(np.bincount(items[is_listed]) > MAX_BEST_SELLER_LISTS):
            min_lifts[hub] = np.sort(lifts[is_listed & (items == hub)])[-MAX_BEST_SELLER_LISTS]
        if np.array_equal(min_lifts, previous_lifts):
            return replace(baskets, best_sellers=best_sellers, min_lifts=min_lifts)


def compute_sales_shares(sales: Array, item_count: int) -> Array:
    """Return the smoothed share in `sales` of each of `item_count` items: float32, positive."""
    shares = np.pad(sales / (sales.sum() + 1), (0, item_count - len(sales)))
    return np.asarray(shares + SALES_PSEUDO_SHARE / max(item_count, 1), np.float32)


def compute_trends(baskets: BasketStatistics, shares: Array) -> Array:
    """Return each item's recent sales over those that its long-term `shares` predict, shrunk toward 1."""
    recent_sales = grow_rows(baskets.recent_sales, len(shares))
    return np.asarray(
        (recent_sales + TREND_PSEUDO_SALES) / (shares * recent_sales.sum() + TREND_PSEUDO_SALES)
    )


def _estimate_complements(model: Model, item: int) -> Complements:
    """Estimate how much likelier every item is in a basket with the row `item` than in any basket."""
    baskets = model.baskets
    item_count = len(model.item_ids)
    shares = compute_sales_shares(baskets.sales, item_count)
    term_cosines, buyer_cosines, is_same_group = compute_similarity_parts(model, item)
    term_cosines[item] = 0
    term_weights = term_cosines * np.square(term_cosines)
    buyer_weights = buyer_cosines.clip(0) * np.square(buyer_cosines)
    prior = shares * (1 + PRIOR_TERM_GAIN * term_weights + PRIOR_BUYER_GAIN * buyer_weights + is_same_group)

    neighbor_weights = (term_weights * (1 + is_same_group))[: len(baskets.sales)]
    related_items = np.flatnonzero(neighbor_weights)
    neighbors = related_items[find_top_indices(neighbor_weights[related_items], CONTENT_NEIGHBORS)]
    neighbor_pairs, neighbor_total = _sum_pairs(baskets, neighbors, neighbor_weights[neighbors], item_count)
    neighbor_shares = (neighbor_pairs + PRIOR_WEIGHT * prior) / (neighbor_total + PRIOR_WEIGHT)

    anchor_rows = np.array([item] if item < len(baskets.sales) else [], int)
    anchor_pairs, anchor_total = _sum_pairs(
        baskets, anchor_rows, np.ones(len(anchor_rows), np.float32), item_count
    )
    estimates = anchor_pairs + NEIGHBOR_WEIGHT * neighbor_shares + DIRECT_PRIOR_WEIGHT * prior
    estimates /= anchor_total + NEIGHBOR_WEIGHT + DIRECT_PRIOR_WEIGHT

    expected_shares = shares / (1 - shares).clip(0.5)  # a staple is not its own companion
    expected_pairs = anchor_total * expected_shares
    discounts = 1 - (1 - MIN_DISCOUNT) / (1 + expected_pairs / DISCOUNT_PAIR_WEIGHT)
    excesses = np.maximum(estimates - discounts * expected_shares, MIN_EXCESS_FRACTION * estimates)
    # A log-linear model, fitted to held-out baskets of a gift shop and a grocer together.
    log_scores = (
        0.9 * np.log(excesses) + 0.75 * np.log(compute_trends(baskets, shares)) + 0.15 * np.log(shares)
    )
    return Complements(np.exp(log_scores + 1.4 * term_cosines + 0.6 * buyer_cosines), estimates / shares)


def _sum_pairs(
    baskets: BasketStatistics, rows: Array, weights: Array, item_count: int
) -> tuple[Array, float]:
    """Return the sums, with `weights`, of the pair weights and the companion weights of the items `rows`."""
    pair_weights = np.zeros(item_count, np.float32)
    matrix = baskets.pair_weights
    for row, weight in zip(rows.tolist(), weights.tolist(), strict=True):
        entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
        pair_weights[matrix.indices[entries]] += weight * matrix.data[entries]
    return pair_weights, float(weights @ baskets.companion_weights[rows])
