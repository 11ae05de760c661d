"""Time-decayed popularity: how much an item has sold, in total and recently."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.partitioned import EventClock
from hybridrec_core.data.profiles import BINARY, FAST_DECAY, ProfileItems
from hybridrec_core.numeric.arrays import Array, build_csr_matrix, grow_rows
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.retrieval.candidates import select_first_candidates
from hybridrec_core.retrieval.filters import CandidatePool, EligibleItems
from hybridrec_core.signals.base import FeatureExtractor, Retriever, SignalSet, find_feature_slice
from hybridrec_core.signals.context import FitContext, ScoringContext
from hybridrec_core.signals.kernels import gather_item_features

# Each half-life is this fraction of all events; see `EventClock`.
HALF_LIFE_FRACTIONS = {"sales_short": 0.01, "sales_medium": 0.04, "sales_long": 0.16}
SALES_DEADBAND = 0.7  # in Poisson standard errors: a refresh ignores a smaller change in an item's sales
MIN_CANDIDATES = 40

ITEM_FEATURE_NAMES = ("buyers", *HALF_LIFE_FRACTIONS, "age", "has_buyers")
_ACTIVITY_NAMES = ("history_size", "recent_history_size")
_HISTORY_POPULARITY_NAMES = ("history_popularity_mean", "history_popularity_std")
_FEATURE_NAMES = (*ITEM_FEATURE_NAMES, *_ACTIVITY_NAMES, *_HISTORY_POPULARITY_NAMES)

_ITEM_FEATURES = find_feature_slice(_FEATURE_NAMES, ITEM_FEATURE_NAMES)
_HISTORY_SIZE = _FEATURE_NAMES.index("history_size")
_RECENT_HISTORY_SIZE = _FEATURE_NAMES.index("recent_history_size")
_POPULARITY_MEAN = _FEATURE_NAMES.index("history_popularity_mean")
_POPULARITY_STD = _FEATURE_NAMES.index("history_popularity_std")
_BUYERS_COLUMN = ITEM_FEATURE_NAMES.index("buyers")
_SALES_COLUMNS = find_feature_slice(ITEM_FEATURE_NAMES, tuple(HALF_LIFE_FRACTIONS))
_MEDIUM_SALES_COLUMN = ITEM_FEATURE_NAMES.index("sales_medium")


@dataclass(frozen=True, eq=False, kw_only=True)
class PopularitySignal(Retriever, FeatureExtractor):
    """Items' sales and age, with the size and the typical popularity of the user's history."""

    name: ClassVar = "popularity"
    about: ClassVar = "popular and trending"
    feature_names: ClassVar = _FEATURE_NAMES
    prior_weights: ClassVar = dict.fromkeys(("buyers", *HALF_LIFE_FRACTIONS), 0.1)

    item_features: Array  # float32, (items, ITEM_FEATURE_NAMES); all but has_buyers are log(1 + x)

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        dataset = context.dataset
        clock = dataset.event_clock
        sales = dataset.partitions.map_sum(_sum_decayed_sales, clock)
        ages = np.max(dataset.partitions.map_collect(_compute_item_ages, clock), axis=0)
        has_buyers = dataset.buyer_counts.clip(max=1)  # gradual, so that one view does not count as a sale
        columns = [*np.log1p([dataset.buyer_counts, *sales, ages]), has_buyers]
        features = np.column_stack(columns).astype(np.float32)
        if previous and context.previous_weight:
            previous_sales = grow_rows(previous.item_features, len(features))[:, _SALES_COLUMNS]
            features[:, _SALES_COLUMNS] = _apply_deadband(previous_sales, features[:, _SALES_COLUMNS])
        return cls(item_features=features)

    @classmethod
    def from_sales(cls, sales: Array) -> Self:
        """Build the signal from each item's total `sales` alone, which stands for every item feature."""
        columns = np.repeat(sales[:, None], len(ITEM_FEATURE_NAMES), axis=1)
        return cls(item_features=np.log1p(columns, dtype=np.float32))

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        return replace(self, item_features=grow_rows(self.item_features, len(content)))

    def compute_popularity(self, items: Array | slice) -> Array:
        """Return log buyers + 2 × log recent sales for each of the rows `items`."""
        features = self.item_features
        return np.asarray(features[items, _BUYERS_COLUMN] + 2 * features[items, _MEDIUM_SALES_COLUMN])

    @property
    def item_ages(self) -> Array:
        """(items,): the age of each item's first positive event, in medium half-lives; 0 if it has none."""
        return np.expm1(self.item_features[:, ITEM_FEATURE_NAMES.index("age")])

    def rank_items(self, eligible: EligibleItems) -> CandidatePool:
        """Return all eligible rows, the most popular first, and their popularity. Cached on `eligible`."""

        def build_pool(eligible: EligibleItems) -> CandidatePool:
            items = eligible.select_top_items(self.compute_popularity(slice(None)), len(self.item_features))
            return items, self.compute_popularity(items)

        return eligible.get_pool(self.name, build_pool)

    def retrieve_candidates(self, context: ScoringContext, eligible: EligibleItems, count: int) -> Array:
        """Return the most popular items. They fill a list whenever `count` items may be recommended."""
        items, _ = self.rank_items(eligible.superset or eligible)
        return select_first_candidates(
            items, eligible, context.exclusions, max(context.scale_count(MIN_CANDIDATES), count)
        )

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        profiles = context.profiles
        gather_item_features(self.item_features, candidates, out[_ITEM_FEATURES])
        _describe_histories(profiles.entries, profiles.total_weights, self.item_features, out)


