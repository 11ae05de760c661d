"""The scheduler, which decides when the work on a worker's event loop runs.

There are three priorities:

1. HTTP requests are never delayed. Their rate shrinks the steps and the time share of background work.
2. Urgent steps, such as a list update after a purchase, run in every round. They too shrink background steps.
3. Background steps, such as a backfill after a new model, run within a duty cycle.

Every wait and pacing constant of the agents is in this module, and all time comes from one `Clock`.
"""

import math
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence

from hybridrec.runtime.clock import Clock

# Does a bounded amount of work, and returns how many units (users or items) it processed; 0 if none is left.
type Step = Callable[[], Awaitable[int]]

REQUEST_RATE_WINDOW_SECONDS = 1
REQUESTS_PER_LOAD_UNIT = 20  # requests in the window that add 1 to the load factor
BACKGROUND_IDLE_RATIO = 3  # idle time over run time of background work, without load: a 25% duty cycle
IDLE_RATIO_PER_LOAD_UNIT = 2
IDLE_RATIO_PER_URGENT_UNIT = 0.25
URGENT_WINDOW_SECONDS = 1  # after urgent work, in which more of it is expected
URGENT_STEP_DIVISOR = 4  # of a background step's size in that window, since urgent work waits for it
PAUSE_SECONDS_PER_LOAD_UNIT = 0.004
MAX_PAUSE_SECONDS = 0.04
MAX_BACKGROUND_DELAY_SECONDS = 30
BACKGROUND_SHARE_RATIO = 4  # the time that a background step gets, over that of the next
MIN_POLL_INTERVAL_SECONDS = 0.05
MAX_POLL_INTERVAL_SECONDS = 2
RETRY_DELAY_SECONDS = 1
BATCH_LINGER_SECONDS = 0.015
BACKLOG_LINGER_SECONDS = 0.0017
TIMER_TOLERANCE_SECONDS = 0.002  # how early the event loop may fire a timer


class DutyCycle:
    """Limits a recurring job's share of the time, by a delay after each run in proportion to its duration."""

    def __init__(self, clock: Clock, *, exempt_seconds: float = 0) -> None:
        """A run that takes at most `exempt_seconds` is followed by no delay."""
        self._clock = clock
        self._exempt_seconds = exempt_seconds
        self._next_run_time = 0.0

    @property
    def remaining_delay_seconds(self) -> float:
        """How long until the job may run again; 0 if it may run now."""
        return max(self._next_run_time - self._clock.get_monotonic_seconds(), 0)

    async def run_job[Result](self, job: Callable[[], Awaitable[Result]], idle_ratio: float) -> Result:
        """Run `job` now, and return its result. If that is true, delay the next run.

        The delay is `idle_ratio` times the job's duration, and at most MAX_BACKGROUND_DELAY_SECONDS.
        """
        start_time = self._clock.get_monotonic_seconds()
        result = await job()
        end_time = self._clock.get_monotonic_seconds()
        duration = end_time - start_time
        if result and duration > self._exempt_seconds:
            self._next_run_time = end_time + min(idle_ratio * duration, MAX_BACKGROUND_DELAY_SECONDS)
        return result


