"""The Gibbs sampler against exact posteriors that are small enough to enumerate."""

import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.special import gammaln, softmax

from hybridrec_core.numeric.arrays import CsrMatrix, build_csr_matrix
from hybridrec_core.signals.topics import gibbs, sweeps
from hybridrec_core.signals.topics.categorical import allocate_aligned
from hybridrec_core.signals.topics.gibbs import GibbsChain, Priors
from hybridrec_core.signals.topics.sweeps import TOPIC, CountBlock

PURCHASES = [(0, 0), (0, 1), (1, 1)]  # user, item
TAGS = [(0, 0), (1, 1)]  # word, item
USER_COUNT = 2
ITEM_COUNT = 3
WORD_COUNT = 3
TOPIC_COUNT = 2
PRIORS = Priors(item=0.3, user=0.5, word=0.4, relevance=0.8, topic=1.5)


def build_count_matrix(pairs, shape):
    row_indices, column_indices = np.array(pairs).T
    return build_csr_matrix(row_indices, column_indices, np.ones(len(pairs)), shape)


def compute_log_marginal(counts, prior):
    """Return the Dirichlet-multinomial log probability of the columns of `counts`, up to a constant."""
    return (gammaln(counts + prior).sum(axis=0) - gammaln((counts + prior).sum(axis=0))).sum()


def compute_exact_posterior():
    """Evaluate equations 1-6 for every assignment, and sum them by the count matrices that they produce."""
    weights = Counter()
    purchase_assignments = itertools.product(range(TOPIC_COUNT), repeat=len(PURCHASES))
    tag_assignments = itertools.product(itertools.product(range(TOPIC_COUNT), (0, 1)), repeat=len(TAGS))
    for purchase_topics, tag_states in itertools.product(purchase_assignments, tag_assignments):
        users = np.zeros((USER_COUNT, TOPIC_COUNT), int)
        items = np.zeros((ITEM_COUNT, TOPIC_COUNT), int)
        words = np.zeros((WORD_COUNT, TOPIC_COUNT), int)
        background = np.zeros((WORD_COUNT, 1), int)
        for (user, item), topic in zip(PURCHASES, purchase_topics, strict=True):
            users[user, topic] += 1
            items[item, topic] += 1
        for (word, item), (topic, is_relevant) in zip(TAGS, tag_states, strict=True):
            items[item, topic] += 1
            words[word, topic] += is_relevant
            background[word] += 1 - is_relevant
        log_weight = (
            compute_log_marginal(users, PRIORS.user)
            + compute_log_marginal(items, PRIORS.item)
            + compute_log_marginal(words, PRIORS.word)
            + compute_log_marginal(background, PRIORS.word)
            + compute_log_marginal(items.sum(axis=0), PRIORS.topic)
            + compute_log_marginal(np.array([words.sum(), background.sum()]), PRIORS.relevance)
        )
        weights[tuple(np.concatenate([users, items, words]).ravel())] += np.exp(log_weight)
    return {state: weight / weights.total() for state, weight in weights.items()}


def create_chain(thread_count):
    purchases = build_count_matrix(PURCHASES, (USER_COUNT, ITEM_COUNT))
    tags = build_count_matrix(TAGS, (WORD_COUNT, ITEM_COUNT))
    return GibbsChain(purchases, tags, TOPIC_COUNT, PRIORS, np.random.default_rng(0), thread_count)


def sample_states(chain, sample_count):
    """Return the count matrices of `chain` after each of `sample_count` sweeps, each as one tuple."""
    states = []
    for _ in range(sample_count):
        chain.run_sweep()
        counts = (chain.users.get_counts(), chain.items.get_counts(), chain.words.get_counts())
        states.append(tuple(np.concatenate(counts).ravel().tolist()))
    return states


def map_serially(function, tasks, thread_count):
    """Stands in for `map_in_threads`, whose hand-offs cost more than a sweep of five tokens does."""
    return list(map(function, tasks))


def test_threads_sample_exactly_what_their_blocks_do_in_series(monkeypatch):
    threaded_states = sample_states(create_chain(2), 1000)
    monkeypatch.setattr(gibbs, "map_in_threads", map_serially)
    assert sample_states(create_chain(2), 1000) == threaded_states


