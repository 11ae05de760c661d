"""Filters that apply before top-k selection: eligible items, and each user's excluded items."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np

from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.profiles import UserProfiles
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.topk import find_top_indices

type CandidatePool = tuple[Array, Array]  # item rows, and data derived from them


@dataclass(frozen=True, eq=False)
class EligibleItems:
    """The items that may be recommended, with the candidate pools that one model has derived from them.

    Reuse an instance across requests and threads, but never with another model. `mask` must not change.
    """

    mask: Array  # bool, (items,)
    superset: EligibleItems | None = None  # see `restrict`
    _cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def rows(self) -> Array:
        """The eligible item rows: int32, ascending."""
        return np.flatnonzero(self.mask).astype(np.int32)

    def restrict(self, mask: Array) -> EligibleItems:
        """Return those of these items that are in the boolean `mask`, at a cost that suits one request.

        The result takes its pools from this instance's, and builds none of its own.
        """
        return EligibleItems(self.mask & mask, self.superset or self)

    def get_index[Index](self, key: str, build_index: Callable[[EligibleItems], Index]) -> Index:
        """Return the read-only index cached under `key`, which `build_index` builds from the items given it.

        After `restrict`, it may hold other items too, so a search must apply `mask`.
        """
        owner = self.superset or self
        if key not in owner._cache:  # threads that race here build equal indices
            owner._cache[key] = build_index(owner)
        return cast(Index, owner._cache[key])

    def get_pool(self, key: str, build_pool: Callable[[EligibleItems], CandidatePool]) -> CandidatePool:
        """As `get_index`, for a pool. It holds only these items."""
        if self.superset and key not in self._cache:
            items, values = self.get_index(key, build_pool)
            indices = np.flatnonzero(self.mask[items])
            self._cache[key] = items[indices], values.take(indices, axis=0)
        return self._cache.get(key) or self.get_index(key, build_pool)

    def select_top_items(self, scores: Array, count: int) -> Array:
        """Return the `count` eligible rows with the highest `scores` (one per item), best first."""
        return self.rows[find_top_indices(scores[self.rows], count)]


class Exclusions(NamedTuple):
    """The items that user n must not be recommended: `items[indptr[n]:indptr[n + 1]]`, ignoring -1."""

    indptr: Array
    items: Array

    @classmethod
    def from_profiles(cls, profiles: UserProfiles, repeats: bool) -> Self:
        """Exclude each user's dismissed items and, unless `repeats` is set, their purchases."""
        indptr = profiles.entries.indptr
        purchases = cls(np.zeros_like(indptr) if repeats else indptr, profiles.excluded_items)
        return purchases._add_dismissals(profiles.histories)

    @classmethod
    def from_histories(cls, histories: Histories) -> Self:
        """Exclude every item that a user has an event of, or has dismissed."""
        return cls(histories.indptr, histories.items)._add_dismissals(histories)

    @classmethod
    def from_dismissals(cls, histories: Histories) -> Self:
        """Exclude only each user's dismissed items."""
        dismissals = histories.get_dismissals()
        return cls(dismissals.indptr, dismissals.items)

    def add_items(self, items: Array) -> Self:
        """Return these exclusions with `items`, which is (users, slots)."""
        if not items.size:
            return self
        slot_count = items.shape[1]
        all_items = np.insert(self.items, np.repeat(self.indptr[1:], slot_count), items.ravel())
        return type(self)(self.indptr + slot_count * np.arange(len(self.indptr)), all_items)

    def _add_dismissals(self, histories: Histories) -> Self:
        """Return these exclusions with the dismissed items of the same users' `histories`."""
        dismissals = histories.dismissals
        if dismissals is None:
            return self
        items = np.insert(self.items, self.indptr[dismissals.users], dismissals.items)
        return type(self)(self.indptr + dismissals.indptr, items)


def filter_by_categories(
    eligible: EligibleItems,
    item_rows: Mapping[str, int],
    category_index: Mapping[str, Set[str]],
    categories: Iterable[str],
) -> EligibleItems:
    """Return the items of `eligible` that are in any of `categories`.

    `category_index` maps a category to its item ids, and `item_rows` an id to its row. Unknown
    categories and ids are ignored.
    """
    mask = np.zeros(len(eligible.mask), bool)
    for category in categories:
        item_ids = category_index.get(category, ())
        mask[[item_rows[item_id] for item_id in item_ids if item_id in item_rows]] = True
    return EligibleItems(mask & eligible.mask)
