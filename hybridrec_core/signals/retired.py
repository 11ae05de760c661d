"""The features that only the rankers of format 1 snapshots read. No training fits these signals."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.profiles import WEIGHTING_NAMES
from hybridrec_core.numeric.arrays import Array, normalize_l1, set_rows
from hybridrec_core.signals.als import EMBEDDING_NAMES, AlsSignal
from hybridrec_core.signals.base import FeatureExtractor, SignalSet
from hybridrec_core.signals.content_knn import ContentKnnSignal
from hybridrec_core.signals.context import FitContext, ScoringContext
from hybridrec_core.signals.kernels import compute_dot_products
from hybridrec_core.signals.svd import SvdSignal
from hybridrec_core.signals.topic_models import RelevanceSignal

MIN_TOPIC_PROBABILITY = np.float32(1e-6)


class RetiredSignal(FeatureExtractor):
    """A signal that can score but not be fitted. The training after a model that has one is a full fit."""

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        raise TypeError(f"signal {cls.name!r} is retired, and cannot be fitted")


@dataclass(frozen=True, eq=False, kw_only=True)
class AlsScoreSignal(RetiredSignal):
    """The dot product of a candidate's ALS embedding and the user's."""

    name: ClassVar = "als_score"
    about: ClassVar = AlsSignal.about
    requires: ClassVar = (AlsSignal,)
    feature_names: ClassVar = EMBEDDING_NAMES

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        item_embeddings = context.signals.get_signal(AlsSignal).item_embeddings
        compute_dot_products(context.get_user_embeddings(AlsSignal), item_embeddings, candidates, out)


@dataclass(frozen=True, eq=False, kw_only=True)
class SvdScoreSignal(RetiredSignal):
    """The cosine of a candidate's SVD embedding and the user's."""

    name: ClassVar = "svd_score"
    about: ClassVar = SvdSignal.about
    requires: ClassVar = (SvdSignal,)
    feature_names: ClassVar = WEIGHTING_NAMES

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        item_embeddings = context.signals.get_signal(SvdSignal).item_embeddings
        compute_dot_products(context.get_user_embeddings(SvdSignal), item_embeddings, candidates, out)


@dataclass(frozen=True, eq=False, kw_only=True)
class ContentTopicsSignal(RetiredSignal):
    """The match of the user's topics with a candidate's, as its content neighbors predict them."""

    name: ClassVar = "content_topics"
    about: ClassVar = ContentKnnSignal.about
    requires: ClassVar = (RelevanceSignal, ContentKnnSignal)
    feature_names: ClassVar = RelevanceSignal.feature_names

    mean_topic_roots: Array  # (topics,): the mean square root of purchased items' topic distributions
    predicted_topics: Array  # (items, topics): a distribution over the first chain's topics

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        weights = signals.get_signal(ContentKnnSignal).neighbor_weights[rows]
        neighbors = np.unique(weights.indices)
        probabilities = signals.get_signal(RelevanceSignal).first_chain_probabilities[neighbors]
        deviations = np.sqrt(normalize_l1(probabilities)) - self.mean_topic_roots
        topic_roots = weights[:, neighbors] @ deviations + self.mean_topic_roots
        topics = normalize_l1(topic_roots.clip(0) ** 2 + MIN_TOPIC_PROBABILITY)
        return replace(self, predicted_topics=set_rows(self.predicted_topics, rows, topics))

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        topic_count = len(self.mean_topic_roots)
        user_topics = np.ascontiguousarray(context.get_user_embeddings(RelevanceSignal)[:, :, :topic_count])
        compute_dot_products(user_topics, self.predicted_topics, candidates, out)
        np.log(out * topic_count + MIN_TOPIC_PROBABILITY, out=out)
