"""A worker that is never restarted, while its Redis is resharded, fails over, fills up or restricts it."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from faults.proxy import FaultProxy
from harness import LOOPBACK, wait_until
from hybridrec.local.process import find_free_port
from hybridrec.store.connection import open_store
from hybridrec.store.records import compute_item_key
from redis_topologies import RedisCluster, RedisNode, SentinelGroup, compute_shard_slot, create_acl_user
from store_events import make_settings, read_item_key_counts
from synthetic import make_purchases

RESHARDED_USER_COUNT = 16_000


def read_stored_counts(deployment):
    """Return the count of each item key in each user's history."""

    async def read_counts():
        async with open_store(deployment.settings) as store:
            return await read_item_key_counts(store)

    return asyncio.run(read_counts())


def send_round(deployment, round_count):
    """Send one purchase for each of 100 users, and wait until the store holds `round_count` of each."""
    deployment.produce_records("purchases", [{"user": user, "item": "x"} for user in range(100)])
    wait_until(lambda: deployment.wait_for_zero_lag()["purchases"] == 100 * round_count)
    expected_counts = {compute_item_key("x"): round_count}
    assert read_stored_counts(deployment) == {str(user): expected_counts for user in range(100)}


def train_model(deployment):
    """Run `hybridrec train`, which waits for the result, and return the record of the latest stored model."""
    assert deployment.run_command("train").returncode == 0
    return deployment.fetch_body("/v1/models")["kept"][-1]


@pytest.mark.exactly_once
def test_resharding_under_traffic_loses_nothing(make_deployment, tmp_path):
    with (
        RedisCluster(tmp_path, primary_count=2, has_replicas=False) as cluster,
        make_deployment(redis=cluster.url, shards=1, roles="ingest") as deployment,
    ):
        deployment.start_worker()
        deployment.wait_for_zero_lag()
        sent_users = list(range(RESHARDED_USER_COUNT))
        deployment.produce_records("purchases", [{"user": user, "item": "x"} for user in sent_users])
        deployment.wait_for_zero_lag()
        is_resharded = threading.Event()

        def send_purchases():
            """Send purchases of new users, and of users throughout the slot."""
            while not is_resharded.wait(0.02):
                start = len(sent_users)
                users = [*range(start, start + 20), *range(start % 97, RESHARDED_USER_COUNT, 97)]
                deployment.produce_records("purchases", [{"user": user, "item": "x"} for user in users])
                sent_users.extend(users)

        def read_users():
            read_count = 0
            while not is_resharded.wait(0.005):
                read_count += 1
                assert deployment.get_purchases(str(read_count * 997 % RESHARDED_USER_COUNT))["x"] >= 1
            return read_count

        with ThreadPoolExecutor() as executor:
            sending = executor.submit(send_purchases)
            reading = executor.submit(read_users)
            try:
                cluster.reshard_slot(compute_shard_slot(deployment.settings.name, 0), cluster.add_primary())
                cluster.reshard_slot(compute_shard_slot(deployment.settings.name, "meta"))
            finally:
                is_resharded.set()
        sending.result()
        assert reading.result() > 0
        assert len(sent_users) > RESHARDED_USER_COUNT
        assert deployment.wait_for_zero_lag()["purchases"] == len(sent_users)
        item_key = compute_item_key("x")
        expected_counts = {str(user): {item_key: count} for user, count in Counter(sent_users).items()}
        assert read_stored_counts(deployment) == expected_counts


@pytest.mark.exactly_once
def test_worker_outlives_the_seed_node(make_deployment, tmp_path):
    with RedisCluster(tmp_path) as cluster, make_deployment(redis=cluster.url, roles="ingest") as deployment:
        deployment.start_worker()
        deployment.wait_for_zero_lag()
        send_round(deployment, 1)
        cluster.fail_over(cluster.nodes[0])
        send_round(deployment, 2)
        cluster.fail_over(cluster.nodes[1], kill=False)
        send_round(deployment, 3)
        wait_until(lambda: deployment.read_metric('reachable{server="redis"}') == 1)


@pytest.mark.exactly_once
def test_worker_follows_a_sentinel_failover(make_deployment, tmp_path):
    with SentinelGroup(tmp_path) as group, make_deployment(redis=group.url, roles="ingest") as deployment:
        deployment.start_worker()
        deployment.wait_for_zero_lag()
        send_round(deployment, 1)
        group.primary.kill_server()
        send_round(deployment, 2)
        assert group.replica.is_primary()
        assert deployment.run_command("check").returncode == 0

        sentinel_url = f"redis://reader:{group.SENTINEL_PASSWORD}@{group.sentinels[0].address}"
        result = deployment.run_command("status", "--redis", sentinel_url)
        assert "is a Sentinel: set `redis` to redis+sentinel://" in result.stderr


