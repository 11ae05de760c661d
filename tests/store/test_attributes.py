"""Items' prices and attributes in a real Redis, and in the serving state that follows it."""

import json
import random
from itertools import permutations

import pytest

from debezium_records import Table
from hybridrec.domain.debezium import UNAVAILABLE_VALUES
from hybridrec.domain.sources import RecordReader
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.serve.follower import StateFollower
from hybridrec.serve.state import build_eligible_items
from hybridrec.store.backup import write_backup
from hybridrec.store.connection import open_store
from hybridrec.store.models import get_data_version
from hybridrec.store.replica import CatalogueReplica
from hybridrec.store.restore import restore_backup
from hybridrec.store.row_writes import write_row_changes
from hybridrec.store.state import read_store_state
from redis_topologies import RedisNode
from store_events import make_settings, write_events

pytestmark = pytest.mark.integration

SOURCES = [
    {"topic": topic, "kind": "items", "format": "debezium", "fields": {"item": "id"} | fields}
    for topic, fields in {
        "products": {"price": "price", "attributes": "specs", "attributes.brand": "brand"},
        "stock": {"attributes": {"stock": "units"}},
    }.items()
]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with RedisNode(tmp_path_factory.mktemp("redis")) as node:
        yield node


@pytest.fixture
async def store(node):
    async with open_store(make_settings(node.url, sources=SOURCES, shards=2)) as store:
        yield store


class ItemTopic:
    """Writes item updates at consecutive offsets, and follows them with one replica."""

    def __init__(self, store):
        self.store = store
        self.replica = CatalogueReplica(store)
        self.offset = 0

    async def write_updates(self, *updates):
        await write_events(self.store, "items", updates, first_offset=self.offset)
        self.offset += len(updates)

    async def write_rows(self, topic, records):
        reader = RecordReader("items", self.store.settings)
        changes = [change for record in records for change in reader.read_events(topic, record).row_changes]
        await write_row_changes(self.store, "items", changes, {})

    async def read_record(self, item_id):
        await self.replica.sync_catalogue(await read_store_state(self.store))
        return self.replica.catalogue.records[item_id]


async def test_each_attribute_keeps_its_latest_write_in_any_order(store):
    writes = [
        {"price": 5, "attributes": {"color": "red", "size": 4, "sale": True}},
        {"attributes": None},
        {"price": 7.5, "attributes": {"color": "red", "stores": ["north"]}},
        {"attributes": {"stores": None, "sale": False}},
    ]
    topic = ItemTopic(store)
    for number, order in enumerate(permutations(range(len(writes)))):
        for index in order:
            await topic.write_updates({"item": number, "timestamp": 1_600_000_000 + index} | writes[index])
            record = await topic.read_record(str(number))
        assert record.price == 7.5
        assert record.attributes == {"color": "red", "size": None, "stores": None, "sale": False}


async def test_backup_keeps_attributes_and_their_versions(store, tmp_path):
    topic = ItemTopic(store)
    await topic.write_updates(
        {"item": "a", "attributes": None, "timestamp": 1_600_000_002},
        {"item": "a", "price": 3, "attributes": {"color": "red"}, "timestamp": 1_600_000_003},
    )
    await write_backup(store, tmp_path / "backup")
    async with open_store(store.settings.model_copy(update={"shards": 3}), verify=False) as restored_store:
        await restore_backup(restored_store, tmp_path / "backup", replace=True)
        topic.store = restored_store
        topic.replica = CatalogueReplica(restored_store)
        late_attributes = {"color": "blue", "size": 4}
        await topic.write_updates({"item": "a", "attributes": late_attributes, "timestamp": 1_600_000_001})
        record = await topic.read_record("a")
    assert (record.price, record.attributes) == (3, {"color": "red", "size": None})


