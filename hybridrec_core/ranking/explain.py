"""Explanations: attributing a recommendation to history items and terms, and rankings to signals."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.stop_words import is_meaningful_term
from hybridrec_core.numeric.arrays import Array, normalize_l1
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.ranking.model import Model
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.signals.content_knn import NEIGHBOR_FEATURE_NAMES, ContentKnnSignal
from hybridrec_core.signals.content_match import TermMatchSignal

MAX_REASONS = 3  # per recommended item
MIN_EFFECT = 0.01  # on the logit, so about 1% of the score; a smaller effect is no reason
MAX_SCREENED_ITEMS = 300  # the latest distinct items of a history, each scored alone
ABLATED_TOP_ITEMS = 6  # per recommended item: those that score it highest alone
ABLATED_LATEST_ITEMS = 3
BASELINE_STRIDE = 8  # every so many of the user's candidates form the baseline of a logit
IMPORTANCE_LIST_LENGTH = 30

# The features that measure content shared between a candidate and the user's items.
_SHARED_CONTENT_FEATURES = frozenset(
    [f"{TermMatchSignal.name}.{name}" for name in TermMatchSignal.feature_names]
    + [f"{ContentKnnSignal.name}.{name}" for name in NEIGHBOR_FEATURE_NAMES]
)


def explain_by_history(
    model: Model,
    history: Histories,
    items: Array,
    repeats: bool,
    eligible_mask: Array | None = None,
    unseen: bool = False,
) -> list[list[tuple[int, float]]]:
    """Attribute each of the recommended rows `items` to items of one user's `history`, by leave-one-out.

    Returns, for each, up to `MAX_REASONS` pairs of a history item's row and the fall in the logit when
    it is removed, largest first. Logits are relative to the mean of the user's candidates. A history
    item counts only if, as the whole history, it also scores the recommended item above that mean. It
    never counts if the user returned or disliked it, or if it is false in the boolean `eligible_mask`.
    """
    last_events = _find_citable_events(history, eligible_mask)[-MAX_SCREENED_ITEMS:]
    if not len(last_events):
        return [[] for _ in items]
    context = model.build_context(history, repeats, unseen)
    baseline_items = model.retrieve_candidates(context, model.create_eligible_items())[0, ::BASELINE_STRIDE]
    baseline_items = baseline_items[~np.isin(baseline_items, items)]
    candidates = np.concatenate([items, baseline_items]).astype(np.int32)

    def compute_margins(histories: Histories) -> Array:
        tiled_candidates = np.tile(candidates, (len(histories), 1))
        logits = model.score_candidates(model.build_context(histories, repeats, unseen), tiled_candidates)
        return np.asarray(logits[:, : len(items)] - logits.mean(axis=1, keepdims=True))

    # Removing every item of a long history would be slow, so single-item histories screen them first.
    single_item_margins = compute_margins(history.take_ranges(last_events, last_events + 1))
    top_indices = [find_top_indices(margins, ABLATED_TOP_ITEMS) for margins in single_item_margins.T]
    latest_indices = np.arange(len(last_events))[-ABLATED_LATEST_ITEMS:]
    selected = np.unique(np.concatenate([*top_indices, latest_indices]))
    ablated_items = history.items[last_events[selected]]

    copies = history[np.zeros(len(ablated_items), int)]
    ablated_histories = copies.filter_events(copies.items != ablated_items[copies.users])
    effects = compute_margins(history) - compute_margins(ablated_histories)
    effects *= single_item_margins[selected] > 0
    return [
        [(int(ablated_items[index]), effect) for index, effect in _select_top_effects(item_effects)]
        for item_effects in effects.T
    ]


def explain_by_terms(
    model: Model, history: Histories, items: Array, repeats: bool, unseen: bool = False
) -> list[list[tuple[str, float]]]:
    """Attribute each of the recommended rows `items` to the terms that it shares with one user's `history`.

    Returns, for each, up to `MAX_REASONS` pairs of a term and its part of the logit's fall when the
    shared-content features are zeroed, largest first. Only terms that `is_meaningful_term` accepts count.
    """
    context = model.build_context(history, repeats, unseen)
    ranker = model.get_ranker(repeats, unseen)
    features = model.compute_features(context, items[None].astype(np.int32))
    ablated_features = features.copy()
    ablated_features[[name in _SHARED_CONTENT_FEATURES for name in model.signals.feature_names]] = 0
    effects = (ranker.predict_scores(features) - ranker.predict_scores(ablated_features))[0]

    entries = context.profiles.entries
    encoder = model.encoder
    tfidf = model.content.tfidf
    user_terms = entries.normalized_weights.mean(axis=1) @ tfidf[entries.items]
    item_terms = tfidf[items]
    overlaps = item_terms.data * user_terms[item_terms.indices]
    explanations = []
    for (start, stop), item_effect in zip(pairwise(item_terms.indptr.tolist()), effects, strict=True):
        term_effects = normalize_l1(overlaps[start:stop]) * item_effect
        terms = item_terms.indices[start:stop].tolist()
        labels = [encoder.term_labels[term] for term in terms]
        term_effects *= [
            is_meaningful_term(label, encoder.language, is_tag=encoder.tag_counts[term] > 0)
            for term, label in zip(terms, labels, strict=True)
        ]
        explanations.append([(labels[index], effect) for index, effect in _select_top_effects(term_effects)])
    return explanations


def compute_signal_importance(
    state: ServingState, histories: Histories, repeats: bool, unseen: bool = False
) -> dict[str, float]:
    """Return each signal's share of influence on the lists of `histories`, keyed by `Signal.about`.

    Its influence is the standard deviation, within a list, of the change in logits when its features
    are replaced by their means over that list. The result is empty without users or eligible items.
    """
    model = state.model
    request = RankingRequest(
        top=min(IMPORTANCE_LIST_LENGTH, len(state.eligible.rows)), repeats=repeats, unseen=unseen
    )
    if not (request.top and len(histories)):
        return {}
    items = recommend_items(state, histories, request).items
    features = model.compute_features(model.build_context(histories, repeats, unseen), items.clip(0))
    ranker = model.get_ranker(repeats, unseen)
    logits = ranker.predict_scores(features)
    influences: defaultdict[str, float] = defaultdict(float)
    for extractor, feature_slice in model.signals.feature_slices.items():
        ablated_features = features.copy()
        ablated_features[feature_slice] = features[feature_slice].mean(axis=2, keepdims=True)
        influences[extractor.about] += (logits - ranker.predict_scores(ablated_features)).std(axis=1).mean()
    return dict(zip(influences, normalize_l1(np.array(list(influences.values()))).tolist(), strict=True))


def _find_citable_events(history: Histories, eligible_mask: Array | None) -> Array:
    """Return, ascending, the index of the last positive event of each item that may be cited as a reason."""
    is_positive = history.weights > 0
    kept_items = history.items[history.exclusion_flags & is_positive]
    rejected_items = np.setdiff1d(history.items[history.exclusion_flags], kept_items)
    is_citable = is_positive & ~np.isin(history.items, rejected_items)
    if eligible_mask is not None:
        is_citable &= eligible_mask[history.items]
    latest_first = np.flatnonzero(is_citable)[::-1]
    _, first_indices = np.unique(history.items[latest_first], return_index=True)
    return np.sort(latest_first[first_indices])


def _select_top_effects(effects: Array) -> list[tuple[int, float]]:
    """Return the index and value of the `MAX_REASONS` largest `effects` from MIN_EFFECT, largest first."""
    indices = find_top_indices(effects, MAX_REASONS)
    return [(int(index), float(effects[index])) for index in indices if effects[index] >= MIN_EFFECT]
