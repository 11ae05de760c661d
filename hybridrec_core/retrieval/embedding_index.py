"""Retrieval by dot product, over item embeddings that are quantized to one byte a dimension."""

from typing import NamedTuple, Self

import numpy as np

from hybridrec_core.numeric.arrays import EPSILON, Array
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.simd import BLOCK_ROWS, multiply_code_block
from hybridrec_core.retrieval.candidates import select_top_candidates
from hybridrec_core.retrieval.filters import EligibleItems, Exclusions

MAX_CODE = 127
MAX_QUERY_CODE = 2**15 - 1
MAX_PRODUCT = 2**31 - 1


class EmbeddingIndex(NamedTuple):
    """A pool of items. The score of `items[n]` is `biases[n]` + `scales[n]` × (its codes · the query)."""

    items: Array  # int32 rows
    codes: Array  # int8, in the layout of `multiply_code_block`
    scales: Array  # float32, (blocks, BLOCK_ROWS)
    biases: Array  # the same

    @classmethod
    def from_embeddings(cls, items: Array, embeddings: Array, biases: Array | float = 0) -> Self:
        """Index the rows `items`. `embeddings` and `biases` have one row and one value for each."""
        codes, scales = _quantize_rows(np.ascontiguousarray(embeddings, np.float32))
        padded_biases = np.zeros_like(scales)
        padded_biases.reshape(-1)[: len(items)] = biases
        return cls(items=items, codes=codes, scales=scales, biases=padded_biases)

    def find_top_items(
        self, queries: Array, eligible: EligibleItems, exclusions: Exclusions, count: int
    ) -> Array:
        """Return the `count` best allowed items for each of the float32 `queries`, as a candidate set."""
        scores = _score_codes(self.codes, self.scales, self.biases, queries)
        return select_top_candidates(self.items, scores, eligible, exclusions, count)


@kernel
def _quantize_rows(embeddings: Array) -> tuple[Array, Array]:
    """Return the `codes` and the `scales` of an `EmbeddingIndex` of `embeddings`."""
    item_count, dimension_count = embeddings.shape
    block_count = -(-item_count // BLOCK_ROWS)  # ceiling division
    pair_count = -(-dimension_count // 2)
    codes = np.zeros((block_count, pair_count, BLOCK_ROWS, 2), np.int8)
    scales = np.zeros((block_count, BLOCK_ROWS), np.float32)
    row_codes = np.zeros(2 * pair_count, np.int8)
    for row in range(item_count):
        block, n = divmod(row, BLOCK_ROWS)
        scales[block, n] = _quantize_vector(embeddings[row], MAX_CODE, row_codes)
        for pair in range(pair_count):
            codes[block, pair, n, 0] = row_codes[2 * pair]
            codes[block, pair, n, 1] = row_codes[2 * pair + 1]
    return codes, scales


@kernel
def _quantize_vector(vector: Array, max_code: int, out: Array) -> np.float32:
    """Write to `out` the integers up to ±`max_code` that, times the returned scale, are nearest `vector`."""
    largest = np.float32(EPSILON)
    for k in range(len(vector)):
        largest = max(largest, abs(vector[k]))
    factor = np.float32(max_code) / largest
    for k in range(len(vector)):
        out[k] = np.int32(np.rint(vector[k] * factor))
    return largest / np.float32(max_code)


@kernel
def _score_codes(codes: Array, scales: Array, biases: Array, queries: Array) -> Array:
    """Return (queries, blocks × BLOCK_ROWS): the scores of an `EmbeddingIndex` with these fields."""
    dimension_count = 2 * codes.shape[1]
    max_query_code = min(MAX_QUERY_CODE, MAX_PRODUCT // (MAX_CODE * max(dimension_count, 1)))
    query_codes = np.zeros((len(queries), dimension_count), np.int16)
    query_scales = np.empty(len(queries), np.float32)
    for query in range(len(queries)):
        query_scales[query] = _quantize_vector(queries[query], max_query_code, query_codes[query])

    scores = np.empty((len(queries), len(codes), BLOCK_ROWS), np.float32)
    products = np.empty(BLOCK_ROWS, np.int32)
    for block in range(len(codes)):
        for query in range(len(queries)):
            multiply_code_block(codes, block, query_codes, query, products)
            query_scale = query_scales[query]
            for n in range(scales.shape[1]):
                product = np.float32(products[n]) * scales[block, n]
                scores[query, block, n] = product * query_scale + biases[block, n]
    return scores.reshape(len(queries), len(codes) * BLOCK_ROWS)
