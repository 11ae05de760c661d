"""Saving a model as bytes, and loading it. Nothing is pickled."""

from hybridrec_core.snapshot.codec import CorruptSnapshotError, dump_snapshot, load_snapshot

__all__ = ["CorruptSnapshotError", "dump_snapshot", "load_snapshot"]
