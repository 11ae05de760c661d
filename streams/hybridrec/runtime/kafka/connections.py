"""The connections under every consumer, producer and admin client, and the timeouts of their requests.

aiokafka's own connection pool asks one broker at a time, connects under one lock, and waits out its timeout
on a broker that the cluster has already replaced. One frozen broker then stalls the requests to all.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiokafka import errors
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import AIOKafkaConnection, CloseReason, OAuthAuthenticator
from aiokafka.protocol.metadata import MetadataRequest

from hybridrec.runtime.kafka.errors import translate_kafka_errors
from hybridrec.runtime.kafka.security import build_security_options
from hybridrec.runtime.tasks import cancel_tasks, run_hedged
from hybridrec.settings import Settings

REQUEST_TIMEOUT_SECONDS = 10  # while no broker responds
FAILOVER_TIMEOUT_SECONDS = 30  # while some broker responds; by default Kafka replaces a silent one after 9 s
BROKER_TIMEOUT_SECONDS = 15  # of one request to one broker, which aiokafka then retries
HEDGE_DELAY_SECONDS = 0.5  # before a request that any broker can answer is sent to the next one too
CLOSE_TIMEOUT_SECONDS = 3
CONNECTION_ERRORS = (OSError, errors.KafkaError)


class _OAuthAuthenticator(OAuthAuthenticator):  # type: ignore[misc]
    """Reports a rejected token, whose error challenge (RFC 7628) aiokafka takes for a success."""

    async def step(self, payload: bytes | None) -> Any:
        if payload:
            self._sasl_oauth_token_provider.discard_token()
            reason = payload.decode(errors="replace")
            raise errors.AuthenticationFailedError(f"the broker rejected the OAuth token: {reason}")
        return await super().step(payload)


class _Connection(AIOKafkaConnection):  # type: ignore[misc]
    def authenticator_oauth(self) -> _OAuthAuthenticator:
        return _OAuthAuthenticator(sasl_oauth_token_provider=self._sasl_oauth_token_provider)


class ConnectionPool(AIOKafkaClient):  # type: ignore[misc]
    """aiokafka's pool, changed so that no broker delays a request to another. It auto-creates no topic.

    Attributes:
        metadata_update_count: How many metadata requests have succeeded.
        metadata_error: Why the latest one failed, or None if it succeeded.
    """

    @classmethod
    def convert_pool(cls, pool: Any, settings: Settings) -> None:
        """Turn the unused AIOKafkaClient `pool` into this class: aiokafka's clients accept no other pool."""
        pool.__class__ = cls
        pool._initialize_state(settings)

    def _initialize_state(self, settings: Settings) -> None:
        self.metadata_update_count = 0
        self.metadata_error: BaseException | None = None
        self._connect_tasks: dict[tuple[int, int], asyncio.Task[_Connection]] = {}
        self._responsive_address: tuple[str, int] | None = None
        self._is_closed = False
        self._security_options = build_security_options(settings)

    async def bootstrap(self) -> None:
        """Read the list of brokers from the first bootstrap server that responds, or raise why none did."""

        async def fetch_brokers(host: str, port: int) -> Any:
            connection = await self._open_connection(host, port)
            try:
                return await self._send_on_connection(connection, MetadataRequest([]))
            finally:
                connection.close()

        attempts = [partial(fetch_brokers, host, port) for host, port, _ in self.hosts]
        metadata = await run_hedged(attempts, HEDGE_DELAY_SECONDS)
        if not metadata.brokers:
            raise errors.MetadataEmptyBrokerList("the cluster has no live broker")
        self.cluster.update_metadata(metadata)
        self.metadata_update_count += 1
        self._sync_task = asyncio.create_task(self._md_synchronizer())

    async def send_to_any_broker(self, request: Any) -> Any:
        """Return the first response of any broker to `request`, which must be safe to repeat."""

        async def send_to_broker(node_id: int) -> Any:
            connection = await self._require_connection(node_id, ConnectionGroup.DEFAULT)
            return await self._send_on_connection(connection, request)

        attempts = [partial(send_to_broker, broker.nodeId) for broker in self.cluster.brokers()]
        random.shuffle(attempts)
        return await run_hedged(attempts, HEDGE_DELAY_SECONDS)

    def get_random_node(self) -> Any:
        """Return the id of the broker that has last answered `send_to_any_broker`, or else of any."""
        for broker in self.cluster.brokers():
            if (broker.host, broker.port) == self._responsive_address:
                return broker.nodeId
        return super().get_random_node()

    async def close(self) -> None:
        """Close every connection for good, so that no leftover retry can write anything later."""
        self._is_closed = True
        await cancel_tasks([self._sync_task, *self._connect_tasks.values()])
        if self._md_update_fut and not self._md_update_fut.done():
            self._md_update_fut.set_result(False)
        for connection in self._conns.values():
            connection.close(CloseReason.SHUTDOWN)

    async def _metadata_update(self, cluster_metadata: Any, topics: Iterable[str] | None) -> bool:
        request = MetadataRequest(list(topics or ()) or None, allow_auto_topic_creation=False)
        try:
            metadata = await self.send_to_any_broker(request)
        except CONNECTION_ERRORS as error:
            self.metadata_error = error
            return False
        if not metadata.brokers:
            return False
        self.metadata_error = None
        self.metadata_update_count += 1
        cluster_metadata.update_metadata(metadata)
        self._close_fenced_connections()
        return True

    def _close_fenced_connections(self) -> None:
        """Fail the requests that wait for a broker that the cluster no longer lists, so they are retried."""
        for (node_id, _), task in self._connect_tasks.items():
            if not self.cluster.broker_metadata(node_id):
                task.cancel()
        for (node_id, _), connection in self._conns.items():
            if not self.cluster.broker_metadata(node_id):
                connection.close(CloseReason.SHUTDOWN)

    async def _get_conn(
        self, node_id: int, *, group: int = ConnectionGroup.DEFAULT, no_hint: bool = False
    ) -> _Connection | None:
        try:
            return await self._require_connection(node_id, group)
        except CONNECTION_ERRORS:
            if self._is_closed:
                raise
            self.force_metadata_update()
            return None

    async def _require_connection(self, node_id: int, group: int) -> _Connection:
        """Return the open connection of `group` to the broker `node_id`. Callers share one attempt."""
        key = (node_id, group)
        if self._is_closed:
            raise errors.IllegalStateError("the client was closed")
        connection: _Connection | None = self._conns.get(key)
        if connection and connection.connected():
            return connection
        task = self._connect_tasks.get(key)
        if not task or task.done():
            task = self._connect_tasks[key] = asyncio.create_task(self._add_connection(node_id, group))
            task.add_done_callback(lambda task: task.cancelled() or task.exception())  # callers may have left
        await asyncio.wait([task])
        if task.cancelled():
            raise errors.NodeNotReadyError(f"broker {node_id} has left the cluster")
        return task.result()

    async def _add_connection(self, node_id: int, group: int) -> _Connection:
        broker = self.cluster.broker_metadata(node_id)
        if broker is None:
            raise errors.StaleMetadata(f"broker {node_id} has left the cluster")
        connection = await self._open_connection(
            broker.host, broker.port, on_close=self._on_connection_closed
        )
        self._conns[node_id, group] = connection
        return connection

    async def _open_connection(self, host: str, port: int, **options: Any) -> _Connection:
        connection = _Connection(
            host,
            port,
            client_id=self._client_id,
            request_timeout_ms=self._request_timeout_ms,
            max_idle_ms=self._connections_max_idle_ms,
            **self._security_options,
            **options,
        )
        await connection.connect()
        return connection

    async def _send_on_connection(self, connection: _Connection, request: Any) -> Any:
        response = await connection.send(request)
        self._responsive_address = (connection.host, connection.port)
        return response


