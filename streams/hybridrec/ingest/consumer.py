"""The batch consumer, which reads Kafka from the store's offset checkpoints.

Faust's own consumer acknowledges an event whether or not its agent succeeded, and handles one at a time.
Here only the checkpoints in Redis say what has been read. Offsets are committed to Kafka too, for lag
monitors and to expose a store that has lost data, but reading never resumes from them.
"""

import asyncio
import math
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition, errors

from hybridrec.ingest.decoder import BatchDecoder
from hybridrec.ingest.gaps import GapError, check_offsets
from hybridrec.ingest.schema_gate import SchemaGate
from hybridrec.runtime import kafka
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import clear_problem, record_heartbeat
from hybridrec.settings import InputKind
from hybridrec.store import coordination
from hybridrec.store.connection import Store
from hybridrec.store.offsets import Checkpoint, PartitionCheckpoints, compute_checksum, read_checkpoints
from hybridrec.store.writer import PartitionBatch

MAX_BATCH_RECORDS = 16_000
MAX_FETCH_RECORDS = 2_000  # unpacked without yielding to the event loop
BACKLOG_THRESHOLD_RECORDS = 5_000  # unread records above which the publisher and the trainer wait
VERIFY_INTERVAL_SECONDS = 2
IDLE_FETCH_TIMEOUT_MS = 1000
MAX_LIVE_DELAY_SECONDS = 3  # a fetch is live if every earlier record had been read this recently
# The consumer has no valid position, as after a rebalance: seek to the checkpoints again.
POSITION_ERRORS = (errors.NoOffsetForPartitionError, errors.OffsetOutOfRangeError, errors.IllegalStateError)

# Takes batches and whether they are live. Returns the coroutine that writes them, whose result is whether
# the checkpoints were as expected.
type PrepareWrite = Callable[[list[PartitionBatch], bool], Awaitable[Coroutine[Any, Any, bool]]]


