"""The inputs of signals: one context for fitting, and one for scoring a batch of users."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.data.profiles import UserProfiles
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.options import Options
from hybridrec_core.retrieval.filters import Exclusions
from hybridrec_core.signals.base import SignalSet, UserEmbedder

type ProgressCallback = Callable[[str], None]  # receives the name of each step; it may raise to abort


@dataclass(frozen=True, kw_only=True)
class FitContext:
    """What a signal is fitted to."""

    dataset: PartitionedShop
    content: ItemContent
    options: Options
    sweep_count: int  # the topic models' budget of Gibbs sweeps or EM steps
    is_stale: Array  # bool, (items,): the items whose per-item results must be recomputed
    previous_weight: float  # of the previous signal in the result; positive only in an incremental refresh
    changed_fraction: float = 1  # of the events, since the previous signal was fitted
    progress: ProgressCallback
    signals: SignalSet = field(default_factory=SignalSet)  # those fitted so far

    @property
    def item_count(self) -> int:
        return len(self.is_stale)

    def create_rng(self) -> np.random.Generator:
        """Return a new generator seeded with `options.seed`."""
        return np.random.default_rng(self.options.seed)


@dataclass(frozen=True, kw_only=True)
class ScoringContext:
    """A batch of users, and the parts of the model that signals read to score them."""

    profiles: UserProfiles
    repeats: bool  # whether a user's own purchases may be recommended
    unseen: bool  # whether only items that the user has no event of may be
    exclusions: Exclusions
    content: ItemContent
    buyer_counts: Array  # (items,)
    signals: SignalSet
    candidate_scale: float = 1  # see `scale_count`
    _embeddings: dict[type[UserEmbedder], Array] = field(default_factory=dict, init=False, repr=False)

    @property
    def user_count(self) -> int:
        return len(self.profiles)

    def scale_count(self, usual_count: int) -> int:
        """Return how many candidates to retrieve, for a retriever that by default finds `usual_count`."""
        return math.ceil(usual_count * self.candidate_scale)

    def get_user_embeddings(self, signal_type: type[UserEmbedder]) -> Array:
        """Return the `embed_users` result of that signal, computed once for this context. It is read-only."""
        if signal_type not in self._embeddings:
            self._embeddings[signal_type] = self.signals.get_signal(signal_type).embed_users(self.profiles)
        return self._embeddings[signal_type]
