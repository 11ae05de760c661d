"""Compression and derived arrays lose nothing, and a training's rounding is small and idempotent."""

from compression import zstd
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from scipy import sparse

from hybridrec_core import Item, Options, fit, recommend
from hybridrec_core.numeric import rounding
from hybridrec_core.numeric.arrays import CsrMatrix
from hybridrec_core.signals.base import SignalSet
from hybridrec_core.signals.content_knn import ContentKnnSignal
from hybridrec_core.signals.content_ridge import ContentRidgeSignal
from hybridrec_core.snapshot import arrays, derived, dump_snapshot, load_snapshot
from hybridrec_core.snapshot.quantization import quantize_model
from snapshot_bodies import dump_body, encode_uncompressed_array


def round_trip_array(array):
    encoder = arrays.ArrayEncoder()
    encoded = msgspec.msgpack.decode(msgspec.msgpack.encode(array, enc_hook=encoder.encode_array))
    return arrays.ArrayDecoder(memoryview(b"".join(encoder.frames))).decode_array(type(array), encoded)


def encode_uncompressed(array):
    return msgspec.msgpack.encode(array, enc_hook=encode_uncompressed_array)


@pytest.fixture
def round_small_arrays(monkeypatch):
    monkeypatch.setattr(rounding, "MIN_ROUNDED_ELEMENTS", 0)


@pytest.mark.parametrize("dtype", ["?", "<i4", "<u8", "<f4", "<f8"])
@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (1023,), (1024,), (2000, 2), (1001, 7)])
def test_a_dense_array_round_trips_bit_for_bit(monkeypatch, dtype, shape):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 2000)
    random_bytes = np.random.default_rng(0).bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    array = np.frombuffer(random_bytes, dtype).reshape(shape).T
    assert encode_uncompressed(round_trip_array(array)) == encode_uncompressed(array)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_sparse_matrix_keeps_the_order_of_its_entries(monkeypatch, is_sorted):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 2000)
    matrix = sparse.random_array((900, 70), density=0.04, format="csr", dtype=np.float32, rng=0)
    if not is_sorted:
        matrix = CsrMatrix((matrix.data, 69 - matrix.indices, matrix.indptr), matrix.shape)
    assert encode_uncompressed(round_trip_array(matrix)) == encode_uncompressed(matrix)


@pytest.mark.parametrize(
    ("frame", "dtype", "shape", "message"),
    [
        (zstd.compress(bytes(1999)), "u1", [2000], "does not hold the 2000 bytes"),
        (zstd.compress(bytes(2001)), "u1", [2000], "does not hold the 2000 bytes"),
        (zstd.compress(bytes(2000)) * 2, "u1", [2000], "does not hold the 2000 bytes"),
        (zstd.compress(bytes(2000))[:-1], "u1", [2000], "does not hold the 2000 bytes"),
        (b"no zstd frame", "u1", [2000], "damaged"),
        (zstd.compress(bytes(2000)), "u1", [2**40], "has 1 compressed blocks"),
        (zstd.compress(bytes(2000)), "O", [2000], "non-numeric dtype"),
    ],
    ids=["too short", "too long", "two frames", "truncated", "not compressed", "huge shape", "objects"],
)
def test_a_compressed_array_must_match_its_declaration(frame, dtype, shape, message):
    with pytest.raises(ValueError, match=message):
        arrays.ArrayDecoder(memoryview(frame)).decode_array(np.ndarray, [dtype, shape, [[[0, len(frame)]]]])


@pytest.mark.parametrize("mantissa_bits", [4, 7])
def test_rounding_matches_a_reference(mantissa_bits):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(2**16) * 10 ** rng.uniform(-12, 12, 2**16)).astype(np.float32)
    values[0] = 0
    fractions, exponents = np.frexp(values.astype(np.float64))
    scale = 2 ** (mantissa_bits + 1)
    expected = np.ldexp(np.sign(fractions) * np.floor(np.abs(fractions) * scale + 0.5) / scale, exponents)
    np.testing.assert_array_equal(rounding.round_mantissas(values, mantissa_bits), expected)


def test_derived_arrays_match_the_fitted_ones_at_any_block_size(monkeypatch, small_model):
    monkeypatch.setattr(derived, "BLOCK_ROWS", 7)
    signals = derived.recompute_derived_arrays(small_model).signals
    for kind, name in [(ContentKnnSignal, "predicted_embeddings"), (ContentRidgeSignal, "predictions")]:
        expected = getattr(small_model.signals.get_signal(kind), name)
        np.testing.assert_array_equal(getattr(signals.get_signal(kind), name), expected)


def test_a_derived_array_is_stored_only_if_it_differs_from_its_derivation(small_model):
    model = small_model.add_items([Item("new", {"tea": 1})])
    assert not len(derived.omit_derived_arrays(model).signals.get_signal(ContentRidgeSignal).predictions)
    assert dump_body(load_snapshot(dump_snapshot(model))) == dump_body(model)

    ridge = model.signals.get_signal(ContentRidgeSignal)
    edited_ridge = replace(ridge, predictions=ridge.predictions + 1)
    signals = tuple(edited_ridge if signal is ridge else signal for signal in model.signals)
    model = replace(model, signals=SignalSet(signals))
    assert dump_body(load_snapshot(dump_snapshot(model))) == dump_body(model)


@pytest.mark.usefixtures("round_small_arrays")
def test_quantization_shrinks_a_snapshot_and_keeps_the_scores(small_model, small_shop):
    original_body = dump_body(small_model)
    quantized = quantize_model(small_model)
    assert dump_body(small_model) == original_body
    assert len(dump_snapshot(quantized)) < 0.8 * len(dump_snapshot(small_model))
    expected_scores = recommend(small_model, small_shop)["score"]
    np.testing.assert_allclose(recommend(quantized, small_shop)["score"], expected_scores, rtol=0.1)


@pytest.mark.usefixtures("round_small_arrays")
def test_a_refresh_is_quantized_and_the_same_from_a_loaded_model(small_model, small_shop):
    options = Options(tastes=8, sweeps=9)
    model = quantize_model(small_model)
    refreshed = fit(small_shop, options, previous=model)
    assert dump_body(quantize_model(refreshed)) == dump_body(refreshed)
    loaded = load_snapshot(dump_snapshot(model))
    assert dump_body(fit(small_shop, options, previous=loaded)) == dump_body(refreshed)
