"""Reading the memory use and the durability of Redis, as far as the server and the ACL allow."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple

from redis import exceptions
from redis.asyncio import RedisCluster

type ConfigAccess = Literal["allowed", "denied", "disabled"]


class NodeInfo(NamedTuple):
    """One primary. Without access to INFO, only `used_bytes` is known."""

    used_bytes: int
    limit_bytes: int = 0  # 0 for no limit, or an unknown one
    eviction_policy: str | None = None
    is_append_only: bool | None = None
    replica_count: int = 0


class ServerInfo(NamedTuple):
    """Memory and durability of Redis, over all of its primary nodes."""

    nodes: list[NodeInfo]

    @property
    def used_bytes(self) -> int:
        return sum(node.used_bytes for node in self.nodes)

    @property
    def limit_bytes(self) -> int:
        """The value of `used_bytes` at which the fullest node reaches `maxmemory`; 0 without a limit."""
        limits = [
            self.used_bytes * node.limit_bytes // node.used_bytes
            for node in self.nodes
            if node.limit_bytes and node.used_bytes
        ]
        return min(limits, default=0)


async def read_server_info(redis: Any) -> ServerInfo:
    """Return what each primary of the redis-py client `redis` reports."""
    return ServerInfo([await _read_node_info(redis, target) for target in await _list_targets(redis)])


async def read_config_access(redis: Any) -> ConfigAccess:
    """Return whether CONFIG is allowed, denied by the ACL, or disabled, as it is in managed services."""
    target, *_ = await _list_targets(redis)
    try:
        await redis.config_get("appendonly", **target)
    except exceptions.NoPermissionError:
        return "denied"
    except exceptions.ResponseError:
        return "disabled"
    return "allowed"


async def _list_targets(redis: Any) -> list[dict[str, Any]]:
    """Return, for each primary, the keyword arguments that send a command to it."""
    if not isinstance(redis, RedisCluster):
        return [{}]
    await redis.initialize()
    return [{"target_nodes": node} for node in redis.get_primaries()]


async def _read_node_info(redis: Any, target: dict[str, Any]) -> NodeInfo:
    """Return the INFO of the node `target` or, if that is refused, its MEMORY STATS."""
    with suppress(exceptions.ResponseError):
        fields = await redis.info("memory", "persistence", "replication", **target)
        return NodeInfo(
            used_bytes=fields.get("used_memory", 0),
            limit_bytes=fields.get("maxmemory", 0),
            eviction_policy=fields.get("maxmemory_policy"),
            is_append_only=bool(fields.get("aof_enabled")),
            replica_count=fields.get("connected_slaves", 0),
        )
    return NodeInfo(used_bytes=(await redis.memory_stats(**target))["total.allocated"])
