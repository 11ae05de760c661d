"""Ranking one request's list from a serving state, and turning the result into a response."""

from dataclasses import replace

import numpy as np

from hybridrec.domain.candidates import CandidateSet
from hybridrec.domain.requests import ListQuery
from hybridrec.domain.responses import (
    Cause,
    ListSource,
    Reasons,
    Recommendations,
    ScoredItem,
    TagCause,
    round_score,
)
from hybridrec.serve.items import build_scored_items
from hybridrec.serve.state import StoreServingState
from hybridrec.serve.surfaces import Surface
from hybridrec_core.data.interactions import Histories
from hybridrec_core.ranking.explain import explain_by_history, explain_by_terms
from hybridrec_core.ranking.pipeline import RankedLists, RankingRequest, recommend_items
from hybridrec_core.ranking.scorers import append_cart


def rank_list(
    state: StoreServingState, surface: Surface, query: ListQuery, history: Histories
) -> Recommendations:
    """Return the list of `surface` for `query`, which has its defaults applied, and its user's `history`.

    Raises:
        ConflictError: The query's `tastes` are not those of the served model.
    """
    request = state.translate_request(query)
    page = slice(request.offset, request.offset + request.top)
    candidates = None if query.candidates is None else CandidateSet(state, query)
    if candidates:  # one product may stand for several of them, so the page is cut afterwards
        request = replace(request.restrict_items(candidates.mask), offset=0, top=page.stop)
    request, source = surface.prepare_request(state, history, request, query)
    ranked = recommend_items(state, history, request)
    response = build_response(state, None if query.user is None else str(query.user), ranked, 0, source)
    if candidates:
        unknown_ids = candidates.unknown_ids if surface.ranks_unknown_items else []
        lowest_score = min(response.items[-1].score, 0.0) if response.items else 0.0
        unknown_items = [ScoredItem(item_id, lowest_score) for item_id in unknown_ids]
        response.items = (candidates.expand_products(response.items) + unknown_items)[page]
    if query.explain and ranked.is_personalized[0] and state.model.version:
        _add_reasons(state, append_cart(history, request.cart_rows), response.items, request)
    return response


def build_response(
    state: StoreServingState,
    user: str | None,
    ranked: RankedLists,
    index: int,
    source: ListSource | None = None,
) -> Recommendations:
    """Return list `index` of `ranked` as the response for `user`. `source` is by default the model's."""
    items = build_scored_items(state, ranked.items[index], ranked.scores[index])
    for position in ranked.is_promoted[index].nonzero()[0].tolist():
        items[position].promoted = True
    return Recommendations(
        user=user,
        items=items,
        source=source or ("personal" if ranked.is_personalized[index] else "popular"),
        model=state.model.version,
    )


def _add_reasons(
    state: StoreServingState, history: Histories, entries: list[ScoredItem], request: RankingRequest
) -> None:
    """Give each known item of `entries` the purchases in `history` and the tags that raise its score."""
    model = state.model
    item_rows = state.find_item_rows([entry.item for entry in entries])
    if not item_rows:
        return
    rows = np.array(item_rows, np.int32)
    repeats = request.repeats or request.repeat_cutoff_time is not None
    purchase_effects = explain_by_history(model, history, rows, repeats, state.eligible.mask, request.unseen)
    term_effects = explain_by_terms(model, history, rows, repeats, request.unseen)
    reasons_by_row: dict[int | None, Reasons] = {
        item_row: Reasons(
            purchases=[Cause(model.item_ids[row], round_score(effect)) for row, effect in purchases],
            tags=[TagCause(term, round_score(effect)) for term, effect in terms],
        )
        for item_row, purchases, terms in zip(item_rows, purchase_effects, term_effects, strict=True)
    }
    for entry in entries:
        entry.reasons = reasons_by_row.get(state.find_item_row(entry.item))
