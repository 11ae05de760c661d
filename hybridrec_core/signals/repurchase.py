"""Repurchase features: a user's own history with an item, and how often the item is bought again."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.profiles import FREQUENCY, SLOW_DECAY, ProfileItems
from hybridrec_core.numeric.arrays import Array, grow_rows
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.scratch import get_scratch_table
from hybridrec_core.numeric.topk import replace_heap_root
from hybridrec_core.retrieval.candidates import create_empty_candidates, fill_table
from hybridrec_core.retrieval.filters import EligibleItems
from hybridrec_core.signals.base import FeatureExtractor, Retriever, SignalSet
from hybridrec_core.signals.context import FitContext, ScoringContext
from hybridrec_core.signals.popularity import HALF_LIFE_FRACTIONS

CANDIDATE_COUNT = 90
MAX_AGE_HALF_LIVES = 100
RATE_PSEUDOCOUNT = 5

_FEATURE_NAMES = (
    "in_history",
    "event_count",
    "total_weight",
    "time_decayed_short",  # event counts, decayed by the time before the user's last event
    "time_decayed_medium",
    "time_decayed_long",
    "last_event_age",  # at the reference time
    "mean_interval",
    "basket_decayed_short",  # event counts, decayed by the number of later baskets
    "basket_decayed_long",
    "repurchase_rate",
)
_IN_HISTORY = _FEATURE_NAMES.index("in_history")
_EVENT_COUNT = _FEATURE_NAMES.index("event_count")
_TOTAL_WEIGHT = _FEATURE_NAMES.index("total_weight")
_TIME_DECAYED_SHORT = _FEATURE_NAMES.index("time_decayed_short")
_TIME_DECAYED_MEDIUM = _FEATURE_NAMES.index("time_decayed_medium")
_TIME_DECAYED_LONG = _FEATURE_NAMES.index("time_decayed_long")
_LAST_EVENT_AGE = _FEATURE_NAMES.index("last_event_age")
_MEAN_INTERVAL = _FEATURE_NAMES.index("mean_interval")
_BASKET_DECAYED_SHORT = _FEATURE_NAMES.index("basket_decayed_short")
_BASKET_DECAYED_LONG = _FEATURE_NAMES.index("basket_decayed_long")
_REPURCHASE_RATE = _FEATURE_NAMES.index("repurchase_rate")


@dataclass(frozen=True, eq=False, kw_only=True)
class RepurchaseSignal(Retriever, FeatureExtractor):
    """Retrieves and describes the items of a user's own history."""

    name: ClassVar = "repurchase"
    about: ClassVar = "bought before"
    feature_names: ClassVar = _FEATURE_NAMES
    prior_weights: ClassVar = {"event_count": 0.5, "time_decayed_medium": 0.5}

    reference_time: float
    half_life: float  # in the unit of event times
    repurchase_rates: Array  # float32, (items,): the log of smoothed events per buyer

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        dataset = context.dataset
        event_counts = dataset.partitions.map_sum(_count_item_events)
        rates = np.log((event_counts + RATE_PSEUDOCOUNT) / (dataset.buyer_counts + RATE_PSEUDOCOUNT))
        return cls(
            reference_time=dataset.reference_time,
            half_life=dataset.compute_half_life(HALF_LIFE_FRACTIONS["sales_long"]),
            repurchase_rates=rates.astype(np.float32),
        )

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        return replace(self, repurchase_rates=grow_rows(self.repurchase_rates, len(content)))

    def retrieve_candidates(self, context: ScoringContext, eligible: EligibleItems, count: int) -> Array:
        """Return each user's most frequent and recent items: without repeats, only unpurchased ones."""
        if context.unseen:
            return create_empty_candidates(context.user_count)
        profiles = context.profiles
        return _select_top_entries(
            profiles.entries, profiles.weights, profiles.excluded_items, context.repeats, eligible.mask
        )

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        histories = context.profiles.histories
        ages = _compute_ages(histories.times, float(self.reference_time), float(self.half_life))
        table = get_scratch_table(len(self.repurchase_rates))
        out.fill(0)
        _accumulate_features(
            histories.indptr,
            histories.items,
            ages,
            histories.weights,
            candidates,
            self.repurchase_rates,
            table,
            out,
        )


