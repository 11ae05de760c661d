"""Sharing one model between the trainer and the serving state."""

import gc
import weakref

import pytest

from hybridrec.store.model_cache import decode_model, encode_model
from hybridrec_core import Options, Shop, fit
from hybridrec_core.snapshot import CorruptSnapshotError


def fit_small_model():
    return fit(Shop.of(["u1", "u1", "u2"], ["a", "b", "a"]), Options(model="relevance", tastes=2, sweeps=2))


def test_snapshot_decodes_to_the_model_that_is_in_memory():
    model = fit_small_model()
    assert decode_model(bytes(bytearray(encode_model(model)))) is model


def test_cache_keeps_no_model_alive():
    model = fit_small_model()
    snapshot = encode_model(model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    loaded = decode_model(snapshot)
    assert loaded.item_ids == ["a", "b"]
    assert decode_model(snapshot) is loaded


def test_corrupt_snapshot_of_a_model_in_memory_is_refused():
    model = fit_small_model()
    snapshot = encode_model(model)
    with pytest.raises(CorruptSnapshotError, match="checksum"):
        decode_model(snapshot[:-1] + bytes([snapshot[-1] ^ 1]))
