"""Real Redis topologies on loopback: single nodes, a cluster with replicas, and a group under Sentinel."""

import re
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from harness import CLUSTER_SLOT_COUNT, LOOPBACK, TIMEOUT_SECONDS, wait_until
from hybridrec.local import downloads
from hybridrec.local.process import Process, find_free_port
from hybridrec.local.servers import REDIS_DURABILITY_ARGUMENTS

# The conda-forge package and the server program of each supported distribution.
DISTRIBUTIONS = {
    "redis-7": ("redis-server=7.0", "redis-server"),
    "redis-latest": ("redis-server", "redis-server"),
    "valkey": ("valkey-server", "valkey-server"),
}
SERVICE_NAME = "shop"
MANUAL_PATH = Path(__file__).parents[1] / "docs/redis.md"
ACL_PASSWORD = "Zq7/Xw9@Kp3?Vb5#"


@cache
def ensure_server(distribution):
    """Return the path of the server program of `distribution`, a key of DISTRIBUTIONS."""
    return downloads.install_from_conda(*DISTRIBUTIONS[distribution], cache_key=distribution)


def compute_shard_slot(name, shard):
    """Return the hash slot of `shard`, a number or "meta", in the deployment `name`."""
    return key_slot(f"{name}:{{{shard}}}:".encode())


def create_acl_user(nodes, name):
    """Create on `nodes` the user that the manual lists, for the deployment `name`. Return its URL."""
    command = re.search(r"^ACL SETUSER .*", MANUAL_PATH.read_text(), re.MULTILINE)[0]
    for node in nodes:
        node.client.execute_command(
            *command.replace("hybridrec", name).replace("PASSWORD", ACL_PASSWORD).split()
        )
    return f"redis://{name}:{ACL_PASSWORD}@{nodes[0].address}"


class RedisNode:
    """One server process, which runs while the context is open and keeps its port and data over restarts.

    Attributes:
        client: A client of this node alone. It decodes replies, and retries nothing.
    """

    def __init__(self, directory, arguments=(), *, distribution="redis-latest", config_text=""):
        """`arguments` override the durable defaults; `config_text` is the initial configuration file."""
        directory.mkdir(parents=True, exist_ok=True)
        config_path = directory / "redis.conf"
        config_path.write_text(config_text)
        self.directory = directory
        self.port = find_free_port()
        self.address = f"{LOOPBACK}:{self.port}"
        self.url = f"redis://{self.address}"
        self.client = redis.Redis(
            LOOPBACK, self.port, protocol=2, decode_responses=True, retry=Retry(NoBackoff(), 0)
        )
        self.process = None
        self._log_path = directory / "redis.log"
        self._command = [ensure_server(distribution), config_path, "--bind", LOOPBACK, "--port", self.port]
        self._command += ["--dir", directory]
        if "--sentinel" not in arguments:
            self._command += [*REDIS_DURABILITY_ARGUMENTS, "--repl-diskless-sync-delay", 0]
        self._command += arguments

    def __enter__(self):
        self.start_server()
        return self

    def __exit__(self, *_):
        if self.is_running:
            self.kill_server()
        self.client.close()

    @property
    def is_running(self):
        return self.process is not None

    def start_server(self):
        """Start the server, and wait until it has loaded its data."""
        self.process = Process("Redis", self._command, self._log_path)
        self.process.wait_for_port(LOOPBACK, self.port)
        wait_until(self._has_loaded_data)

    def kill_server(self):
        """End the server with SIGKILL."""
        self.process.child.kill()
        self.process.stop()
        self.process = None

    @contextmanager
    def freeze_server(self):
        """Keep the server stopped by SIGSTOP while the context is open."""
        self.process.child.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.child.send_signal(signal.SIGCONT)

    def is_primary(self):
        return self.client.info("replication")["role"] == "master"

    def is_synchronized(self):
        """Return whether this node is a primary, or a replica whose link to its primary is up."""
        return self.client.info("replication").get("master_link_status", "up") == "up"

    def _has_loaded_data(self):
        with suppress(redis.BusyLoadingError):
            with suppress(redis.AuthenticationError):
                self.client.ping()
            return True
        return False


