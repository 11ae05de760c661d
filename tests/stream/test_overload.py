"""Bursts of requests, a frozen Redis, and clients that disconnect."""

import asyncio
import json
import resource
import socket
from collections import Counter

import aiohttp
import pytest

from harness import LOOPBACK, wait_until
from hybridrec.web.request_queue import (
    MAX_RUNNING_REQUESTS,
    MAX_WAITING_REQUESTS,
    OverloadedError,
    RequestQueue,
)
from redis_topologies import RedisNode
from synthetic import THEMES

USERS = [f"{THEMES[index % len(THEMES)]}-fan{index}" for index in range(200)]
LIST_PATHS = [f"/v1/users/{user}/recommendations?top={top}" for user in USERS for top in range(1, 6)]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with RedisNode(tmp_path_factory.mktemp("redis")) as node:
        yield node


@pytest.fixture(scope="module")
def deployment(make_deployment, node):
    """A worker with a model, which starts with the usual limit of 1,024 open files."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with make_deployment(redis=node.url, train_every=3600) as deployment:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard_limit))
        try:
            deployment.start_with_model()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        yield deployment


@pytest.fixture
async def session(deployment):
    """An HTTP session that opens a connection for each concurrent request."""
    async with aiohttp.ClientSession(
        deployment.settings.url, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        yield session


async def count_list_sources(session, paths):
    """Request all `paths` at once, and return the number of lists from each source."""

    async def fetch_source(path):
        async with session.get(path, raise_for_status=True) as response:
            return (await response.json())["source"]

    return Counter(await asyncio.gather(*map(fetch_source, paths)))


def send_partial_request(deployment, path, body, content_length):
    """Return a socket that has sent a POST with `body` and the header `content_length`."""
    connection = socket.create_connection((LOOPBACK, deployment.settings.http_port))
    head = f"POST {path} HTTP/1.1\r\nHost: {LOOPBACK}\r\nContent-Length: {content_length}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


async def test_thousand_concurrent_requests_all_get_personal_lists(session):
    assert await count_list_sources(session, LIST_PATHS) == {"personal": 1000}


@pytest.mark.popular_fallback
async def test_frozen_redis_gives_every_queued_request_the_fallback(deployment, session, node):
    initial_count = deployment.read_metric("fallback_lists_total")
    with node.freeze_server():
        assert await count_list_sources(session, LIST_PATHS) == {"popular": 1000}
    assert await count_list_sources(session, LIST_PATHS[:200]) == {"personal": 200}
    assert deployment.read_metric("fallback_lists_total") == initial_count + 1000


async def test_request_beyond_a_full_queue_gets_503_and_other_routes_respond(session, node):
    async def fetch_status():
        async with session.get("/v1/users/tea-fan0") as response:
            return response.status, response.headers.get("Retry-After")

    capacity = MAX_RUNNING_REQUESTS + MAX_WAITING_REQUESTS
    with node.freeze_server():
        requests = [asyncio.create_task(fetch_status()) for _ in range(capacity + 1)]
        await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
        async with session.get("/readyz") as response:
            assert response.status == 200
    assert Counter(await asyncio.gather(*requests)) == {(200, None): capacity, (503, "1"): 1}


async def test_request_that_waits_too_long_is_refused_and_frees_its_position():
    queue = RequestQueue(timeout_seconds=0.01)
    may_finish = asyncio.Event()

    async def run_request():
        async with queue.admit_request():
            return await may_finish.wait()

    running_requests = asyncio.gather(*(run_request() for _ in range(MAX_RUNNING_REQUESTS)))
    await asyncio.sleep(0)
    with pytest.raises(OverloadedError, match="waited"):
        await run_request()
    may_finish.set()
    await running_requests
    assert await run_request()


def test_disconnects_in_mid_body_log_nothing(deployment):
    log = deployment.read_log()
    connections = [
        send_partial_request(deployment, "/v1/events/purchases", b'[{"user"', 100) for _ in range(200)
    ]
    assert deployment.send_request("/readyz").status == 200
    for connection in connections:
        connection.close()
    response = deployment.send_request("/v1/events/purchases", b"not gzip", {"Content-Encoding": "gzip"})
    assert response.status == 400
    assert deployment.read_log() == log


def test_campaign_stops_when_its_client_disconnects(deployment, node):
    def count_history_reads():
        return node.client.info("commandstats")["cmdstat_get"]["calls"]

    users = USERS + list(range(199_000))
    body = json.dumps({"items": ["tea-1"], "users": users}).encode()
    initial_count = count_history_reads()
    with send_partial_request(deployment, "/v1/audiences", body, len(body)):
        wait_until(lambda: count_history_reads() > initial_count + 1000)
    # A campaign that had been left running would have finished before this one, which is as long.
    deployment.fetch_body("/v1/audiences", body)
    assert count_history_reads() - initial_count < 1.5 * len(users)
