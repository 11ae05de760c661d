"""Revenue, enrollments and the outcomes of experiments, in a real Redis."""

import asyncio
from collections import Counter

import pytest

from debezium_records import LINE_SOURCE, START_TIME_MS, Table, make_line
from hybridrec.domain.sources import RecordReader
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.serve.experiments import ExperimentTracker, enroll_user, select_arm
from hybridrec.serve.follower import StateFollower
from hybridrec.settings import Experiment
from hybridrec.store import writer
from hybridrec.store.backup import write_backup
from hybridrec.store.connection import open_store
from hybridrec.store.enrollments import Enrollment, write_enrollment
from hybridrec.store.histories import trim_histories
from hybridrec.store.restore import restore_backup
from hybridrec.store.row_writes import write_row_changes
from hybridrec.store.state import read_store_state
from store_events import make_settings, run_alias_tasks, write_events

ARMS = {"incumbent": "external", "ours": "external"}
EXPERIMENT = Experiment(arms=ARMS)
SOURCE = LINE_SOURCE | {"fields": LINE_SOURCE["fields"] | {"id": "order", "price": "price"}}
ENROLLMENT_SECONDS = 100


def create_tracker(store):
    scheduler = Scheduler()
    return ExperimentTracker(store, StateFollower(store, scheduler), scheduler)


class Shop:
    """A store with the experiment `home`, and one tracker that follows it throughout a test."""

    def __init__(self, store):
        self.store = store
        self.tracker = create_tracker(store)

    async def enroll_user(self, user, arm="ours", seconds=ENROLLMENT_SECONDS):
        await write_enrollment(self.store, user, Enrollment("home", arm, int(1000 * seconds)), ARMS)

    async def ingest_events(self, *events):
        """Write `events`, which by default are by `ada`, of the item `a`, and after her enrollment."""
        defaults = {"user": "ada", "timestamp": ENROLLMENT_SECONDS + 10}
        events = [
            defaults | ({} if event.get("type") in ("merge", "forget") else {"item": "a"}) | event
            for event in events
        ]
        first_offset = (await read_store_state(self.store)).sum_counter("read")
        await write_events(self.store, "purchases", events, first_offset=first_offset)
        await run_alias_tasks(self.store)

    async def ingest_table(self, table):
        reader = RecordReader("purchases", self.store.settings)
        changes = [
            change for record in table.records for change in reader.read_events("lines", record).row_changes
        ]
        await write_row_changes(
            self.store, "purchases", changes, await writer.register_event_types(self.store)
        )

    async def read_totals(self, arm="ours"):
        """Return the users, purchases and revenue of `arm`, on which a new tracker must agree."""
        report = await self.tracker.build_report()
        assert report == await create_tracker(self.store).build_report()
        (result,) = (result for result in report.experiments[0].arms if result.arm == arm)
        return (
            result.users,
            round(result.purchases.mean * result.users),
            round(result.revenue.mean * result.users, 6),
        )

    async def count_fields(self, key):
        return sum(await self.store.execute_commands(("HLEN", shard, key) for shard in self.store.shards))


@pytest.fixture
async def shop(server_addresses):
    settings = make_settings(
        server_addresses["redis"], shards=4, sources=[SOURCE], experiments={"home": EXPERIMENT}
    )
    async with open_store(settings) as store:
        yield Shop(store)


def test_arms_follow_the_split_in_any_order_and_are_independent_between_experiments():
    arms = {"a": "external", "b": "external", "c": "external"}
    experiment = Experiment(arms=arms, split={"a": 1, "b": 2, "c": 7})
    reordered = Experiment(arms=dict(reversed(arms.items())), split=experiment.split)
    users = list(map(str, range(10_000)))
    selected = [select_arm("home", experiment, user) for user in users]
    assert selected == [select_arm("home", reordered, user) for user in users]
    assert Counter(selected) == pytest.approx({"a": 1000, "b": 2000, "c": 7000}, abs=150)
    agreement_count = sum(
        arm == select_arm("cart", experiment, user) for arm, user in zip(selected, users, strict=True)
    )
    assert agreement_count == pytest.approx(10_000 * (0.1**2 + 0.2**2 + 0.7**2), abs=200)


