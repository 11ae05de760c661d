"""Reading a topic to its true end with `read_committed`, using no code of the product."""

import json
import time
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import OffsetSpec

from harness import TIMEOUT_SECONDS, wait_until

# Kafka aborts a publisher's abandoned transaction within 30 seconds. One without a marker stays open.
OPEN_TRANSACTION_TIMEOUT_SECONDS = 90
POLL_INTERVAL_SECONDS = 0.2


def read_committed_records(deployment, kind, timeout_seconds=OPEN_TRANSACTION_TIMEOUT_SECONDS):
    """Yield every committed record of the topic of `kind`, at least up to its present high watermarks.

    Raises:
        AssertionError: A partition's last stable offset is still below that after `timeout_seconds`, or the
            consumer receives nothing for TIMEOUT_SECONDS.
    """
    topic = deployment.settings.topic(kind)
    end_offsets = _wait_for_stable_offsets(deployment.create_admin(), topic, timeout_seconds)
    unread_indices = set(end_offsets)
    config = {"isolation.level": "read_committed", "enable.partition.eof": True, "fetch.wait.max.ms": 100}
    with closing(deployment.create_consumer(config | {"fetch.queue.backoff.ms": 10})) as consumer:
        consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in unread_indices])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while unread_indices:
            assert time.monotonic() < deadline, f"partitions {unread_indices} of {topic} are unreadable"
            for record in consumer.consume(50_000, POLL_INTERVAL_SECONDS):
                if not (error := record.error()):
                    yield record
                    deadline = time.monotonic() + TIMEOUT_SECONDS
                    continue
                is_eof = error.code() == KafkaError._PARTITION_EOF
                if is_eof and record.offset() >= end_offsets[record.partition()]:
                    unread_indices.discard(record.partition())


def read_committed_values(deployment, kind):
    """Return the decoded value of every committed record on the topic of `kind`, without tombstones."""
    return [
        json.loads(record.value()) for record in read_committed_records(deployment, kind) if record.value()
    ]


def _wait_for_stable_offsets(admin, topic, timeout_seconds):
    """Return the high watermark of each partition of `topic`, once no open transaction precedes it."""
    high_watermarks = wait_until(lambda: _fetch_end_offsets(admin, topic, IsolationLevel.READ_UNCOMMITTED))
    deadline = time.monotonic() + timeout_seconds
    while True:
        stable_offsets = wait_until(lambda: _fetch_end_offsets(admin, topic, IsolationLevel.READ_COMMITTED))
        if all(stable_offsets[index] >= offset for index, offset in high_watermarks.items()):
            return high_watermarks
        assert time.monotonic() < deadline, (
            f"a last stable offset of {topic} is stuck: {stable_offsets}, with ends at {high_watermarks}"
        )
        time.sleep(POLL_INTERVAL_SECONDS)


def _fetch_end_offsets(admin, topic, isolation_level):
    """Return the end offset of each partition of `topic`, by index; None while a leader is changing."""
    try:
        partitions = admin.list_topics(topic, TIMEOUT_SECONDS).topics[topic].partitions
        requests = {TopicPartition(topic, index): OffsetSpec.latest() for index in partitions}
        futures = admin.list_offsets(requests, isolation_level=isolation_level)
        return {partition.partition: future.result().offset for partition, future in futures.items()}
    except KafkaException:
        return None
