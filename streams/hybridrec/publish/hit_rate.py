"""The online hit rate.

A user's first purchase of an item is a hit if the item was in the list that they had at their first event
with it, a view or the purchase itself. The popular list is evaluated on the same purchases.

A list counts only if it was computed before that event. A purchase is not evaluated if the user had no list
then, or if it arrives after that list has left the tracker's memory. Nor are the events that a merge
brings: they were made under another id's list.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from hybridrec.runtime.clock import Clock
from hybridrec.serve.state import StoreServingState
from hybridrec.settings import Settings
from hybridrec.store.publications import (
    SHORT_HASH_BYTES,
    ListPublication,
    compute_short_hashes,
    split_entries,
)
from hybridrec_core.data.interactions import Events
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.metrics import is_popular_item

RETENTION_SECONDS = 30  # a replaced list is remembered for at least this long
MAX_RETAINED_LISTS = 50  # for each user
MAX_PENDING_VIEWS = 200  # for each user: the latest items viewed and not yet bought
# The stored flags of a pending view: whether the item was in the user's list, and in the popular list.
PERSONAL_HIT_FLAG = 1
POPULAR_HIT_FLAG = 2


class _EventFlags(NamedTuple):
    """For each event of a batch, what kind it is."""

    is_purchase: Array
    is_positive: Array  # neither a return nor a dismissal
    is_excluding: Array  # it keeps its item out of the popular list

    @classmethod
    def from_events(cls, events: Events, *, repeats: bool) -> Self:
        is_sale = np.isnan(events.interest)
        is_return = events.quantities < 0
        return cls(
            is_purchase=is_sale & ~is_return,
            is_positive=~(is_return | events.is_dismissal),
            is_excluding=(is_sale & (not repeats)) | events.is_dismissal,
        )


class HitRateTracker:
    """Evaluates each user's new events when their list is replaced."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._rotation_time = clock.get_monotonic_seconds()
        # Each user's replaced lists, oldest first, in two generations that rotate every RETENTION_SECONDS.
        self._recent_lists: dict[str, list[ListPublication]] = {}
        self._older_lists: dict[str, list[ListPublication]] = {}

    def evaluate_purchases(
        self,
        state: StoreServingState,
        events: Events,
        users: Sequence[str],
        old: Mapping[str, ListPublication],
        new: Mapping[str, ListPublication],
    ) -> dict[str, Counter[str]]:
        """Evaluate the events that came after each user's `old` list, and set `pending_views` in `new`.

        Args:
            events: The histories of `users`, in order of arrival, with items as rows of `state.model`.
            old: The publication records that are being replaced, by user.
            new: Their replacements.

        Returns:
            By user, the increments of the counters `judged`, `hits` and `popular_hits`.
        """
        self._rotate_generations()
        bounds = np.searchsorted(events.users, np.arange(len(users) + 1)).tolist()
        flags = _EventFlags.from_events(events, repeats=self._settings.repeats)
        increments = {}
        for index, user in enumerate(users):
            if user in old and user in new and old[user].visitor_count != new[user].visitor_count:
                new[user].pending_views = old[user].pending_views
            elif user in old and user in new:
                replaced_lists = self._recent_lists.get(user) or self._older_lists.get(user, [])
                lists = self._recent_lists[user] = [*replaced_lists[-MAX_RETAINED_LISTS:], old[user]]
                user_events = slice(bounds[index], bounds[index + 1])
                counts, new[user].pending_views = self._evaluate_user(
                    state, events, flags, user_events, lists
                )
                if counts:
                    increments[user] = counts
        return increments

    def _rotate_generations(self) -> None:
        """Drop the older generation of replaced lists, if RETENTION_SECONDS have passed."""
        now = self._clock.get_monotonic_seconds()
        if now > self._rotation_time + RETENTION_SECONDS:
            self._older_lists = self._recent_lists
            self._recent_lists = {}
            self._rotation_time = now

    def _evaluate_user(
        self,
        state: StoreServingState,
        events: Events,
        flags: _EventFlags,
        user_events: slice,
        lists: list[ListPublication],
    ) -> tuple[Counter[str], bytes]:
        """Evaluate the `user_events` that the last of the user's `lists` did not see.

        Returns:
            The counter increments, and the packed pending views: each an item's short hash and its flags.
        """
        items = events.items[user_events]
        times = events.times[user_events]
        seen_count = lists[-1].event_count
        counts: Counter[str] = Counter()
        new_times = times[seen_count:].tolist()
        if max(new_times, default=0) <= lists[0].computed_at_ms and not lists[-1].pending_views:
            return counts, b""
        entries = split_entries(lists[-1].pending_views, SHORT_HASH_BYTES + 1)
        pending_flags = {entry[:SHORT_HASH_BYTES]: entry[SHORT_HASH_BYTES] for entry in entries}
        item_rows = items.tolist()
        seen_items = set(item_rows[:seen_count])
        for time_ms, index in sorted(zip(new_times, range(seen_count, len(items)), strict=True)):
            item = item_rows[index]
            event = user_events.start + index
            (item_hash,) = compute_short_hashes([state.model.item_ids[item]])
            shown = next((record for record in reversed(lists) if record.computed_at_ms < time_ms), None)
            if shown and item not in seen_items and flags.is_positive[event]:
                hit_flags = PERSONAL_HIT_FLAG if item_hash in split_entries(shown.item_hashes) else 0
                excluded_items = items[flags.is_excluding[user_events] & (times < time_ms)]
                if is_popular_item(state, item, self._settings.top, excluded_items):
                    hit_flags |= POPULAR_HIT_FLAG
                pending_flags[item_hash] = hit_flags
            seen_items.add(item)
            if flags.is_purchase[event] and item_hash in pending_flags:
                hit_flags = pending_flags.pop(item_hash)
                counts["judged"] += 1
                counts["hits"] += bool(hit_flags & PERSONAL_HIT_FLAG)
                counts["popular_hits"] += bool(hit_flags & POPULAR_HIT_FLAG)
        latest_views = list(pending_flags.items())[-MAX_PENDING_VIEWS:]
        return counts, b"".join(item_hash + bytes([hit_flags]) for item_hash, hit_flags in latest_views)