class RedisCluster(ExitStack):
    """A Redis Cluster, which runs while the context is open.

    Attributes:
        nodes: The initial primaries, then their replicas, then added nodes. `nodes[0]` is the seed node.
    """

    def __init__(
        self,
        directory,
        *,
        primary_count=3,
        has_replicas=True,
        distribution="redis-latest",
        node_timeout_ms=2000,
    ):
        super().__init__()
        self.nodes = []
        self._directory = directory
        self._primary_count = primary_count
        self._has_replicas = has_replicas
        self._distribution = distribution
        self._node_timeout_ms = node_timeout_ms
        self._node_ids = {}
        self._bus_ports = {}

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            self._form_cluster()
            cleanup.pop_all()
        return self

    @property
    def url(self):
        """The `redis` setting that names the seed node alone."""
        return self.nodes[0].url

    @property
    def all_nodes_url(self):
        """The `redis` setting that names every node."""
        return "redis://" + ",".join(node.address for node in self.nodes)

    @property
    def running_nodes(self):
        return [node for node in self.nodes if node.is_running]

    def create_client(self):
        """Return a cluster client that starts from the running nodes. The caller closes it."""
        startup_nodes = [redis.cluster.ClusterNode(LOOPBACK, node.port) for node in self.running_nodes]
        return redis.RedisCluster(startup_nodes=startup_nodes, protocol=2)

    def list_primaries(self):
        return [node for node in self.running_nodes if node.is_primary()]

    def find_slot_owner(self, slot):
        """Return the primary that serves `slot`."""
        return next(node for node in self.list_primaries() if slot in self._list_served_slots(node))

    def find_replica(self, primary):
        """Return a running replica of `primary`."""
        return next(
            node
            for node in self.running_nodes
            if node.client.info("replication").get("master_port") == primary.port
        )

    def add_primary(self):
        """Add a primary without slots, and return it."""
        node = self._start_node()
        self._meet_nodes()
        self.wait_until_stable()
        return node

    def reshard_slot(self, slot, target=None, *, keys_per_batch=10):
        """Move `slot` to the primary `target` (by default another) with `redis-cli --cluster reshard`.

        It blocks until the slot has moved, and returns `target`. That command takes a node's lowest slots,
        so the source's lower slots move first, and stay with `target`.
        """
        source = self.find_slot_owner(slot)
        target = target or next(node for node in self.list_primaries() if node is not source)
        lower_slots = [served_slot for served_slot in self._list_served_slots(source) if served_slot < slot]
        self._reassign_empty_slots(lower_slots, source, target)
        slot_count = sum(served_slot <= slot for served_slot in self._list_served_slots(source))
        server_path = ensure_server(self._distribution)
        command = [server_path.with_name(server_path.name.replace("server", "cli"))]
        command += ["--cluster", "reshard", source.address, "--cluster-yes", "--cluster-slots", slot_count]
        command += ["--cluster-from", self._node_ids[source], "--cluster-to", self._node_ids[target]]
        command += ["--cluster-pipeline", keys_per_batch]
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False
        )
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr
        self.wait_until_stable()
        assert self.find_slot_owner(slot) is target
        return target

    @contextmanager
    def hold_migration(self, slot, target=None):
        """Move half of the keys of `slot` to `target` on entry, and finish the migration on exit."""
        source = self.find_slot_owner(slot)
        target = target or next(node for node in self.list_primaries() if node is not source)

        def migrate_keys(stride):
            keys = source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 10**6)[::stride]
            if keys:
                source.client.migrate(LOOPBACK, target.port, keys, 0, TIMEOUT_SECONDS * 1000)

        target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", self._node_ids[source])
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", self._node_ids[target])
        migrate_keys(2)
        try:
            yield
        finally:
            migrate_keys(1)
            for node in (target, source):
                node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", self._node_ids[target])
            self.wait_until_stable()

    def fail_over(self, primary, *, kill=True):
        """Replace `primary` with its replica, and return that replica once the cluster is stable.

        With `kill`, `primary` gets SIGKILL and stays down until `restart_node`. Otherwise it becomes a
        replica by CLUSTER FAILOVER.
        """
        self.wait_until_stable()
        replica = self.find_replica(primary)
        if kill:
            primary.kill_server()
        else:
            replica.client.execute_command("CLUSTER", "FAILOVER")
        wait_until(replica.is_primary)
        self.wait_until_stable()
        return replica

    def restart_node(self, node):
        """Start a killed `node`, and wait until it has rejoined the cluster."""
        node.start_server()
        self.wait_until_stable()

    def wait_until_stable(self):
        """Wait until the running nodes agree on the slots and on their roles, and replicas are linked."""

        def is_stable():
            nodes = self.running_nodes
            views = {self._read_view(node) for node in nodes}
            states = {node.client.execute_command("CLUSTER INFO")["cluster_state"] for node in nodes}
            return len(views) == 1 and states == {"ok"} and all(node.is_synchronized() for node in nodes)

        def is_loaded_and_stable():
            with suppress(redis.BusyLoadingError):
                return is_stable()
            return False

        wait_until(is_loaded_and_stable)

    def _form_cluster(self):
        primaries = [self._start_node() for _ in range(self._primary_count)]
        replicas = [self._start_node() for _ in primaries if self._has_replicas]
        for index, node in enumerate(primaries):
            first_slot = index * CLUSTER_SLOT_COUNT // len(primaries)
            last_slot = (index + 1) * CLUSTER_SLOT_COUNT // len(primaries) - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first_slot, last_slot)
        for epoch, node in enumerate(self.nodes, 1):
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        self._meet_nodes()
        for primary, replica in zip(primaries, replicas, strict=False):
            replica.client.execute_command("CLUSTER", "REPLICATE", self._node_ids[primary])
        self.wait_until_stable()

    def _start_node(self):
        bus_port = find_free_port()
        arguments = ["--cluster-enabled", "yes", "--cluster-port", bus_port]
        arguments += ["--cluster-node-timeout", self._node_timeout_ms, "--repl-ping-replica-period", 1]
        arguments += ["--cluster-allow-replica-migration", "no", "--cluster-replica-validity-factor", 0]
        directory = self._directory / f"node{len(self.nodes)}"
        node = self.enter_context(RedisNode(directory, arguments, distribution=self._distribution))
        self.nodes.append(node)
        self._node_ids[node] = node.client.execute_command("CLUSTER", "MYID")
        self._bus_ports[node] = bus_port
        return node

    def _meet_nodes(self):
        """Introduce the running nodes to each other, and wait until each knows all."""
        nodes = self.running_nodes
        for index, node in enumerate(nodes):
            for peer in nodes[:index]:
                node.client.execute_command("CLUSTER", "MEET", LOOPBACK, peer.port, self._bus_ports[peer])
        expected_ids = {self._node_ids[node] for node in nodes}
        wait_until(lambda: all(expected_ids <= {row[0] for row in _read_node_table(node)} for node in nodes))

    def _reassign_empty_slots(self, slots, source, target):
        """Give `target` those of `slots` that hold no keys, which is far quicker than resharding them."""
        pipeline = source.client.pipeline(transaction=False)
        for slot in slots:
            pipeline.execute_command("CLUSTER", "COUNTKEYSINSLOT", slot)
        empty_slots = [slot for slot, count in zip(slots, pipeline.execute(), strict=True) if not count]
        if empty_slots:
            pipeline = target.client.pipeline(transaction=True)
            pipeline.execute_command("CLUSTER", "DELSLOTS", *empty_slots)
            pipeline.execute_command("CLUSTER", "ADDSLOTS", *empty_slots)
            pipeline.execute_command("CLUSTER", "BUMPEPOCH")
            pipeline.execute()
            self.wait_until_stable()

    @staticmethod
    def _list_served_slots(node):
        node_row = next(row for row in _read_node_table(node) if "myself" in row[2])
        bounds = [text.split("-") for text in node_row[8:] if not text.startswith("[")]
        return [slot for bound in bounds for slot in range(int(bound[0]), int(bound[-1]) + 1)]

    @staticmethod
    def _read_view(node):
        """Return each node's id, primary and slots, as `node` knows them."""
        return frozenset((row[0], row[3], *row[8:]) for row in _read_node_table(node))


