"""A topic's `max.message.bytes` stalls nothing, and makes no record count twice."""

import asyncio
import base64
import json

import pytest

from harness import wait_until
from hybridrec import Client, Problem
from hybridrec.publish.session import open_session
from hybridrec.runtime import kafka
from hybridrec.store.connection import open_store
from kafka_topologies import set_topic_config
from store_events import claim_all_shards

LIMIT_BYTES = 2000
LONG_TAGS = [f"tag{index:0100}" for index in range(50)]


def limit_topics(deployment, *kinds):
    for kind in kinds:
        topic = deployment.settings.topic(kind)
        set_topic_config(deployment.create_admin(), topic, {"max.message.bytes": LIMIT_BYTES})


def make_purchases(user, count):
    return [{"user": user, "item": index} for index in range(count)]


@pytest.mark.exactly_once
@pytest.mark.dead_letters
def test_worker_and_client_continue_after_a_limit_is_lowered(make_deployment):
    with make_deployment(roles="ingest") as deployment, Client(deployment.settings) as client:
        deployment.start_worker()
        for send_events in (
            client.send,
            lambda kind, batch: deployment.fetch_body(f"/v1/events/{kind}", batch),
        ):
            send_events("purchases", make_purchases("first", 1))
            send_events("tags", [{"item": "x", "tags": ["red"]}])
        deployment.produce_records("items", [b"invalid"])
        deployment.wait_for_zero_lag()
        limit_topics(deployment, "purchases", "tags", "dead-letters")

        client.send("purchases", make_purchases("client", 500))
        deployment.fetch_body("/v1/events/purchases", make_purchases("http", 500))
        with pytest.raises(Problem, match=r"max.message.bytes of the topic \w+.tags; 0 of 1 records"):
            client.tag("x", *LONG_TAGS)
        response = deployment.send_request("/v1/events/tags", {"item": "x", "tags": LONG_TAGS})
        assert response.status == 413
        assert "max.message.bytes" in json.dumps(response.body)
        client.tag("x", "blue")
        deployment.fetch_body("/v1/events/tags", {"item": "x", "tags": ["green"]})
        deployment.produce_records("items", [b"y" * 50_000, *[b"invalid"] * 100, {"item": "after"}])

        status = deployment.wait_for_zero_lag()
        assert (status["purchases"], status["tags"], status["dead_letters"]) == (1002, 4, 102)
        letters = deployment.read_values("dead-letters")
        assert [letter["truncated"] for letter in letters] == [False, True, *[False] * 100]
        assert base64.b64decode(letters[1]["value_base64"]).startswith(b"y" * 500)

        set_topic_config(
            deployment.create_admin(), deployment.settings.topic("tags"), {"max.message.bytes": 10**6}
        )
        deployment.fetch_body("/v1/events/tags", {"item": "x", "tags": LONG_TAGS})


async def test_concurrent_calls_write_each_value_once_and_in_order(make_deployment):
    with make_deployment() as deployment:
        async with kafka.open_producer(deployment.settings) as producer:
            await producer.send_records("models", [b"[-1, 0]"])
            limit_topics(deployment, "models")
            counts = [1000, 1, 1, 500, 1, 1]
            await asyncio.gather(
                *(
                    producer.send_records("models", [b"[%d, %d]" % (call, index) for index in range(count)])
                    for call, count in enumerate(counts)
                )
            )
        values = wait_until(lambda: deployment.read_values("models"))
    for call, count in enumerate(counts):
        assert [index for writer, index in values if writer == call] == list(range(count))


@pytest.mark.list_freshness
async def test_publishing_splits_its_batches_and_leaves_no_stale_list(make_deployment):
    with make_deployment() as deployment:
        await kafka.create_topics(deployment.settings)
        values = {f"user{index}": b'"%s"' % (b"x" * 200) for index in range(100)}
        values["large"] = b'"%s"' % (b"x" * LIMIT_BYTES)
        async with open_store(deployment.settings) as store:
            async with open_session(store, "a") as session:
                await claim_all_shards(session)
                await session.publish_records("recommendations", {"large": b'"old"'})
                limit_topics(deployment, "recommendations")
                with pytest.raises(Problem, match=r"max\.message\.bytes"):
                    await session.publish_records("recommendations", values)
            async with open_session(store, "a") as session:
                await claim_all_shards(session)
                assert await session.publish_records("recommendations", values) == {"large"}
                topic = deployment.settings.topic("recommendations")
                set_topic_config(deployment.create_admin(), topic, {"max.message.bytes": 10**6})
                assert not await session.publish_records("recommendations", {"later": values["large"]})
        wait_until(lambda: len(deployment.read_records("recommendations")) >= 2 + len(values))
        assert len(deployment.read_records("recommendations")) == 2 + len(values)
        assert deployment.read_latest_records("recommendations") == dict.fromkeys(values, "x" * 200) | {
            "large": None,
            "later": "x" * LIMIT_BYTES,
        }
