"""The producer of events, dead letters and model records, which outlives any failure."""

import asyncio
import math
import random
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from itertools import repeat
from operator import itemgetter

from aiokafka import AIOKafkaProducer

from hybridrec.errors import Problem, RecordTooLargeError
from hybridrec.runtime.kafka.batches import (
    MAX_BATCH_BYTES,
    SEQUENCE_ERRORS,
    Record,
    SizeLimit,
    TopicWriter,
    open_idempotent_producer,
)
from hybridrec.runtime.kafka.errors import translate_kafka_errors
from hybridrec.runtime.kafka.topics import create_topics
from hybridrec.runtime.tasks import cancel_tasks
from hybridrec.settings import InputKind, OutputKind, Settings

MAX_SEQUENCE_ERRORS = 20  # in one call; each follows a refusal that a concurrent call has caused

# Takes a value that its topic would refuse. Returns a shorter one to write instead, or None to skip it.
type ShrinkValue = Callable[[bytes], bytes | None]


class _SharedClient:
    """One aiokafka producer, which connects in the background, and the count of calls that use it."""

    def __init__(self, settings: Settings) -> None:
        self.user_count = 0
        self._exit_stack = AsyncExitStack()
        self._connecting = asyncio.create_task(self._open_producer(settings))

    async def wait_until_connected(self) -> AIOKafkaProducer:
        return await asyncio.shield(self._connecting)

    async def close(self) -> None:
        await cancel_tasks([self._connecting])
        await self._exit_stack.aclose()

    async def _open_producer(self, settings: Settings) -> AIOKafkaProducer:
        await create_topics(settings)
        return await self._exit_stack.enter_async_context(open_idempotent_producer(settings))


class Producer:
    """An idempotent producer for concurrent calls. It connects, and creates the topics, on first use.

    An aiokafka producer never recovers from a refused batch, so the one inside is replaced after any failure.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: _SharedClient | None = None

    async def aclose(self) -> None:
        """Close the connections. A later call opens new ones."""
        client = self._client
        self._client = None
        if client and not client.user_count:
            await client.close()

    async def send_records(
        self,
        kind: InputKind | OutputKind,
        values: Iterable[bytes],
        shrink_value: ShrinkValue | None = None,
        *,
        is_ordered: bool = False,
    ) -> None:
        """Write `values` without keys to the topic of `kind`, and return once Kafka has acknowledged all.

        A batch that the topic refuses for its size is split, and no value is written twice. Consumers
        read items and tags in order, and purchases too if `is_ordered`.

        Raises:
            RecordTooLargeError: One value exceeds the topic's limit, and there is no `shrink_value`.
            Problem: Kafka is unreachable, or refuses for another reason. Some values may have been written.
        """
        topic = self._settings.topic(kind)
        records: Sequence[Record] = list(zip(repeat(None), values))
        total_count = len(records)
        sequence_error_count = 0
        is_first_attempt = True
        while records:
            async with self._acquire_client() as client:
                writer = TopicWriter(await client.wait_until_connected(), self._settings, topic)
                limit = await writer.get_limit()
                longest_value = max(_iterate_values(records), key=len, default=b"")
                longest_record = (None, longest_value)
                if is_first_attempt and limit.is_exceeded_by(longest_record):
                    limit = await writer.reset_limit()  # an operator may have raised it
                if limit.is_exceeded_by(longest_record):
                    if not shrink_value:
                        raise RecordTooLargeError(
                            f"a record of {len(longest_value):,} bytes exceeds the "
                            f"max.message.bytes of the topic {topic}; {total_count - len(records):,} of "
                            f"{total_count:,} records were sent"
                        )
                    records = _shrink_records(records, limit, shrink_value)
                partitions = await writer.list_partitions()
                # Updates of one item may share a millisecond, and only one partition then keeps their order.
                usable_partitions = partitions if kind == "purchases" and not is_ordered else partitions[:1]
                records, refusal = await writer.write_partitions(
                    _assign_partitions(records, usable_partitions)
                )
                if refusal:
                    self._discard_client(client)
                sequence_error_count += isinstance(refusal, SEQUENCE_ERRORS)
                if refusal and sequence_error_count >= MAX_SEQUENCE_ERRORS:
                    raise refusal
            is_first_attempt = False

    @asynccontextmanager
    async def _acquire_client(self) -> AsyncIterator[_SharedClient]:
        """Yield the current client, and retire it after a failure. Its last user closes a retired client."""
        client = self._client = self._client or _SharedClient(self._settings)
        client.user_count += 1
        try:
            with translate_kafka_errors(self._settings):
                yield client
        except RecordTooLargeError:
            raise
        except Problem:
            self._discard_client(client)
            raise
        finally:
            client.user_count -= 1
            if client is not self._client and not client.user_count:
                await client.close()

    def _discard_client(self, client: _SharedClient) -> None:
        if self._client is client:
            self._client = None


def open_producer(settings: Settings) -> AbstractAsyncContextManager[Producer]:
    """Return a `Producer` that is closed when the context exits."""
    return aclosing(Producer(settings))


def _iterate_values(records: Iterable[Record]) -> Iterator[bytes]:
    """Return the values of `records` that are not empty, without a Python call for each."""
    return filter(None, map(itemgetter(1), records))


def _shrink_records(records: Iterable[Record], limit: SizeLimit, shrink_value: ShrinkValue) -> list[Record]:
    """Return `records`, each shrunk until it is within `limit`, without those that cannot be."""
    shrunk_records: list[Record] = []
    for key, value in records:
        while value and limit.is_exceeded_by((key, value)):
            value = shrink_value(value)
        if value:
            shrunk_records.append((key, value))
    return shrunk_records


def _assign_partitions(records: Sequence[Record], partitions: list[int]) -> dict[int, Sequence[Record]]:
    """Split `records` into consecutive runs for random `partitions`. What fits one batch stays together."""
    batch_count = math.ceil(sum(map(len, _iterate_values(records))) / MAX_BATCH_BYTES)
    chosen_partitions = random.sample(partitions, min(max(batch_count, 1), len(partitions)))
    run_length = math.ceil(len(records) / len(chosen_partitions))
    return {
        partition: records[index * run_length : (index + 1) * run_length]
        for index, partition in enumerate(chosen_partitions)
    }
