"""Windowed sequential co-occurrence: items bought within a few events of each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from hybridrec_core.data.dataset import Shop
from hybridrec_core.numeric.arrays import Array, CsrMatrix, get_row_indices, replace_values
from hybridrec_core.numeric.parallel import kernel, map_in_threads, split_range
from hybridrec_core.numeric.topk import replace_heap_root
from hybridrec_core.signals.context import FitContext
from hybridrec_core.signals.item_to_item import (
    MAX_NEIGHBORS,
    ItemToItemRetriever,
    ItemToItemSignal,
    build_neighbor_matrix,
)

SHRINKAGE_EVENTS = 5  # added to the source item's event count
BLOCK_ITEMS = 2048
TRANSITION_SCALE = 8  # of a damped count, inside the logarithm
MIN_TRANSITION_EVENTS = 20_000  # in the dataset
MAX_TRANSITION_BASKET_EVENTS = 2  # on average; within a basket, events have no order


class Window(NamedTuple):
    """The weights of the events around a source event."""

    radius_events: int
    decay_per_event: float
    backward_weight: float  # of an earlier event, relative to a later one at the same distance

    def compute_weights(self) -> Array:
        """Return the float32 weight of each offset from -`radius_events` to `radius_events`."""
        offsets = np.arange(-self.radius_events, self.radius_events + 1)
        weights = self.decay_per_event ** np.abs(offsets) * np.where(offsets > 0, 1, self.backward_weight)
        return np.asarray(weights, np.float32)


COOCCURRENCE_WINDOW = Window(radius_events=16, decay_per_event=0.85, backward_weight=0.5)
TRANSITION_WINDOW = Window(radius_events=5, decay_per_event=0.5, backward_weight=0.15)


@dataclass(frozen=True, eq=False, kw_only=True)
class CooccurrenceSignal(ItemToItemRetriever):
    """Item-to-item weights: decayed co-occurrences per event of the source, damped for popular targets."""

    name: ClassVar = "cooccurrence"
    about: ClassVar = "what follows what"
    prior_weights: ClassVar = {"binary": 2.5, "slow_decay": 5.0, "fast_decay": 5.0}

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        blocks = _compute_stale_rows(context, COOCCURRENCE_WINDOW, _divide_by_event_count)
        return cls.from_blocks(previous, np.flatnonzero(context.is_stale), blocks)


@dataclass(frozen=True, eq=False, kw_only=True)
class TransitionSignal(ItemToItemSignal):
    """Item-to-item weights: the logarithm of how often the target closely follows the source.

    A sum of logarithms favors a candidate that several of the user's items lead to.
    """

    name: ClassVar = "transition"
    about: ClassVar = CooccurrenceSignal.about

    @classmethod
    def is_applicable(cls, context: FitContext) -> bool:
        dataset = context.dataset
        max_event_count = MAX_TRANSITION_BASKET_EVENTS * dataset.partitions.map_sum(_count_baskets)
        return bool(MIN_TRANSITION_EVENTS <= dataset.event_count <= max_event_count)

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        blocks = _compute_stale_rows(
            context, TRANSITION_WINDOW, lambda sums, _: np.log1p(TRANSITION_SCALE * sums)
        )
        return cls.from_blocks(previous, np.flatnonzero(context.is_stale), blocks)


def _count_baskets(shop: Shop) -> int:
    return int(shop.positive_histories.is_basket_start.sum())


def _divide_by_event_count(sums: Array, event_counts: Array) -> Array:
    return np.asarray(sums / (event_counts + SHRINKAGE_EVENTS))


def _compute_stale_rows(
    context: FitContext, window: Window, transform: Callable[[Array, Array], Array]
) -> list[CsrMatrix]:
    """Return the neighbor weights of the stale items, in blocks of rows.

    `transform` maps damped co-occurrence sums, and the event count of each one's source item, to weights.
    """
    partitions = context.dataset.partitions
    seeds = partitions.make_seeds(context.options.seed)
    sequences = partitions.map_partitions(_EventSequences, context.is_stale, seeds)
    damping = (context.dataset.buyer_counts + 3) ** np.float32(-0.25)

    def compute_block(block: slice) -> CsrMatrix:
        sums, event_counts = sequences.map_sum(
            _EventSequences.count_cooccurrences, block, damping, window.compute_weights()
        )
        weights = transform(sums.data, event_counts[get_row_indices(sums.indptr)])
        return _select_top_neighbors(replace_values(sums, weights))

    blocks = split_range(int(context.is_stale.sum()), BLOCK_ITEMS)
    return map_in_threads(compute_block, blocks, context.options.threads)


def _select_top_neighbors(matrix: CsrMatrix) -> CsrMatrix:
    """Return the largest entries of each row of `matrix`, sorted."""
    rows = get_row_indices(matrix.indptr)
    positions = np.arange(matrix.nnz) - matrix.indptr[rows]
    shape = (matrix.shape[0], np.diff(matrix.indptr).max(initial=0))
    neighbors = np.zeros(shape, np.int32)
    neighbors[rows, positions] = matrix.indices
    weights = np.zeros(shape, np.float32)
    weights[rows, positions] = matrix.data
    return build_neighbor_matrix(neighbors, weights, matrix.shape[1])


class _EventSequences:
    """One partition's positive events in sequence, with an inverted index from stale items to events."""

    def __init__(self, shop: Shop, is_stale: Array, seed: list[int]) -> None:
        self.histories = histories = shop.positive_histories
        # Events within a basket have no order, so they are shuffled.
        rng = np.random.default_rng(seed)
        order = np.argsort(
            histories.is_basket_start.cumsum() + rng.random(len(histories.items)) / 2, kind="stable"
        )
        self.items = items = histories.items[order]
        weights = histories.weights[order].clip(max=1)
        del order  # lowers peak memory
        # A user who buys the same two items repeatedly then counts about once.
        self.weights = weights / np.sqrt(_count_repeats(histories.indptr, items, len(is_stale)))
        stale_events = np.flatnonzero(is_stale[items]).astype(np.int32)
        self.item_events = stale_events[np.argsort(items[stale_events], kind="stable")]
        self.item_indptr = np.append(0, np.bincount(items, minlength=len(is_stale))[is_stale].cumsum())

    def count_cooccurrences(
        self, block: slice, damping: Array, window_weights: Array
    ) -> tuple[CsrMatrix, Array]:
        """Return the largest co-occurrence sums of a `block` of the stale items, and their event counts.

        Each sum is multiplied by the `damping` of its target item. See `Window` for `window_weights`.
        """
        item_indptr = self.item_indptr[block.start : block.stop + 1]
        neighbors, sums = _find_top_cooccurrences(
            item_indptr,
            self.item_events,
            self.items,
            self.weights,
            self.histories.users,
            self.histories.indptr,
            damping,
            window_weights,
        )
        return build_neighbor_matrix(neighbors, sums, len(damping)), np.diff(item_indptr)


