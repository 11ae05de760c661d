"""What the clients' methods are built on: a request, and an object that can deliver it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date
from http import HTTPStatus
from typing import Any, Literal

import msgspec

from hybridrec.client.fields import Id
from hybridrec.errors import ConflictError, InvalidRequestError, NotFoundError, Problem, UnreachableError
from hybridrec.runtime import kafka
from hybridrec.settings import Settings

LIST_FIELDS = ("category", "exclude", "candidates", "tags")  # a single string stands for a list of it
MAX_EXACT_FLOAT = 2**53
ERROR_TYPES: Mapping[int, type[Problem]] = {
    HTTPStatus.BAD_REQUEST: InvalidRequestError,
    HTTPStatus.NOT_FOUND: NotFoundError,
    HTTPStatus.CONFLICT: ConflictError,
    HTTPStatus.SERVICE_UNAVAILABLE: UnreachableError,
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call of a route.

    Attributes:
        path: The route's template, such as /v1/users/{user}.
        path_ids: The value of each of its parameters, in order.
        payload: The query parameters of a GET, or the body of a POST, as JSON values.
    """

    method: Literal["GET", "POST"]
    path: str
    path_ids: list[str] = field(default_factory=list)
    payload: Any


class Transport(ABC):
    """Delivers requests to a worker, and events to Kafka.

    Attributes:
        settings: Those of the deployment.
    """

    settings: Settings
    _producer: kafka.Producer

    @abstractmethod
    async def _send_request(self, request: Request) -> bytes:
        """Return the body of the response to `request`. Raise `Problem` if it is refused."""

    def _get_producer(self) -> kafka.Producer:
        """Return the producer of events. Raise `Problem` if it cannot be used here."""
        return self._producer

    async def _get[Response](
        self, response_type: type[Response], path: str, *path_ids: Id, **query: Any
    ) -> Response:
        """Send a GET without the `query` parameters that are None, and return its decoded response."""
        request = Request(
            method="GET",
            path=path,
            path_ids=list(map(_format_id, path_ids)),
            payload=_build_payload({name: query[name] for name in query if query[name] is not None}),
        )
        return _decode_response(await self._send_request(request), response_type)

    async def _post[Response](self, response_type: type[Response], path: str, body: object) -> Response:
        """Send a POST, and return its decoded response."""
        request = Request(method="POST", path=path, payload=_build_payload(body))
        return _decode_response(await self._send_request(request), response_type)


def build_error(status: int, message: str) -> Problem:
    """Return the exception for a response with the error `status`."""
    return ERROR_TYPES.get(status, Problem)(f"the worker answered {status}: {message}")


def convert_to_json_values(value: object) -> Any:
    """Return `value` as the types of JSON. Raise `InvalidRequestError` if that is impossible."""
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_convert_other_type)


def _format_id(value: object) -> str:
    """Return a user's or an item's id as text, where 17.0 is "17". Raise `InvalidRequestError` for no id."""
    value = convert_to_json_values(value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_FLOAT:
        value = int(value)
    if type(value) not in (str, int) or value == "":
        raise InvalidRequestError(f"an id is a non-empty string or an integer, not {value!r}")
    return str(value)


def _build_payload(value: object) -> Any:
    """Return `value` as JSON values, in which a string for one of LIST_FIELDS is a list of it."""
    payload = convert_to_json_values(value)
    for name in LIST_FIELDS:
        if isinstance(payload, dict) and isinstance(payload.get(name), str):
            payload[name] = [payload[name]]
    return payload


def _convert_other_type(value: Any) -> Any:
    """Return a NumPy or pandas `value`, or any other collection, as types that msgspec knows."""
    if isinstance(value, date):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise InvalidRequestError(f"a value of the type {type(value).__name__} cannot be sent")


def _decode_response[Response](body: bytes, response_type: type[Response]) -> Response:
    """Return `body` as text if `response_type` is `str`, and otherwise decoded from JSON."""
    try:
        if response_type is str:
            return msgspec.convert(body.decode(), response_type)
        return msgspec.json.decode(body, type=response_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Problem(f"the response is not that of a hybridrec worker of this version: {error}") from error
