"""Converting between a `Model` and the structs of the stored schema, field by field."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from hybridrec_core.ranking.mlp import MlpRanker
from hybridrec_core.ranking.model import Model, build_item_rows
from hybridrec_core.ranking.ranker import Objective
from hybridrec_core.signals.base import SignalSet
from hybridrec_core.snapshot.schema import StoredModel, StoredRecord


def _iter_subclasses(base: type[StoredRecord]) -> Iterator[type[StoredRecord]]:
    """Iterate over the direct and indirect subclasses of `base`."""
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


_STORED_TYPES = {
    stored_type.runtime_type: stored_type
    for stored_type in _iter_subclasses(StoredRecord)
    if "runtime_type" in vars(stored_type)
}


def to_stored_model(model: Model) -> StoredModel:
    """Return the stored form of `model`, which shares its arrays."""
    fields = _collect_fields(model, StoredModel)
    fields["signals"] = [_to_record(signal) for signal in model.signals]
    fields["rankers"] = {objective: _to_record(ranker) for objective, ranker in model.rankers.items()}
    return StoredModel(**fields)


def from_stored_model(stored: StoredModel) -> Model:
    """Build the model that `stored` describes.

    Raises ValueError if a required signal or ranker is missing, or a ranker's features are not the signals'.
    """
    signals = SignalSet(tuple(map(_from_record, stored.signals)))
    if Objective.NEW_ITEMS not in stored.rankers:
        raise ValueError(f"it has no ranker for the objective '{Objective.NEW_ITEMS}'")
    fields = _restore_fields(stored)
    fields["signals"] = signals
    fields["rankers"] = {
        objective: _align_features(_from_record(ranker), objective, signals.feature_names)
        for objective, ranker in stored.rankers.items()
    }
    return Model(item_rows=build_item_rows(stored.item_ids), **fields)


def _align_features(ranker: MlpRanker, objective: Objective, feature_names: tuple[str, ...]) -> MlpRanker:
    """Return `ranker` with its inputs ordered as `feature_names`. Raises ValueError if the names differ."""
    if sorted(ranker.feature_names) != sorted(feature_names):
        unknown = sorted(set(ranker.feature_names) - set(feature_names))
        missing = sorted(set(feature_names) - set(ranker.feature_names))
        raise ValueError(
            f"the features of its '{objective}' ranker differ from those that its signals compute "
            f"(only in the ranker: {unknown}; only in the signals: {missing})"
        )
    if ranker.weights.shape[1:] != (len(feature_names),):
        raise ValueError(
            f"its '{objective}' ranker has weights of shape {ranker.weights.shape} "
            f"for {len(feature_names)} features"
        )
    return ranker.reorder_features(feature_names)


def _to_record(value: Any) -> StoredRecord:
    """Return the struct for `value`. Raises KeyError if its class is no struct's `runtime_type`."""
    stored_type = _STORED_TYPES[type(value)]
    return stored_type(**_collect_fields(value, stored_type))


def _from_record(record: StoredRecord) -> Any:
    """Return the instance of `record.runtime_type` that `record` describes."""
    return record.runtime_type(**_restore_fields(record))


def _collect_fields(source: Any, stored_type: type[StoredRecord]) -> dict[str, Any]:
    """Read the fields of `stored_type` from `source`, converting nested objects to structs."""
    fields = {name: getattr(source, name) for name in stored_type.__struct_fields__}
    return {
        name: _to_record(value) if type(value) in _STORED_TYPES else value for name, value in fields.items()
    }


def _restore_fields(record: StoredRecord) -> dict[str, Any]:
    """Return the fields of `record`, converting nested structs to their runtime types."""
    return {
        name: _from_record(value) if isinstance(value, StoredRecord) else value
        for name, value in asdict(record).items()
    }
