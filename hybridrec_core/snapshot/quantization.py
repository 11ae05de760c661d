"""Rounding a model's large arrays to a few mantissa bits, so that its snapshot compresses.

A training does this as its last step, and the codec is lossless, so a loaded model equals the trained one.
The arrays remain float32.
"""

from dataclasses import replace
from typing import Any

from hybridrec_core.numeric.rounding import round_mantissas
from hybridrec_core.ranking.model import Model
from hybridrec_core.signals.als import AlsSignal
from hybridrec_core.signals.base import Signal, SignalSet
from hybridrec_core.signals.content_knn import ContentKnnSignal
from hybridrec_core.signals.content_ridge import ContentRidgeSignal
from hybridrec_core.signals.cooccurrence import CooccurrenceSignal, TransitionSignal
from hybridrec_core.signals.ease import EaseSignal
from hybridrec_core.signals.sequence.signal import SequenceSignal
from hybridrec_core.signals.svd import SvdSignal
from hybridrec_core.signals.topic_models import PlsiSignal, RelevanceSignal
from hybridrec_core.snapshot.derived import recompute_derived_arrays

SOLVED_MANTISSA_BITS = 4  # of values that a refresh solves for again, or keeps unchanged
ACCUMULATED_MANTISSA_BITS = 7  # of values that a refresh moves in small steps, which coarse rounding undoes

# By signal type, the mantissa bits of each rounded field. A dot separates the names of nested fields.
_MANTISSA_BITS: dict[type[Signal], dict[str, int]] = {
    RelevanceSignal: dict.fromkeys(
        ["model.item_probabilities", "model.word_probabilities"], ACCUMULATED_MANTISSA_BITS
    ),
    PlsiSignal: dict.fromkeys(
        ["model.item_probabilities", "model.group_probabilities"], SOLVED_MANTISSA_BITS
    ),
    AlsSignal: {"item_embeddings": SOLVED_MANTISSA_BITS},
    SvdSignal: {"item_embeddings": SOLVED_MANTISSA_BITS},
    EaseSignal: {"neighbor_weights": SOLVED_MANTISSA_BITS},
    CooccurrenceSignal: {"neighbor_weights": SOLVED_MANTISSA_BITS},
    TransitionSignal: {"neighbor_weights": SOLVED_MANTISSA_BITS},
    ContentKnnSignal: {"neighbor_weights": SOLVED_MANTISSA_BITS},
    ContentRidgeSignal: {"coefficients": SOLVED_MANTISSA_BITS},
    SequenceSignal: dict.fromkeys(["id_rows", "term_rows", "group_rows"], ACCUMULATED_MANTISSA_BITS),
}


def quantize_model(model: Model) -> Model:
    """Return `model` with its signals' large arrays rounded, and the derived arrays computed from those.

    It is idempotent, and does not modify `model`.
    """
    signals = []
    for signal in model.signals:
        rounded_signal = signal
        for field_path, mantissa_bits in _MANTISSA_BITS.get(type(signal), {}).items():
            rounded_signal = _round_field(rounded_signal, field_path, mantissa_bits)
        signals.append(rounded_signal)
    return recompute_derived_arrays(replace(model, signals=SignalSet(tuple(signals))))


def _round_field(record: Any, field_path: str, mantissa_bits: int) -> Any:
    """Return a copy of the dataclass `record` whose array at the dotted `field_path` is rounded."""
    name, _, nested_path = field_path.partition(".")
    value = getattr(record, name)
    if nested_path:
        return replace(record, **{name: _round_field(value, nested_path, mantissa_bits)})
    return replace(record, **{name: round_mantissas(value, mantissa_bits)})
