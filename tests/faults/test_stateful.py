"""The store against an in-memory reference, for any order and overlap in which partitions are read."""

import asyncio
import json
import uuid
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from itertools import pairwise, product

import pytest
from aiokafka import TopicPartition
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from hybridrec import Settings
from hybridrec.domain.normalize import normalize_event
from hybridrec.domain.semantics import DISMISSAL_CODE
from hybridrec.store import writer
from hybridrec.store.connection import open_store
from hybridrec.store.histories import read_histories, read_sales
from hybridrec.store.offsets import Checkpoint, read_checkpoints
from hybridrec.store.records import compute_item_key, unpack_records
from hybridrec.store.replica import CatalogueReplica
from hybridrec.store.state import read_store_state
from store_events import read_item_key_counts, run_alias_tasks

SHARD_COUNT = 3
KAFKA_TIMESTAMP_MS = 10**12
PLAIN_USERS = "abcd"
# An erasure cannot be undone, so it is combined only with merges that no other one can displace.
CONFLICTING_USERS = "efgh"  # merged in any direction, and never erased
CHAIN_USERS = "ijk"  # each is merged into the next, and the last is erased at one time
USERS = PLAIN_USERS + CONFLICTING_USERS + CHAIN_USERS
ITEMS = "xyz"
SMALL_INTEGERS = st.integers(1, 6)
PURCHASES = st.fixed_dictionaries(
    {
        "user": st.sampled_from(PLAIN_USERS),
        "item": st.sampled_from(ITEMS),
        "timestamp": SMALL_INTEGERS,
        "type": st.sampled_from(["purchase"] * 4 + ["view", "dismiss", "forget"]),
    }
)
MERGED_USER_EVENTS = st.fixed_dictionaries(
    {
        "user": st.sampled_from(CONFLICTING_USERS + CHAIN_USERS),
        "item": st.sampled_from(ITEMS),
        "timestamp": SMALL_INTEGERS,
        "type": st.sampled_from(["purchase", "view", "dismiss"]),
    }
)
MERGES = st.builds(
    lambda pair, timestamp: {"user": pair[0], "into": pair[1], "timestamp": timestamp, "type": "merge"},
    st.sampled_from(list(product(CONFLICTING_USERS, repeat=2)))
    | st.sampled_from(list(pairwise(CHAIN_USERS))),
    SMALL_INTEGERS,
)
CHAIN_ERASURE = st.just({"user": CHAIN_USERS[-1], "timestamp": 3, "type": "forget"})
EVENTS_BY_KIND = {
    "purchases": PURCHASES | PURCHASES.map(lambda event: event | {"id": event["timestamp"]}),
    "tags": st.fixed_dictionaries(
        {"item": st.sampled_from(ITEMS), "tag": st.sampled_from("pq"), "remove": st.booleans()},
        optional={"id": SMALL_INTEGERS},
    ),
    "items": st.fixed_dictionaries(
        {"item": st.sampled_from(ITEMS), "timestamp": SMALL_INTEGERS},
        optional={"title": st.sampled_from("ST"), "group": st.sampled_from("GH")},
    ),
}
ITEM_FIELDS = ("title", "group")


def deduplicate_events(events):
    """Return `events` with one copy of each event that has an idempotency key."""
    keyed_events = {json.dumps(event, sort_keys=True): event for event in events if "id" in event}
    return [*keyed_events.values(), *(event for event in events if "id" not in event)]


def apply_erasures(events):
    """Return those of `events` that are later than their user's latest erasure, or an inherited one."""
    erasure_times = defaultdict(int)
    for event in events:
        if event["type"] == "forget":
            erasure_times[event["user"]] = max(erasure_times[event["user"]], event["timestamp"])
    merged_users = {event["user"] for event in events if event["type"] == "merge"}
    for visitor, user in reversed(list(pairwise(CHAIN_USERS))):
        if visitor in merged_users:
            erasure_times[visitor] = erasure_times[user]
    return [event for event in events if event["timestamp"] > erasure_times[event["user"]]]


def find_roots(events):
    """Return the id that each of USERS counts for, after the merges among `events`."""
    roots = {user: user for user in USERS}
    merges = sorted((event["timestamp"], event["user"], event["into"]) for event in events if "into" in event)
    for _, visitor, into in merges:
        if roots[visitor] == visitor:
            roots = {user: roots[into] if root == visitor else root for user, root in roots.items()}
    return roots


