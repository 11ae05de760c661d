"""The store without workers: on each distribution, as one node and as a cluster, under the documented ACL."""

import asyncio
import random

import msgspec
import pytest

from hybridrec import Problem
from hybridrec.domain.responses import ModelRecord
from hybridrec.store import models, publications, writer
from hybridrec.store.backup import write_backup
from hybridrec.store.connection import META, open_store
from hybridrec.store.coordination import TrainerLease, replace_publishers
from hybridrec.store.histories import read_histories, read_sales
from hybridrec.store.records import compute_item_key, count_events
from hybridrec.store.replica import CatalogueReplica
from hybridrec.store.restore import restore_backup
from hybridrec.store.state import read_store_state
from redis_topologies import DISTRIBUTIONS, RedisCluster, RedisNode, compute_shard_slot, create_acl_user
from store_events import build_write, count_item_keys, make_settings, read_item_key_counts, write_events

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module", params=DISTRIBUTIONS)
def servers(request, tmp_path_factory):
    """A single node and a cluster of one distribution."""
    directory = tmp_path_factory.mktemp(request.param)
    with (
        RedisNode(directory / "single", distribution=request.param) as node,
        RedisCluster(directory, primary_count=2, has_replicas=False, distribution=request.param) as cluster,
    ):
        yield node, cluster


def make_restricted_settings(nodes):
    """Return the settings of a new store on `nodes`, with a user who has the documented ACL."""
    name = make_settings(nodes[0].url).name
    return make_settings(create_acl_user(nodes, name), name=name)


@pytest.fixture(params=["single", "cluster"])
async def store(request, servers):
    node, cluster = servers
    nodes = [node] if request.param == "single" else cluster.nodes
    async with open_store(make_restricted_settings(nodes)) as store:
        yield store


@pytest.mark.exactly_once
async def test_retried_or_partially_applied_batch_counts_once(store):
    events = [{"user": index % 500, "item": index % 9001} for index in range(20_000)]
    interrupted_write = await build_write(store, "purchases", events[:15_000])
    even_shard_arguments = {shard: interrupted_write.arguments[shard] for shard in store.shards[::2]}
    half_write = writer.BatchWrite(interrupted_write.script, even_shard_arguments)
    assert (await writer.apply_batch_write(store, half_write)).was_applied
    stale_write = await build_write(store, "purchases", events)
    await write_events(store, "purchases", events)
    assert not (await writer.apply_batch_write(store, stale_write)).was_applied
    assert not (await writer.apply_batch_write(store, interrupted_write)).was_applied
    await write_events(store, "purchases", events[10_000:], first_offset=10_000)

    store_state = await read_store_state(store)
    assert store_state.sum_counter("purchases") == 20_000
    assert store_state.sum_counter("users") == 500
    expected_counts = {str(user): count_item_keys(events[user::500]) for user in range(500)}
    assert await read_item_key_counts(store) == expected_counts
    assert await read_sales(store) == count_item_keys(events)


@pytest.mark.order_independence
@pytest.mark.parametrize("seed", range(4))
async def test_state_is_independent_of_partition_order(store, seed):
    batches = [
        ("purchases", [{"user": "a", "item": "early", "timestamp": 10}, {"user": "b", "item": "x", "id": 1}]),
        ("purchases", [{"user": "a", "type": "forget", "timestamp": 20}]),
        ("purchases", [{"user": "a", "item": "late", "timestamp": 30}, {"user": "b", "item": "x", "id": 1}]),
        ("purchases", [{"user": "c", "item": "x", "timestamp": "2999-01-01"}]),
        ("purchases", [{"user": "c", "type": "forget"}]),
        ("items", [{"item": "x", "title": "old", "group": "brand", "tags": ["a"], "timestamp": 10}]),
        ("items", [{"item": "x", "title": "new", "tags": ["b"], "timestamp": 20}]),
        ("tags", [{"item": "x", "tag": "red", "remove": True}]),
        ("tags", [{"item": "x", "tags": ["red", "b"]}, {"item": "x", "tag": "red"}]),
    ]
    for partition_number in random.Random(seed).sample(range(len(batches)), len(batches)):
        kind, events = batches[partition_number]
        await write_events(store, kind, events, partition_number=partition_number)

    expected_counts = {"a": {compute_item_key("late"): 1}, "b": {compute_item_key("x"): 1}}
    assert await read_item_key_counts(store) == expected_counts
    store_state = await read_store_state(store)
    assert store_state.sum_counter("purchases") == 2
    assert store_state.sum_counter("users") == 2
    replica = CatalogueReplica(store)
    await replica.sync_catalogue(store_state)
    product = replica.catalogue.products["x"]
    assert product.title == "new"
    assert product.group == "brand"
    assert product.tags == {"b": 2, "red": 1}


