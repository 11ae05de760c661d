"""Holdout splits: folds that the ranker is trained on, and test splits for evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.interactions import Histories, encode_pairs
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.errors import InvalidInputError
from hybridrec_core.numeric.arrays import Array, CsrMatrix, build_csr_matrix

FOLD_COUNT = 2
HOLDOUT_EVENT_FRACTION = 0.1  # the latest events, held out by each fold
COLD_ITEM_FRACTION = 0.1  # items whose every event is held out by a fold
MIN_COLD_ITEM_BUYERS = 3
MAX_COLD_ITEMS = 1000
MAX_FOLD_QUERIES = 12_000
MAX_INPUT_EVENTS = 4096  # in the input history of a fold's query
MIN_RETURNING_FRACTION = 0.2  # of users; with fewer, a time cutoff alone gives too few queries
MAX_TEST_USERS = 10_000  # beyond that, a random sample
MIN_COLD_TEST_POOL = 20  # purchased items with content that a cold-item test needs


@dataclass(frozen=True)
class HoldoutSet:
    """Queries: given history n of `inputs`, which eligible items are purchased in history n of `targets`?"""

    inputs: Histories
    targets: Histories
    eligible: Array  # bool, (items,)
    repeats: bool = False  # whether an item purchased in the input history counts as relevant
    unseen: bool = False  # whether any positive event is relevant, but only of an item that the input lacks

    def __len__(self) -> int:
        return len(self.inputs)

    @cached_property
    def ground_truth(self) -> CsrMatrix:
        """(queries, items): the relevance gain of each relevant item, which is its purchases' weight."""
        inputs = self.inputs
        targets = self.targets
        shape = (len(self), len(self.eligible))
        weights = targets.weights * (targets.exclusion_flags | self.unseen) * self.eligible[targets.items]
        gains = build_csr_matrix(targets.users, targets.items, weights, shape)
        if self.unseen:
            gains -= gains * self.input_counts.sign()
        elif not self.repeats:
            gains -= (
                gains * build_csr_matrix(inputs.users, inputs.items, inputs.exclusion_flags, shape).sign()
            )
        gains.eliminate_zeros()
        return gains

    @property
    def relevant_counts(self) -> Array:
        """The number of relevant items of each query."""
        return np.diff(self.ground_truth.indptr)

    @cached_property
    def input_counts(self) -> CsrMatrix:
        """(queries, items): the number of events in the input history."""
        inputs = self.inputs
        shape = (len(self), len(self.eligible))
        return build_csr_matrix(inputs.users, inputs.items, np.ones(len(inputs.items)), shape)

    def get_gains(self, items: Array, queries: slice = slice(None)) -> Array:
        """Return the relevance gain of each of `items`, which has a row for each of `queries`; 0 at -1."""
        return gather_entries(self.ground_truth, items, queries)

    def find_scorable_queries(self) -> Array:
        """Return the indices of the queries that have both an input history and a relevant item."""
        return np.flatnonzero(self.relevant_counts * self.inputs.lengths)

    def select_scorable(self, max_count: int | None = None) -> HoldoutSet:
        """Return the first `max_count` queries of `find_scorable_queries`, by default all."""
        return self.take_queries(self.find_scorable_queries()[:max_count])

    def take_queries(self, indices: Array) -> HoldoutSet:
        """Return the queries at `indices`."""
        return replace(self, inputs=self.inputs[indices], targets=self.targets[indices])


def gather_entries(matrix: CsrMatrix, columns: Array, rows: slice) -> Array:
    """Return `result[r, c] = matrix[rows][r, columns[r, c]]`, with 0 where `columns` is padded with -1."""
    if not columns.size:
        return np.zeros(columns.shape, np.float32)
    row_indices = np.broadcast_to(np.arange(matrix.shape[0])[rows, None], columns.shape)
    values = np.asarray(matrix[row_indices.ravel(), columns.ravel()]).reshape(columns.shape)
    return np.where(columns >= 0, values, 0)


class Fold(NamedTuple):
    """A training set for the signals, and the holdout sets from which ranker examples are built."""

    train: PartitionedShop
    warm_holdout: HoldoutSet  # the purchases that followed the training set
    cold_holdout: HoldoutSet  # the purchases of items that have no event in it
    unseen_holdout: HoldoutSet  # items that users met for the first time after the training set


class _FoldHistories(NamedTuple):
    """The queries of a fold that come from one partition."""

    warm_inputs: Histories
    warm_targets: Histories
    cold_inputs: Histories
    cold_targets: Histories
    unseen_inputs: Histories
    unseen_targets: Histories


