"""Encoding feature vectors, including degenerate ones."""

import numpy as np
import pytest
from msgspec.structs import replace

from hybridrec_core import Options, Shop, fit
from hybridrec_core.data.content import MAX_FEATURE_DIMENSIONS, ContentEncoder
from hybridrec_core.errors import InvalidInputError
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from synthetic import make_shop


def make_shop_with_features(get_features):
    """Return the default shop, with each item's features replaced by `get_features(row, item)`."""
    shop = make_shop()
    items = [replace(item, features=get_features(row, item)) for row, item in enumerate(shop.items)]
    return Shop(shop.users, items, shop.histories)


@pytest.mark.parametrize("model_kind", ["plsi", "hybrid"])
@pytest.mark.parametrize(
    "get_features",
    [
        lambda row, item: item.features if row % 3 else (),
        lambda row, item: (1.0, 1.0),
        lambda row, item: (*item.features, 7.0),
        lambda row, item: item.features if row == 0 else (),
        lambda row, item: (1e30 * row, *item.features),
    ],
    ids=["partly missing", "all constant", "one constant", "only one item", "huge"],
)
def test_degenerate_features_give_finite_scores(get_features, model_kind):
    shop = make_shop_with_features(get_features)
    model = fit(shop, Options(model=model_kind, tastes=8, sweeps=20))
    lists = recommend_items(ServingState.from_model(model), shop.histories, RankingRequest(top=5))
    assert np.isfinite(lists.scores).all()
    assert (lists.items >= 0).all()


def test_the_error_for_a_vector_of_the_wrong_length_names_the_item():
    shop = make_shop_with_features(lambda row, item: (*item.features, 0.0) if row == 1 else item.features)
    with pytest.raises(InvalidInputError, match="'books-1' has 5 features where the others have 4"):
        fit(shop, Options(model="plsi"))


def test_high_dimensional_vectors_are_standardized_and_reduced():
    vectors = np.random.default_rng(0).normal(5, 100, (60, 300))
    shop = make_shop_with_features(lambda row, item: tuple(vectors[row].tolist()))
    features = ContentEncoder.fit(shop, Options()).encode_items(shop.items).features
    assert features.shape == (60, MAX_FEATURE_DIMENSIONS)
    np.testing.assert_allclose(features.mean(axis=0), 0, atol=1e-4)
    assert features.var(axis=0).mean() == pytest.approx(1, rel=1e-3)
