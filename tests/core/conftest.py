"""Fitted models that the core tests share. Models are immutable, so sharing them is safe."""

from functools import partial

import pytest

from hybridrec_core import Options, fit
from hybridrec_core.ranking import mlp
from hybridrec_core.ranking.model import MAX_EXHAUSTIVE_ITEMS
from synthetic import make_purchases, make_shop


@pytest.fixture
def short_ranker_training(monkeypatch):
    """Train rankers for a few steps, in a test that reads no score. They take most of a small fit's time."""
    monkeypatch.setattr(mlp, "train_network", partial(mlp.train_network, max_steps=5))


@pytest.fixture(scope="session")
def items_per_theme():
    """Enough items that lists come from the retrievers, not from scoring the whole catalogue."""
    return MAX_EXHAUSTIVE_ITEMS // 3


@pytest.fixture(scope="session")
def large_shop(items_per_theme):
    return make_shop(make_purchases(600, items_per_theme, 12), items_per_theme=items_per_theme)


@pytest.fixture(scope="session", params=["hybrid", "relevance", "plsi"])
def options(request):
    return Options(model=request.param, tastes=8, threads=2)


@pytest.fixture(scope="session")
def model(large_shop, options):
    """A model of each kind, fitted to `large_shop`."""
    return fit(large_shop, options)


@pytest.fixture(scope="session")
def small_shop():
    """120 users with 6 purchases each, of 60 items."""
    return make_shop(make_purchases(120))


@pytest.fixture(scope="session")
def small_model(small_shop):
    """A hybrid model with every signal but the sequence, fitted to `small_shop`."""
    return fit(small_shop, Options(tastes=8, sweeps=9))
