"""Finding the servers behind a `redis` setting: one primary, a cluster, or a primary under Sentinel."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, override
from urllib.parse import urlencode

from redis import exceptions
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.cluster import PRIMARY

from hybridrec.errors import Problem
from hybridrec.redis_url import SENTINEL_SYNTAX, Address, RedisUrl

CONNECT_TIMEOUT_SECONDS = 2
RESPONSE_TIMEOUT_SECONDS = 10
# A full pool raises instead of waiting. The HTTP request queues and the agents bound the number of calls.
MAX_CONNECTIONS = 2**20
CONNECTION_ERRORS = (exceptions.ConnectionError, exceptions.TimeoutError)

type ClientFactory = Callable[[], Any]

# The nodes that this process last saw in each cluster, by the addresses in its URL, which may all be lost.
_known_nodes: dict[tuple[Address, ...], list[Address]] = {}


class _Cluster(RedisCluster):
    @override
    def get_node(
        self, host: str | None = None, port: int | None = None, node_name: str | None = None
    ) -> ClusterNode | None:
        """Add an unknown node: ASK names a new one before it owns a slot, and redis-py would crash on it."""
        node = super().get_node(host, port, node_name)
        if node is None and host and port:
            node = ClusterNode(host, port, PRIMARY, **self.nodes_manager.connection_kwargs)
            self.nodes_manager.set_nodes(self.nodes_manager.nodes_cache, {node.name: node})
        return node


@asynccontextmanager
async def open_topology(url: RedisUrl) -> AsyncIterator[ClientFactory]:
    """Yield a function that returns a redis-py client of `url`, which the caller closes.

    For a cluster, the function always returns the same client, which follows the topology by itself.

    Raises:
        Problem: `url` does not fit the servers that it names.
        redis.RedisError: No server responds, or one refuses the credentials.
    """
    options = _build_client_options(url)
    if url.service_name is not None:
        async with _open_sentinels(url, url.service_name, options) as create_client:
            yield create_client
        return

    addresses = list(dict.fromkeys([*url.addresses, *_known_nodes.get(url.addresses, ())]))
    address, mode = await _find_responding_node(addresses, options)
    if mode == "cluster":
        async with _open_cluster(url, list(dict.fromkeys([address, *addresses])), options) as cluster:
            yield lambda: cluster
    elif mode == "sentinel":
        raise Problem(f"{url.hosts_text} is a Sentinel: set `redis` to {SENTINEL_SYNTAX}")
    elif len(url.addresses) > 1 or address not in url.addresses:
        raise Problem(f"Redis at {address[0]}:{address[1]} is not a node of a cluster: name one primary")
    else:
        yield lambda: Redis(host=address[0], port=address[1], **options)


def _build_client_options(url: RedisUrl) -> dict[str, Any]:
    """Return the keyword arguments of a client of `url`. Raise `Problem` if an option's value is invalid."""
    query = {name: value for name, value in url.options.items() if not name.startswith("sentinel_")}
    try:
        url_options = parse_url(f"redis://?{urlencode(query)}")
    except ValueError as error:  # it names the option, and not its value
        raise Problem(f"redis: {error}") from None
    return {
        "socket_connect_timeout": CONNECT_TIMEOUT_SECONDS,
        "socket_timeout": RESPONSE_TIMEOUT_SECONDS,
        **({"ssl": True} if url.uses_tls else {}),
        **url_options,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        "max_connections": MAX_CONNECTIONS,
    }


async def _find_responding_node(addresses: Sequence[Address], options: dict[str, Any]) -> tuple[Address, str]:
    """Return the first of `addresses` that responds, and its mode. Raise the first error if none does."""
    if len(addresses) > 1:
        options = options | {"socket_timeout": CONNECT_TIMEOUT_SECONDS}
    errors = []
    for host, port in addresses:
        try:
            async with Redis(host=host, port=port, **options) as node:
                reply = await node.execute_command("HELLO", 2)  # type: ignore[no-untyped-call]
        except exceptions.AuthenticationError:
            raise
        except CONNECTION_ERRORS as error:
            errors.append(error)
        except TypeError:
            raise Problem("redis: the URL has an unknown option") from None
        else:
            return (host, port), reply[reply.index(b"mode") + 1].decode()
    raise errors[0]


@asynccontextmanager
async def _open_cluster(
    url: RedisUrl, addresses: Sequence[Address], options: dict[str, Any]
) -> AsyncIterator[RedisCluster]:
    """Yield a client that has read the slot map from one of `addresses`, and record the nodes it knows."""
    if options.get("db"):
        raise Problem(f"Redis at {url.hosts_text} is a cluster, which has only the database 0")
    cluster = _Cluster(startup_nodes=[ClusterNode(*address) for address in addresses], **options)

    def record_nodes() -> None:
        if nodes := cluster.get_nodes():
            _known_nodes[url.addresses] = [(node.host, int(node.port)) for node in nodes]

    async with AsyncExitStack() as exit_stack:
        exit_stack.push_async_callback(cluster.aclose)
        await cluster.initialize()
        record_nodes()
        exit_stack.callback(record_nodes)
        yield cluster


@asynccontextmanager
async def _open_sentinels(
    url: RedisUrl, service_name: str, options: dict[str, Any]
) -> AsyncIterator[ClientFactory]:
    """Yield a factory of clients that ask the Sentinels of `url` for the primary on each new connection."""
    sentinel_options = options | {
        "username": url.options.get("sentinel_username"),
        "password": url.options.get("sentinel_password"),
        "db": 0,
        "socket_timeout": CONNECT_TIMEOUT_SECONDS,
    }
    _, mode = await _find_responding_node(url.addresses, sentinel_options)
    if mode != "sentinel":
        raise Problem(f"Redis at {url.hosts_text} is not a Sentinel: start `redis` with redis://")
    sentinels = Sentinel(url.addresses, sentinel_kwargs=sentinel_options, **options)
    async with AsyncExitStack() as exit_stack:
        for sentinel in sentinels.sentinels:
            exit_stack.push_async_callback(sentinel.aclose)
        yield lambda: sentinels.master_for(service_name)
