"""Inspection and correction of hybridrec's topics where they exist already."""

from confluent_kafka.admin import NewTopic

from harness import wait_until
from hybridrec.ops.checks.kafka import check_kafka
from hybridrec.runtime import kafka
from hybridrec.runtime.kafka.topics import TOPIC_CONFIGS
from hybridrec_core.data.columns.timestamps import DAY_MS
from kafka_topologies import read_topic_config


def create_topics(deployment, configs_by_kind):
    admin = deployment.create_admin()
    topics = [
        NewTopic(deployment.settings.topic(kind), 1, config=config)
        for kind, config in configs_by_kind.items()
    ]
    for future in admin.create_topics(topics).values():
        future.result()


def wait_for_config(deployment, kind, config):
    expected = {name: str(value) for name, value in config.items()}
    admin = deployment.create_admin()
    wait_until(lambda: read_topic_config(admin, deployment.settings.topic(kind)).items() >= expected.items())


async def test_topics_with_the_defaults_of_the_broker_are_corrected(make_deployment):
    with make_deployment() as deployment:
        create_topics(deployment, {kind: {} for kind in TOPIC_CONFIGS})
        await kafka.prepare_topics(deployment.settings, TOPIC_CONFIGS)
        for kind, config in TOPIC_CONFIGS.items():
            wait_for_config(deployment, kind, config)


async def test_correction_deletes_nothing_and_keeps_a_safe_choice_of_the_operator(make_deployment):
    configs = {
        "purchases": {"cleanup.policy": "compact", "message.timestamp.type": "LogAppendTime"},
        "tags": {"retention.bytes": "1000000"},
        "dead-letters": {"retention.ms": str(DAY_MS)},
        "recommendations": {"cleanup.policy": "compact,delete", "delete.retention.ms": str(5 * DAY_MS)},
        "cold-start": {"cleanup.policy": "compact", "max.compaction.lag.ms": str(6 * DAY_MS)},
    }
    with make_deployment() as deployment:
        create_topics(deployment, configs)
        results = [result async for result in check_kafka(deployment.settings)]
        assert all(result.passed for result in results)
        report = "\n".join(result.message for result in results)
        assert "purchases has message.timestamp.type=LogAppendTime" in report
        assert f"dead-letters has retention.ms={DAY_MS}" in report
        wait_for_config(deployment, "purchases", {"cleanup.policy": "delete", "retention.ms": -1})
        wait_for_config(deployment, "tags", {"retention.ms": -1, "retention.bytes": -1})
        wait_for_config(deployment, "dead-letters", {"retention.ms": DAY_MS})
        wait_for_config(
            deployment, "recommendations", {"cleanup.policy": "compact", "delete.retention.ms": 5 * DAY_MS}
        )
        wait_for_config(deployment, "cold-start", {"max.compaction.lag.ms": 2 * DAY_MS})


async def test_check_finds_nothing_in_new_topics_and_writes_no_record(settings):
    messages = [message async for _, message in check_kafka(settings)]
    assert not [message for message in messages if message.startswith(("the topic ", "could not"))]
    # Faust's consumers read aborted records too.
    async with kafka.open_consumer(
        settings, settings.topic("models"), isolation_level="read_uncommitted", auto_offset_reset="earliest"
    ) as consumer:
        (partition,) = consumer.assignment()
        while not await consumer.position(partition):
            assert not await consumer.getmany(timeout_ms=100)
