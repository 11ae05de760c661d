"""The stored schema of a snapshot.

Type tags and the stored field names (`name=`, or else the attribute) are the format: changing one needs a
new format version and a migration. No field has a default and unknown fields are rejected, so a mismatch
is always an error. A struct's attributes are the fields of the `runtime_type` that it fills.
"""

from functools import reduce
from operator import or_
from typing import Any, ClassVar

from msgspec import Struct, field

from hybridrec_core.data.baskets import BasketStatistics
from hybridrec_core.data.content import ContentEncoder, ItemContent
from hybridrec_core.numeric.arrays import Array, CsrMatrix
from hybridrec_core.ranking.exploration import Exploration
from hybridrec_core.ranking.mlp import MlpRanker
from hybridrec_core.ranking.ranker import Objective
from hybridrec_core.signals.als import AlsSignal
from hybridrec_core.signals.content_knn import ContentKnnSignal
from hybridrec_core.signals.content_match import GroupMatchSignal, TermMatchSignal
from hybridrec_core.signals.content_ridge import ContentRidgeSignal
from hybridrec_core.signals.cooccurrence import CooccurrenceSignal, TransitionSignal
from hybridrec_core.signals.ease import EaseSignal
from hybridrec_core.signals.neighbor_index import NeighborIndex
from hybridrec_core.signals.novelty import NoveltySignal
from hybridrec_core.signals.popularity import PopularitySignal
from hybridrec_core.signals.repurchase import RepurchaseSignal
from hybridrec_core.signals.retired import AlsScoreSignal, ContentTopicsSignal, SvdScoreSignal
from hybridrec_core.signals.sequence.network import SequenceNetwork
from hybridrec_core.signals.sequence.signal import SequenceSignal
from hybridrec_core.signals.svd import SvdSignal
from hybridrec_core.signals.topic_models import PlsiSignal, RelevanceSignal
from hybridrec_core.signals.topics.gaussians import GaussianMixture
from hybridrec_core.signals.topics.plsi import PlsiModel
from hybridrec_core.signals.topics.relevance import RelevanceModel


class StoredRecord(Struct, forbid_unknown_fields=True):
    """The base of every stored struct."""

    runtime_type: ClassVar[type]


class StoredEncoder(StoredRecord):
    runtime_type = ContentEncoder

    language: str
    term_indices: dict[str, int] = field(name="numbers")
    term_labels: list[str] = field(name="spellings")
    tag_counts: Array = field(name="counts")
    tag_relevance: Array = field(name="relevance")
    idf: Array = field(name="rarity")
    group_indices: dict[str, int] = field(name="groups")
    feature_mean: Array = field(name="centre")
    feature_projection: Array = field(name="axes")


class StoredContent(StoredRecord):
    runtime_type = ItemContent

    digests: Array
    tag_votes: CsrMatrix = field(name="votes")
    tfidf: CsrMatrix = field(name="words")
    group_matrix: CsrMatrix = field(name="members")
    features: Array


class StoredTopicModel(StoredRecord):
    """The fields that both topic models have."""

    item_probabilities: Array = field(name="items")
    user_prior: Array = field(name="prior")
    training_curve: list[float] = field(name="curve")
    topic_sizes: Array = field(name="sizes")


class StoredRelevanceModel(StoredTopicModel):
    runtime_type = RelevanceModel

    word_probabilities: Array = field(name="words")
    item_prior: float
    word_relevance: Array = field(name="relevant")


class StoredGaussianMixture(StoredRecord):
    runtime_type = GaussianMixture

    weights: Array
    means: Array
    variances: Array


class StoredPlsiModel(StoredTopicModel):
    runtime_type = PlsiModel

    group_probabilities: Array = field(name="groups")
    gaussians: StoredGaussianMixture | None
    feature_power: float


class StoredNeighborIndex(StoredRecord):
    runtime_type = NeighborIndex

    postings: CsrMatrix = field(name="holders")
    feature_items: Array = field(name="described")
    penalties: Array = field(name="noise")


class StoredSignal(StoredRecord, tag_field="type"):
    """The base of stored signals. Each direct subclass is a member of `AnyStoredSignal`."""


class StoredPopularity(StoredSignal, tag="Trend"):
    runtime_type = PopularitySignal

    item_features: Array = field(name="facts")


class StoredRelevance(StoredSignal, tag="Relevance"):
    runtime_type = RelevanceSignal

    is_cold: Array = field(name="cold")
    is_standalone: bool = field(name="alone")
    model: StoredRelevanceModel


class StoredPlsi(StoredSignal, tag="Plsi"):
    runtime_type = PlsiSignal

    is_cold: Array = field(name="cold")
    is_standalone: bool = field(name="alone")
    model: StoredPlsiModel


