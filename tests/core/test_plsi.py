"""Continuous pLSI against a dense implementation of the paper's equations."""

import itertools
from functools import partial

import numpy as np
import pytest
from scipy.stats import norm

from hybridrec_core import Options
from hybridrec_core.data.content import ContentEncoder
from hybridrec_core.numeric.arrays import stack_rows
from hybridrec_core.numeric.partitions import Partitions
from hybridrec_core.signals.topics.em import compute_statistics, merge_statistics
from hybridrec_core.signals.topics.plsi import PlsiTrainer
from synthetic import make_purchases, make_shop

SMOOTHING_NAMES = ("multinomial", "tying", "groups")
SMOOTHINGS = [subset for size in range(4) for subset in itertools.combinations(SMOOTHING_NAMES, size)]

assert_close = partial(np.testing.assert_allclose, rtol=2e-3, atol=1e-6)


def make_trainer(smoothing, tempering=1):
    """Return a trainer on 40 users in two partitions."""
    shop = make_shop(make_purchases(user_count=40))
    options = Options(
        model="plsi",
        smoothing=smoothing,
        tempering=tempering,
        tastes=3,
        gaussians=2,
        feature_power=1,
        threads=2,
    )
    weights = np.random.default_rng(0).integers(1, 4, len(shop.positive_histories.items))
    counts = shop.build_interaction_matrix(weights)
    content = ContentEncoder.fit(shop, options).encode_items(shop.items)
    return PlsiTrainer(Partitions([counts[:15], counts[15:]]), content, options)


def get_counts(trainer):
    """Return c(u, v) of all partitions."""
    return stack_rows(trainer.users.map_collect(lambda users: users.counts))


def get_user_probabilities(trainer):
    """Return p(u | z) of all partitions: (users, topics)."""
    topic_counts = np.concatenate(trainer.users.map_collect(lambda users: users.topic_counts)).astype(float)
    return (topic_counts + trainer.pseudo_count) / trainer.user_normalizers


def compute_component_densities(trainer):
    """Return weight × N(x): (items, topics, components)."""
    features = trainer.content.features.astype(float)
    gaussians = trainer.gaussians
    densities = norm.pdf(features[:, None, None], gaussians.means, np.sqrt(gaussians.variances))
    return gaussians.weights * densities.prod(axis=3)


def normalize_counts(counts, axis=0):
    return counts / counts.sum(axis=axis, keepdims=True)


@pytest.mark.parametrize("tempering", [1, 0.8])
@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_a_step_matches_the_dense_reference(smoothing, tempering):
    trainer = make_trainer(smoothing, tempering)
    counts = get_counts(trainer).toarray()
    features = trainer.content.features.astype(float)
    densities = compute_component_densities(trainer)
    joint = (
        trainer.topic_probabilities
        * get_user_probabilities(trainer)[:, None]
        * trainer.unit_probabilities[trainer.unit_indices]
        * densities.sum(axis=2)
    )
    expected_counts = counts[:, :, None] * normalize_counts(joint**tempering, 2)  # equation 4
    pseudo_count = 1e-4 if "multinomial" in smoothing else 0
    units = range(len(trainer.unit_probabilities))
    unit_counts = np.array(
        [expected_counts[:, trainer.unit_indices == unit].sum(axis=(0, 1)) for unit in units]
    )
    component_counts = expected_counts.sum(axis=0)[:, :, None] * normalize_counts(densities, 2)  # equation 14
    pooled_counts = component_counts.sum(axis=1, keepdims=True) if "tying" in smoothing else component_counts
    item_weights = normalize_counts(pooled_counts)
    means = np.einsum("vkm,vd->kmd", item_weights, features)
    variances = np.einsum("vkm,vkmd->kmd", item_weights, (features[:, None, None] - means) ** 2)

    objective = trainer.run_step()

    assert_close(
        trainer.topic_probabilities, normalize_counts(expected_counts.sum(axis=(0, 1)) + pseudo_count)
    )
    assert_close(
        get_user_probabilities(trainer), normalize_counts(expected_counts.sum(axis=1) + pseudo_count)
    )
    assert_close(trainer.unit_probabilities, normalize_counts(unit_counts + pseudo_count))
    assert_close(trainer.gaussians.weights, normalize_counts(component_counts.sum(axis=0), 1))
    assert_close(trainer.gaussians.means, means, atol=1e-4)
    assert_close(trainer.gaussians.variances, variances.clip(0.01), atol=0)
    if tempering == 1 and not pseudo_count:
        assert objective == pytest.approx((counts * np.log(joint.sum(axis=2))).sum(), rel=1e-5)


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_the_untempered_objective_never_decreases(smoothing):
    trainer = make_trainer(smoothing)
    objectives = np.array([trainer.run_step() for _ in range(40)])
    assert np.all(np.diff(objectives) >= -1e-6 * np.abs(objectives[1:]))
    assert objectives[-1] > objectives[0]


def test_item_probabilities_follow_from_groups_by_equation_28():
    trainer = make_trainer(("groups",))
    trainer.run_step()
    counts = get_counts(trainer).toarray()
    feature_densities = compute_component_densities(trainer).sum(axis=2)
    joint = trainer.topic_probabilities * get_user_probabilities(trainer)[:, None] * feature_densities
    expected = normalize_counts((counts[:, :, None] * normalize_counts(joint, 2)).sum(axis=0))
    has_buyers = counts.sum(axis=0) > 0
    assert_close(trainer.build_model().item_probabilities[has_buyers], expected[has_buyers])


def test_merged_block_statistics_equal_those_of_all_users():
    trainer = make_trainer(())
    counts = get_counts(trainer)
    user_factors = get_user_probabilities(trainer).astype(np.float32)
    item_factors = trainer.unit_probabilities
    blocks = [
        compute_statistics(counts[start:stop], user_factors[start:stop], item_factors)
        for start, stop in itertools.pairwise([0, 7, 8, 8, 40])
    ]
    unsplit = compute_statistics(counts, user_factors, item_factors)
    for actual, expected in zip(merge_statistics(blocks), unsplit, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
