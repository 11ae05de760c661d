"""Merged users in a real Redis: joining, erasure, limits, lost writes and backups."""

from collections import Counter
from itertools import permutations

import pytest
import redis

from hybridrec.domain.aliases import Merge, resolve_aliases
from hybridrec.store.aliases import MAX_VISITORS_PER_USER
from hybridrec.store.backup import write_backup
from hybridrec.store.connection import open_store
from hybridrec.store.erasures import EXACT_ID_PREFIX
from hybridrec.store.histories import read_histories, trim_histories
from hybridrec.store.records import compute_item_key, unpack_records
from hybridrec.store.restore import restore_backup
from hybridrec.store.state import read_store_state
from store_events import (
    KAFKA_TIMESTAMP_MS,
    make_settings,
    read_item_key_counts,
    run_alias_tasks,
    write_events,
)

ITEMS_BY_KEY = {compute_item_key(item): item for item in "abcdef"}


@pytest.fixture
async def store(server_addresses):
    async with open_store(make_settings(server_addresses["redis"], shards=4)) as store:
        yield store


def make_purchase(user, item, timestamp, **fields):
    return {"user": user, "item": item, "timestamp": timestamp} | fields


def make_merge(user, into, timestamp, **fields):
    return {"user": user, "into": into, "timestamp": timestamp, "type": "merge"} | fields


def make_erasure(user, timestamp, **fields):
    return {"user": user, "timestamp": timestamp, "type": "forget"} | fields


async def ingest_events(store, events, *, confirm=True):
    """Write `events` in one batch, and run the alias tasks. Return the announced erasures."""
    first_offset = (await read_store_state(store)).sum_counter("read")
    await write_events(store, "purchases", events, first_offset=first_offset)
    return await run_alias_tasks(store, confirm=confirm)


async def read_items(store, *users):
    """Return the items of each user's joined history as a string, in order."""
    histories = await read_histories(store, users)
    return [
        "".join(map(ITEMS_BY_KEY.get, unpack_records([history]).item_keys.tolist())) for history in histories
    ]


async def read_alias_hashes(store):
    commands = [("HGETALL", shard, "aliases") for shard in store.shards]
    return {
        user: record for fields in await store.execute_commands(commands) for user, record in fields.items()
    }


async def test_either_id_reads_the_joined_history_in_order_of_time(store):
    events = [
        make_purchase("visitor", "a", 1),
        make_purchase("user", "b", 2),
        make_merge("visitor", "user", 3),
    ]
    await ingest_events(store, [*events, make_purchase("visitor", "c", 4), make_purchase("other", "d", 5)])
    assert await read_items(store, "visitor", "user", "other", "unknown") == ["abc", "abc", "d", ""]
    assert await read_items(store, "visitor") == ["abc"]


async def test_an_order_that_was_sent_under_both_ids_counts_once(store):
    events = [make_purchase(user, item, 1, id=7) for user in ("visitor", "user") for item in "ab"]
    events += [
        make_purchase("visitor", "c", 2),
        make_purchase("user", "c", 2),
        make_merge("visitor", "user", 3),
    ]
    await ingest_events(store, events)
    assert await read_items(store, "user") == ["abcc"]


@pytest.mark.erasure
@pytest.mark.order_independence
async def test_erasing_the_user_erases_a_chain_of_visitors_in_any_order_of_arrival(store):
    for number, order in enumerate(permutations(range(4))):
        first, second, user = (f"{name}{number}" for name in ("first", "second", "user"))
        batches = [
            [make_purchase(first, "a", 1), make_purchase(second, "b", 2), make_purchase(first, "c", 9)],
            [make_merge(first, second, 3)],
            [make_merge(second, user, 4)],
            [make_erasure(user, 5)],
        ]
        announced = []
        for index in order:
            announced += await ingest_events(store, batches[index], confirm=bool(number % 2))
        assert await read_items(store, first, second, user) == ["c", "", ""], order
        assert sorted(announced) == [(first, 5000), (second, 5000)]
    await run_alias_tasks(store)
    assert await read_alias_hashes(store) == {}
    assert (await read_store_state(store)).sum_counter("users") == 24


