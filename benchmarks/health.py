"""The latency of /healthz during the heaviest requests that a worker allows, and during a full fit."""

import http.client
import json
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, cycle, islice

import numpy as np
import polars as pl

import data
import local
from hybridrec.settings import MAX_TOP
from hybridrec.web.server import MAX_REQUEST_BYTES

PROBE_INTERVAL_SECONDS = 0.01
MIN_TEST_SECONDS = 3
CAMPAIGN_ITEMS = 200
CAMPAIGN_USERS = 200_000
UNIQUE_ID = "<unique>"  # replaced in each request, so that no cached list matches it


def report_probes(deployment: local.Deployment, name: str, run_job: Callable[[], object]) -> None:
    """Repeat `run_job` for MIN_TEST_SECONDS, and print its duration and the probes' p99 and maximum.

    Latency counts from a probe's scheduled time, so one stall delays all the probes that it covers.
    """

    def repeat_job() -> list[float]:
        durations = []
        while sum(durations) < MIN_TEST_SECONDS:
            durations.append(data.measure_seconds(run_job))
        return durations

    connection = http.client.HTTPConnection(local.LOOPBACK, deployment.settings.http_port)
    latencies = []
    with ThreadPoolExecutor() as executor:
        job = executor.submit(repeat_job)
        start_time = time.perf_counter()
        while not job.done():
            scheduled_time = start_time + len(latencies) * PROBE_INTERVAL_SECONDS
            time.sleep(max(scheduled_time - time.perf_counter(), 0))
            connection.request("GET", "/healthz")
            connection.getresponse().read()
            latencies.append(time.perf_counter() - scheduled_time)
    p99_ms, max_ms = np.quantile(latencies, [0.99, 1]) * 1000
    data.print_row(name, f"{np.median(job.result()):.2f}", round(p99_ms), round(max_ms))


def report_requests(deployment: local.Deployment, purchases: pl.DataFrame) -> None:
    """Print a row for each kind of heavy request."""

    request_numbers = count()

    def post_body(path: str, body: bytes) -> None:
        unique_body = body.replace(UNIQUE_ID.encode(), b"none%d" % next(request_numbers), 1)
        with urllib.request.urlopen(deployment.settings.url + path, unique_body) as response:
            response.read()

    user = purchases["user"].mode().sort()[0]
    items = purchases["item"].unique().sort().shuffle(0).head(CAMPAIGN_ITEMS).to_list()
    users = list(islice(cycle(purchases["user"].unique().sort()), CAMPAIGN_USERS))
    list_request = {"user": user, "top": MAX_TOP, "explain": True, "diversity": 0.5, "exclude": [UNIQUE_ID]}
    event = {"user": "health", "item": items[0], "id": "1"}
    events = [event] * (MAX_REQUEST_BYTES // len(json.dumps([event])))
    requests = {
        "the longest history's 1,000 items, with reasons": ("/v1/recommendations", list_request),
        "a campaign of 200 items, 1,000 users each": ("/v1/audiences", {"items": items, "top": MAX_TOP}),
        "a campaign of 200 items and 200,000 given users": (
            "/v1/audiences",
            {"items": items, "users": users},
        ),
        "8 MB of purchases": ("/v1/events/purchases", events),
    }
    for name, (path, body) in requests.items():
        report_probes(deployment, name, partial(post_body, path, json.dumps(body).encode()))


def run_benchmark() -> None:
    """Run every measurement on the directory that the command line names."""
    directory = data.create_parser(__doc__).parse_args().directory
    with local.run_deployment(directory) as deployment, deployment.run_steady_worker():
        data.print_header("during", "its seconds", "p99, ms", "maximum, ms")
        report_probes(deployment, "a full fit", partial(deployment.run_command, "train", "--afresh"))
        report_requests(deployment, data.read_table(directory, "purchases"))


if __name__ == "__main__":
    run_benchmark()
