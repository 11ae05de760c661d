"""The routes for applications: recommendations, audiences and event submission.

A handler's docstring is its summary in the OpenAPI document and in the manual.
"""

import asyncio
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import msgspec
from aiohttp import web

from hybridrec.domain.events import DECODE_ERRORS, EVENT_CLASSES, InvalidEventError, to_invalid_event_error
from hybridrec.domain.normalize import encode_batch
from hybridrec.domain.requests import Ask, Campaign, Filter, ListQuery, Size, TrendingQuery
from hybridrec.domain.responses import Accepted, Audience, Recommendations, Similar, User
from hybridrec.errors import ConflictError, Problem
from hybridrec.files.writing import format_csv
from hybridrec.runtime.tasks import call_blocking
from hybridrec.serve.campaigns import assign_campaign
from hybridrec.serve.surfaces import PERSONAL_SURFACE, BuyAgain, NewArrivals, RelatedItems, Surface, Trending
from hybridrec.settings import InputKind
from hybridrec.store.client.latency import limit_latency
from hybridrec.web.backend import Backend
from hybridrec.web.request_queue import get_arrival_time
from hybridrec.web.routing import RouteTable

HISTORY_TIMEOUT_SECONDS = 1  # how long a recommendation request waits for Redis
MAX_INLINE_BODY_BYTES = 2**14  # a larger submission is decoded and normalized on a thread
CAMPAIGN_COLUMNS = ("item", "user", "score")

ROUTES = RouteTable()


@ROUTES.register_route(
    "GET", "/v1/users/{user}/recommendations", Recommendations, query_type=Filter, access="read_key"
)
async def recommend_for_user(backend: Backend, user: str, query: Filter) -> Recommendations:
    """A user's list. An unknown user gets the popular items."""
    return await _rank_surface(backend, Ask(user=user, **msgspec.structs.asdict(query)), PERSONAL_SURFACE)


@ROUTES.register_route("POST", "/v1/recommendations", Recommendations, body_type=Ask, access="read_key")
async def recommend_for_request(backend: Backend, request: Ask) -> Recommendations:
    """A list for a cart, a session, a user or their interests; or `candidates` in a user's order."""
    return await _rank_surface(backend, request, PERSONAL_SURFACE)


@ROUTES.register_route("GET", "/v1/users/{user}/buy-again", Recommendations, query_type=Filter)
async def get_repurchases(backend: Backend, user: str, query: Filter) -> Recommendations:
    """Items that the user has bought, those due soonest first."""
    if query.scenario is None:  # this overrides the default `repeat_after_days`, which is for other lists
        query.repeats = True
    recommender = await backend.require_recommender()
    return await recommender.recommend_list(ListQuery(user=user, **msgspec.structs.asdict(query)), BuyAgain())


@ROUTES.register_route("GET", "/v1/trending", Recommendations, query_type=TrendingQuery, access="read_key")
async def get_trending_items(backend: Backend, query: TrendingQuery) -> Recommendations:
    """The items with the most buyers in the last `hours`, from live counts."""
    recommender = await backend.require_recommender()
    return await _rank_surface(backend, query, Trending(await recommender.trending.read_purchases()))


@ROUTES.register_route("GET", "/v1/new-arrivals", Recommendations, query_type=ListQuery, access="read_key")
async def get_new_arrivals(backend: Backend, query: ListQuery) -> Recommendations:
    """The newest items, ranked for `user` if one is given."""
    return await _rank_surface(backend, query, NewArrivals())


@ROUTES.register_route("GET", "/v1/users/{user}", User)
async def get_user(backend: Backend, user: str) -> User:
    """A user's purchases and tastes."""
    recommender = await backend.require_recommender()
    profile = await recommender.describe_user(user)
    if profile is None:
        raise web.HTTPNotFound(reason="no such user")
    return profile


@ROUTES.register_route("GET", "/v1/items/{item}/similar", Similar, query_type=ListQuery, access="read_key")
async def get_similar_items(backend: Backend, item_id: str, query: ListQuery) -> Similar:
    """The items most similar to this one."""
    return await _rank_related_items(backend, query, RelatedItems(item_id, are_complements=False))


