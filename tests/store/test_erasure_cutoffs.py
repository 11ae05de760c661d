"""The cutoff of an erasure, given the other events of its batch."""

import numpy as np
import pytest
from aiokafka import TopicPartition

from hybridrec.domain.events import Purchase
from hybridrec.domain.semantics import BUILTIN_TYPE_CODES
from hybridrec.store.erasures import MAX_CLOCK_SKEW_MS, EventTimes, resolve_erasures
from hybridrec.store.offsets import Checkpoint
from hybridrec.store.records import MAX_TIME_MS
from hybridrec.store.writer import PartitionBatch, build_batch_write

NOW_MS = 1_800_000_000_000


def resolve_batch(rows, *, is_live, kafka_time_ms=None):
    """Resolve `rows` of (is an erasure, partition, milliseconds after NOW_MS), all of one user."""
    is_erasure, partitions, offsets_ms = map(np.array, zip(*rows, strict=True))
    times_ms = NOW_MS + offsets_ms
    kafka_times_ms = times_ms if kafka_time_ms is None else np.full(len(rows), kafka_time_ms)
    times = EventTimes(times_ms, kafka_times_ms, partitions, is_live)
    (erasure,), resolved_ms = resolve_erasures(np.zeros(len(rows), np.uint64), is_erasure, times)
    return erasure, (resolved_ms <= erasure.cutoff_ms).tolist()


@pytest.mark.parametrize("is_live", [False, True])
def test_offset_order_overrides_the_clocks_within_a_partition(is_live):
    _, is_erased = resolve_batch([(False, 0, 5000), (True, 0, 0), (False, 0, 1)], is_live=is_live)
    assert is_erased == [True, True, False]


@pytest.mark.parametrize(
    ("is_live", "offset_ms", "expected"), [(True, 5000, True), (True, 3, False), (False, 5000, False)]
)
def test_other_partition_is_erased_only_if_a_live_fetch_exposes_the_slow_clock(is_live, offset_ms, expected):
    erasure, is_erased = resolve_batch([(True, 0, 0), (False, 1, offset_ms)], is_live=is_live)
    assert is_erased[1] is expected
    assert erasure.stored_limit_ms == (MAX_TIME_MS if is_live else erasure.cutoff_ms)


def test_time_of_a_historical_erasure_is_exact():
    rows = [(False, 0, 5000), (True, 0, 0)]
    erasure, is_erased = resolve_batch(rows, is_live=True, kafka_time_ms=NOW_MS + 2 * MAX_CLOCK_SKEW_MS)
    assert is_erased == [False, True]
    assert erasure.stored_limit_ms == NOW_MS


def test_erasure_without_any_timestamp_takes_the_time_of_reading(monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: NOW_MS * 10**6)
    monkeypatch.setattr("time.time", lambda: NOW_MS / 1000)

    def build_payload(kafka_timestamp):
        batch = PartitionBatch(
            partition=TopicPartition("topic", 0),
            start_checkpoints=[Checkpoint()],
            end_checkpoint=Checkpoint(1),
            events=[Purchase(user="ada", type="forget")],
            offsets=[0],
            kafka_timestamps=[kafka_timestamp],
        )
        return build_batch_write("purchases", [batch], BUILTIN_TYPE_CODES).arguments[0][2:]

    assert build_payload(-1) == build_payload(NOW_MS)
