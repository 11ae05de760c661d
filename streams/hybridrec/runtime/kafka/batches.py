"""Writing records in batches that fit their topic's `max.message.bytes`.

The limit is read from the topic where the ACLs allow that, and is otherwise inferred from refused batches.
"""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer, errors
from aiokafka.producer.message_accumulator import BatchBuilder

from hybridrec.runtime.kafka.admin import fetch_topic_configs
from hybridrec.runtime.kafka.connections import await_with_timeout, build_client_options, open_client
from hybridrec.settings import Settings

MAX_BATCH_BYTES = 2**18
MAX_RECORD_OVERHEAD_BYTES = 80  # the header of a batch, and the fields around a single record's key and value
LIMIT_LIFETIME_SECONDS = 300  # after this, a limit that an operator has raised is noticed
SIZE_ERRORS = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)
# A refused batch leaves a gap in its producer's sequence numbers, so that every later one is refused too.
SEQUENCE_ERRORS = (errors.OutOfOrderSequenceNumber, errors.UnknownProducerId)

type Record = tuple[bytes | None, bytes | None]  # a key and a value


@dataclass
class SizeLimit:
    """What is known of one topic's `max.message.bytes`.

    Attributes:
        batch_bytes: The size up to which batches are filled.
        payload_bytes: A record whose key and value are longer than this, together, would be refused.
    """

    batch_bytes: int = MAX_BATCH_BYTES
    payload_bytes: float = math.inf
    expiry_time: float = field(default_factory=lambda: time.monotonic() + LIMIT_LIFETIME_SECONDS)

    def is_exceeded_by(self, record: Record) -> bool:
        """Return whether the topic would refuse `record` even in a batch of its own."""
        return _count_payload_bytes(record) > self.payload_bytes


class WriteResult(NamedTuple):
    """The records that were certainly not written, in order, and the refusal that stopped them."""

    refused_records: Sequence[Record] = ()
    refusal: Exception | None = None


_size_limits: dict[tuple[str, str], SizeLimit] = {}  # by the `kafka` setting and the topic


def open_idempotent_producer(
    settings: Settings, **options: Any
) -> AbstractAsyncContextManager[AIOKafkaProducer]:
    """Open an aiokafka producer. `options` are further arguments of `AIOKafkaProducer`."""
    producer = AIOKafkaProducer(
        **build_client_options(settings), enable_idempotence=True, retry_backoff_ms=20, **options
    )
    return open_client(settings, producer, producer.stop, lambda: [producer._sender.sender_task])


class TopicWriter:
    """Writes batches to one topic through one aiokafka producer."""

    def __init__(self, producer: AIOKafkaProducer, settings: Settings, topic: str) -> None:
        self._producer = producer
        self._topic = topic
        self._limit_key = (settings.kafka, topic)

    async def list_partitions(self) -> list[int]:
        """Return the topic's partition numbers, in order."""
        return sorted(await await_with_timeout(self._producer.partitions_for(self._topic), self._producer))

    async def get_limit(self) -> SizeLimit:
        """Return the topic's limit, which all producers of the process share. It is read when it expires."""
        limit = _size_limits.get(self._limit_key)
        return limit if limit and time.monotonic() < limit.expiry_time else await self.reset_limit()

    async def reset_limit(self) -> SizeLimit:
        """Discard what is known of the topic's limit, and return it as the topic's configuration gives it."""
        limit = SizeLimit()
        await self._apply_configured_limit(limit)
        _size_limits[self._limit_key] = limit
        return limit

    async def refresh_limit(self, limit: SizeLimit) -> SizeLimit:
        """Return the configured limit, which may have been raised; or `limit`, if the ACLs hide that."""
        configured_limit = SizeLimit()
        await self._apply_configured_limit(configured_limit)
        if configured_limit.payload_bytes <= limit.payload_bytes or math.isinf(
            configured_limit.payload_bytes
        ):
            return limit
        _size_limits[self._limit_key] = configured_limit
        return configured_limit

    async def write_partitions(self, records_by_partition: dict[int, Sequence[Record]]) -> WriteResult:
        """Write each partition's records in order, up to its first refused batch.

        After a refusal the producer must be replaced. Any other failure raises, with an unknown outcome.
        """
        limit = await self.get_limit()
        results = await asyncio.gather(
            *(self._write_partition(*entry, limit) for entry in records_by_partition.items()),
            return_exceptions=True,
        )
        refused_records: list[Record] = []
        refusal = None
        for result in results:
            if isinstance(result, BaseException):
                raise result
            refused_records += result.refused_records
            if result.refusal and not isinstance(refusal, SIZE_ERRORS):
                refusal = result.refusal
        if isinstance(refusal, SIZE_ERRORS):
            await self._apply_configured_limit(limit)
        return WriteResult(refused_records, refusal)

    async def _write_partition(
        self, partition: int, records: Sequence[Record], limit: SizeLimit
    ) -> WriteResult:
        """Send each batch once the previous one is acknowledged, so that none overtakes a refused one."""
        written_count = 0
        for batch in self._build_batches(records, limit.batch_bytes):
            try:
                await await_with_timeout(self._send_batch(batch, partition), self._producer)
            except SEQUENCE_ERRORS as error:
                return WriteResult(records[written_count:], error)
            except SIZE_ERRORS as error:
                limit.batch_bytes = min(limit.batch_bytes, batch.size() // 2)
                if batch.record_count() == 1:
                    refused_bytes = _count_payload_bytes(records[written_count])
                    limit.payload_bytes = min(limit.payload_bytes, refused_bytes - 1)
                return WriteResult(records[written_count:], error)
            written_count += batch.record_count()
        return WriteResult()

    async def _send_batch(self, batch: BatchBuilder, partition: int) -> None:
        delivery = await self._producer.send_batch(batch, self._topic, partition=partition)
        await delivery

    def _build_batches(self, records: Sequence[Record], batch_bytes: int) -> Iterator[BatchBuilder]:
        """Yield `records` in batches of at most `batch_bytes`. A larger record gets a batch of its own."""
        is_transactional = self._producer._txn_manager.transactional_id is not None
        batch = None
        for key, value in records:
            if batch is None or batch.append(key=key, value=value, timestamp=None) is None:
                if batch is not None:
                    yield batch
                batch = BatchBuilder(batch_bytes, compression_type=0, is_transactional=is_transactional)
                batch.append(key=key, value=value, timestamp=None)
        if batch is not None:
            yield batch

    async def _apply_configured_limit(self, limit: SizeLimit) -> None:
        """Lower `limit` to the topic's `max.message.bytes`, if the ACLs allow reading that."""
        config = (await fetch_topic_configs(self._producer, [self._topic])).get(self._topic)
        if config and (configured_bytes := config.values.get("max.message.bytes")):
            limit.batch_bytes = min(limit.batch_bytes, int(configured_bytes))
            limit.payload_bytes = min(limit.payload_bytes, int(configured_bytes) - MAX_RECORD_OVERHEAD_BYTES)


def _count_payload_bytes(record: Record) -> int:
    key, value = record
    return len(key or b"") + len(value or b"")
