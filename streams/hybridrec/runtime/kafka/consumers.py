"""Consumers, and reading hybridrec's topics."""

import asyncio
import math
import re
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

from hybridrec.runtime.kafka.connections import await_with_timeout, build_client_options, open_client
from hybridrec.settings import OutputKind, Settings

POLL_TIMEOUT_MS = 100  # a position also advances without records, over markers and aborted transactions
FOLLOWER_METADATA_AGE_MS = 3000  # how soon a follower of a topic notices that a frozen broker was replaced


def _contains_abort_marker(_: PartitionRecords, control_batch: Any) -> bool:
    """Return whether `control_batch` aborts a transaction. Compaction may have left it empty."""
    record = next(control_batch, None)
    return record is not None and bool(ControlRecord.parse(record.key) == ABORT_MARKER)


# aiokafka's own method raises at an empty control batch, where Java's consumer reads on.
PartitionRecords._contains_abort_marker = _contains_abort_marker


def open_consumer(
    settings: Settings, *topics: str, **options: Any
) -> AbstractAsyncContextManager[AIOKafkaConsumer]:
    """Open a consumer of `topics` that commits no offset by itself, and by default reads committed records.

    `options` are further arguments of `AIOKafkaConsumer`.
    """
    defaults = {"isolation_level": "read_committed", "enable_auto_commit": False}
    consumer = AIOKafkaConsumer(*topics, **build_client_options(settings), **defaults | options)

    def list_tasks() -> list[asyncio.Task[Any] | None]:
        task_names = (
            "_coordination_task",
            "_heartbeat_task",
            "_commit_refresh_task",
            "_reset_committed_task",
        )
        tasks = [getattr(consumer._coordinator, name, None) for name in task_names]
        if fetcher := consumer._fetcher:
            tasks += [fetcher._fetch_task, *fetcher._pending_tasks]
        return tasks

    return open_client(settings, consumer, consumer.stop, list_tasks)


def build_topic_pattern(topics: Iterable[str]) -> str:
    """Return a pattern that matches exactly `topics`. It may be subscribed to before they exist."""
    return f"^({'|'.join(map(re.escape, topics))})$"


async def follow_topic(
    settings: Settings,
    kind: OutputKind,
    *,
    from_end: bool = False,
    idle_timeout_seconds: float | None = None,
    stop_at_end: bool = False,
) -> AsyncGenerator[list[ConsumerRecord]]:
    """Yield batches of records from the topic of `kind` as they arrive.

    Args:
        from_end: Skip the records that the topic already holds.
        idle_timeout_seconds: Stop once no record has arrived for this long.
        stop_at_end: Stop at the end offsets that the topic has when this starts.
    """
    max_idle_seconds = math.inf if idle_timeout_seconds is None else idle_timeout_seconds
    async with open_consumer(
        settings,
        settings.topic(kind),
        auto_offset_reset="latest" if from_end else "earliest",
        metadata_max_age_ms=FOLLOWER_METADATA_AGE_MS,
    ) as consumer:
        end_offsets = {}
        if stop_at_end:
            end_offsets = await await_with_timeout(
                consumer.end_offsets(list(consumer.assignment())), consumer
            )

        async def has_reached_end() -> bool:
            return all([await consumer.position(partition) >= end for partition, end in end_offsets.items()])

        idle_since = time.monotonic()
        while not (stop_at_end and await has_reached_end()):
            if records_by_partition := await consumer.getmany(timeout_ms=POLL_TIMEOUT_MS):
                yield [record for records in records_by_partition.values() for record in records]
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since >= max_idle_seconds:
                return


async def fetch_record_range(
    consumer: AIOKafkaConsumer, partition: TopicPartition, start_offset: int, end_offset: int
) -> list[ConsumerRecord]:
    """Return the records of `partition` from `start_offset` up to `end_offset`, which it must have reached.

    This replaces the assignment of `consumer`.
    """
    consumer.assign([partition])
    consumer.seek(partition, start_offset)
    records: list[ConsumerRecord] = []

    async def fetch_records() -> None:
        while (position := await consumer.position(partition)) < end_offset:
            fetched = await consumer.getmany(timeout_ms=POLL_TIMEOUT_MS, max_records=end_offset - position)
            records.extend(record for record in fetched.get(partition, ()) if record.offset < end_offset)

    await await_with_timeout(fetch_records(), consumer)
    return records


async def fetch_latest_records(
    settings: Settings, partitions: list[TopicPartition], count: int
) -> list[ConsumerRecord]:
    """Return the records at the last `count` offsets of each of `partitions`."""
    records = []
    async with open_consumer(settings, fetch_max_wait_ms=0) as consumer:
        start_offsets = await await_with_timeout(consumer.beginning_offsets(partitions), consumer)
        end_offsets = await await_with_timeout(consumer.end_offsets(partitions), consumer)
        for partition in partitions:
            start_offset = max(start_offsets[partition], end_offsets[partition] - count)
            records += await fetch_record_range(consumer, partition, start_offset, end_offsets[partition])
    return records
