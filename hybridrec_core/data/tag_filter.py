"""Detection of noise tags, which the relevance paper leaves as an open problem.

The sampler's relevance indicator tests whether a topic could have generated a tag, and a topic can always
absorb a noise word. This filter instead tests whether a word's items are more similar to each other than
random items are, in an embedding built from their buyers and their other tags.
"""

import numpy as np

from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.numeric.arrays import (
    EPSILON,
    Array,
    CsrMatrix,
    get_row_indices,
    normalize_l1,
    normalize_l2,
    replace_values,
)
from hybridrec_core.numeric.linalg import compute_truncated_svd
from hybridrec_core.numeric.partitions import Partitions

SVD_RANK = 64
SVD_ITERATIONS = 3
SVD_DAMPING = 1 / 3  # enough that no single heavy buyer gets a singular vector
TAG_EMBEDDING_WEIGHT = 0.6  # relative to the embedding from buyers
MAX_POPULARITY_STRATA = 6  # so that a word gains nothing from being attached to best-sellers
MIN_ITEMS_PER_STRATUM = 100
EFFECT_SIZES = np.concatenate([[0], np.geomspace(0.02, 1, 12)])  # possible true coherences; 0 is noise
MAX_NOISE_PRIOR = 0.48  # the highest prior probability that a word is noise
EM_ITERATIONS = 100
UNTESTABLE_VARIANCE = 1e6  # of the coherence of a word that has no pair of embedded items


def estimate_tag_relevance(shop: PartitionedShop, tag_votes: CsrMatrix, rng: np.random.Generator) -> Array:
    """Return, for each word of `tag_votes` (items × words), the float32 probability that it is not noise."""
    item_tags = tag_votes.sign()
    item_count, word_count = item_tags.shape
    if not item_tags.nnz:
        return np.ones(word_count, np.float32)
    buyer_counts = shop.buyer_counts
    confidence = (buyer_counts - 1).clip(0) / (buyer_counts + 3)  # a single buyer is no evidence
    buyer_embeddings = _embed_items(shop.purchase_matrices, item_count, rng) * confidence[:, None]
    coherence = np.zeros(word_count)
    null_variance = np.zeros(word_count)
    # Two-fold cross-fitting: a word is never part of the embedding in which it is tested.
    is_in_first_fold = rng.random(word_count) < 0.5
    for fold in (is_in_first_fold, ~is_in_first_fold):
        tag_embeddings = _embed_items(Partitions([item_tags[:, ~fold].T.tocsr()]), item_count, rng)
        embeddings = np.hstack([buyer_embeddings, tag_embeddings * TAG_EMBEDDING_WEIGHT])
        _center_by_popularity(embeddings, buyer_counts, tag_counts=item_tags.sum(axis=1))
        coherence[fold], null_variance[fold] = _measure_coherence(item_tags[:, fold], embeddings)
    return np.asarray(1 - _compute_noise_posterior(coherence, null_variance), np.float32)


def _embed_items(matrix: Partitions[CsrMatrix], item_count: int, rng: np.random.Generator) -> Array:
    """Return a unit vector for each item (column) of `matrix`, near those of the items in the same rows."""
    initial_vectors = rng.standard_normal((item_count, SVD_RANK), np.float32)
    vectors, singular_values = compute_truncated_svd(matrix, SVD_DAMPING, initial_vectors, SVD_ITERATIONS)
    return normalize_l2(vectors * singular_values.astype(np.float32))


def _center_by_popularity(embeddings: Array, buyer_counts: Array, tag_counts: Array) -> None:
    """Subtract from each tagged item's embedding, in place, the mean of its popularity stratum.

    `embeddings` is (items, dimensions). The mean is weighted by `tag_counts`, each item's number of tags.
    """
    tagged_items = np.flatnonzero(tag_counts)[np.argsort(buyer_counts[tag_counts > 0], kind="stable")]
    quantiles_by_tag = tag_counts[tagged_items].cumsum() / tag_counts.sum()
    quantiles_by_item = np.linspace(0, 1, len(tagged_items))
    quantiles = (quantiles_by_tag + quantiles_by_item) / 2.0001  # their mean, kept below 1
    stratum_count = np.clip(len(tagged_items) // MIN_ITEMS_PER_STRATUM, 1, MAX_POPULARITY_STRATA)
    strata = (quantiles * stratum_count).astype(int)
    for stratum in np.unique(strata):
        items = tagged_items[strata == stratum]
        embeddings[items] -= normalize_l1(tag_counts[items]) @ embeddings[items]


def _measure_coherence(item_tags: CsrMatrix, embeddings: Array) -> tuple[Array, Array]:
    """Return each word's coherence, and the variance that it would have if its items were random.

    Coherence is the mean cosine between two distinct items of a word, weighted by the norms of their
    `embeddings`. `item_tags` is a binary items × words matrix.
    """
    norms = np.linalg.norm(embeddings, axis=1)
    word_item_norms = replace_values(item_tags, norms[get_row_indices(item_tags.indptr)]).T
    squared_norms = word_item_norms * word_item_norms
    self_pair_weights = squared_norms.sum(axis=1, dtype=np.float64)
    pair_weights = word_item_norms.sum(axis=1, dtype=np.float64) ** 2 - self_pair_weights
    pair_dot_products = ((item_tags.T @ embeddings) ** 2).sum(axis=1) - self_pair_weights
    item_weights = normalize_l1(item_tags.sum(axis=1) * norms**2)
    weighted_directions = normalize_l2(embeddings) * np.sqrt(item_weights)[:, None]
    random_cosine_variance = ((weighted_directions.T @ weighted_directions) ** 2).sum()
    squared_pair_weights = (self_pair_weights**2 - (squared_norms * squared_norms).sum(axis=1)).clip(0)
    coherence = pair_dot_products / (pair_weights + EPSILON)
    null_variance = 2 * random_cosine_variance * squared_pair_weights / (pair_weights**2 + EPSILON)
    is_testable = pair_weights > 1e-2
    return np.where(is_testable, coherence, 0), np.where(is_testable, null_variance, UNTESTABLE_VARIANCE)


def _compute_noise_posterior(coherence: Array, null_variance: Array) -> Array:
    """Return the probability that each word's true coherence is zero, by empirical Bayes.

    The true coherence is one of `EFFECT_SIZES`, under a prior that EM fits to all the words.
    """
    variances = null_variance[:, None] + (EFFECT_SIZES / 3 + 0.002) ** 2
    log_likelihoods = -((coherence[:, None] - EFFECT_SIZES) ** 2) / variances / 2 - np.log(variances) / 2
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    informative_likelihoods = likelihoods[null_variance < 1]
    prior = np.full(len(EFFECT_SIZES), 1 / len(EFFECT_SIZES))
    for _ in range(EM_ITERATIONS):
        prior = normalize_l1(normalize_l1(informative_likelihoods * prior).sum(axis=0) + 1)
    prior[0] = min(prior[0], prior[1:].sum() * MAX_NOISE_PRIOR / (1 - MAX_NOISE_PRIOR))
    return normalize_l1(likelihoods * prior)[:, 0]
