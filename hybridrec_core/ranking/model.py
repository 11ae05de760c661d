"""A fitted model: signals that retrieve candidates and compute features, and rankers that score them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from hybridrec_core.data.baskets import BasketStatistics
from hybridrec_core.data.content import ContentEncoder, ItemContent, compute_digests
from hybridrec_core.data.dataset import Item, Shop
from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.profiles import MAX_WEIGHTED_ITEMS, UserProfiles
from hybridrec_core.numeric.arrays import Array, grow_rows
from hybridrec_core.options import Options
from hybridrec_core.ranking.exploration import Exploration
from hybridrec_core.ranking.mlp import MlpRanker
from hybridrec_core.ranking.ranker import Objective, Ranker
from hybridrec_core.retrieval.candidates import merge_candidates
from hybridrec_core.retrieval.filters import EligibleItems, Exclusions
from hybridrec_core.signals.base import SignalSet
from hybridrec_core.signals.context import ScoringContext
from hybridrec_core.signals.popularity import PopularitySignal

MAX_EXHAUSTIVE_ITEMS = 512  # with no more eligible items than this, all are candidates
DEFAULT_LIST_LENGTH = 10  # for which candidates are retrieved when no list is requested
PADDING_LOGIT = -1e30  # finite, so that the softmax of a row of padding is not NaN


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """An immutable model, safe to use from any thread. It holds no data about any one user.

    An item is identified by its row in `item_ids`. Models derived from one another share their
    containers and arrays, so none of these may be modified.
    """

    item_ids: Sequence[str]
    item_rows: Mapping[str, int]  # the inverse of `item_ids`
    buyer_counts: Array  # float32, (items,)
    encoder: ContentEncoder
    content: ItemContent
    signals: SignalSet
    rankers: Mapping[Objective, Ranker]  # always includes NEW_ITEMS
    recent_item_count: int = MAX_WEIGHTED_ITEMS  # see `UserProfiles.recent`
    exploration: Exploration | None = None
    options_identity: str = ""  # `Options.identity` of the fit
    ndcg: float | None = None  # NDCG@10 on a holdout set, if this fit had one
    return_only_ids: Sequence[str] = ()  # sorted; see `Shop.return_only_ids`

    # What a refresh uses to measure change.
    event_count: int = 0
    drift: float = 0.0  # the fraction of events and items that has changed since the last full fit
    recomputed_buyer_counts: Array  # each item's buyer count when it was last recomputed
    latest_event_time: float = np.inf  # later events are new to the model; infinite if unknown
    launch_times: Array = field(default_factory=lambda: np.zeros(0))  # of the items that it was fitted to
    # By the name of each optional signal that showed no gain, the `event_count` at that time.
    rejected_signals: Mapping[str, int] = field(default_factory=dict)

    # Set by whoever publishes the model.
    baskets: BasketStatistics = field(default_factory=BasketStatistics)
    version: int = 0
    full_fit_version: int = 0  # of the full fit that this descends from, whose topic numbers it keeps
    full_fit_time_seconds: float = 0  # when that fit ended, since the epoch
    full_fit_duration_seconds: float = 0

    @classmethod
    def from_sales(cls, item_ids: Sequence[str], sales: Array) -> Self:
        """Build a non-personalized model from the float32 total `sales` of each of `item_ids`."""
        encoder = ContentEncoder.fit(Shop.from_parsed_columns([], []), Options(priors="paper"))
        signals = SignalSet((PopularitySignal.from_sales(sales),))
        ranker = MlpRanker.from_linear_weights(signals.feature_names, [0.0] * len(signals.feature_names))
        return cls(
            item_ids=list(item_ids),
            item_rows=build_item_rows(item_ids),
            buyer_counts=sales,
            encoder=encoder,
            content=encoder.encode_items([Item(item_id) for item_id in item_ids]),
            signals=signals,
            rankers={Objective.NEW_ITEMS: ranker},
            recomputed_buyer_counts=np.zeros(0, np.float32),
        )

    def __repr__(self) -> str:
        signal_names = [signal.name for signal in self.signals]
        return f"<Model version={self.version} items={len(self.item_ids)} signals={signal_names}>"

    @cached_property
    def is_described(self) -> Array:
        """bool, (items,): whether an item has buyers, or content that some purchased item also has."""
        content = self.content
        has_buyers = self.buyer_counts > 0
        is_described = has_buyers | content.features.any(axis=1)
        for matrix in (content.tfidf, content.group_matrix):
            is_described |= matrix @ (has_buyers.astype(np.float32) @ matrix) > 0
        return np.asarray(is_described)

    def find_changed_items(self, items: Sequence[Item]) -> list[Item]:
        """Return those of `items` that the model lacks, or whose content differs from what it encoded."""
        return [
            item
            for item, digest in zip(items, compute_digests(items), strict=True)
            if item.id not in self.item_rows or self.content.digests[self.item_rows[item.id]] != digest
        ]

    def add_items(self, items: Sequence[Item]) -> Self:
        """Return a model that includes the content of `items`, without refitting; `self` if none changed.

        Existing items keep their rows, and new ones are appended in order. This model is not modified.
        """
        changed_items = self.find_changed_items(items)
        if not changed_items:
            return self
        item_ids = self.item_ids
        item_rows = self.item_rows
        new_ids = list(dict.fromkeys(item.id for item in changed_items if item.id not in item_rows))
        if new_ids:
            item_rows = {**item_rows, **build_item_rows(new_ids, first_row=len(item_ids))}
            item_ids = [*item_ids, *new_ids]
        rows = np.array([item_rows[item.id] for item in changed_items])
        content = self.content.replace_rows(rows, self.encoder.encode_items(changed_items))
        signals = SignalSet()
        for signal in self.signals:
            signals = signals.add_signal(signal.add_items(content, rows, signals))
        return replace(
            self,
            item_ids=item_ids,
            item_rows=item_rows,
            buyer_counts=grow_rows(self.buyer_counts, len(item_ids)),
            content=content,
            signals=signals,
        )

    def create_eligible_items(self, mask: Array | None = None) -> EligibleItems:
        """Return the items in the boolean `mask`, by default all, for use with this model only."""
        return EligibleItems(np.ones(len(self.item_ids), bool) if mask is None else mask)

    def get_ranker(self, repeats: bool, unseen: bool = False) -> Ranker:
        """Return the ranker for lists with these request flags; that for new items if it has no other."""
        return self.rankers.get(Objective.from_flags(repeats, unseen), self.rankers[Objective.NEW_ITEMS])

    def build_context(self, histories: Histories, repeats: bool, unseen: bool = False) -> ScoringContext:
        """Prepare `histories` for retrieval and scoring. See `RankingRequest` for `repeats` and `unseen`."""
        actual_histories = histories  # expansion adds items that nobody saw
        for expander in self.signals.history_expanders:
            histories = expander.expand_histories(histories, self.buyer_counts)
        profiles = UserProfiles.from_histories(histories, len(self.item_ids), self.recent_item_count)
        return ScoringContext(
            profiles=profiles,
            repeats=repeats,
            unseen=unseen,
            exclusions=Exclusions.from_histories(actual_histories)
            if unseen
            else Exclusions.from_profiles(profiles, repeats),
            content=self.content,
            buyer_counts=self.buyer_counts,
            signals=self.signals,
        )

    def retrieve_candidates(
        self,
        context: ScoringContext,
        eligible: EligibleItems,
        count: int = DEFAULT_LIST_LENGTH,
        extra_items: Array | None = None,
    ) -> Array:
        """Return the candidates for lists of `count` items: int32 (users, slots), padded with -1.

        They are the union of every retriever's and the rows `extra_items`, without ineligible or
        excluded items.
        """
        repetitions = (context.user_count, 1)
        if len(eligible.rows) <= MAX_EXHAUSTIVE_ITEMS:
            candidate_sets = [np.tile(eligible.rows, repetitions)]
        else:
            candidate_sets = [
                retriever.retrieve_candidates(context, eligible, count)
                for retriever in self.signals.retrievers
            ]
            if extra_items is not None:
                candidate_sets.append(np.tile(extra_items, repetitions))
        return merge_candidates(candidate_sets, eligible, context.exclusions)

    def compute_features(self, context: ScoringContext, candidates: Array) -> Array:
        """Return float32 (features, users, slots) for `candidates`, ordered as `signals.feature_names`."""
        features = np.empty((len(self.signals.feature_names), *candidates.shape), np.float32)
        if candidates.size:
            for extractor, feature_slice in self.signals.feature_slices.items():
                extractor.compute_features(context, candidates, features[feature_slice])
        return features

    def score_candidates(self, context: ScoringContext, candidates: Array) -> Array:
        """Return a logit for each of `candidates`. Logits compare only within a row; ignore those at -1."""
        ranker = self.get_ranker(context.repeats, context.unseen)
        return ranker.predict_scores(self.compute_features(context, candidates))


def build_item_rows(item_ids: Sequence[str], first_row: int = 0) -> dict[str, int]:
    """Map each of `item_ids` to its row, numbered from `first_row`."""
    return {item_id: row for row, item_id in enumerate(item_ids, first_row)}
