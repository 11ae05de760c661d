"""Ranking exactly the items that a request names. The model ranks products, and the ids may be variants."""

from itertools import repeat

import numpy as np

from hybridrec.domain.catalogue import EMPTY_RECORD, Catalogue
from hybridrec.domain.catalogue_state import CatalogueState
from hybridrec.domain.filters import parse_filter
from hybridrec.domain.offers import OfferIndex
from hybridrec.domain.requests import ListQuery
from hybridrec.domain.responses import ScoredItem
from hybridrec_core.numeric.arrays import Array


class CandidateSet:
    """The `candidates` of a request that are not excluded, by product.

    Attributes:
        mask: For each of the model's rows, whether a candidate counts for it.
        unknown_ids: The candidates that are in no event, and that the request's filters admit.
    """

    def __init__(self, state: CatalogueState, request: ListQuery) -> None:
        excluded_ids = set(map(str, request.exclude))
        item_ids = [id for id in dict.fromkeys(map(str, request.candidates or ())) if id not in excluded_ids]
        self._ids_by_product: dict[str, list[str]] = {}  # empty in a catalogue without variants
        product_ids = (
            self._resolve_variants(state, item_ids, request) if state.catalogue.variant_index else item_ids
        )
        item_rows = state.model.item_rows
        rows = np.fromiter(map(item_rows.get, product_ids, repeat(-1)), np.intp, len(product_ids))
        unknown_ids = [product_ids[index] for index in np.flatnonzero(rows < 0).tolist()]
        self.mask: Array = np.zeros(len(item_rows), bool)
        self.mask[rows[rows >= 0]] = True
        self.unknown_ids = [] if request.category else _filter_unknown_ids(state, unknown_ids, request)

    def expand_products(self, products: list[ScoredItem]) -> list[ScoredItem]:
        """Return the candidates of the ranked `products`, each with the score of its product."""
        if not self._ids_by_product:
            return products
        return [
            ScoredItem(item_id, entry.score, promoted=entry.promoted)
            for entry in products
            for item_id in self._ids_by_product[entry.item]
        ]

    def _resolve_variants(self, state: CatalogueState, item_ids: list[str], request: ListQuery) -> list[str]:
        """Return the products of `item_ids`, without the variants that are off sale or filtered out."""
        is_allowed = state.is_on_sale
        if request.filter:
            is_allowed = is_allowed & state.offers.match_offers(parse_filter(request.filter))
        excluded_ids = set(map(str, request.exclude))
        for item_id in item_ids:
            product_id = state.catalogue.get_product_id(item_id)
            if product_id not in excluded_ids and (
                product_id == item_id or is_allowed[state.offers.slots[item_id]]
            ):
                self._ids_by_product.setdefault(product_id, []).append(item_id)
        return list(self._ids_by_product)


def _filter_unknown_ids(state: CatalogueState, item_ids: list[str], request: ListQuery) -> list[str]:
    """Return those of `item_ids` that match the request's filter as items with no field but their id."""
    if not (item_ids and request.filter):
        return item_ids
    empty_index = OfferIndex(attribute_names=state.offers.attribute_names)
    offers = empty_index.with_catalogue(
        Catalogue().with_records(dict.fromkeys(item_ids, EMPTY_RECORD)), item_ids
    )
    is_match = offers.match_offers(parse_filter(request.filter))
    return [item_id for item_id in item_ids if is_match[offers.slots[item_id]]]
