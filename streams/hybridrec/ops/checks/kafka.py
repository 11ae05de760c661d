"""Checks of Kafka and of hybridrec's topics."""

import uuid
from collections.abc import AsyncIterator
from typing import get_args

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from hybridrec.domain.events import EVENT_CLASSES
from hybridrec.errors import Problem
from hybridrec.ops.checks.result import CheckResult
from hybridrec.ops.checks.sources import check_source
from hybridrec.runtime import kafka
from hybridrec.runtime.kafka.admin import fetch_topic_configs
from hybridrec.runtime.kafka.inspection import Severity, inspect_topics
from hybridrec.settings import OutputKind, Settings


async def check_kafka(settings: Settings) -> AsyncIterator[CheckResult]:
    """Check that Kafka is reachable, that each source decodes, and that every required permission exists."""
    async with kafka.open_admin(settings) as admin:
        yield CheckResult(True, f"Kafka at {settings.kafka} answers")
        source_partitions = [
            await kafka.list_partitions(admin, [source.topic]) for source in settings.sources
        ]
    for source, partitions in zip(settings.sources, source_partitions, strict=True):
        try:
            yield await check_source(settings, source, partitions)
        except Problem as problem:
            yield CheckResult(False, f"{source.topic}: {problem}")

    async with kafka.open_admin(settings) as admin:
        inspection = await inspect_topics(admin, settings)
        source_notes = await _inspect_source_topics(admin, settings)
    yield CheckResult(True, f"the topics {settings.name}.* exist")
    for finding in inspection.findings:
        yield CheckResult(finding.severity in (Severity.NOTE, Severity.CORRECTED), finding.message)
    if inspection.unverified_topics:
        yield CheckResult(True, _describe_unverified_topics(inspection.unverified_topics))
    for note in source_notes:
        yield CheckResult(True, note)
    await _verify_consumer_groups(settings)
    yield CheckResult(True, f"the consumer groups {settings.name}-* may be used")
    await _verify_transactions(settings)
    yield CheckResult(True, "transactions may be written")


async def _inspect_source_topics(admin: AIOKafkaAdminClient, settings: Settings) -> list[str]:
    """Return notes on the configuration of the source topics, which is never changed."""
    topics = sorted({source.topic for source in settings.sources})
    if not topics:
        return []
    configs = await fetch_topic_configs(admin, topics)
    notes = []
    for source in settings.sources:
        if not (config := configs.get(source.topic)):
            continue
        policy = config.values.get("cleanup.policy", "")
        retention_ms = int(config.values.get("retention.ms", -1))
        if "compact" in policy and source.kind != "items":
            notes.append(f"{source.topic} is compacted: a rebuild reads only the latest record of each key")
        if "delete" in policy and retention_ms >= 0:
            retention_days = retention_ms / kafka.DAY_MS
            notes.append(f"{source.topic} retains {retention_days:.3g} days: back up more often than that")
        if source.since and config.values.get("message.timestamp.type") == "CreateTime":
            notes.append(
                f"{source.topic} has message.timestamp.type=CreateTime: `since` uses producers' clocks"
            )
    if unverified_topics := [topic for topic in topics if topic not in configs]:
        notes.append(_describe_unverified_topics(unverified_topics))
    return list(dict.fromkeys(notes))


def _describe_unverified_topics(topics: list[str]) -> str:
    return (
        "could not verify retention, compaction, min.insync.replicas and the timestamp type, without "
        f"DescribeConfigs on {', '.join(topics)}"
    )


async def _verify_consumer_groups(settings: Settings) -> None:
    """Fetch records and a committed offset as each ingest group. Raise `Problem` if Kafka rejects that."""
    for kind in EVENT_CLASSES:
        async with kafka.open_consumer(settings, group_id=settings.get_group_id(kind)) as consumer:
            partition = TopicPartition(settings.topic(kind), 0)
            consumer.assign([partition])
            await kafka.await_with_timeout(consumer.getmany(), consumer)
            await kafka.await_with_timeout(consumer.committed(partition), consumer)


async def _verify_transactions(settings: Settings) -> None:
    """Commit a transaction without records, which no consumer sees. Raise `Problem` if Kafka rejects that."""
    transactional_id = settings.publisher_id_prefix + uuid.uuid4().hex
    async with kafka.open_transactional_producer(settings, transactional_id) as producer:
        await kafka.write_markers(producer, map(settings.topic, get_args(OutputKind)))
