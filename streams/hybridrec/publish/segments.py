"""Keeping the compacted topics' segments rolling, so that an erased user's records leave a quiet topic.

Kafka never compacts a partition's active segment, and only an append rolls it. The tombstone itself goes in a
later compaction, which needs another append. A transaction marker is an append that no consumer sees.
"""

from hybridrec.publish.session import PublisherSession
from hybridrec.runtime.clock import Clock
from hybridrec.store.state import StoreState

MIN_MARKER_INTERVAL_SECONDS = 2
MAX_MARKER_INTERVAL_SECONDS = 6 * 3600


class SegmentRoller:
    """Writes markers at intervals that double, starting again with each session and after each erasure."""

    def __init__(self, session: PublisherSession, clock: Clock) -> None:
        self._session = session
        self._clock = clock
        self._erasure_count = 0
        self._interval_seconds = MIN_MARKER_INTERVAL_SECONDS
        self._last_write_time = clock.get_monotonic_seconds()

    async def write_due_markers(self, store_state: StoreState, shards: list[int]) -> None:
        """Write a marker to every partition if one is due, and if `shards` includes the first shard."""
        erasure_count = store_state.sum_counter("erasures")
        if erasure_count != self._erasure_count:
            self._erasure_count = erasure_count
            self._interval_seconds = MIN_MARKER_INTERVAL_SECONDS
        now = self._clock.get_monotonic_seconds()
        if 0 in shards and now >= self._last_write_time + self._interval_seconds:
            await self._session.write_markers(["recommendations", "cold-start"])
            self._last_write_time = now
            self._interval_seconds = min(2 * self._interval_seconds, MAX_MARKER_INTERVAL_SECONDS)
