"""The immutable state that a worker serves from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

from hybridrec.domain.catalogue_state import CatalogueState
from hybridrec.domain.responses import AudienceSource
from hybridrec.store.records import HistoryDecoder
from hybridrec_core.ranking.arrivals import ArrivalOrder
from hybridrec_core.ranking.model import Model
from hybridrec_core.retrieval.filters import EligibleItems


@dataclass(frozen=True, eq=False, kw_only=True)
class StoreServingState(CatalogueState):
    """The state of a worker that follows a store.

    Attributes:
        decoder: Maps stored histories to the model's rows.
        ineligible_ids: The ids that no list may hold, with those of the model's rows that are not products.
        discontinued_ids: Those of them that are not merely waiting for their launch.
    """

    decoder: HistoryDecoder
    ineligible_ids: frozenset[str]
    discontinued_ids: frozenset[str]

    @cached_property
    def fingerprint(self) -> int:
        """A hash of the model's version, the items' content, the eligible items and the variants.

        It does not depend on the order of the model's rows, so it is the same after a restart.
        """
        digests = self.model.content.digests
        checksums = (
            int(digests.sum()),
            int(digests[self.eligible.mask].sum()),
            self.catalogue.variant_checksum,
        )
        return xxh3_64_intdigest(str((self.model.version, checksums)).encode())

    @cached_property
    def arrival_order(self) -> ArrivalOrder:
        """The items, newest first."""
        return ArrivalOrder(self.model, self.catalogue.find_launch_times())

    def get_audience_source(self, item_id: str) -> AudienceSource:
        """Return `content` if the model knows the item's buyers or its content, and otherwise `popular`."""
        row = self.find_item_row(item_id)
        return "content" if row is not None and self.model.is_described[row] else "popular"


def build_eligible_items(model: Model, ineligible_ids: frozenset[str]) -> EligibleItems:
    """Return the items of `model` other than `ineligible_ids`."""
    mask = np.ones(len(model.item_ids), bool)
    item_rows = model.item_rows
    mask[[item_rows[item_id] for item_id in ineligible_ids if item_id in item_rows]] = False
    return model.create_eligible_items(mask)
