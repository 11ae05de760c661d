"""Score adjustments for what a user says about their tastes: topic weights, and interests."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hybridrec_core.numeric.arrays import EPSILON, Array, normalize_l1
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.ranking.model import Model
from hybridrec_core.ranking.topics import compute_topic_shares, get_topic_signal
from hybridrec_core.retrieval.filters import EligibleItems
from hybridrec_core.signals.popularity import PopularitySignal

TOPIC_BOOST_EXPONENT = 3
MIN_TOPIC_WEIGHT = 1e-3  # added to an item's mean topic weight, so that its logarithm is finite
TOPIC_BOOST_CANDIDATES = 100
POPULARITY_TEMPERATURE = 3  # divides popularity into the logits of a non-personalized list
INTEREST_FACTOR = 30  # of the scores of an interest's best sellers, against those of the shop's
INTEREST_SAMPLE_ITEMS = 5  # the number of those best sellers


class TopicBoost(NamedTuple):
    """An adjustment of the model's scores."""

    logit_offsets: Array  # (items,): added to each item's logit
    extra_items: Array  # int32 rows, added to every user's candidates


def compute_topic_boost(
    model: Model, topic_weights: Mapping[int, float], eligible: EligibleItems
) -> TopicBoost | None:
    """Multiply each item's odds by the mean weight of its topics, to the power `TOPIC_BOOST_EXPONENT`.

    `topic_weights` maps topic numbers to weights; 1, the default, is neutral, and 0 suppresses a topic.
    The extra candidates are the most probable eligible items of the topics that weigh more than 1.
    The result is None without weights.
    """
    if not topic_weights:
        return None
    probabilities = get_topic_signal(model).first_chain_probabilities
    shares = compute_topic_shares(model)
    weights = np.ones(probabilities.shape[1], np.float32)
    weights[list(topic_weights)] = list(topic_weights.values())
    mean_weights = probabilities @ (shares * weights) / (probabilities @ shares + EPSILON)
    gains = probabilities @ (weights - 1).clip(0)
    return TopicBoost(
        logit_offsets=TOPIC_BOOST_EXPONENT * np.log(mean_weights + MIN_TOPIC_WEIGHT),
        extra_items=eligible.rows[find_top_indices(gains[eligible.rows], TOPIC_BOOST_CANDIDATES)],
    )


def compute_popularity_scores(model: Model) -> Array:
    """Return each item's score in a list that is not personalized. The scores add up to 1."""
    popularity = model.signals.get_signal(PopularitySignal).compute_popularity(slice(None))
    return normalize_l1(np.exp(popularity / POPULARITY_TEMPERATURE))


def compute_interest_factors(
    model: Model, eligible: EligibleItems, interest_masks: Sequence[Array]
) -> Array | None:
    """Return a factor of at least 1 for each item's score; None without interests.

    Each interest's best sellers are raised to the same level, so that a niche one is not crowded out.
    """
    if not interest_masks:
        return None
    items, popularity = model.signals.get_signal(PopularitySignal).rank_items(eligible)
    logits = popularity / POPULARITY_TEMPERATURE
    factors = np.ones(len(model.item_ids))
    for mask in interest_masks:
        if len(interest_logits := logits[mask[items]][:INTEREST_SAMPLE_ITEMS]):
            gap = logits[:INTEREST_SAMPLE_ITEMS].mean() - interest_logits.mean()
            factors[mask] += INTEREST_FACTOR * np.exp(max(gap, 0))
    return factors
