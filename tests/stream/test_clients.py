"""`AsyncClient`, `Client` and the plugin of `mount` cover every route, and agree with one another."""

import asyncio
import inspect
import socket
from functools import partial

import faust
import msgspec
import numpy as np
import pandas as pd
import pytest
import pytest_asyncio
from faust.app.base import BootStrategy

import synthetic
from harness import LOOPBACK, TIMEOUT_SECONDS, make_kafka_address, wait_until
from hybridrec import (
    AsyncClient,
    Client,
    InvalidRequestError,
    NotFoundError,
    Plugin,
    Problem,
    Settings,
    UnreachableError,
    mount,
)
from hybridrec.client import fields
from hybridrec.domain import events, requests
from hybridrec.local.process import find_free_port
from hybridrec.web import openapi

pytestmark = pytest.mark.asyncio(loop_scope="module")

USER = "tea-fan0"
ODD_ID = "../a b%2F?#{é}"
AGENT_SUFFIXES = ("ingest.items", "ingest.purchases", "ingest.tags", "publish", "train")
LIST_FIELDS = {"top": 4, "category": {"tea", "toys"}, "exclude": ["tea-1", "tea-2"], "repeats": True}
RULE_FIELDS = {
    "filter": {"categories": {"$ne": "books"}},
    "boosts": [{"filter": {"categories": "toys"}, "factor": 2}],
    "promotions": [{"filter": {"categories": "tools"}, "slots": 1}],
    "diversity": 0.5,
    "offset": 1,
}
# Each is a method's name, its arguments and its keyword arguments.
REPEATABLE_CALLS = [
    ("recommend", [USER], LIST_FIELDS | {"items": np.array(["toys-1"]), "explain": True}),
    ("recommend_for_user", [USER], LIST_FIELDS),
    ("recommend", [USER], {"category": "toys"}),
    ("recommend_for_user", [USER], {"category": "toys"}),
    ("similar", ["tea-0", np.int64(3)], {}),
    ("similar", ["tea-0"], {"user": USER, **RULE_FIELDS}),
    ("bought_together", ["tea-0"], {}),
    ("buy_again", [USER], {"top": 2}),
    ("trending", [3], {"hours": 720}),
    ("new_arrivals", [], {"user": USER}),
    ("recommend_for_user", [USER], {"candidates": ["toys-1", ODD_ID, "[1]", 7], **RULE_FIELDS}),
    ("get_experiments", [], {}),
    ("audience", ["tea-0", 3], {}),
    ("campaign", [pd.Series(["tea-0", "toys-0"])], {"top": 2}),
    ("user", [USER], {}),
    ("status", [], {}),
    ("check_liveness", [], {}),
    ("check_readiness", [], {}),
    ("list_dead_letters", [], {}),
    ("get_model_report", [], {}),
    ("search_ids", ["tea number1"], {}),
    ("get_product", [ODD_ID], {}),
    ("list_scenarios", [], {}),
    ("get_sales", ["tea-0"], {}),
    ("get_history", [USER], {"offset": 1, "limit": 2}),
    ("get_products", [["tea-0", ODD_ID]], {}),
    ("get_titles", [["tea-0", ODD_ID]], {}),
    ("list_models", [], {}),
]
OTHER_CALLS = [
    ("get_metrics", [], {}),
    ("get_overview", [], {}),
    ("get_outcome_report", [], {}),
    ("submit_events", ["purchases", [{"user": "new", "item": "tea-0"}]], {}),
    ("submit_events", ["tags", [{"item": "tea-0", "tag": "green"}]], {}),
    ("submit_events", ["items", [{"item": "tea-0", "price": 3}]], {}),
    ("pin_model", [None], {}),
    ("request_training", [], {}),
]


class AgentsOnlyApp(faust.App):
    class BootStrategy(BootStrategy):
        enable_kafka = False


class RequestCapturedError(Exception):
    pass


class CapturingClient(AsyncClient):
    async def _send_request(self, request):
        raise RequestCapturedError(request.method, request.path)


