"""Fencing of publisher sessions by Kafka transactions."""

import pytest

from hybridrec.publish.session import FencedError, open_session
from hybridrec.runtime import kafka
from hybridrec.store.connection import open_store
from hybridrec.store.state import read_store_state
from store_events import claim_all_shards


@pytest.mark.fencing
async def test_kafka_rejects_a_publisher_whose_shard_was_taken_over(settings):
    await kafka.create_topics(settings)
    async with (
        open_store(settings) as store,
        open_session(store, "a") as old_session,
        open_session(store, "b") as new_session,
    ):
        for session in (old_session, new_session):
            session.assigned_shards = [store.get_shard("user")]
            assert await session.claim_shards(await read_store_state(store)) == []
            assert await session.claim_shards(await read_store_state(store)) == session.assigned_shards
            await session.publish_records("recommendations", {"user": session.worker_id.encode()})
        with pytest.raises(FencedError, match="taken over"):
            await old_session.publish_records("recommendations", {"user": b"stale"})
    batches = kafka.follow_topic(settings, "recommendations", idle_timeout_seconds=1)
    assert [record.value async for batch in batches for record in batch] == [b"a", b"b"]


@pytest.mark.fencing
async def test_publisher_whose_claim_redis_has_lost_cannot_replace_a_newer_list(settings):
    await kafka.create_topics(settings)
    async with (
        open_store(settings) as store,
        open_session(store, "a") as old_session,
        open_session(store, "b") as new_session,
    ):
        await claim_all_shards(old_session)
        await store.execute_commands(("HDEL", shard, "state", "publisher") for shard in store.shards)
        await claim_all_shards(new_session)  # it finds no id to fence
        await new_session.publish_records("recommendations", {"user": b"first"})
        with pytest.raises(FencedError):
            await old_session.publish_records("recommendations", {"user": b"stale"})
        await new_session.publish_records("recommendations", {"user": b"second"})
        batches = kafka.follow_topic(settings, "recommendations", idle_timeout_seconds=1)
        assert [record.value async for batch in batches for record in batch] == [b"first", b"second"]
