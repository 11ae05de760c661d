"""Summaries of a model's topics: those of the first chain of its first topic signal, numbered from 0.

Every function raises LookupError for a model with no topic signal, as built by `Model.from_sales`.
"""

from dataclasses import replace
from itertools import islice

import numpy as np

from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.profiles import BINARY, UserProfiles
from hybridrec_core.data.stop_words import is_meaningful_term
from hybridrec_core.numeric.arrays import Array, normalize_l1
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.options import Options
from hybridrec_core.ranking.model import Model
from hybridrec_core.retrieval.filters import CandidatePool, EligibleItems
from hybridrec_core.signals.topic_models import RelevanceSignal, TopicSignal


def get_topic_signal(model: Model) -> TopicSignal:
    """Return the first topic signal of `model`."""
    for signal in model.signals:
        if isinstance(signal, TopicSignal):
            return signal
    raise LookupError(f"model {model.version} has no topic signal")


def get_training_curve(model: Model) -> list[float]:
    """Return the topic model's log-likelihood per event, at intervals during its last fit."""
    return get_topic_signal(model).model.training_curve


def compute_topic_shares(model: Model) -> Array:
    """Return each topic's share of all purchases and tags: (topics,)."""
    return normalize_l1(np.atleast_2d(get_topic_signal(model).model.topic_sizes)[0])


def infer_user_topics(model: Model, histories: Histories) -> Array:
    """Return each user's distribution over topics: (users, topics)."""
    topic_model = get_topic_signal(model).model
    entries, weights = UserProfiles.from_histories(
        histories, len(model.item_ids), model.recent_item_count
    ).recent
    first_chain = replace(topic_model, user_prior=topic_model.user_prior[:1])
    (mixtures,) = first_chain.infer_mixtures(entries.indptr, entries.items, weights[[BINARY]])
    return np.asarray(mixtures)


def summarize_topic(model: Model, topic: int, eligible: EligibleItems, count: int) -> tuple[Array, list[str]]:
    """Return the rows of the `count` most probable eligible items of `topic`, and up to `count` terms.

    Only terms that `is_meaningful_term` accepts are returned.
    """

    encoder = model.encoder

    def is_meaningful(term: int) -> bool:
        is_tag = encoder.tag_counts[term] > 0
        return is_meaningful_term(encoder.term_labels[term], encoder.language, is_tag=is_tag)

    def build_summary(eligible: EligibleItems) -> CandidatePool:
        probabilities = get_topic_signal(model).first_chain_probabilities[:, topic]
        items = eligible.rows[find_top_indices(probabilities[eligible.rows], 10 * count)]
        term_weights = probabilities[items] @ model.content.tfidf[items]
        ranked_terms = find_top_indices(term_weights, int(np.count_nonzero(term_weights))).tolist()
        meaningful_terms = (term for term in ranked_terms if is_meaningful(term))
        return items[:count], np.fromiter(islice(meaningful_terms, count), np.int64)

    items, terms = eligible.get_pool(f"topic_summary:{topic}:{count}", build_summary)
    return items, [encoder.term_labels[term] for term in terms]


def get_tag_relevance(model: Model) -> Array:
    """Return the relevance, from 0 to 1, of each term of `model.encoder`.

    It is the tag filter's estimate or, with `priors="paper"`, the fraction of the term's tags that the
    relevance model sampled as relevant.
    """
    signal = get_topic_signal(model)
    has_paper_priors = Options.model_validate_json(model.options_identity).priors == "paper"
    if has_paper_priors and isinstance(signal, RelevanceSignal):
        return signal.model.word_relevance
    return model.encoder.tag_relevance
