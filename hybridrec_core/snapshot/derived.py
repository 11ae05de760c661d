"""Per-item arrays that follow from the rest of a model, and that a snapshot therefore omits."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import split_range
from hybridrec_core.ranking.model import Model
from hybridrec_core.signals.base import Signal, SignalSet
from hybridrec_core.signals.content_knn import ContentKnnSignal
from hybridrec_core.signals.content_ridge import ContentRidgeSignal
from hybridrec_core.signals.sequence.signal import SequenceSignal
from hybridrec_core.signals.svd import SvdSignal

BLOCK_ROWS = 4096  # computed at a time: SciPy holds the GIL while it allocates a product


class _Derivation(NamedTuple):
    """How to compute one field of a signal. `compute_rows` takes the model, the signal and the rows."""

    field_name: str
    compute_rows: Callable[[Model, Any, slice], Array]

    def compute_array(self, model: Model, signal: Signal) -> Array:
        """Return the field of `signal`, with a row for each item of `model`."""
        array = np.empty((len(model.content), *getattr(signal, self.field_name).shape[1:]), np.float32)
        for rows in split_range(len(array), BLOCK_ROWS):
            array[rows] = self.compute_rows(model, signal, rows)
        return array


def _compute_knn_rows(model: Model, signal: ContentKnnSignal, rows: slice) -> Array:
    """Return the weighted sum of the SVD embeddings of the content neighbors of each item in `rows`."""
    embeddings = model.signals.get_signal(SvdSignal).item_embeddings
    return np.asarray(signal.neighbor_weights[rows] @ embeddings[: signal.neighbor_weights.shape[1]])


def _compute_ridge_rows(model: Model, signal: ContentRidgeSignal, rows: slice) -> Array:
    """Return the `predictions` of the items `rows`."""
    empty_signal = replace(signal, predictions=signal.predictions[:0])
    return _add_item_block(model, empty_signal, rows).predictions


def _compute_sequence_rows(model: Model, signal: SequenceSignal, rows: slice) -> Array:
    """Return the `item_embeddings` of the items `rows`."""
    empty_signal = replace(signal, item_embeddings=signal.item_embeddings[:0], id_rows=signal.id_rows[rows])
    return _add_item_block(model, empty_signal, rows).item_embeddings


def _add_item_block[Kind: Signal](model: Model, empty_signal: Kind, rows: slice) -> Kind:
    """Return `empty_signal` with only the items `rows` of `model`, numbered from 0."""
    content = ItemContent(
        **{field.name: getattr(model.content, field.name)[rows] for field in fields(ItemContent)}
    )
    return empty_signal.add_items(content, np.arange(len(content)), model.signals)


_DERIVATIONS: dict[type[Signal], _Derivation] = {
    ContentKnnSignal: _Derivation("predicted_embeddings", _compute_knn_rows),
    ContentRidgeSignal: _Derivation("predictions", _compute_ridge_rows),
    SequenceSignal: _Derivation("item_embeddings", _compute_sequence_rows),
}


def recompute_derived_arrays(model: Model) -> Model:
    """Return `model` with every derived array computed from its other arrays."""
    return _map_derived_arrays(model, lambda _, compute_array: compute_array())


def omit_derived_arrays(model: Model) -> Model:
    """Return `model` with zero rows in each derived array that `restore_derived_arrays` reproduces exactly.

    Any other is kept, such as one that was loaded from format 1.
    """
    return _map_derived_arrays(
        model, lambda array, compute_array: array[:0] if np.array_equal(array, compute_array()) else array
    )


def restore_derived_arrays(model: Model) -> Model:
    """Invert `omit_derived_arrays`."""
    return _map_derived_arrays(model, lambda array, compute_array: array if len(array) else compute_array())


def _map_derived_arrays(model: Model, transform: Callable[[Array, Callable[[], Array]], Array]) -> Model:
    """Replace each derived array of `model` with `transform(the array, a function that computes it)`."""

    def transform_signal(signal: Any) -> Any:
        if type(signal) not in _DERIVATIONS:
            return signal
        derivation = _DERIVATIONS[type(signal)]
        stored_array = getattr(signal, derivation.field_name)
        array = transform(stored_array, lambda: derivation.compute_array(model, signal))
        return replace(signal, **{derivation.field_name: array})

    return replace(model, signals=SignalSet(tuple(map(transform_signal, model.signals))))
