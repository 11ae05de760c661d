"""Row operations, threading, partitions, linear algebra and top-k selection."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridrec_core.numeric import linalg
from hybridrec_core.numeric.arrays import (
    CsrMatrix,
    grow_rows,
    normalize_l1,
    normalize_l2,
    set_rows,
    set_rows_in_place,
)
from hybridrec_core.numeric.parallel import map_in_threads, split_range
from hybridrec_core.numeric.partitions import Partitions, PerPartition
from hybridrec_core.numeric.scratch import get_scratch_table
from hybridrec_core.numeric.topk import find_top_indices, replace_heap_root
from hybridrec_core.retrieval.embedding_index import EmbeddingIndex
from hybridrec_core.retrieval.filters import EligibleItems, Exclusions


def make_array_with_capacity():
    """Return 64 distinct rows in a buffer that has spare rows."""
    return set_rows(np.zeros((0, 2)), np.arange(64), np.arange(128.0).reshape(64, 2))


def append_row(array, value):
    return set_rows(array, np.array([len(array)]), np.full((1, 2), value))


@pytest.mark.parametrize("convert", [np.asarray, CsrMatrix], ids=["dense", "sparse"])
def test_set_rows_overwrites_appends_and_pads_without_changing_its_input(convert):
    matrix = convert(np.array([[1.0, 2], [3, 4]]))
    result = set_rows(matrix, np.array([3, 0]), convert(np.array([[5.0, 6], [7, 0]])))
    assert CsrMatrix(result).toarray().tolist() == [[7, 0], [3, 4], [0, 0], [5, 6]]
    assert CsrMatrix(matrix).toarray().tolist() == [[1, 2], [3, 4]]


def test_two_successors_of_one_array_are_independent():
    original = make_array_with_capacity()
    first = append_row(original, -1)
    second = append_row(original, -2)
    assert np.shares_memory(first, original)
    assert first[-1].tolist() == [-1, -1]
    assert second[-1].tolist() == [-2, -2]
    assert grow_rows(original, 65)[-1].tolist() == [0, 0]
    np.testing.assert_array_equal(original, make_array_with_capacity())


def test_concurrent_successors_are_independent():
    original = make_array_with_capacity()
    with ThreadPoolExecutor(4) as pool:
        successors = list(pool.map(lambda value: append_row(original, value), range(16)))
    assert [successor[-1, 0] for successor in successors] == list(range(16))


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(-3, 2)), max_size=30))
def test_no_sequence_of_updates_changes_an_earlier_version(updates):
    versions = [make_array_with_capacity()]
    expected = [versions[0].tolist()]
    for value, (choice, offset) in enumerate(updates):
        parent_index = choice % len(versions)
        row_index = len(versions[parent_index]) + offset
        versions.append(set_rows(versions[parent_index], np.array([row_index]), np.full((1, 2), value)))
        rows = expected[parent_index] + [[0, 0]] * (offset + 1)
        rows[row_index] = [value, value]
        expected.append(rows)
    assert [version.tolist() for version in versions] == expected


@pytest.mark.parametrize(
    "derive",
    [lambda array: array[:10], lambda array: array[::-1], lambda array: pickle.loads(pickle.dumps(array))],
    ids=["prefix", "reversed", "pickled"],
)
def test_growing_a_derived_array_leaves_the_original_unchanged(derive):
    original = make_array_with_capacity()
    derived = derive(original)
    assert append_row(derived, -1).tolist() == [*derived.tolist(), [-1, -1]]
    np.testing.assert_array_equal(original, make_array_with_capacity())


def test_appending_copies_a_constant_number_of_rows_on_average():
    array = np.zeros((10_000, 2))
    copied_row_count = 0
    for value in range(5000):
        successor = append_row(array, value)
        if not np.shares_memory(successor, array):
            copied_row_count += len(array)
        array = successor
    assert array[10_000:, 0].tolist() == list(range(5000))
    assert copied_row_count / 5000 < 20


def test_set_rows_in_place_overwrites_without_a_copy():
    array = make_array_with_capacity()
    result = set_rows_in_place(array, np.array([0, 65]), np.array([[-1, -1], [-2, -2]]))
    assert np.shares_memory(result, array)
    assert result[[0, 1, 64, 65], 0].tolist() == [-1, 2, 0, -2]


def test_normalization_leaves_a_zero_row_zero():
    matrix = np.array([[3, 4], [0, 0]], np.float32)
    np.testing.assert_allclose(normalize_l1(matrix), [[3 / 7, 4 / 7], [0, 0]])
    np.testing.assert_allclose(normalize_l2(matrix), [[0.6, 0.8], [0, 0]])
    np.testing.assert_allclose(normalize_l2(CsrMatrix(matrix)).toarray(), [[0.6, 0.8], [0, 0]])


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_map_in_threads_preserves_order(thread_count):
    assert map_in_threads(str, range(7), thread_count) == list("0123456")


def test_split_range_covers_the_range():
    assert split_range(5, 2) == [slice(0, 2), slice(2, 4), slice(4, 5)]
    assert split_range(0, 2) == [slice(0, 0)]


def test_partitions_receive_their_arguments_and_sum_by_field():
    partitions = Partitions([1, 2])
    assert partitions.map_collect(lambda *values: values, 5, PerPartition("ab")) == [(1, 5, "a"), (2, 5, "b")]
    assert partitions.map_partitions(lambda value: -value).map_sum(lambda value: (value, 1)) == (-3, 2)
    assert partitions.make_seeds(7) == ([7, 0], [7, 1])


def make_positive_definite(order):
    factor = np.random.default_rng(0).normal(size=(order, order))
    return (factor @ factor.T + np.eye(order)).astype(np.float32)


def test_conjugate_gradient_solves_every_system():
    matrix = make_positive_definite(4)
    diagonal = np.array([1, 2, 3, 4], np.float32)
    targets = np.random.default_rng(1).normal(size=(3, 4)).astype(np.float32)
    solutions = np.zeros_like(targets)
    state = linalg.start_conjugate_gradient(solutions)
    linalg.advance_conjugate_gradient(solutions, state, state[0] @ matrix - targets, diagonal)
    for _ in range(4):
        linalg.advance_conjugate_gradient(solutions, state, state[0] @ matrix, diagonal)
    np.testing.assert_allclose(solutions @ (matrix + np.diag(diagonal)), targets, atol=1e-4)


def test_inversion_matches_numpy_and_rejects_an_indefinite_matrix():
    matrix = make_positive_definite(6)
    expected = np.tril(np.linalg.inv(matrix))
    linalg.invert_positive_definite(matrix)
    np.testing.assert_allclose(np.tril(matrix), expected, atol=1e-5)
    with pytest.raises(ArithmeticError, match="not positive definite"):
        linalg.invert_positive_definite(-np.eye(2, dtype=np.float32))


def test_the_heap_retains_the_largest_keys():
    scores = np.random.default_rng(0).random(200, np.float32)
    keys = np.full(10, -np.inf, np.float32)
    values = np.full(10, -1, np.int32)
    for index, score in enumerate(scores):
        if score > keys[0]:
            replace_heap_root(keys, values, score, index)
    assert set(values) == set(np.argsort(scores)[-10:])


@pytest.mark.parametrize(("count", "expected"), [(1, [2]), (3, [2, 1, 3]), (9, [2, 1, 3, 0])])
def test_top_indices_are_ordered_by_score_then_index(count, expected):
    assert find_top_indices(np.array([0.0, 5, 9, 5]), count).tolist() == expected


@pytest.mark.parametrize(("item_count", "dimension_count"), [(0, 4), (1, 1), (33, 7), (500, 192), (40, 5000)])
def test_an_embedding_index_finds_the_allowed_items_with_the_highest_scores(item_count, dimension_count):
    rng = np.random.default_rng(0)
    items = rng.permutation(600)[:item_count].astype(np.int32)
    embeddings = rng.random((item_count, dimension_count), np.float32) * rng.random(
        (item_count, 1), np.float32
    )
    biases = rng.normal(size=item_count)
    queries = rng.normal(1, 1, (3, dimension_count)).astype(np.float32)
    queries[2] = 0
    eligible = EligibleItems(rng.random(600) < 0.8)
    exclusions = Exclusions(np.array([0, 100, 100, 100]), rng.integers(-1, 600, 100).astype(np.int32))

    found = EmbeddingIndex.from_embeddings(items, embeddings, biases).find_top_items(
        queries, eligible, exclusions, 10
    )

    for user, query in enumerate(queries):
        excluded_items = exclusions.items[exclusions.indptr[user] : exclusions.indptr[user + 1]]
        is_allowed = eligible.mask[items] & ~np.isin(items, excluded_items)
        scores = embeddings @ query + biases
        is_found = np.isin(items, found[user])
        assert is_found.sum() == (found[user] >= 0).sum() == min(10, is_allowed.sum())
        assert is_allowed[is_found].all()
        tolerance = 0.01 * np.linalg.norm(query)
        assert (
            scores[is_allowed & ~is_found].max(initial=-np.inf)
            <= scores[is_found].min(initial=np.inf) + tolerance
        )
    assert not get_scratch_table(600).any()


@pytest.mark.parametrize("count", [0, 1, 7, 50, 60])
def test_top_indices_break_ties_by_index(count):
    scores = np.random.default_rng(0).choice([-np.inf, 0, 1, 2, np.inf], 50)
    expected = sorted(range(50), key=lambda index: -scores[index])[:count]
    assert find_top_indices(scores, count).tolist() == expected
