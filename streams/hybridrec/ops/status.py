"""The deployment's status: the store's counters, its lag behind Kafka, and its problems."""

from typing import NamedTuple

from aiokafka import TopicPartition

from hybridrec.domain.events import EVENT_CLASSES
from hybridrec.domain.responses import Status
from hybridrec.ingest.gaps import check_offsets
from hybridrec.ops import lag
from hybridrec.ops.health import Worker, describe_problems, read_workers, remove_gap_reports
from hybridrec.runtime import kafka
from hybridrec.store import offsets, publications
from hybridrec.store.changelog import ItemIdReader
from hybridrec.store.connection import Store
from hybridrec.store.state import read_store_state

METADATA_BACKOFF_MS = 10  # a new consumer backs off once for each topic whose metadata it lacks


class InputProgress(NamedTuple):
    """How far the input topics have been read, and the workers that reported on them."""

    partitions: list[TopicPartition]
    lags: list[lag.PartitionLag]
    workers: list[Worker]
    recreated_topics: set[str]


async def read_input_progress(store: Store) -> InputProgress:
    """Compare the store's checkpoints with Kafka's watermarks. Raise a `Problem` if either server fails."""
    settings = store.settings
    async with kafka.open_consumer(settings, retry_backoff_ms=METADATA_BACKOFF_MS) as consumer:
        partitions = await kafka.list_partitions(consumer, lag.list_input_topics(settings))
        await kafka.await_with_timeout(consumer.end_offsets(partitions), consumer)  # opens the connections
        # Before the watermarks and the counters, so that a lag of 0 implies that the counters are final.
        checkpoint_hashes = await offsets.read_checkpoint_hashes(store)
        watermarks = await lag.fetch_watermarks(consumer, partitions)
    workers = await read_workers(store)
    if any(worker.gaps for worker in workers) and not await _has_offset_gap(store, partitions):
        workers = list(map(remove_gap_reports, workers))  # the heartbeats predate `accept-gap`
    recreated_topics = lag.find_recreated_topics(settings, checkpoint_hashes, watermarks)
    recreated_topics.update(topic for worker in workers for topic in worker.recreated_topics)
    lags = lag.compute_lags(settings, checkpoint_hashes, watermarks, recreated_topics)
    return InputProgress(partitions=partitions, lags=lags, workers=workers, recreated_topics=recreated_topics)


async def read_status(store: Store, item_id_reader: ItemIdReader) -> Status:
    """Return the store's counts, lag, active model version, pending records and problems.

    Args:
        item_id_reader: It is advanced to count the items. Reuse it, so that a call reads only the new ids.

    Raises:
        Problem: Kafka or Redis is unreachable, or rejects a request.
    """
    settings = store.settings
    partitions, lags, workers, recreated_topics = await read_input_progress(store)
    store_state = await read_store_state(store)
    await item_id_reader.poll_ids(store_state)
    pending_list_count = await publications.count_pending_lists(store, store_state)
    backfill_list_count = await publications.count_backfill_lists(store, store_state)
    return Status(
        purchases=store_state.sum_counter("purchases"),
        tags=store_state.sum_counter("tags"),
        users=store_state.sum_counter("users"),
        items=len(item_id_reader.item_ids),
        dead_letters=sum(store_state.dead_letter_counts.values()),
        lag=sum(partition_lag.unread_count for partition_lag in lags),
        model=store_state.active_model_version,
        pending_lists=pending_list_count + backfill_list_count,
        pending_cold_starts=sum(store_state.pending_cold_start_counts),
        problems=describe_problems(
            workers, lag.describe_unreadable_topics(settings, partitions, recreated_topics)
        ),
    )


async def _has_offset_gap(store: Store, partitions: list[TopicPartition]) -> bool:
    """Return whether Kafka lacks records after the store's checkpoint in any of the input `partitions`."""
    for kind in EVENT_CLASSES:
        topics = store.settings.get_input_topics(kind)
        kind_partitions = [partition for partition in partitions if partition.topic in topics]
        checkpoints = await offsets.read_checkpoints(store, kind, kind_partitions)
        if any(check.gap for check in (await check_offsets(store.settings, kind, checkpoints)).values()):
            return True
    return False