@ROUTES.register_route(
    "GET", "/v1/items/{item}/bought-together", Similar, query_type=ListQuery, access="read_key"
)
async def get_complements(backend: Backend, item_id: str, query: ListQuery) -> Similar:
    """The items that share a basket with this one more often than their popularity explains."""
    return await _rank_related_items(backend, query, RelatedItems(item_id, are_complements=True))


@ROUTES.register_route("GET", "/v1/items/{item}/audience", Audience, query_type=Size)
async def get_audience(backend: Backend, item_id: str, query: Size) -> Audience:
    """The users most likely to buy this item."""
    recommender = await backend.require_item(item_id)
    audience_size = query.top or backend.settings.audience
    users = await recommender.audiences.find_audience(item_id, audience_size)
    return Audience(users, recommender.follower.state.get_audience_source(item_id))


@ROUTES.register_route("POST", "/v1/audiences", str, body_type=Campaign, media_type="text/csv")
async def export_campaign(backend: Backend, campaign: Campaign) -> str:
    """Audiences for a campaign, as CSV: item, user, score."""
    for index, item_id in enumerate(campaign.items):  # there is at least one
        try:
            recommender = await backend.require_item(str(item_id))
        except web.HTTPNotFound as error:
            raise web.HTTPNotFound(reason=f"{error.reason}: items[{index}]") from None
    has_model = recommender.follower.state.model.version > 0
    rows = await assign_campaign(recommender, campaign) if has_model else []
    columns = {name: map(itemgetter(index), rows) for index, name in enumerate(CAMPAIGN_COLUMNS)}
    return await asyncio.to_thread(format_csv, columns)


async def _rank_surface(backend: Backend, request: ListQuery, surface: Surface) -> Recommendations:
    """Return the list of `surface` for `request`; one without the user's history if Redis fails."""
    recommender = await backend.require_recommender()
    try:
        with limit_latency(HISTORY_TIMEOUT_SECONDS, arrival_time=get_arrival_time()):
            return await recommender.recommend_list(request, surface)
    except ConflictError:
        raise
    except Problem:
        backend.monitor.fallback_list_count += 1
        return await recommender.recommend_list(request, surface, ignore_store=True)


async def _rank_related_items(backend: Backend, query: ListQuery, surface: RelatedItems) -> Similar:
    """Return the list of `surface` for `query`. Raise `web.HTTPNotFound` if its item is unknown."""
    await backend.require_item(surface.item_id)
    response = await _rank_surface(backend, query, surface)
    return Similar(response.items, response.arm)


def _decode_events(body: bytes) -> Iterator[Any]:
    """Yield the JSON value of `body`, or each element of its array, so that few objects exist at once.

    Raises:
        InvalidEventError: `body` is not JSON.
    """
    location = ""
    try:
        is_array = body.lstrip().startswith(b"[")
        elements = msgspec.json.decode(body, type=list[msgspec.Raw]) if is_array else [msgspec.Raw(body)]
        for index, element in enumerate(elements):
            location = f"event {index}: "
            yield msgspec.json.decode(element)
    except DECODE_ERRORS as decode_error:
        error = to_invalid_event_error(decode_error)
        raise InvalidEventError(error.code, f"{location}{error}") from None


def _register_event_route(kind: InputKind, event_class: Any) -> None:
    """Add the route that writes events of `event_class` to the input topic of `kind`."""

    async def submit_events(backend: Backend, body: bytes) -> Accepted:
        values, warnings = await call_blocking(
            partial(encode_batch, kind, _decode_events(body), backend.settings),
            on_thread=len(body) > MAX_INLINE_BODY_BYTES,
        )
        await backend.producer.send_records(kind, values)
        return Accepted(len(values), warnings)

    submit_events.__doc__ = f"Send {kind}: one event or an array, all or none. Responds once Kafka has them."
    body_type = event_class | list[event_class]
    register_handler = ROUTES.register_route(
        "POST", f"/v1/events/{kind}", Accepted, body_type=body_type, has_raw_body=True, success_status=202
    )
    register_handler(submit_events)


for _kind, _event_class in EVENT_CLASSES.items():
    _register_event_route(_kind, _event_class)
