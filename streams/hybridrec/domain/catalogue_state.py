"""A model joined with a catalogue: what turns the ids and filters of a request into rows and masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from threading import Lock

import numpy as np
from cachetools import LRUCache

from hybridrec.domain.catalogue import Catalogue
from hybridrec.domain.filters import Expression, parse_filters
from hybridrec.domain.offers import OfferIndex
from hybridrec.domain.requests import Ask, FilterDocument, ListQuery
from hybridrec.errors import ConflictError
from hybridrec_core.data.columns.timestamps import DAY_MS
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.model import DEFAULT_LIST_LENGTH, Model
from hybridrec_core.ranking.request import Boost, Promotion, RankingRequest
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.ranking.topics import compute_topic_shares

MAX_CACHED_MASKS = 64  # per state
MAX_INTEREST_WORDS = 5
INTEREST_FIELDS = ("tags", "categories", "group")


@dataclass(frozen=True, eq=False, kw_only=True)
class CatalogueState(ServingState):
    """A model and a catalogue at one moment. The model has a row for every product.

    Attributes:
        offers: The index of `catalogue`.
        time_ms: A time since the last launch or expiry in `catalogue`, and before the next.
    """

    catalogue: Catalogue
    offers: OfferIndex
    time_ms: float
    _masks: LRUCache[Expression, Array] = field(
        default_factory=partial(LRUCache, MAX_CACHED_MASKS), init=False
    )
    _mask_lock: Lock = field(default_factory=Lock, init=False)

    @property
    def reference_time_ms(self) -> float:
        """The time that the age of a purchase is measured from: that of the model's latest event."""
        latest_time_ms = self.model.latest_event_time
        return latest_time_ms if np.isfinite(latest_time_ms) else self.time_ms

    @cached_property
    def is_on_sale(self) -> Array:
        """For each slot of `offers`, whether it can be ordered now."""
        starts_ms, ends_ms = self.offers.sale_windows.T
        return np.asarray((starts_ms <= self.time_ms) & (self.time_ms < ends_ms))

    def find_item_row(self, item_id: str) -> int | None:
        """Return the model's row of the product that `item_id` counts for; None if it is unknown."""
        return self.model.item_rows.get(self.catalogue.get_product_id(item_id))

    def find_item_rows(self, item_ids: Sequence[str | int]) -> list[int]:
        """Return the distinct rows of the known `item_ids`, in order."""
        rows = (self.find_item_row(str(item_id)) for item_id in item_ids)
        return list(dict.fromkeys(row for row in rows if row is not None))

    def match_products(self, *documents: FilterDocument) -> Array:
        """Return, for each of the model's rows, whether it matches all of `documents`. It is read-only.

        Raises:
            InvalidEventError: A filter is malformed.
        """
        expression = parse_filters(filter(None, documents))
        with self._mask_lock:
            mask = self._masks.get(expression)
        if mask is None:
            mask = self._find_products(self.offers.match_offers(expression))
            with self._mask_lock:
                self._masks[expression] = mask
        return mask

    def _find_products(self, is_selected: Array) -> Array:
        """Return, for each of the model's rows, whether one of its offers is on sale and `is_selected`."""
        mask = np.zeros(len(self.model.item_ids) + 1, bool)  # the last element absorbs -1
        offer_rows = self.offers.get_product_rows(self.model.item_rows)
        mask[offer_rows.take(np.flatnonzero(is_selected & self.is_on_sale))] = True
        return mask[:-1]

    def translate_request(self, request: ListQuery) -> RankingRequest:
        """Return `request`, which has its defaults applied, in the rows of the model.

        Its `candidates` only set `ranks_all_items`: the caller narrows the mask to those not in `exclude`.

        Raises:
            ConflictError: The request's `tastes` are not those of the model.
        """

        def match_rule(document: FilterDocument) -> Array:
            return self.match_products(document, request.filter or {})  # one variant must match both

        cart_rows = self.find_item_rows(request.items) if isinstance(request, Ask) else []
        excluded_rows = self.find_item_rows(request.exclude) + cart_rows
        repeat_days = request.repeat_after_days
        interest_masks = (self._match_interest(str(tag)) for tag in dict.fromkeys(request.tags or ()))
        return RankingRequest(
            top=request.top or DEFAULT_LIST_LENGTH,
            offset=request.offset or 0,
            ranks_all_items=request.candidates is not None,
            cart_rows=cart_rows,
            interest_masks=[mask for mask in interest_masks if mask.any()],
            topic_weights=_resolve_topic_weights(self.model, request) if isinstance(request, Ask) else {},
            repeats=bool(request.repeats),
            repeat_cutoff_time=self.reference_time_ms - repeat_days * DAY_MS if repeat_days else None,
            unseen=bool(request.unseen),
            categories=frozenset(map(str, request.category)),
            mask=self.match_products(request.filter) if request.filter else None,
            excluded_rows=frozenset(excluded_rows if request.candidates is None else ()),
            boosts=[Boost(match_rule(rule.filter), rule.factor) for rule in request.boosts or ()],
            promotions=[Promotion(match_rule(rule.filter), rule.slots) for rule in request.promotions or ()],
            per_group=request.per_group,
            diversity=request.diversity or 0,
        )

    def translate_product_request(self, request: ListQuery) -> RankingRequest:
        """As `translate_request`, with the mask narrowed to the products of the `candidates`."""
        translated = self.translate_request(request)
        if request.candidates is None:
            return translated
        mask = np.zeros(len(self.model.item_ids), bool)
        mask[self.find_item_rows(request.candidates)] = True
        mask[self.find_item_rows(request.exclude)] = False
        return translated.restrict_items(mask)

    def _match_interest(self, tag: str) -> Array:
        """Return the mask of the items that have `tag` as a tag, a category, a group or title words."""
        mask = self.match_products({"$or": [{name: tag} for name in INTEREST_FIELDS]}) | self._match_term(tag)
        if not mask.any() and 1 < len(words := tag.split()) <= MAX_INTEREST_WORDS:
            return np.asarray(np.all([self._match_term(word) for word in words], axis=0))
        return np.asarray(mask)

    def _match_term(self, text: str) -> Array:
        """Return the mask of the items whose content has the model's term for `text`."""
        tfidf = self.model.content.tfidf
        entries = np.flatnonzero(tfidf.indices == self.model.encoder.find_term_index(text))
        mask = np.zeros(tfidf.shape[0], bool)
        mask[np.searchsorted(tfidf.indptr, entries, "right") - 1] = True
        return mask


def _resolve_topic_weights(model: Model, request: Ask) -> Mapping[int, float]:
    """Return the request's `tastes` by topic index. Raise `ConflictError` if `model` has others."""
    if not request.tastes:
        return {}
    requested_version = model.version if request.model is None else request.model
    if not 0 < model.full_fit_version <= requested_version <= model.version:
        raise ConflictError(f"the tastes of model {request.model} no longer apply: request the user again")
    topic_indices = {str(topic): topic for topic in range(len(compute_topic_shares(model)))}
    if unknown_topics := request.tastes.keys() - topic_indices.keys():
        raise ConflictError(f"model {model.version} has no taste {min(unknown_topics)[:20]!r}")
    return {topic_indices[name]: weight for name, weight in request.tastes.items()}
