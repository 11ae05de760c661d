"""The HTTP server: authorization, request decoding, and the mapping of exceptions to error responses."""

import asyncio
import hmac
import resource
import time
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from hybridrec.domain.events import DECODE_ERRORS, InvalidEventError, normalize_id, to_invalid_event_error
from hybridrec.domain.requests import Filter
from hybridrec.domain.responses import Refusal
from hybridrec.errors import ConflictError, Problem, RecordTooLargeError
from hybridrec.runtime.logs import logger
from hybridrec.runtime.tasks import run_to_completion
from hybridrec.settings import Settings, is_loopback
from hybridrec.web import openapi
from hybridrec.web.backend import Backend
from hybridrec.web.query_string import decode_query
from hybridrec.web.request_queue import RequestQueue
from hybridrec.web.routing import JSON_MEDIA_TYPE, PATH_PARAMETER_PATTERN, Route
from hybridrec.web.static_files import add_static_routes

MAX_REQUEST_BYTES = 8 * 2**20  # of the body, and of the request line
SHUTDOWN_TIMEOUT_SECONDS = 2
LISTEN_BACKLOG = 4096  # connections that the kernel holds until they are accepted
RETRY_AFTER_SECONDS = 1
FORWARDED_ERROR_HEADERS = ("Allow", "WWW-Authenticate")


async def serve_http(backend: Backend) -> None:
    """Serve the API and the dashboard until cancelled. Raise `Problem` if the address cannot be bound."""
    settings = backend.settings
    _raise_open_file_limit()
    runner = web.AppRunner(
        _create_application(backend),
        access_log=None,
        handler_cancellation=True,  # stop working for a client that has disconnected
        shutdown_timeout=SHUTDOWN_TIMEOUT_SECONDS,
        max_line_size=MAX_REQUEST_BYTES,
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.http_host, settings.http_port, backlog=LISTEN_BACKLOG).start()
        logger.info("answering at %s", settings.url)
        await asyncio.Future()
    except OSError as error:
        raise Problem(f"cannot listen on {settings.url}: {error.strerror}") from error
    finally:
        await runner.cleanup()


def _raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard one: each client takes one, and 1,024 is usual."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own unlimited hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _create_application(backend: Backend) -> web.Application:
    """Return an application with every API route, the OpenAPI document and the dashboard's files."""

    @web.middleware
    async def record_latency(request: web.Request, handler: Handler) -> web.StreamResponse:
        start_time = time.perf_counter()
        response = await handler(request)
        route_resource = request.match_info.route.resource
        route_label = route_resource.canonical if route_resource else "other"
        backend.metrics.record_request(route_label, response.status, time.perf_counter() - start_time)
        return response

    application = web.Application(
        middlewares=[record_latency, _handle_errors], client_max_size=MAX_REQUEST_BYTES
    )
    document_route = Route(
        method="GET", path="/openapi.json", handler=_get_openapi_document, response_type=dict, access="public"
    )
    for route in [*openapi.ROUTES, document_route]:
        # By default aiohttp matches no parameter that contains a brace, but an id may.
        path_pattern = PATH_PARAMETER_PATTERN.sub(r"{\1:[^/]+}", route.path)
        handler = partial(_handle_request, backend, route, RequestQueue())
        application.router.add_route(route.method, path_pattern, handler)
    add_static_routes(application)
    return application


async def _get_openapi_document(_: Backend) -> openapi.JsonObject:
    """Return the OpenAPI document."""
    return openapi.build_document()


async def _handle_request(
    backend: Backend, route: Route, queue: RequestQueue, request: web.Request
) -> web.Response:
    """Authorize and decode `request`, run the handler of `route` in `queue`, and encode its result."""
    has_full_access = route.access == "public" or _check_credentials(request, backend.settings)
    try:
        arguments = await _decode_arguments(request, route)
    except DECODE_ERRORS as error:
        raise to_invalid_event_error(error) from None
    # An explanation reveals the user's purchases, so it needs the API key on any route.
    if not has_full_access and (route.access == "api_key" or _may_explain(backend, arguments)):
        raise web.HTTPForbidden(reason="the read key gets lists of items only")
    async with queue.admit_request():
        call = route.handler(backend, *arguments)
        # A submission is all or none, so a disconnect must not interrupt it.
        is_submission = route.success_status == web.HTTPAccepted.status_code
        result = await (run_to_completion(call) if is_submission else call)
    if isinstance(result, str):
        return web.Response(text=result, content_type=route.media_type)
    return _build_json_response(result, route.success_status)


