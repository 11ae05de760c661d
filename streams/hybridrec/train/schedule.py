"""When a training is due."""

from hybridrec.runtime.clock import Clock
from hybridrec.store.models import DataVersion

MIN_DEFAULT_PERIOD_SECONDS = 60
# The default period limits the mean rate at which snapshots are written to Redis, and sent to each worker.
NORMAL_BYTES_PER_SECOND = 200_000
STALE_BYTES_PER_SECOND = 800_000  # for a stale model
STALE_GROWTH_FRACTION = 0.01  # of the data, which makes a model stale


class TrainingSchedule:
    """A training is due at once if the data has doubled, and after a period if it has changed."""

    def __init__(self, clock: Clock, period_seconds: float | None) -> None:
        """With `period_seconds` None, the period follows the size of the latest snapshot."""
        self._clock = clock
        self._period_seconds = period_seconds
        self._period_start_time = clock.get_monotonic_seconds()

    def is_due(self, current: DataVersion, trained: DataVersion | None, snapshot_bytes: int = 0) -> bool:
        """Return whether to train on `current`.

        The latest model was trained on the version `trained`, and its snapshot has `snapshot_bytes`.
        """
        if current.needs_immediate_training(trained):
            return True
        if trained is None or current == trained:
            return False
        period_seconds = self._period_seconds or _compute_default_period(current, trained, snapshot_bytes)
        return self._clock.get_monotonic_seconds() - self._period_start_time >= period_seconds

    def restart_period(self) -> None:
        """Start the next period now, at the end of a training."""
        self._period_start_time = self._clock.get_monotonic_seconds()


def _compute_default_period(current: DataVersion, trained: DataVersion, snapshot_bytes: int) -> float:
    """Return the seconds between trainings. See `TrainingSchedule.is_due` for the parameters."""
    if current.erasure_count != trained.erasure_count:
        return MIN_DEFAULT_PERIOD_SECONDS
    is_stale = current.event_count - trained.event_count >= STALE_GROWTH_FRACTION * trained.event_count
    bytes_per_second = STALE_BYTES_PER_SECOND if is_stale else NORMAL_BYTES_PER_SECOND
    return max(MIN_DEFAULT_PERIOD_SECONDS, snapshot_bytes / bytes_per_second)
