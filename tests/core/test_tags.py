"""Tag normalization, and the filter of noise tags."""

from collections import defaultdict

import numpy as np
import pytest
from msgspec.structs import replace

from hybridrec_core import Item, Options, Shop, fit
from hybridrec_core.data.content import ContentEncoder
from hybridrec_core.data.tokens import normalize_term
from hybridrec_core.ranking.topics import get_tag_relevance, get_topic_signal
from synthetic import THEMES, make_purchases, make_shop


@pytest.mark.parametrize(
    "spellings",
    [
        ["Sci-Fi", "sci fi", "SCIFI", " sci_fi ", "ｓｃｉ　ｆｉ"],
        ["caf\u00e9", "cafe\u0301", "CAF\u00c9"],
        ["running shoes", "Running Shoe", "run shoes"],
        ["Straße", "STRASSE"],
        ["книга", "Книги", "КНИГУ"],
        ["ΟΔΟΣ", "οδος"],
        ["ｶﾒﾗ", "カメラ"],
    ],
)
def test_spellings_of_one_tag_normalize_to_one_key(spellings):
    assert len({normalize_term(tag, "english") for tag in spellings}) == 1


def test_different_tags_normalize_to_distinct_keys():
    tags = ["c", "c++", "c#", "1 2", "12", "किताब", "कुतुब", "書", "本", "🎄", "🎁"]
    assert len({normalize_term(tag, "english") for tag in tags} - {""}) == len(tags)


def test_the_label_of_a_tag_is_its_most_frequent_spelling():
    items = [Item("a", {"sci fi": 1, "Sci-Fi": 2}), Item("b", {"Sci-Fi": 1, "SCIFI": 1})]
    encoder = ContentEncoder.fit(Shop.of(["u"], ["a"], catalogue=items), Options())
    assert encoder.term_labels == ["Sci-Fi"]
    assert encoder.tag_counts.tolist() == [5]


def add_tags(shop, tags_by_item):
    items = [replace(item, tags=item.tags | tags_by_item.get(item.id, {})) for item in shop.items]
    return Shop(shop.users, items, shop.histories)


def estimate_relevance_by_tag(shop):
    encoder = ContentEncoder.fit(shop, Options())
    terms = zip(encoder.term_labels, encoder.tag_relevance, encoder.tag_counts, strict=True)
    return {label: relevance for label, relevance, vote_count in terms if vote_count}


def test_injected_noise_tags_are_filtered_and_real_tags_are_retained():
    shop = make_shop(make_purchases(1200, 100, 15), items_per_theme=100)
    rng = np.random.default_rng(0)
    noise_tags = defaultdict(dict)
    for n in range(400):
        noise_tags[shop.items[rng.integers(400)].id][f"noise{n % 20}"] = 1.0
    relevance = estimate_relevance_by_tag(add_tags(shop, noise_tags))
    assert np.mean([value < 0.5 for tag, value in relevance.items() if tag.startswith("noise")]) >= 0.9
    assert all(value > 0.5 for tag, value in relevance.items() if not tag.startswith("noise"))


def test_the_tag_of_one_user_on_unrelated_items_is_noise():
    """Sumi et al., section 4.5: the tag fits that user's purchases perfectly, but carries no information."""
    item_ids = [f"{theme}-{n}" for theme in THEMES for n in range(0, 60, 7)]
    purchases = [{"user": "collector", "item": item_id, "timestamp": 1_700_000_000} for item_id in item_ids]
    shop = make_shop(make_purchases(600, 60, 10) + purchases * 3, items_per_theme=60)
    shop = add_tags(shop, {item_id: {"criterion": 3.0} for item_id in item_ids})
    relevance = estimate_relevance_by_tag(shop)
    assert relevance.pop("criterion") < 0.5 < min(relevance.values())

    new_items = [Item("clean", {"tea": 1}), Item("noisy", {"tea": 1, "criterion": 3})]
    model = fit(shop, Options(tastes=8, sweeps=30)).add_items(new_items)
    rows = np.array([model.item_rows[item.id] for item in new_items], np.int32)
    context = model.build_context(shop.histories, repeats=False)
    logits = model.score_candidates(context, np.tile(rows, (len(shop.users), 1)))
    np.testing.assert_allclose(logits[:, 0], logits[:, 1], atol=0.05)


def test_with_paper_priors_relevance_comes_from_the_sampler():
    model = fit(make_shop(), Options(model="relevance", priors="paper", tastes=4))
    assert get_topic_signal(model).model.item_prior == 1
    assert (model.encoder.tag_relevance == 1).all()
    assert 0.5 < get_tag_relevance(model)[model.encoder.tag_counts > 0].min() < 1