def generate_folds(dataset: PartitionedShop, seed: int) -> Iterator[Fold]:
    """Yield `FOLD_COUNT` folds, the earliest cutoff first.

    Each has its own cold items, and holds out the period before that of the next fold, so that the
    ranker is trained on more than one season.
    """
    has_content = np.array([item.has_content for item in dataset.items], bool)
    pool = np.flatnonzero(has_content & (dataset.buyer_counts >= MIN_COLD_ITEM_BUYERS))
    cold_count = min(int(len(pool) * COLD_ITEM_FRACTION), MAX_COLD_ITEMS)
    shuffled_pool = np.random.default_rng(seed).permutation(pool)
    cold_items = shuffled_pool[: FOLD_COUNT * cold_count].reshape(FOLD_COUNT, cold_count)
    cutoffs = [
        dataset.find_cutoff_time(1 - (1 - HOLDOUT_EVENT_FRACTION) ** (index + 1))
        for index in range(FOLD_COUNT)
    ]
    for index in reversed(range(FOLD_COUNT)):
        is_cold = np.isin(np.arange(len(dataset.items)), cold_items[index])
        yield _build_fold(dataset, cutoffs[: index + 1], is_cold, seed)


def _build_fold(dataset: PartitionedShop, cutoffs: list[float], is_cold: Array, seed: int) -> Fold:
    """Split `dataset` into a fold's training set and holdout sets.

    Args:
        cutoffs: the cutoff times of the later folds and, last, of this one.
        is_cold: bool (items,), the items to leave out of the training set.
    """
    partitions = dataset.partitions
    query_count = MAX_FOLD_QUERIES // len(partitions)
    splits = partitions.map_partitions(
        _split_partition, cutoffs, is_cold, query_count, partitions.make_seeds(seed)
    )
    queries = _FoldHistories(
        *map(Histories.concatenate, zip(*splits.map_collect(itemgetter(1)), strict=True))
    )
    launch_times = dataset.launch_times
    end_time = cutoffs[-2] if len(cutoffs) > 1 else dataset.latest_time
    # An item that was not yet on sale is no evidence against new items.
    is_eligible = ~is_cold & ~(launch_times > end_time)
    fold_launch_times = np.where(is_cold & ~np.isnan(launch_times), cutoffs[-1], launch_times)
    return Fold(
        train=PartitionedShop(splits.map_partitions(itemgetter(0)), dataset.items, fold_launch_times),
        warm_holdout=HoldoutSet(queries.warm_inputs, queries.warm_targets, is_eligible),
        unseen_holdout=HoldoutSet(queries.unseen_inputs, queries.unseen_targets, is_eligible, unseen=True),
        cold_holdout=HoldoutSet(queries.cold_inputs, queries.cold_targets, is_cold),
    )