async def test_a_user_is_enrolled_once_and_keeps_their_arm_when_the_split_changes(shop):
    arm = select_arm("home", EXPERIMENT, "ada")
    assert set(
        await asyncio.gather(*(enroll_user(shop.store, "home", EXPERIMENT, "ada") for _ in range(5)))
    ) == {arm}
    skewed = Experiment(arms=ARMS, split=dict.fromkeys(ARMS, 1e9) | {arm: 1})
    assert await enroll_user(shop.store, "home", skewed, "ada") == arm != select_arm("home", skewed, "ada")
    assert await shop.read_totals(arm) == (1, 0, 0)


@pytest.mark.parametrize(
    ("events", "purchase_count", "revenue"),
    [
        ([{"price": 2.5, "quantity": 3}, {"price": 1234567.89}, {}], 3, 1234575.39),
        (
            [{"price": 5, "timestamp": 99}, {"price": 5, "type": "view"}, {"price": 5, "type": "dismiss"}],
            0,
            0,
        ),
        ([{"price": 5, "quantity": 0}, {"price": 0}], 1, 0),
        ([{"price": 5, "timestamp": 100}, {"price": 7, "timestamp": 100.25}], 1, 5),
        ([{"price": 5, "id": 1}, {"price": 5, "id": 1}, {"price": 5, "id": 1, "rating": 4}], 1, 5),
        ([{"price": 5, "quantity": 3}, {"type": "return"}], 1, 10),
        ([{"price": 5, "quantity": 3}, {"quantity": -2, "price": 4}], 1, 7),
        ([{"price": 5}, {"price": 9, "item": "b"}, {"type": "return", "quantity": 4}], 2, 9),
        (
            [{"price": 5, "timestamp": 99}, {"type": "return", "price": 5}, {"price": 6, "timestamp": 200}],
            1,
            6,
        ),
    ],
    ids=[
        "sum",
        "no sale",
        "zero",
        "whole second",
        "resends",
        "return",
        "priced return",
        "excess return",
        "earlier sale",
    ],
)
async def test_purchases_and_net_revenue_count_from_the_enrollment(shop, events, purchase_count, revenue):
    await shop.enroll_user("ada", seconds=ENROLLMENT_SECONDS + 0.5)
    for event in events:
        await shop.ingest_events(event, {"user": "not enrolled", "price": 1000})
        await shop.read_totals()
    assert await shop.read_totals() == (1, purchase_count, revenue)
    assert await shop.read_totals("incumbent") == (0, 0, 0)


@pytest.mark.parametrize(
    ("events", "revenue"),
    [
        ([{"price": 10}, {"type": "return"}, {"price": 30}], 30),
        ([{"price": 10}, {"type": "return", "price": 14}, {"price": 10}], 10),
        ([{"price": 10, "quantity": 2}, {"quantity": -1}, {"quantity": -5, "price": 100}, {"price": 10}], 10),
        ([{"price": 10}, {"price": 30}, {"type": "return", "price": 10}], 30),
        ([{"price": 40, "id": "old", "timestamp": 50}, {"price": 30}, {"type": "return", "id": "old"}], 30),
        ([{"id": "old", "timestamp": 50}, {"price": 30}, {"type": "return", "id": "old", "price": 30}], 30),
        ([{"price": 15, "item": "a-red"}, {"price": 4, "item": "b"}, {"type": "return"}], 4),
        ([{"price": 15, "item": "a-red"}, {"price": 9}, {"type": "return", "item": "a-red"}], 9),
    ],
)
async def test_a_return_takes_back_the_earlier_purchase_that_it_matches_best(shop, events, revenue):
    await shop.enroll_user("ada")
    await write_events(shop.store, "items", [{"item": "a-red", "parent": "a"}])
    timed_events = [{"timestamp": ENROLLMENT_SECONDS + n} | event for n, event in enumerate(events, 1)]
    await write_events(
        shop.store, "purchases", [{"user": "ada", "item": "a"} | event for event in timed_events]
    )
    assert (await shop.read_totals())[2] == revenue


