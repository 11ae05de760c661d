"""The faults of a Kafka cluster and of its records. Each returns once every replica is in sync again."""

import json
import random
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException

from confluent_kafka.admin import NewPartitions

from faults.traffic import MAX_BATCH_BYTES
from harness import LOOPBACK, wait_until
from kafka_topologies import NODE_IDS, set_topic_config

OUTAGE_RANGE_SECONDS = (10, 15)  # longer than a broker's session lasts
TRUNCATED_RESPONSE_COUNT = 20
REQUEST_TIMEOUT_SECONDS = 20
DEFAULT_MAX_MESSAGE_BYTES = 1_048_588
# Each limit admits one record, and the traffic generator's batches, but not the workers' batches.
LOWERED_MAX_MESSAGE_BYTES = {
    "purchases": MAX_BATCH_BYTES + 1000,
    "recommendations": 1500,
    "dead-letters": 1500,
}
POSTED_USER_COUNT = 50
POSTED_EVENT_COUNT = 1000


class KafkaFaults:
    """Each of FAULTS is a method.

    Attributes:
        accepted_purchases: The purchases that a worker has accepted over HTTP. No other has their users.
    """

    FAULTS = (
        "restart_kafka",
        "kill_broker",
        "freeze_broker",
        "refuse_batches",
        "add_partition",
        "truncate_kafka_responses",
        "produce_poison_records",
    )

    def __init__(self, servers, deployment, worker_pool, *, seed):
        self.accepted_purchases = []
        self._cluster = servers.kafka
        self._proxy = servers.kafka_proxy
        self._deployment = deployment
        self._worker_pool = worker_pool
        self._rng = random.Random(seed)
        self._post_count = 0

    def restart_kafka(self):
        """Kill all brokers, and start them again."""
        for node_id in NODE_IDS:
            self._cluster.kill_broker(node_id)
        for node_id in NODE_IDS:
            self._cluster.start_broker(node_id)
        self._cluster.wait_for_full_replication()

    def kill_broker(self):
        """Kill a broker, and start it again after its partitions have new leaders."""
        node_id = self._rng.choice(NODE_IDS)
        self._cluster.kill_broker(node_id)
        time.sleep(OUTAGE_RANGE_SECONDS[0])
        self._cluster.start_broker(node_id)
        self._cluster.wait_for_full_replication()

    def freeze_broker(self):
        """Freeze a broker until its partitions have new leaders. It resumes with requests in its buffers."""
        node_id = self._rng.choice(NODE_IDS)
        self._cluster.freeze_broker(node_id)
        time.sleep(self._rng.uniform(*OUTAGE_RANGE_SECONDS))
        self._cluster.resume_broker(node_id)
        self._cluster.wait_for_full_replication()

    def refuse_batches(self):
        """Lower `max.message.bytes` until a worker has accepted a larger batch of purchases over HTTP."""
        self._set_max_message_bytes(LOWERED_MAX_MESSAGE_BYTES)
        self._produce_values([self._rng.randbytes(200) for _ in range(30)])  # a large batch of dead letters
        wait_until(self._post_purchases)
        self._set_max_message_bytes(dict.fromkeys(LOWERED_MAX_MESSAGE_BYTES, DEFAULT_MAX_MESSAGE_BYTES))

    def add_partition(self):
        topic = self._deployment.settings.topic("purchases")
        admin = self._deployment.create_admin()

        def count_partitions():
            return len(admin.list_topics(topic, REQUEST_TIMEOUT_SECONDS).topics[topic].partitions)

        partition_count = count_partitions() + 1
        admin.create_partitions([NewPartitions(topic, partition_count)])[topic].result()
        self._cluster.wait_for_full_replication()

    def truncate_kafka_responses(self):
        self._proxy.responses_to_truncate = TRUNCATED_RESPONSE_COUNT
        wait_until(lambda: self._proxy.responses_to_truncate <= 0)

    def produce_poison_records(self):
        self._produce_values([self._rng.randbytes(50), b'{"user": 1}', b"[" * 999, b""])

    def _produce_values(self, values):
        self._deployment.produce_records("purchases", values, {"enable.idempotence": True})

    def _set_max_message_bytes(self, limits_by_kind):
        admin = self._deployment.create_admin()
        for kind, limit in limits_by_kind.items():
            set_topic_config(admin, self._deployment.settings.topic(kind), {"max.message.bytes": limit})

    def _post_purchases(self):
        """POST the purchases of new users to a random worker, and return whether it accepted them.

        If it did not, the oracle reads from Kafka which of them were written.
        """
        self._post_count += 1
        purchases = [
            {"user": f"http{self._post_count}-{index % POSTED_USER_COUNT}", "item": self._rng.randrange(4000)}
            for index in range(POSTED_EVENT_COUNT)
        ]
        port = self._rng.choice(list(self._worker_pool.workers)).http_port
        request = urllib.request.Request(
            f"http://{LOOPBACK}:{port}/v1/events/purchases",
            json.dumps(purchases).encode(),
            {"Content-Type": "application/json"},
        )
        with (
            suppress(OSError, HTTPException),
            urllib.request.urlopen(request, timeout=REQUEST_TIMEOUT_SECONDS),
        ):
            self.accepted_purchases += purchases
            return True
        return False
