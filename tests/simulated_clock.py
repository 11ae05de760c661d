"""A clock for unit tests, which advances only when it is told to or slept on."""

from hybridrec.runtime.clock import Clock


class SimulatedClock(Clock):
    def __init__(self, seconds=1000.0):
        self.seconds = seconds

    def get_monotonic_seconds(self):
        return self.seconds

    def get_epoch_seconds(self):
        return self.seconds

    async def sleep_for(self, seconds):
        self.seconds += seconds
