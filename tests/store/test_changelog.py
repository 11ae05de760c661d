"""Cursors after Redis has lost writes, and has failed over to a node whose clock is behind."""

import time

import pytest

from hybridrec.store.changelog import ChangelogReader, ItemIdReader
from hybridrec.store.connection import open_store
from hybridrec.store.coordination import replace_publishers
from hybridrec.store.publications import ShardProgress, count_pending_lists, write_list_publications
from hybridrec.store.state import read_store_state
from store_events import write_events

pytestmark = pytest.mark.list_freshness

CLOCK_SKEW_MS = 600_000


@pytest.fixture
async def store(make_deployment):
    """A store of one shard, with one purchase that was written by a clock CLOCK_SKEW_MS ahead."""
    async with open_store(make_deployment(shards=1).settings) as store:
        time_ms = int(time.time() * 1000) + CLOCK_SKEW_MS
        await store.execute_command("HSET", 0, "state", "users_changed", time_ms * 1000)
        await store.execute_command("XADD", 0, "names", f"{time_ms}-0", "ids", b"\x90")  # an empty array
        await write_events(store, "purchases", [{"user": "early", "item": "early"}])
        yield store


async def roll_back_and_write(store):
    """Undo every write to the shard, and write another purchase by the real clock."""
    keys = ("state", "positions", "users", "names", "sold", "history:early")
    await store.execute_commands(("DEL", 0, key) for key in keys)
    await write_events(store, "purchases", [{"user": "late", "item": "late"}])


async def test_readers_see_changes_whose_sequence_numbers_are_below_their_cursors(store):
    changelog_reader = ChangelogReader("users", store.shards)
    id_reader = ItemIdReader(store)

    async def poll_users_and_items():
        store_state = await read_store_state(store)
        pages = changelog_reader.poll_pages(store, store_state)
        return [user async for page in pages for user in page.values], await id_reader.poll_ids(store_state)

    assert await poll_users_and_items() == (["early"], {"early"})
    await roll_back_and_write(store)
    assert await poll_users_and_items() == (["late"], {"late"})
    assert await poll_users_and_items() == ([], set())


async def test_publisher_cursor_from_before_the_rollback_skips_no_pending_list(store):
    (cursor,) = (await read_store_state(store)).get_changelog_heads("users")
    await roll_back_and_write(store)
    await replace_publishers(store, {0: ""}, "publisher")
    await write_list_publications(store, "publisher", {}, {0: ShardProgress(cursor=cursor)})
    assert await count_pending_lists(store, await read_store_state(store)) == 1
