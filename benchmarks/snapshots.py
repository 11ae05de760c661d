"""The size of a snapshot, and the model bytes written to Redis under steady traffic with default settings.

The mean rate is taken over whole intervals between two published models, after the first one under traffic.
"""

import json
import random
import time
import tracemalloc
from contextlib import closing
from typing import NamedTuple

import numpy as np
import polars as pl

import data
import local
import traffic
from hybridrec.serve.user_topics import UserTopicTable
from hybridrec_core import Options
from hybridrec_core.snapshot import dump_snapshot, load_snapshot

BYTES_PER_MB = 10**6
POLL_INTERVAL_SECONDS = 0.05
AUDIENCE_USERS = 1_000_000
AUDIENCE_BLOCK_USERS = 250


class Publication(NamedTuple):
    """A model that the trainer has written to Redis."""

    time_seconds: float
    snapshot_bytes: int
    purchase_count: int


def read_snapshot(deployment: local.Deployment, version: int) -> bytes:
    """Return the snapshot of model `version` as Redis holds it."""
    return b"".join(deployment.redis.lrange(f"{deployment.settings.name}:{{meta}}:model:{version}", 0, -1))


def report_snapshot(deployment: local.Deployment) -> None:
    """Print the size of the latest snapshot, and the time to load it and to dump it."""
    snapshot = read_snapshot(deployment, deployment.read_model_version())
    model = load_snapshot(snapshot)
    item_count = len(model.item_ids)
    data.print_header("items", "snapshot, MB", "bytes an item", "load, s", "dump, s")
    data.print_row(
        f"{item_count:,}",
        len(snapshot) / BYTES_PER_MB,
        f"{len(snapshot) / item_count:,.0f}",
        data.measure_seconds(load_snapshot, snapshot),
        data.measure_seconds(dump_snapshot, model),
    )


def report_audience_memory() -> None:
    """Print the bytes a user that a serving worker allocates for audiences by default, ids apart."""
    weights = np.ones((AUDIENCE_BLOCK_USERS, Options().tastes), np.float32)
    table = UserTopicTable()
    tracemalloc.start()
    for start in range(0, AUDIENCE_USERS, AUDIENCE_BLOCK_USERS):
        table.set_rows(np.arange(start, start + AUDIENCE_BLOCK_USERS), weights)
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    data.print_header("users", "bytes a user for audiences")
    data.print_row(f"{AUDIENCE_USERS:,}", allocated_bytes / AUDIENCE_USERS)


def collect_publications(
    deployment: local.Deployment, purchases: pl.DataFrame, purchases_per_second: float, model_count: int
) -> list[Publication]:
    """Produce `purchases_per_second` until `model_count` models are published, and return those.

    Users and items are drawn from `purchases`, in baskets of its mean size.

    Raises:
        TimeoutError: No model is published for `local.WAIT_TIMEOUT_SECONDS`.
    """
    rng = random.Random(0)
    users = purchases["user"].unique().sort().to_list()
    items = purchases["item"].tail(traffic.ITEM_SAMPLE_SIZE).to_list()
    basket_size = traffic.compute_mean_basket_size(purchases)
    records_key = f"{deployment.settings.name}:{{meta}}:snapshots"
    version = deployment.read_model_version()
    publications: list[Publication] = []
    sent_count = 0
    with closing(traffic.ProbeClient(deployment.settings, "cold-start")) as client:
        start_time = time.monotonic()
        while len(publications) < model_count:
            now = time.monotonic()
            if (
                now - (publications[-1].time_seconds if publications else start_time)
                > local.WAIT_TIMEOUT_SECONDS
            ):
                raise TimeoutError(f"no model was published for {local.WAIT_TIMEOUT_SECONDS} s")
            while sent_count < (now - start_time) * purchases_per_second:
                user = rng.choice(users)
                for item in rng.choices(items, k=basket_size):
                    client.send_event("purchases", user=user, item=item)
                sent_count += basket_size
            list(client.poll_records(timeout_seconds=0))
            if deployment.read_model_version() > version:
                version += 1
                record = json.loads(deployment.redis.hget(records_key, version))
                publications.append(Publication(now, record["bytes"], record["purchases"]))
            time.sleep(POLL_INTERVAL_SECONDS)
    return publications


def run_benchmark() -> None:
    """Measure the data set in the directory that the command line names."""
    parser = data.create_parser(__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[10, 1000], help="purchases a second")
    parser.add_argument("--intervals", type=int, default=2, help="between models, for each rate")
    arguments = parser.parse_args()
    purchases = data.read_table(arguments.directory, "purchases")
    with local.run_deployment(arguments.directory) as deployment, deployment.run_steady_worker():
        report_snapshot(deployment)
        report_audience_memory()
        data.print_header("purchases a second", "s between models", "new data for each", "MB a second")
        for rate in arguments.rates:
            first, *later = collect_publications(deployment, purchases, rate, arguments.intervals + 1)
            elapsed_seconds = later[-1].time_seconds - first.time_seconds
            growth = (later[-1].purchase_count / first.purchase_count) ** (1 / len(later)) - 1
            written_mb = sum(publication.snapshot_bytes for publication in later) / BYTES_PER_MB
            data.print_row(rate, elapsed_seconds / len(later), f"{growth:.1%}", written_mb / elapsed_seconds)


if __name__ == "__main__":
    run_benchmark()