@pytest.mark.parametrize("block_count", [1, 2])
def test_frequencies_match_the_exact_posterior(block_count, monkeypatch):
    monkeypatch.setattr(gibbs, "map_in_threads", map_serially)
    sample_count = 30_000
    observed = Counter(sample_states(create_chain(block_count), sample_count))
    expected = compute_exact_posterior()
    assert observed.keys() <= expected.keys()
    total_variation = sum(abs(observed[state] / sample_count - expected[state]) for state in expected) / 2
    assert total_variation < 0.035


@pytest.mark.parametrize("total_prior", [3.0, 2000.0], ids=["bounds often violated", "bounds always hold"])
def test_purchases_sampled_in_a_batch_follow_their_joint_distribution(total_prior):
    pairs = np.array([(0, 0), (1, 1), (2, 2), (0, 3), (3, 2)])  # user, item
    topics = [1, 17]  # in one lane of two vectors
    sample_count = 40_000
    masses = np.zeros(32)
    masses[topics] = 1, 1.5

    def build_blocks(assignment):
        blocks = []
        for row_indices in pairs.T:
            counts = allocate_aligned(4, 32, np.int32)
            np.add.at(counts, (row_indices, list(assignment)), 1)
            blocks.append(CountBlock(counts, counts.sum(axis=0), 0.3, total_prior))
        return blocks

    def compute_log_weight(assignment):
        return np.log(masses[list(assignment)]).sum() + sum(
            gammaln(block.counts + 0.3).sum() - gammaln(block.totals + total_prior).sum()
            for block in build_blocks(assignment)
        )

    assignments = list(itertools.product(topics, repeat=len(pairs)))
    tokens = np.column_stack([pairs, assignments[0], np.ones(len(pairs))]).astype(np.uint32)
    users, items = build_blocks(assignments[0])
    observed = Counter()
    for seed in np.random.default_rng(0).integers(2**64, size=sample_count, dtype=np.uint64):
        sweeps.sweep_purchases(tokens, users, items, masses, seed)
        observed[tuple(tokens[:, TOPIC])] += 1
    frequencies = np.array([observed[assignment] for assignment in assignments]) / sample_count
    probabilities = softmax(list(map(compute_log_weight, assignments)))
    assert np.abs(frequencies - probabilities).sum() / 2 < 0.025
    for actual, expected in zip((users, items), build_blocks(tokens[:, TOPIC]), strict=True):
        assert np.array_equal(actual.counts, expected.counts)
        assert np.array_equal(actual.totals, expected.totals)


@pytest.mark.parametrize("topic_count", [1, 5, 16, 17, 80])
def test_simd_sampling_follows_its_weights(topic_count):
    sample_count = 200_000
    left = allocate_aligned(1, topic_count, np.float32)
    right = allocate_aligned(1, topic_count, np.float32)
    rng = np.random.default_rng(topic_count)
    left[0, :topic_count], right[0, :topic_count] = rng.random((2, topic_count)) + 0.01
    left[0, 1:topic_count:4] = 0
    tokens = np.zeros((sample_count, 4), np.uint32)
    sweeps.initialize_topics(tokens, left, right, np.uint64(1))
    expected = (left * right)[0] / (left * right).sum()
    actual = np.bincount(tokens[:, TOPIC], minlength=len(expected)) / sample_count
    assert np.all(np.abs(actual - expected) <= 4.5 * np.sqrt(expected / sample_count) + 1e-7 * (expected > 0))


def test_counts_stay_exact_beyond_float32_precision():
    purchases = CsrMatrix(np.array([[2.0**24, 3]], np.float32))
    no_tags = CsrMatrix((0, 2), dtype=np.float32)
    chain = GibbsChain(purchases, no_tags, 1, Priors(), np.random.default_rng(0))
    chain.run_sweep()
    assert chain.users.get_counts().tolist() == [[2**24 + 3]]
    assert chain.items.get_counts().tolist() == [[2**24], [3]]


def test_kernels_pass_on_a_generic_cpu(tmp_path):
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    node_ids = [  # pytest fails on an id that does not exist
        f"{__file__}::test_frequencies_match_the_exact_posterior[1]",
        f"{__file__}::test_simd_sampling_follows_its_weights",
        f"{Path(__file__).with_name('test_plsi.py')}::test_a_step_matches_the_dense_reference",
    ]
    command = [sys.executable, "-m", "pytest", "-q", *node_ids]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout
    assert list(tmp_path.rglob("*sweep_purchases*"))
