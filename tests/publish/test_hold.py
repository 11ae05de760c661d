import pytest

from hybridrec.publish.hold import MAX_HOLD_SECONDS, BacklogHold
from hybridrec.store.coordination import Flags
from simulated_clock import SimulatedClock

IDLE = Flags(has_backlog=False, is_rebuilding=False, is_paused=False, has_trainer=True)
BACKLOG = IDLE._replace(has_backlog=True)


@pytest.fixture
def clock():
    return SimulatedClock()


@pytest.fixture
def hold(clock):
    return BacklogHold(clock)


def should_hold(hold, flags, is_model_pending=False, has_lost_model=False):
    return hold.should_hold(flags, is_model_pending=is_model_pending, has_lost_model=has_lost_model)


def test_pending_model_holds_lists_only_after_a_backlog(hold):
    assert not should_hold(hold, IDLE, is_model_pending=True)
    assert should_hold(hold, BACKLOG)
    assert should_hold(hold, IDLE, is_model_pending=True)
    assert not should_hold(hold, IDLE)
    assert not hold.is_active


def test_endless_backlog_lets_lists_out_once_in_each_period(hold, clock):
    assert should_hold(hold, BACKLOG)
    clock.seconds += MAX_HOLD_SECONDS
    assert not should_hold(hold, BACKLOG)
    hold.reset_timer()
    assert should_hold(hold, BACKLOG)


def test_lost_data_holds_lists_without_limit(hold, clock):
    for _ in range(2):
        assert should_hold(hold, IDLE._replace(is_rebuilding=True))
        assert should_hold(hold, IDLE, has_lost_model=True)
        clock.seconds += 10 * MAX_HOLD_SECONDS


def test_lost_model_is_not_awaited_without_a_trainer(hold):
    assert not should_hold(hold, IDLE._replace(has_trainer=False), has_lost_model=True)
