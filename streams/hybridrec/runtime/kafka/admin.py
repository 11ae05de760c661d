"""The admin client, and requests about topics."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.protocol.admin import DescribeConfigsRequest
from aiokafka.protocol.metadata import MetadataRequest

from hybridrec.runtime.kafka.connections import (
    await_with_timeout,
    build_client_options,
    get_pool,
    open_client,
)
from hybridrec.runtime.kafka.protocol import IncrementalAlterConfigsRequest
from hybridrec.settings import Settings

TOPIC_CONFIG_SOURCE = 1  # DescribeConfigs's code for a value that is set on the topic itself
SET_OPERATION = 0  # of IncrementalAlterConfigs


class TopicConfig(NamedTuple):
    """A topic's effective configuration."""

    values: dict[str, str]
    overridden_names: set[str]  # set on the topic itself; the others are the brokers' defaults


def open_admin(settings: Settings) -> AbstractAsyncContextManager[AIOKafkaAdminClient]:
    """Open an admin client."""
    admin = AIOKafkaAdminClient(**build_client_options(settings))
    return open_client(settings, admin, admin.close)


async def send_request(client: Any, request: Any) -> Any:
    """Return any broker's response to `request`, which must be safe to repeat, through an open `client`."""
    return await await_with_timeout(get_pool(client).send_to_any_broker(request), client)


async def fetch_metadata(client: Any, topics: Iterable[str]) -> dict[str, Any]:
    """Return the live `brokers`, and those `topics` that exist and that the open `client` may describe."""
    response = await send_request(client, MetadataRequest(sorted(topics), allow_auto_topic_creation=False))
    metadata: dict[str, Any] = response.to_object()
    metadata["topics"] = [topic for topic in metadata["topics"] if topic["partitions"]]
    return metadata


async def list_partitions(client: Any, topics: Iterable[str]) -> list[TopicPartition]:
    """Return the partitions of those `topics` that exist, through any open `client`."""
    return sorted(
        TopicPartition(description["topic"], partition["partition"])
        for description in (await fetch_metadata(client, set(topics)))["topics"]
        for partition in description["partitions"]
    )


async def fetch_topic_configs(client: Any, topics: Iterable[str]) -> dict[str, TopicConfig]:
    """Return the configuration of those `topics` that exist, and on which `client` has DescribeConfigs."""
    resources = [(ConfigResourceType.TOPIC, topic, None) for topic in topics]
    response = await send_request(client, DescribeConfigsRequest(resources))
    return {
        topic: TopicConfig(
            values={name: value for name, value, *_ in entries if value is not None},
            overridden_names={name for name, _, _, source, *_ in entries if source == TOPIC_CONFIG_SOURCE},
        )
        for error_code, _, _, topic, entries in response.resources
        if not error_code
    }


async def alter_topic_config(client: Any, topic: str, config: Mapping[str, object]) -> str | None:
    """Set the entries of `config` on `topic`, all or none. Return the broker's reason if it refuses."""
    entries = [(name, SET_OPERATION, str(value)) for name, value in config.items()]
    request = IncrementalAlterConfigsRequest([(ConfigResourceType.TOPIC, topic, entries)], False)
    try:
        error_code, reason, *_ = (await send_request(client, request)).responses[0]
    except errors.UnsupportedVersionError:
        return "it does not support IncrementalAlterConfigs"
    if error_code == errors.TopicAuthorizationFailedError.errno:
        return "this user lacks AlterConfigs on it"
    return (reason or errors.for_code(error_code).message) if error_code else None
