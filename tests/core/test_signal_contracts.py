"""The contracts of `Retriever` and `FeatureExtractor`, checked for every registered signal."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from hybridrec_core import Item, Options, fit
from hybridrec_core.data.interactions import Histories
from hybridrec_core.numeric.scratch import get_scratch_table
from hybridrec_core.signals.base import FeatureExtractor, Retriever, SignalSet
from hybridrec_core.signals.content_knn import ContentKnnSignal
from hybridrec_core.signals.registry import SIGNAL_TYPES
from hybridrec_core.signals.sequence.signal import SequenceSignal
from small_rankers import use_small_rankers

RETRIEVERS = [
    pytest.param(kind, signal_type, id=f"{kind}-{signal_type.name}")
    for kind, signal_types in SIGNAL_TYPES.items()
    for signal_type in signal_types
    if issubclass(signal_type, Retriever)
]
EXTRACTOR_TYPES = [
    signal_type for signal_type in SIGNAL_TYPES["hybrid"] if issubclass(signal_type, FeatureExtractor)
]
NEW_ITEMS = [Item("new", {"tea": 1}, group="tea maker 1"), Item("no content")]


@pytest.fixture(scope="module")
def models(large_shop):
    """A model of each kind with all its signals, and with `NEW_ITEMS` added after the fit."""
    with pytest.MonkeyPatch.context() as patch, use_small_rankers():
        patch.setattr("hybridrec_core.signals.sequence.signal.MIN_EVENTS", 0)
        patch.setattr("hybridrec_core.signals.cooccurrence.MIN_TRANSITION_EVENTS", 0)
        patch.setattr(SequenceSignal, "is_optional", False)
        return {
            kind: fit(large_shop, Options(model=kind, tastes=8, sweeps=9)).add_items(NEW_ITEMS)
            for kind in SIGNAL_TYPES
        }


@pytest.fixture(scope="module")
def histories(large_shop):
    """Eight users with purchases, then one without."""
    empty_history = large_shop.histories.take_ranges(np.array([0]), np.array([0]))
    return Histories.concatenate([large_shop.histories[::75], empty_history])


@pytest.fixture(params=EXTRACTOR_TYPES, ids=lambda signal_type: signal_type.name)
def extractor(request, models):
    return models["hybrid"].signals.get_signal(request.param)


@pytest.fixture
def candidates(models, histories):
    """For each user: random items, a purchased one (if any), the added ones, and padding."""
    item_count = len(models["hybrid"].item_ids)
    rng = np.random.default_rng(0)
    rows = np.full((len(histories), 24), -1, np.int32)
    for user in range(len(histories)):
        items = [*histories[user : user + 1].items[:1], item_count - 2, item_count - 1]
        items += rng.choice(np.setdiff1d(np.arange(item_count), items), 18, replace=False).tolist()
        rows[user, : len(items)] = items
    return rows


def compute_features(model, extractor, histories, candidates):
    """Return the features, after checking that the extractor fills exactly its slice of the buffer."""
    buffer = np.full((len(extractor.feature_names) + 2, *candidates.shape), np.nan, np.float32)
    extractor.compute_features(model.build_context(histories, repeats=False), candidates, buffer[1:-1])
    assert np.isnan(buffer[[0, -1]]).all()
    assert np.isfinite(buffer[1:-1]).all()
    assert not get_scratch_table(0).any()
    return buffer[1:-1]


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("eligible_fraction", [0, 0.05, 0.5, 1])
@pytest.mark.parametrize(("kind", "signal_type"), RETRIEVERS)
def test_a_retriever_returns_distinct_eligible_items(
    models, histories, kind, signal_type, eligible_fraction, repeats
):
    model = models[kind]
    mask = np.random.default_rng(0).random(len(model.item_ids)) < eligible_fraction
    context = model.build_context(histories, repeats)
    retriever = model.signals.get_signal(signal_type)
    candidates = retriever.retrieve_candidates(context, model.create_eligible_items(mask), 10)
    assert candidates.dtype == np.int32
    assert candidates.shape[0] == len(histories)
    assert (candidates >= -1).all()
    for user, row in enumerate(candidates):
        items = row[row >= 0]
        assert len(set(items)) == len(items)
        assert mask[items].all()
        assert repeats or not set(items) & set(histories[user : user + 1].items)


@pytest.mark.parametrize(("kind", "signal_type"), RETRIEVERS)
def test_a_retriever_filters_before_top_k_selection(models, histories, kind, signal_type):
    """Making other items ineligible never displaces a retrieved item."""
    model = models[kind]
    context = model.build_context(histories[:1], repeats=True)
    retriever = model.signals.get_signal(signal_type)
    retrieved = set(retriever.retrieve_candidates(context, model.create_eligible_items(), 10)[0]) - {-1}
    is_features_only = (kind, signal_type.name) == ("hybrid", "plsi")
    assert bool(retrieved) != is_features_only
    mask = np.isin(np.arange(len(model.item_ids)), sorted(retrieved)[::2])
    narrowed = set(retriever.retrieve_candidates(context, model.create_eligible_items(mask), 10)[0]) - {-1}
    assert narrowed == set(np.flatnonzero(mask))


def test_feature_names_are_unique_and_cover_the_prior_weights(extractor):
    assert len(set(extractor.feature_names)) == len(extractor.feature_names) > 0
    assert extractor.prior_weights.keys() <= set(extractor.feature_names)


def test_computing_features_mutates_no_input(models, extractor, histories, candidates):
    inputs = (extractor, models["hybrid"].content, histories.items, histories.weights, candidates)
    compute_features(models["hybrid"], extractor, histories[:1], candidates[:1])  # fills SciPy's caches
    serialized = pickle.dumps(inputs)
    features = compute_features(models["hybrid"], extractor, histories, candidates)
    assert np.ptp(features[:, candidates >= 0]) > 0
    assert pickle.dumps(inputs) == serialized


def test_features_do_not_depend_on_the_other_users_or_candidates(models, extractor, histories, candidates):
    batch_features = compute_features(models["hybrid"], extractor, histories, candidates)
    for user in range(len(histories)):
        slots = np.flatnonzero(candidates[user] >= 0)[::-2]
        history = histories[user : user + 1]
        features = compute_features(models["hybrid"], extractor, history, candidates[user, slots][None])
        np.testing.assert_allclose(features[:, 0], batch_features[:, user, slots], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["relevance", "plsi", "ease", "cooccurrence", "term_match", "content_ridge"])
def test_a_costly_signal_reads_only_the_recent_items(models, histories, candidates, name):
    model = replace(models["hybrid"], recent_item_count=3)
    extractor = next(signal for signal in model.signals if signal.name == name)
    times = np.ones(6)
    times[:3] = 0
    items = np.flatnonzero(model.buyer_counts)[:6].astype(np.int32)
    history = Histories(np.array([0, 6]), items, times, np.ones(6, np.float32), np.ones(6, bool))
    latest = history.take_ranges(np.array([3]), np.array([6]))

    features = compute_features(model, extractor, history, candidates[:1])

    np.testing.assert_allclose(
        features, compute_features(model, extractor, latest, candidates[:1]), atol=1e-5
    )
    assert not np.allclose(features, compute_features(models["hybrid"], extractor, history, candidates[:1]))


def test_content_neighbor_features_match_the_dense_product(models, histories, candidates):
    model = models["hybrid"]
    extractor = model.signals.get_signal(ContentKnnSignal)
    features = compute_features(model, extractor, histories, candidates)
    indptr, items, weights = model.build_context(histories, repeats=False).profiles.entries
    neighbor_weights = extractor.neighbor_weights.toarray()
    for user, row in enumerate(candidates):
        entries = slice(indptr[user], indptr[user + 1])
        expected = neighbor_weights[np.ix_(row[row >= 0], items[entries])] @ weights[entries]
        roots = features[:4, user, row >= 0].T
        np.testing.assert_allclose(roots * np.abs(roots), expected, atol=1e-6)


def test_a_signal_set_rejects_a_signal_without_its_requirements(models):
    dependent_signals = [signal for signal in models["hybrid"].signals if signal.requires]
    assert dependent_signals
    for signal in dependent_signals:
        with pytest.raises(ValueError, match=f"{signal.name}' requires '{signal.requires[0].name}"):
            SignalSet((signal,))
