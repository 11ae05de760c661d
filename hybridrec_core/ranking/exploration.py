"""Exploration: the list slots that new items get beyond what their scores earn. It has two parts.

A bonus on a new item's logit shrinks as the item ages and as sales raise its score. And each is matched
to the users whom it fits best: a list holds the item of highest affinity among those whose threshold its
user reaches. Training computes the bonuses and the thresholds, so a list depends on one history alone.
"""

from dataclasses import dataclass

import numpy as np

from hybridrec_core.data.interactions import Histories
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.retrieval.candidates import select_top_candidates
from hybridrec_core.retrieval.filters import CandidatePool, EligibleItems
from hybridrec_core.signals.context import ScoringContext
from hybridrec_core.signals.novelty import combine_user_embeddings
from hybridrec_core.signals.svd import SvdSignal

TIE_BREAK_SCALE = 0.01  # the relative spread of the affinities of users with equal embeddings
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False, kw_only=True)
class Exploration:
    """The new items of one training. All values are float32."""

    logit_bonuses: Array  # (items of that training + 1,); the last is 0, and stands for any later item
    # (items of that training,): the share of users that an item reached while unsold, over its novelty.
    unsold_exposures: Array
    items: Array  # int32 rows: those that are matched to users
    embeddings: Array  # (len(items), SVD rank), of unit norm
    thresholds: Array  # (len(items),): the affinity that a user needs
    rank: int  # from 1: the position in a list that a matched item takes

    def get_logit_bonuses(self, candidates: Array) -> Array:
        """Return the bonus of each of the item rows `candidates`."""
        return np.asarray(self.logit_bonuses[np.minimum(candidates, len(self.logit_bonuses) - 1)])

    def select_items(self, context: ScoringContext, eligible: EligibleItems) -> Array:
        """Return the item row that is matched to each user of `context`, or -1: int32, (users,)."""

        def build_pool(eligible: EligibleItems) -> CandidatePool:
            is_eligible = eligible.mask[self.items]
            return self.items[is_eligible], np.column_stack([self.embeddings, self.thresholds])[is_eligible]

        items, vectors = eligible.get_pool("exploration", build_pool)
        svd_embeddings = context.get_user_embeddings(SvdSignal)
        affinities = embed_users_for_matching(context.profiles.histories, svd_embeddings) @ vectors[:, :-1].T
        affinities[affinities < vectors[:, -1]] = -np.inf
        return select_top_candidates(items, affinities, eligible, context.exclusions, 1)[:, 0]


def embed_users_for_matching(histories: Histories, svd_embeddings: Array) -> Array:
    """Return the vectors whose dot products with `Exploration.embeddings` are the users' affinities.

    Each is scaled by a hash of the time of its user's first event. Without that, all the users with one
    common history would pass or fail a threshold together.
    """
    hashes = np.append(histories.times, 0)[histories.indptr[:-1]].view(np.uint64)
    for _ in range(2):
        hashes = (hashes ^ hashes >> np.uint64(32)) * _HASH_MULTIPLIER
    scales = (1 + TIE_BREAK_SCALE * hashes / 2.0**64).astype(np.float32)
    return np.asarray(combine_user_embeddings(svd_embeddings) * scales[:, None])
