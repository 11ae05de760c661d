"""The routes for operators: probes, metrics, model controls and the dashboard's reports.

A handler's docstring is its summary in the OpenAPI document and in the manual. The struct names are public,
as OpenAPI schema names.
"""

import asyncio
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from hybridrec.domain.events import Text
from hybridrec.domain.requests import Ids
from hybridrec.domain.responses import DeadLetter, Health, Models, Status
from hybridrec.ops import histories, products, reports, scenarios, search
from hybridrec.ops.monitor import Overview
from hybridrec.ops.status import read_status
from hybridrec.store import models
from hybridrec.web.backend import NOT_READY_MESSAGE, Backend
from hybridrec.web.routing import RouteTable

MAX_HISTORY_PAGE_SIZE = 1000

ROUTES = RouteTable()


class Search(Struct):
    """A search for the text `q`."""

    q: Text


class Named(Struct):
    """A request for the titles or the products of `items`."""

    items: Ids


class HistoryPage(Struct, forbid_unknown_fields=True):
    """A request for `limit` events, after the `offset` latest."""

    offset: Annotated[int, Meta(ge=0, le=2**31)] = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_HISTORY_PAGE_SIZE)] = 100


class Training(Struct):
    """A training request. With `afresh`, the training does not warm-start from the latest model."""

    afresh: bool = False


class Pin(Struct):
    """The model version to serve; null to serve the latest again."""

    model: Annotated[int, Meta(ge=1, le=2**31)] | None


@ROUTES.register_route("GET", "/healthz", Health, access="public")
async def check_liveness(backend: Backend) -> Health:
    """Liveness: fails when an agent is stuck, but not when Kafka or Redis is down."""
    if stuck_names := backend.monitor.find_stuck_tasks():
        raise web.HTTPServiceUnavailable(reason=f"stuck: {', '.join(stuck_names)}")
    return Health("ok")


@ROUTES.register_route("GET", "/readyz", Health, access="public")
async def check_readiness(backend: Backend) -> Health:
    """Readiness: whether lists can be served."""
    if not backend.is_ready:
        raise web.HTTPServiceUnavailable(reason=NOT_READY_MESSAGE)
    return Health("ok")


@ROUTES.register_route("GET", "/metrics", str, media_type="text/plain")
async def get_metrics(backend: Backend) -> str:
    """Metrics for Prometheus."""
    return backend.metrics.render_text()


@ROUTES.register_route("GET", "/v1/status", Status)
async def get_status(backend: Backend) -> Status:
    """Counts, lag and the version of the model that this worker serves."""
    recommender = await backend.require_recommender()
    assert backend.item_id_reader
    status = await read_status(recommender.store, backend.item_id_reader)
    await recommender.follower.sync_state()  # so that later responses reflect every event counted here
    problems = [*status.problems, *backend.monitor.list_scenario_problems()]  # heartbeats may be older
    return msgspec.structs.replace(
        status, model=recommender.follower.state.model.version, problems=list(dict.fromkeys(problems))
    )


@ROUTES.register_route("GET", "/v1/overview", Overview)
async def get_overview(backend: Backend) -> Overview:
    """The state, the workers and samples of the last 15 minutes. It responds in an outage too."""
    overview = backend.monitor.get_overview()
    if backend.is_ready:
        state = (await backend.require_recommender()).follower.state
        overview.items = len(state.catalogue.records)
        overview.served_model = state.model.version
    return overview


@ROUTES.register_route("GET", "/v1/dead-letters", list[DeadLetter])
async def list_dead_letters(backend: Backend) -> list[DeadLetter]:
    """The latest three dead letters of each error code."""
    monitor = backend.monitor
    return await monitor.dead_letters.sample_dead_letters(monitor.get_overview().dead_letters)


@ROUTES.register_route("GET", "/v1/outcome", reports.Outcome)
async def get_outcome_report(backend: Backend) -> reports.Outcome:
    """The live hit rate by day, coverage and hubness."""
    return await reports.build_outcome_report(await backend.require_recommender())


@ROUTES.register_route("GET", "/v1/learned", reports.Learned)
async def get_model_report(backend: Backend) -> reports.Learned:
    """Tastes, irrelevant tags, the importance of each signal, and new items with their audiences."""
    return await reports.build_model_report(await backend.require_recommender())


@ROUTES.register_route("GET", "/v1/search", search.Found, query_type=Search)
async def search_ids(backend: Backend, query: Search) -> search.Found:
    """Users by id, and items by id or title."""
    return await search.search_ids(await backend.require_recommender(), query.q)


@ROUTES.register_route("GET", "/v1/items/{item}", products.Product)
async def get_product(backend: Backend, item_id: str) -> products.Product:
    """The catalogue fields, tag relevances and buyer count of an item's product."""
    recommender = await backend.require_item(item_id)
    return products.describe_product(recommender.follower.state, item_id)


@ROUTES.register_route("GET", "/v1/items/{item}/sales", products.Sales)
async def get_sales(backend: Backend, item_id: str) -> products.Sales:
    """The purchases and buyers of an item's product, up to this moment."""
    return await products.count_sales(await backend.require_item(item_id), item_id)


@ROUTES.register_route("GET", "/v1/users/{user}/history", histories.History, query_type=HistoryPage)
async def get_history(backend: Backend, user: str, page: HistoryPage) -> histories.History:
    """A page of a user's events of every type, latest first."""
    recommender = await backend.require_recommender()
    history = await histories.read_history_page(recommender, user, page.offset, page.limit)
    if history is None:
        raise web.HTTPNotFound(reason="no such user")
    return history


@ROUTES.register_route("POST", "/v1/products", dict[str, products.ProductSummary], body_type=Named)
async def get_products(backend: Backend, request: Named) -> dict[str, products.ProductSummary]:
    """The title, price and attributes of each given item that is known."""
    recommender = await backend.require_recommender()
    return products.summarize_products(recommender.follower.state, map(str, request.items))


@ROUTES.register_route("POST", "/v1/titles", dict[str, str], body_type=Named)
async def get_titles(backend: Backend, request: Named) -> dict[str, str]:
    """The title of each given item that has one."""
    summaries = await get_products(backend, request)
    return {item_id: summary.title for item_id, summary in summaries.items() if summary.title}


@ROUTES.register_route("GET", "/v1/scenarios", scenarios.ScenarioListing)
async def list_scenarios(backend: Backend) -> scenarios.ScenarioListing:
    """The configured scenarios and experiments, and the fields that a filter can test."""
    catalogue = (await backend.require_recommender()).follower.state.catalogue
    return await asyncio.to_thread(scenarios.list_scenarios, backend.settings, catalogue)


@ROUTES.register_route("GET", "/v1/models", Models)
async def list_models(backend: Backend) -> Models:
    """The stored models, and the latest trainings."""
    recommender = await backend.require_recommender()
    return await models.list_models(recommender.store)


@ROUTES.register_route("POST", "/v1/models", Models, body_type=Training, success_status=202)
async def request_training(backend: Backend, request: Training) -> Models:
    """Train now."""
    recommender = await backend.require_recommender()
    await models.request_training(recommender.store, from_scratch=request.afresh)
    return await list_models(backend)


@ROUTES.register_route("POST", "/v1/models/pin", Models, body_type=Pin)
async def pin_model(backend: Backend, request: Pin) -> Models:
    """Roll back to a model and keep it in use, or release it."""
    recommender = await backend.require_recommender()
    await models.pin_model(recommender.store, request.model)
    return await list_models(backend)
