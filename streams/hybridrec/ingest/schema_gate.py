"""Pausing only the partition whose next record needs a schema, while the schema is fetched.

A slow, absent or refusing registry thus delays no other topic, and loses nothing: the records stay in Kafka.
"""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import override

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from hybridrec.domain.sources import RecordReader
from hybridrec.errors import Problem
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import report_error

MAX_LOOKAHEAD_RECORDS = 100  # whose schemas are fetched in one pause


class SchemaGate(AbstractAsyncContextManager["SchemaGate"]):
    """Lets through the fetched records that `reader` can decode without I/O. Exiting cancels its fetches."""

    def __init__(self, consumer: AIOKafkaConsumer, reader: RecordReader, scheduler: Scheduler) -> None:
        self._consumer = consumer
        self._reader = reader
        self._scheduler = scheduler
        self._tasks: dict[TopicPartition, asyncio.Task[None]] = {}

    @override
    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def remove_unresolved(self, records_by_partition: dict[TopicPartition, list[ConsumerRecord]]) -> None:
        """Remove each partition's records from the first whose schema is not resolved, in place.

        The consumer seeks back to that record, and the partition is paused until its schema is resolved.
        """
        for partition, records in records_by_partition.items():
            index = self._reader.find_first_unresolved(partition.topic, records)
            if index is None:
                continue
            self._consumer.seek(partition, records[index].offset)
            self._consumer.pause(partition)
            if partition not in self._tasks or self._tasks[partition].done():
                job = self._fetch_and_resume(partition, records[index : index + MAX_LOOKAHEAD_RECORDS])
                self._tasks[partition] = asyncio.create_task(job)
            del records[index:]

    async def _fetch_and_resume(self, partition: TopicPartition, records: list[ConsumerRecord]) -> None:
        """Retry until the schemas of `records` are resolved or `partition` is revoked, and report why."""
        try:
            while partition in self._consumer.assignment():
                try:
                    return await self._reader.fetch_schemas(partition.topic, records)
                except Problem as problem:
                    report_error(f"{partition.topic} is paused: {problem}")
                await self._scheduler.wait_before_retry()
        finally:
            if partition in self._consumer.assignment():
                self._consumer.resume(partition)