@pytest.fixture(scope="module")
def deployment(make_deployment):
    with make_deployment(model="relevance", train_every=3600) as deployment:
        yield deployment


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def clients(deployment):
    """A plugin with a model, and both clients of its HTTP server."""
    settings = deployment.settings
    loop = asyncio.get_running_loop()
    app = AgentsOnlyApp(settings.name, web_enabled=False, datadir=deployment.directory, loop=loop)
    plugin = mount(app, settings)
    await plugin.send("items", [*synthetic.make_catalogue(), {"item": ODD_ID, "title": "odd"}])
    await plugin.send("purchases", synthetic.make_purchases(40))
    early_request = asyncio.create_task(plugin.recommend(USER))
    await app.start()
    try:
        assert (await early_request).user == USER
        async with asyncio.timeout(TIMEOUT_SECONDS), AsyncClient(settings) as async_client:
            async for published in async_client.lists():
                if published.source == "personal":
                    break
        await asyncio.to_thread(deployment.wait_for_publication)
        with Client(settings) as client:
            async with async_client:
                yield plugin, async_client, client
    finally:
        await app.stop()


async def call_method(client, name, *arguments, **keywords):
    """Return the result of a method of any client, without blocking the event loop that the worker needs."""
    call = partial(getattr(client, name), *arguments, **keywords)
    return await (asyncio.to_thread(call) if isinstance(client, Client) else call())


def list_public_methods(client_type):
    return {name for name, _ in inspect.getmembers(client_type, inspect.isfunction) if name[0] != "_"}


async def test_every_route_has_a_method():
    called_routes = set()
    for name, arguments, keywords in REPEATABLE_CALLS + OTHER_CALLS:
        with pytest.raises(RequestCapturedError) as captured:
            await call_method(CapturingClient(), name, *arguments, **keywords)
        called_routes.add(captured.value.args)
    assert called_routes == {(route.method, route.path) for route in openapi.ROUTES}


async def test_the_three_classes_have_the_same_methods():
    names = list_public_methods(AsyncClient) - {"aclose"}
    assert list_public_methods(Client) == names | {"close"}
    assert list_public_methods(Plugin) == names - {"lists", "cold_starts"}
    assert inspect.signature(Client.recommend) == inspect.signature(AsyncClient.recommend)


@pytest.mark.parametrize(
    ("typed_dict", "struct", "other_names"),
    [
        (fields.RecommendFields, requests.Ask, {"user"}),
        (fields.ListFields, requests.Filter, set()),
        (fields.SurfaceOptions, requests.TrendingQuery, {"top", "hours"}),
        (fields.PurchaseFields, events.Purchase, {"user", "item", "into"}),
        (fields.TagFields, events.Tagging, {"item", "tag", "tags", "vote_key"}),
        (fields.ItemFields, events.ItemUpdate, {"item", "tombstone", "checked"}),
    ],
)
async def test_every_field_has_a_typed_keyword(typed_dict, struct, other_names):
    assert typed_dict.__optional_keys__ == set(struct.__struct_encode_fields__) - other_names


@pytest.mark.interface_equivalence
@pytest.mark.parametrize(("name", "arguments", "keywords"), REPEATABLE_CALLS)
async def test_all_clients_get_the_same_result(clients, name, arguments, keywords):
    results = []
    for client in clients:
        result = await call_method(client, name, *arguments, **keywords)
        if hasattr(result, "timestamp"):
            result.timestamp = None
        results.append(result)
    assert results[0] == results[1] == results[2]
    assert results[0] or name in ("list_dead_letters", "bought_together")


async def test_request_fields_apply_and_a_result_is_a_copy(clients):
    plugin, async_client, _ = clients
    results = await asyncio.gather(*(async_client.recommend_for_user(USER, **LIST_FIELDS) for _ in range(50)))
    [item_ids] = {tuple(scored.item for scored in result.items) for result in results}
    assert len(item_ids) == 4
    assert {"tea-1", "tea-2"}.isdisjoint(item_ids)
    assert (await async_client.recommend_for_user(USER, candidates=[])).items == []
    (await plugin.recommend(USER)).items.clear()
    assert len((await plugin.recommend(USER)).items) == 10


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "error_type", "message"),
    [
        ("user", ["nobody"], {}, NotFoundError, "404: no such user"),
        ("similar", ["nothing"], {}, NotFoundError, "404: no such item"),
        ("recommend", [USER], {"colour": "red"}, InvalidRequestError, "400: .*colour"),
        ("recommend_for_user", [USER], {"top": 0}, InvalidRequestError, "400: .*top"),
        ("recommend", [object()], {}, InvalidRequestError, "the type object cannot be sent"),
        ("purchase", ["", "tea-0"], {}, InvalidRequestError, "nothing was sent: .*user"),
    ],
)
async def test_all_clients_raise_the_same_error(clients, name, arguments, keywords, error_type, message):
    for client in clients:
        with pytest.raises(error_type, match=message):
            await call_method(client, name, *arguments, **keywords)


