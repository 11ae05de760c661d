"""Supervision of asyncio tasks: retries after failures, and heartbeats that show a task is not stuck."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hybridrec.errors import Problem
from hybridrec.runtime.logs import warn_rate_limited
from hybridrec.runtime.scheduler import Scheduler

ERROR_REPORT_SECONDS = 15  # how long after a failure it is still reported
MAX_FAILURE_INTERVAL_SECONDS = 120  # failures that are further apart are unrelated


@dataclass
class TaskHealth:
    """One task's latest heartbeat and error. A retry counts as a heartbeat, so an outage is not a hang."""

    heartbeat_time: float = field(default_factory=time.monotonic)
    error_time: float = -math.inf
    error_message: str = ""
    problem: Problem | None = None  # the latest error, if it was raised as one, until `clear_problem`
    busy_since: float | None = None  # epoch seconds at which the running `report_busy` block started
    _failure_interval_seconds: float = 0

    @property
    def recent_error(self) -> str | None:
        """The latest error's message, until ERROR_REPORT_SECONDS after the next failure would be due.

        A task that keeps failing is thus reported without a break, however long each attempt takes.
        """
        report_seconds = self._failure_interval_seconds + ERROR_REPORT_SECONDS
        is_recent = time.monotonic() < self.error_time + report_seconds
        return self.error_message if self.error_message and is_recent else None

    def record_error(self, message: str, problem: Problem | None = None) -> None:
        """Record a failure that has just happened."""
        now = time.monotonic()
        is_repeated = now - self.error_time <= MAX_FAILURE_INTERVAL_SECONDS
        self._failure_interval_seconds = now - self.error_time if is_repeated else 0
        self.error_time = now
        self.error_message = message
        self.problem = problem


_current_health: ContextVar[TaskHealth] = ContextVar("current_health")


def record_heartbeat() -> None:
    """Record progress of the enclosing `retry_forever` task. Its child tasks and threads may call this."""
    if health := _current_health.get(None):
        health.heartbeat_time = time.monotonic()


@contextmanager
def report_busy() -> Iterator[None]:
    """Set `busy_since` of the enclosing `retry_forever` task for the duration of the block."""
    health = _current_health.get(TaskHealth())
    health.busy_since = time.time()
    try:
        yield
    finally:
        health.busy_since = None


def clear_problem() -> None:
    """Record that the enclosing `retry_forever` task has got past the cause of its latest `Problem`."""
    if health := _current_health.get(None):
        health.problem = None


def report_error(message: str) -> None:
    """Log an error that the enclosing `retry_forever` task works around, and record it in its health."""
    warn_rate_limited(message)
    if health := _current_health.get(None):
        health.record_error(message)


async def retry_forever[Result](
    job: Callable[[], Awaitable[Result]], scheduler: Scheduler, health: TaskHealth | None = None
) -> Result:
    """Call `job` until it returns, and return its result. Each failure is logged and recorded in `health`."""
    health = health or TaskHealth()
    _current_health.set(health)
    task = asyncio.current_task()
    while True:
        try:
            return await job()
        except (Exception, asyncio.CancelledError) as error:
            # A library that awaits a task it has cancelled raises CancelledError in a task that was not.
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            problem = error.with_traceback(None) if isinstance(error, Problem) else None
            health.record_error(str(problem or f"unexpected {type(error).__name__}"), problem)
            health.heartbeat_time = health.error_time
            warn_rate_limited(f"{health.error_message}; retrying", with_traceback=not problem)
        await scheduler.wait_before_retry()


async def run_until_first_completes(*jobs: Awaitable[object]) -> None:
    """Run `jobs` concurrently until one returns or raises, then cancel and await the others."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        completed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        completed.pop().result()
    finally:
        await cancel_tasks(tasks)


async def run_hedged[Result](
    attempts: Sequence[Callable[[], Coroutine[Any, Any, Result]]], delay_seconds: float
) -> Result:
    """Return the result of the first of `attempts` to succeed, and cancel the others.

    Each starts `delay_seconds` after the previous one, or at once after a failure. If all fail, this raises
    the last error.
    """
    waiting = list(reversed(attempts))
    running: set[asyncio.Task[Result]] = set()
    try:
        while True:
            if waiting:
                running.add(asyncio.create_task(waiting.pop()()))
            completed, _ = await asyncio.wait(
                running, timeout=delay_seconds if waiting else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in completed:
                running.remove(task)
                if not task.exception() or not (running or waiting):
                    return task.result()
    finally:
        await cancel_tasks(running)


async def cancel_tasks(tasks: Iterable[asyncio.Future[Any] | None]) -> None:
    """Cancel those `tasks` that are not None, wait until they have ended, and discard their errors."""
    existing_tasks = [task for task in tasks if task]
    for task in existing_tasks:
        task.cancel()
    await asyncio.gather(*existing_tasks, return_exceptions=True)


async def run_to_completion[Result](job: Awaitable[Result]) -> Result:
    """Return the result of `job`. If the caller is cancelled, `job` finishes before the cancellation."""
    task = asyncio.ensure_future(job)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


async def call_blocking[Result](function: Callable[[], Result], *, on_thread: bool) -> Result:
    """Return `function()`, called `on_thread` if it would hold the event loop for long."""
    return await asyncio.to_thread(function) if on_thread else function()