@pytest.mark.erasure
@pytest.mark.parametrize(
    ("erased_user", "expected"),
    [("winner", ["", "", "c"]), ("loser", ["ab", "ab", ""]), ("visitor", ["", "b", "c"])],
)
async def test_an_erasure_follows_only_the_winning_merge_and_only_toward_visitors(
    store, erased_user, expected
):
    users = ("visitor", "winner", "loser")
    merges = [Merge(5000, "visitor", "loser"), Merge(4000, "visitor", "winner")]
    await ingest_events(
        store,
        [make_purchase(user, item, time) for user, item, time in zip(users, "abc", (1, 2, 3), strict=True)],
    )
    await ingest_events(store, [make_merge(user, into, time_ms // 1000) for time_ms, user, into in merges])
    await ingest_events(store, [make_erasure(erased_user, 6)])
    assert await read_items(store, *users) == expected
    aliases = await read_alias_hashes(store)
    assert erased_user.encode() not in b"".join([*aliases, *aliases.values()])
    roots, cutoffs_ms = resolve_aliases(merges, {erased_user: 6000})
    assert roots == ({"visitor": "winner"} if erased_user == "loser" else {})
    assert cutoffs_ms.keys() == {user for user, items in zip(users, expected, strict=True) if not items}


@pytest.mark.erasure
async def test_an_erased_merge_stays_erased_when_resent_and_a_new_one_counts(store):
    await ingest_events(store, [make_merge("visitor", "user", 1, id=1), make_erasure("user", 2)])
    await ingest_events(store, [make_purchase("visitor", "a", 3), make_merge("visitor", "user", 4, id=1)])
    assert await read_items(store, "visitor", "user") == ["a", ""]
    await ingest_events(store, [make_merge("visitor", "user", 5, id=2)])
    assert await read_items(store, "visitor", "user") == ["a", "a"]


@pytest.mark.erasure
async def test_an_erasure_by_a_slow_clock_covers_the_visitor(store):
    now_ms = KAFKA_TIMESTAMP_MS
    await ingest_events(
        store, [make_purchase("visitor", "a", now_ms - 20), make_merge("visitor", "user", now_ms - 10)]
    )
    assert await ingest_events(store, [make_erasure("user", now_ms - 60_000)]) == [("visitor", now_ms - 10)]
    assert await read_items(store, "visitor", "user") == ["", ""]
    assert await read_alias_hashes(store) == {}


@pytest.mark.erasure
async def test_an_announced_erasure_spares_the_later_events_before_it_in_its_partition(store):
    announcement = make_erasure("visitor", KAFKA_TIMESTAMP_MS - 60_000, id=f"{EXACT_ID_PREFIX}1")
    await ingest_events(store, [make_purchase("visitor", "a", KAFKA_TIMESTAMP_MS - 20), announcement])
    assert await read_items(store, "visitor") == ["a"]


@pytest.mark.exactly_once
async def test_a_confirmation_repairs_a_lost_refresh_and_repeats_no_other(store, server_addresses):
    shard = store.get_shard("user")

    async def read_sequence_number():
        return await store.execute_command("ZSCORE", shard, "users", "user")

    await ingest_events(store, [make_purchase("visitor", "a", 1), make_merge("visitor", "user", 2)])
    old_number = await read_sequence_number()
    await ingest_events(store, [make_purchase("visitor", "b", 3)], confirm=False)
    new_number = await read_sequence_number()
    assert new_number > old_number
    await run_alias_tasks(store)
    assert await read_sequence_number() == new_number

    await ingest_events(store, [make_purchase("visitor", "c", 4)], confirm=False)
    with redis.Redis.from_url(server_addresses["redis"]) as client:
        client.zadd(f"{store.settings.name}:{{{shard}}}:users", {"user": new_number})
    await run_alias_tasks(store)
    assert await read_sequence_number() > new_number


async def test_visitors_past_the_limit_remain_users_of_their_own(store):
    visitors = [f"visitor{index}" for index in range(MAX_VISITORS_PER_USER + 3)]
    await ingest_events(store, [make_purchase(visitor, "a", 1) for visitor in visitors])
    await ingest_events(store, [make_merge(visitor, "guest", 2) for visitor in visitors])
    event_counts = [counts.total() for counts in (await read_item_key_counts(store)).values()]
    assert Counter(event_counts) == {MAX_VISITORS_PER_USER: 1, 1: 3}
    assert (await read_store_state(store)).sum_counter("users") == 4


async def test_the_horizon_trims_visitors_and_spares_dismissals(store):
    events = [make_purchase("visitor", "a", 1), make_purchase("visitor", "b", 2, type="dismiss")]
    await ingest_events(store, [*events, make_purchase("user", "c", 9), make_merge("visitor", "user", 3)])
    await trim_histories(store, ["user"], 5000)
    assert await read_items(store, "user") == ["bc"]


async def test_a_restore_to_other_shards_keeps_aliases_and_finishes_an_erasure(store, tmp_path):
    events = [make_purchase(f"visitor{index}", item, index) for index, item in enumerate("abc", 1)]
    events += [
        make_merge("visitor1", "user", 4),
        make_merge("visitor2", "user", 4),
        make_merge("visitor3", "erased", 4),
    ]
    await ingest_events(store, events)
    await write_events(store, "purchases", [make_erasure("erased", 5)], first_offset=len(events))
    await write_backup(store, tmp_path / "backup")
    async with open_store(store.settings.model_copy(update={"shards": 3}), verify=False) as restored:
        await restore_backup(restored, tmp_path / "backup", replace=True)
        await run_alias_tasks(restored)
        assert await read_items(restored, "user", "visitor1", "visitor3") == ["ab", "ab", ""]
        assert (await read_item_key_counts(restored)).keys() == {"user"}
        assert (await read_store_state(restored)).sum_counter("users") == 1
