"""Source topics, read with the mappings in examples/hybridrec.toml."""

import base64
import json
import tomllib
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest

from harness import TIMEOUT_SECONDS, wait_until
from schema_registry import FORMATS, SALE_FIELDS, Registry, serialize_avro, serialize_sale

EXAMPLE_CONFIG_PATH = Path(__file__).parents[2] / "examples/hybridrec.toml"
ENVELOPE_AS_JSON = {
    "fields": {
        "user": ["payload.after.customer_id", "payload.before.customer_id"],
        "item": ["payload.after.sku", "payload.before.sku"],
        "id": ["payload.after.order_id", "payload.before.order_id"],
        "timestamp": "payload.after.created_at",
        "type": "payload.op",
    },
    "values": {"type": {"d": "return", "*": "purchase"}},
}
CLICK_SCHEMA = {
    "type": "record",
    "name": "Click",
    "fields": [
        {"name": "visitor", "type": ["null", "string"]},
        {"name": "product", "type": "long"},
        {"name": "action", "type": "string"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    ],
}


def make_order(user, status):
    return {
        "order_id": "o1",
        "status": status,
        "customer": {"id": user},
        "lines": [{"sku": "a", "qty": 2}, {"sku": "b", "qty": 1}],
        "placed_at": "2026-01-02T03:04:05+01:00",
    }


def make_debezium_change(operation, sku):
    row = {"order_id": 1, "customer_id": "cdc", "sku": sku, "created_at": 1_700_000_000_000_000}
    payload = {
        "op": operation,
        "before": row if operation in ("u", "d") else None,
        "after": None if operation == "d" else row,
    }
    return {"schema": {}, "payload": payload}


def encode_click(registry, action):
    click = {"visitor": "avro", "product": 5, "action": action, "at": datetime.now(UTC)}
    return serialize_avro(registry, CLICK_SCHEMA, click).value


def produce_source_records(deployment, topic, records):
    producer = deployment.create_producer()
    for record in records:
        producer.produce(topic, record.value, record.key, partition=0, headers=list(record.headers))
    assert producer.flush(TIMEOUT_SECONDS) == 0


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry


@pytest.fixture
def registry_deployment(make_deployment, registry):
    """A worker with one source for each of FORMATS, on the topic NAME-FORMAT."""
    name = f"t{uuid.uuid4().hex[:8]}"
    sources = [
        {"topic": f"{name}-{format_name}", "format": format_name, "fields": SALE_FIELDS}
        for format_name in FORMATS
    ]
    with make_deployment(
        name=name, roles="ingest", sources=sources, schema_registry=registry.url
    ) as deployment:
        for source in sources:
            deployment.create_topic(source["topic"])
        deployment.start_worker()
        yield deployment


@pytest.fixture
def sources():
    """The example's three sources by name, with topics that no other test writes.

    The table is read as plain JSON here, and in its own format in test_debezium.py.
    """
    example_sources = tomllib.loads(EXAMPLE_CONFIG_PATH.read_text())["sources"]
    suffix = uuid.uuid4().hex[:8]
    example_sources[1] = {"topic": example_sources[1]["topic"]} | ENVELOPE_AS_JSON
    return {
        name: source | {"topic": f"{source['topic']}-{suffix}"}
        for name, source in zip(("orders", "order_lines", "clicks"), example_sources, strict=True)
    }


@pytest.fixture
def deployment(make_deployment, sources, registry):
    source_list = list(sources.values())
    with make_deployment(roles="ingest", sources=source_list, schema_registry=registry.url) as deployment:
        for source in source_list:
            deployment.create_topic(source["topic"], partition_count=2)
        deployment.start_worker()
        yield deployment


@pytest.mark.idempotency
def test_order_counts_once_across_status_updates_and_a_file(deployment, sources, tmp_path):
    topic = sources["orders"]["topic"]
    status_updates = [make_order(17, status) for status in ("created", "paid", "shipped")]
    deployment.produce_records(topic, [*status_updates, make_order(18, "created")])
    deployment.produce_records(topic, [make_order(19, "paid")], timestamp=1_500_000_000_000)  # before `since`
    path = tmp_path / "orders.csv"
    path.write_text("Order ID,Customer ID,SKU\no1,17,a\no0,17,c\n")
    assert deployment.run_command("send", "purchases", path).returncode == 0
    deployment.wait_for_zero_lag()
    assert deployment.get_purchases("17") == {"a": 1, "b": 1, "c": 1}
    assert deployment.get_purchases("18") is None
    assert deployment.get_purchases("19") is None

    deployment.produce_records(topic, [make_order(17, "refunded")])
    deployment.wait_for_zero_lag()
    assert deployment.get_purchases("17") == {"c": 1}


def test_debezium_changes_map_to_purchases_and_returns(deployment, sources):
    operations = [("r", "a"), ("c", "b"), ("u", "b"), ("d", "a")]
    changes = [make_debezium_change(operation, sku) for operation, sku in operations]
    deployment.produce_records(sources["order_lines"]["topic"], [*changes, None])
    assert deployment.wait_for_zero_lag()["dead_letters"] == 0
    assert deployment.get_purchases("cdc") == {"b": 1}


def test_check_applies_the_mapping_to_real_records(deployment, sources):
    source = sources["orders"]
    deployment.produce_records(source["topic"], [make_order("checked", "paid")])
    result = deployment.run_command("check")
    assert result.returncode == 0, result.stdout
    assert '"item":"b"' in result.stdout

    message_by_field = {"user": "missing required field `user`", "quantity": "none has its quantity"}
    for field, expected_message in message_by_field.items():
        wrong_source = source | {"fields": source["fields"] | {field: "typo"}}
        wrong_sources = [wrong_source, wrong_source | {"topic": "absent"}]
        result = deployment.run_command("check", "--sources", json.dumps(wrong_sources, default=str))
        assert result.returncode == 1
        assert expected_message in result.stdout
        assert "absent does not exist" in result.stdout

    fields = {"item": "lines.sku", "attributes.units": "lines.qty", "attributes.color": "typo"}
    item_source = {"topic": source["topic"], "kind": "items", "each": "lines", "fields": fields}
    result = deployment.run_command("check", "--sources", json.dumps([item_source]))
    assert "none has its attributes.color" in result.stdout


def test_check_rejects_a_redis_that_evicts_keys(deployment):
    deployment.redis.config_set("maxmemory-policy", "allkeys-lru")
    deployment.callback(deployment.redis.config_set, "maxmemory-policy", "noeviction")
    result = deployment.run_command("check")
    assert result.returncode == 1
    assert "set maxmemory-policy noeviction" in result.stdout


def test_avro_records_are_decoded_with_the_schema_registry(deployment, sources, registry):
    valid_values = [encode_click(registry, "page"), encode_click(registry, "purchase")]
    unknown_schema_value = (999).to_bytes(5) + valid_values[0][5:]
    invalid_values = [unknown_schema_value, valid_values[0][:9], b"{}"]
    deployment.produce_records(sources["clicks"]["topic"], valid_values + invalid_values)
    assert deployment.wait_for_zero_lag()["purchases"] == 2
    assert deployment.get_purchases("avro") == {"5": 1}
    wait_until(
        lambda: [record["code"] for record in deployment.read_values("dead-letters")] == ["not-avro"] * 3
    )


@pytest.mark.dead_letters
def test_each_format_is_counted_and_its_dead_letters_are_replayed(registry_deployment, registry):
    deployment = registry_deployment
    registry.failure_statuses = {"/schemas/guids": 404}
    for source_format in FORMATS:
        records = [
            serialize_sale(registry, source_format, f"{source_format}-header", id_in_header=True)._replace(
                key=b"key"
            ),
            serialize_sale(registry, source_format, f"{source_format}-prefix"),
        ]
        produce_source_records(deployment, f"{deployment.settings.name}-{source_format}", records)
    status = deployment.wait_for_zero_lag()
    assert (status["purchases"], status["dead_letters"]) == (3, 3)
    wait_until(lambda: len(deployment.read_values("dead-letters")) == 3)
    for letter in deployment.read_values("dead-letters"):
        assert base64.b64decode(letter["key_base64"]) == b"key"
        assert [header["name"] for header in letter["headers"]] == ["__value_schema_id"]

    registry.failure_statuses = {}
    for _ in range(2):
        assert deployment.run_command("replay").stdout == "3 replayed\n"
    assert deployment.wait_for_zero_lag()["purchases"] == 6
    for source_format in FORMATS:
        assert deployment.get_purchases(f"{source_format}-header") == {"5": 1}
        assert deployment.get_purchases(f"{source_format}-prefix") == {"5": 1}


@pytest.mark.exactly_once
def test_registry_outage_pauses_only_the_partition_that_needs_a_schema(registry_deployment, registry):
    deployment = registry_deployment
    avro_topic, protobuf_topic, _ = (source.topic for source in deployment.settings.sources)
    cached_record = serialize_sale(registry, "avro", "cached")
    produce_source_records(deployment, avro_topic, [cached_record])
    deployment.wait_for_zero_lag()

    new_record = serialize_sale(registry, "protobuf", "delayed")
    registry.failure_statuses = {"/": 503}
    produce_source_records(deployment, protobuf_topic, [cached_record, new_record, cached_record])
    wait_until(lambda: f"{protobuf_topic} is paused: the schema registry" in deployment.read_log())
    produce_source_records(deployment, avro_topic, [cached_record])
    deployment.produce_records("purchases", [{"user": "direct", "item": "5"}])
    wait_until(lambda: deployment.fetch_body("/v1/status")["lag"] == 2)
    wait_until(lambda: deployment.get_purchases("cached") == {"5": 3})
    wait_until(lambda: deployment.get_purchases("direct"))
    assert deployment.get_purchases("delayed") is None

    registry.failure_statuses = {}
    assert deployment.wait_for_zero_lag()["dead_letters"] == 0
    assert deployment.get_purchases("delayed") == {"5": 1}
    assert deployment.get_purchases("cached") == {"5": 4}
