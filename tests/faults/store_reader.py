"""Reading a deployment's keys from the Redis Cluster, with neither the proxy nor any code of the product."""

import time
from contextlib import suppress

import redis
from xxhash import xxh3_64_intdigest

from harness import LOOPBACK, wait_until
from redis_topologies import compute_shard_slot

SHARD_COUNT = 16
POLL_DELAY_SECONDS = 0.15  # each poll sends every node a command for each shard
# Resharding moves a node's lowest slots, so this shard can move alone.
LARGE_SHARD = min(range(SHARD_COUNT), key=lambda shard: compute_shard_slot("", shard))


def compute_user_shard(user):
    return xxh3_64_intdigest(user.encode()) % SHARD_COUNT


class StoreReader:
    """Reads the keys of the deployment `name`. A shard is a number or "meta"."""

    def __init__(self, redis_cluster, name):
        self._cluster = redis_cluster
        self._name = name

    def build_key(self, shard, key):
        return f"{self._name}:{{{shard}}}:{key}"

    def find_primary(self, shard):
        """Return the RedisNode that serves `shard`."""
        return self._cluster.find_slot_owner(compute_shard_slot(self._name, shard))

    def connect_to_shard(self, shard):
        """Return a client of the primary of `shard`, whose replies are bytes. The caller closes it."""
        return redis.Redis(LOOPBACK, self.find_primary(shard).port)

    def count_users(self, shard):
        """Return the number of histories in `shard`."""
        return len(self.find_primary(shard).client.keys(self.build_key(shard, "history:*")))

    def wait_for_ingest(self):
        """Wait until the purchase count of every shard has grown. It may overlap any fault."""
        initial_counts = {}
        grown_shards = set()

        def have_all_grown():
            time.sleep(POLL_DELAY_SECONDS)
            for shard, count in self._read_purchase_counts().items():
                if count > initial_counts.setdefault(shard, count):
                    grown_shards.add(shard)
            return len(grown_shards) == SHARD_COUNT

        wait_until(have_all_grown)

    def _read_purchase_counts(self):
        """Return the purchase count of each shard that some node serves at this moment."""
        counts = {}
        for node in self._cluster.running_nodes:
            pipeline = node.client.pipeline(transaction=False)
            for shard in range(SHARD_COUNT):
                pipeline.hget(self.build_key(shard, "state"), "purchases")
            with suppress(redis.RedisError):
                replies = pipeline.execute(raise_on_error=False)
                counts |= {shard: int(reply) for shard, reply in enumerate(replies) if isinstance(reply, str)}
        return counts
