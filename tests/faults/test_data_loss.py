"""Recovery of a store that has lost its data."""

import pytest
from confluent_kafka import OFFSET_END, TopicPartition

from harness import wait_until
from synthetic import make_purchases

pytestmark = [pytest.mark.faults, pytest.mark.store_rebuild]


def delete_store(deployment):
    deployment.redis.delete(*deployment.redis.keys(f"{deployment.settings.name}:*"))


def list_purchase_partitions(deployment):
    """Return each partition of the purchases topic, positioned at its end."""
    topic = deployment.settings.topic("purchases")
    return [TopicPartition(topic, index, OFFSET_END) for index in range(deployment.settings.partitions)]


@pytest.fixture
def deployment(make_deployment):
    """A deployment with a model, whose consumer group has committed all 1,200 purchases to Kafka."""
    with make_deployment(train_every=3600) as deployment:
        deployment.start_with_model()
        consumer = deployment.create_consumer({"group.id": f"{deployment.settings.name}-purchases"})
        deployment.callback(consumer.close)
        partitions = list_purchase_partitions(deployment)
        wait_until(lambda: sum(max(commit.offset, 0) for commit in consumer.committed(partitions)) == 1200)
        yield deployment


def test_emptied_store_is_rebuilt_without_publishing_popular_lists(deployment):
    initial_list_count = len(deployment.read_records("recommendations"))
    initial_purchases = deployment.get_purchases("tea-fan0")
    delete_store(deployment)
    wait_until(lambda: len(deployment.read_records("recommendations")) >= initial_list_count + 200)
    new_lists = deployment.read_values("recommendations")[initial_list_count:]
    assert {record["source"] for record in new_lists} == {"personal"}
    assert [record["purchases"] for record in deployment.read_values("models")] == [1200, 1200]
    assert deployment.get_purchases("tea-fan0") == initial_purchases


@pytest.mark.gap_detection
def test_rebuild_stops_with_an_error_if_kafka_records_have_expired(deployment):
    initial_list_count = len(deployment.read_records("recommendations"))
    admin = deployment.create_admin()
    for deletion in admin.delete_records(list_purchase_partitions(deployment)).values():
        deletion.result()
    delete_store(deployment)
    deployment.produce_records("purchases", make_purchases()[:5])
    wait_until(lambda: "has lost data: restore a backup. To go on" in deployment.read_log())
    assert deployment.fetch_body("/v1/status")["purchases"] == 0
    assert len(deployment.read_records("recommendations")) == initial_list_count

    assert "expired unread" in deployment.run_command("accept-gap").stdout
    assert deployment.wait_for_zero_lag()["purchases"] == 5
