"""Inspecting hybridrec's topics, which others may have created, and correcting them where the ACLs allow.

A correction never shortens retention, and keeps a value set on the topic itself unless that loses data.
"""

import math
from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from aiokafka.admin import AIOKafkaAdminClient

from hybridrec.errors import Problem
from hybridrec.runtime.kafka.admin import (
    TopicConfig,
    alter_topic_config,
    fetch_metadata,
    fetch_topic_configs,
    open_admin,
)
from hybridrec.runtime.kafka.topics import (
    MAX_REPLICATION_FACTOR,
    TOPIC_CONFIGS,
    TopicKind,
    compute_min_in_sync,
    create_missing_topics,
)
from hybridrec.runtime.logs import warn_rate_limited
from hybridrec.settings import Settings
from hybridrec_core.data.columns.timestamps import DAY_MS

ERASURE_CONFIG_NAMES = ("segment.ms", "max.compaction.lag.ms", "delete.retention.ms")
FORMAT_1_CONFIG = {"max.compaction.lag.ms": str(6 * DAY_MS)}  # on compacted topics of a format 1 deployment


class Severity(Enum):
    NOTE = auto()  # nothing is lost
    CORRECTED = auto()
    RISK = auto()  # data is lost only if something else fails too
    LOSS = auto()  # data is lost in normal operation


class Finding(NamedTuple):
    """One result of inspecting the topic of `kind`. `message` names the topic, the setting and the remedy."""

    kind: TopicKind
    severity: Severity
    message: str


class _Deviation(NamedTuple):
    severity: Severity
    description: str
    correction: dict[str, object]  # the entries to set together; empty if the topic is to be left alone


class Inspection(NamedTuple):
    findings: list[Finding]
    unverified_topics: list[str]  # whose configuration the ACLs hide


async def prepare_topics(settings: Settings, used_kinds: Collection[TopicKind]) -> None:
    """Create, inspect and correct hybridrec's topics for an agent, and log what was corrected or is at risk.

    Raises:
        Problem: The topic of one of `used_kinds` would lose data, and cannot be corrected.
    """
    async with open_admin(settings) as admin:
        findings, _ = await inspect_topics(admin, settings)
    for finding in findings:
        if finding.severity in (Severity.CORRECTED, Severity.RISK):
            warn_rate_limited(finding.message)
    for finding in findings:
        if finding.severity is Severity.LOSS and finding.kind in used_kinds:
            raise Problem(finding.message)


async def inspect_topics(admin: AIOKafkaAdminClient, settings: Settings) -> Inspection:
    """Create hybridrec's missing topics, correct the existing ones, and return what was found."""
    await create_missing_topics(admin, settings)
    kinds_by_topic = {settings.topic(kind): kind for kind in TOPIC_CONFIGS}
    metadata = await fetch_metadata(admin, kinds_by_topic)
    configs = await fetch_topic_configs(admin, kinds_by_topic)
    findings = []
    for description in metadata["topics"]:
        topic = description["topic"]
        kind = kinds_by_topic[topic]
        replication_factor = get_replication_factor(description)
        deviations = list(_inspect_replication(replication_factor, len(metadata["brokers"])))
        if config := configs.get(topic):
            deviations += _inspect_cleanup(kind, config)
            deviations += _inspect_durability(config, replication_factor)
            deviations += _inspect_timing(kind, config)
        findings += [await _apply_correction(admin, kind, topic, deviation) for deviation in deviations]
    return Inspection(findings, [topic for topic in kinds_by_topic if topic not in configs])


def get_replication_factor(topic_description: dict[str, Any]) -> int:
    """Return the lowest replica count among the partitions of a topic from `fetch_metadata`."""
    return min(len(partition["replicas"]) for partition in topic_description["partitions"])


async def _apply_correction(
    admin: AIOKafkaAdminClient, kind: TopicKind, topic: str, deviation: _Deviation
) -> Finding:
    """Try the correction of `deviation`, if it has one, and return the outcome."""
    message = f"the topic {topic} {deviation.description}"
    if not deviation.correction:
        return Finding(kind, deviation.severity, message)
    entries = ", ".join(f"{name}={value}" for name, value in deviation.correction.items())
    if refusal := await alter_topic_config(admin, topic, deviation.correction):
        return Finding(kind, deviation.severity, f"{message}. Set {entries}, which Kafka refused: {refusal}")
    return Finding(kind, Severity.CORRECTED, f"{message}; corrected to {entries}")


