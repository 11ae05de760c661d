"""What the pipeline is asked for. Items are rows of a model, and a mask has one boolean for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.model import DEFAULT_LIST_LENGTH


class Boost(NamedTuple):
    """Multiplies the scores of the items in `mask` by `factor`."""

    mask: Array
    factor: float


class Promotion(NamedTuple):
    """Reserves `slots` of each ten positions for the best items in `mask`."""

    mask: Array
    slots: int


@dataclass(frozen=True, kw_only=True)
class RankingRequest:
    """What to recommend. It applies to every user of a batch."""

    top: int = DEFAULT_LIST_LENGTH
    offset: int = 0  # the number of better items to skip

    # The surface. By default the model retrieves and scores the items.
    item_scores: Array | None = None  # (items,): rank by these instead
    ranks_all_items: bool = False  # score every allowed item, bought or seen too
    cart_rows: Sequence[int] = ()  # a basket in progress, which counts for more than the history
    interest_masks: Sequence[Array] = ()  # the items of each interest that the user has stated
    topic_weights: Mapping[int, float] = field(default_factory=dict)  # see `compute_topic_boost`

    # Filters.
    repeats: bool = False  # whether a user's own purchases may be recommended
    repeat_cutoff_time: float | None = None  # if set, only purchases up to it may; it overrides `repeats`
    unseen: bool = False  # only items that the user has no event of; it overrides both
    categories: frozenset[str] = frozenset()  # if not empty, only items in any of them
    mask: Array | None = None  # only these items
    excluded_rows: frozenset[int] = frozenset()  # removed from the ranking, which keeps its order

    # Rules.
    boosts: Sequence[Boost] = ()
    promotions: Sequence[Promotion] = ()
    per_group: int | None = None  # the most items of one group in a list
    diversity: float = 0  # from 0 to 1: how strongly near-duplicates are spread out

    def restrict_items(self, mask: Array) -> RankingRequest:
        """Return a request for only those of this one's items that are in `mask`."""
        return replace(self, mask=mask if self.mask is None else self.mask & mask)
