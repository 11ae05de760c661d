"""Ingestion from Kafka: which records count, and that each counts once."""

import base64
import json
import signal
import threading
import time
from collections import Counter

import numpy as np
import pytest
from confluent_kafka import TopicPartition

from harness import wait_until
from hybridrec import Client
from hybridrec.ingest.consumer import MAX_FETCH_RECORDS
from hybridrec.local.process import find_free_port


@pytest.fixture(scope="module")
def deployment(make_deployment):
    """A shared deployment. Each test has distinct users, and checks totals only by their change."""
    with make_deployment(roles="ingest", weights={"wish": 0.7}) as deployment:
        deployment.start_worker()
        yield deployment


def test_topics_exist_once_a_worker_serves_http(deployment):
    topics = deployment.create_producer().list_topics().topics
    kinds = ("purchases", "tags", "items", "recommendations", "cold-start", "models", "dead-letters")
    assert {deployment.settings.topic(kind) for kind in kinds} <= topics.keys()


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_every_compression_codec_is_decoded(deployment, codec):
    item = "x" * 50
    deployment.produce_records("purchases", [{"user": codec, "item": item}] * 40, {"compression.type": codec})
    deployment.wait_for_zero_lag()
    assert deployment.get_purchases(codec) == {item: 40}


@pytest.mark.exactly_once
def test_only_committed_transactions_count(deployment):
    producer = deployment.create_producer({"transactional.id": deployment.settings.name})
    producer.init_transactions()
    endings = [("committed", producer.commit_transaction), ("aborted", producer.abort_transaction)]
    for item, end_transaction in endings * 2:
        producer.begin_transaction()
        value = json.dumps({"user": "transactional", "item": item})
        producer.produce(deployment.settings.topic("purchases"), value, partition=0)
        producer.flush()
        end_transaction()
    wait_until(lambda: deployment.get_purchases("transactional") == {"committed": 2})
    deployment.wait_for_zero_lag()
    assert deployment.get_purchases("transactional") == {"committed": 2}


@pytest.mark.dead_letters
def test_backlog_of_several_fetches_counts_around_its_invalid_records(make_deployment):
    values = [{"user": f"u{index % 50}", "item": f"i{index % 7}"} for index in range(3 * MAX_FETCH_RECORDS)]
    for index in (0, MAX_FETCH_RECORDS, len(values) - 1):
        values[index] = b"{not json"
    with make_deployment(roles="ingest", partitions=1) as deployment:
        deployment.create_topic(deployment.settings.topic("purchases"))
        deployment.produce_records("purchases", values)
        deployment.start_worker()
        status = deployment.wait_for_zero_lag()
    assert (status["purchases"], status["dead_letters"]) == (len(values) - 3, 3)


@pytest.mark.dead_letters
def test_invalid_record_becomes_a_dead_letter_and_adjacent_records_count(make_deployment):
    valid_event = {"user": "valid", "item": 42, "colour": "ignored"}
    code_by_value = {
        b"{not json": "not-json",
        b'{"user": "\xff", "item": "x"}': "not-json",
        b"[" * 5000: "not-json",
        b"[" * 200_000: "not-json",
        b"[" * 5000 + b"]" * 5000: "invalid",
        b'{"user": "a"}': "invalid",
        b'{"user": "", "item": "x"}': "invalid",
        b'{"user": true, "item": "x"}': "invalid",
        b'{"user": "a", "item": "x", "quantity": "many"}': "invalid",
        b'{"user": "a", "item": "x", "quantity": "NaN"}': "invalid",
        b'{"user": "%s", "item": "x"}' % (b"u" * 257): "invalid",
        b'{"user": "a", "item": "x", "timestamp": "yesterday"}': "bad-timestamp",
        b'{"user": "a", "item": "x", "type": "glance"}': "unknown-type",
        b"": "not-json",
    }
    values = [value for invalid_value in code_by_value for value in (invalid_value, valid_event)]
    expected_count = len(code_by_value) + 1
    with make_deployment(roles="ingest") as deployment:
        deployment.start_worker()
        deployment.produce_records("purchases", [*values, valid_event | {"item": "42"}])
        deployment.produce_records("purchases", [b" " * 1_000_001], {"message.max.bytes": 2**21})
        assert deployment.wait_for_zero_lag()["dead_letters"] == expected_count
        assert deployment.get_purchases("valid") == {"42": expected_count}
        wait_until(lambda: len(deployment.read_records("dead-letters")) == expected_count)
        records = deployment.read_values("dead-letters")

    actual_codes = {
        base64.b64decode(record["value_base64"]): record["code"]
        for record in records
        if not record["truncated"]
    }
    assert actual_codes == code_by_value
    assert [record["code"] for record in records if record["truncated"]] == ["too-large"]
    for record in records:
        assert record["error"]
        assert record["topic"] == deployment.settings.topic("purchases")


@pytest.mark.idempotency
def test_resent_event_with_an_id_counts_once(deployment):
    initial_tag_count = deployment.wait_for_zero_lag()["tags"]
    event = {"user": "resend", "item": "a", "id": 7}
    variants = [event, event | {"id": "7"}, event | {"item": "b"}, event | {"id": 8}]
    bulk_events = [event | {"user": "bulk", "id": index} for index in range(900)]
    for _ in range(2):
        deployment.produce_records("purchases", variants)
        deployment.produce_records("purchases", bulk_events, partition=0)
        deployment.produce_records("tags", [{"item": "a", "tag": "red", "id": 1}])
        status = deployment.wait_for_zero_lag()
    assert deployment.get_purchases("resend") == {"a": 2, "b": 1}
    assert deployment.get_purchases("bulk") == {"a": 900}
    assert status["tags"] == initial_tag_count + 1


