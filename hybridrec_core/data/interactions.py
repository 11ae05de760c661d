"""User-item interactions: raw events, and the weighted histories that models read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from hybridrec_core.numeric.arrays import Array, get_row_indices
from hybridrec_core.numeric.parallel import kernel

DEFAULT_NEUTRAL_RATING = 3.0
MAX_RATING_WEIGHT = 10
QUANTITY_TOLERANCE = 1e-4  # a smaller fraction of a purchase, left after returns, is rounding error
BLOCK_EVENTS = 1_000_000  # processed at once where each takes tens of temporary bytes
DISMISSAL_INTEREST = -np.inf  # the `interest` of an event that says never to show its item to its user


@dataclass(frozen=True)
class Histories:
    """The events of a batch of users in CSR layout: user n has `indptr[n]:indptr[n + 1]`, oldest first.

    A user's events with equal times form one basket. Dismissals are kept apart, so that no model reads them.
    """

    indptr: Array  # int64, (users + 1,)
    items: Array  # int32, (events,): item rows
    times: Array  # float64, (events,), in any unit
    weights: Array  # float32, (events,): strength of preference; 1 for a plain purchase
    exclusion_flags: Array  # bool, (events,): whether the item is excluded from lists without repeats
    dismissals: Histories | None = None  # of the same users; None if there are none

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __getitem__(self, user_indices: Array | slice) -> Histories:
        selected = self.take_ranges(self.indptr[:-1][user_indices], self.indptr[1:][user_indices])
        if self.dismissals is None:
            return selected
        return replace(selected, dismissals=self.dismissals[user_indices])

    @cached_property
    def users(self) -> Array:
        """The user index of each event."""
        return get_row_indices(self.indptr)

    @property
    def lengths(self) -> Array:
        """The number of events of each user."""
        return np.diff(self.indptr)

    @property
    def is_basket_start(self) -> Array:
        """For each event, whether it is the first of its basket."""
        return np.logical_or(np.diff(self.times, prepend=np.nan), np.diff(self.users, prepend=-1))

    @staticmethod
    def concatenate(batches: Sequence[Histories]) -> Histories:
        """Return the users of all `batches`, in order, as one batch."""
        dismissals = None
        if any(batch.dismissals is not None for batch in batches):
            dismissals = Histories.concatenate([batch.get_dismissals() for batch in batches])
        return Histories(
            indptr=np.concatenate([[0], *(batch.lengths for batch in batches)]).cumsum(),
            items=np.concatenate([batch.items for batch in batches]),
            times=np.concatenate([batch.times for batch in batches]),
            weights=np.concatenate([batch.weights for batch in batches]),
            exclusion_flags=np.concatenate([batch.exclusion_flags for batch in batches]),
            dismissals=dismissals,
        )

    def get_dismissals(self) -> Histories:
        """Return `dismissals`, or else an empty history for each user."""
        if self.dismissals is None:
            return self._take_events(np.zeros_like(self.indptr), np.zeros(0, np.int64))
        return self.dismissals

    def iter_blocks(self) -> Iterator[Histories]:
        """Yield the users in at least one block, each of about BLOCK_EVENTS events."""
        inner_bounds = np.searchsorted(self.indptr, range(BLOCK_EVENTS, len(self.items), BLOCK_EVENTS))
        for start, stop in pairwise([0, *inner_bounds.tolist(), len(self)]):
            yield self[start:stop]

    def filter_events(self, mask: Array) -> Histories:
        """Return the same users and dismissals, with only the events where the boolean `mask` is true."""
        indptr = np.concatenate([[0], mask.cumsum()])[self.indptr]
        return replace(self._take_events(indptr, mask), dismissals=self.dismissals)

    def take_ranges(self, starts: Array, stops: Array) -> Histories:
        """Return one history for each range of event indices `starts[n]:stops[n]`, without dismissals."""
        lengths = stops - starts
        indptr = np.concatenate([[0], lengths.cumsum()])
        event_indices = np.arange(indptr[-1]) + np.repeat(starts - indptr[:-1], lengths)
        return self._take_events(indptr, event_indices)

    def insert_events(self, event_indices: Array, items: Array, weight_factor: float) -> Histories:
        """Return a copy with an event for `items[n]` inserted before the event `event_indices[n]`.

        `event_indices` is ascending. A new event has the time of the event that it precedes and
        `weight_factor` times its weight, and excludes nothing.
        """
        return Histories(
            indptr=self.indptr + np.searchsorted(event_indices, self.indptr),
            items=np.insert(self.items, event_indices, items),
            times=np.insert(self.times, event_indices, self.times[event_indices]),
            weights=np.insert(self.weights, event_indices, self.weights[event_indices] * weight_factor),
            exclusion_flags=np.insert(self.exclusion_flags, event_indices, False),
            dismissals=self.dismissals,
        )

    def _take_events(self, indptr: Array, selection: Array) -> Histories:
        """Return the events in `selection` (indices or a mask), grouped into users by `indptr`."""
        return Histories(
            indptr=indptr,
            items=self.items[selection],
            times=self.times[selection],
            weights=self.weights[selection],
            exclusion_flags=self.exclusion_flags[selection],
        )


@dataclass(frozen=True)
class Events:
    """Raw events of users 0 to `user_count` - 1, as columns of equal length, in any order."""

    user_count: int
    users: Array  # user indices
    items: Array  # item rows
    times: Array
    quantities: Array  # negative for a return
    ratings: Array  # NaN if unrated
    # The weight of an event such as a view; NaN for a purchase or a return; or DISMISSAL_INTEREST.
    interest: Array
    neutral_rating: float = DEFAULT_NEUTRAL_RATING

    @property
    def is_dismissal(self) -> Array:
        """For each event, whether it is a dismissal."""
        return np.asarray(self.interest == DISMISSAL_INTEREST)

    def compute_net_quantities(self) -> Array:
        """Return each purchase's quantity net of returns, and zero for every other event (float64).

        A user's returns of an item are subtracted from their oldest purchases of it first.
        """
        quantities = np.where(np.isnan(self.interest), self.quantities, 0).astype(np.float64)
        if not (quantities < 0).any():
            return quantities
        pair_keys = encode_pairs(self.users, self.items)
        affected = np.flatnonzero(np.isin(pair_keys, pair_keys[quantities < 0]))
        affected = affected[np.lexsort((self.times[affected], pair_keys[affected]))]
        _, pair_starts, pair_indices = np.unique(pair_keys[affected], return_index=True, return_inverse=True)
        purchased = quantities[affected].clip(0)
        cumulative = purchased.cumsum()
        cumulative -= (cumulative - purchased)[pair_starts][pair_indices]  # restart the sum at each pair
        returned = np.bincount(pair_indices, purchased - quantities[affected])
        remaining = cumulative - returned[pair_indices]
        is_remaining = remaining > QUANTITY_TOLERANCE * purchased
        quantities[affected] = np.where(is_remaining, np.minimum(remaining, purchased), 0)
        return quantities

    def to_histories(self) -> Histories:
        """Weight the events, and sort them by user and time.

        A purchase weighs 1 + log(net quantity), so that a bulk order cannot dominate, and any other
        event its `interest`. Of a user's ratings of an item only the latest counts: it multiplies its
        event's weight by its distance above `neutral_rating`, and otherwise zeroes all their weights for it.
        """
        is_transaction = np.isnan(self.interest)
        net_quantities = self.compute_net_quantities()
        purchase_weights = np.sign(net_quantities) + np.log(net_quantities.clip(1))
        weights = np.where(is_transaction, purchase_weights, self.interest)
        is_dismissal = self.is_dismissal
        weights[is_dismissal] = 0
        if not np.isnan(self.ratings).all():
            weights *= self._compute_rating_factors()
        items = self.items.astype(np.int32)
        times = self.times.astype(np.float64)
        weights = weights.astype(np.float32)
        indptr, order = _sort_events(self.user_count, self.users.astype(np.int32), times, items, weights)
        histories = Histories(
            indptr=indptr,
            items=items[order],
            times=times[order],
            weights=weights[order],
            exclusion_flags=(is_transaction & (self.quantities != 0))[order],
        )
        if not is_dismissal.any():
            return histories
        dismissals = histories.filter_events(is_dismissal[order])
        return replace(histories.filter_events(~is_dismissal[order]), dismissals=dismissals)

    def _compute_rating_factors(self) -> Array:
        """Return each event's weight factor. Of two simultaneous ratings, the lower counts."""
        pair_keys = encode_pairs(self.users, self.items)
        rated = np.flatnonzero(~np.isnan(self.ratings))
        rated = rated[np.lexsort((-self.ratings[rated], self.times[rated], pair_keys[rated]))]
        latest = rated[np.diff(pair_keys[rated], append=-1) != 0]
        factors = np.ones(len(pair_keys))
        factors[rated] = 0
        factors[latest] = (self.ratings[latest] - self.neutral_rating).clip(0, MAX_RATING_WEIGHT)
        disliked_keys = pair_keys[latest[factors[latest] == 0]]
        factors[np.isin(pair_keys, disliked_keys)] = 0
        return factors


