"""Kafka as it is run in production: three KRaft nodes on loopback, with replication 3 and two in sync."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from harness import LOOPBACK, wait_until
from hybridrec.local import servers
from hybridrec.local.process import find_free_port

NODE_IDS = (1, 2, 3)
HEAP_MEGABYTES = 256
METADATA_TIMEOUT_SECONDS = 2
REPLICATION_PROPERTIES = {
    "default.replication.factor": 3,
    "min.insync.replicas": 2,
    # Three partitions each, so that every broker coordinates some groups and some transactions.
    "offsets.topic.num.partitions": 3,
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.num.partitions": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
    # Kafka's defaults: the controller fences a broker that has been silent for 9 seconds.
    "broker.session.timeout.ms": 9000,
    "broker.heartbeat.interval.ms": 2000,
    # Leadership returns to a broker soon after it has rejoined, so that its next fault matters too.
    "leader.imbalance.check.interval.seconds": 5,
}


class KafkaCluster(ExitStack):
    """Starts three nodes, each both broker and controller, when it is created, and stops them on exit.

    The cluster stays available while at most one node is killed or frozen: call `wait_for_full_replication`
    between faults.

    Attributes:
        ports: By node id, the port on which the broker listens for clients.
        address: The `kafka` setting, which lists all three brokers.
    """

    def __init__(self, directory, *, properties=None, create_proxy=None):
        """Start the nodes with their data under `directory`, and wait until all have registered.

        Args:
            properties: Broker properties that override the defaults on every node.
            create_proxy: A function from a broker's port to the port of a proxy for it. Clients then reach
                each broker through its proxy, and replication does not.
        """
        super().__init__()
        self.ports = {node_id: find_free_port() for node_id in NODE_IDS}
        self._directory = directory
        self._properties = properties or {}
        self._advertised_ports = {
            node_id: create_proxy(port) if create_proxy else port for node_id, port in self.ports.items()
        }
        self._replication_ports = {node_id: find_free_port() for node_id in NODE_IDS}
        self._controller_ports = {node_id: find_free_port() for node_id in NODE_IDS}
        self._processes = {}
        self.address = ",".join(map(self.get_broker_address, NODE_IDS))
        self.callback(self._kill_all_brokers)
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            with ThreadPoolExecutor() as executor:
                list(executor.map(self.start_broker, NODE_IDS))
            self.wait_for_full_replication()
            cleanup.pop_all()

    def get_broker_address(self, node_id):
        """Return the host:port that the broker `node_id` advertises to clients."""
        return f"{LOOPBACK}:{self._advertised_ports[node_id]}"

    def start_broker(self, node_id):
        """Start the node `node_id`, which is not running. It may not yet be listening on return."""
        self._processes[node_id] = servers.start_kafka(
            self._directory / f"kafka{node_id}",
            LOOPBACK,
            self.ports[node_id],
            self._build_properties(node_id),
            heap_megabytes=HEAP_MEGABYTES,
        )

    def kill_broker(self, node_id):
        """Send SIGKILL to the node `node_id`, and wait until it has exited."""
        process = self._processes.pop(node_id)
        process.child.kill()
        process.stop()

    def restart_broker(self, node_id):
        """Kill the node `node_id`, and start it again on the same data."""
        self.kill_broker(node_id)
        self.start_broker(node_id)

    def freeze_broker(self, node_id):
        """Send SIGSTOP to the node `node_id`. Its ports still accept connections, and never respond."""
        self._processes[node_id].child.send_signal(signal.SIGSTOP)

    def resume_broker(self, node_id):
        """Send SIGCONT to the node `node_id`."""
        self._processes[node_id].child.send_signal(signal.SIGCONT)

    def find_leader(self, topic, partition=0):
        """Return the id of the node that leads `partition` of `topic`."""
        for node_id in self._processes:
            if metadata := self._fetch_metadata(node_id):
                return metadata.topics[topic].partitions[partition].leader
        raise AssertionError("no broker responds")

    def wait_for_full_replication(self):
        """Wait until every broker reports three live brokers, and every replica as in sync."""

        def is_fully_replicated(node_id):
            self._processes[node_id].check_running()
            metadata = self._fetch_metadata(node_id)
            if not metadata or len(metadata.brokers) < len(NODE_IDS):
                return False
            return all(
                len(partition.isrs) == len(partition.replicas)
                for topic in metadata.topics.values()
                for partition in topic.partitions.values()
            )

        wait_until(lambda: all(map(is_fully_replicated, NODE_IDS)))

    def _fetch_metadata(self, node_id):
        """Return the cluster's metadata, starting from the broker `node_id`, or None after a timeout."""
        admin = AdminClient({"bootstrap.servers": f"{LOOPBACK}:{self.ports[node_id]}", "log_level": 0})
        with suppress(KafkaException):
            return admin.list_topics(timeout=METADATA_TIMEOUT_SECONDS)
        return None

    def _build_properties(self, node_id):
        replication_listener = f"REPLICATION://{LOOPBACK}:{self._replication_ports[node_id]}"
        controller_listener = f"CONTROLLER://{LOOPBACK}:{self._controller_ports[node_id]}"
        client_listener = f"PLAINTEXT://{LOOPBACK}:{self.ports[node_id]}"
        voters = (f"{voter_id}@{LOOPBACK}:{port}" for voter_id, port in self._controller_ports.items())
        return {
            "node.id": node_id,
            "listeners": f"{client_listener},{replication_listener},{controller_listener}",
            "advertised.listeners": f"PLAINTEXT://{self.get_broker_address(node_id)},{replication_listener}",
            "listener.security.protocol.map": ",REPLICATION:PLAINTEXT",
            "inter.broker.listener.name": "REPLICATION",
            "controller.quorum.voters": ",".join(voters),
            **REPLICATION_PROPERTIES,
            **self._properties,
        }

    def _kill_all_brokers(self):
        """Kill every node: a controlled shutdown of the last one would wait for a quorum."""
        for node_id in list(self._processes):
            self.kill_broker(node_id)


def set_topic_config(admin, topic, config):
    """Set the entries of `config` on `topic` through the AdminClient `admin`, and wait until they apply."""
    entries = [
        ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        for name, value in config.items()
    ]
    resource = ConfigResource("topic", topic, incremental_configs=entries)
    admin.incremental_alter_configs([resource])[resource].result()
    expected = {name: str(value) for name, value in config.items()}
    wait_until(lambda: read_topic_config(admin, topic).items() >= expected.items())


def read_topic_config(admin, topic):
    """Return the effective configuration of `topic`, through the AdminClient `admin`."""
    resource = ConfigResource("topic", topic)
    return {
        name: entry.value for name, entry in admin.describe_configs([resource])[resource].result().items()
    }
