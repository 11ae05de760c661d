"""Detecting an input whose latest records are mostly rejected."""

from dataclasses import dataclass

from hybridrec.domain.events import EVENT_CLASSES
from hybridrec.runtime.clock import Clock
from hybridrec.store.state import StoreState

DECAY_PER_RECORD = 0.8  # four rejections in a row then exceed MAX_REJECTED_SHARE, and a stray one does not
MAX_REJECTED_SHARE = 0.5
REPORT_SECONDS = 15 * 60  # how long after its latest record an input is still reported


@dataclass(kw_only=True)
class _InputState:
    accepted_count: int
    rejected_count: int
    rejected_share: float = 0  # an exponential moving average over the records
    update_time: float = 0


class RejectionDetector:
    """Tracks the share of rejected records for each kind of event, from periodic reads of the counters."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._states: dict[str, _InputState] = {}

    def record_counters(self, store_state: StoreState) -> None:
        """Add the records that were read since the previous call. The first call only sets the baseline."""
        counters = store_state.shards[0]
        for kind in EVENT_CLASSES:
            current = _InputState(
                accepted_count=int(counters.get(f"accepted:{kind}", 0)),
                rejected_count=int(counters.get(f"rejected:{kind}", 0)),
                update_time=self._clock.get_monotonic_seconds(),
            )
            previous = self._states.setdefault(kind, current)
            accepted_count = current.accepted_count - previous.accepted_count
            rejected_count = current.rejected_count - previous.rejected_count
            if not (accepted_count or rejected_count):
                continue
            if accepted_count >= 0 and rejected_count >= 0:  # otherwise the store was emptied or restored
                record_count = accepted_count + rejected_count
                decay = DECAY_PER_RECORD**record_count
                current.rejected_share = (
                    decay * previous.rejected_share + (1 - decay) * rejected_count / record_count
                )
            self._states[kind] = current

    def describe_rejections(self) -> list[str]:
        """Return a message for each kind of event whose latest records were mostly rejected."""
        cutoff_time = self._clock.get_monotonic_seconds() - REPORT_SECONDS
        return [
            f"most of the latest records of {kind} were rejected: the dead letters give the cause"
            for kind, state in self._states.items()
            if state.rejected_share > MAX_REJECTED_SHARE and state.update_time > cutoff_time
        ]
