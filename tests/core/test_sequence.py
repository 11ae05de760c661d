"""The sequence signal: its gradients, what it learns, and when a fit keeps it."""

import numpy as np
import pytest

from hybridrec_core import Item, Options, Shop, fit
from hybridrec_core.data.content import ContentEncoder
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.data.profiles import UserProfiles
from hybridrec_core.ranking.mlp import MlpRanker
from hybridrec_core.ranking.ranker import RankingExamples
from hybridrec_core.signals.context import FitContext
from hybridrec_core.signals.sequence import training
from hybridrec_core.signals.sequence.network import DIMENSIONS, SequenceNetwork
from hybridrec_core.signals.sequence.signal import SequenceSignal
from hybridrec_core.snapshot import dump_snapshot, load_snapshot
from hybridrec_core.training.examples import has_holdout_gain

OPTIONS = Options(tastes=8, sweeps=9, threads=1)
ITEM_COUNT = 50


@pytest.fixture
def small_datasets_allowed(monkeypatch):
    """Let any dataset try the sequence signal, and keep the prior ranker, which saves its training."""
    monkeypatch.setattr("hybridrec_core.signals.sequence.signal.MIN_EVENTS", 0)
    monkeypatch.setattr(MlpRanker, "fit", lambda ranker, *_, **__: ranker)


@pytest.fixture(scope="module")
def chain_shop():
    """Each user buys six consecutive items, so only the order tells the next item from the previous one."""
    starts = np.random.default_rng(0).integers(ITEM_COUNT, size=1500)
    items = (starts[:, None] + np.arange(6)) % ITEM_COUNT
    catalogue = [Item(f"{n:02}", {f"tag{n}": 1}) for n in range(ITEM_COUNT)]
    return Shop.of(np.repeat(np.arange(len(starts)), 6), (f"{n:02}" for n in items.flat), catalogue=catalogue)


def fit_sequence_signal(shop, previous=None, **overrides):
    context = FitContext(
        dataset=PartitionedShop.from_shop(shop),
        content=ContentEncoder.fit(shop, Options(priors="paper")).encode_items(shop.items),
        options=OPTIONS,
        sweep_count=1,
        is_stale=np.ones(len(shop.items), bool),
        progress=lambda _: None,
        **{"previous_weight": 0} | overrides,
    )
    return SequenceSignal.fit(context, previous)


def measure_next_item_accuracy(signal, shop):
    histories = shop.histories[:200]
    queries = signal.embed_users(UserProfiles.from_histories(histories, ITEM_COUNT))[0]
    scores = queries @ signal.item_embeddings.T
    scores[histories.users, histories.items] = -np.inf
    return (scores.argmax(axis=1) == (histories.items[histories.indptr[1:] - 1] + 1) % ITEM_COUNT).mean()


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    interest = [np.nan, 0.25, np.nan, np.nan, 0.25, np.nan, np.nan]
    windows = Shop.of("aaaabbb", "0123401", times=[1, 2, 2, 3, 1, 2, 3], interest=interest).histories
    batch, targets = training.prepare_batch(windows)
    assert windows.items[targets.events].tolist() == [1, 2, 3, 0, 1]
    network = SequenceNetwork.initialize_randomly(rng)
    inputs = rng.standard_normal((7, DIMENSIONS), np.float32)
    embeddings = rng.standard_normal((7, DIMENSIONS), np.float32) / 8
    negatives = np.array([5, 6])

    def compute_loss():
        logits = network.compute_activations(batch, inputs).queries[targets.queries] @ embeddings.T.astype(
            float
        )
        target_logits = logits[np.arange(len(logits)), windows.items[targets.events]]
        log_totals = np.logaddexp(target_logits, np.logaddexp.reduce(logits[:, negatives], axis=1))
        return targets.weights @ (log_totals - target_logits)

    activations = network.compute_activations(batch, inputs)
    query_gradients, embedding_gradients = training.compute_softmax_gradients(
        activations.queries, embeddings, batch, targets, windows.items.astype(int), negatives, np.zeros(2)
    )
    gradients, input_gradients = network.compute_gradients(batch, activations, query_gradients)
    parameters = [inputs, embeddings, *vars(network).values()]
    for parameter, gradient in zip(
        parameters, [input_gradients, embedding_gradients, *vars(gradients).values()], strict=True
    ):
        step = 1e-3 * gradient / np.linalg.norm(gradient)
        parameter += step
        upper_loss = compute_loss()
        parameter -= 2 * step
        lower_loss = compute_loss()
        parameter += step
        assert (upper_loss - lower_loss) / 2e-3 == pytest.approx(np.linalg.norm(gradient), rel=0.03)


