"""The servers under fault injection: three Kafka brokers and a Redis Cluster, each behind a proxy."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from faults.proxy import FaultProxy
from harness import wait_until
from kafka_topologies import KafkaCluster
from redis_topologies import RedisCluster

# Each Redis node tells clients to connect to its own port at this second loopback address, where the proxy
# listens. Replication and redis-cli use the nodes' real addresses.
REDIS_PROXY_HOST = "127.0.0.2"


class Servers(NamedTuple):
    kafka: KafkaCluster
    redis: RedisCluster  # three primaries, each with a replica
    kafka_proxy: FaultProxy
    redis_proxy: FaultProxy

    @property
    def redis_url(self):
        """The `redis` setting, which names the seed node alone."""
        return f"redis://{REDIS_PROXY_HOST}:{self.redis.nodes[0].port}"


@contextmanager
def run_servers(directory):
    """Run the servers with their data under `directory`, and yield them as Servers."""
    with ExitStack() as exit_stack:
        kafka_proxy = exit_stack.enter_context(closing(FaultProxy()))
        redis_proxy = exit_stack.enter_context(closing(FaultProxy()))
        with ThreadPoolExecutor() as executor:
            redis_start = executor.submit(exit_stack.enter_context, RedisCluster(directory / "redis"))
            kafka = exit_stack.enter_context(KafkaCluster(directory, create_proxy=kafka_proxy.add_route))
        redis = redis_start.result()
        for node in redis.nodes:
            redis_proxy.add_route(node.port, (REDIS_PROXY_HOST, node.port))
            node.client.config_set("cluster-announce-hostname", REDIS_PROXY_HOST)
        for node in redis.nodes:
            _wait_for_hostnames(node, len(redis.nodes))
            node.client.config_set("cluster-preferred-endpoint-type", "hostname")
            node.client.config_rewrite()
        yield Servers(kafka=kafka, redis=redis, kafka_proxy=kafka_proxy, redis_proxy=redis_proxy)


def _wait_for_hostnames(node, node_count):
    """Wait until `node` has learned by gossip that all `node_count` nodes announce REDIS_PROXY_HOST."""
    wait_until(lambda: node.client.execute_command("CLUSTER", "NODES").count(REDIS_PROXY_HOST) == node_count)