def build_client_options(settings: Settings) -> dict[str, Any]:
    """Return the arguments that every aiokafka client takes. Its `ConnectionPool` adds the security."""
    return {
        "bootstrap_servers": settings.kafka.split(","),
        "client_id": settings.name,
        "request_timeout_ms": 1000 * BROKER_TIMEOUT_SECONDS,
    }


def get_pool(client: Any) -> ConnectionPool:
    """Return the pool of an aiokafka consumer, producer or admin `client`."""
    pool: ConnectionPool = getattr(client, "client", None) or client._client
    return pool


async def await_with_timeout[Result](request: Awaitable[Result], client: Any) -> Result:
    """Await a `request` of the aiokafka `client`, which would itself wait indefinitely.

    Meanwhile the metadata is refreshed every second, so that the request follows a failover at once.

    Raises:
        OSError, KafkaError: No broker has responded for REQUEST_TIMEOUT_SECONDS, or the request is not
            complete after FAILOVER_TIMEOUT_SECONDS.
    """
    pool = get_pool(client)
    loop = asyncio.get_running_loop()
    timeout = asyncio.timeout(None)
    timer: asyncio.TimerHandle
    silent_seconds = 0

    # Seconds are counted rather than measured, so that a pause of this process is not taken for an outage.
    def check_progress(elapsed_seconds: int, earlier_update_count: int) -> None:
        nonlocal timer, silent_seconds
        silent_seconds = silent_seconds + 1 if pool.metadata_update_count == earlier_update_count else 0
        if silent_seconds >= REQUEST_TIMEOUT_SECONDS or elapsed_seconds >= FAILOVER_TIMEOUT_SECONDS:
            timeout.reschedule(loop.time())
            return
        pool.force_metadata_update()
        timer = loop.call_later(1, check_progress, elapsed_seconds + 1, pool.metadata_update_count)

    timer = loop.call_later(1, check_progress, 1, pool.metadata_update_count)
    try:
        async with timeout:
            return await request
    except TimeoutError:
        if not timeout.expired():
            raise
        if silent_seconds >= REQUEST_TIMEOUT_SECONDS:
            if pool.metadata_error:
                raise errors.KafkaError from pool.metadata_error
            raise TimeoutError(f"no broker has responded for {REQUEST_TIMEOUT_SECONDS} seconds") from None
        raise TimeoutError(
            f"a broker responds, but a request is not complete after {FAILOVER_TIMEOUT_SECONDS} seconds; "
            "a partition may lack a reachable leader, or enough in-sync replicas"
        ) from None
    finally:
        timer.cancel()


@asynccontextmanager
async def open_client(
    settings: Settings,
    client: Any,
    stop_client: Callable[[], Coroutine[Any, Any, None]],
    list_tasks: Callable[[], Iterable[asyncio.Task[Any] | None]] = tuple,
) -> AsyncIterator[Any]:
    """Start the aiokafka `client`, translate the errors raised in the context, and close it on exit.

    Args:
        stop_client: Stops it in order. This gets CLOSE_TIMEOUT_SECONDS.
        list_tasks: Returns its background tasks, which are cancelled if they are left after that.
    """
    pool = get_pool(client)
    with translate_kafka_errors(settings):
        try:
            ConnectionPool.convert_pool(pool, settings)
            await await_with_timeout(client.start(), client)
            yield client
        finally:
            stopping = asyncio.create_task(stop_client())
            try:
                await asyncio.wait([stopping], timeout=CLOSE_TIMEOUT_SECONDS)
            finally:
                await pool.close()
                await cancel_tasks([stopping, *list_tasks()])
