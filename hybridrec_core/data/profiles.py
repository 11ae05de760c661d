"""User profiles: each user's distinct items, under four weightings of their history.

- binary: 1 for a purchased item, less for mere interest.
- frequency: the total weight of the item's events.
- slow decay: binary, decayed with a half-life that grows with the length of the history.
- fast decay: binary, decayed so fast that only the last few events count.

Decay is measured in the number of events in later baskets, not in time.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hybridrec_core.data.interactions import Histories
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.scratch import get_scratch_table

WEIGHTING_NAMES = ("binary", "frequency", "slow_decay", "fast_decay")
WEIGHTING_COUNT = len(WEIGHTING_NAMES)
BINARY, FREQUENCY, SLOW_DECAY, FAST_DECAY = range(WEIGHTING_COUNT)

MAX_WEIGHTED_ITEMS = 512  # per user; older items have zero weight, but are still excluded
RECENT_ITEM_COUNT = 128  # per user: what a hybrid model's signals with a high cost per item read
MAX_SLOW_HALF_LIFE_EVENTS = 200
FAST_DECAY_RATE = 0.6  # per event
FAST_DECAY_WINDOW_EVENTS = 12


class ProfileItems(NamedTuple):
    """Users' distinct items in CSR layout: user n has entries `indptr[n]:indptr[n + 1]`, latest first."""

    indptr: Array  # int64, (users + 1,)
    items: Array  # int32, (entries,)
    normalized_weights: Array  # float32, (entries, weightings): each user's sum to 1 in each weighting


class RecentItems(NamedTuple):
    """The first entries of each user."""

    entries: ProfileItems
    weights: Array  # float32, (weightings, entries), before normalization


@dataclass(frozen=True)
class UserProfiles:
    """A batch of histories, aggregated for scoring."""

    histories: Histories
    entries: ProfileItems
    weights: Array  # float32, (entries, weightings), before normalization
    total_weights: Array  # float32, (users, weightings): each user's sum of `weights`
    excluded_items: Array  # int32, (entries,): the entry's item if an event excludes it, else -1
    recent_item_count: int

    @classmethod
    def from_histories(
        cls, histories: Histories, item_count: int, recent_item_count: int = MAX_WEIGHTED_ITEMS
    ) -> Self:
        """Aggregate `histories`, whose item rows must be below `item_count`."""
        indptr, items, weights, total_weights, excluded_items, normalized_weights = _aggregate_histories(
            histories.indptr,
            histories.items,
            histories.times,
            histories.weights,
            histories.exclusion_flags,
            get_scratch_table(item_count),
        )
        return cls(
            histories=histories,
            entries=ProfileItems(indptr, items, normalized_weights),
            weights=weights,
            total_weights=total_weights,
            excluded_items=excluded_items,
            recent_item_count=recent_item_count,
        )

    def __len__(self) -> int:
        return len(self.histories)

    @cached_property
    def recent(self) -> RecentItems:
        """Each user's latest `recent_item_count` items."""
        indptr, items, weights, normalized_weights = _take_first_entries(
            self.entries.indptr, self.entries.items, self.weights, self.recent_item_count
        )
        return RecentItems(ProfileItems(indptr, items, normalized_weights), weights)


