"""The topics that hybridrec owns, and their creation."""

from typing import Any

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from hybridrec.errors import Problem
from hybridrec.runtime.kafka.admin import fetch_metadata, open_admin
from hybridrec.runtime.kafka.connections import await_with_timeout
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.settings import InputKind, OutputKind, Settings
from hybridrec_core.data.columns.timestamps import DAY_MS

type TopicKind = InputKind | OutputKind

MAX_REPLICATION_FACTOR = 3
PROPAGATION_TIMEOUT_SECONDS = 3  # for which a new topic is awaited in the brokers' metadata
_RETAINED_30_DAYS = {"cleanup.policy": "delete", "retention.ms": 30 * DAY_MS, "segment.ms": DAY_MS}
_RETAINED_FOREVER = {"cleanup.policy": "delete", "retention.ms": -1, "retention.bytes": -1}
# An erased user's records go in one compaction, and their tombstone in another once its retention has passed:
# 2 + 1 + 2 days, plus the interval of the markers that roll a quiet topic's segments (publish/segments.py).
_COMPACTED = {
    "cleanup.policy": "compact",
    "max.compaction.lag.ms": 2 * DAY_MS,
    "delete.retention.ms": DAY_MS,
    "segment.ms": DAY_MS,
}
TOPIC_CONFIGS: dict[TopicKind, dict[str, Any]] = {
    "purchases": _RETAINED_30_DAYS,
    "tags": _RETAINED_FOREVER,
    "items": _RETAINED_FOREVER,
    "recommendations": _COMPACTED,
    "cold-start": _COMPACTED,
    "models": _RETAINED_30_DAYS,
    "dead-letters": _RETAINED_30_DAYS,
}
REQUIRED_CONFIG_NAMES = ("cleanup.policy", "retention.ms")  # a managed Kafka may forbid any of the others
_CONFIG_ERRORS = (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidRequestError)


def compute_min_in_sync(replication_factor: int) -> int:
    """Return the `min.insync.replicas` that still accepts writes after the loss of one broker."""
    return 2 if replication_factor >= MAX_REPLICATION_FACTOR else 1


async def create_topics(settings: Settings) -> None:
    """Create those of hybridrec's topics that do not exist. Raise `Problem`, with the broker's reason."""
    async with open_admin(settings) as admin:
        await create_missing_topics(admin, settings)


async def create_missing_topics(admin: AIOKafkaAdminClient, settings: Settings) -> None:
    """Do what `create_topics` does, through the open client `admin`."""

    async def list_missing_kinds() -> list[TopicKind]:
        metadata = await fetch_metadata(admin, map(settings.topic, TOPIC_CONFIGS))
        existing_topics = {description["topic"] for description in metadata["topics"]}
        return [kind for kind in TOPIC_CONFIGS if settings.topic(kind) not in existing_topics]

    async def are_all_listed() -> bool:
        return not await list_missing_kinds()

    new_topics = [_build_new_topic(settings, kind) for kind in await list_missing_kinds()]
    if not new_topics:
        return
    while new_topics:
        response = await await_with_timeout(admin.create_topics(new_topics), admin)
        refusals = {topic: (code, reason) for topic, code, reason in response.topic_errors if code}
        new_topics = [
            new_topic
            for new_topic in new_topics
            if new_topic.name in refusals and _adjust_new_topic(new_topic, *refusals[new_topic.name])
        ]
    await Scheduler().wait_until(are_all_listed, PROPAGATION_TIMEOUT_SECONDS)


def _build_new_topic(settings: Settings, kind: TopicKind) -> NewTopic:
    """Return the first attempt at the topic of `kind`.

    It asks for the full replication factor however many brokers are live: Kafka also places replicas on
    a broker that is down.
    """
    config = TOPIC_CONFIGS[kind] | {"min.insync.replicas": compute_min_in_sync(MAX_REPLICATION_FACTOR)}
    return NewTopic(
        name=settings.topic(kind),
        num_partitions=settings.partitions if kind in ("purchases", "recommendations") else 1,
        replication_factor=MAX_REPLICATION_FACTOR,
        topic_configs={name: str(value) for name, value in config.items()},
    )


def _adjust_new_topic(new_topic: NewTopic, error_code: int, reason: str | None) -> bool:
    """Make `new_topic` ask for less, after a refusal. Return False if the topic exists already.

    Raises:
        Problem: Nothing that could be left out explains the refusal.
    """
    error_class = errors.for_code(error_code)
    if error_class is errors.TopicAlreadyExistsError:
        return False
    if error_class is errors.InvalidReplicationFactorError and new_topic.replication_factor > 1:
        new_topic.replication_factor -= 1
        new_topic.topic_configs["min.insync.replicas"] = str(
            compute_min_in_sync(new_topic.replication_factor)
        )
        return True
    optional_names = [name for name in new_topic.topic_configs if name not in REQUIRED_CONFIG_NAMES]
    if error_class in _CONFIG_ERRORS and optional_names:
        refused_names = [name for name in optional_names if name in (reason or "")]
        for name in refused_names or optional_names:
            del new_topic.topic_configs[name]
        return True
    raise Problem(f"cannot create the topic {new_topic.name}: {reason or error_class.message}")
