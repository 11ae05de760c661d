"""The store without workers, while its Redis fails over, is resharded, is slow or is configured wrongly."""

import asyncio
import sys
import time
import traceback

import pytest

from harness import LOOPBACK, wait_until
from hybridrec import Problem
from hybridrec.errors import UnreachableError
from hybridrec.local.process import Process, find_free_port
from hybridrec.ops.checks.redis import check_redis
from hybridrec.store.client import calls
from hybridrec.store.client.latency import limit_latency
from hybridrec.store.connection import open_store
from hybridrec.store.histories import read_histories
from redis_topologies import RedisCluster, RedisNode, compute_shard_slot, create_acl_user
from store_events import make_settings, write_events

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster"), primary_count=2, has_replicas=False) as cluster:
        yield cluster


@pytest.fixture
def node(tmp_path):
    with RedisNode(tmp_path / "redis") as node:
        yield node


async def collect_checks(settings):
    """Return whether every check of Redis passes, and their messages as one text."""
    results = [result async for result in check_redis(settings)]
    return all(result.passed for result in results), "\n".join(result.message for result in results)


async def test_scan_is_complete_although_its_key_migrates(cluster):
    async with open_store(make_settings(cluster.url)) as store:
        members = {b"%d" % index for index in range(6000)}
        await store.execute_command("SADD", 0, "tag_ids", *members)
        pages = store.scan_pages("SSCAN", 0, "tag_ids")
        scanned_members = {*await anext(pages), *await anext(pages)}
        with cluster.hold_migration(compute_shard_slot(store.settings.name, 0)):
            pass
        async for page in pages:
            scanned_members.update(page)
    assert scanned_members == members


async def test_interrupted_migration_to_a_new_node_is_named_and_users_are_read(cluster, monkeypatch):
    monkeypatch.setattr(calls, "MIGRATION_TIMEOUT_SECONDS", 0.1)
    async with open_store(make_settings(cluster.url, shards=1)) as store:
        users = list("abcdefghijklmnopqrst")
        await write_events(store, "purchases", [{"user": user, "item": "x"} for user in users])
        with cluster.hold_migration(compute_shard_slot(store.settings.name, 0), cluster.add_primary()):
            for user in users:
                assert await read_histories(store, [user]) != [b""]
            with pytest.raises(UnreachableError, match="--cluster fix"):
                await read_histories(store, users)
        assert all(await read_histories(store, users))


async def test_cluster_is_reached_through_any_address_of_the_url(cluster):
    url = f"redis://{LOOPBACK}:{find_free_port()},{cluster.nodes[1].address}"
    async with open_store(make_settings(url)) as store:
        assert store.epoch


async def test_one_full_node_makes_the_cluster_full(cluster):
    full_node, other_node, *_ = cluster.nodes
    async with open_store(make_settings(cluster.url)) as store:
        other_node.client.config_set("maxmemory", "1gb")
        full_node.client.config_set("maxmemory", 1_000_000)
        try:
            server_info = await store.read_server_info()
        finally:
            for node in (full_node, other_node):
                node.client.config_set("maxmemory", 0)
    assert 0 < server_info.limit_bytes < server_info.used_bytes


async def test_frozen_node_exceeds_the_latency_limit_for_its_own_shards_only(cluster):
    async with open_store(make_settings(cluster.url, name="frozen")) as store:
        owners = [cluster.find_slot_owner(compute_shard_slot("frozen", shard)) for shard in store.shards]
        other_shard = next(shard for shard, owner in enumerate(owners) if owner is not owners[0])
        with owners[0].freeze_server(), limit_latency(0.2, arrival_time=time.monotonic()):
            with pytest.raises(UnreachableError, match="did not respond in time"):
                await store.execute_command("GET", 0, "absent")
            assert await store.execute_command("GET", other_shard, "absent") is None
        with limit_latency(1, arrival_time=time.monotonic()):
            assert await store.execute_command("GET", 0, "absent") is None


async def test_stalled_event_loop_does_not_exceed_the_latency_limit(node):
    async with open_store(make_settings(node.url)) as store:
        with limit_latency(1, arrival_time=time.monotonic()):
            reads = asyncio.gather(*(read_histories(store, ["a"]) for _ in range(200)))
        await asyncio.sleep(0)
        time.sleep(2.2)  # also longer than the timeout of the connections that are being opened
        assert await reads == [[b""]] * 200


@pytest.mark.parametrize(
    ("arguments", "has_replica", "expected_pass", "expected_text"),
    [
        ([], True, False, "set appendonly yes"),
        (["--rename-command", "CONFIG", ""], True, True, "each primary has a replica"),
        (["--rename-command", "CONFIG", ""], False, True, "could not verify"),
    ],
)
async def test_check_requires_an_append_only_file_unless_redis_is_managed(
    tmp_path, arguments, has_replica, expected_pass, expected_text
):
    with (
        RedisNode(tmp_path / "primary", ["--appendonly", "no", *arguments]) as primary,
        RedisNode(tmp_path / "replica") as replica,
    ):
        if has_replica:
            replica.client.replicaof(LOOPBACK, primary.port)
            wait_until(replica.is_synchronized)
        passed, text = await collect_checks(make_settings(primary.url))
    assert passed == expected_pass
    assert expected_text in text


async def test_check_names_what_the_acl_hides(node):
    settings = make_settings(create_acl_user([node], "shop"), name="shop")
    passed, text = await collect_checks(settings)
    assert passed
    assert "could not verify Redis's eviction" in text
    node.client.execute_command("ACL", "SETUSER", "shop", "+info")
    passed, text = await collect_checks(settings)
    assert passed
    assert "could not verify" not in text


@pytest.mark.parametrize(
    ("url_template", "expected_text"),
    [
        ("redis://user:Zq7/Xw9@{address}", "refused: invalid username-password"),
        ("redis://:Zq7/Xw9@{address}", "refused"),
        ("redis://:Zq7/Xw9@127.0.0.1:{unused_port}", "cannot reach Redis at 127.0.0.1"),
        ("redis://:Zq7/Xw9@{address}?socket_timeout=Xw9", "socket_timeout"),
        ("redis://:Zq7/Xw9@{address}?socket_Zq7=1", "unknown option"),
        ("rediss://:Zq7/Xw9@{address}?ssl_ca_certs=absent.pem", "key file of the URL is missing"),
        ("redis+sentinel://:Zq7/Xw9@{address}/shop", "is not a Sentinel"),
        ("redis://{address},127.0.0.1:{unused_port}", "is not a node of a cluster"),
    ],
)
async def test_connection_error_names_the_cause_and_no_secret(node, url_template, expected_text):
    settings = make_settings(url_template.format(address=node.address, unused_port=find_free_port()))
    with pytest.raises(Problem, match=expected_text) as error_info:
        async with open_store(settings):
            pass
    report = "".join(traceback.format_exception(error_info.value))
    assert "Zq7" not in report
    assert "Xw9" not in report


async def test_killed_backup_leaves_no_file(node, tmp_path):
    settings = make_settings(node.url)
    output_directory = tmp_path / "output"
    output_directory.mkdir()
    command = [sys.executable, "-m", "hybridrec", "backup", output_directory / "shop.backup"]
    async with open_store(settings) as store:
        await write_events(store, "purchases", [{"user": "a", "item": "x"}])
        await store.execute_command("DEL", 1, "positions")  # the backup waits for this shard to catch up
    with Process("backup", command, tmp_path / "backup.log", settings.environment) as backup:
        wait_until(lambda: node.client.exists(f"{settings.name}:{{meta}}:paused"))
        backup.child.kill()
    assert list(output_directory.iterdir()) == []
