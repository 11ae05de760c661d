"""Saving a model to a file, and loading it."""

import uuid
from os import PathLike
from pathlib import Path

from hybridrec_core.ranking.model import Model
from hybridrec_core.snapshot.codec import CorruptSnapshotError, dump_snapshot, load_snapshot


def save_model(model: Model, path: str | PathLike[str]) -> None:
    """Write `model` to `path`. An existing file is replaced atomically."""
    temporary_path = Path(f"{Path(path)}.{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(dump_snapshot(model))
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def load_model(path: str | PathLike[str]) -> Model:
    """Read the model that `save_model` wrote to `path`. The file holds no code, and none is run.

    Raises:
        InvalidInputError: The file is damaged, is no model, or is from a later version.
    """
    try:
        return load_snapshot(Path(path).read_bytes())
    except CorruptSnapshotError as error:
        raise CorruptSnapshotError(f"cannot load {path}: {error}") from error
