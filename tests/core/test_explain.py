"""Reasons name only what raised a score, in words fit for a customer."""

import numpy as np
import pytest

from hybridrec_core import Item, Options, Shop, fit
from hybridrec_core.data.stop_words import is_meaningful_term
from hybridrec_core.ranking.explain import (
    MIN_EFFECT,
    explain_by_history,
    explain_by_terms,
)
from synthetic import make_shop


@pytest.fixture(scope="module")
def shop():
    """The synthetic shop, in which titles are the only content, and are full of stop words and numbers."""
    shop = make_shop()
    items = [Item(item.id, title=f"The {item.categories[0]} of 60") for item in shop.items]
    return Shop(shop.users, items, shop.histories)


@pytest.fixture(scope="module")
def model(shop):
    return fit(shop, Options(tastes=8, sweeps=30))


@pytest.mark.parametrize(
    ("label", "language", "is_tag", "expected"),
    [
        ("of", "english", False, False),
        ("The", "english", True, False),
        ("60", "english", False, False),
        ("1993", "english", True, False),
        ("of 60", "english", False, False),
        ("set of", "english", False, False),
        ("s", "english", False, False),
        ("und", "german", False, False),
        ("the beatles", "english", True, True),
        ("iPhone 15", "english", False, True),
        ("home", "english", False, True),
        ("4K", "english", False, True),
        ("茶", "english", False, True),
        ("kahvi", "yiddish", False, True),
    ],
)
def test_meaningful_terms(label, language, is_tag, expected):
    assert is_meaningful_term(label, language, is_tag=is_tag) is expected


def test_reasons_are_material_and_name_no_stop_word_or_number(shop, model):
    items = np.arange(len(model.item_ids))
    labels = set()
    effects = []
    for user in range(0, len(shop.users), 20):
        history = shop.histories[user : user + 1]
        for reasons in explain_by_terms(model, history, items, repeats=False):
            labels.update(label for label, _ in reasons)
            effects += [effect for _, effect in reasons]
        for reasons in explain_by_history(model, history, items, repeats=False):
            effects += [effect for _, effect in reasons]
    assert labels
    assert labels <= {"tea", "tools", "toys", "books"}
    assert min(effects) >= MIN_EFFECT


def test_history_of_only_hidden_items_gives_no_reasons(shop, model):
    eligible_mask = np.zeros(len(model.item_ids), bool)
    assert explain_by_history(model, shop.histories[:1], np.arange(2), False, eligible_mask) == [[], []]
