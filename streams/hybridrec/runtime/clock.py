"""The source of time for scheduling, which tests replace with a simulated one."""

import asyncio
import time


class Clock:
    """The system's clock."""

    def get_monotonic_seconds(self) -> float:
        """Return a time that never decreases, for measuring intervals."""
        return time.monotonic()

    def get_epoch_seconds(self) -> float:
        """Return the wall-clock time."""
        return time.time()

    async def sleep_for(self, seconds: float) -> None:
        """Suspend the calling task for `seconds`."""
        await asyncio.sleep(seconds)
