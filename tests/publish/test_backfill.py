"""Which shard a backfill takes next, and which lists it republishes."""

import msgspec
import pytest

from hybridrec import Settings
from hybridrec.publish.backfill import select_shard
from hybridrec.publish.changes import compute_settings_fingerprint, is_beyond_tolerance
from hybridrec.publish.lists import should_replace_list
from hybridrec.store.publications import (
    STALE_COLD_START,
    STALE_COLD_START_PUBLICATION,
    ColdStartPublication,
    ListPublication,
    decode_cold_start_publication,
    pack_short_hashes,
)
from hybridrec.store.state import Backfill


def make_backfill(*, start_time_ms, cursor=50):
    return Backfill(cursor=cursor, end=50, model_version=1, start_time_ms=start_time_ms)


def make_publication(item_ids, is_personal=True, **fields):
    return ListPublication(pack_short_hashes(item_ids), is_personal, 0, 0, **fields)


def test_backfill_in_progress_is_completed_first():
    backfills = [make_backfill(start_time_ms=1), make_backfill(start_time_ms=2, cursor=10)]
    assert select_shard(backfills, {0: "", 1: ""}) == 1
    assert select_shard(backfills, {0: "", 1: "current"}) == 1


def test_inputs_that_always_change_give_each_owned_shard_its_turn():
    backfills = [make_backfill(start_time_ms=time_ms) for time_ms in (3, 1, 2, 0)]
    selected_shards = []
    for time_ms in range(4, 10):
        shard = select_shard(backfills, dict.fromkeys(range(3), ""))
        backfills[shard] = make_backfill(start_time_ms=time_ms)
        selected_shards.append(shard)
    assert selected_shards == [1, 2, 0, 1, 2, 0]


def test_no_backfill_while_the_inputs_are_unchanged():
    assert select_shard([make_backfill(start_time_ms=1)], {0: "current"}) is None


@pytest.mark.parametrize(
    ("item_ids", "expected"),
    [("jihgfedcba", False), ("abcdefghYZ", False), ("abcdefgXYZ", True), ("abc", True)],
)
def test_tolerance_is_two_new_items_in_ten(item_ids, expected):
    assert is_beyond_tolerance(pack_short_hashes(item_ids), pack_short_hashes("abcdefghij")) is expected


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        (make_publication("abc", is_personal=False), True),
        (make_publication("abc", is_uncertain=True), True),
        (make_publication("acb", settings_fingerprint=1), True),
        (make_publication("abc", settings_fingerprint=1), False),
        (make_publication("acb"), False),
    ],
)
def test_list_is_replaced_for_its_source_its_settings_or_an_interrupted_publication(old, expected):
    assert should_replace_list(make_publication("abc"), old) is expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"top": 5}, True),
        ({"repeats": True}, True),
        ({"visitors": False}, True),
        ({"weights": {"view": 0.9}}, True),
        ({"neutral_rating": 5}, True),
        ({"weights": {"cart": 0.5, "view": 0.2}}, False),
        ({"http_port": 1, "kafka": "other:1", "api_key": "secret", "threads": 3, "roles": "serve"}, False),
    ],
)
def test_only_settings_that_shape_records_change_the_fingerprint(overrides, expected):
    fingerprint = compute_settings_fingerprint(Settings(**overrides))
    assert (fingerprint != compute_settings_fingerprint(Settings())) is expected


def test_future_setting_changes_the_fingerprint():
    class LaterSettings(Settings):
        new_setting: int = 0

    first, second = (compute_settings_fingerprint(LaterSettings(new_setting=value)) for value in (0, 1))
    assert first != second


def test_publication_records_of_format_1_decode():
    packed = msgspec.msgpack.encode([b"item", True, 5, 2, b""])
    assert msgspec.msgpack.decode(packed, type=ListPublication) == ListPublication(b"item", True, 5, 2)
    assert decode_cold_start_publication(b"hashusr1usr2") == ColdStartPublication(b"hash", b"usr1usr2")
    assert decode_cold_start_publication(STALE_COLD_START) == STALE_COLD_START_PUBLICATION
