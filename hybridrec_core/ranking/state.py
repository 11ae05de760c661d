"""The immutable state that recommendations are computed from."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Protocol

from hybridrec_core.data.dataset import Item
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.model import Model
from hybridrec_core.retrieval.filters import EligibleItems, filter_by_categories

MAX_CACHED_CATEGORY_FILTERS = 64  # per state


class CatalogueView(Protocol):
    """The part of a catalogue that filters and rules read."""

    @property
    def products(self) -> Mapping[str, Item]:
        """Each product by its id."""

    @property
    def category_index(self) -> Mapping[str, Set[str]]:
        """The product ids of each category."""


@dataclass(frozen=True)
class StaticCatalogue:
    """A `CatalogueView` of fixed mappings, empty by default."""

    products: Mapping[str, Item] = field(default_factory=dict)
    category_index: Mapping[str, Set[str]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ServingState:
    """A consistent view of the model and the catalogue. Replace it whole; any thread may rank with it."""

    generation: int  # distinguishes successive states, for keying caches
    model: Model
    catalogue: CatalogueView
    eligible: EligibleItems  # must be replaced whenever the model's items or signals change

    @staticmethod
    def from_model(model: Model, mask: Array | None = None) -> ServingState:
        """Build a state for offline use, with no catalogue. The items in `mask`, or all, are eligible."""
        eligible = model.create_eligible_items(mask)
        return ServingState(generation=0, model=model, catalogue=StaticCatalogue(), eligible=eligible)

    def get_eligible_items(self, categories: frozenset[str] = frozenset()) -> EligibleItems:
        """Return the eligible items in any of `categories`, cached; all eligible items if it is empty."""
        return self._category_filter(categories) if categories else self.eligible

    @cached_property
    def _category_filter(self) -> Callable[[frozenset[str]], EligibleItems]:
        # Binding the fields instead of `self` avoids a reference cycle that would keep old models alive.
        category_filter = partial(
            filter_by_categories, self.eligible, self.model.item_rows, self.catalogue.category_index
        )
        return lru_cache(MAX_CACHED_CATEGORY_FILTERS)(category_filter)
