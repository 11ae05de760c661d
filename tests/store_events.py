"""Writing events to a store and reading them back, without workers or Kafka."""

import uuid
from collections import Counter

from aiokafka import TopicPartition

from hybridrec import Settings
from hybridrec.domain.normalize import normalize_event
from hybridrec.store import writer
from hybridrec.store.alias_tasks import AliasTaskRunner
from hybridrec.store.changelog import ChangelogReader
from hybridrec.store.offsets import Checkpoint, read_checkpoints
from hybridrec.store.records import compute_item_key, unpack_records
from hybridrec.store.state import read_store_state

KAFKA_TIMESTAMP_MS = 1_750_000_000_000


def make_settings(url, **overrides):
    """Return the settings of a new store in the Redis at `url`."""
    return Settings(**{"redis": url, "name": f"t{uuid.uuid4().hex[:8]}"} | overrides)


async def build_write(store, kind, events, *, partition_number=0, first_offset=0):
    """Return the BatchWrite of `events` at consecutive offsets, against the current checkpoints."""
    partition = TopicPartition("topic", partition_number)
    end_offset = first_offset + len(events)
    batch = writer.PartitionBatch(
        partition=partition,
        start_checkpoints=(await read_checkpoints(store, kind, [partition]))[partition],
        end_checkpoint=Checkpoint(end_offset),
        events=[normalize_event(kind, event, store.settings).event for event in events],
        offsets=list(range(first_offset, end_offset)),
        kafka_timestamps=[KAFKA_TIMESTAMP_MS] * len(events),
    )
    return writer.build_batch_write(kind, [batch], await writer.register_event_types(store))


async def write_events(store, kind, events, **options):
    """Write `events`, and assert that every shard accepts them. `options` are those of `build_write`."""
    assert (
        await writer.apply_batch_write(store, await build_write(store, kind, events, **options))
    ).was_applied


async def run_alias_tasks(store, *, confirm=True):
    """Run the store's alias tasks, and with `confirm` until none is left. Return the announced erasures."""
    announced = []

    async def announce_erasures(cutoffs_ms):
        announced.extend(cutoffs_ms)

    runner = AliasTaskRunner(store, announce_erasures)
    await runner.run_tasks()
    while confirm and await runner.run_tasks(confirmation_delay_seconds=0):
        pass
    return announced


async def read_item_key_counts(store):
    """Return the count of each item key in each user's history, as the changelog reports it."""
    counts_by_user = {}
    async for page in ChangelogReader("users", store.shards).poll_pages(store, await read_store_state(store)):
        for user, history in page.values.items():
            if history:
                counts_by_user[user] = Counter(unpack_records([history]).item_keys.tolist())
    return counts_by_user


def count_item_keys(events):
    return Counter(compute_item_key(str(event["item"])) for event in events)


async def claim_all_shards(session):
    """Make the PublisherSession `session` the publisher of every shard."""
    session.assigned_shards = list(session.store.shards)
    await session.claim_shards(await read_store_state(session.store))
