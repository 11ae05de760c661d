"""Local kernel ridge regression: the weights with which an item's content neighbors predict it.

Exact kernel ridge regression would invert an items × items matrix. Each item is instead regressed on
its nearest purchased items, at a cost independent of the catalogue's size. An item is never its own
neighbor, so cold and warm items are predicted alike.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from hybridrec_core.data.content import ItemContent
from hybridrec_core.numeric.arrays import (
    Array,
    CsrArrays,
    CsrMatrix,
    build_csr_matrix,
    get_csr_arrays,
    get_row_indices,
    normalize_l2,
    stack_rows,
)
from hybridrec_core.numeric.parallel import kernel, map_in_threads, split_range
from hybridrec_core.numeric.topk import replace_heap_root

NEIGHBOR_COUNT = 56
PADDED_SIZE = 64  # the neighbors and the item itself, rounded up to whole SIMD registers
MAX_POSTINGS = 1000  # the most purchased items of a term or group, among which neighbors are searched
MAX_FEATURE_ITEMS = 8192  # the same limit for items that have feature vectors
SAME_GROUP_WEIGHT = 0.5  # in the kernel, where equal terms add 1, as do equal feature vectors
TASK_ITEMS = 512  # regressed by one thread at a time


@dataclass(frozen=True, eq=False, kw_only=True)
class NeighborIndex:
    """A search index over the content of the purchased items."""

    postings: CsrMatrix  # (terms + groups + 1, items): the inverted index
    feature_items: Array  # int32: the rows of the items searched by feature vector
    penalties: Array  # (items,): the ridge penalty, lower for an item with many buyers

    @classmethod
    def from_content(cls, content: ItemContent, buyer_counts: Array) -> Self:
        """Index the items whose `buyer_counts` are positive."""
        items = np.argsort(-buyer_counts, kind="stable")[: np.count_nonzero(buyer_counts)]
        by_column = _build_sparse_vectors(content, items).tocsc()
        columns = get_row_indices(by_column.indptr)
        mask = np.arange(by_column.nnz) - by_column.indptr[columns] < MAX_POSTINGS
        shape = (by_column.shape[1], len(buyer_counts))
        return cls(
            postings=build_csr_matrix(
                columns[mask], items[by_column.indices[mask]], by_column.data[mask], shape
            ),
            feature_items=items[content.features[items].any(axis=1)][:MAX_FEATURE_ITEMS].astype(np.int32),
            penalties=0.5 + 2.5 / buyer_counts.clip(0.1),
        )

    def compute_weights(self, content: ItemContent, rows: Array, thread_count: int = 1) -> CsrMatrix:
        """Return (len(rows), indexed items): the regression weights of the neighbors of the items `rows`."""
        item_count = len(self.penalties)
        indexed_features = normalize_l2(content.features[self.feature_items])

        def compute_block(block: slice) -> CsrMatrix:
            items = rows[block].astype(np.int32)
            features = normalize_l2(content.features[items])
            has_features = features.any(axis=1, keepdims=True)
            feature_similarities = np.exp(2 * (features @ indexed_features.T - 1)) * has_features
            neighbors = _find_neighbors(
                items,
                get_csr_arrays(_build_sparse_vectors(content, items)),
                get_csr_arrays(self.postings),
                self.feature_items,
                feature_similarities,
                item_count,
            )
            weights = _solve_regressions(
                items,
                neighbors,
                get_csr_arrays(content.tfidf),
                content.tfidf.shape[1],
                content.group_indices,
                content.features,
                self.penalties,
            )
            is_neighbor = neighbors >= 0
            row_indices, _ = np.nonzero(is_neighbor)
            shape = (len(items), item_count)
            return build_csr_matrix(row_indices, neighbors[is_neighbor], weights[is_neighbor], shape)

        return stack_rows(map_in_threads(compute_block, split_range(len(rows), TASK_ITEMS), thread_count))


def _build_sparse_vectors(content: ItemContent, rows: Array) -> CsrMatrix:
    """Return the TF-IDF and scaled group columns of the items `rows`."""
    groups = content.group_matrix[rows] * np.float32(SAME_GROUP_WEIGHT**0.5)
    groups.eliminate_zeros()
    return CsrMatrix(sparse.hstack([content.tfidf[rows], groups], format="csr"))


@kernel
def _find_neighbors(
    items: Array,
    vectors: CsrArrays,
    postings: CsrArrays,
    feature_items: Array,
    feature_similarities: Array,
    item_count: int,
) -> Array:
    """Return (len(items), NEIGHBOR_COUNT): the most similar other items, unordered, padded with -1.

    The similarity to `items[q]` is the dot product of row q of `vectors` with a column of `postings`,
    plus `feature_similarities[q, n]` for the item `feature_items[n]`.
    """
    neighbors = np.full((len(items), NEIGHBOR_COUNT), -1, np.int32)
    scores = np.zeros(item_count, np.float32)
    scored_items = np.empty(item_count + 1, np.int32)
    for query in range(len(items)):
        scored_count = 0
        for n in range(len(feature_items)):
            similarity = feature_similarities[query, n]
            scored_items[scored_count] = feature_items[n]
            scores[feature_items[n]] = similarity
            scored_count += similarity > 0
        for entry in range(vectors.indptr[query], vectors.indptr[query + 1]):
            column = vectors.indices[entry]
            value = vectors.data[entry]
            for n in range(postings.indptr[column], postings.indptr[column + 1]):
                item = postings.indices[n]
                scored_items[scored_count] = item
                scored_count += scores[item] == 0
                scores[item] += value * postings.data[n]
        heap_scores = np.zeros(NEIGHBOR_COUNT, np.float32)
        for item in scored_items[:scored_count]:
            if scores[item] > heap_scores[0] and item != items[query]:
                replace_heap_root(heap_scores, neighbors[query], scores[item], item)
            scores[item] = 0
    return neighbors


@kernel
def _solve_regressions(
    items: Array,
    neighbors: Array,
    tfidf: CsrArrays,
    term_count: int,
    groups: Array,
    features: Array,
    penalties: Array,
) -> Array:
    """Return, in the shape of `neighbors`, the w that solves (K + diag(penalties)) w = k for each item.

    K is the kernel among the item's neighbors, and k the kernel between them and the item. With c the
    cosine of two items' rows of `tfidf`, and s that of their `features`,

        kernel = (c + c³) / 2 + SAME_GROUP_WEIGHT × [same group] + exp(2s - 2).

    The item is the last row of one Cholesky factorization, which thus does the forward substitution.
    The factor is built a whole column at a time, which the compiler vectorizes.
    """
    weights = np.zeros(neighbors.shape, np.float32)
    last = neighbors.shape[1]
    members = np.full(PADDED_SIZE, -1, np.int32)
    row_by_term = np.full(term_count, -1, np.int32)
    factor = np.zeros((last, PADDED_SIZE), np.float32)  # transposed: factor[j] is column j
    column = np.zeros(PADDED_SIZE, np.float32)
    cosines = np.zeros(PADDED_SIZE, np.float32)
    for query in range(len(items)):
        for j in range(last):  # a slice assignment would take seconds to compile
            members[j] = neighbors[query, j]
        members[last] = items[query]
        member_terms = _gather_terms(members, tfidf, row_by_term)
        member_features = _gather_features(members, features)
        member_groups = groups[members] * (members >= 0)
        for j in range(last):
            neighbor = members[j]
            column[:] = 0
            if neighbor >= 0:
                for entry in range(tfidf.indptr[neighbor], tfidf.indptr[neighbor + 1]):
                    _add_scaled_row(
                        column, tfidf.data[entry], member_terms, row_by_term[tfidf.indices[entry]]
                    )
                for i in range(PADDED_SIZE):
                    c = column[i]
                    is_same_group = member_groups[i] == member_groups[j] > 0
                    column[i] = (c + c * c * c) / 2 + SAME_GROUP_WEIGHT * is_same_group
                if len(member_features):
                    cosines[:] = 0
                    for dimension in range(len(member_features)):
                        _add_scaled_row(cosines, member_features[dimension, j], member_features, dimension)
                    for i in range(j, last + 1):
                        column[i] += (cosines[i] != 0) * np.exp(cosines[i] + cosines[i] - np.float32(2))
                for earlier in range(j):
                    _add_scaled_row(column, -factor[earlier, j], factor, earlier)
            pivot = np.float32(np.sqrt(max(column[j] + penalties[neighbor], 0.1)))
            for i in range(PADDED_SIZE):
                factor[j, i] = column[i] / pivot
            factor[j, j] = pivot
        for j in range(last - 1, -1, -1):  # back substitution
            remainder = factor[j, last]
            for i in range(j + 1, last):
                remainder -= factor[j, i] * weights[query, i]
            weights[query, j] = remainder / factor[j, j]
    return weights


@kernel
def _add_scaled_row(vector: Array, scale: float, matrix: Array, row: int) -> None:
    """Add `scale` × `matrix[row]` to `vector`, of length `PADDED_SIZE`, in place."""
    for i in range(PADDED_SIZE):
        vector[i] += scale * matrix[row, i]


@kernel
def _gather_terms(members: Array, tfidf: CsrArrays, row_by_term: Array) -> Array:
    """Return the dense (terms present, PADDED_SIZE) TF-IDF values of the items `members`, padded with -1.

    Sets `row_by_term` of each present term to its row in the result.
    """
    items = members[members >= 0]
    row_count = 0
    for item in items:
        for entry in range(tfidf.indptr[item], tfidf.indptr[item + 1]):
            row_by_term[tfidf.indices[entry]] = -1
    for item in items:
        for entry in range(tfidf.indptr[item], tfidf.indptr[item + 1]):
            if row_by_term[tfidf.indices[entry]] < 0:
                row_by_term[tfidf.indices[entry]] = row_count
                row_count += 1
    values = np.zeros((row_count, PADDED_SIZE), np.float32)
    for index, item in enumerate(members):
        if item >= 0:
            for entry in range(tfidf.indptr[item], tfidf.indptr[item + 1]):
                values[row_by_term[tfidf.indices[entry]], index] = tfidf.data[entry]
    return values


@kernel
def _gather_features(members: Array, features: Array) -> Array:
    """Return (dimensions, PADDED_SIZE): the unit feature vectors of the items `members`; zero at -1."""
    values = np.zeros((features.shape[1], PADDED_SIZE), np.float32)
    for index, item in enumerate(members):
        squared_norm = np.float32(1e-12)
        for dimension in range(len(values)):
            squared_norm += features[item, dimension] ** 2
        for dimension in range(len(values)):
            values[dimension, index] = (item >= 0) * features[item, dimension] / np.sqrt(squared_norm)
    return values