@kernel
def _aggregate_histories(
    indptr: Array, items: Array, times: Array, event_weights: Array, exclusion_flags: Array, table: Array
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """Aggregate the columns of a `Histories` into the arrays of a `UserProfiles`.

    `table` is a scratch table. Returns the entries' indptr, items, weights, total weights, excluded items
    and normalized weights.
    """
    user_count = len(indptr) - 1
    entry_indptr = np.zeros(user_count + 1, np.int64)
    entry_items = np.empty(len(items), np.int32)
    excluded_items = np.full(len(items), -1, np.int32)
    weights = np.zeros((len(items), WEIGHTING_COUNT), np.float32)
    normalized_weights = np.zeros((len(items), WEIGHTING_COUNT), np.float32)
    totals = np.zeros((user_count, WEIGHTING_COUNT), np.float32)
    for user in range(user_count):
        start = entry_indptr[user]
        stop = start
        last_event = indptr[user + 1] - 1
        half_life = min(3 + (last_event - indptr[user]) / 8, MAX_SLOW_HALF_LIFE_EVENTS)
        slow_decay = 1.0
        fast_decay = 1.0
        for event in range(last_event, indptr[user] - 1, -1):
            if event < last_event and times[event] < times[event + 1]:
                age = last_event - event
                slow_decay = np.exp2(max((event - last_event) / half_life, -30))
                fast_decay = FAST_DECAY_RATE**age if age < FAST_DECAY_WINDOW_EVENTS else 0
            item = items[event]
            # Without a branch: a new item takes the next entry.
            is_new = table[item] == 0
            stop += is_new
            table[item] += is_new * stop
            entry = table[item] - 1
            entry_items[entry] = item
            capped_weight = min(event_weights[event], 1)
            if exclusion_flags[event]:
                excluded_items[entry] = item
            if entry < start + MAX_WEIGHTED_ITEMS:
                weights[entry, BINARY] = max(weights[entry, BINARY], capped_weight)
                weights[entry, FREQUENCY] += event_weights[event]
                weights[entry, SLOW_DECAY] = max(weights[entry, SLOW_DECAY], capped_weight * slow_decay)
                weights[entry, FAST_DECAY] = max(weights[entry, FAST_DECAY], capped_weight * fast_decay)
        entry_indptr[user + 1] = stop
        for entry in range(start, stop):
            table[entry_items[entry]] = 0
        _normalize_weights(weights[start:stop], totals[user], normalized_weights[start:stop])
    entry_count = entry_indptr[-1]
    return (
        entry_indptr,
        entry_items[:entry_count],
        weights[:entry_count],
        totals,
        excluded_items[:entry_count],
        normalized_weights[:entry_count],
    )


@kernel
def _take_first_entries(
    indptr: Array, items: Array, weights: Array, max_count: int
) -> tuple[Array, Array, Array, Array]:
    """Keep up to `max_count` entries of each user. Returns the fields of `RecentItems`, flattened."""
    user_count = len(indptr) - 1
    kept_indptr = np.zeros_like(indptr)
    for user in range(user_count):
        kept_indptr[user + 1] = kept_indptr[user] + min(indptr[user + 1] - indptr[user], max_count)
    kept_items = np.empty(kept_indptr[-1], np.int32)
    kept_weights = np.empty((WEIGHTING_COUNT, len(kept_items)), np.float32)
    normalized_weights = np.empty((len(kept_items), WEIGHTING_COUNT), np.float32)
    totals = np.empty(WEIGHTING_COUNT, np.float32)
    for user in range(user_count):
        start = kept_indptr[user]
        stop = kept_indptr[user + 1]
        user_weights = weights[indptr[user] : indptr[user] + stop - start]
        for n in range(len(user_weights)):
            kept_items[start + n] = items[indptr[user] + n]
            for weighting in range(WEIGHTING_COUNT):
                kept_weights[weighting, start + n] = user_weights[n, weighting]
        _normalize_weights(user_weights, totals, normalized_weights[start:stop])
    return kept_indptr, kept_items, kept_weights, normalized_weights


@kernel
def _normalize_weights(weights: Array, totals: Array, out: Array) -> None:
    """Set `totals` to the column sums of one user's `weights`, and `out` to `weights` divided by them."""
    for weighting in range(WEIGHTING_COUNT):
        total = np.float32(0)
        for entry in range(len(weights)):
            total += weights[entry, weighting]
        totals[weighting] = total
        scale = np.float32(1) / (total + np.float32(1e-12))
        for entry in range(len(weights)):
            out[entry, weighting] = weights[entry, weighting] * scale