def _apply_deadband(previous_log_sales: Array, log_sales: Array) -> Array:
    """Return the values nearest to `previous_log_sales` that are within `SALES_DEADBAND` of `log_sales`.

    Both are log(1 + sales). The sampling noise of a count then reorders no list.
    """
    margins = SALES_DEADBAND * np.exp(-log_sales / 2)
    return np.asarray(previous_log_sales.clip(log_sales - margins, log_sales + margins))


def _sum_decayed_sales(shop: Shop, clock: EventClock) -> Array:
    """Return (half-lives, items): each item's decayed sales. One user contributes at most 1 to an item."""
    totals = np.zeros((len(HALF_LIFE_FRACTIONS), len(shop.items)))
    for block in shop.positive_histories.iter_blocks():
        ages = clock.compute_ages(block.times)
        for row, half_life in zip(totals, HALF_LIFE_FRACTIONS.values(), strict=True):
            weights = np.exp2(-ages / half_life) * block.weights.clip(max=1)
            sales = build_csr_matrix(block.users, block.items, weights, (len(block), len(row)))
            row += np.bincount(sales.indices, sales.data.clip(max=1), len(row))
    return totals


def _compute_item_ages(shop: Shop, clock: EventClock) -> Array:
    """Return the age of each item's first positive event, in medium half-lives; 0 if it has none."""
    first_times = shop.find_first_event_times()
    return np.asarray(clock.compute_ages(first_times) / HALF_LIFE_FRACTIONS["sales_medium"])


@kernel
def _describe_histories(
    entries: ProfileItems, total_weights: Array, item_features: Array, out: Array
) -> None:
    """Write to `out` the size of each user's history, and the mean and deviation of its items' log buyers."""
    for user in range(len(total_weights)):
        mean = 0.0
        mean_square = 0.0
        for entry in range(entries.indptr[user], entries.indptr[user + 1]):
            weight = entries.normalized_weights[entry, BINARY]
            log_buyers = item_features[entries.items[entry], _BUYERS_COLUMN]
            mean += weight * log_buyers
            mean_square += weight * log_buyers**2
        out[_HISTORY_SIZE, user] = np.log1p(total_weights[user, BINARY])
        out[_RECENT_HISTORY_SIZE, user] = np.log1p(total_weights[user, FAST_DECAY])
        out[_POPULARITY_MEAN, user] = mean
        out[_POPULARITY_STD, user] = np.sqrt(max(mean_square - mean**2, 0))
