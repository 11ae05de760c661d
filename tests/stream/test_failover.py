"""Three brokers, of which one is frozen: failover, replication, and the transaction left without a marker."""

import asyncio
from contextlib import suppress

import pytest
from aiokafka import TopicPartition
from aiokafka.client import CoordinationType
from confluent_kafka.admin import NewTopic

from harness import wait_until
from hybridrec import Client
from hybridrec.errors import UnreachableError
from hybridrec.ops.checks.kafka import check_kafka
from hybridrec.ops.metrics import MetricsExporter
from hybridrec.ops.monitor import Monitor
from hybridrec.runtime import kafka
from hybridrec.runtime.clock import Clock
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import cancel_tasks
from kafka_topologies import KafkaCluster, read_topic_config


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with KafkaCluster(tmp_path_factory.mktemp("brokers")) as cluster:
        yield cluster


async def write_list(settings, transactional_id, freeze_broker):
    """Commit one transaction before `freeze_broker` is called, and one after, on the same producer."""
    topic = settings.topic("recommendations")
    async with kafka.open_transactional_producer(settings, transactional_id) as producer:
        await kafka.write_transaction(producer, settings, topic, {transactional_id: b"1"})
        await freeze_broker()
        await kafka.write_transaction(producer, settings, topic, {transactional_id: b"2"})


@pytest.mark.exactly_once
async def test_every_client_continues_without_an_error_while_a_broker_is_frozen(make_deployment, cluster):
    with (
        make_deployment(kafka=cluster.address, roles="ingest") as deployment,
        Client(deployment.settings) as client,
    ):
        settings = deployment.settings
        deployment.start_worker()
        deployment.fetch_body("/v1/events/purchases", {"user": "before", "item": "x"})
        client.item("x", title="Before")
        deployment.wait_for_zero_lag()
        frozen_id = cluster.find_leader(settings.topic("items"))
        transactional_ids = [f"publisher-{index}" for index in range(6)]  # on several coordinators
        barrier = asyncio.Barrier(len(transactional_ids) + 1)

        async def freeze_broker():
            if await barrier.wait() == 0:
                # A marker on its way to the frozen broker would wait out the brokers' own request timeout.
                wait_until(lambda: len(deployment.read_records("recommendations")) == len(transactional_ids))
                cluster.freeze_broker(frozen_id)
            await barrier.wait()

        async def use_other_clients():
            await freeze_broker()
            return await asyncio.gather(
                asyncio.to_thread(deployment.run_command, "status"),
                asyncio.to_thread(deployment.fetch_body, "/v1/events/items", {"item": "y"}),
                asyncio.to_thread(client.purchase, "during", "x"),
                *(kafka.create_topics(settings) for _ in range(10)),  # each bootstraps in a random order
            )

        try:
            (status_result, *_), *_ = await asyncio.gather(
                use_other_clients(),
                *(write_list(settings, name, freeze_broker) for name in transactional_ids),
            )
            assert status_result.returncode == 0, status_result.stderr
            status = deployment.wait_for_zero_lag()
        finally:
            cluster.resume_broker(frozen_id)
        assert (status["purchases"], status["items"]) == (2, 2)
        cluster.wait_for_full_replication()
        wait_until(lambda: len(deployment.read_records("recommendations")) >= 2 * len(transactional_ids))
        assert deployment.read_latest_records("recommendations") == dict.fromkeys(transactional_ids, 2)
        assert "cannot reach" not in deployment.read_log()


async def test_weak_replication_is_reported_or_corrected(make_deployment, cluster):
    with make_deployment(kafka=cluster.address) as deployment:
        tags_topic, items_topic = map(deployment.settings.topic, ("tags", "items"))
        weak_config = {"min.insync.replicas": "1", "unclean.leader.election.enable": "true"}
        admin = deployment.create_admin()
        new_topics = [NewTopic(tags_topic, 1, 2), NewTopic(items_topic, 1, 3, config=weak_config)]
        for future in admin.create_topics(new_topics).values():
            future.result()
        (failure,) = [message async for passed, message in check_kafka(deployment.settings) if not passed]
        assert failure.startswith(f"the topic {tags_topic} has replication factor 2 on 3 brokers")
        expected = {"min.insync.replicas": "2", "unclean.leader.election.enable": "false"}
        wait_until(lambda: read_topic_config(admin, items_topic).items() >= expected.items())


class FastClock(Clock):
    """Measures intervals 20 times as long as they are."""

    def get_monotonic_seconds(self):
        return 20 * super().get_monotonic_seconds()


async def create_topics_with_retry(settings):
    """Create the topics as a worker does: a request that went to the frozen broker is sent again."""
    for _ in range(3):
        with suppress(UnreachableError):
            return await kafka.create_topics(settings)
    return await kafka.create_topics(settings)


async def find_transactional_id(settings, avoided_coordinator):
    """Return a publisher's transactional id whose coordinator is not the broker `avoided_coordinator`."""
    for index in range(10):
        transactional_id = f"{settings.publisher_id_prefix}{index}"
        async with kafka.open_transactional_producer(settings, transactional_id) as producer:
            if (
                await producer.client.coordinator_lookup(CoordinationType.TRANSACTION, transactional_id)
                != avoided_coordinator
            ):
                return transactional_id
    raise AssertionError(f"broker {avoided_coordinator} coordinates every transaction")


@pytest.mark.list_freshness
async def test_marker_lost_to_an_offline_partition_is_detected_and_written(make_deployment, cluster):
    with make_deployment(kafka=cluster.address) as deployment:
        settings = deployment.settings
        topic = settings.topic("recommendations")
        admin = deployment.create_admin()
        admin.create_topics([NewTopic(topic, 1, replica_assignment=[[3]])])[topic].result()
        wait_until(lambda: topic in admin.list_topics().topics)
        # A failover of the coordinator as well could outlast the transaction's timeout.
        transactional_id = await find_transactional_id(settings, avoided_coordinator=3)
        async with kafka.open_transactional_producer(settings, transactional_id) as producer:
            await producer.begin_transaction()
            await producer.send_and_wait(topic, b"1", b"user")
            cluster.freeze_broker(3)
            try:
                await asyncio.to_thread(wait_until, lambda: cluster.find_leader(topic) == -1)
                await create_topics_with_retry(settings)  # the others, while one broker is down
                await kafka.await_with_timeout(producer.commit_transaction(), producer)
                # A new transaction is accepted only once the previous one is complete.
                await kafka.write_markers(producer, [settings.topic("models")])
            finally:
                cluster.resume_broker(3)
        cluster.wait_for_full_replication()
        assert len(admin.list_topics().topics[settings.topic("items")].partitions[0].replicas) == 3

        monitor = Monitor(settings, Scheduler(FastClock()))

        def list_troubles():
            return [trouble for worker in monitor.get_overview().workers for trouble in worker.troubles]

        monitoring = asyncio.create_task(monitor.run_monitor())
        try:
            (trouble,) = await asyncio.to_thread(wait_until, list_troubles)
            assert trouble.startswith(f"{topic}, partition 0: read_committed consumers are held at offset 0")
            assert (
                f'hybridrec_stuck_partitions{{topic="{topic}"}} 1.0' in MetricsExporter(monitor).render_text()
            )
            assert deployment.read_records("recommendations") == []
            await kafka.end_hanging_transaction(settings, TopicPartition(topic, 0), 0)
            await asyncio.to_thread(wait_until, lambda: not list_troubles())
        finally:
            await cancel_tasks([monitoring])
        assert wait_until(lambda: deployment.read_records("recommendations")) == [("user", 1)]
