"""Offset gaps: checking that Kafka still has every record after the store's checkpoints."""

from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition

from hybridrec.domain.events import EVENT_CLASSES
from hybridrec.errors import Problem
from hybridrec.runtime import kafka
from hybridrec.settings import InputKind, Settings
from hybridrec.store.connection import Store
from hybridrec.store.offsets import (
    Checkpoint,
    PartitionCheckpoints,
    compute_checksum,
    overwrite_checkpoints,
    read_checkpoints,
)

RECREATED_TOPIC = "the topic is not the one that was read before"


class GapError(Problem):
    """Ingest has stopped at the `gap` of `partition`."""

    def __init__(self, partition: TopicPartition, gap: str) -> None:
        remedy = "To go on with what Kafka has now, run `hybridrec accept-gap`"
        super().__init__(f"{describe_gap(partition, gap)}. {remedy}")
        self.recreated_topic: str | None = partition.topic if gap == RECREATED_TOPIC else None


class OffsetCheck(NamedTuple):
    """One partition's checkpoints, compared with Kafka."""

    low_watermark: int
    committed_offset: int  # beyond the checkpoints if the store has lost data
    gap: str | None  # why reading on would lose or misread events


def describe_gap(partition: TopicPartition, gap: str) -> str:
    """Return the message for the `gap` of `partition`."""
    return f"{partition.topic}, partition {partition.partition}: {gap}"


async def check_offsets(
    settings: Settings, kind: InputKind, checkpoints: PartitionCheckpoints
) -> dict[TopicPartition, OffsetCheck]:
    """Compare the `checkpoints` of partitions read for `kind` with Kafka's watermarks and records."""
    checks: dict[TopicPartition, OffsetCheck] = {}
    if not checkpoints:
        return checks
    partitions = list(checkpoints)
    async with kafka.open_consumer(settings, group_id=settings.get_group_id(kind)) as consumer:
        low_watermarks = await kafka.await_with_timeout(consumer.beginning_offsets(partitions), consumer)
        high_watermarks = await kafka.await_with_timeout(consumer.end_offsets(partitions), consumer)
        for partition, shard_checkpoints in checkpoints.items():
            low_watermark = low_watermarks[partition]
            group_offset = await kafka.await_with_timeout(consumer.committed(partition), consumer) or 0
            committed_offset = min(group_offset, high_watermarks[partition])
            next_offset = min(shard_checkpoints).next_offset
            furthest = max(shard_checkpoints)
            # Only a source topic that was never read may start at any offset.
            needs_all_records = next_offset or committed_offset or partition.topic == settings.topic(kind)
            gap = None
            if furthest.next_offset > high_watermarks[partition]:
                gap = RECREATED_TOPIC
            elif needs_all_records and next_offset < low_watermark:
                gap = f"{low_watermark - next_offset:,} records expired unread"
                if committed_offset > next_offset:
                    gap += " by this store, which has lost data: restore a backup"
            elif furthest.last_offset >= low_watermark and await _has_other_record(
                consumer, partition, furthest
            ):
                gap = RECREATED_TOPIC
            checks[partition] = OffsetCheck(low_watermark, committed_offset, gap)
    return checks


async def accept_gaps(store: Store) -> list[str]:
    """Move the checkpoints past every gap, and return the description of each."""
    settings = store.settings
    descriptions = []
    async with kafka.open_admin(settings) as admin:
        for kind in EVENT_CLASSES:
            partitions = await kafka.list_partitions(admin, settings.get_input_topics(kind))
            checkpoints = await read_checkpoints(store, kind, partitions)
            for partition, check in (await check_offsets(settings, kind, checkpoints)).items():
                if not check.gap:
                    continue
                earliest = Checkpoint(check.low_watermark)
                moved_checkpoints = [
                    earliest if check.gap == RECREATED_TOPIC else max(checkpoint, earliest)
                    for checkpoint in checkpoints[partition]
                ]
                await overwrite_checkpoints(store, kind, partition, moved_checkpoints)
                descriptions.append(describe_gap(partition, check.gap))
    return descriptions


async def _has_other_record(
    consumer: AIOKafkaConsumer, partition: TopicPartition, checkpoint: Checkpoint
) -> bool:
    """Return whether the record at the `checkpoint`'s last offset differs from the one that was read.

    A record that compaction has removed proves nothing, and gives False.
    """
    offset = checkpoint.last_offset
    records = await kafka.fetch_record_range(consumer, partition, offset, offset + 1)
    return any(compute_checksum(record) != checkpoint.last_checksum for record in records)