class StoreMachine(RuleBasedStateMachine):
    """Appends events to simulated partitions, and writes them to a real store."""

    def __init__(self, redis_url):
        super().__init__()
        self.runner = asyncio.Runner()
        self.exit_stack = AsyncExitStack()
        self.partition_logs = defaultdict(list)  # by (kind, partition number)
        self.stale_writes = []
        store_settings = Settings(redis=redis_url, name=uuid.uuid4().hex, shards=SHARD_COUNT)
        self.store = self.runner.run(self.exit_stack.enter_async_context(open_store(store_settings)))
        self.replica = CatalogueReplica(self.store)

    def teardown(self):
        self.runner.run(self.exit_stack.aclose())
        self.runner.close()

    async def write_unread_events(self, kind, partition_number, shards):
        """Write the partition from its earliest checkpoint, to `shards` only. Return the whole BatchWrite."""
        log = self.partition_logs[kind, partition_number]
        partition = TopicPartition("t", partition_number)
        checkpoints = (await read_checkpoints(self.store, kind, [partition]))[partition]
        offsets = list(range(min(checkpoints).next_offset, len(log)))
        batch = writer.PartitionBatch(
            partition=partition,
            start_checkpoints=checkpoints,
            end_checkpoint=Checkpoint(len(log)),
            events=[normalize_event(kind, log[offset], self.store.settings).event for offset in offsets],
            offsets=offsets,
            kafka_timestamps=[KAFKA_TIMESTAMP_MS] * len(offsets),
        )
        write = writer.build_batch_write(kind, [batch], await writer.register_event_types(self.store))
        partial_write = writer.BatchWrite(write.script, {shard: write.arguments[shard] for shard in shards})
        assert (await writer.apply_batch_write(self.store, partial_write)).was_applied
        return write

    def get_events(self, kind):
        """Return every event of `kind`, by partition and then by offset."""
        logs = sorted(self.partition_logs.items())
        return [event for (log_kind, _), log in logs if log_kind == kind for event in log]

    @rule(kind=st.sampled_from(list(EVENTS_BY_KIND)), partition_number=st.integers(0, 1), data=st.data())
    def crash_during_a_write_and_recover(self, kind, partition_number, data):
        self.write_through_a_crash(kind, partition_number, data, EVENTS_BY_KIND[kind])

    @rule(partition_number=st.integers(0, 1), data=st.data())
    def crash_during_merges_and_recover(self, partition_number, data):
        events = st.one_of(MERGED_USER_EVENTS, MERGES, CHAIN_ERASURE)
        self.write_through_a_crash("purchases", partition_number, data, events)

    def write_through_a_crash(self, kind, partition_number, data, events):
        """Write some `events` to some shards, and then those and more to all."""
        shards_before_crash = data.draw(st.sets(st.integers(0, SHARD_COUNT - 1)))
        for shards in (shards_before_crash, range(SHARD_COUNT)):
            new_events = data.draw(st.lists(events, min_size=1, max_size=4))
            self.partition_logs[kind, partition_number] += new_events
            self.stale_writes.append(
                self.runner.run(self.write_unread_events(kind, partition_number, shards))
            )
            self.runner.run(run_alias_tasks(self.store, confirm=data.draw(st.booleans())))

    @rule(data=st.data())
    def replay_a_stale_write(self, data):
        if self.stale_writes:
            write = data.draw(st.sampled_from(self.stale_writes))
            assert not self.runner.run(writer.apply_batch_write(self.store, write)).was_applied

    @invariant()
    def check_histories(self):
        events = apply_erasures(deduplicate_events(self.get_events("purchases")))
        roots = find_roots(events)
        events = [event for event in events if event["type"] != "merge"]
        expected_records = Counter(
            (index, compute_item_key(event["item"]), 1000 * event["timestamp"], event["type"] == "dismiss")
            for event in events
            for index, user in enumerate(USERS)
            if roots[user] == roots[event["user"]]
        )
        records = unpack_records(self.runner.run(read_histories(self.store, USERS)))
        columns = (records.users.tolist(), records.item_keys.tolist(), records.times_ms.tolist())
        is_dismissal = (records.type_codes == DISMISSAL_CODE).tolist()
        assert Counter(zip(*columns, is_dismissal, strict=True)) == expected_records
        active_roots = {roots[event["user"]] for event in events}
        assert self.runner.run(read_item_key_counts(self.store)).keys() == active_roots

        store_state = self.runner.run(read_store_state(self.store))
        assert store_state.sum_counter("purchases") == len(events)
        assert store_state.sum_counter("users") == len(active_roots)
        sold_items = [event["item"] for event in events if event["type"] == "purchase"]
        assert +self.runner.run(read_sales(self.store)) == Counter(map(compute_item_key, sold_items))

    @invariant()
    def check_catalogue(self):
        store_state = self.runner.run(read_store_state(self.store))
        self.runner.run(self.replica.sync_catalogue(store_state))
        records = self.replica.catalogue.records

        expected_votes = Counter()
        for event in deduplicate_events(self.get_events("tags")):
            expected_votes[event["item"], event["tag"]] += -1 if event["remove"] else 1
        actual_votes = {
            (item, tag): count for item, record in records.items() for tag, count in record.votes.items()
        }
        assert actual_votes == {key: count for key, count in expected_votes.items() if count}

        expected_fields = {}
        for event in sorted(self.get_events("items"), key=lambda event: event["timestamp"]):
            expected_fields |= {(event["item"], name): event[name] for name in ITEM_FIELDS if name in event}
        actual_fields = {
            (item, name): getattr(record, name)
            for item, record in records.items()
            for name in ITEM_FIELDS
            if getattr(record, name)
        }
        assert actual_fields == expected_fields


@pytest.mark.faults
@pytest.mark.exactly_once
@pytest.mark.order_independence
def test_store_matches_an_in_memory_reference(server_addresses):
    run_state_machine_as_test(
        lambda: StoreMachine(server_addresses["redis"]),
        settings=settings(max_examples=25, stateful_step_count=15),
    )