class Scheduler:
    """One worker's scheduler. It is not thread-safe: call it from the event loop."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self._request_times: deque[float] = deque(maxlen=1000)
        self._urgent_work_time = -math.inf
        self._background_cycle = DutyCycle(self.clock)
        self._has_background_work = False
        # By background step, its run time over its share, beyond that of the step that ran last.
        self._virtual_seconds: defaultdict[int, float] = defaultdict(float)
        self._poll_interval_seconds = MIN_POLL_INTERVAL_SECONDS

    def record_request(self) -> None:
        """Count one HTTP request toward the load factor."""
        self._request_times.append(self.clock.get_monotonic_seconds())

    @property
    def load_factor(self) -> float:
        """1 without requests, plus 1 for each REQUESTS_PER_LOAD_UNIT requests in the latest window."""
        window_start = self.clock.get_monotonic_seconds() - REQUEST_RATE_WINDOW_SECONDS
        request_count = sum(request_time > window_start for request_time in self._request_times)
        return 1 + request_count / REQUESTS_PER_LOAD_UNIT

    def scale_step_size(self, unloaded_size: float) -> int:
        """Return how many units a step may process now, given its size without load. It is at least 1."""
        expects_urgent_work = (
            self.clock.get_monotonic_seconds() < self._urgent_work_time + URGENT_WINDOW_SECONDS
        )
        divisor = max(self.load_factor, URGENT_STEP_DIVISOR if expects_urgent_work else 1)
        return max(int(unloaded_size / divisor), 1)

    async def run_round(self, urgent_steps: Sequence[Step], background_steps: Sequence[Step] = ()) -> int:
        """Run each urgent step once, in order; then one background step, if the duty cycle allows.

        The background steps that have work share its time by BACKGROUND_SHARE_RATIO, in their order.

        Returns:
            The units of work that the urgent steps did. After 0, wait for `get_idle_timeout` seconds.
        """
        urgent_units = sum([await step() for step in urgent_steps])
        if urgent_units:
            self._urgent_work_time = self.clock.get_monotonic_seconds()
        if background_steps and not self._background_cycle.remaining_delay_seconds:
            idle_ratio = (
                BACKGROUND_IDLE_RATIO
                + IDLE_RATIO_PER_LOAD_UNIT * (self.load_factor - 1)
                + IDLE_RATIO_PER_URGENT_UNIT * urgent_units
            )
            self._has_background_work = await self._background_cycle.run_job(
                lambda: self._run_background_step(background_steps), idle_ratio
            )
        elif not background_steps:
            self._has_background_work = False
        return urgent_units

    async def _run_background_step(self, steps: Sequence[Step]) -> bool:
        """Run `steps`, the one furthest below its share first, until one has work. Return whether any had."""
        virtual_seconds = self._virtual_seconds
        for index in sorted(range(len(steps)), key=virtual_seconds.__getitem__):
            start_time = self.clock.get_monotonic_seconds()
            if await steps[index]():
                baseline_seconds = virtual_seconds[index]
                for other in virtual_seconds:  # a step without work saves up no time
                    virtual_seconds[other] = max(virtual_seconds[other] - baseline_seconds, 0)
                duration = self.clock.get_monotonic_seconds() - start_time
                virtual_seconds[index] = duration * BACKGROUND_SHARE_RATIO**index
                return True
        return False

    def get_idle_timeout(self) -> float:
        """Return the seconds to wait for a wake-up before the next round runs regardless."""
        if self._has_background_work:
            return min(self._background_cycle.remaining_delay_seconds, self._poll_interval_seconds)
        return self._poll_interval_seconds

    def record_idle_wait(self, *, was_woken: bool) -> None:
        """Reset the poll interval after a wake-up, and double it after a timeout."""
        doubled_interval = min(2 * self._poll_interval_seconds, MAX_POLL_INTERVAL_SECONDS)
        self._poll_interval_seconds = MIN_POLL_INTERVAL_SECONDS if was_woken else doubled_interval

    async def wait_for_tick(self, interval_seconds: float = 1, *, phase_seconds: float = 0) -> None:
        """Sleep until the next multiple of `interval_seconds` on the wall clock, plus `phase_seconds`.

        Periodic tasks thus wake together, which keeps an idle worker's CPU use low.
        """
        shifted_time = self.clock.get_epoch_seconds() + TIMER_TOLERANCE_SECONDS - phase_seconds
        await self.clock.sleep_for(
            interval_seconds - shifted_time % interval_seconds + TIMER_TOLERANCE_SECONDS
        )

    async def wait_before_retry(self) -> None:
        """Sleep between a failure and the next attempt."""
        await self.clock.sleep_for(RETRY_DELAY_SECONDS)

    async def wait_between_batches(self, *, has_backlog: bool) -> None:
        """Let an ingest batch reach Redis before the next is decoded.

        Without a backlog the wait is longer, so that a trickle of records does not occupy a whole core.
        """
        await self.clock.sleep_for(BACKLOG_LINGER_SECONDS if has_backlog else BATCH_LINGER_SECONDS)

    async def pause_under_load(self) -> None:
        """Sleep between the parts of a long background step, in proportion to the rate of requests."""
        await self.clock.sleep_for(
            min(PAUSE_SECONDS_PER_LOAD_UNIT * (self.load_factor - 1), MAX_PAUSE_SECONDS)
        )

    async def yield_to_requests(self) -> None:
        """Let every task that is ready run once."""
        await self.clock.sleep_for(0)

    async def wait_until(
        self, condition: Callable[[], Awaitable[object]], timeout_seconds: float = float("inf")
    ) -> bool:
        """Poll `condition` until it is true. Return False if `timeout_seconds` pass first."""
        deadline = self.clock.get_monotonic_seconds() + timeout_seconds
        while not await condition():
            if self.clock.get_monotonic_seconds() >= deadline:
                return False
            await self.clock.sleep_for(MIN_POLL_INTERVAL_SECONDS)
        return True
