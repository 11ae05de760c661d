"""An erased user's records leave the compacted topics, even if nothing is written afterwards."""

import asyncio

import pytest
from aiokafka.record import MemoryRecords
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from harness import LOOPBACK, make_kafka_address, wait_until
from hybridrec import Client
from hybridrec.local import servers
from hybridrec.publish.segments import MAX_MARKER_INTERVAL_SECONDS
from hybridrec.publish.session import open_session
from hybridrec.runtime.kafka.topics import TOPIC_CONFIGS
from hybridrec.store.connection import open_store
from hybridrec_core.data.columns.timestamps import DAY_MS

pytestmark = pytest.mark.erasure

COMPACTED_KINDS = ("recommendations", "cold-start")
SHORT_TOPIC_CONFIG = {"segment.ms": 200, "max.compaction.lag.ms": 500, "delete.retention.ms": 500}
BROKER_PROPERTIES = {"log.cleaner.backoff.ms": 200, "log.segment.delete.delay.ms": 0}


def shorten_topic_settings(deployment):
    entries = [
        ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        for name, value in SHORT_TOPIC_CONFIG.items()
    ]
    admin = deployment.create_admin()
    for kind in COMPACTED_KINDS:
        resource = ConfigResource("topic", deployment.settings.topic(kind), incremental_configs=entries)
        admin.incremental_alter_configs([resource])[resource].result()


def read_segments(deployment):
    """Return the content of every segment file of the compacted topics."""
    patterns = [f"kafka/logs/{deployment.settings.topic(kind)}-*/*.log" for kind in COMPACTED_KINDS]
    try:
        return [path.read_bytes() for pattern in patterns for path in deployment.directory.glob(pattern)]
    except FileNotFoundError:  # the cleaner is replacing a segment
        return read_segments(deployment)


def is_in_segments(deployment, text):
    return any(text.encode() in segment for segment in read_segments(deployment))


def has_empty_control_batch(deployment):
    for records in map(MemoryRecords, read_segments(deployment)):
        while records.has_next():
            batch = records.next_batch()
            if batch.is_control_batch and not list(batch):
                return True
    return False


async def run_idle_session(settings):
    """Run a session that writes only markers. Compaction turns them into empty control batches."""
    async with open_store(settings) as store, open_session(store, "idle") as session:
        await session.write_markers(COMPACTED_KINDS)


@pytest.mark.parametrize("kind", COMPACTED_KINDS)
def test_two_compactions_and_the_tombstone_retention_take_under_seven_days(kind):
    config = TOPIC_CONFIGS[kind]
    compaction_ms = (
        max(config["segment.ms"], config["max.compaction.lag.ms"]) + 2000 * MAX_MARKER_INTERVAL_SECONDS
    )
    assert 2 * compaction_ms + config["delete.retention.ms"] < 7 * DAY_MS


def test_erased_user_leaves_quiet_topics_and_readers_still_work(make_deployment):
    with make_deployment(kafka=make_kafka_address(), train_every=3600, partitions=2, shards=4) as deployment:
        port = int(deployment.settings.kafka.split(":")[1])
        broker = servers.start_kafka(deployment.directory / "kafka", LOOPBACK, port, BROKER_PROPERTIES)
        deployment.enter_context(broker).wait_for_port(LOOPBACK, port)
        deployment.start_with_model()
        deployment.produce_records("items", [{"item": "tea-new", "tags": ["tea"]}])
        record = wait_until(lambda: deployment.read_latest_records("cold-start").get("tea-new"))
        # An id of the maximum length is not a substring of another.
        user = next(entry["user"] for entry in record["users"] if len(entry["user"]) == len("tea-fan100"))
        asyncio.run(run_idle_session(deployment.settings))
        shorten_topic_settings(deployment)
        assert is_in_segments(deployment, user)

        deployment.produce_records("purchases", [{"user": user, "type": "forget"}])
        wait_until(lambda: not is_in_segments(deployment, user))
        wait_until(lambda: has_empty_control_batch(deployment))
        with Client(deployment.settings) as client:
            assert len({recommendations.user for recommendations in client.lists(idle=2)}) == 199
            assert {record.item for record in client.cold_starts(idle=2)} == {"tea-new"}
        result = deployment.run_command("tail", "recommendations", "--idle", 2)
        assert result.returncode == 0, result.stderr
        assert len(result.stdout.splitlines()) >= 199
