"""Item-to-item similarity."""

from typing import NamedTuple

import numpy as np

from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.ranking.model import Model
from hybridrec_core.retrieval.filters import EligibleItems
from hybridrec_core.signals.svd import SvdSignal


class SimilarityParts(NamedTuple):
    """The similarities of every item to one item: float32, (items,)."""

    term_cosines: Array
    buyer_cosines: Array
    is_same_group: Array


def compute_similarities(model: Model, item: int) -> Array:
    """Return the similarity of every item to the row `item`: the sum of every signal's."""
    similarities = np.zeros(len(model.item_ids))
    for scorer in model.signals.similarity_scorers:
        similarities += scorer.compute_similarities(model.content, item)
    return similarities


def find_similar_items(model: Model, item: int, eligible: EligibleItems, count: int) -> tuple[Array, Array]:
    """Return the rows of the `count` other eligible items most similar to the row `item`, and their scores.

    The most similar item comes first.
    """
    similarities = compute_similarities(model, item)
    other_items = eligible.rows[eligible.rows != item]
    top_items = other_items[find_top_indices(similarities[other_items], count)]
    return top_items, similarities[top_items]


def compute_similarity_parts(model: Model, item: int) -> SimilarityParts:
    """Return the separate similarities of every item to the row `item`, for a model of any kind."""
    content = model.content
    embeddings = get_buyer_embeddings(model)
    group = content.group_indices[item]
    return SimilarityParts(
        term_cosines=content.tfidf @ content.tfidf[[item]].toarray()[0],
        buyer_cosines=embeddings @ embeddings[item],
        is_same_group=((content.group_indices == group) & (group > 0)).astype(np.float32),
    )


def get_buyer_embeddings(model: Model) -> Array:
    """Return unit vectors that are close for items with the same buyers; of no dimensions without an SVD."""
    if SvdSignal in model.signals:
        return model.signals.get_signal(SvdSignal).item_embeddings
    return np.zeros((len(model.item_ids), 0), np.float32)
