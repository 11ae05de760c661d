"""The store follows the rows of Debezium's tables, on a real Redis."""

import random
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import pytest
import redis
from aiokafka import TopicPartition

from debezium_records import LINE_SOURCE, START_TIME_MS, Table, encode_change, make_envelope, make_line
from hybridrec.domain.sources import RecordReader
from hybridrec.store import writer
from hybridrec.store.backup import write_backup
from hybridrec.store.connection import open_store
from hybridrec.store.histories import read_histories, read_sales, trim_histories
from hybridrec.store.offsets import Checkpoint, read_checkpoints
from hybridrec.store.records import compute_item_key, unpack_records
from hybridrec.store.replica import CatalogueReplica
from hybridrec.store.restore import restore_backup
from hybridrec.store.row_writes import add_row_changes, write_row_changes
from hybridrec.store.state import read_store_state
from redis_topologies import DISTRIBUTIONS, RedisNode, create_acl_user
from store_events import count_item_keys, make_settings, read_item_key_counts, write_events

pytestmark = pytest.mark.integration

USERS = [f"user{index}" for index in range(6)]
SOURCES = [
    LINE_SOURCE | {"fields": LINE_SOURCE["fields"] | {"id": "order"}},
    LINE_SOURCE | {"kind": "tags", "fields": {"item": "sku", "tag": "customer"}},
    LINE_SOURCE | {"kind": "items", "fields": {"item": "sku", "title": "name"}},
    {
        "topic": "stock",
        "format": "debezium",
        "kind": "items",
        "fields": {"item": "id", "available": "in_stock"},
    },
]


@pytest.fixture(scope="module", params=DISTRIBUTIONS)
def node(request, tmp_path_factory):
    with RedisNode(tmp_path_factory.mktemp("redis"), distribution=request.param) as node:
        yield node


@pytest.fixture
async def store(node):
    name = make_settings(node.url).name
    async with open_store(
        make_settings(create_acl_user([node], name), name=name, sources=SOURCES, shards=4)
    ) as store:
        yield store


@asynccontextmanager
async def open_restored_store(store, path, **overrides):
    await write_backup(store, path)
    async with open_store(store.settings.model_copy(update=overrides), verify=False) as restored_store:
        await restore_backup(restored_store, path, replace=True)
        yield restored_store


def read_changes(store, kind, records, topic="lines"):
    reader = RecordReader(kind, store.settings)
    return [change for record in records for change in reader.read_events(topic, record).row_changes]


async def build_table_write(store, kind, records, topic="lines"):
    """Return the write of those `records` of one partition that some shard has not read."""
    partition = TopicPartition(topic, records[0].partition)
    checkpoints = (await read_checkpoints(store, kind, [partition]))[partition]
    unread_records = [record for record in records if record.offset >= min(checkpoints).next_offset]
    batch = writer.PartitionBatch(partition, checkpoints, Checkpoint(records[-1].offset + 1))
    type_codes = await writer.register_event_types(store)
    write = writer.build_batch_write(kind, [batch], type_codes)
    return await add_row_changes(
        store, kind, write, read_changes(store, kind, unread_records, topic), type_codes
    )


async def ingest_records(store, records, kind="purchases", *, topic="lines", shards=None):
    """Ingest `records` on `shards`, or on all."""
    write = await build_table_write(store, kind, records, topic)
    arguments = {shard: write.arguments[shard] for shard in (store.shards if shards is None else shards)}
    assert (await writer.apply_batch_write(store, writer.BatchWrite(write.script, arguments))).was_applied


async def replay_records(store, records, kind="purchases"):
    await write_row_changes(
        store, kind, read_changes(store, kind, records), await writer.register_event_types(store)
    )


async def read_item_records(store):
    replica = CatalogueReplica(store)
    await replica.sync_catalogue(await read_store_state(store))
    return replica.catalogue.records


async def read_row_state_bytes(store):
    hashes = await store.execute_commands(("HGETALL", shard, "rows") for shard in store.shards)
    return b"".join(name + value for fields in hashes for name, value in fields.items())


def change_table(table, generator):
    """Make one random change to `table`."""
    action = generator.choices(["upsert", "delete", "snapshot", "resend", "truncate"], [60, 20, 2, 3, 1])[0]
    if action == "delete" and table.rows:
        table.delete_row(generator.choice(list(table.rows)))
    elif action == "snapshot":
        table.take_snapshot()
    elif action == "resend":
        table.resend_records(max(0, len(table.records) - generator.randint(1, 10)))
    elif action == "truncate":
        table.truncate_rows()
    else:
        columns = {
            "qty": generator.randint(1, 3),
            "status": generator.choice(["paid", "paid", "paid", "cancelled"]),
            "order": generator.choice([None, 1, 2]),
        }
        table.upsert_row(
            make_line(
                generator.randrange(25), generator.choice(USERS), generator.choice("abcdefgh"), **columns
            )
        )