@kernel
def _count_repeats(user_indptr: Array, items: Array, item_count: int) -> Array:
    """Return for each event how many events its user has for its item."""
    repeat_counts = np.empty(len(items), np.float32)
    counts_by_item = np.zeros(item_count, np.float32)
    for user in range(len(user_indptr) - 1):
        for event in range(user_indptr[user], user_indptr[user + 1]):
            counts_by_item[items[event]] += 1
        for event in range(user_indptr[user], user_indptr[user + 1]):
            repeat_counts[event] = counts_by_item[items[event]]
        for event in range(user_indptr[user], user_indptr[user + 1]):
            counts_by_item[items[event]] = 0
    return repeat_counts


@kernel
def _find_top_cooccurrences(
    item_indptr: Array,
    item_events: Array,
    items: Array,
    weights: Array,
    users: Array,
    user_indptr: Array,
    damping: Array,
    window_weights: Array,
) -> tuple[Array, Array]:
    """Return the neighbors and damped co-occurrence sums of source items: both (sources, MAX_NEIGHBORS).

    Source r has the events `item_events[item_indptr[r]:item_indptr[r + 1]]`. `items`, `weights` and
    `users` have one value per event, and `damping` one per item. Unused slots have a zero sum.
    """
    neighbors = np.zeros((len(item_indptr) - 1, MAX_NEIGHBORS), np.int32)
    top_sums = np.zeros(neighbors.shape, np.float32)
    sums = np.zeros(len(damping), np.float32)
    summed_items = np.empty(len(damping) + 1, np.int32)
    radius = len(window_weights) // 2
    for source in range(len(neighbors)):
        summed_count = 0
        for event in item_events[item_indptr[source] : item_indptr[source + 1]]:
            window_start = max(event - radius, user_indptr[users[event]])
            window_stop = min(event + radius + 1, user_indptr[users[event] + 1])
            for other in range(window_start, window_stop):
                if items[other] != items[event]:
                    summed_items[summed_count] = items[other]
                    summed_count += sums[items[other]] == 0
                    sums[items[other]] += (
                        window_weights[other - event + radius] * weights[event] * weights[other]
                    )
        for item in summed_items[:summed_count]:
            damped_sum = sums[item] * damping[item]
            if damped_sum > top_sums[source, 0]:
                replace_heap_root(top_sums[source], neighbors[source], damped_sum, item)
            sums[item] = 0
    return neighbors, top_sums
