"""What `mount` returns: the clients' methods in process, and the output topics as Faust topics."""

import asyncio
from functools import cached_property
from typing import Any, override

import faust
import msgspec
from aiohttp import web
from faust.types import AppT, Message, TopicT

from hybridrec.client.events import EventMethods
from hybridrec.client.lists import ListMethods
from hybridrec.client.operations import OperationMethods
from hybridrec.client.records import (
    RecordDecoder,
    decode_cold_start,
    decode_dead_letter,
    decode_list,
    decode_model_record,
)
from hybridrec.client.transport import Request, build_error
from hybridrec.domain.events import DECODE_ERRORS, InvalidEventError, normalize_id, to_invalid_event_error
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.settings import OutputKind
from hybridrec.web import openapi
from hybridrec.web.backend import Backend
from hybridrec.web.routing import Route

STARTUP_TIMEOUT_SECONDS = 120  # a first start compiles the kernels
_ROUTES = {(route.method, route.path): route for route in openapi.ROUTES}


class Plugin(EventMethods, ListMethods, OperationMethods):
    """hybridrec inside a Faust app. Call its methods on the app's event loop, as from an agent.

    A request runs its route's handler without HTTP, and needs no key. While the app starts, it waits up to
    STARTUP_TIMEOUT_SECONDS for the model to load. Every call raises `Problem` on failure.
    """

    def __init__(self, app: faust.App, backend: Backend, scheduler: Scheduler) -> None:
        self.settings = backend.settings
        self._producer = backend.producer
        self._app = app
        self._backend = backend
        self._scheduler = scheduler
        self._is_starting = True

    @cached_property
    def recommendations_topic(self) -> TopicT:
        """The published lists, as `Recommendations` keyed by user. An erased user's list has no items."""
        return self._create_topic("recommendations", decode_list)

    @cached_property
    def cold_start_topic(self) -> TopicT:
        """The cold-start records, as `ColdStart` keyed by item. One that is withdrawn has model 0."""
        return self._create_topic("cold-start", decode_cold_start)

    @cached_property
    def models_topic(self) -> TopicT:
        """A `ModelRecord` for each training."""
        return self._create_topic("models", decode_model_record)

    @cached_property
    def dead_letters_topic(self) -> TopicT:
        """A `DeadLetter` for each rejected record."""
        return self._create_topic("dead-letters", decode_dead_letter)

    def _create_topic(self, kind: OutputKind, decode: RecordDecoder[Any]) -> TopicT:
        """Return the Faust topic of `kind`, whose values are the results of `decode`."""
        return self._app.topic(self.settings.topic(kind), schema=_OutputSchema(decode))

    @override
    async def _send_request(self, request: Request) -> bytes:
        route = _ROUTES.get((request.method, request.path))
        if route is None:
            raise build_error(web.HTTPNotFound.status_code, f"there is no route {request.path}")
        if self._is_starting and route.access != "public":
            await self._scheduler.wait_until(self._check_readiness, STARTUP_TIMEOUT_SECONDS)
            self._is_starting = False
        await asyncio.sleep(0)  # an agent whose requests never await would otherwise starve the app
        try:
            result = await route.handler(self._backend, *_convert_arguments(request, route))
        except InvalidEventError as error:
            raise build_error(web.HTTPBadRequest.status_code, str(error)) from None
        except web.HTTPError as error:
            raise build_error(error.status, error.reason) from None
        # Encoding makes a copy, so that the caller cannot modify a cached list.
        return result.encode() if isinstance(result, str) else msgspec.json.encode(result)

    async def _check_readiness(self) -> bool:
        return self._backend.is_ready


class _OutputSchema(faust.Schema[Any, Any]):
    """Decodes the records of an output topic, whatever the app's default serializers are."""

    def __init__(self, decode: RecordDecoder[Any]) -> None:
        super().__init__()
        self._decode = decode

    @override
    def loads_key(self, app: AppT, message: Message, **_: Any) -> str | None:
        return None if message.key is None else message.key.decode()

    @override
    def loads_value(self, app: AppT, message: Message, **_: Any) -> Any:
        return self._decode(message.key or b"", message.value)


def _convert_arguments(request: Request, route: Route) -> list[Any]:
    """Return the arguments of the handler of `route`. Raise `InvalidEventError` for an invalid value."""
    try:
        arguments: list[Any] = [normalize_id(path_id) for path_id in request.path_ids]
        if route.has_raw_body:
            arguments.append(msgspec.json.encode(request.payload))
        elif payload_type := route.query_type or route.body_type:
            arguments.append(msgspec.convert(request.payload, payload_type, strict=False))
    except DECODE_ERRORS as error:
        raise to_invalid_event_error(error) from None
    return arguments
