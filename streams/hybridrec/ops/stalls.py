"""Detecting offsets that should advance and do not: a checkpoint, a last stable offset or a cursor."""

from collections.abc import Hashable, Iterable, Mapping

from aiokafka import TopicPartition

from hybridrec.ops.lag import PartitionLag
from hybridrec.runtime.clock import Clock
from hybridrec.settings import InputKind, Settings

INGEST_STALL_SECONDS = 60
PUBLISH_STALL_SECONDS = 90  # a publisher may hold lists for 60 s after a backlog
MODEL_LOAD_SECONDS = 120  # the first load also compiles the kernels
OUTPUT_TRANSACTION_SECONDS = 60  # Kafka aborts a publisher's transaction after 20 s, and checks every 10 s
INPUT_TRANSACTION_SECONDS = 16 * 60  # by default, Kafka lets any producer's transaction last 15 minutes


def describe_unread_topic(topic: str) -> str:
    """Return the message for an input `topic` whose records are not being read."""
    return f"ingest has stopped on {topic}: records have been unread for over {INGEST_STALL_SECONDS} seconds"


class _OffsetAges[Key: Hashable]:
    """For how long each of some offsets has had its value."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._first_seen_times: dict[tuple[Key, int], float] = {}
        self._update_time = 0.0

    def update_offsets(self, offsets: Mapping[Key, int]) -> None:
        """Track exactly `offsets` from now on."""
        now = self._clock.get_monotonic_seconds()
        self._first_seen_times = {entry: self._first_seen_times.get(entry, now) for entry in offsets.items()}
        self._update_time = now

    def list_ages(self) -> list[tuple[Key, int, float]]:
        """Return each key, its offset, and for how many seconds the updates have shown that offset."""
        return [(*entry, self._update_time - since) for entry, since in self._first_seen_times.items()]


class StallDetector:
    """Takes one worker's periodic observations, and tells which partitions make no progress.

    Attributes:
        output_topics: The topics that the publishers write in transactions.
    """

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.output_topics = [settings.topic("recommendations"), settings.topic("cold-start")]
        self._checkpoints = _OffsetAges[tuple[InputKind, TopicPartition]](clock)
        self._stable_offsets = _OffsetAges[TopicPartition](clock)
        self._publisher_cursors = _OffsetAges[int](clock)
        self._served_version = _OffsetAges[None](clock)

    def record_lags(self, lags: Iterable[PartitionLag]) -> None:
        """Record how far each input partition has been read."""
        self._checkpoints.update_offsets(
            {(lag.kind, lag.partition): lag.next_offset for lag in lags if lag.unread_count}
        )

    def record_stable_offsets(
        self, stable_offsets: Mapping[TopicPartition, int], high_watermarks: Mapping[TopicPartition, int]
    ) -> None:
        """Record the last stable offset of each partition, and its high watermark from just before."""
        self._stable_offsets.update_offsets(
            {
                partition: offset
                for partition, offset in stable_offsets.items()
                if offset < high_watermarks[partition]
            }
        )

    def record_pending_cursors(self, cursors: Mapping[int, int]) -> None:
        """Record the publisher's cursor in each shard whose pending lists it should be publishing."""
        self._publisher_cursors.update_offsets(cursors)

    def record_model_versions(self, served_version: int, active_version: int) -> None:
        """Record the model that this worker serves, and the one that the store says it should."""
        self._served_version.update_offsets(
            {} if served_version == active_version else {None: served_version}
        )

    def find_unread_topics(self) -> set[str]:
        """Return the topics with a partition whose unread records have waited for INGEST_STALL_SECONDS."""
        return {
            partition.topic
            for (_, partition), _, age in self._checkpoints.list_ages()
            if age >= INGEST_STALL_SECONDS
        }

    def find_stuck_partitions(self) -> dict[TopicPartition, int]:
        """Return the last stable offset of each partition where a transaction is open beyond its timeout."""
        stuck_offsets = {}
        for partition, offset, age in self._stable_offsets.list_ages():
            is_output = partition.topic in self.output_topics
            if age >= (OUTPUT_TRANSACTION_SECONDS if is_output else INPUT_TRANSACTION_SECONDS):
                stuck_offsets[partition] = offset
        return stuck_offsets

    def describe_stalls(self) -> list[str]:
        """Return a message for each unread topic, stuck partition, stalled publisher and unloaded model."""
        messages = [describe_unread_topic(topic) for topic in sorted(self.find_unread_topics())]
        if any(age >= PUBLISH_STALL_SECONDS for _, _, age in self._publisher_cursors.list_ages()):
            messages.append(
                f"publishing has stopped: lists have been pending for over {PUBLISH_STALL_SECONDS} seconds"
            )
        if any(age >= MODEL_LOAD_SECONDS for _, _, age in self._served_version.list_ages()):
            messages.append("a worker cannot load the model in use: see its log, or run `hybridrec train`")
        for (topic, partition), offset in self.find_stuck_partitions().items():
            messages.append(
                f"{topic}, partition {partition}: read_committed consumers are held at offset {offset} by a "
                "hanging transaction"
            )
        return messages
