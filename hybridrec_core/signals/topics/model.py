"""The parameters that both topic models share, and inference of a user's topic mixture."""

from dataclasses import dataclass

import numpy as np

from hybridrec_core.numeric.arrays import EPSILON, Array
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.prefetch import PREFETCH_DISTANCE_ROWS, prefetch_row

FOLD_IN_ITERATIONS = 6
MIN_WEIGHT = 0.003  # fold-in skips entries that weigh no more than this


@dataclass(frozen=True, kw_only=True, eq=False)
class TopicModel:
    """Topics as distributions over items. Each chain is a complete model; their columns are concatenated."""

    item_probabilities: Array  # float32, (items, chains × topics): p(item | topic)
    user_prior: Array  # float32, (chains, topics): the pseudo-counts of a user's topic mixture
    training_curve: list[float]  # the log-likelihood per event, at intervals during the last fit
    topic_sizes: Array  # the weight of each topic in the training data; each subclass defines its shape

    def infer_mixtures(self, indptr: Array, item_indices: Array, weights: Array) -> Array:
        """Infer the topic mixture of each user, given as one row of a users × items CSR matrix.

        Args:
            weights: float32 (weightings, entries): several sets of the matrix's values.

        Returns:
            (weightings, users, chains × topics), scaled so that its dot product with an item's row of
            `item_probabilities` is p(item | user), averaged over the chains.
        """
        return _infer_mixtures(indptr, item_indices, weights, self.item_probabilities, self.user_prior)


@kernel
def _infer_mixtures(
    indptr: Array, item_indices: Array, weights: Array, item_probabilities: Array, prior: Array
) -> Array:
    """The kernel of `TopicModel.infer_mixtures`."""
    chain_count, topic_count = prior.shape
    mixtures = np.empty((len(weights), len(indptr) - 1, prior.size), np.float32)
    for weighting in range(len(weights)):
        counts = infer_topic_counts(indptr, item_indices, weights[weighting], item_probabilities, prior)
        for user in range(len(counts)):
            for chain in range(chain_count):
                total = np.float32(0)
                for k in range(topic_count):
                    total += counts[user, chain, k] + prior[chain, k]
                mixture = mixtures[weighting, user, chain * topic_count :]
                for k in range(topic_count):
                    mixture[k] = (counts[user, chain, k] + prior[chain, k]) / (
                        total * np.float32(chain_count)
                    )
    return mixtures


@kernel
def infer_topic_counts(
    indptr: Array, term_indices: Array, weights: Array, term_probabilities: Array, prior: Array
) -> Array:
    """Fold documents in: estimate how much of each one's weight each topic explains.

    A document is a user, whose terms are items, or an item, whose terms are words. A few EM
    iterations find counts[k] = Σ weight × p(k | term), where p(k | term) ∝ (counts[k] + prior[k]) ×
    p(term | k).

    Args:
        indptr, term_indices, weights: a documents × terms matrix in CSR form.
        term_probabilities: float32 (terms, chains × topics), p(term | topic). Extra chains are ignored.
        prior: (chains, topics), the pseudo-counts of a document's mixture.

    Returns:
        float32 (documents, chains, topics), not including `prior`.
    """
    chain_count, topic_count = prior.shape
    counts = np.zeros((len(indptr) - 1, chain_count, topic_count), np.float32)
    max_term_count = 0
    for document in range(len(counts)):  # np.diff would take seconds to compile
        max_term_count = max(max_term_count, indptr[document + 1] - indptr[document])
    gathered_rows = np.empty((chain_count, max_term_count, topic_count), np.float32)
    gathered_weights = np.empty(max_term_count, np.float32)
    ratios = np.empty(max_term_count, np.float32)
    mixture = np.empty(topic_count, np.float32)
    for document in range(len(counts)):
        # Gather the document's rows contiguously, so that every iteration reads them from the cache.
        term_count = 0
        for n in range(indptr[document], indptr[document + 1]):
            if weights[n] > MIN_WEIGHT:
                upcoming = n + PREFETCH_DISTANCE_ROWS
                if upcoming < len(term_indices) and weights[upcoming] > MIN_WEIGHT:
                    prefetch_row(term_probabilities, term_indices[upcoming])
                row = term_probabilities[term_indices[n]]
                gathered_weights[term_count] = weights[n]
                for chain in range(chain_count):
                    for k in range(np.uint32(topic_count)):
                        gathered_rows[chain, term_count, k] = row[np.uint32(chain * topic_count) + k]
                term_count += 1
        if not term_count:
            continue
        for chain in range(chain_count):
            chain_rows = gathered_rows[chain, :term_count]
            chain_counts = counts[document, chain]
            for _ in range(FOLD_IN_ITERATIONS):
                for k in range(topic_count):
                    mixture[k] = chain_counts[k] + prior[chain, k]
                np.dot(chain_rows, mixture, ratios[:term_count])
                for n in range(term_count):
                    ratios[n] = gathered_weights[n] / (ratios[n] + np.float32(EPSILON))
                np.dot(ratios[:term_count], chain_rows, chain_counts)
                for k in range(topic_count):
                    chain_counts[k] *= mixture[k]
    return counts