@pytest.mark.exactly_once
def test_worker_leaves_a_demoted_primary_that_keeps_its_connections(make_deployment, tmp_path):
    with RedisNode(tmp_path / "old") as old_primary, RedisNode(tmp_path / "new") as new_primary:
        new_primary.client.replicaof(LOOPBACK, old_primary.port)
        proxy = FaultProxy()
        port = proxy.add_route(old_primary.port)
        with make_deployment(redis=f"redis://{LOOPBACK}:{port}", roles="ingest") as deployment:
            deployment.callback(proxy.close)
            deployment.start_worker()
            deployment.wait_for_zero_lag()
            send_round(deployment, 1)
            wait_until(new_primary.is_synchronized)
            new_primary.client.replicaof("NO", "ONE")
            proxy.target_ports[port] = new_primary.port  # like a DNS change, it leaves connections open
            # The old primary gets no further writes, so that a read from it is stale.
            old_primary.client.replicaof(LOOPBACK, find_free_port())
            send_round(deployment, 2)
            assert deployment.get_purchases("7") == {"x": 2}
            assert "read-only replica" in deployment.read_log()


@pytest.mark.exactly_once
@pytest.mark.parametrize("is_training_due", [False, True])
def test_full_redis_serves_alerts_trims_and_loses_nothing(make_deployment, tmp_path, is_training_due):
    old_purchases = make_purchases()
    recent_purchases = [purchase | {"timestamp": purchase["timestamp"] + 10**8} for purchase in old_purchases]
    with RedisNode(tmp_path) as node, make_deployment(redis=node.url, train_every=3600) as deployment:
        deployment.start_with_model()
        if is_training_due:  # the purchases double, and no worker trains on them before Redis is full
            deployment.workers[-1].stop()
            deployment.start_worker(roles=("ingest", "serve"))
        deployment.produce_records("purchases", recent_purchases)
        deployment.wait_for_zero_lag()
        if not is_training_due:
            assert train_model(deployment)["purchases"] == len(old_purchases) + len(recent_purchases)
        node.client.config_set("maxmemory", 1)
        deployment.produce_records("purchases", [{"user": "late", "item": "tea-1"}])
        wait_until(lambda: "is full (maxmemory)" in deployment.read_log())
        wait_until(lambda: deployment.read_metric("redis_limit_bytes") == 1)
        assert "Redis is full" in deployment.run_command("check").stdout

        deployment.workers[-1].stop()
        deployment.start_worker(horizon_days=365)
        wait_until(lambda: deployment.read_metric("purchases") == len(recent_purchases))
        assert train_model(deployment)["purchases"] == len(recent_purchases)
        assert deployment.fetch_body("/v1/users/tea-fan0/recommendations")["source"] == "personal"
        assert deployment.read_metric('reachable{server="redis"}') == 1
        assert deployment.read_metric("redis_bytes") > deployment.read_metric("redis_limit_bytes")
        assert deployment.get_purchases("late") is None

        node.client.config_set("maxmemory", 0)
        wait_until(lambda: deployment.get_purchases("late") == {"tea-1": 1})
        assert "cannot reach Redis" not in deployment.read_log()


def test_every_role_and_command_runs_under_the_documented_acl(make_deployment, tmp_path):
    with RedisNode(tmp_path) as node:
        name = make_settings(node.url).name
        with make_deployment(redis=create_acl_user([node], name), name=name) as deployment:
            deployment.start_with_model()
            deployment.produce_records("tags", [{"item": "tea-1", "tag": "green", "id": 1}])
            deployment.produce_records("purchases", [{"user": "tea-fan0", "type": "forget"}])
            wait_until(lambda: deployment.read_latest_records("recommendations")["tea-fan0"] is None)
            assert deployment.fetch_body("/v1/items/tea-1/audience")
            assert deployment.read_metric("redis_bytes") > 0
            for arguments in (["check"], ["pin", 1], ["backup", tmp_path / "backup"]):
                result = deployment.run_command(*arguments)
                assert result.returncode == 0, result.stdout + result.stderr
            assert "refused" not in deployment.read_log()
        assert {entry["object"] for entry in node.client.acl_log(100)} == {"info", "config|get"}
