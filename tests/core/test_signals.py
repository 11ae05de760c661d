"""The hybrid model's kernels against slow, dense reference implementations."""

from itertools import permutations

import numpy as np
import pytest

from hybridrec_core import Options, Shop, fit
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.numeric.arrays import CsrMatrix, normalize_l2
from hybridrec_core.numeric.linalg import compute_truncated_svd
from hybridrec_core.numeric.partitions import Partitions
from hybridrec_core.ranking import mlp
from hybridrec_core.ranking.ranker import RankingExamples
from hybridrec_core.signals import als, content_ridge, neighbor_index
from hybridrec_core.signals.content_match import TermMatchSignal
from hybridrec_core.signals.context import FitContext
from hybridrec_core.signals.cooccurrence import MIN_TRANSITION_EVENTS, CooccurrenceSignal, TransitionSignal
from hybridrec_core.signals.ease import EaseSignal
from hybridrec_core.signals.popularity import PopularitySignal
from hybridrec_core.signals.retired import AlsScoreSignal
from hybridrec_core.signals.topics.model import FOLD_IN_ITERATIONS, infer_topic_counts

# The dimensions of `small_shop`.
USER_COUNT = 120
ITEM_COUNT = 60
HISTORY_LENGTH = 6


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def invert_signed_sqrt(features):
    return features * np.abs(features)


def make_context(dataset, model):
    """Return the context of a full fit to `dataset`, with the content and the signals of `model`."""
    return FitContext(
        dataset=dataset,
        content=model.content,
        options=Options(),
        sweep_count=1,
        is_stale=np.ones(ITEM_COUNT, bool),
        previous_weight=0,
        progress=lambda _: None,
        signals=model.signals,
    )


@pytest.fixture
def purchases(small_shop):
    """The dense users × items matrix."""
    return small_shop.purchase_matrix.toarray()


@pytest.fixture
def signals(small_model):
    return small_model.signals


@pytest.fixture
def compute_features(small_model, small_shop):
    """A function from a signal to its features by name, each (all users, all items)."""

    def compute_named_features(signal):
        candidates = np.tile(np.arange(ITEM_COUNT, dtype=np.int32), (USER_COUNT, 1))
        features = np.empty((len(signal.feature_names), *candidates.shape), np.float32)
        signal.compute_features(small_model.build_context(small_shop.histories, False), candidates, features)
        return dict(zip(signal.feature_names, features, strict=True))

    return compute_named_features


def test_ease_matches_its_closed_form(signals, purchases, compute_features):
    signal = signals.get_signal(EaseSignal)
    inverse = np.linalg.inv(purchases.T @ purchases + (20 + 5 * HISTORY_LENGTH) * np.eye(ITEM_COUNT))
    weights = np.eye(ITEM_COUNT) - inverse / np.diag(inverse)
    assert_close(signal.neighbor_weights.toarray(), weights)
    assert_close(invert_signed_sqrt(compute_features(signal)["binary"]), purchases @ weights / HISTORY_LENGTH)


def test_cooccurrence_decays_with_distance(signals, small_shop, purchases):
    sums = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for items in np.split(small_shop.histories.items, small_shop.histories.indptr[1:-1]):
        for source, target in np.ndindex(HISTORY_LENGTH, HISTORY_LENGTH):
            if source != target:
                direction_weight = 1 if target > source else 0.5
                sums[items[source], items[target]] += 0.85 ** abs(target - source) * direction_weight
    buyer_counts = purchases.sum(axis=0)
    expected = sums * (buyer_counts + 3) ** -0.25 / (buyer_counts[:, None] + 5)
    assert_close(signals.get_signal(CooccurrenceSignal).neighbor_weights.toarray(), expected)


