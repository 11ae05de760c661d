"""Selecting and merging candidates. A candidate set is int32 item rows, (users, slots), padded with -1.

A kernel's `table` is from `get_scratch_table`.
"""

import numpy as np

from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.scratch import get_scratch_table
from hybridrec_core.numeric.topk import replace_heap_root
from hybridrec_core.retrieval.filters import EligibleItems, Exclusions


def create_empty_candidates(user_count: int) -> Array:
    """Return a candidate set with no slots."""
    return np.empty((user_count, 0), np.int32)


def select_top_candidates(
    pool: Array, scores: Array, eligible: EligibleItems, exclusions: Exclusions, count: int
) -> Array:
    """Return each user's `count` highest-scoring allowed items of `pool`, unordered.

    `pool` holds item rows, and `scores` is (users, len(pool)); extra columns are ignored.
    """
    table = get_scratch_table(len(eligible.mask))
    return _select_top_items(pool, scores, eligible.mask, *exclusions, table, count)


def select_first_candidates(
    pool: Array, eligible: EligibleItems, exclusions: Exclusions, count: int
) -> Array:
    """Return each user's first `count` allowed items of `pool`, which holds distinct item rows."""
    table = get_scratch_table(len(eligible.mask))
    return _select_first_items(pool, eligible.mask, *exclusions, table, count)


def merge_candidates(candidate_sets: list[Array], eligible: EligibleItems, exclusions: Exclusions) -> Array:
    """Return each user's union of `candidate_sets`, in order, without ineligible or excluded items."""
    table = get_scratch_table(len(eligible.mask))
    return _merge_items(np.concatenate(candidate_sets, axis=1), eligible.mask, *exclusions, table)


@kernel
def fill_table(table: Array, indices: Array, value: int) -> None:
    """Set `table[indices]` to `value`."""
    for index in indices:
        table[index] = value


@kernel
def _select_top_items(
    pool: Array,
    scores: Array,
    is_eligible: Array,
    excluded_indptr: Array,
    excluded_items: Array,
    table: Array,
    count: int,
) -> Array:
    """The kernel of `select_top_candidates`."""
    candidates = np.full((len(scores), count), -1, np.int32)
    heap_scores = np.empty(count, np.float32)
    for user in range(len(scores)):
        user_exclusions = excluded_items[excluded_indptr[user] : excluded_indptr[user + 1]]
        fill_table(table, user_exclusions, 1)
        heap_items = candidates[user]
        heap_scores[:] = -np.inf
        threshold = heap_scores[0]
        for index in range(len(pool)):
            score = scores[user, index]
            if score > threshold and is_eligible[pool[index]] and not table[pool[index]]:
                replace_heap_root(heap_scores, heap_items, score, pool[index])
                threshold = heap_scores[0]
        fill_table(table, user_exclusions, 0)
    return candidates


@kernel
def _select_first_items(
    pool: Array, is_eligible: Array, excluded_indptr: Array, excluded_items: Array, table: Array, count: int
) -> Array:
    """The kernel of `select_first_candidates`."""
    candidates = np.full((len(excluded_indptr) - 1, count), -1, np.int32)
    for user in range(len(candidates)):
        user_exclusions = excluded_items[excluded_indptr[user] : excluded_indptr[user + 1]]
        fill_table(table, user_exclusions, 1)
        selected_count = 0
        for item in pool:
            if selected_count == count:
                break
            if is_eligible[item] and not table[item]:
                candidates[user, selected_count] = item
                selected_count += 1
        fill_table(table, user_exclusions, 0)
    return candidates


@kernel
def _merge_items(
    candidates: Array, is_eligible: Array, excluded_indptr: Array, excluded_items: Array, table: Array
) -> Array:
    """Return each row's distinct allowed items of `candidates`, padded to the longest."""
    merged = np.full(candidates.shape, -1, np.int32)
    slot_count = 0
    for user in range(len(candidates)):
        user_exclusions = excluded_items[excluded_indptr[user] : excluded_indptr[user + 1]]
        fill_table(table, user_exclusions, 1)
        count = 0
        for item in candidates[user]:
            if item >= 0 and is_eligible[item] and not table[item]:
                table[item] = 1
                merged[user, count] = item
                count += 1
        fill_table(table, user_exclusions, 0)
        fill_table(table, merged[user, :count], 0)
        slot_count = max(slot_count, count)
    return merged[:, :slot_count].copy()