class BatchConsumer:
    """Consumes the topics of one kind of event. It decodes each batch while the previous one is written."""

    def __init__(
        self, kind: InputKind, store: Store, scheduler: Scheduler, prepare_write: PrepareWrite
    ) -> None:
        self._kind = kind
        self._store = store
        self._scheduler = scheduler
        self._prepare_write = prepare_write
        self._decoder = BatchDecoder(kind, store)
        self._checkpoints: PartitionCheckpoints = {}  # expected once the write in flight is applied
        self._fetch_offsets: dict[TopicPartition, int] = {}
        self._committed_offsets: dict[TopicPartition, int] = {}  # never decrease, so they expose lost data
        self._unread_count = 0  # records, at the latest fetch
        self._verified_time = 0.0
        self._consumer_id = uuid.uuid4().hex
        self._has_backlog = False
        self._is_backlog_flag_set = False

    async def consume_batches(self) -> None:
        """Consume until cancelled. Raise `Problem` at an offset gap, or if a server fails."""
        settings = self._store.settings
        async with kafka.open_consumer(
            settings,
            group_id=settings.get_group_id(self._kind),
            auto_offset_reset="none",  # skipping to another offset would silently lose events
            session_timeout_ms=6000,
            heartbeat_interval_ms=1000,
            metadata_max_age_ms=10_000,
            consumer_timeout_ms=IDLE_FETCH_TIMEOUT_MS,
        ) as consumer:
            consumer.subscribe(pattern=kafka.build_topic_pattern(settings.get_input_topics(self._kind)))
            async with SchemaGate(consumer, self._decoder.reader, self._scheduler) as schema_gate:
                while True:
                    with suppress(*POSITION_ERRORS):
                        await self._seek_to_checkpoints(consumer)
                        await self._consume_while_valid(consumer, schema_gate)

    async def _seek_to_checkpoints(self, consumer: AIOKafkaConsumer) -> None:
        """Seek each assigned partition to the lowest of its shards' checkpoints, or raise at a gap."""
        await self._store.verify_format()
        self._checkpoints = await read_checkpoints(self._store, self._kind, list(consumer.assignment()))
        checks = await check_offsets(self._store.settings, self._kind, self._checkpoints)
        self._committed_offsets = {partition: check.committed_offset for partition, check in checks.items()}
        await self._set_flag_if_rebuilding()
        for partition, check in checks.items():
            if check.gap:
                raise GapError(partition, check.gap)
        if checks:
            clear_problem()
        self._fetch_offsets = {
            partition: min(checkpoints).next_offset or checks[partition].low_watermark
            for partition, checkpoints in self._checkpoints.items()
        }
        for partition in consumer.assignment() & self._fetch_offsets.keys():
            consumer.seek(partition, self._fetch_offsets[partition])

    async def _consume_while_valid(self, consumer: AIOKafkaConsumer, schema_gate: SchemaGate) -> None:
        """Fetch, decode and write batches until the assignment or a checkpoint is not as expected."""
        assignment = consumer.assignment()
        self._verified_time = self._scheduler.clock.get_monotonic_seconds()
        write: asyncio.Task[bool] | None = None
        caught_up_time = -math.inf
        try:
            while True:
                record_heartbeat()
                records = await self._fetch_records(consumer, 0 if write else IDLE_FETCH_TIMEOUT_MS)
                is_same_assignment = consumer.assignment() is assignment
                if is_same_assignment:
                    schema_gate.remove_unresolved(records)
                batches = await self._decode_batches(consumer, records) if is_same_assignment else None
                if (write and not await write) or batches is None:
                    return
                write = None
                if consumer.assignment() is not assignment:  # a rebalance during the write
                    return
                now = self._scheduler.clock.get_monotonic_seconds()
                is_live = now - caught_up_time < MAX_LIVE_DELAY_SECONDS
                if self._is_caught_up(consumer):
                    caught_up_time = now
                if self._is_verification_due(batches) and not await self._verify_checkpoints(consumer):
                    return
                await self._update_backlog_flag()
                if batches:
                    write = asyncio.create_task(await self._prepare_write(batches, is_live))
                    self._checkpoints.update((batch.partition, batch.end_checkpoints) for batch in batches)
                    await self._scheduler.wait_between_batches(has_backlog=self._has_backlog)
        finally:
            if write:
                await asyncio.gather(write, return_exceptions=True)

    async def _fetch_records(
        self, consumer: AIOKafkaConsumer, timeout_ms: int
    ) -> dict[TopicPartition, list[ConsumerRecord]]:
        """Return up to MAX_BATCH_RECORDS records, after waiting up to `timeout_ms` for the first."""
        records_by_partition: dict[TopicPartition, list[ConsumerRecord]] = {}
        for _ in range(MAX_BATCH_RECORDS // MAX_FETCH_RECORDS):
            fetch = consumer.getmany(timeout_ms=timeout_ms, max_records=MAX_FETCH_RECORDS)
            fetched = await kafka.await_with_timeout(fetch, consumer)  # it waits out a rebalance
            for partition, records in fetched.items():
                records_by_partition.setdefault(partition, []).extend(records)
            if sum(map(len, fetched.values())) < MAX_FETCH_RECORDS:
                break
            timeout_ms = 0
            await self._scheduler.yield_to_requests()
        return records_by_partition

    async def _decode_batches(
        self, consumer: AIOKafkaConsumer, records_by_partition: dict[TopicPartition, list[ConsumerRecord]]
    ) -> list[PartitionBatch] | None:
        """Return a batch for each partition that has advanced, or None if one is not where expected.

        A partition advances without records over transaction markers and aborted records.
        """
        end_offsets = {partition: await consumer.position(partition) for partition in consumer.assignment()}
        if not end_offsets.keys() == self._checkpoints.keys() == consumer.assignment():
            return None
        batches = []
        self._unread_count = 0
        for partition, end_offset in end_offsets.items():
            start_offset = self._fetch_offsets[partition]
            records = records_by_partition.get(partition, [])
            if end_offset == start_offset:
                continue
            if end_offset < start_offset or (records and records[0].offset < start_offset):
                return None
            if records:
                end_checkpoint = Checkpoint(end_offset, records[-1].offset, compute_checksum(records[-1]))
            else:
                end_checkpoint = min(self._checkpoints[partition])._replace(next_offset=end_offset)
            batches.append(PartitionBatch(partition, self._checkpoints[partition], end_checkpoint))
            self._fetch_offsets[partition] = end_offset
            self._unread_count += (consumer.highwater(partition) or end_offset) - start_offset
        for batch in batches:
            await self._decoder.fill_batch(batch, records_by_partition.get(batch.partition, []))
        return batches

    def _is_caught_up(self, consumer: AIOKafkaConsumer) -> bool:
        """Return whether every assigned partition has been fetched to its end, as of the latest response."""
        return bool(self._fetch_offsets) and all(
            (end_offset := consumer.last_stable_offset(partition)) is not None and offset >= end_offset
            for partition, offset in self._fetch_offsets.items()
        )

    async def _update_backlog_flag(self) -> None:
        """Set the flag while there is a backlog, and clear it once the backlog's last batch is written."""
        had_backlog = self._has_backlog
        self._has_backlog = self._unread_count > BACKLOG_THRESHOLD_RECORDS
        is_last_batch = had_backlog and self._unread_count > 0
        if self._has_backlog or is_last_batch:
            await coordination.set_backlog_flag(self._store, self._consumer_id)
            self._is_backlog_flag_set = True
        elif self._is_backlog_flag_set:
            await coordination.clear_backlog_flag(self._store, self._consumer_id)
            self._is_backlog_flag_set = False

    def _is_verification_due(self, batches: list[PartitionBatch]) -> bool:
        """Return True every VERIFY_INTERVAL_SECONDS, and before a partition's first batch.

        Without a checkpoint to compare, a first batch could not tell that the store had been emptied.
        """
        elapsed_seconds = self._scheduler.clock.get_monotonic_seconds() - self._verified_time
        has_first_batch = any(not min(batch.start_checkpoints).next_offset for batch in batches)
        return elapsed_seconds > VERIFY_INTERVAL_SECONDS or has_first_batch

    async def _verify_checkpoints(self, consumer: AIOKafkaConsumer) -> bool:
        """Return whether Redis holds the expected checkpoints, which it does not after a rollback.

        It also raises if Kafka is unreachable, waits while a backup pauses ingest, and commits offsets.
        """
        self._verified_time = self._scheduler.clock.get_monotonic_seconds()
        partitions = list(self._checkpoints)
        if partitions:
            await kafka.await_with_timeout(consumer.end_offsets(partitions), consumer)
        await self._scheduler.wait_until(self._is_unpaused)
        await self._set_flag_if_rebuilding()
        offsets = {
            partition: max(min(checkpoints).next_offset, self._committed_offsets[partition])
            for partition, checkpoints in self._checkpoints.items()
        }
        if offsets != self._committed_offsets:
            with suppress(errors.KafkaError):
                await kafka.await_with_timeout(consumer.commit(offsets), consumer)
                self._committed_offsets = offsets
        return self._checkpoints == await read_checkpoints(self._store, self._kind, partitions)

    async def _is_unpaused(self) -> bool:
        return not (await coordination.read_flags(self._store)).is_paused

    async def _set_flag_if_rebuilding(self) -> None:
        """Hold back lists and models while an emptied, rolled-back or restored store catches up."""
        if any(
            min(checkpoints).next_offset < self._committed_offsets[partition]
            for partition, checkpoints in self._checkpoints.items()
        ):
            await coordination.set_rebuilding_flag(self._store)