async def test_row_replaces_its_own_attributes_only(store):
    topic = ItemTopic(store)
    products, stock = Table(), Table()
    stock.upsert_row({"id": "a", "units": 9})
    await topic.write_rows("stock", stock.records)
    for specs, expected in [
        (json.dumps({"color": "red", "size": 4}), {"color": "red", "size": 4}),
        (UNAVAILABLE_VALUES[0], {"color": "red", "size": 4}),
        (json.dumps({"size": 5}), {"color": None, "size": 5}),
        (None, {"color": None, "size": None}),
    ]:
        products.upsert_row({"id": "a", "price": 2.5, "brand": "acme", "specs": specs})
        await topic.write_rows("products", products.records[-1:])
        assert (await topic.read_record("a")).attributes == expected | {"brand": "acme", "stock": 9}
    products.delete_row("a")
    await topic.write_rows("products", products.records[-2:])
    record = await topic.read_record("a")
    assert (record.tombstone, record.price, record.attributes["brand"]) == (True, 2.5, "acme")


async def test_stale_row_adds_no_attribute(store):
    topic = ItemTopic(store)
    products = Table()
    products.upsert_row({"id": "a", "specs": {"color": "red"}})
    products.upsert_row({"id": "a", "specs": {"size": 5}})
    for record in reversed(products.records):
        await topic.write_rows("products", [record])
    assert (await topic.read_record("a")).attributes == {"color": None, "size": 5}


async def test_only_content_changes_the_data_version(store):
    async def read_data_version():
        return get_data_version(await read_store_state(store), store.settings.options)

    topic = ItemTopic(store)
    await topic.write_updates({"item": "a", "title": "Lamp"})
    version = await read_data_version()
    for fields in [{"price": 3}, {"attributes": {"n": 1}}, {"attributes": None}, {"available": False}]:
        await topic.write_updates({"item": "a", "title": "Lamp"} | fields)
        assert await read_data_version() == version
    for update in [{"item": "a", "title": "Desk lamp", "price": 4}, {"item": "new", "price": 4}]:
        await topic.write_updates(update)
        new_version = await read_data_version()
        assert new_version.changelog_checksum != version.changelog_checksum
        version = new_version


async def test_price_change_keeps_the_model_and_the_eligible_items(store):
    topic = ItemTopic(store)
    follower = StateFollower(store, Scheduler())
    await topic.write_updates({"item": "a", "title": "Lamp"}, {"item": "b", "parent": "a"})
    await follower.sync_state()
    follower.take_changed_ids()
    old = follower.state
    await topic.write_updates({"item": "b", "price": 3, "attributes": {"color": "red"}})
    await follower.sync_state()
    new = follower.state
    assert (new.catalogue.records["b"].price, new.catalogue.changed_ids) == (3, {"a", "b"})
    assert (new.model is old.model, new.eligible is old.eligible) == (True, True)
    assert new.generation > old.generation == follower.ranking_generation
    assert not follower.take_changed_ids()


async def test_incremental_state_equals_one_built_from_the_whole_catalogue(store):
    generator = random.Random(0)
    item_ids = list("abcdefgh")
    values = {
        "price": [1, 2],
        "title": ["Lamp", "Desk"],
        "available": [True, False],
        "parent": [None, None, *item_ids, "unlisted"],
        "launches": [None, "2200-01-01"],
        "expires": [None, "2001-01-01"],
    }
    topic = ItemTopic(store)
    follower = StateFollower(store, Scheduler())
    for _ in range(150):
        name = generator.choice(list(values))
        await topic.write_updates({"item": generator.choice(item_ids), name: generator.choice(values[name])})
        await follower.sync_state()
        state = follower.state
        former_ids = state.model.item_rows.keys() - state.catalogue.products.keys()
        now_ms = 1.7e12
        assert state.ineligible_ids == state.catalogue.find_ineligible(now_ms) | former_ids
        discontinued_ids = state.catalogue.find_ineligible(now_ms, allow_prelaunch=True)
        assert state.discontinued_ids == discontinued_ids | former_ids
        expected = build_eligible_items(state.model, state.ineligible_ids)
        assert state.eligible.mask.tolist() == expected.mask.tolist()
