"""A supervised job ends only when it returns or is cancelled."""

import asyncio

import pytest

from harness import LOOPBACK
from hybridrec import Settings
from hybridrec.local import servers
from hybridrec.local.process import find_free_port
from hybridrec.runtime import kafka
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import TaskHealth, retry_forever, run_until_first_completes


async def test_job_is_retried_after_the_cancellation_of_another_task():
    cancelled_future = asyncio.Future()
    cancelled_future.cancel()
    attempts = iter([lambda: run_until_first_completes(cancelled_future), lambda: asyncio.sleep(0, "done")])
    health = TaskHealth()
    assert await retry_forever(lambda: next(attempts)(), Scheduler(), health) == "done"
    assert health.error_message == "unexpected CancelledError"


async def test_cancelled_job_is_not_retried():
    task = asyncio.create_task(retry_forever(asyncio.Future, Scheduler()))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.integration
async def test_consumer_closed_during_fetch_backoff_leaks_no_task(tmp_path):
    port = find_free_port()
    settings = Settings(kafka=f"{LOOPBACK}:{port}")
    with servers.start_kafka(tmp_path, LOOPBACK, port) as broker:
        broker.wait_for_port(LOOPBACK, port)
        await retry_forever(lambda: kafka.create_topics(settings), Scheduler())
        async with kafka.open_consumer(settings, settings.topic("models"), retry_backoff_ms=2000) as consumer:
            await consumer.getmany(timeout_ms=3000)
            broker.stop()
            await asyncio.sleep(0.5)
    assert asyncio.all_tasks() == {asyncio.current_task()}