class StoredAls(StoredSignal, tag="Als"):
    runtime_type = AlsSignal

    item_embeddings: Array = field(name="items")
    gram_diagonal: Array = field(name="scales")


class StoredSvd(StoredSignal, tag="Svd"):
    runtime_type = SvdSignal

    item_embeddings: Array = field(name="items")
    item_norms: Array = field(name="lengths")


class StoredEase(StoredSignal, tag="Together"):
    runtime_type = EaseSignal

    neighbor_weights: CsrMatrix = field(name="links")


class StoredCooccurrence(StoredSignal, tag="Follows"):
    runtime_type = CooccurrenceSignal

    neighbor_weights: CsrMatrix = field(name="links")


class StoredTermMatch(StoredSignal, tag="Words"):
    runtime_type = TermMatchSignal


class StoredGroupMatch(StoredSignal, tag="Group"):
    runtime_type = GroupMatchSignal

    purchased_item_counts: Array = field(name="sold")
    group_buyer_counts: Array = field(name="buyers")


class StoredContentKnn(StoredSignal, tag="Kin"):
    runtime_type = ContentKnnSignal

    index: StoredNeighborIndex = field(name="kinship")
    centered_popularity: Array = field(name="popularity")
    neighbor_weights: CsrMatrix = field(name="links")
    predicted_embeddings: Array = field(name="places")
    item_features: Array = field(name="facts")


class StoredContentRidge(StoredSignal, tag="Ridge"):
    runtime_type = ContentRidgeSignal

    coefficients: Array = field(name="weights")
    predictions: Array = field(name="places")


class StoredRepurchase(StoredSignal, tag="Repeats"):
    runtime_type = RepurchaseSignal

    reference_time: float = field(name="now")
    half_life: float
    repurchase_rates: Array = field(name="loyalty")


class StoredNovelty(StoredSignal, tag="Novelty"):
    runtime_type = NoveltySignal

    item_features: Array


class StoredTransition(StoredSignal, tag="Transition"):
    runtime_type = TransitionSignal

    neighbor_weights: CsrMatrix


class StoredSequenceNetwork(StoredRecord):
    runtime_type = SequenceNetwork

    type_embeddings: Array
    hidden_weights: Array
    hidden_biases: Array
    output_weights: Array
    mix_weights: Array
    gain: Array


class StoredSequence(StoredSignal, tag="Sequence"):
    runtime_type = SequenceSignal

    network: StoredSequenceNetwork
    item_embeddings: Array
    id_rows: Array
    term_rows: Array
    group_rows: Array
    feature_rows: Array


class StoredAlsScore(StoredSignal, tag="AlsScore"):
    runtime_type = AlsScoreSignal


class StoredSvdScore(StoredSignal, tag="SvdScore"):
    runtime_type = SvdScoreSignal


class StoredContentTopics(StoredSignal, tag="ContentTopics"):
    runtime_type = ContentTopicsSignal

    mean_topic_roots: Array
    predicted_topics: Array


AnyStoredSignal: Any = reduce(or_, StoredSignal.__subclasses__())


class StoredNetwork(StoredRecord):
    """The fields of a ranker in every format."""

    weights: Array
    biases: Array
    output_weights: Array = field(name="outputs")
    bounds: Array


class StoredRanker(StoredNetwork):
    runtime_type = MlpRanker

    feature_names: tuple[str, ...]
    curvature: Array


class StoredExploration(StoredRecord):
    runtime_type = Exploration

    logit_bonuses: Array
    unsold_exposures: Array
    items: Array
    embeddings: Array
    thresholds: Array
    rank: int


class StoredBasketStatistics(StoredRecord):
    runtime_type = BasketStatistics

    pair_weights: CsrMatrix
    companion_weights: Array
    sales: Array
    recent_sales: Array
    log_intervals: Array
    repurchase_rates: Array
    first_sale_times: Array
    best_sellers: Array
    min_lifts: Array


class StoredModelBase(StoredRecord):
    """The fields of a model in every format."""

    item_ids: list[str] = field(name="ids")
    buyer_counts: Array = field(name="buyers")
    encoder: StoredEncoder = field(name="vocabulary")
    content: StoredContent
    options_identity: str = field(name="options")
    ndcg: float | None
    event_count: int = field(name="events")
    drift: float
    recomputed_buyer_counts: Array = field(name="settled")
    version: int
    full_fit_version: int = field(name="lineage")


class StoredModel(StoredModelBase):
    """The body of a snapshot in the current format."""

    signals: list[AnyStoredSignal]
    rankers: dict[Objective, StoredRanker]
    recent_item_count: int
    exploration: StoredExploration | None
    baskets: StoredBasketStatistics
    latest_event_time: float
    launch_times: Array
    rejected_signals: dict[str, int]
    return_only_ids: list[str]
    full_fit_time_seconds: float
    full_fit_duration_seconds: float
