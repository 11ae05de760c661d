"""Debezium sources, through Kafka, a worker and the commands."""

import json
import time
import tomllib
import uuid
from pathlib import Path

import pytest

from debezium_records import Table
from harness import TIMEOUT_SECONDS, wait_until

EXAMPLE_CONFIG_PATH = Path(__file__).parents[2] / "examples/hybridrec.toml"


def make_line(row_id, customer, sku):
    """Return a row for the example's mapping. Its time is a DATE, 2026-03-01."""
    return {"id": row_id, "order_id": row_id, "customer_id": customer, "sku": sku, "created_at": 20513}


def produce_changes(deployment, table):
    """Produce the new records of `table`, partitioned by key, and return the status once they are read."""
    producer = deployment.create_producer()
    for record in table.records:
        producer.produce(deployment.settings.sources[0].topic, record.value, record.key)
    assert producer.flush(TIMEOUT_SECONDS) == 0
    table.records.clear()
    return deployment.wait_for_zero_lag()


@pytest.fixture
def source():
    sources = tomllib.loads(EXAMPLE_CONFIG_PATH.read_text())["sources"]
    (source,) = (source for source in sources if source.get("format") == "debezium")
    return source | {"topic": f"lines-{uuid.uuid4().hex[:8]}"}


@pytest.fixture
def deployment(make_deployment, source):
    with make_deployment(roles="ingest", sources=[source]) as deployment:
        deployment.create_topic(source["topic"], partition_count=3)
        deployment.start_worker()
        yield deployment


@pytest.mark.exactly_once
@pytest.mark.erasure
def test_purchases_follow_the_table_and_check_shows_them(deployment, source):
    table = Table(time.time_ns() // 10**6)
    table.upsert_row(make_line(9, "truncated", "a"))
    table.truncate_rows()
    for row_id, customer, sku in [(1, 42, "a"), (2, 42, "b"), (3, 42, "c"), (4, 42, "d"), (5, "erased", "a")]:
        table.upsert_row(make_line(row_id, customer, sku))
    produce_changes(deployment, table)
    deployment.produce_records("purchases", [{"user": "erased", "type": "forget"}])
    deployment.wait_for_zero_lag()
    table.upsert_row(make_line(1, 42, "z"))
    table.upsert_row(make_line(2, 43, "b"))
    table.delete_row(3)
    table.delete_row(4)
    table.upsert_row(make_line(4, 42, "d"))
    table.resend_records(0)
    table.take_snapshot()
    status = produce_changes(deployment, table)
    assert (status["purchases"], status["users"], status["dead_letters"]) == (3, 2, 0)
    assert deployment.get_purchases("42") == {"z": 1, "d": 1}
    assert deployment.get_purchases("43") == {"b": 1}

    result = deployment.run_command("check")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count('"timestamp":"2026-03-01T00:00:00Z"') == 3
    fields = {name: f"after.{column}" for name, column in source["fields"].items()}
    json_source = source | {"format": "json", "fields": fields, "where": {"op": "r"}}
    result = deployment.run_command("check", "--sources", json.dumps([json_source]))
    assert result.returncode == 1
    assert "a time is in 1970" in result.stdout


@pytest.mark.dead_letters
def test_replay_counts_only_the_rows_that_the_table_still_has(deployment, source):
    table = Table(time.time_ns() // 10**6)
    table.upsert_row(make_line(1, "anonymized", "a"))
    table.upsert_row(make_line(1, None, "a"))
    table.upsert_row(make_line(2, "Kg==", "kept"))
    table.upsert_row(make_line(3, "Kg==", "deleted"))
    table.delete_row(3)
    status = produce_changes(deployment, table)
    assert (status["purchases"], status["dead_letters"]) == (0, 3)
    wait_until(lambda: len(deployment.read_values("dead-letters")) == 3)

    fixed_sources = json.dumps([source | {"decimals": {"customer_id": 0}}])
    for _ in range(2):
        output = deployment.run_command("replay", "--sources", fixed_sources).stdout
        assert "2 replayed" in output
        assert deployment.get_purchases("42") == {"kept": 1}
    table.delete_row(2)
    assert produce_changes(deployment, table)["purchases"] == 0
