"""Ranking users for an item: a cheap topic affinity to retrieve them, and exact scores to order them."""

from dataclasses import replace

import numpy as np

from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.profiles import BINARY
from hybridrec_core.numeric.arrays import EPSILON, Array, normalize_l1
from hybridrec_core.numeric.parallel import kernel, map_in_threads
from hybridrec_core.ranking.model import PADDING_LOGIT, Model
from hybridrec_core.ranking.pipeline import split_users
from hybridrec_core.ranking.similar import find_similar_items
from hybridrec_core.ranking.topics import get_topic_signal
from hybridrec_core.retrieval.filters import EligibleItems

AFFINITY_NEIGHBORS = 20
COMPETITOR_SCALE = 0.25  # of a list's candidates; the best few make up most of the softmax's denominator


def compute_topic_affinity(model: Model, item: int) -> Array:
    """Return (topics,): the topic distribution of the row `item`, plus that of similar purchased items.

    Its dot product with a row of `infer_user_topics` estimates that user's interest in the item.
    """
    probabilities = get_topic_signal(model).first_chain_probabilities
    purchased_items = model.create_eligible_items(model.buyer_counts > 0)
    neighbors, similarities = find_similar_items(model, item, purchased_items, AFFINITY_NEIGHBORS)
    neighbor_topics = normalize_l1(similarities.clip(0) ** 2) @ normalize_l1(probabilities[neighbors])
    return np.asarray(normalize_l1(probabilities[item]) + neighbor_topics.astype(np.float32))


def compute_audience_scores(
    model: Model, histories: Histories, items: Array, eligible: EligibleItems, repeats: bool, threads: int = 1
) -> Array:
    """Return (users, len(items)): how likely each user is to buy each of the int32 rows `items`.

    A score is the item's softmax probability against the user's other candidates, times the square root
    of their history's size; the root keeps heavy buyers from leading every audience. An item that the user
    has dismissed scores 0, as does, without `repeats`, one that they have bought.
    """
    block_scores = map_in_threads(
        lambda users: _score_block(model, histories[users], items, eligible, repeats),
        split_users(len(histories), threads),
        threads,
    )
    return np.concatenate(block_scores)


def _score_block(
    model: Model, histories: Histories, items: Array, eligible: EligibleItems, repeats: bool
) -> Array:
    """Return `compute_audience_scores` for one block of users."""
    context = replace(model.build_context(histories, repeats), candidate_scale=COMPETITOR_SCALE)
    competitors = model.retrieve_candidates(context, eligible)
    competitors[np.isin(competitors, items)] = -1
    candidates = np.hstack([np.tile(items, (len(histories), 1)), competitors])
    logits = np.where(candidates < 0, PADDING_LOGIT, model.score_candidates(context, candidates))
    odds = np.exp(logits - logits.max(axis=1, keepdims=True, initial=PADDING_LOGIT))
    item_odds = odds[:, : len(items)]
    competitor_odds = odds[:, len(items) :].sum(axis=1, keepdims=True)
    probabilities = item_odds / (item_odds + competitor_odds + EPSILON)
    if not repeats:
        is_purchase = (histories.items[:, None] == items) & histories.exclusion_flags[:, None]
        events, columns = np.nonzero(is_purchase)
        probabilities[histories.users[events], columns] = 0
    dismissals = histories.get_dismissals()
    events, columns = np.nonzero(dismissals.items[:, None] == items)
    probabilities[dismissals.users[events], columns] = 0
    return np.asarray(probabilities * np.sqrt(context.profiles.total_weights[:, [BINARY]]))


@kernel
def compute_quantized_products(codes: Array, scales: Array, vector: Array) -> Array:
    """Return for each row n the dot product of `vector` with `scales[n] * codes[n] ** 2`; codes are uint8."""
    products = np.empty(len(codes), np.float32)
    for row in range(len(codes)):
        product = np.float32(0)
        for column in range(len(vector)):
            code = np.float32(codes[row, column])
            product += code * code * vector[column]
        products[row] = scales[row] * product
    return products
