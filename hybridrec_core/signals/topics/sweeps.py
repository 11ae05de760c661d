"""The Gibbs kernels of the relevance model (Sumi et al., equations 8-12), for one block of tokens.

`tokens` is a uint32 array of shape (tokens, 4), with one row per purchase or tag and the columns named
below. `rng_state` seeds the kernel's own generator. Kernels mutate the tokens and the counts in place.
"""

from typing import NamedTuple

import numpy as np

from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.prefetch import prefetch_row
from hybridrec_core.signals.topics.categorical import (
    LANE_COUNT,
    accumulate_weights,
    draw_uniforms,
    sample_lane,
    sample_topic,
    sample_topic_in_lane,
)

SOURCE = 0  # the user of a purchase, or the word of a tag
ITEM = 1
TOPIC = 2
IS_RELEVANT = 3

PREFETCH_DISTANCE_TOKENS = 8  # between prefetching an item's counts and reading them
BATCH_SIZE = 4  # purchases whose topics are proposed together
HASH_SLOT_COUNT = 1024
LOWER_BOUND_RATIO = 0.996  # of the proposal's denominator to the true one, when it is refreshed


class CountBlock(NamedTuple):
    """The topic counts of one block of users, words or items."""

    counts: Array  # int32, (rows, padded topics)
    totals: Array  # int64, per topic: `counts` summed over rows
    prior: float  # the pseudo-count of one row
    total_prior: float  # the pseudo-count of all the block's rows


@kernel
def sweep_purchases(
    tokens: Array, users: CountBlock, items: CountBlock, masses: Array, rng_state: np.uint64
) -> None:
    """Resample the topic k of each purchase in `tokens` with weight (equation 8)

        (M_ku + β)(M_ki + N_ki + α) × masses[k] / ((M_k + Uβ)(M_k + N_k + Iα)).

    Every sample changes the denominator, so using its current value would serialize the samples.
    Instead a batch of topics is proposed under a lower bound on the denominator, and each is accepted
    with probability bound / denominator. This is rejection sampling: exact, and nearly always accepted.
    A batch ends early on a rejection, on a violated bound, or on a user or item that it has modified.
    """
    user_counts, user_totals, user_prior, user_total_prior = users
    item_counts, item_totals, item_prior, item_total_prior = items
    width = len(masses)
    last_position = len(tokens) - 1
    lower_bounds = np.empty(width)
    scales = np.empty(width, np.float32)
    lane_sums = np.empty((BATCH_SIZE, width), np.float32)
    uniforms = np.empty((3, BATCH_SIZE), np.float32)
    proposals = np.empty(BATCH_SIZE, np.uint32)
    # The position of the last token that modified each user (row 0) and item (row 1), by hash slot.
    last_modified = np.full((2, HASH_SLOT_COUNT), -1)

    def get_denominator(k: int) -> float:
        denominator: float = (user_totals[k] + user_total_prior) * (item_totals[k] + item_total_prior)
        return denominator

    def refresh_bound(k: int) -> None:
        lower_bounds[k] = LOWER_BOUND_RATIO * get_denominator(k)
        scales[k] = masses[k] / lower_bounds[k]

    def add_to_totals(k: int, delta: int) -> None:
        user_totals[k] += delta
        item_totals[k] += delta

    def get_token(index: int) -> tuple[int, int, int]:
        row = np.uint64(min(index, last_position))
        return tokens[row, SOURCE], tokens[row, ITEM], tokens[row, TOPIC]

    for k in range(width):
        refresh_bound(k)
    position = 0
    while position <= last_position:
        # Each stage runs over the whole batch, so that the CPU overlaps the latencies of its tokens.
        for j in range(BATCH_SIZE):
            rng_state, uniforms[0, j], uniforms[1, j], uniforms[2, j] = draw_uniforms(rng_state)
        for j in range(BATCH_SIZE):
            prefetch_row(item_counts, get_token(position + j + PREFETCH_DISTANCE_TOKENS)[ITEM])
            user, item, old_topic = get_token(position + j)
            user_factor = (user_counts, user, user_prior, old_topic)
            item_factor = (item_counts, item, item_prior, old_topic)
            accumulate_weights(lane_sums, j, user_factor, item_factor, scales)
        for j in range(BATCH_SIZE):
            proposals[j], _ = sample_lane(lane_sums, j, uniforms[0, j])
        if width > LANE_COUNT:
            for j in range(BATCH_SIZE):
                proposals[j] = sample_topic_in_lane(lane_sums, j, np.uint64(proposals[j]), uniforms[1, j])
        for j in range(min(BATCH_SIZE, len(tokens) - position)):
            user, item, old_topic = get_token(position)
            new_topic = proposals[j]
            user_slot = user % HASH_SLOT_COUNT
            item_slot = item % HASH_SLOT_COUNT
            is_stale = max(last_modified[0, user_slot], last_modified[1, item_slot]) >= position - j
            add_to_totals(old_topic, -1)
            is_bound_violated = get_denominator(old_topic) < lower_bounds[old_topic]
            if (
                is_stale
                or is_bound_violated
                or uniforms[2, j] * get_denominator(new_topic) >= lower_bounds[new_topic]
            ):
                refresh_bound(old_topic if is_bound_violated else new_topic)
                add_to_totals(old_topic, 1)
                break
            add_to_totals(new_topic, 1)
            tokens[position, TOPIC] = new_topic
            user_counts[user, old_topic] -= 1
            item_counts[item, old_topic] -= 1
            user_counts[user, new_topic] += 1
            item_counts[item, new_topic] += 1
            last_modified[0, user_slot] = position
            last_modified[1, item_slot] = position
            position += 1