def encode_pairs(users: Array, items: Array) -> Array:
    """Return one int64 key for each (user index, item row) pair, ordered by user and then by item."""
    return np.asarray(users.astype(np.int64) << 32 | items)


@kernel
def _sort_events(
    user_count: int, users: Array, times: Array, items: Array, weights: Array
) -> tuple[Array, Array]:
    """Return the users' offsets, and the event indices in order of user, time, item, weight and index.

    It is a counting sort by user, and then a Shell sort, which is fast on a history that is almost sorted.
    """
    indptr = np.zeros(user_count + 1, np.int64)
    for user in users:
        indptr[user + 1] += 1
    for user in range(user_count):
        indptr[user + 1] += indptr[user]
    order = np.empty(len(users), np.int64)
    next_positions = indptr.copy()
    for event, user in enumerate(users):
        order[next_positions[user]] = event
        next_positions[user] += 1

    for user in range(user_count):
        events = order[indptr[user] : indptr[user + 1]]
        gap = 1
        while gap * 8 < len(events):
            gap = 3 * gap + 1
        while gap:
            for position in range(gap, len(events)):
                event = events[position]
                key = (times[event], items[event], weights[event], event)
                target = position
                while target >= gap:
                    other = events[target - gap]
                    if times[other] < key[0] or (times[other], items[other], weights[other], other) < key:
                        break
                    events[target] = other
                    target -= gap
                events[target] = event
            gap //= 3
    return indptr, order