async def assert_store_equals_table(store, kind, table):
    rows = [row for row in table.rows.values() if row["status"] == "paid"]
    records = await read_item_records(store)
    if kind == "items":
        assert {item for item, record in records.items() if not record.tombstone} == {
            row["sku"] for row in rows
        }
    elif kind == "tags":
        votes = {
            (item, tag): count for item, record in records.items() for tag, count in record.votes.items()
        }
        assert votes == Counter((row["sku"], row["customer"]) for row in rows)
    else:
        columns = unpack_records(await read_histories(store, USERS))
        purchases = zip(
            columns.users.tolist(), columns.item_keys.tolist(), columns.amounts.tolist(), strict=True
        )
        expected = [(USERS.index(row["customer"]), compute_item_key(row["sku"]), row["qty"]) for row in rows]
        assert Counter(purchases) == Counter(expected)
        assert +await read_sales(store) == Counter(compute_item_key(row["sku"]) for row in rows)
        assert records.keys() >= {row["sku"] for row in rows}
        store_state = await read_store_state(store)
        assert store_state.sum_counter("purchases") == len(rows)
        assert store_state.sum_counter("users") == len({row["customer"] for row in rows})


@pytest.mark.exactly_once
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["purchases", "tags", "items"])
async def test_store_equals_the_table_through_partial_writes_and_replays(store, kind, seed):
    generator = random.Random(seed)
    table = Table()
    table.upsert_row(make_line(0, USERS[0], "a"))
    for _ in range(10):
        for _ in range(3):
            for _ in range(generator.randint(1, 12)):
                change_table(table, generator)
            await ingest_records(store, table.records, kind, shards=generator.sample(store.shards, 2))
        await ingest_records(store, table.records, kind)
        await assert_store_equals_table(store, kind, table)
        await replay_records(store, generator.choices(table.records, k=10), kind)
        await assert_store_equals_table(store, kind, table)


