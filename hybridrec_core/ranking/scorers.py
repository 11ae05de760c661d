"""Scorers: what retrieves and scores the candidates of one surface, for one block of users."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import override

import numpy as np

from hybridrec_core.data.baskets import select_purchases
from hybridrec_core.data.interactions import Histories, encode_pairs
from hybridrec_core.data.profiles import BINARY
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.model import PADDING_LOGIT, Model
from hybridrec_core.ranking.preferences import (
    INTEREST_FACTOR,
    POPULARITY_TEMPERATURE,
    compute_interest_factors,
    compute_topic_boost,
)
from hybridrec_core.ranking.request import RankingRequest
from hybridrec_core.retrieval.candidates import merge_candidates, select_top_candidates
from hybridrec_core.retrieval.filters import EligibleItems, Exclusions
from hybridrec_core.signals.context import ScoringContext
from hybridrec_core.signals.popularity import PopularitySignal

CART_USER_WEIGHT = 0.3  # of the logits from a user's whole history, against those from their cart alone
INTEREST_HALF_WEIGHT_ITEMS = 10  # the size of a history at which stated interests have half their effect


class Scorer(ABC):
    """The source of one surface's rankings. Candidates are int32 item rows, (users, slots), padded with -1.

    Attributes:
        exclusions: The items that each user must not get.
        is_personalized: bool, (users,): false for a user whose scores depend on nothing that they did.
        favored_masks: Sets of items whose scores are raised, so that each needs candidates of its own.
    """

    exclusions: Exclusions
    is_personalized: Array
    favored_masks: Sequence[Array] = ()

    @abstractmethod
    def retrieve_candidates(self, eligible: EligibleItems, count: int) -> Array:
        """Return distinct candidates among `eligible`: at least `count` for a user who may get as many."""

    @abstractmethod
    def score_candidates(self, candidates: Array) -> Array:
        """Return the float64 score of each of `candidates`, on one scale for all calls."""

    def select_explored_items(self, eligible: EligibleItems) -> tuple[Array, int] | None:
        """Return the new item to move up for each user (-1 for none) and its rank from 1; or None."""
        return None


class FixedScorer(Scorer):
    """Ranks by scores that are given for all items, such as their similarity to one."""

    def __init__(self, scores: Array, histories: Histories, request: RankingRequest) -> None:
        self.exclusions = find_exclusions(histories, request)
        self.is_personalized = np.zeros(len(histories), bool)
        self._scores = scores
        if request.interest_masks:
            is_of_interest = np.any(request.interest_masks, axis=0) & (scores > 0)
            self._scores = np.where(is_of_interest, scores * INTEREST_FACTOR, scores)

    @override
    def retrieve_candidates(self, eligible: EligibleItems, count: int) -> Array:
        scores = np.tile(self._scores[eligible.rows].astype(np.float32), (len(self.is_personalized), 1))
        return select_top_candidates(eligible.rows, scores, eligible, self.exclusions, count)

    @override
    def score_candidates(self, candidates: Array) -> Array:
        return np.asarray(self._scores[candidates], np.float64)


class ModelScorer(Scorer):
    """Ranks by the model. A score is the softmax of a logit over the user's first candidates."""

    def __init__(
        self, model: Model, eligible: EligibleItems, histories: Histories, request: RankingRequest
    ) -> None:
        self._model = model
        self._request = request
        self._cart_context: ScoringContext | None = None
        if request.cart_rows:
            no_events = histories.filter_events(np.zeros(len(histories.items), bool))
            if len(histories.items):
                self._cart_context = _build_context(model, append_cart(no_events, request.cart_rows), request)
            histories = append_cart(histories, request.cart_rows)
        self._context = _build_context(model, histories, request)
        self.exclusions = self._context.exclusions
        history_sizes = self._context.profiles.total_weights[:, BINARY]
        self._has_history = (history_sizes > 0) & (len(model.signals) > 1)
        self.is_personalized = self._has_history | bool(request.interest_masks)
        self.favored_masks = request.interest_masks
        self._interest_weights = 1 / (1 + history_sizes[:, None] / INTEREST_HALF_WEIGHT_ITEMS)
        self._interest_factors = compute_interest_factors(model, eligible, request.interest_masks)
        self._topic_boost = compute_topic_boost(model, request.topic_weights, eligible)
        self._log_normalizers: Array | None = None

    @override
    def retrieve_candidates(self, eligible: EligibleItems, count: int) -> Array:
        extra_items = self._topic_boost.extra_items if self._topic_boost else None
        candidates = self._model.retrieve_candidates(self._context, eligible, count, extra_items)
        if not self._cart_context:
            return candidates
        cart_candidates = self._model.retrieve_candidates(self._cart_context, eligible, count)
        return merge_candidates([candidates, cart_candidates], eligible, self.exclusions)

    @override
    def score_candidates(self, candidates: Array) -> Array:
        logits = self._compute_logits(candidates).astype(np.float64)
        logits[candidates < 0] = PADDING_LOGIT
        if self._log_normalizers is None:
            max_logits = logits.max(axis=1, keepdims=True, initial=PADDING_LOGIT)
            max_logits[max_logits == PADDING_LOGIT] = 0
            totals = np.exp(logits - max_logits).sum(axis=1, keepdims=True)
            self._log_normalizers = max_logits + np.log(totals.clip(1))
        return np.asarray(np.exp(logits - self._log_normalizers))

    @override
    def select_explored_items(self, eligible: EligibleItems) -> tuple[Array, int] | None:
        exploration = self._model.exploration
        if not exploration or self._topic_boost or self._request.ranks_all_items:
            return None
        return exploration.select_items(self._context, eligible), exploration.rank

    def _compute_logits(self, candidates: Array) -> Array:
        model = self._model
        logits = model.score_candidates(self._context, candidates)
        if self._cart_context:
            cart_logits = model.score_candidates(self._cart_context, candidates)
            logits = CART_USER_WEIGHT * logits + (1 - CART_USER_WEIGHT) * cart_logits
        if model.exploration and not self._topic_boost:
            logits += model.exploration.get_logit_bonuses(candidates)
        if not self._has_history.all():
            popularity = model.signals.get_signal(PopularitySignal).compute_popularity(
                candidates[~self._has_history]
            )
            logits[~self._has_history] = popularity / POPULARITY_TEMPERATURE
        if self._topic_boost:
            logits += self._topic_boost.logit_offsets[candidates]
        if self._interest_factors is not None:
            logits += self._interest_weights * np.log(self._interest_factors[candidates])
        return logits