@pytest.mark.parametrize("step", [1, -1], ids=["returns_last", "returns_first"])
def test_returns_cancel_purchases_in_either_order(deployment, step):
    user = f"returner{step}"
    events = [
        *({"item": item, "quantity": 3} for item in ("full", "partial", "negative")),
        {"item": "full", "type": "return", "quantity": 3},
        {"item": "partial", "type": "return"},
        {"item": "negative", "quantity": -3},
    ]
    for event in events[::step]:
        deployment.produce_records("purchases", [{"user": user, **event}])
        deployment.wait_for_zero_lag()
    assert deployment.get_purchases(user) == {"partial": 1}


@pytest.mark.erasure
@pytest.mark.parametrize("interface", ["http", "client"])
def test_forget_erases_a_user_through_each_interface(deployment, interface):
    user = f"erased-by-{interface}"
    deployment.produce_records("purchases", [{"user": user, "item": "a"}])
    dead_letter_count = deployment.wait_for_zero_lag()["dead_letters"]
    assert deployment.get_purchases(user) == {"a": 1}
    if interface == "http":
        deployment.fetch_body("/v1/events/purchases", {"user": user, "type": "forget"})
    else:
        with Client(deployment.settings) as client:
            client.forget(user)
    assert deployment.wait_for_zero_lag()["dead_letters"] == dead_letter_count
    assert deployment.get_purchases(user) is None


def test_other_event_types_do_not_count_as_purchases(deployment):
    events = [{"user": "viewer", "item": "a", "type": event_type} for event_type in ("view", "cart", "wish")]
    deployment.produce_records("purchases", events)
    deployment.wait_for_zero_lag()
    assert deployment.get_purchases("viewer") == {}


@pytest.mark.parametrize(
    "identifier", ["a/b", "{x}", "50% off", "a b", "007", "ü?#", "=1+1", "a:b}\n", "%2F", "..."]
)
def test_ids_with_special_characters_round_trip(deployment, identifier):
    deployment.produce_records("purchases", [{"user": identifier, "item": identifier}])
    deployment.wait_for_zero_lag()
    assert deployment.get_purchases(identifier) == {identifier: 1}
    assert identifier not in deployment.get_recommended_items(identifier, "top=1000")


@pytest.mark.exactly_once
@pytest.mark.faults
def test_counts_stay_exact_through_a_kill_a_pause_and_a_rebalance(make_deployment):
    user_item_pairs = np.random.default_rng(0).integers([50, 300], size=(120_000, 2))
    batches = np.array_split(user_item_pairs, 60)

    def produce_batches(batches):
        for batch in batches:
            events = [{"user": int(user), "item": int(item)} for user, item in batch]
            deployment.produce_records("purchases", events)
            time.sleep(0.25)

    def count_stored_purchases():
        return sum(int(state.get(b"purchases", 0)) for state in deployment.read_shard_states().values())

    with make_deployment(roles="ingest") as deployment:
        killed_worker = deployment.start_worker(http_port=find_free_port())
        produce_batches(batches[:1])
        wait_until(lambda: count_stored_purchases() == len(batches[0]))
        paused_worker = deployment.start_worker(http_port=find_free_port())
        # The traffic starts only now, so that it outlasts the kill however long a worker takes to start.
        traffic_thread = threading.Thread(target=produce_batches, args=[batches[1:]])
        traffic_thread.start()
        wait_until(lambda: count_stored_purchases() > len(batches[0]))
        killed_worker.child.kill()
        count_at_kill = count_stored_purchases()
        assert count_at_kill < len(user_item_pairs)
        wait_until(lambda: count_stored_purchases() > count_at_kill + 4000)
        paused_worker.child.send_signal(signal.SIGSTOP)
        deployment.start_worker()
        traffic_thread.join()
        deployment.produce_records("purchases", [{"user": "last", "item": 0}])
        deployment.wait_for_zero_lag()
        paused_worker.child.send_signal(signal.SIGCONT)
        time.sleep(2)  # for the resumed worker to attempt its stale write

        assert deployment.wait_for_zero_lag()["purchases"] == len(user_item_pairs) + 1
        users, items = user_item_pairs.T
        for user in range(50):
            assert deployment.get_purchases(str(user)) == Counter(map(str, items[users == user]))


@pytest.mark.gap_detection
@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [("expired_records", "expired unread"), ("recreated_topic", "not the one that was read")],
)
def test_offset_gap_stops_ingest_until_it_is_accepted(make_deployment, fault, expected_message):
    with make_deployment(roles="ingest", partitions=1) as deployment:
        with deployment.start_worker():
            deployment.produce_records("purchases", [{"user": "a", "item": "old"}] * 3)
            deployment.wait_for_zero_lag()
        topic = deployment.settings.topic("purchases")
        admin = deployment.create_admin()
        if fault == "expired_records":
            deployment.produce_records("purchases", [{"user": "a", "item": "lost"}] * 2)
            (deletion,) = admin.delete_records([TopicPartition(topic, 0, 5)]).values()
            deletion.result()
        else:
            admin.delete_topics([topic])[topic].result()
            deployment.create_topic(topic)
        deployment.produce_records("purchases", [{"user": "a", "item": "new"}] * 4)
        deployment.start_worker()
        wait_until(lambda: expected_message in deployment.read_log())
        assert deployment.get_purchases("a") == {"old": 3}

        assert expected_message in deployment.run_command("accept-gap").stdout
        deployment.wait_for_zero_lag()
        assert deployment.get_purchases("a") == {"old": 3, "new": 4}