class SentinelGroup(ExitStack):
    """A primary, its replica and two Sentinels, which run while the context is open."""

    SENTINEL_PASSWORD = "sentinel-secret"  # of a user who has only the rights that the manual lists

    def __init__(self, directory):
        super().__init__()
        self._directory = directory

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            self._start_servers()
            cleanup.pop_all()
        return self

    @property
    def url(self):
        """The `redis` setting. Its first Sentinel is an address where nothing listens."""
        addresses = [f"{LOOPBACK}:{self._unused_port}", *(node.address for node in self.sentinels)]
        query = f"sentinel_username=reader&sentinel_password={self.SENTINEL_PASSWORD}"
        return f"redis+sentinel://{','.join(addresses)}/{SERVICE_NAME}?{query}"

    def _start_servers(self):
        self.primary = self.enter_context(RedisNode(self._directory / "primary"))
        replica_arguments = ["--replicaof", LOOPBACK, self.primary.port]
        self.replica = self.enter_context(RedisNode(self._directory / "replica", replica_arguments))
        wait_until(self.replica.is_synchronized)
        config_text = (
            f"user reader on >{self.SENTINEL_PASSWORD} +@connection +sentinel|masters\n"
            "requirepass admin-secret\n"
            f"sentinel monitor {SERVICE_NAME} {LOOPBACK} {self.primary.port} 1\n"
            f"sentinel down-after-milliseconds {SERVICE_NAME} 1500\n"
            f"sentinel failover-timeout {SERVICE_NAME} 3000\n"
        )
        self.sentinels = [
            self.enter_context(
                RedisNode(self._directory / f"sentinel{index}", ["--sentinel"], config_text=config_text)
            )
            for index in range(2)
        ]
        self._unused_port = find_free_port()


def _read_node_table(node):
    """Return the fields of each line of CLUSTER NODES."""
    return [line.split() for line in node.client.execute_command("CLUSTER", "NODES").splitlines()]