def test_transitions_are_logarithms_of_close_cooccurrences(small_model, small_shop, purchases):
    sums = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for items in np.split(small_shop.histories.items, small_shop.histories.indptr[1:-1]):
        for source, target in permutations(range(HISTORY_LENGTH), 2):
            direction_weight = 1 if target > source else 0.15
            sums[items[source], items[target]] += 0.5 ** abs(target - source) * direction_weight
    expected = np.log1p(8 * sums * (purchases.sum(axis=0) + 3) ** -0.25)
    signal = TransitionSignal.fit(make_context(PartitionedShop.from_shop(small_shop), small_model), None)
    assert_close(signal.neighbor_weights.toarray(), expected)


@pytest.mark.parametrize(("basket_size", "expected"), [(1, True), (3, False)])
def test_transitions_apply_only_to_small_baskets(small_model, basket_size, expected):
    events = np.arange(MIN_TRANSITION_EVENTS)
    shop = Shop.of(events // 12, events % 50, times=events // basket_size)
    context = make_context(PartitionedShop.from_shop(shop), small_model)
    assert TransitionSignal.is_applicable(context) == expected


def test_term_match_is_the_mean_cosine(small_model, signals, purchases, compute_features):
    tfidf = small_model.content.tfidf
    cosines = (tfidf @ tfidf.T).toarray()
    features = compute_features(signals.get_signal(TermMatchSignal))
    assert_close(invert_signed_sqrt(features["binary"]), purchases @ cosines / HISTORY_LENGTH)
    pair_sums = (purchases @ cosines * purchases).sum(axis=1) - HISTORY_LENGTH
    assert_close(invert_signed_sqrt(features["coherence"][:, 0]), pair_sums / HISTORY_LENGTH**2)


def test_als_solves_its_normal_equations(signals, purchases, compute_features):
    signal = signals.get_signal(als.AlsSignal)
    items = signal.item_embeddings
    gram = items.T @ items + als.L2_PENALTY * np.eye(als.RANK)
    users = [
        np.linalg.solve(gram + als.CONFIDENCE * (items.T * row) @ items, (1 + als.CONFIDENCE) * row @ items)
        for row in purchases
    ]
    expected = users @ items.T
    assert_close(compute_features(AlsScoreSignal())["binary"], expected, 0.02)
    assert np.corrcoef(expected.ravel(), purchases.ravel())[0, 1] > 0.6


def test_content_ridge_solves_its_normal_equations(small_model, signals, purchases):
    design = content_ridge._build_design_matrix(small_model.content, slice(None)).toarray()
    buyer_counts = purchases.sum(axis=0)
    sample_weights = np.sqrt(buyer_counts / (buyer_counts + 3))
    targets = np.log1p(buyer_counts)
    intercept = np.average(targets, weights=sample_weights)
    weighted = design.T * sample_weights
    gram = weighted @ design + content_ridge.L2_PENALTY * np.eye(len(weighted))
    coefficients = np.linalg.solve(gram, weighted @ (targets - intercept))
    predictions = signals.get_signal(content_ridge.ContentRidgeSignal).predictions
    assert_close(predictions[:, -1], design @ coefficients + intercept, 1e-3)


def test_neighbor_weights_are_kernel_ridge_regression_on_the_nearest_items(small_model):
    content = small_model.content
    index = neighbor_index.NeighborIndex.from_content(content, small_model.buyer_counts)
    cosines = (content.tfidf @ content.tfidf.T).toarray()
    features = normalize_l2(content.features)
    group_kernel = neighbor_index.SAME_GROUP_WEIGHT * (
        content.group_indices == content.group_indices[:, None]
    )
    feature_kernel = np.exp(2 * features @ features.T - 2)
    kernel = (cosines + cosines**3) / 2 + group_kernel + feature_kernel
    similarities = cosines + group_kernel + feature_kernel
    for item, weights in enumerate(index.compute_weights(content, np.arange(ITEM_COUNT)).toarray()):
        neighbors = [row for row in np.argsort(-similarities[item]) if row != item]
        neighbors = neighbors[: neighbor_index.NEIGHBOR_COUNT]
        gram = kernel[np.ix_(neighbors, neighbors)] + np.diag(index.penalties[neighbors])
        assert_close(weights[neighbors], np.linalg.solve(gram, kernel[neighbors, item]))


def test_truncated_svd_finds_the_leading_singular_values(purchases):
    scaled = purchases / (purchases.sum(axis=1)[:, None] * purchases.sum(axis=0)) ** 0.4
    partitions = Partitions([CsrMatrix(purchases[:50]), CsrMatrix(purchases[50:])])
    initial_vectors = np.random.default_rng(0).normal(size=(ITEM_COUNT, 4))
    _, singular_values = compute_truncated_svd(partitions, 0.4, initial_vectors, 30)
    assert_close(singular_values, np.linalg.svd(scaled)[1][:4])


def test_topic_inference_is_em(small_shop, purchases):
    item_probabilities = np.random.default_rng(0).random((ITEM_COUNT, 5), np.float32)
    prior = np.full((1, 5), 0.1, np.float32)
    expected = np.zeros((USER_COUNT, 5))
    for _ in range(FOLD_IN_ITERATIONS):
        joint = (expected + prior)[:, None] * item_probabilities
        expected = (purchases[:, :, None] * joint / joint.sum(axis=2, keepdims=True)).sum(axis=1)
    matrix = small_shop.purchase_matrix
    indptr = matrix.indptr.astype(np.int64)
    actual = infer_topic_counts(indptr, matrix.indices, matrix.data, item_probabilities, prior)
    assert_close(actual[:, 0], expected)


def test_ranker_gradients_match_finite_differences(monkeypatch):
    monkeypatch.setattr(mlp, "TOP_RANK", 1e12)  # makes every rank discount 1
    rng = np.random.default_rng(0)
    batch = RankingExamples(
        features=rng.normal(size=(4, 7, 3)),
        log_sampling_weights=rng.random((4, 7)),
        labels=rng.random((4, 7)),
    )
    ranker = mlp.MlpRanker(
        feature_names=("a", "b", "c"),
        weights=rng.normal(size=(5, 3)),
        biases=rng.normal(size=5),
        output_weights=rng.normal(size=5),
        bounds=np.array([-np.inf, np.inf]),
        curvature=np.zeros((0, 0)),
    )

    def compute_loss():
        logits = ranker.predict_scores(batch.features.transpose(2, 0, 1)) + batch.log_sampling_weights
        return -(batch.labels * (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))).sum()

    parameters = (ranker.weights, ranker.biases, ranker.output_weights)
    for parameter, gradient in zip(parameters, ranker.compute_gradients(batch), strict=True):
        for index in np.ndindex(parameter.shape):
            initial_loss = compute_loss()
            parameter[index] += 1e-7
            assert (compute_loss() - initial_loss) / 1e-7 == pytest.approx(gradient[index], abs=1e-3)


@pytest.mark.parametrize("signal_type", [PopularitySignal, CooccurrenceSignal, EaseSignal])
def test_partitioning_the_users_does_not_change_a_signal(
    small_model, small_shop, compute_features, signal_type
):
    user_groups = np.array_split(np.arange(USER_COUNT), 3)
    partitions = Partitions(
        [Shop([], small_shop.items, small_shop.histories[users]) for users in user_groups]
    )
    context = make_context(PartitionedShop(partitions, small_shop.items), small_model)
    actual = compute_features(signal_type.fit(context, None))
    expected = compute_features(small_model.signals.get_signal(signal_type))
    assert_close(list(actual.values()), list(expected.values()), 1e-3)


def test_one_view_counts_as_a_fraction_of_a_buyer():
    shop = Shop.from_parsed_columns(
        ["a", "b", "c"], ["sold", "sold", "viewed"], interest=[np.nan, np.nan, 0.2]
    )
    signal = fit(shop, Options(model="relevance", tastes=2, sweeps=3)).signals.get_signal(PopularitySignal)
    has_buyers = signal.item_features[:, signal.feature_names.index("has_buyers")]
    np.testing.assert_allclose(has_buyers, [1, 0.2])
