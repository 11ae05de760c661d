"""Calls to Redis by full key, with every failure translated into a `Problem`."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, NamedTuple

from redis import exceptions
from redis.asyncio import RedisCluster

from hybridrec.errors import UnreachableError
from hybridrec.redis_url import RedisUrl
from hybridrec.store.client.errors import CLIENT_ERRORS, is_migration_error, translate_error
from hybridrec.store.client.latency import LatencyLimit, apply_idle_timeout, current_limit
from hybridrec.store.client.topology import ClientFactory, open_topology

MIGRATION_TIMEOUT_SECONDS = 10
MIGRATION_POLL_INTERVAL_SECONDS = 0.05

type Operation[Result] = Callable[[Any], Awaitable[Result]]  # takes a redis-py client


class Script(NamedTuple):
    source: str
    digest: str  # SHA-1, in hexadecimal


class RedisClient:
    """A client of one Redis or of a cluster. It repeats no write whose outcome is unknown.

    Every call raises `UnreachableError` in an outage, and `Problem` for an error reply.
    """

    def __init__(self, address: str, create_client: ClientFactory) -> None:
        self._address = address
        self._create_client = create_client
        self._redis = create_client()
        self._is_cluster = isinstance(self._redis, RedisCluster)
        self._outage_count = 0
        self._timeout_times: dict[str, float] = {}  # by node: when it last exceeded a latency limit

    async def aclose(self) -> None:
        """Close every connection."""
        with suppress(*CLIENT_ERRORS):
            await self._redis.aclose()

    def get_server_token(self, key: str) -> tuple[str, int]:
        """Return a value that changes when another server process may have taken over `key`."""
        return self.get_node_name(key), self._outage_count

    async def run_operation[Result](self, operation: Operation[Result], key: str | None = None) -> Result:
        """Return the result of `operation`, under the current latency limit. `key` is its only key."""
        redis = self._redis
        try:
            if limit := current_limit.get():
                return await self._run_with_limit(lambda: operation(redis), self.get_node_name(key), limit)
            return await operation(redis)
        except CLIENT_ERRORS as error:
            problem = translate_error(error, self._address)
            # Neither a latency limit nor a migration says that the connections lead to the wrong server.
            is_outage = type(error) is not TimeoutError and not is_migration_error(error)
        if is_outage and isinstance(problem, UnreachableError):
            await self._discard_connections(redis)
        raise problem  # without redis-py's exception, whose text may hold credentials and users' data

    async def execute_pipeline(self, commands: Sequence[Sequence[Any]], key: str | None = None) -> list[Any]:
        """Run single-key `commands` in one round trip, not atomically, and return their replies.

        `key`, if given, is on the node of every command's key.
        """

        async def execute(redis: Any) -> list[Any]:
            return _raise_first_error(await _execute_pipeline(redis, commands))

        return await self.run_operation(execute, key)

    async def evaluate_script(self, script: Script, calls: Sequence[Sequence[Any]]) -> list[Any]:
        """Run `script` once for each of `calls` (a key count, keys, arguments), and return the replies.

        A call that a migrating slot refuses is repeated for up to MIGRATION_TIMEOUT_SECONDS.
        """

        async def evaluate(redis: Any) -> list[Any]:
            deadline = time.monotonic() + MIGRATION_TIMEOUT_SECONDS
            replies = await _execute_pipeline(redis, [("EVALSHA", script.digest, *call) for call in calls])
            while indices := [index for index, reply in enumerate(replies) if _is_repeatable(reply)]:
                if any(map(is_migration_error, replies)):
                    if time.monotonic() > deadline:
                        break
                    await asyncio.sleep(MIGRATION_POLL_INTERVAL_SECONDS)
                commands = [_build_repeated_call(script, calls[index], replies[index]) for index in indices]
                for index, reply in zip(indices, await _execute_pipeline(redis, commands), strict=True):
                    replies[index] = reply
            return _raise_first_error(replies)

        return await self.run_operation(evaluate)

    async def _run_with_limit[Result](
        self, call: Callable[[], Awaitable[Result]], node_name: str, limit: LatencyLimit
    ) -> Result:
        """Return the result of `call`, or raise TimeoutError if the node `node_name` exceeds `limit`."""
        if self._timeout_times.get(node_name, -math.inf) > limit.arrival_time:
            raise TimeoutError
        try:
            async with apply_idle_timeout(limit.timeout_seconds):
                while True:
                    # redis-py's timeouts are longer, so they expire first only if our event loop stalled.
                    with suppress(exceptions.TimeoutError):
                        return await call()
        except TimeoutError:
            self._timeout_times[node_name] = time.monotonic()
            raise

    async def _discard_connections(self, failed_redis: Any) -> None:
        """Stop using the pool of `failed_redis`, whose connections may lead to a lost or demoted primary."""
        self._outage_count += 1
        if self._is_cluster or failed_redis is not self._redis:
            return
        self._redis = self._create_client()
        with suppress(*CLIENT_ERRORS):
            await failed_redis.connection_pool.update_active_connections_for_reconnect()
            await failed_redis.connection_pool.disconnect(inuse_connections=False)

    def get_node_name(self, key: str | None) -> str:
        """Return the address of the cluster node that serves `key`; "" if that is not one known node."""
        if self._is_cluster and key is not None:
            with suppress(exceptions.SlotNotCoveredError):
                return str(self._redis.get_node_from_key(key).name)
        return ""


@asynccontextmanager
async def open_client(url: RedisUrl) -> AsyncIterator[RedisClient]:
    """Connect to the servers of `url`. Raise `Problem` if none responds, or if they do not fit `url`."""
    async with AsyncExitStack() as exit_stack:
        try:
            create_client = await exit_stack.enter_async_context(open_topology(url))
        except CLIENT_ERRORS as error:
            raise translate_error(error, url.hosts_text) from None
        client = RedisClient(url.hosts_text, create_client)
        exit_stack.push_async_callback(client.aclose)
        yield client


async def _execute_pipeline(redis: Any, commands: Sequence[Sequence[Any]]) -> list[Any]:
    """Return the reply to each of `commands`, where an error reply is an exception object."""
    pipeline = redis.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return list(await pipeline.execute(raise_on_error=False))


def _raise_first_error(replies: list[Any]) -> list[Any]:
    """Return `replies`, unless one is an exception."""
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _is_repeatable(reply: object) -> bool:
    """Return whether `reply` says that a script did not run, and may run if it is sent again."""
    return isinstance(reply, exceptions.NoScriptError) or is_migration_error(reply)


def _build_repeated_call(script: Script, call: Sequence[Any], reply: object) -> tuple[Any, ...]:
    """Return the command that repeats `call` after `reply`, with the source if the node lacks it."""
    if isinstance(reply, exceptions.NoScriptError):
        return "EVAL", script.source, *call
    return "EVALSHA", script.digest, *call
