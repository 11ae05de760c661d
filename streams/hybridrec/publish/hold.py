"""Holding lists back during a backlog, so that each user gets one list, from a model of all the data."""

from hybridrec.runtime.clock import Clock
from hybridrec.store.coordination import Flags

MAX_HOLD_SECONDS = 60


class BacklogHold:
    """Decides whether publishing waits: while ingest reads a backlog, then for the model that it made due.

    A backlog holds lists for at most MAX_HOLD_SECONDS. A store that has lost data holds them without limit.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._start_time: float | None = None

    @property
    def is_active(self) -> bool:
        """Whether a backlog has started a hold that has not been released, though it may have expired."""
        return self._start_time is not None

    def should_hold(self, flags: Flags, *, is_model_pending: bool, has_lost_model: bool) -> bool:
        """Start or release the hold, and return whether publishing must wait now.

        Args:
            is_model_pending: A newer model is about to be trained or loaded.
            has_lost_model: The store was rebuilt from Kafka, and has no model yet.
        """
        if flags.is_rebuilding or (flags.has_trainer and has_lost_model):
            return True
        now = self._clock.get_monotonic_seconds()
        if flags.has_backlog and self._start_time is None:
            self._start_time = now
        elif not flags.has_backlog and not is_model_pending:
            self._start_time = None
        return self._start_time is not None and now < self._start_time + MAX_HOLD_SECONDS

    def reset_timer(self) -> None:
        """Let a backlog that continues hold lists again, once those of an expired hold are published."""
        self._start_time = None
