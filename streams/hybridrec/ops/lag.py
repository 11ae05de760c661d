"""Consumer lag: the store's checkpoints against the offsets that Kafka holds."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition

from hybridrec.domain.events import EVENT_CLASSES
from hybridrec.runtime import kafka
from hybridrec.settings import InputKind, Settings
from hybridrec.store.offsets import Checkpoint, parse_checkpoints

type CheckpointHashes = Sequence[Mapping[str, str]]  # as `read_checkpoint_hashes` returns them


class Watermarks(NamedTuple):
    """The half-open range of offsets that a consumer can read from a partition."""

    low: int
    high: int


class PartitionLag(NamedTuple):
    """How far a partition has been read for events of `kind`."""

    kind: InputKind
    partition: TopicPartition
    next_offset: int
    unread_count: int  # of the offsets that some shard has not read


def list_input_topics(settings: Settings) -> list[str]:
    """Return every topic that is ingested."""
    return [topic for kind in EVENT_CLASSES for topic in settings.get_input_topics(kind)]


async def fetch_watermarks(
    consumer: AIOKafkaConsumer, partitions: list[TopicPartition]
) -> dict[TopicPartition, Watermarks]:
    """Return the watermarks of `partitions`, at the isolation level of `consumer`."""
    low_offsets = await kafka.await_with_timeout(consumer.beginning_offsets(partitions), consumer)
    high_offsets = await kafka.await_with_timeout(consumer.end_offsets(partitions), consumer)
    return {
        partition: Watermarks(low_offsets[partition], high_offsets[partition]) for partition in partitions
    }


def find_recreated_topics(
    settings: Settings, earlier_hashes: CheckpointHashes, watermarks: Mapping[TopicPartition, Watermarks]
) -> set[str]:
    """Return the topics that end before a checkpoint. `earlier_hashes` were read before `watermarks`."""
    return {
        partition.topic
        for _, partition, checkpoints in _iterate_checkpoints(settings, earlier_hashes, watermarks)
        if checkpoints and max(checkpoints).next_offset > watermarks[partition].high
    }


def compute_lags(
    settings: Settings,
    checkpoint_hashes: CheckpointHashes,
    watermarks: Mapping[TopicPartition, Watermarks],
    recreated_topics: Collection[str],
) -> list[PartitionLag]:
    """Return the lag of each input partition, once for each kind. All of a recreated topic is unread."""
    lags = []
    for kind, partition, checkpoints in _iterate_checkpoints(settings, checkpoint_hashes, watermarks):
        low, high = watermarks[partition]
        next_offset = 0 if partition.topic in recreated_topics else min(checkpoints).next_offset
        lags.append(PartitionLag(kind, partition, next_offset, max(high - max(next_offset, low), 0)))
    return lags


def describe_recreated_topic(topic: str) -> str:
    """Return the message for an input `topic` that was recreated."""
    return f"ingest has stopped on {topic}, which was recreated: run `hybridrec accept-gap`"


def describe_unreadable_topics(
    settings: Settings, partitions: Iterable[TopicPartition], recreated_topics: Iterable[str]
) -> list[str]:
    """Return a message for each of `recreated_topics`, and for each source topic not among `partitions`."""
    missing_topics = {source.topic for source in settings.sources}
    missing_topics -= {partition.topic for partition in partitions}
    return [
        *map(describe_recreated_topic, sorted(recreated_topics)),
        *(
            f"the topic {topic} does not exist, or this user may not describe it"
            for topic in sorted(missing_topics)
        ),
    ]


def _iterate_checkpoints(
    settings: Settings, checkpoint_hashes: CheckpointHashes, partitions: Collection[TopicPartition]
) -> Iterator[tuple[InputKind, TopicPartition, list[Checkpoint]]]:
    """Yield each kind with each of `partitions` that is read for it, and every shard's checkpoint."""
    for kind in EVENT_CLASSES:
        topics = settings.get_input_topics(kind)
        for partition in partitions:
            if partition.topic in topics:
                yield kind, partition, parse_checkpoints(checkpoint_hashes, kind, partition)
