"""What the default scenario means for published lists, in one serving state."""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from hybridrec.domain.requests import Ask
from hybridrec.serve.state import StoreServingState
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.pipeline import RankingRequest, select_eligible_items


class ListPolicy(NamedTuple):
    """The inputs of published lists, apart from the histories.

    Attributes:
        request: What ranks them.
        fingerprint: A hash of the state's, and of the items that each of the scenario's filters matches.
        unlistable_ids: The ids that no published list may hold. It is the same object while it is equal.
    """

    state: StoreServingState
    request: RankingRequest
    fingerprint: int
    unlistable_ids: frozenset[str]


def build_list_policy(state: StoreServingState, query: Ask, previous: ListPolicy | None) -> ListPolicy:
    """Return the policy of the default `query` in `state`. `previous` is that of an earlier state."""
    request = state.translate_product_request(query)
    masks = [*request.interest_masks, *(boost.mask for boost in request.boosts)]
    masks += [promotion.mask for promotion in request.promotions]
    unlistable_ids = state.ineligible_ids
    if request.mask is not None or request.categories:
        masks.append(select_eligible_items(state, request).mask)
        unlistable_ids = _find_unlistable_ids(state, masks[-1], previous)
    fingerprint = state.fingerprint
    if masks:
        checksums = [int(state.model.content.digests[mask].sum()) for mask in masks]
        fingerprint = xxh3_64_intdigest(str((fingerprint, checksums)).encode())
    return ListPolicy(state, request, fingerprint, unlistable_ids)


def _find_unlistable_ids(
    state: StoreServingState, mask: Array, previous: ListPolicy | None
) -> frozenset[str]:
    """Return the ineligible ids of `state` and those outside `mask`; `previous`'s if they are the same."""
    if (
        previous
        and previous.state.model.item_ids is state.model.item_ids
        and previous.state.ineligible_ids is state.ineligible_ids
        and np.array_equal(mask, select_eligible_items(previous.state, previous.request).mask)
    ):
        return previous.unlistable_ids
    return state.ineligible_ids.union(map(state.model.item_ids.__getitem__, np.flatnonzero(~mask).tolist()))