def test_it_learns_the_order_and_a_refresh_resumes_from_its_weights(chain_shop):
    signal = fit_sequence_signal(chain_shop)
    assert measure_next_item_accuracy(signal, chain_shop) > 0.9
    id_rows = signal.id_rows.copy()
    refreshed = fit_sequence_signal(chain_shop, signal, previous_weight=0.9, changed_fraction=0.001)
    assert measure_next_item_accuracy(refreshed, chain_shop) > 0.9
    assert not np.array_equal(refreshed.id_rows, id_rows)
    np.testing.assert_array_equal(signal.id_rows, id_rows)


def test_windows_hold_the_latest_events_within_the_limit():
    shop = Shop.of("aabbcdd", "0101001", times=[1, 2, 5, 6, 7, 8, 8])
    assert training.select_windows(shop, 10).times.tolist() == [5, 6, 1, 2]  # c and d have one basket each
    assert training.select_windows(shop, 3).times.tolist() == [5, 6]


@pytest.mark.usefixtures("small_datasets_allowed")
def test_a_snapshot_keeps_it_and_an_added_item_gets_its_content_embedding(chain_shop, monkeypatch):
    monkeypatch.setattr(SequenceSignal, "is_optional", False)
    model = load_snapshot(dump_snapshot(fit(chain_shop, OPTIONS))).add_items([Item("new", {"tag7": 1})])
    signal = model.signals.get_signal(SequenceSignal)
    expected = signal.item_embeddings[7] - signal.id_rows[7, :DIMENSIONS]
    np.testing.assert_allclose(signal.item_embeddings[-1], expected, atol=1e-5)
    candidates = np.array([[7, len(model.item_ids) - 1]], np.int32)
    features = np.empty((len(signal.feature_names), 1, 2), np.float32)
    signal.compute_features(model.build_context(chain_shop.histories[:1], False), candidates, features)
    assert features[:, 0, 0].all()
    assert not features[:, 0, 1].any()  # it has no buyers


@pytest.mark.parametrize("is_informative", [False, True])
def test_only_informative_features_show_a_holdout_gain(is_informative):
    features = np.random.default_rng(0).standard_normal((900, 20, 3), np.float32)
    utilities = features[:, :, 0] + features[:, :, 1] * is_informative + features[:, :, 2]
    labels = (utilities == utilities.max(axis=1, keepdims=True)).astype(np.float32)
    examples = RankingExamples(features=features[:, :, :2], log_sampling_weights=0 * labels, labels=labels)
    prior = MlpRanker.from_linear_weights(("a", "b"), [0, 0])
    assert has_holdout_gain(prior, examples, slice(1, 2), seed=0) == is_informative


@pytest.mark.usefixtures("small_datasets_allowed")
def test_a_rejected_signal_is_not_fitted_again_until_the_events_double():
    def fit_random_shop(event_count, previous):
        rng = np.random.default_rng(0)
        steps = []
        shop = Shop.of(rng.integers(300, size=event_count), rng.integers(100, size=event_count))
        model = fit(shop, OPTIONS, previous=previous, full=True, progress=steps.append)
        assert SequenceSignal not in model.signals
        return model, "fitting sequence" in steps

    model, was_fitted = fit_random_shop(1000, None)
    assert was_fitted
    model, was_fitted = fit_random_shop(1900, model)
    assert not was_fitted
    model, was_fitted = fit_random_shop(2000, model)
    assert was_fitted
