"""One model in memory for each snapshot, so that a worker that trains and serves holds no second copy."""

from weakref import WeakValueDictionary

from xxhash import xxh3_128_digest

from hybridrec_core.ranking.model import Model
from hybridrec_core.snapshot import dump_snapshot, load_snapshot

_models_by_digest: WeakValueDictionary[bytes, Model] = WeakValueDictionary()


def encode_model(model: Model) -> bytes:
    """Return the snapshot of `model`. While `model` is referenced, `decode_model` maps it back to that."""
    snapshot = dump_snapshot(model)
    _models_by_digest[xxh3_128_digest(snapshot)] = model
    return snapshot


def decode_model(snapshot: bytes) -> Model:
    """Return the model of `snapshot`, loading it unless it is in memory. Raises `CorruptSnapshotError`."""
    digest = xxh3_128_digest(snapshot)
    return _models_by_digest.get(digest) or _models_by_digest.setdefault(digest, load_snapshot(snapshot))
