"""Admission control. Each route has a queue of its own, so that a slow route cannot starve another."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from hybridrec.errors import Problem

MAX_RUNNING_REQUESTS = 32
MAX_WAITING_REQUESTS = 2048
QUEUE_TIMEOUT_SECONDS = 15

_arrival_time: ContextVar[float] = ContextVar("arrival_time")


class OverloadedError(Problem):
    """A request was refused without having been started, because its queue is full or too slow."""


def get_arrival_time() -> float:
    """Return the monotonic time at which the current request joined its queue; outside one, the present."""
    return _arrival_time.get(time.monotonic())


class RequestQueue:
    """Runs up to MAX_RUNNING_REQUESTS at once. The others wait, first in, first out."""

    def __init__(self, timeout_seconds: float = QUEUE_TIMEOUT_SECONDS) -> None:
        self._timeout_seconds = timeout_seconds
        self._semaphore = asyncio.Semaphore(MAX_RUNNING_REQUESTS)
        self._waiting_count = 0

    @asynccontextmanager
    async def admit_request(self) -> AsyncIterator[None]:
        """Wait until the current request may run, and count it as running while the context is open.

        Raises:
            OverloadedError: MAX_WAITING_REQUESTS are waiting, or this one waited for `timeout_seconds`.
        """
        _arrival_time.set(time.monotonic())
        await self._acquire_slot()
        try:
            # Requests that never await would otherwise pile up in the event loop, where none is counted.
            await asyncio.sleep(0)
            yield
        finally:
            self._semaphore.release()

    async def _acquire_slot(self) -> None:
        if not self._semaphore.locked():
            await self._semaphore.acquire()
            return
        if self._waiting_count >= MAX_WAITING_REQUESTS:
            raise OverloadedError(f"the worker is overloaded: {MAX_WAITING_REQUESTS} requests are waiting")
        self._waiting_count += 1
        try:
            async with asyncio.timeout(self._timeout_seconds):
                await self._semaphore.acquire()
        except TimeoutError:
            raise OverloadedError(
                f"the worker is overloaded: the request waited for {self._timeout_seconds} seconds"
            ) from None
        finally:
            self._waiting_count -= 1