def _may_explain(backend: Backend, arguments: list[Any]) -> bool:
    """Return whether the request among a handler's `arguments` may be answered with reasons."""
    return any(isinstance(value, Filter) and backend.scenarios.may_explain(value) for value in arguments)


def _check_credentials(request: web.Request, settings: Settings) -> bool:
    """Return True if `request` has full access, and False if it has the read key.

    Raises:
        web.HTTPUnauthorized: A key is configured, and `request` has neither key.
        web.HTTPForbidden: No key is configured, and the Host header is not a loopback address.
    """
    if not (settings.api_key or settings.read_key):
        if not is_loopback(request.url.host or ""):  # prevents DNS rebinding
            raise web.HTTPForbidden(reason="without an API key, ask for localhost or 127.0.0.1")
        return True
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    token = credentials.encode(errors="replace") if scheme.lower() == "bearer" else b""
    for key, has_full_access in ((settings.api_key, True), (settings.read_key, False)):
        if key and hmac.compare_digest(token, key.get_secret_value().encode()):
            return has_full_access
    reason = "send the key as `Authorization: Bearer KEY`"
    raise web.HTTPUnauthorized(reason=reason, headers={"WWW-Authenticate": "Bearer"})


async def _decode_arguments(request: web.Request, route: Route) -> list[Any]:
    """Return the path parameters of `request`, then its query and its body if `route` takes them.

    Raises one of DECODE_ERRORS for an invalid value, and `web.HTTPError` for an unacceptable body.
    """
    arguments: list[Any] = [normalize_id(value) for value in request.match_info.values()]
    if route.query_type:
        arguments.append(decode_query(request.query.items(), route.query_type))
    elif request.query and route.access != "public":
        raise InvalidEventError(
            "invalid", f"this route takes no query parameter, such as {min(request.query)[:64]!r}"
        )
    if route.body_type:
        # Prevents cross-site request forgery: another origin can post a form, but cannot declare it as JSON.
        if "Origin" in request.headers and request.content_type != JSON_MEDIA_TYPE:
            raise web.HTTPUnsupportedMediaType(reason="send Content-Type: application/json")
        body = await _read_body(request)
        arguments.append(
            body if route.has_raw_body else msgspec.json.decode(body, type=route.body_type, strict=False)
        )
    return arguments


async def _read_body(request: web.Request) -> bytes:
    """Return the body of `request`. Raise `web.HTTPBadRequest` if it is truncated or wrongly encoded."""
    try:
        return await request.read()
    except ConnectionError, web.RequestPayloadError:
        raise web.HTTPBadRequest(reason="the request's body is truncated or wrongly encoded") from None


@web.middleware
async def _handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Convert each expected exception of `handler` to a JSON error response."""
    try:
        return await handler(request)
    except web.HTTPError as error:
        response = _build_json_response(Refusal(error.reason), error.status)
        for name in FORWARDED_ERROR_HEADERS:
            if name in error.headers:
                response.headers[name] = error.headers[name]
        return response
    except InvalidEventError as error:
        return _build_json_response(Refusal(str(error)), web.HTTPBadRequest.status_code)
    except RecordTooLargeError as error:
        return _build_json_response(Refusal(str(error)), web.HTTPRequestEntityTooLarge.status_code)
    except ConflictError as error:
        return _build_json_response(Refusal(str(error)), web.HTTPConflict.status_code)
    except Problem as error:
        return _build_json_response(Refusal(str(error)), web.HTTPServiceUnavailable.status_code)


def _build_json_response(body: Any, status: int) -> web.Response:
    """Return a response with `status` and the JSON encoding of `body`. A 503 has `Retry-After`."""
    response = web.Response(body=msgspec.json.encode(body), status=status, content_type=JSON_MEDIA_TYPE)
    if status == web.HTTPServiceUnavailable.status_code:
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    return response