@kernel
def sweep_tags(
    tokens: Array,
    words: CountBlock,
    background: CountBlock,
    items: CountBlock,
    masses: Array,
    rng_state: np.uint64,
) -> None:
    """Jointly resample the topic k and relevance r of each tag in `tokens` (equations 9-12), with weight

        r = 0:  masses[0, k] × (N'_0w + γ) / (N'_0 + Wγ) × (M_ki + N_ki + α) / (M_k + N_k + Iα)
        r = 1:  masses[1, k] × (N'_kw + γ) / (N'_k + Wγ) × the same last factor.

    `words` counts the relevant tags; `background` counts the irrelevant ones, in its only column.
    """
    word_counts, word_totals, word_prior, word_total_prior = words
    background_counts, background_totals, _, _ = background
    item_counts, item_totals, item_prior, item_total_prior = items
    width = masses.shape[1]
    irrelevant_scales = np.zeros(width, np.float32)
    relevant_scales = np.zeros(width, np.float32)
    lane_sums = np.empty((1, width), np.float32)
    zero_counts = np.zeros((1, width), np.int32)

    def refresh_scales(k: int) -> None:
        item_scale = 1 / (item_totals[k] + item_total_prior)
        irrelevant_scales[k] = masses[0, k] * item_scale
        relevant_scales[k] = masses[1, k] * item_scale / (word_totals[k] + word_total_prior)

    def update_counts(word: int, item: int, k: int, is_relevant: int, delta: int) -> None:
        item_counts[item, k] += delta
        item_totals[k] += delta
        word_counts[word, k] += delta * is_relevant
        word_totals[k] += delta * is_relevant
        background_counts[word, 0] += delta * (1 - is_relevant)
        background_totals[0] += delta * (1 - is_relevant)
        refresh_scales(k)

    for k in range(width):
        refresh_scales(k)
    for n in range(len(tokens)):
        word = tokens[n, SOURCE]
        item = tokens[n, ITEM]
        if n + PREFETCH_DISTANCE_TOKENS < len(tokens):
            prefetch_row(item_counts, tokens[n + PREFETCH_DISTANCE_TOKENS, ITEM])
        update_counts(word, item, tokens[n, TOPIC], tokens[n, IS_RELEVANT], -1)
        rng_state, lane_uniform, topic_uniform, relevance_uniform = draw_uniforms(rng_state)
        item_factor = (item_counts, item, item_prior, -1)
        unit_factor = (zero_counts, 0, 1.0, -1)
        word_factor = (word_counts, word, word_prior, -1)
        irrelevant_topic, irrelevant_weight = sample_topic(
            unit_factor, item_factor, irrelevant_scales, lane_sums, lane_uniform, topic_uniform
        )
        relevant_topic, relevant_weight = sample_topic(
            word_factor, item_factor, relevant_scales, lane_sums, lane_uniform, topic_uniform
        )
        irrelevant_weight *= (background_counts[word, 0] + word_prior) / (
            background_totals[0] + word_total_prior
        )
        is_relevant = relevance_uniform * (relevant_weight + irrelevant_weight) < relevant_weight
        tokens[n, TOPIC] = relevant_topic if is_relevant else irrelevant_topic
        tokens[n, IS_RELEVANT] = is_relevant
        update_counts(word, item, tokens[n, TOPIC], tokens[n, IS_RELEVANT], 1)


@kernel
def initialize_topics(
    tokens: Array, source_weights: Array, item_weights: Array, rng_state: np.uint64
) -> None:
    """Sample the topic k of each token with weight source_weights[source, k] × item_weights[item, k].

    Both weight matrices are float32, from `allocate_aligned`.
    """
    width = source_weights.shape[1]
    scales = np.ones(width, np.float32)
    lane_sums = np.empty((1, width), np.float32)
    for n in range(len(tokens)):
        rng_state, lane_uniform, topic_uniform, _ = draw_uniforms(rng_state)
        source_factor = (source_weights, tokens[n, SOURCE], 0.0, -1)
        item_factor = (item_weights, tokens[n, ITEM], 0.0, -1)
        tokens[n, TOPIC], _ = sample_topic(
            source_factor, item_factor, scales, lane_sums, lane_uniform, topic_uniform
        )


@kernel
def count_tokens(tokens: Array, sources: CountBlock, items: CountBlock) -> None:
    """Add `tokens`, all of which must be relevant, to the counts of `sources` and `items`."""
    for n in range(len(tokens)):
        topic = tokens[n, TOPIC]
        sources.counts[tokens[n, SOURCE], topic] += 1
        items.counts[tokens[n, ITEM], topic] += 1
        sources.totals[topic] += 1
        items.totals[topic] += 1
