"""When transaction markers are written to the compacted topics."""

from itertools import pairwise

from hybridrec.publish.segments import MAX_MARKER_INTERVAL_SECONDS, SegmentRoller
from hybridrec.store.state import StoreState
from simulated_clock import SimulatedClock


class RecordingSession:
    def __init__(self, clock):
        self.clock = clock
        self.write_times = []

    async def write_markers(self, _kinds):
        self.write_times.append(self.clock.seconds)


async def record_write_times(duration_seconds, shards, erasure_time):
    """Run a round every two seconds, and return the times of the markers."""
    clock = SimulatedClock(0)
    session = RecordingSession(clock)
    roller = SegmentRoller(session, clock)
    while clock.seconds < duration_seconds:
        store_state = StoreState([{"erasures": str(int(clock.seconds >= erasure_time))}], meta={})
        await roller.write_due_markers(store_state, shards)
        await clock.sleep_for(2)
    return session.write_times


async def test_intervals_double_and_start_again_after_an_erasure():
    assert await record_write_times(64, [0], erasure_time=40) == [2, 6, 14, 30, 40, 44, 52]


async def test_intervals_are_capped():
    times = await record_write_times(5 * MAX_MARKER_INTERVAL_SECONDS, [0], erasure_time=0)
    assert [end - start for start, end in pairwise(times)][-2:] == [MAX_MARKER_INTERVAL_SECONDS] * 2


async def test_only_the_owner_of_the_first_shard_writes():
    assert await record_write_times(64, [1], erasure_time=40) == []
