"""The speed of every interface, compared with its peer, on real Kafka and Redis with the default model."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import polars as pl
import psutil

import data
import ingest
import local
import traffic
from hybridrec import Client, Problem

MIN_SEND_ROWS = 2_000_000
MAX_IDLE_CPU_PERCENT = 10
IDLE_TEST_SECONDS = 15
NEW_ITEM_COUNT = 100
TRAFFIC_SECONDS = 65  # long enough to include a training


def report_idle_cpu(pid: int) -> None:
    """Wait until the worker process `pid` is idle, then print its CPU use."""
    process = psutil.Process(pid)
    local.wait_until(lambda: process.cpu_percent(interval=1) < MAX_IDLE_CPU_PERCENT)
    data.print_row("an idle worker", f"{process.cpu_percent(interval=IDLE_TEST_SECONDS):.1f}% of a core")


def report_stream_latencies(
    deployment: local.Deployment, purchases: pl.DataFrame, tags: pl.DataFrame
) -> None:
    """Print the latencies from an input event to its cold-start record and to its list."""
    latencies = traffic.measure_cold_start_latencies(deployment.settings, tags, NEW_ITEM_COUNT)
    data.print_row("first tag to cold-start record, p99", latencies.format_summary())
    for basket_size in sorted({traffic.compute_mean_basket_size(purchases), 1}, reverse=True):
        latencies = traffic.measure_list_latencies(
            deployment.settings, purchases, duration_seconds=TRAFFIC_SECONDS, basket_size=basket_size
        )
        data.print_row(f"purchase to list, p99, in baskets of {basket_size}", latencies.format_summary())


def report_restart_time(deployment: local.Deployment, user: str) -> None:
    """Start a worker, and print the time until it serves a personal list to `user`."""

    def has_personal_list() -> bool:
        with suppress(Problem):
            return client.recommend(user).source == "personal"
        return False

    with Client(deployment.settings) as client, deployment.start_worker():
        restart_seconds = local.wait_until(has_personal_list, poll_interval_seconds=0.02)
        data.print_row("a restarted worker serves lists", f"{restart_seconds:.1f} s")


def report_send_time(deployment: local.Deployment, purchases_path: Path) -> None:
    """Compare `send` with peers/csv_loop.py, on the CSV `purchases_path` replicated to MIN_SEND_ROWS."""
    rows = pl.read_csv(purchases_path, infer_schema=False)
    copy_count = MIN_SEND_ROWS // len(rows) + 1
    copies = [rows.with_columns(pl.col("user") + f"-{index}") for index in range(copy_count)]
    large_path = deployment.scratch_directory / "large.csv"
    pl.concat(copies).write_csv(large_path)

    peer_seconds = deployment.run_python(local.PEERS_DIRECTORY / "csv_loop.py", large_path)
    seconds = deployment.run_command("send", "purchases", large_path)
    row_count = len(rows) * copy_count
    result = f"{peer_seconds / seconds:.1f}× ({seconds:.1f} and {peer_seconds:.1f} s for {row_count:,} rows)"
    data.print_row("`send` against `csv` and confluent-kafka", result)


def report_demo_time() -> None:
    """Print the time until `hybridrec demo` prints its first personal list."""
    command = [sys.executable, "-m", "hybridrec", "demo", "--seconds", "0"]
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout or () if "A personal list" in line)
        data.print_row("the demo shows its first list", f"{time.monotonic() - start_time:.1f} s")
        process.communicate()


def run_benchmark() -> None:
    """Run every measurement on the directory that the command line names."""
    directory = data.create_parser(__doc__).parse_args().directory
    purchases = data.read_table(directory, "purchases")
    tags = data.read_table(directory, "tags")
    with local.run_deployment(directory) as deployment:
        data.print_header("measure", "result")
        ingest.compare_throughput(deployment, len(purchases))
        with deployment.run_steady_worker() as worker:
            report_idle_cpu(worker.child.pid)
            report_stream_latencies(deployment, purchases, tags)
        report_restart_time(deployment, purchases["user"][0])
        report_send_time(deployment, data.find_files(directory)["purchases"])
    report_demo_time()


if __name__ == "__main__":
    run_benchmark()
