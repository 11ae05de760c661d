"""What counts as a stall, and for how long a failing task is reported."""

from types import SimpleNamespace

from aiokafka import TopicPartition

from hybridrec import Settings
from hybridrec.ops.lag import PartitionLag
from hybridrec.ops.stalls import StallDetector
from hybridrec.runtime import tasks

INPUT = TopicPartition("hybridrec.purchases", 0)
OUTPUT = TopicPartition("hybridrec.recommendations", 0)


def make_detector():
    """Return a detector, and the clock whose `seconds` it takes for the time."""
    clock = SimpleNamespace(seconds=0)
    clock.get_monotonic_seconds = lambda: clock.seconds
    return StallDetector(Settings(), clock), clock


def test_topic_is_unread_only_while_records_wait_and_its_checkpoint_stays():
    detector, clock = make_detector()
    observations = [(0, 5, 0), (100, 5, 9), (159, 5, 9), (160, 5, 9), (300, 6, 900), (400, 6, 0)]
    is_unread = []
    for clock.seconds, next_offset, unread_count in observations:
        detector.record_lags([PartitionLag("purchases", INPUT, next_offset, unread_count)])
        is_unread.append(bool(detector.find_unread_topics()))
    assert is_unread == [False, False, False, True, False, False]


def test_partition_is_stuck_only_beyond_the_timeout_of_its_transactions():
    detector, clock = make_detector()
    observations = [(0, 1), (100, 2), (159, 2), (160, 2), (2000, 2), (2001, 9), (9000, 9)]
    stuck_partitions = []
    for clock.seconds, offset in observations:
        detector.record_stable_offsets({INPUT: offset, OUTPUT: offset}, {INPUT: 9, OUTPUT: 9})
        stuck_partitions.append(detector.find_stuck_partitions())
    assert stuck_partitions == [{}, {}, {}, {OUTPUT: 2}, {INPUT: 2, OUTPUT: 2}, {}, {}]


def test_task_whose_attempts_fail_slowly_is_reported_without_a_break(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(tasks, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    health = tasks.TaskHealth()
    unreported_seconds = []
    for clock.seconds in range(200):
        if clock.seconds in (0, 30, 60, 90):
            health.record_error("timeout")
        if not health.recent_error:
            unreported_seconds.append(clock.seconds)
    assert unreported_seconds == [*range(15, 30), *range(135, 200)]