def _split_partition(
    shop: Shop, cutoffs: list[float], is_cold: Array, query_count: int, seed: list[int]
) -> tuple[Shop, _FoldHistories]:
    """Return the training set and the queries of one partition.

    The events after each of the descending `cutoffs` are removed in turn, and those of the last give up
    to `query_count` warm queries. Removing the items in `is_cold` gives a third as many cold queries.
    """
    rng = np.random.default_rng(seed)
    train = shop.histories
    for cutoff in cutoffs:
        is_held_out, inputs, targets = _hold_out_latest(train, cutoff, query_count, rng)
        unsplit = train
        train = train.filter_events(~is_held_out)
    train = train.filter_events(~is_cold[train.items])
    cold_events = shop.histories.filter_events(is_cold[shop.histories.items])
    cold_users = rng.permutation(np.flatnonzero(cold_events.lengths))[: query_count // 3]
    unseen_inputs, unseen_targets = _select_discoveries(unsplit, is_held_out, query_count, rng)
    queries = _FoldHistories(
        warm_inputs=inputs.filter_events(~is_cold[inputs.items]),
        warm_targets=targets,
        cold_inputs=train[cold_users],
        cold_targets=cold_events[cold_users],
        unseen_inputs=unseen_inputs.filter_events(~is_cold[unseen_inputs.items]),
        unseen_targets=unseen_targets,
    )
    return Shop(shop.users, shop.items, train), queries


def _hold_out_latest(
    histories: Histories, cutoff: float, query_count: int, rng: np.random.Generator
) -> tuple[Array, Histories, Histories]:
    """Return a mask of the events to hold out, and the inputs and targets of up to `query_count` queries.

    A returning user, who has events on both sides of `cutoff`, gives one query about all that follows it.
    If few users return, others give a query about each of their last few baskets.
    """
    user_count = len(histories)
    is_held_out = histories.times > cutoff
    user_stops = histories.indptr[1:]
    user_splits = user_stops - np.bincount(histories.users[is_held_out], minlength=user_count)
    is_returning = (histories.indptr[:-1] < user_splits) & (user_splits < user_stops)
    if is_returning.sum() <= 1 and histories.exclusion_flags.all():
        # In untimed purchases sorted by user, the cutoff would only discard whole users.
        is_held_out[:] = False
        is_returning[:] = False

    basket_starts = np.flatnonzero(histories.is_basket_start)
    basket_stops = np.append(basket_starts[1:], len(is_held_out))
    basket_users = histories.users[basket_starts]
    basket_counts = np.bincount(basket_users, minlength=user_count)
    skip_probability = is_returning.sum() / max(user_count, 1) / MIN_RETURNING_FRACTION
    is_fallback_user = ~is_returning & (basket_counts > 1) & (rng.random(user_count) > skip_probability)
    queries_per_user = query_count / max(int(is_fallback_user.sum()), 1)
    is_sampled_user = is_fallback_user & (rng.random(user_count) < queries_per_user)
    target_counts = np.minimum(queries_per_user, basket_counts / 10).clip(1) * is_sampled_user
    positions_from_end = basket_counts.cumsum()[basket_users] - np.arange(len(basket_starts))
    is_target_basket = positions_from_end <= target_counts[basket_users]
    is_held_out |= np.repeat(is_target_basket, basket_stops - basket_starts)

    query_users = np.concatenate([np.flatnonzero(is_returning), basket_users[is_target_basket]])
    sample = rng.permutation(len(query_users))[:query_count]
    target_starts = np.concatenate([user_splits[is_returning], basket_starts[is_target_basket]])[sample]
    target_stops = np.concatenate([user_stops[is_returning], basket_stops[is_target_basket]])[sample]
    input_starts = np.maximum(histories.indptr[query_users[sample]], target_starts - MAX_INPUT_EVENTS)
    inputs = histories.take_ranges(input_starts, target_starts)
    return is_held_out, inputs, histories.take_ranges(target_starts, target_stops)


def _select_discoveries(
    histories: Histories, is_held_out: Array, query_count: int, rng: np.random.Generator
) -> tuple[Histories, Histories]:
    """Return the inputs and targets of up to `query_count` queries about a user's next new item.

    A target is a held-out basket that holds the user's first event of some item, and its input is all that
    precedes it. A user's chance of a query grows only with the root of their number of such baskets.
    """
    users = np.unique(histories.users[is_held_out])
    is_held_out = is_held_out[np.isin(histories.users, users)]
    histories = histories[users]
    _, first_events = np.unique(encode_pairs(histories.users, histories.items), return_index=True)
    basket_bounds = np.append(np.flatnonzero(histories.is_basket_start), len(is_held_out))
    baskets = np.unique(np.searchsorted(basket_bounds, first_events[is_held_out[first_events]], "right") - 1)
    baskets = baskets[basket_bounds[baskets] > histories.indptr[histories.users[basket_bounds[baskets]]]]
    basket_users = histories.users[basket_bounds[baskets]]
    sort_keys = rng.random(len(baskets)) * np.sqrt(np.bincount(basket_users)[basket_users])
    sample = np.argsort(sort_keys)[: min(query_count, np.count_nonzero(sort_keys < 1))]
    target_starts = basket_bounds[baskets[sample]]
    input_starts = np.maximum(histories.indptr[basket_users[sample]], target_starts - MAX_INPUT_EVENTS)
    targets = histories.take_ranges(target_starts, basket_bounds[baskets[sample] + 1])
    return histories.take_ranges(input_starts, target_starts), targets


def split_recent_events(
    dataset: PartitionedShop, cutoff: float, query_count: int, seed: int
) -> tuple[HoldoutSet, HoldoutSet]:
    """Return up to `query_count` queries about purchases after `cutoff`, and as many about unseen items."""
    partitions = dataset.partitions
    results = partitions.map_collect(
        _split_recent_partition, cutoff, query_count // len(partitions), partitions.make_seeds(seed)
    )
    inputs, targets, unseen_inputs, unseen_targets = map(Histories.concatenate, zip(*results, strict=True))
    is_launched = ~(dataset.launch_times > dataset.latest_time)
    unseen_holdout = HoldoutSet(unseen_inputs, unseen_targets, is_launched, unseen=True)
    return HoldoutSet(inputs, targets, is_launched), unseen_holdout


def _split_recent_partition(
    shop: Shop, cutoff: float, query_count: int, seed: list[int]
) -> tuple[Histories, Histories, Histories, Histories]:
    """Return one partition's inputs and targets of each holdout set of `split_recent_events`."""
    rng = np.random.default_rng(seed)
    histories = shop.histories[np.unique(shop.histories.users[shop.histories.times > cutoff])]
    is_recent = histories.times > cutoff
    splits = histories.indptr[1:] - np.bincount(histories.users[is_recent], minlength=len(histories))
    users = rng.permutation(np.flatnonzero(splits > histories.indptr[:-1]))[:query_count]
    input_starts = np.maximum(histories.indptr[users], splits[users] - MAX_INPUT_EVENTS)
    inputs = histories.take_ranges(input_starts, splits[users])
    targets = histories.take_ranges(splits[users], histories.indptr[users + 1])
    return inputs, targets, *_select_discoveries(histories, is_recent, query_count, rng)


@dataclass(frozen=True)
class EvaluationSplit:
    """A training set, and one test query for each of a sample of its users."""

    train: Shop
    users: Array  # the user index of each query
    holdout: HoldoutSet


def split_last_purchase(shop: Shop, repeats: bool, rng: np.random.Generator) -> EvaluationSplit:
    """Hold out each user's last purchase (of a last basket, a random item) and all later events.

    Raises InvalidInputError if no query is scorable.
    """
    histories = shop.histories
    users = histories.users
    is_purchase = histories.exclusion_flags & (histories.weights > 0)
    purchases = np.flatnonzero(is_purchase & (histories.lengths[users] > 1))
    order = np.lexsort((rng.random(len(purchases)), histories.times[purchases], users[purchases]))
    purchases = purchases[order]
    last_purchases = purchases[np.diff(users[purchases], append=-1) != 0]
    target_items = np.full(len(histories), -1)
    target_items[users[last_purchases]] = histories.items[last_purchases]
    target_times = np.full(len(histories), np.inf)
    target_times[users[last_purchases]] = histories.times[last_purchases]
    # A simultaneous view or return of the target item would leak it.
    is_target = (histories.times == target_times[users]) & (histories.items == target_items[users])
    return _build_split(shop, is_target | (histories.times > target_times[users]), repeats, rng)


def split_by_time(shop: Shop, cutoff: float, repeats: bool, rng: np.random.Generator) -> EvaluationSplit:
    """Hold out the events after the time `cutoff`. Raises InvalidInputError if no query is scorable."""
    return _build_split(shop, shop.histories.times > cutoff, repeats, rng)


def split_random_folds(shop: Shop, fold_count: int, rng: np.random.Generator) -> list[EvaluationSplit]:
    """Return `fold_count` cross-validation splits, each (user, item) pair being held out in one.

    Raises InvalidInputError if a split has no scorable query.
    """
    histories = shop.histories
    _, pair_indices = np.unique(encode_pairs(histories.users, histories.items), return_inverse=True)
    event_folds = rng.integers(fold_count, size=len(pair_indices))[pair_indices]
    return [_build_split(shop, event_folds == fold, False, rng) for fold in range(fold_count)]


def split_cold_items(shop: Shop, rng: np.random.Generator) -> EvaluationSplit | None:
    """Hold out all events of a tenth of the purchased items that have content; None if there are too few."""
    pool = np.flatnonzero(np.array([item.has_content for item in shop.items]) & (shop.buyer_counts > 0))
    if len(pool) < MIN_COLD_TEST_POOL:
        return None
    is_cold = np.zeros(len(shop.items), bool)
    is_cold[rng.choice(pool, min(len(pool) // 10, MAX_COLD_ITEMS), replace=False)] = True
    try:
        return _build_split(shop, is_cold[shop.histories.items], False, rng, eligible=is_cold)
    except InvalidInputError:
        return None


def _build_split(
    shop: Shop, is_held_out: Array, repeats: bool, rng: np.random.Generator, eligible: Array | None = None
) -> EvaluationSplit:
    """Split `shop` by the event mask `is_held_out`. Raises InvalidInputError if no query is scorable.

    `eligible` defaults to the items purchased in the training set: the presence of any other in the
    catalogue would leak that it is purchased later.
    """
    train = shop.filter_events(~is_held_out)
    if eligible is None:
        eligible = train.buyer_counts > 0
    holdout = HoldoutSet(train.histories, shop.histories.filter_events(is_held_out), eligible, repeats)
    users = holdout.find_scorable_queries()
    if not len(users):
        raise InvalidInputError(
            "nothing to evaluate: no user has both earlier purchases and a held-out one to predict"
        )
    users = np.sort(rng.permutation(users)[:MAX_TEST_USERS])
    return EvaluationSplit(train, users, holdout.take_queries(users))
