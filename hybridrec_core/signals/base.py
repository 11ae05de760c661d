"""The interfaces that signals implement, and the ordered set of a model's signals."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.profiles import UserProfiles
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.retrieval.filters import EligibleItems

if TYPE_CHECKING:
    from hybridrec_core.signals.context import FitContext, ScoringContext


class Signal(ABC):
    """One source of evidence about what a user will buy.

    A signal is a frozen dataclass that implements one or more of the interfaces below. No method
    mutates it or its arrays, so any number of threads may use it.
    """

    name: ClassVar[str]  # prefixes its feature names in snapshots
    about: ClassVar[str]  # the description shown to operators
    requires: ClassVar[tuple[type[Signal], ...]] = ()  # the signals that it reads; they are fitted first
    is_iterative: ClassVar[bool] = False  # whether `previous` speeds up `fit` even if every item is stale
    is_optional: ClassVar[bool] = False  # whether a full fit drops it unless a holdout shows that it helps

    @classmethod
    def is_applicable(cls, context: FitContext) -> bool:
        """Return whether the dataset has the data that this signal needs."""
        return True

    @classmethod
    @abstractmethod
    def fit(cls, context: FitContext, previous: Any) -> Self:
        """Fit a new signal.

        `previous` is an instance of this class to warm-start from, or None. Its items are a prefix of
        the dataset's.
        """

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        """Return a signal that also covers the new or changed items `rows`.

        `content` already includes them, as do `signals`, the signals before this one.
        """
        return self


class Retriever(Signal):
    """A signal that generates candidates."""

    @abstractmethod
    def retrieve_candidates(self, context: ScoringContext, eligible: EligibleItems, count: int) -> Array:
        """Return items worth scoring for lists of `count` items: int32 (users, slots), padded with -1.

        `eligible` and `context.exclusions` apply before top-k selection. The retriever chooses the
        number of slots, and the order within a row has no meaning.
        """


class FeatureExtractor(Signal):
    """A signal that computes ranker features."""

    feature_names: ClassVar[tuple[str, ...]]  # stored in snapshots
    # Linear weights by feature name, 0 if absent: the ranker's prior, and all of it in a very small dataset.
    prior_weights: ClassVar[dict[str, float]] = {}

    @abstractmethod
    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        """Overwrite `out`, float32 (len(feature_names), users, slots), with the features of `candidates`.

        `candidates` is int32 (users, slots), distinct in a row. Values at its -1 padding are ignored, but
        must be finite.
        """


class UserEmbedder(Signal):
    """A signal that represents users as dense vectors."""

    @abstractmethod
    def embed_users(self, profiles: UserProfiles) -> Array:
        """Return float32 (weightings, users, dimensions). `ScoringContext.get_user_embeddings` caches it."""


class HistoryExpander(Signal):
    """A signal that adds events to histories before any signal scores them."""

    @abstractmethod
    def expand_histories(self, histories: Histories, buyer_counts: Array) -> Histories:
        """Return the histories to score instead of `histories`. `buyer_counts` has one value per item."""


class SimilarityScorer(Signal):
    """A signal that measures item-to-item similarity."""

    @abstractmethod
    def compute_similarities(self, content: ItemContent, item: int) -> Array:
        """Return the similarity of every item to the row `item`, on the scale of a cosine: (items,)."""


@dataclass(frozen=True, eq=False)
class SignalSet:
    """A model's signals in fitting order, which is also the order of their features.

    Construction raises ValueError unless each signal comes after those that it `requires`.
    """

    members: tuple[Signal, ...] = ()

    def __post_init__(self) -> None:
        earlier_types: set[type[Signal]] = set()
        for signal in self.members:
            for required in signal.requires:
                if required not in earlier_types:
                    raise ValueError(f"signal {signal.name!r} requires {required.name!r} before it")
            earlier_types.add(type(signal))

    def __iter__(self) -> Iterator[Signal]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __contains__(self, signal_type: type[Signal]) -> bool:
        return signal_type in self._signals_by_type

    def get_signal[S: Signal](self, signal_type: type[S]) -> S:
        """Return the signal whose class is `signal_type`. Raises KeyError if there is none."""
        return self._signals_by_type[signal_type]  # type: ignore[return-value]

    def add_signal(self, signal: Signal) -> SignalSet:
        """Return a new set with `signal` appended."""
        return SignalSet((*self.members, signal))

    @cached_property
    def retrievers(self) -> list[Retriever]:
        return [signal for signal in self if isinstance(signal, Retriever)]

    @cached_property
    def history_expanders(self) -> list[HistoryExpander]:
        return [signal for signal in self if isinstance(signal, HistoryExpander)]

    @cached_property
    def similarity_scorers(self) -> list[SimilarityScorer]:
        return [signal for signal in self if isinstance(signal, SimilarityScorer)]

    @cached_property
    def feature_slices(self) -> dict[FeatureExtractor, slice]:
        """Each feature extractor's range of `feature_names`."""
        slices = {}
        start = 0
        for signal in self:
            if isinstance(signal, FeatureExtractor):
                slices[signal] = slice(start, start + len(signal.feature_names))
                start += len(signal.feature_names)
        return slices

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """The name of every feature, as `signal.feature`, in the order of the feature buffer."""
        return tuple(
            f"{extractor.name}.{name}"
            for extractor in self.feature_slices
            for name in extractor.feature_names
        )

    @cached_property
    def _signals_by_type(self) -> dict[type[Signal], Signal]:
        return {type(signal): signal for signal in self}


def find_feature_slice(feature_names: tuple[str, ...], selected_names: Sequence[str]) -> slice:
    """Return the slice of `feature_names` that equals `selected_names`. Raises ValueError if none does."""
    start = feature_names.index(selected_names[0])
    selection = slice(start, start + len(selected_names))
    if feature_names[selection] != tuple(selected_names):
        raise ValueError(f"the features {selected_names} are not consecutive in {feature_names}")
    return selection
