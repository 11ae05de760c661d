"""Latency and throughput of lists over HTTP, from one worker with every role and from implicit's ALS.

Each server runs on one core, and the client on another. The servers take turns, so that both see the same
machine. The worker is suspended during the peer's turns, which its background work would slow.
Latency is measured at a fixed rate from each request's scheduled time, which avoids coordinated omission.
"""

import asyncio
import itertools
import os
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from urllib.parse import quote

import aiohttp
import numpy as np
import psutil
import uvloop

import data
import local
from hybridrec.local.process import Process, find_free_port

REQUESTS_PER_SECOND = 300
WARMUP_SECONDS = 1
LATENCY_TEST_SECONDS = 10
THROUGHPUT_TEST_SECONDS = 2
THROUGHPUT_ROUND_COUNT = 5
CONNECTION_COUNTS = (1, 8, 32)
LIST_LENGTH = 10
PEER_NAME = "implicit's ALS"

type SendRequest = Callable[[], Awaitable[None]]


async def count_responses(send_request: SendRequest, duration_seconds: float) -> int:
    """Send requests back to back for `duration_seconds`, and return how many completed."""
    response_count = 0
    deadline = time.perf_counter() + duration_seconds
    while time.perf_counter() < deadline:
        await send_request()
        response_count += 1
    return response_count


async def measure_latencies(send_request: SendRequest) -> list[float]:
    """Send REQUESTS_PER_SECOND for LATENCY_TEST_SECONDS, and return each request's latency in seconds."""

    async def measure_latency(scheduled_time: float) -> float:
        await send_request()
        return time.perf_counter() - scheduled_time

    start_time = time.perf_counter()
    tasks = []
    for index in range(REQUESTS_PER_SECOND * LATENCY_TEST_SECONDS):
        scheduled_time = start_time + index / REQUESTS_PER_SECOND
        await asyncio.sleep(scheduled_time - time.perf_counter())
        tasks.append(asyncio.create_task(measure_latency(scheduled_time)))
    return await asyncio.gather(*tasks)


def create_sender(
    session: aiohttp.ClientSession, url: str, users: list[str], *, bypass_cache: bool
) -> SendRequest:
    """Return a function that requests the list of a random one of `users` from the server at `url`.

    With `bypass_cache`, each request excludes a different nonexistent item, so no cached list matches it.
    """
    rng = random.Random(0)
    request_numbers = itertools.count()

    async def send_request() -> None:
        path = f"/v1/users/{quote(rng.choice(users), safe='')}/recommendations"
        parameters = {"exclude": f"none{next(request_numbers)}"} if bypass_cache else {}
        async with session.get(url + path, params=parameters) as response:
            assert len((await response.json())["items"]) == LIST_LENGTH

    return send_request


async def measure_throughput(send_request: SendRequest, connection_count: int) -> float:
    """Return the responses a second, with `connection_count` requests in flight."""
    connections = (count_responses(send_request, THROUGHPUT_TEST_SECONDS) for _ in range(connection_count))
    return sum(await asyncio.gather(*connections)) / THROUGHPUT_TEST_SECONDS


@contextmanager
def take_turn(name: str, worker: psutil.Process) -> Iterator[None]:
    """Suspend `worker` within the context, if `name` is the peer's."""
    if name == PEER_NAME:
        worker.suspend()
    try:
        yield
    finally:
        worker.resume()


async def compare_servers(worker: psutil.Process, url: str, peer_url: str, users: list[str]) -> None:
    """Print the latencies, and the median throughputs, of the worker at `url` and of the peer."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        senders = {
            "hybridrec": create_sender(session, url, users, bypass_cache=False),
            "hybridrec, ranking every time": create_sender(session, url, users, bypass_cache=True),
            PEER_NAME: create_sender(session, peer_url, users, bypass_cache=True),
        }
        throughputs = {(name, count): [] for count in CONNECTION_COUNTS for name in senders}
        for _ in range(THROUGHPUT_ROUND_COUNT):
            for (name, count), rates in throughputs.items():
                with take_turn(name, worker):
                    rates.append(await measure_throughput(senders[name], count))
        latencies = {}
        for name, send_request in senders.items():
            with take_turn(name, worker):
                await count_responses(send_request, WARMUP_SECONDS)
                latencies[name] = await measure_latencies(send_request)
    data.print_header(
        "",
        f"median at {REQUESTS_PER_SECOND} a second, ms",
        "p99, ms",
        *(f"a second, {count} in flight" for count in CONNECTION_COUNTS),
    )
    for name in senders:
        median_ms, p99_ms = np.quantile(latencies[name], [0.5, 0.99]) * 1000
        rates = [round(median(throughputs[name, count])) for count in CONNECTION_COUNTS]
        data.print_row(name, round(median_ms, 1), round(p99_ms, 1), *rates)


def report_servers(deployment: local.Deployment, directory: Path, worker: Process) -> None:
    """Compare `worker` with peers/als_server.py, trained on the files in `directory`."""
    users = data.read_table(directory, "purchases")["user"].unique(maintain_order=True).to_list()
    port = find_free_port()
    redis_url = deployment.settings.redis.get_secret_value()
    command = [sys.executable, local.PEERS_DIRECTORY / "als_server.py", directory, redis_url, port]
    with Process("the peer", command, None) as peer:
        peer.wait_for_port(local.LOOPBACK, port)
        server_core, *other_cores = os.sched_getaffinity(0)
        for server in (worker, peer):
            for thread in psutil.Process(server.child.pid).threads():
                os.sched_setaffinity(thread.id, [server_core])
        os.sched_setaffinity(0, other_cores)
        uvloop.run(
            compare_servers(
                psutil.Process(worker.child.pid),
                deployment.settings.url,
                f"http://{local.LOOPBACK}:{port}",
                users,
            )
        )


def run_benchmark() -> None:
    """Run the comparison on the directory that the command line names."""
    directory = data.create_parser(__doc__).parse_args().directory
    with (
        local.run_deployment(directory) as deployment,
        deployment.run_steady_worker() as worker,
    ):
        report_servers(deployment, directory, worker)


if __name__ == "__main__":
    run_benchmark()
