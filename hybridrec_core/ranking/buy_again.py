"""Scoring a user's own purchases by how due each is. Event times are epoch milliseconds.

The intervals between a user's purchases of an item are taken to be log-logistic. Their median and spread are
the user's own, shrunk toward the item's. The more regular they are, the more it matters when the last was.
"""

import numpy as np
from scipy.special import log_expit

from hybridrec_core.data.baskets import DEFAULT_INTERVAL_DAYS, RATE_PSEUDO_BUYERS, PurchaseSeries
from hybridrec_core.data.columns.timestamps import DAY_MS
from hybridrec_core.data.interactions import Histories
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.complements import compute_sales_shares, compute_trends
from hybridrec_core.ranking.model import Model

PSEUDO_INTERVALS = 0.5  # the weight of the item's interval, and of PRIOR_VARIANCE, against the user's own
PRIOR_VARIANCE = 0.8  # of the logarithm of an interval
REGULAR_VARIANCE = 0.15  # at which the due date has half of its weight
LOOKAHEAD_FRACTION = 0.25  # of an interval: an item is offered this much before it is due


def score_repurchases(model: Model, history: Histories, now_ms: float) -> Array:
    """Return a score for every item: positive if the one user of `history` has bought it, and otherwise 0."""
    series = PurchaseSeries.from_histories(history)
    items = series.items
    baskets = model.baskets
    item_log_intervals = _select_values(baskets.log_intervals, items, np.log(DEFAULT_INTERVAL_DAYS))
    counts = series.interval_counts
    log_intervals = (series.log_interval_sums + PSEUDO_INTERVALS * item_log_intervals) / (
        counts + PSEUDO_INTERVALS
    )
    square_deviations = series.log_interval_square_sums - series.log_interval_sums**2 / counts.clip(1)
    variances = (square_deviations + PSEUDO_INTERVALS * PRIOR_VARIANCE) / (
        (counts - 1).clip(0) + PSEUDO_INTERVALS
    )
    elapsed_days = (history.times.max(initial=now_ms) - series.last_times) / DAY_MS
    elapsed_intervals = elapsed_days / np.exp(log_intervals)
    shapes = np.pi / np.sqrt(3 * variances)
    log_due_probabilities = log_expit(shapes * np.log(elapsed_intervals + LOOKAHEAD_FRACTION))
    regularities = 1 / (1 + variances / REGULAR_VARIANCE)

    item_count = len(model.item_ids)
    shares = compute_sales_shares(baskets.sales, item_count)
    repurchase_rates = _select_values(baskets.repurchase_rates, items, 1 / RATE_PSEUDO_BUYERS)
    # A log-linear model, fitted to held-out baskets of a gift shop and a grocer together.
    log_scores = (
        0.65 * np.log1p(counts)
        + 0.5 * np.log(repurchase_rates) / np.sqrt(1 + counts)
        + 1.2 * regularities * log_due_probabilities
        - 0.8 * np.log1p(elapsed_intervals)  # an item that is long overdue has probably been given up
        - 0.4 * log_intervals
        + 0.5 * np.log(compute_trends(baskets, shares)[items])
        + 0.15 * np.log(shares[items])
    )
    weights = np.exp((log_scores - log_scores.max(initial=-np.inf)).clip(-50))
    return np.bincount(items, weights / weights.sum(), item_count)


def _select_values(values: Array, rows: Array, default: float) -> Array:
    """Return `values[rows]`, with `default` for a row past the end."""
    return np.asarray(np.append(values, default)[np.minimum(rows, len(values))])