async def test_a_visitor_keeps_their_arm_through_a_login_and_counts_once(shop):
    await shop.enroll_user("visitor", "ours")
    await shop.enroll_user("ada", "incumbent", seconds=105)
    await shop.ingest_events({"price": 3, "id": 1}, {"user": "visitor", "price": 3, "id": 1})
    assert await shop.read_totals("incumbent") == (1, 1, 3)
    await shop.ingest_events({"user": "visitor", "type": "merge", "into": "ada"})
    await shop.ingest_events({"price": 20})
    assert await shop.read_totals("ours") == (1, 2, 23)
    assert await shop.read_totals("incumbent") == (0, 0, 0)
    assert [await enroll_user(shop.store, "home", EXPERIMENT, user) for user in ("ada", "visitor")] == [
        "ours"
    ] * 2


@pytest.mark.erasure
async def test_an_erasure_removes_the_enrollments_and_revenue_of_every_id(shop):
    for user in ("visitor", "never bought"):
        await shop.enroll_user(user)
    await shop.ingest_events(
        {"price": 3}, {"user": "visitor", "price": 4}, {"user": "visitor", "type": "merge", "into": "ada"}
    )
    assert await shop.read_totals() == (2, 2, 7)
    await shop.ingest_events(
        *({"user": user, "type": "forget", "timestamp": 200} for user in ("ada", "never bought"))
    )
    await shop.ingest_events({"price": 3})
    assert await shop.read_totals() == (0, 0, 0)
    assert [await shop.count_fields(key) for key in ("revenue", "enrollments")] == [0, 0]


async def test_the_horizon_and_a_restore_cover_revenue(shop, tmp_path):
    await shop.enroll_user("ada")
    await shop.ingest_events({"price": 3}, {"price": 4, "timestamp": 300})
    await trim_histories(shop.store, ["ada"], 200_000)
    assert await shop.read_totals() == (1, 1, 4)
    await write_backup(shop.store, tmp_path / "backup")
    async with open_store(shop.store.settings.model_copy(update={"shards": 3}), verify=False) as restored:
        await restore_backup(restored, tmp_path / "backup", replace=True)
        assert await Shop(restored).read_totals() == (1, 1, 4)


async def test_revenue_follows_the_rows_of_a_table(shop):
    table = Table()
    await shop.enroll_user("ada")
    await shop.ingest_events({"price": 99, "id": 1})  # another sender's copy of the first row
    steps = [
        (make_line(1, "ada", "a", order=1, price=5, qty=2), (1, 1, 10)),
        (make_line(2, "ada", "a", order=1, price=7), (1, 2, 17)),
        (make_line(1, "ada", "a", order=1, price=6, qty=2), (1, 2, 19)),
        (make_line(1, "ada", "a", order=1, price=None, qty=2), (1, 2, 7)),
        (make_line(1, "bob", "a", order=1, price=6), (1, 1, 7)),
        (make_line(3, "ada", "b", order=2, price=1), (1, 2, 8)),
    ]
    for row, expected in steps:
        table.upsert_row(row)
        await shop.ingest_table(table)
        assert await shop.read_totals() == expected
    table.delete_row(2)
    await shop.ingest_table(table)
    assert await shop.read_totals() == (1, 1, 1)
    await trim_histories(shop.store, ["ada"], START_TIME_MS + 1000)
    assert await shop.read_totals() == (1, 0, 0)
