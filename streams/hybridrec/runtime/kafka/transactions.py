"""Writing keyed records in transactions."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager

from aiokafka import AIOKafkaProducer
from aiokafka.partitioner import DefaultPartitioner

from hybridrec.errors import Problem
from hybridrec.runtime.kafka.admin import list_partitions
from hybridrec.runtime.kafka.batches import SIZE_ERRORS, Record, TopicWriter, open_idempotent_producer
from hybridrec.runtime.kafka.connections import await_with_timeout
from hybridrec.runtime.tasks import report_error
from hybridrec.settings import Settings

TRANSACTION_TIMEOUT_MS = 20_000


def open_transactional_producer(
    settings: Settings, transactional_id: str
) -> AbstractAsyncContextManager[AIOKafkaProducer]:
    """Open a producer. This fences any earlier one with `transactional_id`, and aborts its transaction."""
    return open_idempotent_producer(
        settings, transactional_id=transactional_id, transaction_timeout_ms=TRANSACTION_TIMEOUT_MS
    )


async def write_transaction(
    producer: AIOKafkaProducer,
    settings: Settings,
    topic: str,
    values: Mapping[str, bytes | None],
    before_commit: Callable[[], Awaitable[None]] | None = None,
) -> set[str]:
    """Write `values` by key to `topic`, in one transaction. None is a tombstone.

    A value that exceeds the topic's `max.message.bytes` is reported as an error of the calling task, and
    becomes a tombstone, so that its key keeps no stale value and the other keys are not held up.

    Args:
        before_commit: Awaited once the records have their offsets. A `Problem` from it aborts them.

    Returns:
        The keys whose value was too large.

    Raises:
        Problem, KafkaError, OSError: The transaction may not be committed, and `producer` must be replaced.
    """
    writer = TopicWriter(producer, settings, topic)
    limit = await writer.get_limit()
    records = {key: (key.encode(), value) for key, value in values.items()}
    if any(map(limit.is_exceeded_by, records.values())):
        limit = await writer.refresh_limit(limit)
    oversized_keys = {key for key, record in records.items() if limit.is_exceeded_by(record)}
    if oversized_keys:
        report_error(
            f"records exceed the max.message.bytes of the topic {topic}, and tombstones are published "
            "instead: raise that limit"
        )
        records |= {key: (key.encode(), None) for key in oversized_keys}

    partitions = await writer.list_partitions()
    select_partition = DefaultPartitioner()
    records_by_partition: defaultdict[int, list[Record]] = defaultdict(list)
    for record in records.values():
        if not limit.is_exceeded_by(record):  # even a key alone may be
            records_by_partition[select_partition(record[0], partitions, partitions)].append(record)

    await producer.begin_transaction()
    _, refusal = await writer.write_partitions(dict(records_by_partition))
    if refusal:
        await await_with_timeout(producer.abort_transaction(), producer)
        if isinstance(refusal, SIZE_ERRORS):
            raise Problem(f"a batch exceeded the max.message.bytes of the topic {topic}, and will be split")
        raise refusal
    try:
        if before_commit:
            await before_commit()
    except Problem:
        await await_with_timeout(producer.abort_transaction(), producer)
        raise
    await await_with_timeout(producer.commit_transaction(), producer)
    return oversized_keys


async def write_markers(producer: AIOKafkaProducer, topics: Iterable[str]) -> None:
    """Commit a transaction without records, which appends a marker to every partition of `topics`."""
    partitions = await list_partitions(producer, topics)
    await producer.begin_transaction()
    for partition in partitions:
        # aiokafka's public methods add a partition to a transaction only with a record.
        producer._txn_manager.maybe_add_partition_to_txn(partition)
    await await_with_timeout(producer.commit_transaction(), producer)