def find_exclusions(histories: Histories, request: RankingRequest) -> Exclusions:
    """Return the items that each of `histories` must not get: dismissed ones, and as `request` says."""
    if request.ranks_all_items:
        return Exclusions.from_dismissals(histories)
    if request.unseen:
        return Exclusions.from_histories(histories)
    if request.repeat_cutoff_time is not None:
        return Exclusions.from_histories(_select_unrepeatable_events(histories, request.repeat_cutoff_time))
    if request.repeats:
        return Exclusions.from_dismissals(histories)
    return Exclusions.from_histories(histories.filter_events(histories.exclusion_flags))


def _build_context(model: Model, histories: Histories, request: RankingRequest) -> ScoringContext:
    """Return the context that scores `histories` for the objective of `request`, with its exclusions."""
    has_cutoff = request.repeat_cutoff_time is not None
    context = model.build_context(histories, request.repeats or has_cutoff, request.unseen)
    if has_cutoff or request.ranks_all_items:
        return replace(context, exclusions=find_exclusions(histories, request))
    return context


def _select_unrepeatable_events(histories: Histories, cutoff_time: float) -> Histories:
    """Return the purchases after `cutoff_time`, and those of items that were all returned or disliked."""
    purchases = select_purchases(histories)
    is_kept = np.isin(
        encode_pairs(histories.users, histories.items), encode_pairs(purchases.users, purchases.items)
    )
    return histories.filter_events(histories.exclusion_flags & ((histories.times > cutoff_time) | ~is_kept))


def append_cart(histories: Histories, cart_rows: Sequence[int]) -> Histories:
    """Return `histories`, each followed by one basket of purchases of `cart_rows`, later than any event."""
    positions = np.repeat(histories.indptr[1:], len(cart_rows))
    return replace(
        histories,
        indptr=histories.indptr + np.arange(len(histories) + 1) * len(cart_rows),
        items=np.insert(histories.items, positions, np.tile(sorted(cart_rows), len(histories))),
        times=np.insert(histories.times, positions, np.finfo(np.float32).max),
        weights=np.insert(histories.weights, positions, 1),
        exclusion_flags=np.insert(histories.exclusion_flags, positions, True),
    )
