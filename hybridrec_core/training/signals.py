"""Fitting a model's signals in order, and the linear ranker that they start with."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from hybridrec_core.options import Options
from hybridrec_core.ranking.mlp import MlpRanker
from hybridrec_core.signals.base import Signal, SignalSet
from hybridrec_core.signals.context import FitContext
from hybridrec_core.signals.popularity import PopularitySignal
from hybridrec_core.signals.topics.plsi import DEFAULT_EM_STEPS
from hybridrec_core.signals.topics.relevance import DEFAULT_SWEEPS

type WarmStarts = Mapping[type[Signal], Signal | None]  # the signal types to fit, each with its `previous`


def get_sweep_budget(options: Options) -> int:
    """Return the total number of Gibbs sweeps, or EM steps, of a full fit."""
    return options.sweeps or (DEFAULT_EM_STEPS if options.model == "plsi" else DEFAULT_SWEEPS)


def select_signal_types(context: FitContext, signal_types: Iterable[type[Signal]]) -> list[type[Signal]]:
    """Return those of `signal_types` that are applicable, and come after all those that they require."""
    selected: list[type[Signal]] = []
    for signal_type in signal_types:
        if all(required in selected for required in signal_type.requires) and signal_type.is_applicable(
            context
        ):
            selected.append(signal_type)
    return selected


def fit_signals(
    context: FitContext, warm_starts: WarmStarts, kept_types: Collection[type[Signal]] = ()
) -> SignalSet:
    """Fit the signal types in `warm_starts`, in order. For `kept_types`, reuse the warm start."""
    for signal_type, previous in warm_starts.items():
        context.progress(f"fitting {signal_type.name}")
        is_kept = signal_type in kept_types
        signal = previous if previous and is_kept else signal_type.fit(context, previous)
        context = replace(context, signals=context.signals.add_signal(signal))
    return context.signals


def build_prior_ranker(signals: SignalSet, options: Options) -> MlpRanker:
    """Return a linear ranker of the signals' `prior_weights`. A standalone topic model ignores popularity."""
    weights = []
    for extractor in signals.feature_slices:
        is_ignored = options.model != "hybrid" and isinstance(extractor, PopularitySignal)
        prior_weights = {} if is_ignored else extractor.prior_weights
        weights += [prior_weights.get(name, 0.0) for name in extractor.feature_names]
    return MlpRanker.from_linear_weights(signals.feature_names, weights)
