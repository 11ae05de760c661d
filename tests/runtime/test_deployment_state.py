"""What keeps a deployment from being healthy: rejected input, a stalled publisher, or no recent event."""

import pytest

from hybridrec import Settings
from hybridrec.ops import rejections, stalls
from hybridrec.ops.summary import IDLE_AFTER_SECONDS, MAX_HEALTHY_BACKLOG, classify_state
from hybridrec.store.state import StoreState
from simulated_clock import SimulatedClock


def record_purchase_counters(detector, accepted_count, rejected_count):
    counters = {"accepted:purchases": str(accepted_count), "rejected:purchases": str(rejected_count)}
    detector.record_counters(StoreState(shards=[counters], meta={}))


@pytest.mark.parametrize(
    ("counter_history", "is_reported"),
    [
        pytest.param([(0, 0), (1000, 0), (1000, 1)], False, id="a stray rejection"),
        pytest.param([(0, 0), (1000, 0), (1000, 4)], True, id="four in a row"),
        pytest.param([(0, 0), (0, 2), (0, 2), (0, 4), (0, 4)], True, id="a slow producer"),
        pytest.param([(0, 0), (900, 100)], False, id="a tenth"),
        pytest.param([(0, 0), (100, 900)], True, id="nine tenths"),
        pytest.param([(0, 0), (0, 900), (4, 900)], False, id="recovered"),
        pytest.param([(0, 900)], False, id="before the worker started"),
        pytest.param([(0, 0), (0, 900), (0, 0)], False, id="an emptied store"),
    ],
)
def test_input_is_reported_while_its_latest_records_are_mostly_rejected(counter_history, is_reported):
    clock = SimulatedClock()
    detector = rejections.RejectionDetector(clock)
    for accepted_count, rejected_count in counter_history:
        record_purchase_counters(detector, accepted_count, rejected_count)
    assert bool(detector.describe_rejections()) is is_reported
    clock.seconds += rejections.REPORT_SECONDS
    assert detector.describe_rejections() == []


@pytest.mark.parametrize(("later_cursors", "is_reported"), [({0: 5}, True), ({0: 6}, False), ({}, False)])
def test_publisher_is_reported_once_its_cursor_stays_behind(later_cursors, is_reported):
    clock = SimulatedClock()
    detector = stalls.StallDetector(Settings(), clock)
    detector.record_pending_cursors({0: 5})
    clock.seconds += stalls.PUBLISH_STALL_SECONDS
    detector.record_pending_cursors(later_cursors)
    assert any("publishing has stopped" in message for message in detector.describe_stalls()) is is_reported


@pytest.mark.parametrize(("later_served_version", "is_reported"), [(1, True), (2, False), (3, False)])
def test_worker_is_reported_once_it_keeps_serving_an_old_model(later_served_version, is_reported):
    clock = SimulatedClock()
    detector = stalls.StallDetector(Settings(), clock)
    detector.record_model_versions(served_version=1, active_version=2)
    clock.seconds += stalls.MODEL_LOAD_SECONDS
    detector.record_model_versions(later_served_version, active_version=3)
    assert any("cannot load the model" in message for message in detector.describe_stalls()) is is_reported


@pytest.mark.parametrize(
    ("overrides", "expected_state"),
    [
        ({}, "healthy"),
        ({"event_count": 0, "has_model": False}, "empty"),
        ({"has_model": False}, "untrained"),
        ({"backlog_size": MAX_HEALTHY_BACKLOG + 1}, "catching_up"),
        ({"idle_seconds": IDLE_AFTER_SECONDS + 1}, "idle"),
    ],
)
def test_only_a_trained_deployment_with_recent_events_is_healthy(overrides, expected_state):
    arguments = {"event_count": 10, "backlog_size": 0, "has_model": True, "idle_seconds": 1}
    assert classify_state(**arguments | overrides) == expected_state
