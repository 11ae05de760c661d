"""What users buy together, and how soon they buy an item again. Event times are epoch milliseconds."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from hybridrec_core.data.columns.timestamps import DAY_MS
from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.interactions import Histories, encode_pairs
from hybridrec_core.data.partitioned import EventClock, PartitionedShop
from hybridrec_core.numeric.arrays import (
    Array,
    CsrArrays,
    CsrMatrix,
    build_csr_matrix,
    get_csr_arrays,
    stack_rows,
)
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.topk import replace_heap_root

MAX_BASKET_GAP_MS = 10_000  # between the lines of one order, which may be stamped one by one
MAX_BASKET_ITEMS = 200  # a larger basket gives no pairs
MAX_USER_BASKETS = 25  # that count for a pair, so that one user cannot make it common
MAX_COMPANIONS = 48  # per item
HALF_LIFE_FRACTION = 0.5  # of all events; see `EventClock`
RECENT_HALF_LIFE_FRACTION = 0.03
MIN_INTERVAL_DAYS = 0.5  # a purchase sooner after the last adds to the same supply
DEFAULT_INTERVAL_DAYS = 30  # in a shop without a repurchase
INTERVAL_PSEUDO_BUYERS = 3  # the weight of the shop's mean interval in an item's
RATE_PSEUDO_BUYERS = 5  # of whom one has bought the item again


def _create_empty_array() -> Array:
    return np.zeros(0, np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class BasketStatistics:
    """Purchase statistics by item row. Items that were added after the training have no entry.

    A basket's weight decays with its age, and falls with its size. All values are float32 unless noted.
    """

    # (items, items): for each item's strongest companions, the weight of the baskets that hold both.
    pair_weights: CsrMatrix = field(default_factory=lambda: CsrMatrix((0, 0), dtype=np.float32))
    companion_weights: Array = field(default_factory=_create_empty_array)  # its row sums before pruning
    sales: Array = field(default_factory=_create_empty_array)  # the decayed number of baskets
    recent_sales: Array = field(default_factory=_create_empty_array)  # decayed faster
    log_intervals: Array = field(default_factory=_create_empty_array)  # the typical log of days to repurchase
    repurchase_rates: Array = field(default_factory=_create_empty_array)  # the share of buyers who repurchase
    first_sale_times: Array = field(default_factory=_create_empty_array)  # float64; inf without a sale
    # See `limit_hubs`: int32 rows, and the lift that each item needs as a complement of one of them.
    best_sellers: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    min_lifts: Array = field(default_factory=_create_empty_array)

    @classmethod
    def fit(cls, dataset: PartitionedShop) -> Self:
        """Count the purchases of `dataset`. The result has no `best_sellers`."""
        baskets = dataset.partitions.map_partitions(_Baskets.from_shop, dataset.event_clock)
        companion_weights, sales, recent_sales = baskets.map_sum(attrgetter("totals"))
        buyers, repeat_buyers, log_interval_sums = dataset.partitions.map_sum(_sum_repurchases)
        mean_log_interval = (log_interval_sums.sum() + np.log(DEFAULT_INTERVAL_DAYS)) / (
            repeat_buyers.sum() + 1
        )
        log_intervals = (log_interval_sums + INTERVAL_PSEUDO_BUYERS * mean_log_interval) / (
            repeat_buyers + INTERVAL_PSEUDO_BUYERS
        )
        return cls(
            pair_weights=baskets.map_sum(_Baskets.sum_pair_weights),
            companion_weights=companion_weights,
            sales=sales,
            recent_sales=recent_sales,
            log_intervals=log_intervals.astype(np.float32),
            repurchase_rates=((repeat_buyers + 1) / (buyers + RATE_PSEUDO_BUYERS)).astype(np.float32),
            first_sale_times=np.min(dataset.partitions.map_collect(Shop.find_first_event_times), axis=0),
        )


class PurchaseSeries(NamedTuple):
    """For each pair of a user and an item that they have bought, a summary of those purchases."""

    items: Array
    last_times: Array
    interval_counts: Array  # of the intervals of at least MIN_INTERVAL_DAYS between consecutive purchases
    log_interval_sums: Array  # of their logarithms in days
    log_interval_square_sums: Array

    @classmethod
    def from_histories(cls, histories: Histories) -> Self:
        """Summarize the purchases in `histories`, ordered by user and then by item."""
        purchases = select_purchases(histories)
        pair_keys = encode_pairs(purchases.users, purchases.items)
        order = np.argsort(pair_keys, kind="stable")
        times = purchases.times[order]
        is_first = np.diff(pair_keys[order], prepend=-1) != 0
        is_last = np.roll(is_first, -1)
        pair_indices = is_first.cumsum() - 1
        interval_days = np.diff(times, prepend=0) / DAY_MS
        is_interval = ~is_first & (interval_days >= MIN_INTERVAL_DAYS)
        log_intervals = np.log(np.where(is_interval, interval_days, 1))
        return cls(
            items=purchases.items[order][is_last],
            last_times=times[is_last],
            interval_counts=np.bincount(pair_indices, is_interval),
            log_interval_sums=np.bincount(pair_indices, log_intervals),
            log_interval_square_sums=np.bincount(pair_indices, log_intervals**2),
        )


def select_purchases(histories: Histories) -> Histories:
    """Return `histories` with only the purchases that were neither returned nor disliked."""
    return histories.filter_events(histories.exclusion_flags & (histories.weights > 0))


class _Baskets(NamedTuple):
    """One partition's baskets of several items, and totals over all its baskets."""

    lines: CsrMatrix  # (baskets, items): less than 1 for an item that its user buys very often
    pair_weights: Array  # float32, (baskets,): what each gives to a pair of its items
    totals: Array  # (3, items): the `companion_weights`, `sales` and `recent_sales` of `BasketStatistics`

    @classmethod
    def from_shop(cls, shop: Shop, clock: EventClock) -> Self:
        blocks = (
            cls._from_histories(block, len(shop.items), clock) for block in shop.histories.iter_blocks()
        )
        lines, pair_weights, totals = zip(*blocks, strict=True)
        return cls(stack_rows(list(lines)), np.concatenate(pair_weights), np.sum(totals, axis=0))

    @classmethod
    def _from_histories(cls, histories: Histories, item_count: int, clock: EventClock) -> Self:
        purchases = select_purchases(histories)
        has_gap = np.diff(purchases.times, prepend=-np.inf) > MAX_BASKET_GAP_MS
        is_start = has_gap | (np.diff(purchases.users, prepend=-1) != 0)
        shape = (int(is_start.sum()), item_count)
        lines = build_csr_matrix(is_start.cumsum() - 1, purchases.items, np.ones(len(is_start)), shape)
        line_users = np.repeat(purchases.users[is_start], np.diff(lines.indptr))
        _, pair_indices, repeat_counts = np.unique(
            encode_pairs(line_users, lines.indices), return_inverse=True, return_counts=True
        )
        lines.data[:] = np.sqrt(MAX_USER_BASKETS / repeat_counts[pair_indices].clip(MAX_USER_BASKETS))

        ages = clock.compute_ages(purchases.times[is_start])
        sizes = np.diff(lines.indptr)
        decays = np.exp2(-ages / HALF_LIFE_FRACTION)
        pair_weights = decays / np.sqrt(sizes) * (sizes <= MAX_BASKET_ITEMS)
        basket_weights = [
            pair_weights * lines.sum(axis=1) * (1 - 1 / sizes),
            decays,
            np.exp2(-ages / RECENT_HALF_LIFE_FRACTION) / np.sqrt(sizes),
        ]
        totals = np.array(basket_weights, np.float32) @ lines
        return cls(lines[sizes > 1], pair_weights[sizes > 1].astype(np.float32), totals)

    def sum_pair_weights(self) -> CsrMatrix:
        """Return each item's MAX_COMPANIONS largest pair weights."""
        companions, weights = _find_top_companions(
            get_csr_arrays(self.lines.T.tocsr()),
            get_csr_arrays(self.lines),
            self.pair_weights,
        )
        rows, slots = np.nonzero(weights)
        shape = (len(weights), len(weights))
        return build_csr_matrix(rows, companions[rows, slots], weights[rows, slots], shape)