def _count_item_events(shop: Shop) -> Array:
    """Return each item's number of positive events."""
    return np.bincount(shop.positive_histories.items, minlength=len(shop.items))


@kernel
def _select_top_entries(
    entries: ProfileItems, weights: Array, excluded_items: Array, repeats: bool, is_eligible: Array
) -> Array:
    """Return up to `CANDIDATE_COUNT` allowed items of each user's, given the fields of `UserProfiles`."""
    candidates = np.full((len(entries.indptr) - 1, CANDIDATE_COUNT), -1, np.int32)
    for user in range(len(candidates)):
        heap_items = candidates[user]
        heap_scores = np.zeros(CANDIDATE_COUNT, np.float32)
        for entry in range(entries.indptr[user], entries.indptr[user + 1]):
            if (repeats or excluded_items[entry] < 0) and is_eligible[entries.items[entry]]:
                score = weights[entry, FREQUENCY] * (weights[entry, SLOW_DECAY] + np.float32(0.1))
                if score > heap_scores[0]:
                    replace_heap_root(heap_scores, heap_items, score, entries.items[entry])
    return candidates


@kernel
def _compute_ages(times: Array, reference_time: float, half_life: float) -> Array:
    """Return how many half-lives before `reference_time` each of `times` is, up to MAX_AGE_HALF_LIVES."""
    ages = np.empty(len(times))
    for event in range(len(times)):
        ages[event] = min(max((reference_time - times[event]) / half_life, 0), MAX_AGE_HALF_LIVES)
    return ages


@kernel
def _accumulate_features(
    indptr: Array,
    items: Array,
    ages: Array,
    weights: Array,
    candidates: Array,
    repurchase_rates: Array,
    table: Array,
    out: Array,
) -> None:
    """Write the features of `candidates` into `out`, (features, users, slots), which must be all zero.

    `indptr`, `items` and `weights` are columns of a `Histories`, and `ages` its events' ages in half-lives.
    `table` is a scratch table.
    """
    user_count, slot_count = candidates.shape
    for user in range(user_count):
        features = out[:, user]
        for slot in range(slot_count):
            table[candidates[user, slot]] = slot + 1
        later_baskets = 0
        for event in range(indptr[user] + 1, indptr[user + 1]):
            later_baskets += ages[event] != ages[event - 1]
        for event in range(indptr[user], indptr[user + 1]):
            later_baskets -= event > indptr[user] and ages[event] != ages[event - 1]
            slot = table[items[event]] - 1
            if slot >= 0 and weights[event] > 0:
                relative_age = ages[event] - ages[indptr[user + 1] - 1]
                if not features[_IN_HISTORY, slot]:
                    features[_IN_HISTORY, slot] = 1
                    features[_MEAN_INTERVAL, slot] = relative_age  # divided by the event count below
                features[_EVENT_COUNT, slot] += 1
                features[_TOTAL_WEIGHT, slot] += weights[event]
                features[_TIME_DECAYED_SHORT, slot] += np.exp2(-4 * relative_age)
                features[_TIME_DECAYED_MEDIUM, slot] += np.exp2(-relative_age)
                features[_TIME_DECAYED_LONG, slot] += np.exp2(-relative_age / 3)
                features[_LAST_EVENT_AGE, slot] = ages[event]
                features[_BASKET_DECAYED_SHORT, slot] += np.exp2(-later_baskets / 3)
                features[_BASKET_DECAYED_LONG, slot] += np.exp2(-later_baskets / 20)
        fill_table(table, candidates[user], 0)
        for slot in range(slot_count):
            if features[_IN_HISTORY, slot]:
                smoothed_span = features[_MEAN_INTERVAL, slot] + 0.3
                features[_MEAN_INTERVAL, slot] = smoothed_span / features[_EVENT_COUNT, slot]
                for feature in range(_EVENT_COUNT, _BASKET_DECAYED_LONG + 1):
                    features[feature, slot] = np.log1p(3 * features[feature, slot])
            features[_REPURCHASE_RATE, slot] = repurchase_rates[candidates[user, slot]]
