"""The faults of a Redis Cluster. Each returns once the cluster is whole and stable again."""

import random
import time

from faults.proxy import REQUEST_DELAY_SECONDS
from faults.store_reader import LARGE_SHARD, SHARD_COUNT
from harness import wait_until
from redis_topologies import compute_shard_slot

LOST_WRITE_SECONDS = 1  # of acknowledged writes, in a rollback or a failover
OUT_OF_MEMORY_SECONDS = 1.5
TRUNCATED_RESPONSE_COUNT = 30


class RedisFaults:
    """Each of FAULTS is a method.

    Attributes:
        resharded_user_counts: The number of users in the slot at the start of each resharding.
    """

    FAULTS = (
        "restart_redis",
        "roll_back_redis",
        "fail_over_redis",
        "freeze_redis_primary",
        "lose_seed_node",
        "reshard_slot",
        "exhaust_redis_memory",
        "truncate_redis_responses",
        "delay_redis_write",
    )

    def __init__(self, servers, deployment, store, worker_pool, *, seed):
        self.resharded_user_counts = []
        self._cluster = servers.redis
        self._proxy = servers.redis_proxy
        self._settings = deployment.settings
        self._store = store
        self._worker_pool = worker_pool
        self._rng = random.Random(seed)

    def restart_redis(self):
        """Kill a primary, and start it again at once."""
        primary = self._select_primary()
        primary.kill_server()
        self._cluster.restart_node(primary)

    def roll_back_redis(self):
        """Kill a primary and its replica, and restart the primary without the end of its append-only file."""
        primary = self._select_primary()
        replica = self._cluster.find_replica(primary)
        primary.client.config_set("auto-aof-rewrite-percentage", 0)  # until the restart
        wait_until(lambda: not _has_pending_aof_rewrite(primary))
        aof_path = max(primary.directory.glob("*/*.incr.aof"), key=lambda path: path.stat().st_mtime)
        earlier_size = aof_path.stat().st_size
        time.sleep(LOST_WRITE_SECONDS)
        replica.kill_server()
        primary.kill_server()
        with aof_path.open("r+") as aof_file:
            aof_file.truncate(earlier_size)
        primary.start_server()
        self._cluster.restart_node(replica)

    def fail_over_redis(self):
        """Kill a primary whose replica has missed its last writes, and restart it after the failover."""
        primary = self._select_primary()
        replica = self._cluster.find_replica(primary)
        with replica.freeze_server():
            primary.client.client_kill_filter(_type="replica")
            time.sleep(LOST_WRITE_SECONDS)
            primary.kill_server()
        wait_until(replica.is_primary)
        self._cluster.restart_node(primary)

    def freeze_redis_primary(self):
        """Freeze a primary until its replica has taken over. It resumes with requests in its buffers."""
        primary = self._select_primary()
        replica = self._cluster.find_replica(primary)
        with primary.freeze_server():
            wait_until(replica.is_primary)
        self._cluster.wait_until_stable()

    def lose_seed_node(self):
        """Kill the node that the `redis` setting names, as a primary. It stays down until ingest resumes."""
        seed_node = self._cluster.nodes[0]
        if not seed_node.is_primary():
            seed_node.client.execute_command("CLUSTER", "FAILOVER", "FORCE")
            wait_until(seed_node.is_primary)
        self._worker_pool.wait_until_serving()  # a worker cannot start without its seed node
        self._cluster.fail_over(seed_node)
        self._store.wait_for_ingest()
        self._cluster.restart_node(seed_node)

    def reshard_slot(self):
        """Move the slot of LARGE_SHARD to another primary with redis-cli."""
        source = self._store.find_primary(LARGE_SHARD)
        target = self._rng.choice([node for node in self._cluster.list_primaries() if node is not source])
        self.resharded_user_counts.append(self._store.count_users(LARGE_SHARD))
        self._cluster.reshard_slot(compute_shard_slot(self._settings.name, LARGE_SHARD), target)

    def exhaust_redis_memory(self):
        """Make a primary reject writes for OUT_OF_MEMORY_SECONDS."""
        client = self._select_primary().client
        client.config_set("maxmemory", client.info("memory")["used_memory"] // 2)
        time.sleep(OUT_OF_MEMORY_SECONDS)
        client.config_set("maxmemory", 0)

    def truncate_redis_responses(self):
        self._proxy.responses_to_truncate = TRUNCATED_RESPONSE_COUNT
        wait_until(lambda: self._proxy.responses_to_truncate <= 0)

    def delay_redis_write(self):
        """Deliver one batch of purchases to a node after its sender was disconnected, and has retried."""
        self._proxy.delay_pattern = f"purchases:{self._settings.topic('purchases')}:".encode()
        wait_until(lambda: not self._proxy.delay_pattern)
        time.sleep(REQUEST_DELAY_SECONDS)

    def _select_primary(self):
        """Return the primary of a random shard."""
        return self._store.find_primary(self._rng.choice([*range(SHARD_COUNT), "meta"]))


def _has_pending_aof_rewrite(node):
    persistence = node.client.info("persistence")
    return persistence["aof_rewrite_in_progress"] or persistence["aof_rewrite_scheduled"]
