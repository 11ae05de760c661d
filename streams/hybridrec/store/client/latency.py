"""A limit on how long Redis may take to respond, which does not count the delays of our own event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

TICK_SECONDS = 0.05


class LatencyLimit(NamedTuple):
    timeout_seconds: float  # for each call
    arrival_time: float  # on the monotonic clock: when the request that makes the calls arrived


current_limit: ContextVar[LatencyLimit | None] = ContextVar("current_limit", default=None)


@contextmanager
def limit_latency(timeout_seconds: float, *, arrival_time: float) -> Iterator[None]:
    """Make each store call in the context raise `UnreachableError` if Redis takes over `timeout_seconds`.

    A call fails at once if its node has exceeded the limit since the monotonic `arrival_time`, so that the
    requests queued behind a frozen node do not each wait in turn. The calls must be safe to repeat.
    """
    token = current_limit.set(LatencyLimit(timeout_seconds, arrival_time))
    try:
        yield
    finally:
        current_limit.reset(token)


@asynccontextmanager
async def apply_idle_timeout(timeout_seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but count only the time in which the event loop could have read a response.

    Time is counted in ticks, and each tick is worth less by as much as the loop ran it late.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def schedule_tick(remaining_seconds: float) -> asyncio.TimerHandle:
        return loop.call_later(TICK_SECONDS, count_tick, time.monotonic() + TICK_SECONDS, remaining_seconds)

    def count_tick(due_time: float, remaining_seconds: float) -> None:
        nonlocal timer
        lag_seconds = max(time.monotonic() - due_time, 0)
        remaining_seconds -= max(TICK_SECONDS - lag_seconds, 0)
        if remaining_seconds > 0:
            timer = schedule_tick(remaining_seconds)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = schedule_tick(timeout_seconds)
        try:
            yield
        finally:
            timer.cancel()