@pytest.mark.order_independence
@pytest.mark.parametrize("seed", range(4))
async def test_truncations_and_moved_rows_are_independent_of_partition_order(store, seed):
    generator = random.Random(seed)
    table = Table()
    for index in range(120):
        change_table(table, generator)
        if index == 80:
            table.truncate_rows()
    records_by_partition = defaultdict(list)
    for record in table.records:  # as if partitions were added halfway
        partition = sum(record.key or b"") % (2 if record.offset < len(table.records) // 2 else 5)
        records = records_by_partition[partition]
        records.append(record._replace(partition=partition, offset=len(records)))
    for records in generator.sample(list(records_by_partition.values()), len(records_by_partition)):
        await ingest_records(store, records)
    await assert_store_equals_table(store, "purchases", table)


@pytest.mark.exactly_once
@pytest.mark.parametrize("kind", ["purchases", "tags", "items"])
async def test_store_equals_the_table_after_a_shard_loses_its_last_writes(store, node, kind):
    generator = random.Random(0)
    table = Table()
    table.upsert_row(make_line(0, USERS[0], "a"))
    await ingest_records(store, table.records, kind)
    with redis.Redis.from_url(node.url) as client:
        for shard in store.shards:
            pattern = f"{store.settings.name}:{{{shard}}}:*"
            dumps = {key: client.dump(key) for key in client.keys(pattern)}
            for _ in range(40):
                change_table(table, generator)
            await ingest_records(store, table.records, kind)
            client.delete(*client.keys(pattern))
            for key, dump in dumps.items():
                client.restore(key, 0, dump)
            await ingest_records(store, table.records, kind)
            await assert_store_equals_table(store, kind, table)


async def test_offsets_order_a_partition_whose_clock_goes_back(store):
    table = Table()
    table.upsert_row(make_line(1, "ada", "a"))
    table.time_ms -= 60_000
    table.upsert_row(make_line(1, "ada", "b"))
    await ingest_records(store, table.records)
    await replay_records(store, table.records[:1])
    assert await read_item_key_counts(store) == {"ada": {compute_item_key("b"): 1}}


@pytest.mark.exactly_once
async def test_write_that_missed_a_concurrent_change_is_repeated(store):
    table = Table()
    table.upsert_row(make_line(1, "ada", "a"))
    table.delete_row(1)
    write = await build_table_write(store, "purchases", table.records[1:])
    await replay_records(store, table.records[:1])
    assert not (await writer.apply_batch_write(store, write)).was_applied
    await ingest_records(store, table.records[1:])
    assert await read_item_key_counts(store) == {}


@pytest.mark.idempotency
@pytest.mark.parametrize("is_file_first", [True, False])
async def test_row_and_a_file_with_its_id_count_once(store, is_file_first):
    events = [{"user": "ada", "item": "a", "id": 7}, {"user": "ada", "item": "other", "id": 7}]
    table = Table()
    for row_id in (1, 2):
        table.upsert_row(make_line(row_id, "ada", "a", order=7))
    if is_file_first:
        await write_events(store, "purchases", events)
    await ingest_records(store, table.records)
    await write_events(store, "purchases", events, partition_number=1)
    assert await read_item_key_counts(store) == {"ada": count_item_keys([events[0], *events])}
    table.delete_row(1)
    await ingest_records(store, table.records)
    assert await read_item_key_counts(store) == {"ada": count_item_keys(events)}


@pytest.mark.erasure
@pytest.mark.parametrize("is_erasure_first", [True, False])
async def test_erased_user_stays_erased(store, is_erasure_first):
    table = Table(START_TIME_MS - 10_000)
    table.upsert_row(make_line(1, "erased", "a"))
    table.upsert_row(make_line(2, "erased", "b", order=7))
    erasure = [{"user": "erased", "type": "forget"}]
    if is_erasure_first:
        await write_events(store, "purchases", erasure)
    await ingest_records(store, table.records)
    await write_events(store, "purchases", erasure, partition_number=1)
    assert b"erased" not in await read_row_state_bytes(store)

    table.time_ms = START_TIME_MS + 10_000
    table.resend_records(0)
    table.upsert_row(make_line(1, "erased", "c", qty=2))
    table.take_snapshot()
    table.delete_row(2)
    table.upsert_row(make_line(3, "erased", "b", order=7))
    await ingest_records(store, table.records)
    await replay_records(store, table.records)
    assert await read_item_key_counts(store) == {}
    assert b"erased" not in await read_row_state_bytes(store)

    table.upsert_row(make_line(4, "erased", "later"))
    await ingest_records(store, table.records)
    assert await read_item_key_counts(store) == {"erased": {compute_item_key("later"): 1}}


async def test_trimming_deletes_the_rows_events(store):
    table = Table()
    table.upsert_row(make_line(1, "trimmed", "a"))
    await ingest_records(store, table.records)
    await trim_histories(store, ["trimmed"], START_TIME_MS)
    assert b"trimmed" not in await read_row_state_bytes(store)


async def test_rows_are_followed_after_a_restore_with_other_shards(store, tmp_path):
    table = Table()
    table.upsert_row(make_line(100, USERS[0], "truncated"))
    table.truncate_rows()
    for row_id in range(12):
        table.upsert_row(make_line(row_id, USERS[row_id % 6], "a"))
    await ingest_records(store, table.records)
    async with open_restored_store(store, tmp_path / "backup", shards=7) as restored_store:
        for row_id in range(6):
            table.delete_row(row_id)
        await ingest_records(restored_store, table.records)
        await replay_records(restored_store, table.records[:1])
        await assert_store_equals_table(restored_store, "purchases", table)


async def test_item_is_hidden_while_one_of_its_tables_has_no_row(store):
    products = Table()
    products.upsert_row(make_line(1, 0, "a", name="Teapot"))
    products.upsert_row(make_line(1, 0, "a", name="__debezium_unavailable_value"))
    products.delete_row(1)
    await ingest_records(store, products.records, "items")
    await write_events(store, "items", [{"item": "from a file", "title": "Jug"}])
    stock_records = [
        encode_change(
            {"id": "a"}, make_envelope("u", {"id": "a", "in_stock": True}, time_ms=2 * START_TIME_MS)
        ),
        encode_change({"id": "from a file"}, make_envelope("d"))._replace(offset=1),
    ]
    await ingest_records(store, stock_records, "items", topic="stock")
    records = await read_item_records(store)
    assert (records["a"].title, records["a"].tombstone, records["from a file"].tombstone) == (
        "Teapot",
        True,
        True,
    )

    products.upsert_row(make_line(2, 0, "a", name="Pot"))
    await ingest_records(store, products.records, "items")
    record = (await read_item_records(store))["a"]
    assert (record.title, record.available, record.tombstone) == ("Pot", True, None)