def _inspect_replication(replication_factor: int, broker_count: int) -> Iterator[_Deviation]:
    expected_factor = min(broker_count, MAX_REPLICATION_FACTOR)
    if replication_factor < expected_factor:
        description = (
            f"has replication factor {replication_factor} on {broker_count} brokers: raise it to "
            f"{expected_factor} with kafka-reassign-partitions.sh"
        )
        yield _Deviation(Severity.RISK, description, {})


def _inspect_cleanup(kind: TopicKind, config: TopicConfig) -> Iterator[_Deviation]:
    """Yield how the cleanup policy and the retention in `config` differ from what `kind` needs."""
    expected = TOPIC_CONFIGS[kind]
    policy = config.values.get("cleanup.policy", expected["cleanup.policy"])
    if expected["cleanup.policy"] == "compact":
        if policy != "compact":
            has_expiry = any(
                _read_limit(config, name) < math.inf for name in ("retention.ms", "retention.bytes")
            )
            severity = Severity.LOSS if has_expiry and "delete" in policy else Severity.RISK
            description = f"has cleanup.policy={policy}, so it does not keep exactly each key's latest record"
            yield _Deviation(severity, description, {"cleanup.policy": "compact"})
        return
    if "compact" in policy:
        # Under `compact` alone nothing has expired, and the correction must not delete it either.
        retention = {} if "delete" in policy else {"retention.ms": -1, "retention.bytes": -1}
        description = f"has cleanup.policy={policy}, which drops records that share a key or have none"
        yield _Deviation(Severity.LOSS, description, {"cleanup.policy": "delete", **retention})
        if retention:
            return
    is_permanent = expected["retention.ms"] == -1
    for name in ("retention.ms", "retention.bytes"):
        expected_value = expected.get(name, -1)
        if _read_limit(config, name) >= (math.inf if expected_value == -1 else expected_value):
            continue
        description = f"has {name}={config.values[name]}, so records that a rebuild or a replay needs expire"
        if is_permanent:
            yield _Deviation(Severity.LOSS, description, {name: expected_value})
        elif name in config.overridden_names or name not in expected:
            yield _Deviation(Severity.NOTE, f"{description}: back up more often than that", {})
        else:
            yield _Deviation(Severity.RISK, description, {name: expected_value})
    if not is_permanent and _read_limit(config, "retention.ms") > expected["retention.ms"]:
        yield _Deviation(Severity.NOTE, "retains records for over 30 days, erased users' included", {})


def _inspect_durability(config: TopicConfig, replication_factor: int) -> Iterator[_Deviation]:
    expected_count = compute_min_in_sync(replication_factor)
    min_in_sync = int(config.values.get("min.insync.replicas", expected_count))
    if min_in_sync < expected_count:
        description = f"has min.insync.replicas={min_in_sync}, so an acknowledged record may be on one broker"
        yield _Deviation(Severity.RISK, description, {"min.insync.replicas": expected_count})
    elif min_in_sync >= replication_factor > 1:
        description = f"has min.insync.replicas={min_in_sync}, so writes stop while any replica is down"
        yield _Deviation(Severity.NOTE, description, {})
    if config.values.get("unclean.leader.election.enable") == "true" and replication_factor > 1:
        description = "has unclean.leader.election.enable=true, so a failover may drop acknowledged records"
        yield _Deviation(Severity.RISK, description, {"unclean.leader.election.enable": "false"})


def _inspect_timing(kind: TopicKind, config: TopicConfig) -> Iterator[_Deviation]:
    """Yield the entries of `config` that delay an erasure, or that change what a record's timestamp means."""
    expected = TOPIC_CONFIGS[kind]
    for name in ERASURE_CONFIG_NAMES:
        value = config.values.get(name)
        if value and name in expected and int(value) > expected[name]:
            is_chosen = name in config.overridden_names and value != FORMAT_1_CONFIG.get(name)
            description = f"has {name}={value}, so an erased user's records stay longer"
            yield _Deviation(Severity.NOTE, description, {} if is_chosen else {name: expected[name]})
    if kind in ("purchases", "items") and config.values.get("message.timestamp.type") == "LogAppendTime":
        description = (
            "has message.timestamp.type=LogAppendTime, so an event without `timestamp` gets the broker's "
            "time, and not its producer's"
        )
        yield _Deviation(Severity.NOTE, description, {})


def _read_limit(config: TopicConfig, name: str) -> float:
    """Return the retention limit `name`, which is infinite if it is negative or absent."""
    limit = int(config.values.get(name, -1))
    return math.inf if limit < 0 else limit
