"""The route table, from which the server and the OpenAPI document are both built."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

JSON_MEDIA_TYPE = "application/json"
PATH_PARAMETER_PATTERN = re.compile(r"{(\w+)}")

# Takes the `Backend`, then the path's parameters, then the decoded query or body.
type Handler = Callable[..., Awaitable[Any]]


@dataclass(frozen=True, kw_only=True)
class Route:
    """One HTTP operation. The docstring of its `handler` is its summary in the OpenAPI document.

    Attributes:
        path: A template, with each parameter in braces.
        response_type: What `handler` returns. A `str` is sent as `media_type`, and any other type as JSON.
        query_type: The struct that the query string is decoded into, if the route takes one.
        body_type: The type that the JSON body is decoded into, if the route takes one.
        has_raw_body: The handler gets the bytes of the body to decode, and `body_type` only documents them.
        access: What a request needs when keys are configured: nothing, either key, or the API key.
    """

    method: Literal["GET", "POST"]
    path: str
    handler: Handler
    response_type: Any
    query_type: Any = None
    body_type: Any = None
    has_raw_body: bool = False
    access: Literal["public", "read_key", "api_key"] = "api_key"
    success_status: int = 200
    media_type: str = JSON_MEDIA_TYPE


class RouteTable(list[Route]):
    """Routes, in the order of their registration."""

    def register_route[HandlerT: Handler](
        self, method: Literal["GET", "POST"], path: str, response_type: Any, **options: Any
    ) -> Callable[[HandlerT], HandlerT]:
        """Return a decorator that appends a route for its handler. `options` are other fields of `Route`."""

        def register_handler(handler: HandlerT) -> HandlerT:
            self.append(
                Route(method=method, path=path, handler=handler, response_type=response_type, **options)
            )
            return handler

        return register_handler