async def test_every_client_sends_events(clients, deployment):
    for index, client in enumerate(clients):
        user = f"user{index}"
        await call_method(
            client, "purchase", f"visitor{index}", "tea-3", timestamp=pd.Timestamp("2024-01-01")
        )
        await call_method(client, "merge", f"visitor{index}", user)
        await call_method(client, "dismiss", user, "tea-0")
        await asyncio.to_thread(wait_until, lambda user=user: deployment.get_purchases(user) == {"tea-3": 1})
        await asyncio.to_thread(deployment.wait_for_zero_lag)
        recommendations = await call_method(client, "recommend", user, top=100)
        assert {"tea-0", "tea-1"} & {scored.item for scored in recommendations.items} == {"tea-1"}


async def test_the_methods_that_change_or_vary_decode_their_responses(clients):
    for client in clients:
        for name, arguments, keywords in OTHER_CALLS:
            assert await call_method(client, name, *arguments, **keywords)


async def test_output_topics_decode_records_and_tombstones(clients):
    plugin, async_client, _ = clients
    await plugin.forget(USER)
    async with asyncio.timeout(TIMEOUT_SECONDS):
        async for published in async_client.lists():
            if published.user == USER and not published.items:
                break
        cold_start = await anext(async_client.cold_starts())

    def decode_record(topic, key, value):
        message = faust.types.Message(topic.get_topic_name(), 0, 0, 0, 0, [], key, value, None)
        return topic.schema.loads_key(topic.app, message), topic.schema.loads_value(topic.app, message)

    key, erased = decode_record(plugin.recommendations_topic, b"42", None)
    assert (key, erased.user, erased.items) == ("42", "42", [])
    assert decode_record(plugin.cold_start_topic, b"x", msgspec.json.encode(cold_start)) == ("x", cold_start)


async def test_a_float_id_is_its_integer_and_other_values_are_no_ids(deployment):
    async with AsyncClient(deployment.settings) as client:
        assert (await client.recommend_for_user(17.0)).user == (await client.recommend(17.0)).user == "17"
        for value in (None, float("nan"), True, ""):
            with pytest.raises(InvalidRequestError, match="an id is"):
                await client.buy_again(value)
        with pytest.raises(InvalidRequestError, match="none of purchases"):
            await client.send("purchase", [])


async def test_a_silent_worker_times_out_and_a_closed_client_refuses_calls():
    with socket.create_server((LOOPBACK, 0)) as listener:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        with Client(url=url, timeout_seconds=0.1) as client:
            with pytest.raises(UnreachableError, match=r"did not respond in 0\.1 seconds"):
                client.status()
            client.close()
    with pytest.raises(Problem, match="the client is closed"):
        client.status()


async def test_an_async_client_refuses_a_second_event_loop_until_it_is_closed():
    async def run_on_new_loop(coroutine):
        await asyncio.to_thread(asyncio.run, coroutine)

    async def request_status_and_close():
        async with client:
            await client.status()

    client = AsyncClient(Settings(kafka=make_kafka_address(), http_port=find_free_port()))
    async with client:
        for coroutine in (client.status(), client.purchase("ada", "tea"), request_status_and_close()):
            with pytest.raises(Problem, match="open on another event loop"):
                await run_on_new_loop(coroutine)
    with pytest.raises(UnreachableError, match="cannot reach a worker"):
        await run_on_new_loop(request_status_and_close())


async def test_mount_adds_agents_and_changes_no_app_setting():
    def read_app_settings():
        names = ("broker", "web_port", "web_enabled", "processing_guarantee", "stream_buffer_maxsize")
        return {name: repr(getattr(app.conf, name)) for name in names}

    app = faust.App("host")
    initial_app_settings = read_app_settings()
    mount(app, Settings(name="shop"))
    assert read_app_settings() == initial_app_settings
    assert sorted(app.agents) == [f"shop.{suffix}" for suffix in AGENT_SUFFIXES]
