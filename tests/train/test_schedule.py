import pytest

from hybridrec.store.models import DataVersion
from hybridrec.train.schedule import TrainingSchedule
from simulated_clock import SimulatedClock


def make_version(**overrides):
    defaults = {
        "purchase_count": 100,
        "tag_count": 10,
        "edit_count": 0,
        "erasure_count": 0,
        "changelog_checksum": 1,
        "options_identity": "options",
    }
    return DataVersion(**defaults | overrides)


@pytest.fixture
def clock():
    return SimulatedClock()


def test_first_training_is_due_at_the_first_purchase(clock):
    schedule = TrainingSchedule(clock, period_seconds=60)
    assert schedule.is_due(make_version(purchase_count=1), None)
    clock.seconds += 600
    assert not schedule.is_due(make_version(purchase_count=0), None)


@pytest.mark.parametrize(
    "change", [{"purchase_count": 200}, {"tag_count": 20}, {"edit_count": 1}, {"options_identity": "other"}]
)
def test_doubled_data_or_new_options_are_due_at_once(clock, change):
    assert TrainingSchedule(clock, period_seconds=60).is_due(make_version(**change), make_version())


@pytest.mark.parametrize("change", [{"purchase_count": 199}, {"erasure_count": 1}, {"changelog_checksum": 2}])
def test_smaller_change_waits_for_the_period(clock, change):
    schedule = TrainingSchedule(clock, period_seconds=60)
    clock.seconds += 59
    assert not schedule.is_due(make_version(**change), make_version())
    clock.seconds += 1
    assert schedule.is_due(make_version(**change), make_version())
    schedule.restart_period()
    assert not schedule.is_due(make_version(**change), make_version())


def test_unchanged_data_is_never_due(clock):
    schedule = TrainingSchedule(clock, period_seconds=60)
    clock.seconds += 6000
    assert not schedule.is_due(make_version(), make_version())


@pytest.mark.parametrize(
    ("period_seconds", "snapshot_bytes", "change", "expected_seconds"),
    [
        (None, 10_000_000, {"purchase_count": 101}, 60),
        (None, 10_000_000, {"purchase_count": 150}, 60),
        (None, 80_000_000, {"changelog_checksum": 2}, 400),
        (None, 80_000_000, {"purchase_count": 101}, 400),
        (None, 80_000_000, {"purchase_count": 102}, 100),
        (None, 80_000_000, {"purchase_count": 101, "tag_count": 11}, 100),
        (None, 80_000_000, {"erasure_count": 1}, 60),
        (60, 80_000_000, {"purchase_count": 101}, 60),
        (5, 80_000_000, {"purchase_count": 101}, 5),
        (3600, 80_000_000, {"purchase_count": 150}, 3600),
    ],
)
def test_only_the_default_period_follows_the_snapshot_size(
    clock, period_seconds, snapshot_bytes, change, expected_seconds
):
    schedule = TrainingSchedule(clock, period_seconds)
    clock.seconds += expected_seconds - 1
    assert not schedule.is_due(make_version(**change), make_version(), snapshot_bytes)
    clock.seconds += 1
    assert schedule.is_due(make_version(**change), make_version(), snapshot_bytes)


def test_doubled_data_is_due_at_once_whatever_the_snapshot_size(clock):
    schedule = TrainingSchedule(clock, period_seconds=None)
    assert schedule.is_due(make_version(purchase_count=200), make_version(), snapshot_bytes=10**9)
