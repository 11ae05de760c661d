"""New items: their age as a feature, and their retrieval."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.profiles import BINARY, SLOW_DECAY
from hybridrec_core.numeric.arrays import Array, normalize_l2, set_rows
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.retrieval.candidates import create_empty_candidates
from hybridrec_core.retrieval.embedding_index import EmbeddingIndex
from hybridrec_core.retrieval.filters import EligibleItems
from hybridrec_core.signals.base import FeatureExtractor, Retriever, SignalSet
from hybridrec_core.signals.content_knn import ContentKnnSignal
from hybridrec_core.signals.context import FitContext, ScoringContext
from hybridrec_core.signals.kernels import gather_item_features
from hybridrec_core.signals.popularity import HALF_LIFE_FRACTIONS, PopularitySignal
from hybridrec_core.signals.svd import SvdSignal

MIN_NOVELTY = 1 / 8  # an item is new for three half-lives
MAX_NEW_ITEM_BUYERS = 30  # with more, the collaborative signals retrieve it
CONTENT_PSEUDO_BUYERS = 5  # the weight of an embedding predicted from content, against that of each buyer
POPULARITY_WEIGHT = 0.1  # of log buyers in a retrieval score, against a cosine
MAX_POOL_ITEMS = 4096
CANDIDATE_COUNT = 40

_FEATURE_NAMES = ("novelty", "unsold_novelty", "launch_age")
_NOVELTY_COLUMN = _FEATURE_NAMES.index("novelty")


@dataclass(frozen=True, eq=False, kw_only=True)
class NoveltySignal(Retriever, FeatureExtractor):
    """Tells new items from unsold old ones, and retrieves new items from their launch to their first sales.

    An item's novelty is 1 at its launch or its first event, whichever is earlier, and then decays. It is 0
    for an item that has neither.
    """

    name: ClassVar = "novelty"
    about: ClassVar = "newly launched"
    requires: ClassVar = (PopularitySignal, SvdSignal, ContentKnnSignal)
    feature_names: ClassVar = _FEATURE_NAMES

    item_features: Array  # float32, (items, feature_names); launch_age is 0 without a launch time

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        dataset = context.dataset
        launch_ages = (
            dataset.event_clock.compute_ages(dataset.launch_times) / HALF_LIFE_FRACTIONS["sales_medium"]
        )
        is_unsold = dataset.buyer_counts == 0
        event_ages = np.where(is_unsold, np.nan, context.signals.get_signal(PopularitySignal).item_ages)
        return cls(item_features=_build_item_features(launch_ages, event_ages, dataset.buyer_counts))

    @property
    def item_novelty(self) -> Array:
        """(items,): from 1 for an item that has just been launched, down to 0."""
        return self.item_features[:, _NOVELTY_COLUMN]

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        """Treat each item that the signal lacks as just launched."""
        new_rows = rows[rows >= len(self.item_features)]
        zeros = np.zeros(len(new_rows))
        features = _build_item_features(zeros, np.full(len(new_rows), np.nan), zeros)
        return replace(self, item_features=set_rows(self.item_features, new_rows, features))

    def find_new_items(self, rows: Array, buyer_counts: Array) -> Array:
        """Return up to `MAX_POOL_ITEMS` of the item `rows` that are new, the newest first."""
        rows = rows[(self.item_novelty[rows] >= MIN_NOVELTY) & (buyer_counts[rows] <= MAX_NEW_ITEM_BUYERS)]
        return rows[find_top_indices(self.item_novelty[rows], MAX_POOL_ITEMS)]

    def retrieve_candidates(self, context: ScoringContext, eligible: EligibleItems, count: int) -> Array:
        def build_index(eligible: EligibleItems) -> EmbeddingIndex:
            items = self.find_new_items(eligible.rows, context.buyer_counts)
            embeddings = embed_new_items(context.signals, items, context.buyer_counts)
            predicted_popularity = context.signals.get_signal(ContentKnnSignal).predicted_popularity[items]
            popularity = predicted_popularity + np.log1p(context.buyer_counts[items])
            return EmbeddingIndex.from_embeddings(items, embeddings, POPULARITY_WEIGHT * popularity)

        index = eligible.get_index(self.name, build_index)
        if not len(index.items):
            return create_empty_candidates(context.user_count)
        user_embeddings = combine_user_embeddings(context.get_user_embeddings(SvdSignal))
        return index.find_top_items(
            user_embeddings, eligible, context.exclusions, context.scale_count(CANDIDATE_COUNT)
        )

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        gather_item_features(self.item_features, candidates, out)


def embed_new_items(signals: SignalSet, rows: Array, buyer_counts: Array) -> Array:
    """Return SVD embeddings of the items `rows` that move from their content's to their own as they sell."""
    learned_shares = (buyer_counts[rows] / (buyer_counts[rows] + CONTENT_PSEUDO_BUYERS))[:, None]
    predicted = signals.get_signal(ContentKnnSignal).predicted_embeddings[rows]
    embeddings = (
        learned_shares * signals.get_signal(SvdSignal).item_embeddings[rows]
        + (1 - learned_shares) * predicted
    )
    return np.asarray(embeddings, np.float32)


def combine_user_embeddings(svd_embeddings: Array) -> Array:
    """Return the unit vector that new items are matched with, from `SvdSignal.embed_users`."""
    return np.asarray(normalize_l2(svd_embeddings[BINARY] + svd_embeddings[SLOW_DECAY]))


def _build_item_features(launch_ages: Array, event_ages: Array, buyer_counts: Array) -> Array:
    """Return rows of `NoveltySignal.item_features`, given ages in half-lives that are NaN where unknown."""
    novelty = np.nan_to_num(np.exp2(-np.fmax(launch_ages, event_ages)))
    unsold_novelty = novelty * (1 - buyer_counts).clip(0)  # gradual, so that one view is not a sale
    columns = [novelty, unsold_novelty, np.log1p(np.nan_to_num(launch_ages))]
    return np.column_stack(columns).astype(np.float32)
