"""Ingest at scale; then the time, lag and memory of one worker that trains and serves."""

import json
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import polars as pl

import data
import endpoints
import ingest
import local
import traffic
from hybridrec import Client
from hybridrec.local.process import Process

LONG_HISTORY_LENGTH = 100_000
LONG_HISTORY_UPDATE_COUNT = 50
REQUESTS_PER_UPDATE = 20
NEW_ITEM_COUNT = 60
TRAFFIC_SECONDS = 120
REFRESH_DELAY_SECONDS = 10  # so that the refresh has new purchases to learn from
SLOWLOG_LENGTH = 100_000
SLOWLOG_THRESHOLD_US = 10_000  # Redis's default: faster calls are not logged


def format_peak_memory(worker: Process) -> str:
    """Return the peak resident set size of `worker` as text."""
    status = Path(f"/proc/{worker.child.pid}/status").read_text()
    peak_kib = int(status.partition("VmHWM:")[2].split()[0])
    return f"{peak_kib / 2**20:.2f} GiB"


def report_cost(name: str, seconds_per_purchase: float, worker: Process) -> None:
    """Print the time that the step `name` took, and the peak memory of `worker` so far."""
    data.print_row(name, f"{seconds_per_purchase * 1e6:.2f} µs a purchase; {format_peak_memory(worker)}")


def report_ingest(deployment: local.Deployment, purchase_count: int) -> None:
    """Ingest every record, and print the cost."""
    with deployment.start_worker(roles=("ingest",)) as worker:
        report_cost(
            "ingest", 1 / ingest.measure_throughput(deployment.count_purchases, purchase_count), worker
        )
    deployment.ingest_backlog()


def report_first_worker(deployment: local.Deployment, purchases: pl.DataFrame) -> None:
    """Start a worker with every role, and print the costs of its first fit and of a refresh under load."""
    with deployment.start_worker() as worker, Client(deployment.settings) as client:
        report_cost("a full fit", local.wait_until(deployment.read_model_version) / len(purchases), worker)
        report_storage_costs(deployment, len(purchases))
        local.wait_until(lambda: client.status().model)
        client.audience(purchases["item"][0])  # waits for the index of audiences
        report_refresh_under_load(deployment, purchases)
        data.print_row("that worker's memory", format_peak_memory(worker))


def report_storage_costs(deployment: local.Deployment, purchase_count: int) -> None:
    """Print Redis's bytes per purchase and the snapshot's bytes per item. Only model 1 may exist."""
    key_prefix = f"{deployment.settings.name}:{{meta}}:"
    model_record = json.loads(deployment.redis.hget(key_prefix + "snapshots", "1"))
    snapshot_bytes = deployment.redis.memory_usage(key_prefix + "model:1", samples=0)
    other_bytes = deployment.redis.info("memory")["used_memory"] - snapshot_bytes
    data.print_row("Redis, snapshots apart", f"{other_bytes / purchase_count:.1f} bytes a purchase")
    data.print_row("a snapshot", f"{model_record['bytes'] / model_record['items']:,.0f} bytes an item")


def report_long_history_latency(deployment: local.Deployment, items: list[str], other_user: str) -> None:
    """Print the maximum latency for `other_user` while a user who bought `items` is ranked repeatedly."""
    latencies = []
    with Client(deployment.settings) as client:
        client.send("purchases", [{"user": "heavy", "item": item} for item in items])
        local.wait_until(lambda: client.status().lag == 0)
        for item in items[:LONG_HISTORY_UPDATE_COUNT]:
            client.purchase("heavy", item)
            latencies += [
                data.measure_seconds(client.recommend, other_user) for _ in range(REQUESTS_PER_UPDATE)
            ]
    name = f"slowest list beside a user of {LONG_HISTORY_LENGTH:,} purchases"
    data.print_row(name, f"{max(latencies) * 1000:.0f} ms")


def report_refresh_under_load(deployment: local.Deployment, purchases: pl.DataFrame) -> None:
    """Request a refresh during TRAFFIC_SECONDS of purchases, and print its duration and the maximum lag."""
    with ThreadPoolExecutor() as executor, Client(deployment.settings) as client:
        traffic_future = executor.submit(
            traffic.measure_list_latencies,
            deployment.settings,
            purchases,
            duration_seconds=TRAFFIC_SECONDS,
            basket_size=traffic.compute_mean_basket_size(purchases),
        )
        time.sleep(REFRESH_DELAY_SECONDS)
        training_future = executor.submit(deployment.run_command, "train")
        lags = []
        while not wait([traffic_future], timeout=2).done:
            lags.append(client.status().lag or 0)
        data.print_row("purchase to list during a refresh, p99", traffic_future.result().format_summary())
        data.print_row("lag: the maximum; the last", f"{max(lags):,}; {lags[-1]:,}")
        data.print_row("that refresh", f"{training_future.result():.0f} s")


def report_new_worker(deployment: local.Deployment, purchases: pl.DataFrame, tags: pl.DataFrame) -> None:
    """Start a worker with every role, and print its startup time, latencies and peak memory."""
    with deployment.start_worker() as worker, Client(deployment.settings) as client:
        data.print_row("a new worker is ready", f"{deployment.wait_until_ready(worker):.1f} s")
        audience_seconds = data.measure_seconds(client.audience, purchases["item"][0])
        data.print_row("a new worker's first audience", f"{audience_seconds:.1f} s")
        latencies = traffic.measure_cold_start_latencies(deployment.settings, tags, NEW_ITEM_COUNT)
        data.print_row("first tag to cold-start record, p99", latencies.format_summary())
        endpoints.report_latencies(deployment, purchases)
        endpoints.report_commands(deployment)
        long_history = purchases["item"].head(LONG_HISTORY_LENGTH).to_list()
        report_long_history_latency(deployment, long_history, purchases["user"][0])
        data.print_row("that worker's memory", format_peak_memory(worker))


def run_benchmark() -> None:
    """Run every measurement on the directory that the command line names."""
    directory = data.create_parser(__doc__).parse_args().directory
    purchases = data.read_table(directory, "purchases")
    tags = data.read_table(directory, "tags")
    with local.run_deployment(directory, train_every=3600) as deployment:
        data.print_header("measure", f"{len(purchases):,} purchases, {purchases['user'].n_unique():,} users")
        deployment.redis.config_set("slowlog-max-len", SLOWLOG_LENGTH)
        report_ingest(deployment, len(purchases))
        report_first_worker(deployment, purchases)
        report_new_worker(deployment, purchases, tags)
        slow_calls = deployment.redis.slowlog_get(SLOWLOG_LENGTH)
        slowest_us = max((call["duration"] for call in slow_calls), default=SLOWLOG_THRESHOLD_US)
        data.print_row("the slowest Redis call", f"{slowest_us / 1000:.0f} ms at most")
        endpoints.report_backup_and_restore(deployment)


if __name__ == "__main__":
    run_benchmark()