@pytest.mark.fencing
async def test_only_the_lease_holder_publishes_a_model(store):
    record = ModelRecord(
        model=1, purchases=0, users=0, items=0, bytes=0, seconds=0, kind="hybrid", refresh=False, ndcg=None
    )
    data_version = models.get_data_version(await read_store_state(store), store.settings.options)
    expired_lease = TrainerLease(store)
    current_lease = TrainerLease(store)
    assert await expired_lease.try_acquire()
    assert not await current_lease.try_acquire()
    await store.execute_command("DEL", META, "trainer")  # as if it expired while its holder was paused
    assert await current_lease.try_acquire()
    assert not await models.publish_model(expired_lease, b"stale", record, data_version)

    snapshot = random.Random(0).randbytes(2 * models.CHUNK_BYTES + 5)
    for version in range(1, 6):
        versioned_record = msgspec.structs.replace(record, model=version)
        assert await models.publish_model(current_lease, snapshot, versioned_record, data_version)
    assert (await read_store_state(store)).active_model_version == 5
    assert await models.download_snapshot(store, 2) == b""
    assert await models.download_snapshot(store, 5) == snapshot


@pytest.mark.fencing
async def test_list_publications_are_found_by_item_and_ignore_a_fenced_publisher(store):
    publications_by_user = {
        f"u{index}": publications.ListPublication(
            item_hashes=b"".join(publications.compute_short_hashes(["x", f"y{index % 2}"])),
            is_personal=True,
            computed_at_ms=0,
            event_count=0,
        )
        for index in range(40)
    }
    await replace_publishers(store, dict.fromkeys(store.shards, ""), "owner")
    await publications.write_list_publications(store, "owner", publications_by_user, {})
    await publications.write_list_publications(store, "fenced", dict.fromkeys(publications_by_user), {})
    users = []
    for shard in store.shards:
        users += await publications.find_lists_containing(store, shard, ["y1"])
    assert sorted(users) == sorted(list(publications_by_user)[1::2])


@pytest.mark.gap_detection
async def test_store_with_another_format_or_shard_count_is_rejected(store):
    with pytest.raises(Problem, match="has 16 shards"):
        async with open_store(store.settings.model_copy(update={"shards": 4})):
            pass
    await store.execute_command("HSET", META, "state", "format", 2)
    with pytest.raises(Problem, match="has format 2"):
        await store.verify_format()


async def test_backup_is_restored_over_the_store(store, tmp_path):
    events = [{"user": index % 50, "item": index} for index in range(200)]
    await write_events(store, "purchases", events)
    expected_counts = await read_item_key_counts(store)
    await write_backup(store, tmp_path / "backup")
    await write_events(store, "purchases", [{"user": "later", "item": "x"}], first_offset=200)
    await restore_backup(store, tmp_path / "backup", replace=True)
    assert await read_item_key_counts(store) == expected_counts
    assert (await store.read_server_info()).used_bytes > 0


@pytest.mark.exactly_once
async def test_half_migrated_shard_is_neither_written_nor_misread(servers):
    _, cluster = servers
    async with open_store(make_restricted_settings(cluster.nodes)) as store:
        users = store.group_by_shard(map(str, range(800)))[0]
        events = [{"user": user, "item": "x"} for user in users]
        await write_events(store, "purchases", events)
        store_state = await read_store_state(store)

        with cluster.hold_migration(compute_shard_slot(store.settings.name, 0)):
            assert await read_store_state(store) == store_state
            for user in users:
                assert list(map(count_events, await read_histories(store, [user]))) == [1]
            histories = asyncio.create_task(read_histories(store, users))
            counts = asyncio.create_task(read_item_key_counts(store))
            write = asyncio.create_task(write_events(store, "purchases", events, first_offset=len(events)))
            finished_tasks, _ = await asyncio.wait([histories, counts, write], timeout=1)
            assert not finished_tasks

        await write
        assert all(await histories)
        assert (await counts).keys() == set(users)
        assert await read_item_key_counts(store) == {user: {compute_item_key("x"): 2} for user in users}
