"""The batch consumer, when its group rebalances in the middle of a write."""

import asyncio

import pytest

from harness import POLL_INTERVAL_SECONDS, TIMEOUT_SECONDS
from hybridrec.ingest.consumer import BatchConsumer
from hybridrec.runtime import kafka
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import run_until_first_completes
from hybridrec.store.connection import open_store


@pytest.mark.exactly_once
async def test_consumer_continues_after_losing_a_partition_during_a_write(make_deployment):
    deployment = make_deployment(partitions=2)
    settings = deployment.settings
    await kafka.create_topics(settings)
    for partition in range(2):
        deployment.produce_records("purchases", [{"user": "a", "item": "x"}], partition=partition)
    prepared_writes = asyncio.Queue()
    has_rebalanced = asyncio.Event()

    async def prepare_write(batches, _is_live):
        prepared_writes.put_nowait({batch.partition for batch in batches})
        return has_rebalanced.wait()

    async def join_group_during_write():
        await prepared_writes.get()
        async with kafka.open_consumer(settings, group_id=settings.get_group_id("purchases")) as member:
            member.subscribe([settings.topic("purchases")])
            while not member.assignment():
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
            await asyncio.sleep(1)  # for the first member to receive its assignment too
            has_rebalanced.set()
            assert member.assignment().isdisjoint(await prepared_writes.get())

    async with open_store(settings) as store, asyncio.timeout(TIMEOUT_SECONDS):
        consumer = BatchConsumer("purchases", store, Scheduler(), prepare_write)
        await run_until_first_completes(consumer.consume_batches(), join_group_during_write())
