"""The time until the other workers have taken over from a killed one, on the fault-injection cluster."""

import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from faults.cluster import FaultCluster
from faults.servers import run_servers
from faults.store_reader import SHARD_COUNT, compute_user_shard
from harness import wait_until

TRAFFIC_OPTIONS = {"seed": 0, "large_shard_user_count": 500, "events_per_second": 300}
FAILOVER_TRIAL_COUNT = 5
PROBE_USER_COUNT = 200  # enough to reach every partition and shard
REBALANCE_SECONDS = 10  # for a new worker to get its partitions and shards


def measure_failover_seconds(cluster: FaultCluster, user_prefix: str) -> float:
    """Kill the trainer, and return the seconds until another holds the lease and new users all have lists.

    The new users' ids start with `user_prefix`. The killed worker is replaced afterwards.
    """
    worker_pool = cluster.worker_pool
    worker_pool.wait_until_serving()
    time.sleep(REBALANCE_SECONDS)
    users = [f"{user_prefix}-{index}" for index in range(PROBE_USER_COUNT)]
    producer = cluster.deployment.create_producer()
    worker_pool.kill_worker(wait_until(worker_pool.find_trainer), replace=False)
    start_time = time.monotonic()
    for user in users:
        purchase = json.dumps({"user": user, "item": 1})
        producer.produce(cluster.deployment.settings.topic("purchases"), purchase, user)
    producer.flush(10)
    clients = [cluster.store.find_primary(shard).client for shard in range(SHARD_COUNT)]

    def has_published_list(user: str) -> bool:
        shard = compute_user_shard(user)
        return clients[shard].hexists(cluster.store.build_key(shard, "lists"), user)

    wait_until(lambda: all(map(has_published_list, users)) and worker_pool.find_trainer())
    failover_seconds = time.monotonic() - start_time
    worker_pool.add_or_remove_worker()
    return failover_seconds


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as directory,
        run_servers(Path(directory)) as servers,
        FaultCluster(servers, Path(directory), **TRAFFIC_OPTIONS) as cluster,
    ):
        cluster.wait_for_first_model()
        for trial in range(FAILOVER_TRIAL_COUNT):
            print(f"Failover took {measure_failover_seconds(cluster, f'probe{trial}'):.1f} s", flush=True)