def _sum_repurchases(shop: Shop) -> Array:
    """Return (3, items): the buyers, the repeat buyers, and the sum of the latter's mean log intervals."""
    sums = np.zeros((3, len(shop.items)))
    for series in map(PurchaseSeries.from_histories, shop.histories.iter_blocks()):
        mean_log_intervals = series.log_interval_sums / series.interval_counts.clip(1)
        for row, weights in zip(sums, (None, series.interval_counts > 0, mean_log_intervals), strict=True):
            row += np.bincount(series.items, weights, len(row))
    return sums


@kernel
def _find_top_companions(
    by_item: CsrArrays, by_basket: CsrArrays, basket_weights: Array
) -> tuple[Array, Array]:
    """Return each item's companions and their pair weights: both (items, MAX_COMPANIONS), padded with 0.

    `by_basket` is the baskets × items matrix, and `by_item` its transpose.
    """
    item_count = len(by_item.indptr) - 1
    companions = np.zeros((item_count, MAX_COMPANIONS), np.int32)
    top_weights = np.zeros((item_count, MAX_COMPANIONS), np.float32)
    sums = np.zeros(item_count, np.float32)
    summed_items = np.empty(item_count + 1, np.int32)
    for item in range(item_count):
        summed_count = 0
        for entry in range(by_item.indptr[item], by_item.indptr[item + 1]):
            basket = by_item.indices[entry]
            weight = basket_weights[basket] * by_item.data[entry]
            if weight > 0:
                for line in range(by_basket.indptr[basket], by_basket.indptr[basket + 1]):
                    other = by_basket.indices[line]
                    summed_items[summed_count] = other
                    summed_count += sums[other] == 0
                    sums[other] += weight * by_basket.data[line]
        sums[item] = 0
        for other in summed_items[:summed_count]:
            if sums[other] > top_weights[item, 0]:
                replace_heap_root(top_weights[item], companions[item], sums[other], other)
            sums[other] = 0
    return companions, top_weights
