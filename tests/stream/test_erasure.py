"""An erased user stays erased, and their later events count as a new user's."""

import json
import time
import uuid
from datetime import UTC, datetime

import pytest

from harness import wait_until
from hybridrec import Client

pytestmark = pytest.mark.erasure
ORDER_FIELDS = {"user": "customer", "item": "lines.sku", "id": "number", "type": "status"}


def build_source(topic):
    values = {"type": {"refunded": "return", "*": "purchase"}}
    return {"topic": topic, "each": "lines", "fields": ORDER_FIELDS, "values": values}


@pytest.fixture(scope="module")
def deployment(make_deployment):
    """A shared deployment with a source topic of orders that have no time of their own."""
    topic = f"orders-{uuid.uuid4().hex}"
    with make_deployment(roles="ingest", sources=[build_source(topic)]) as deployment:
        deployment.create_topic(topic)
        deployment.start_worker()
        deployment.produce_records("purchases", [{"user": "first", "item": "a"}])
        deployment.wait_for_zero_lag()
        yield deployment


@pytest.fixture
def user():
    return f"user-{uuid.uuid4().hex}"


def ingest_events(deployment, events, topic="purchases", **options):
    deployment.produce_records(topic, events, **options)
    deployment.wait_for_zero_lag()


def get_time_ms():
    return int(time.time() * 1000)


def test_order_resent_after_the_erasure_stays_erased_and_a_new_order_counts(deployment, user):
    def send_order(number, status):
        order = {"number": number, "status": status, "customer": user, "lines": [{"sku": "a"}, {"sku": "b"}]}
        ingest_events(deployment, [order], deployment.settings.sources[0].topic)

    send_order(1, "paid")
    ingest_events(deployment, [{"user": user, "type": "forget"}])
    for status in ("shipped", "refunded"):
        send_order(1, status)
        assert deployment.get_purchases(user) is None
    send_order(2, "paid")
    assert deployment.get_purchases(user) == {"a": 1, "b": 1}


@pytest.mark.parametrize("step", [1, -1], ids=["original first", "resend first"])
def test_event_that_arrives_after_its_erasure_also_covers_its_resend(deployment, user, step):
    ingest_events(deployment, [{"user": user, "type": "forget", "timestamp": 20}])
    for timestamp in (10, 30)[::step]:
        ingest_events(deployment, [{"user": user, "item": "a", "id": 1, "timestamp": timestamp}])
    assert deployment.get_purchases(user) is None


@pytest.mark.parametrize("clock", ["slow record time", "slow event time", "bare date"])
def test_erasure_does_not_trust_the_producer_clock(deployment, user, clock):
    ingest_events(deployment, [{"user": user, "item": "old"}], partition=0)
    erasure = {"user": user, "type": "forget"}
    options = {}
    match clock:
        case "slow record time":
            options["timestamp"] = get_time_ms() - 5000
        case "slow event time":
            erasure["timestamp"] = get_time_ms() - 600_000
        case "bare date":
            erasure["timestamp"] = datetime.now(UTC).date().isoformat()
    ingest_events(deployment, [erasure], partition=1, **options)
    assert deployment.get_purchases(user) is None
    ingest_events(deployment, [{"user": user, "item": "new"}])
    assert deployment.get_purchases(user) == {"new": 1}


def test_order_in_one_request_decides_what_is_erased(deployment, user):
    events = [{"user": user, "item": "old"}, {"user": user, "type": "forget"}, {"user": user, "item": "new"}]
    deployment.fetch_body("/v1/events/purchases", events)
    deployment.wait_for_zero_lag()
    assert deployment.get_purchases(user) == {"new": 1}


def test_resent_erasure_with_an_id_spares_later_events(deployment, user):
    erasure = {"user": user, "type": "forget", "id": "request-1"}
    for event in (erasure, {"user": user, "item": "new"}, erasure):
        ingest_events(deployment, [event])
    assert deployment.get_purchases(user) == {"new": 1}


def test_erasure_with_timestamp_0_erases_as_one_without_a_time(deployment, user):
    ingest_events(deployment, [{"user": user, "item": "a"}])
    ingest_events(deployment, [{"user": user, "type": "forget", "timestamp": 0}])
    assert deployment.get_purchases(user) is None


def test_file_of_erasures_erases_each_time_that_it_is_sent(deployment, user, tmp_path):
    path = tmp_path / "erasures.csv"
    path.write_text(f"user,type\n{user},forget\n")
    for item in ("a", "b"):
        ingest_events(deployment, [{"user": user, "item": item}])
        assert deployment.get_purchases(user) == {item: 1}
        deployment.run_command("send", "purchases", path)
        deployment.wait_for_zero_lag()
        assert deployment.get_purchases(user) is None


def test_erasure_by_a_slow_clock_survives_a_rebuild_and_a_restore(make_deployment, user):
    purchase = {"user": user, "item": "old", "id": 1}
    with make_deployment(roles="ingest") as deployment:
        with deployment.start_worker():
            ingest_events(deployment, [purchase, {"user": "other", "item": "a"}], partition=0)
            erasure = {"user": user, "type": "forget"}
            ingest_events(deployment, [erasure], partition=1, timestamp=get_time_ms() - 60_000)
            wait_until(lambda: len(deployment.read_records("purchases")) == 4)  # with the corrected erasure
        deployment.redis.delete(*deployment.redis.keys(f"{deployment.settings.name}:*"))
        backup_path = deployment.directory / "backup"
        with deployment.start_worker():
            assert deployment.wait_for_zero_lag()["users"] == 1
            assert deployment.run_command("backup", backup_path).returncode == 0
        assert deployment.run_command("restore", backup_path, "--replace").returncode == 0
        deployment.start_worker()
        ingest_events(deployment, [purchase])
        assert deployment.get_purchases(user) is None


def test_own_producers_write_no_user_id_to_the_tags_topic(deployment, user):
    vote = {"item": "tagged", "tag": "red", "user": user}
    tag_count = deployment.wait_for_zero_lag()["tags"]
    deployment.fetch_body("/v1/events/tags", [vote | {"id": 1}, vote])
    with Client(deployment.settings) as client:
        client.send("tags", [vote | {"id": 1}, vote | {"id": 1, "user": "other"}])
    assert deployment.wait_for_zero_lag()["tags"] == tag_count + 3
    assert user not in json.dumps(wait_until(lambda: deployment.read_values("tags")))
    ingest_events(deployment, [vote | {"id": 1}], "tags")  # the same vote, from another producer
    assert deployment.wait_for_zero_lag()["tags"] == tag_count + 3
