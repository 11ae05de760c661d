"""The two topic models as signals, whose features are log p(item | user) under three weightings."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.profiles import BINARY, FAST_DECAY, SLOW_DECAY, WEIGHTING_NAMES, UserProfiles
from hybridrec_core.numeric.arrays import EPSILON, Array, CsrMatrix, normalize_l2, replace_values, set_rows
from hybridrec_core.retrieval.candidates import create_empty_candidates
from hybridrec_core.retrieval.embedding_index import EmbeddingIndex
from hybridrec_core.retrieval.filters import EligibleItems
from hybridrec_core.signals.base import FeatureExtractor, Retriever, SignalSet, SimilarityScorer, UserEmbedder
from hybridrec_core.signals.context import FitContext, ScoringContext
from hybridrec_core.signals.kernels import compute_dot_products
from hybridrec_core.signals.topics.model import TopicModel
from hybridrec_core.signals.topics.plsi import PlsiModel, PlsiTrainer
from hybridrec_core.signals.topics.relevance import RelevanceModel, fit_relevance_model

MAX_POOL_ITEMS = 6144  # the most probable items, among which a hybrid model retrieves
MIN_CANDIDATES = 110
HYBRID_EM_STEPS = 20

_WEIGHTINGS = [BINARY, SLOW_DECAY, FAST_DECAY]


@dataclass(frozen=True, eq=False, kw_only=True)
class TopicSignal(Retriever, FeatureExtractor, UserEmbedder, SimilarityScorer):
    """The base of signals that wrap a `TopicModel`."""

    is_iterative: ClassVar = True
    feature_names: ClassVar = tuple(WEIGHTING_NAMES[weighting] for weighting in _WEIGHTINGS)
    prior_weights: ClassVar = {"binary": 1.0}

    is_cold: Array  # bool, (items,): the items whose topics are predicted from content alone
    is_standalone: bool  # whether it is the model's only personalized signal, and so must score every item
    model: TopicModel

    @property
    def first_chain_probabilities(self) -> Array:
        """(items, topics): p(item | topic) in the first chain."""
        return self.model.item_probabilities[:, : self.model.user_prior.shape[1]]

    @cached_property
    def _total_probabilities(self) -> Array:
        """(items,): the sum of p(item | topic) over all chains and topics."""
        return np.asarray(np.einsum("ik->i", self.model.item_probabilities))

    @abstractmethod
    def predict_cold_items(self, content: ItemContent, rows: Array) -> Array:
        """Return rows of `model.item_probabilities` for the items `rows`, from their content alone."""

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        new_rows = rows[rows >= len(self.is_cold)]
        is_cold = set_rows(self.is_cold, new_rows, np.ones(len(new_rows), bool))
        cold_rows = rows[is_cold[rows]]
        predictions = self.predict_cold_items(content, cold_rows)
        probabilities = set_rows(self.model.item_probabilities, cold_rows, predictions)
        return replace(self, is_cold=is_cold, model=replace(self.model, item_probabilities=probabilities))

    def embed_users(self, profiles: UserProfiles) -> Array:
        """Return a topic mixture for each weighting in `feature_names`."""
        entries, weights = profiles.recent
        return self.model.infer_mixtures(entries.indptr, entries.items, weights.take(_WEIGHTINGS, axis=0))

    def retrieve_candidates(self, context: ScoringContext, eligible: EligibleItems, count: int) -> Array:
        def build_index(eligible: EligibleItems) -> EmbeddingIndex:
            probabilities = self.model.item_probabilities
            pool_size = len(probabilities) if self.is_standalone else MAX_POOL_ITEMS
            items = eligible.select_top_items(self._total_probabilities, pool_size)
            return EmbeddingIndex.from_embeddings(items, probabilities[items])

        index = eligible.get_index(self.name, build_index)
        binary_mixtures, slow_decay_mixtures, _ = context.get_user_embeddings(type(self))
        mixtures = binary_mixtures if self.is_standalone else binary_mixtures + slow_decay_mixtures
        return index.find_top_items(
            mixtures, eligible, context.exclusions, max(context.scale_count(MIN_CANDIDATES), count)
        )

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        mixtures = context.get_user_embeddings(type(self))
        compute_dot_products(mixtures, self.model.item_probabilities, candidates, out)
        item_count = len(self.is_cold)  # scales a uniform probability to 1
        np.log(out * item_count + np.float32(EPSILON), out=out)

    def compute_similarities(self, content: ItemContent, item: int) -> Array:
        """Return the Bhattacharyya coefficients of topic distributions; all zero in a hybrid model."""
        if not self.is_standalone:
            return np.zeros(len(content), np.float32)
        roots = normalize_l2(np.sqrt(self.model.item_probabilities))
        return np.asarray(roots @ roots[item])


@dataclass(frozen=True, eq=False, kw_only=True)
class RelevanceSignal(TopicSignal):
    """Topics of purchases and tags (Sumi et al.)."""

    name: ClassVar = "relevance"
    about: ClassVar = "tastes from purchases and tags"

    model: RelevanceModel

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        dataset = context.dataset
        options = context.options
        tag_votes = context.content.tag_votes
        if options.priors == "paper":
            purchases = dataset.partitions.map_partitions(Shop.build_count_matrix)
        else:  # damp the counts, so that neither repeat purchases nor heavily voted tags dominate
            seeds = dataset.partitions.make_seeds(options.seed)
            purchases = dataset.purchase_matrices.map_partitions(_round_randomly, seeds)
            tag_votes = replace_values(tag_votes, np.log2(1 + tag_votes.data).round().clip(1))
        model = fit_relevance_model(
            purchases,
            tag_votes,
            options,
            context.sweep_count,
            previous.model if previous else None,
            context.previous_weight,
            context.progress,
        )
        return cls(is_cold=dataset.buyer_counts == 0, is_standalone=options.model != "hybrid", model=model)

    def predict_cold_items(self, content: ItemContent, rows: Array) -> Array:
        return self.model.predict_cold_items(content.tag_votes[rows])


@dataclass(frozen=True, eq=False, kw_only=True)
class PlsiSignal(TopicSignal):
    """Topics of purchases, groups and feature vectors (Yoshii and Goto)."""

    name: ClassVar = "plsi"
    about: ClassVar = "tastes from groups and features"

    model: PlsiModel

    @classmethod
    def is_applicable(cls, context: FitContext) -> bool:
        content = context.content
        return context.options.model == "plsi" or bool(content.group_indices.any() or content.features.any())

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        dataset = context.dataset
        is_standalone = context.options.model != "hybrid"
        weights = dataset.partitions.map_partitions(Shop.build_weight_matrix)
        trainer = PlsiTrainer(weights, context.content, context.options, previous.model if previous else None)
        if is_standalone:
            step_count = context.sweep_count
        else:
            step_count = 1 if context.previous_weight else HYBRID_EM_STEPS
        for _ in range(step_count):
            trainer.run_step()
            context.progress("EM step")
        return cls(
            is_cold=dataset.buyer_counts == 0, is_standalone=is_standalone, model=trainer.build_model()
        )

    def predict_cold_items(self, content: ItemContent, rows: Array) -> Array:
        return self.model.predict_cold_items(content.group_indices[rows], content.features[rows])

    def retrieve_candidates(self, context: ScoringContext, eligible: EligibleItems, count: int) -> Array:
        """Retrieve only as a standalone model; a hybrid uses just the features."""
        if not self.is_standalone:
            return create_empty_candidates(context.user_count)
        return super().retrieve_candidates(context, eligible, count)


def _round_randomly(purchases: CsrMatrix, seed: list[int]) -> CsrMatrix:
    """Round each entry to 1 with the probability of its value, else to 0: the sampler needs integers."""
    return replace_values(purchases, np.random.default_rng(seed).random(purchases.nnz) < purchases.data)
