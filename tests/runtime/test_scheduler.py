"""The scheduler's priorities and pacing, on a simulated clock."""

import pytest

from hybridrec.runtime.scheduler import (
    MAX_BACKGROUND_DELAY_SECONDS,
    MAX_POLL_INTERVAL_SECONDS,
    MIN_POLL_INTERVAL_SECONDS,
    DutyCycle,
    Scheduler,
)
from simulated_clock import SimulatedClock


@pytest.fixture
def scheduler():
    return Scheduler(SimulatedClock())


def make_step(scheduler, calls, name, seconds=0.0, units=1):
    async def run_step():
        calls.append(name)
        scheduler.clock.seconds += seconds
        return units

    return run_step


async def measure_background_share(scheduler, requests_per_second=0, urgent_units=0):
    """Return the share of 60 seconds that endless background work gets."""
    calls = []
    urgent = make_step(scheduler, calls, "urgent", seconds=0.001, units=urgent_units)
    background = make_step(scheduler, calls, "background", seconds=0.05)
    start_time = scheduler.clock.seconds
    request_count = 0
    while (elapsed_seconds := scheduler.clock.seconds - start_time) < 60:
        while request_count < requests_per_second * elapsed_seconds:
            scheduler.record_request()
            request_count += 1
        await scheduler.run_round([urgent], [background])
    return calls.count("background") * 0.05 / 60


async def test_urgent_steps_run_first_and_in_every_round(scheduler):
    calls = []
    urgent_steps = [make_step(scheduler, calls, "first", units=2), make_step(scheduler, calls, "second")]
    background_steps = [make_step(scheduler, calls, "background", seconds=1, units=50)]
    assert await scheduler.run_round(urgent_steps, background_steps) == 3
    assert await scheduler.run_round(urgent_steps, background_steps) == 3
    assert calls == ["first", "second", "background", "first", "second"]


@pytest.mark.parametrize(
    ("requests_per_second", "urgent_units", "expected_share"),
    [(0, 0, 1 / 4), (60, 0, 1 / 10), (0, 16, 1 / 8)],
)
async def test_background_share_falls_with_load(scheduler, requests_per_second, urgent_units, expected_share):
    share = await measure_background_share(scheduler, requests_per_second, urgent_units)
    assert share == pytest.approx(expected_share, rel=0.05)


async def test_background_steps_share_time_whatever_their_durations(scheduler):
    calls = []
    durations = {"idle": 0, "lists": 0.02, "records": 0.3}
    steps = [
        make_step(scheduler, calls, name, seconds, int(seconds > 0)) for name, seconds in durations.items()
    ]
    for _ in range(1000):
        await scheduler.run_round([], steps)
        scheduler.clock.seconds += MAX_BACKGROUND_DELAY_SECONDS
    list_seconds = calls.count("lists") * durations["lists"]
    assert list_seconds / (calls.count("records") * durations["records"]) == pytest.approx(4, rel=0.1)


async def test_idle_timeout_is_zero_once_background_work_is_due(scheduler):
    await scheduler.run_round([], [make_step(scheduler, [], "background", seconds=0.01)])
    scheduler.clock.seconds += 1
    assert scheduler.get_idle_timeout() == 0


async def test_background_step_without_work_causes_no_delay(scheduler):
    calls = []
    for _ in range(2):
        await scheduler.run_round([], [make_step(scheduler, calls, "background", seconds=1, units=0)])
    assert len(calls) == 2


async def test_idle_timeout_ends_when_background_work_may_run(scheduler):
    await scheduler.run_round([], [make_step(scheduler, [], "background", seconds=0.01)])
    assert scheduler.get_idle_timeout() == pytest.approx(0.03)


def test_poll_interval_doubles_to_a_limit_and_a_wakeup_resets_it(scheduler):
    timeouts = []
    for _ in range(10):
        timeouts.append(scheduler.get_idle_timeout())
        scheduler.record_idle_wait(was_woken=False)
    assert timeouts[:2] == [MIN_POLL_INTERVAL_SECONDS, 2 * MIN_POLL_INTERVAL_SECONDS]
    assert timeouts[-1] == MAX_POLL_INTERVAL_SECONDS
    scheduler.record_idle_wait(was_woken=True)
    assert scheduler.get_idle_timeout() == MIN_POLL_INTERVAL_SECONDS


def test_step_size_shrinks_under_requests_and_recovers(scheduler):
    for _ in range(60):
        scheduler.record_request()
    assert scheduler.scale_step_size(64) == 16
    assert scheduler.scale_step_size(2) == 1
    scheduler.clock.seconds += 1.5
    assert scheduler.scale_step_size(64) == 64


@pytest.mark.parametrize(
    ("job_seconds", "expected_delay"), [(0.04, 0), (0.1, 3), (100, MAX_BACKGROUND_DELAY_SECONDS)]
)
async def test_duty_cycle_delay(scheduler, job_seconds, expected_delay):
    cycle = DutyCycle(scheduler.clock, exempt_seconds=0.05)
    await cycle.run_job(make_step(scheduler, [], "job", seconds=job_seconds), idle_ratio=30)
    assert cycle.remaining_delay_seconds == pytest.approx(expected_delay)


@pytest.mark.parametrize(("start_time", "expected_time"), [(1000.3, 1002), (1001.9995, 1004), (1002, 1004)])
async def test_ticks_are_aligned_and_an_early_timer_does_not_repeat_one(start_time, expected_time):
    scheduler = Scheduler(SimulatedClock(start_time))
    await scheduler.wait_for_tick(2)
    assert scheduler.clock.seconds == pytest.approx(expected_time)


@pytest.mark.parametrize(
    ("true_at", "expected_result", "expected_time"), [(1001, True, 1001), (1009, False, 1005)]
)
async def test_wait_until_ends_at_the_condition_or_the_timeout(
    scheduler, true_at, expected_result, expected_time
):
    async def is_reached():
        return scheduler.clock.seconds >= true_at

    assert await scheduler.wait_until(is_reached, timeout_seconds=5) is expected_result
    assert scheduler.clock.seconds == pytest.approx(expected_time, abs=0.06)


async def test_step_size_shrinks_after_urgent_work_and_recovers(scheduler):
    await scheduler.run_round([make_step(scheduler, [], "idle", units=0)])
    assert scheduler.scale_step_size(64) == 64
    await scheduler.run_round([make_step(scheduler, [], "urgent")])
    assert scheduler.scale_step_size(64) == 16
    scheduler.clock.seconds += 1.5
    assert scheduler.scale_step_size(64) == 64


@pytest.mark.parametrize(("request_count", "expected_seconds"), [(0, 0), (40, 0.008), (900, 0.04)])
async def test_background_pause_grows_with_requests_up_to_a_limit(scheduler, request_count, expected_seconds):
    for _ in range(request_count):
        scheduler.record_request()
    start_seconds = scheduler.clock.seconds
    await scheduler.pause_under_load()
    assert scheduler.clock.seconds - start_seconds == pytest.approx(expected_seconds)
