"""A snapshot loads whole or fails with an error; no mismatch with the schema is silent."""

import msgspec
import numpy as np
import pytest

from hybridrec_core import recommend
from hybridrec_core.snapshot import CorruptSnapshotError, dump_snapshot, load_snapshot
from hybridrec_core.snapshot.codec import FORMAT_VERSION, pack_snapshot
from snapshot_bodies import dump_body


@pytest.fixture
def body(small_model):
    return dump_body(small_model)


def load_body(body):
    """Load `body` under a valid header, so that only the schema can reject it."""
    return load_snapshot(pack_snapshot(msgspec.msgpack.encode(body), frames=[]))


def list_records(body):
    """Return every struct of `body`, as the dict that encodes it."""
    signals = body["signals"]
    nested = [value for signal in signals for value in signal.values() if isinstance(value, dict)]
    gaussians = [record["gaussians"] for record in nested if "gaussians" in record]
    return [
        body,
        body["vocabulary"],
        body["content"],
        *body["rankers"].values(),
        *signals,
        *nested,
        *gaussians,
    ]


def test_a_round_trip_preserves_every_value(model):
    assert dump_body(load_snapshot(dump_snapshot(model))) == dump_body(model)


def test_a_snapshot_contains_no_user_id(model, large_shop):
    assert all("-fan" in user for user in large_shop.users)
    assert b"-fan" not in dump_snapshot(model)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-1],
        lambda data: data[:5],
        lambda data: data[:99] + b"\xff" + data[100:],
        lambda data: data[:10] + bytes([FORMAT_VERSION + 1]) + data[11:],
        lambda data: data[:10] + bytes([FORMAT_VERSION - 1]) + data[11:],
    ],
    ids=["truncated body", "truncated header", "changed byte", "future format", "wrong format"],
)
def test_a_corrupt_snapshot_is_rejected(model, corrupt):
    with pytest.raises(CorruptSnapshotError):
        load_snapshot(corrupt(dump_snapshot(model)))


def test_an_unknown_field_in_any_record_is_an_error(body):
    load_body(body)
    for record in list_records(body):
        record["unexpected"] = 1
        with pytest.raises(CorruptSnapshotError, match="unknown field `unexpected`"):
            load_body(body)
        del record["unexpected"]


@pytest.mark.parametrize("is_renamed", [False, True], ids=["missing", "renamed"])
def test_a_missing_or_renamed_field_in_any_record_is_an_error(body, is_renamed):
    for record in list_records(body):
        for name in list(record):
            value = record.pop(name)
            if is_renamed:
                record[f"{name}_v2"] = value
            with pytest.raises(CorruptSnapshotError, match=f"field `{name}"):
                load_body(body)
            record.pop(f"{name}_v2", None)
            record[name] = value


@pytest.mark.parametrize(
    ("edit_names", "message"),
    [
        (lambda names: [*names, "als.unknown"], r"only in the ranker: \['als.unknown'\]"),
        (lambda names: names[1:], r"only in the signals: \['popularity.buyers'\]"),
        (lambda names: ["popularity.renamed", *names[1:]], "popularity.renamed.*popularity.buyers"),
    ],
    ids=["unknown", "missing", "renamed"],
)
def test_a_feature_mismatch_is_an_error_that_names_the_feature(body, edit_names, message):
    ranker = body["rankers"]["new_items"]
    ranker["feature_names"] = edit_names(ranker["feature_names"])
    with pytest.raises(CorruptSnapshotError, match=message):
        load_body(body)


def test_an_unknown_signal_is_an_error(body):
    body["signals"][-1]["type"] = "Unknown"
    with pytest.raises(CorruptSnapshotError, match="Unknown"):
        load_body(body)


def test_a_missing_signal_is_an_error(body):
    del body["signals"][-1]
    with pytest.raises(CorruptSnapshotError, match=r"only in the ranker: \['novelty\."):
        load_body(body)


def test_a_missing_ranker_is_an_error(body):
    body["rankers"] = {}
    with pytest.raises(CorruptSnapshotError, match="no ranker"):
        load_body(body)


def test_features_are_matched_by_name_not_by_position(body, small_model, small_shop):
    body["signals"].insert(0, body["signals"].pop(-2))
    reordered = load_body(body)
    assert reordered.signals.feature_names != small_model.signals.feature_names
    expected = recommend(small_model, small_shop)["score"]
    np.testing.assert_allclose(recommend(reordered, small_shop)["score"], expected, rtol=1e-3)
