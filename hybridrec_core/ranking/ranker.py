"""The ranker interface, its objectives and its training examples."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

import numpy as np

from hybridrec_core.numeric.arrays import Array


class Objective(StrEnum):
    """What a ranker is trained to predict. The values are stored in snapshots."""

    NEW_ITEMS = "new_items"  # purchases of items that the user has not bought
    REPEATS = "repeats"  # all purchases
    UNSEEN = "unseen"  # the next item that the user meets for the first time, by any event

    @classmethod
    def from_flags(cls, repeats: bool, unseen: bool) -> Objective:
        """Return the objective of lists with these request flags. `unseen` overrides `repeats`."""
        if unseen:
            return cls.UNSEEN
        return cls.REPEATS if repeats else cls.NEW_ITEMS


@dataclass(frozen=True, kw_only=True)
class RankingExamples:
    """Queries for listwise training, each with the same number of sampled candidates."""

    features: Array  # float32, (queries, candidates, features)
    log_sampling_weights: Array  # (queries, candidates): log of the candidates each represents; -inf pads
    labels: Array  # (queries, candidates): the weight of a purchased candidate, else 0

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, queries: slice | Array) -> RankingExamples:
        return RankingExamples(
            features=self.features[queries],
            log_sampling_weights=self.log_sampling_weights[queries],
            labels=self.labels[queries],
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return the queries of all `batches`, in order."""
        return cls(
            features=np.concatenate([batch.features for batch in batches]),
            log_sampling_weights=np.concatenate([batch.log_sampling_weights for batch in batches]),
            labels=np.concatenate([batch.labels for batch in batches]),
        )


class WeightedExamples(NamedTuple):
    """One source of training examples, with its relative share of each mini-batch."""

    examples: RankingExamples
    batch_share: float


class Ranker(ABC):
    """An immutable function from a candidate's features to its logit."""

    feature_names: tuple[str, ...]  # its inputs, in order

    @abstractmethod
    def fit(self, examples: Sequence[WeightedExamples], *, seed: int = 0, threads: int = 1) -> Ranker:
        """Return a new ranker, trained on `examples` with this one as its prior. No source may be empty."""

    @abstractmethod
    def update(self, examples: RankingExamples, weight: float) -> Ranker:
        """Return a ranker moved toward the newer `examples`, which count `weight` times all that it knows."""

    @abstractmethod
    def predict_scores(self, features: Array) -> Array:
        """Map `features`, (features, users, slots), to logits, (users, slots), comparable within a row."""
