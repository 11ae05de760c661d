"""The asyncio client: requests over HTTP, and events and published lists through Kafka."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import suppress
from typing import Any, Self, override
from urllib.parse import quote, urlencode
from weakref import WeakSet

import aiohttp
import msgspec
import yarl

from hybridrec.client.events import EventMethods
from hybridrec.client.lists import ListMethods
from hybridrec.client.operations import OperationMethods
from hybridrec.client.records import RecordDecoder, decode_cold_start, decode_list, follow_records
from hybridrec.client.transport import Request, build_error
from hybridrec.domain.responses import ColdStart, Recommendations, Refusal
from hybridrec.errors import Problem, UnreachableError
from hybridrec.runtime import kafka
from hybridrec.settings import OutputKind, Settings

REQUEST_TIMEOUT_SECONDS = 300
JSON_HEADERS = {"Content-Type": "application/json"}
MAX_ERROR_LENGTH = 500  # characters that a message quotes from a body that is not the worker's


class AsyncClient(EventMethods, ListMethods, OperationMethods):
    """A client for one event loop, whose tasks may share it. Use it in an `async with`, or `aclose` it.

    Every call raises `Problem` on failure. Events and published lists go through Kafka. Requests go over
    HTTP to the worker at `url`, which defaults to the address in `settings`. Each connects on first use.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        url: str | None = None,
        timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
    ) -> None:
        """An HTTP request raises `UnreachableError` after `timeout_seconds`."""
        self.settings = settings or Settings()
        self.url = (url or self.settings.url).rstrip("/")
        self._timeout_seconds = timeout_seconds
        self._producer = kafka.Producer(self.settings)
        self._session: aiohttp.ClientSession | None = None
        self._loop: asyncio.AbstractEventLoop | None = None  # of the open connections
        self._followers: WeakSet[AsyncGenerator[Any]] = WeakSet()

    async def __aenter__(self) -> Self:
        self._bind_event_loop()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. A later call opens new ones, on any event loop."""
        self._loop = None
        for batches in list(self._followers):
            with suppress(RuntimeError):  # a task is waiting in it, and closes it when that is cancelled
                await batches.aclose()
        await self._producer.aclose()
        if session := self._session:
            self._session = None
            await session.close()

    def lists(self, *, idle: float | None = None) -> AsyncIterator[Recommendations]:
        """Yield every published list, then each new one, until none has arrived for `idle` seconds.

        The tombstone of an erased user is yielded as a list with no items.
        """
        return self._follow_topic("recommendations", decode_list, idle)

    def cold_starts(self, *, idle: float | None = None) -> AsyncIterator[ColdStart]:
        """Yield every cold-start record, then each new one, until none has arrived for `idle` seconds.

        The tombstone of an item that is no longer cold is yielded as a record with no users and model 0.
        """
        return self._follow_topic("cold-start", decode_cold_start, idle)

    async def _follow_topic[Record](
        self, kind: OutputKind, decode: RecordDecoder[Record], idle_timeout_seconds: float | None
    ) -> AsyncIterator[Record]:
        """Yield each record of the topic of `kind`. `aclose` ends an abandoned iteration."""
        batches = follow_records(self.settings, kind, decode, idle_timeout_seconds)
        self._followers.add(batches)
        try:
            async for batch in batches:
                for record in batch:
                    yield record
        finally:
            with suppress(RuntimeError):  # `aclose` is closing it already
                await batches.aclose()

    @override
    async def _send_request(self, request: Request) -> bytes:
        is_get = request.method == "GET"
        query = _encode_query(request.payload) if is_get else ""
        url = yarl.URL(f"{self.url}{_format_path(request)}?{query}", encoded=True)
        options: dict[str, Any] = (
            {} if is_get else {"data": msgspec.json.encode(request.payload), "headers": JSON_HEADERS}
        )
        try:
            async with self._get_session().request(request.method, url, **options) as response:
                body = await response.read()
        except TimeoutError as error:
            message = f"the worker at {self.url} did not respond in {self._timeout_seconds:g} seconds"
            raise UnreachableError(message) from error
        except (aiohttp.ClientError, OSError) as error:
            raise UnreachableError(f"cannot reach a worker at {self.url}") from error
        if not response.ok:
            raise build_error(response.status, _get_error_message(body))
        return body

    def _get_session(self) -> aiohttp.ClientSession:
        """Return the HTTP session, which is created on first use, because that needs a running loop."""
        self._bind_event_loop()
        if not self._session:
            key = self.settings.api_key or self.settings.read_key
            self._session = aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {key.get_secret_value()}"} if key else {},
                timeout=aiohttp.ClientTimeout(total=self._timeout_seconds),
            )
        return self._session

    @override
    def _get_producer(self) -> kafka.Producer:
        self._bind_event_loop()
        return self._producer

    def _bind_event_loop(self) -> None:
        """Bind this client to the running event loop. Raise `Problem` if it is open on another."""
        running_loop = asyncio.get_running_loop()
        self._loop = self._loop or running_loop
        if self._loop is not running_loop:
            raise Problem(
                "this AsyncClient is open on another event loop: create one for each loop, or use Client"
            )


def _format_path(request: Request) -> str:
    """Return the encoded path of `request`. Dots in an id are escaped too, so that `..` stays an id."""
    encoded_ids = (quote(path_id, safe="").replace(".", "%2E") for path_id in request.path_ids)
    return "/".join(next(encoded_ids) if part.startswith("{") else part for part in request.path.split("/"))


def _encode_query(parameters: Mapping[str, Any]) -> str:
    """Return `parameters`, which are JSON values, as a query string. A structured value is JSON."""
    return urlencode(
        {
            name: value if isinstance(value, str) else msgspec.json.encode(value)
            for name, value in parameters.items()
        }
    )


def _get_error_message(body: bytes) -> str:
    """Return the worker's message in the `body` of an error response, or else the start of the body."""
    try:
        return msgspec.json.decode(body, type=Refusal).error
    except msgspec.DecodeError, UnicodeError:
        return body.decode(errors="replace")[:MAX_ERROR_LENGTH]
