"""Ingest throughput of one worker, compared with the idiomatic Faust app and with Quix Streams.

All read the same topic. Each is timed from 10% of the purchases to 90%, which excludes startup. The Faust
app is slow, so it is timed on the first 150,000 purchases only.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

import data
import local
from hybridrec.local.process import Process

RUN_COUNT = 3
MAX_FAUST_PURCHASES = 150_000
POLL_INTERVAL_SECONDS = 0.02


def measure_throughput(get_count: Callable[[], int], purchase_count: int) -> float:
    """Return the purchases per second while `get_count()` rises from 10% to 90% of `purchase_count`."""

    def wait_for_fraction(fraction: float) -> tuple[int, float]:
        local.wait_until(lambda: get_count() >= fraction * purchase_count, POLL_INTERVAL_SECONDS)
        return get_count(), time.perf_counter()

    start_count, start_time = wait_for_fraction(0.1)
    end_count, end_time = wait_for_fraction(0.9)
    return (end_count - start_count) / (end_time - start_time)


def measure_hybridrec(deployment: local.Deployment, purchase_count: int) -> float:
    """Return an ingest worker's median purchases per second. Redis is flushed after each run."""
    throughputs = []
    for _ in range(RUN_COUNT):
        with deployment.start_worker(roles=("ingest",)):
            throughputs.append(measure_throughput(deployment.count_purchases, purchase_count))
        deployment.redis.flushall()
    return median(throughputs)


def measure_faust(deployment: local.Deployment, purchase_count: int) -> float:
    """Return the purchases per second of peers/faust_counts.py."""
    script = local.PEERS_DIRECTORY / "faust_counts.py"
    command = [sys.executable, script, "--datadir", deployment.scratch_directory, "-L", "uvloop", "worker"]
    return _measure_peer(deployment, min(purchase_count, MAX_FAUST_PURCHASES), command)


def measure_quix(deployment: local.Deployment, purchase_count: int) -> float:
    """Return the purchases per second of peers/quix_counts.py.

    Quix Streams pins older libraries, one without a build for Python 3.15, so it gets a separate environment.
    """
    environment_directory = deployment.scratch_directory / "quix"
    uv_command = [sys.executable, "-m", "uv", "-q"]
    requirements = ["quixstreams==3.28.2", "redis[hiredis]"]
    subprocess.run([*uv_command, "venv", "--python", "3.14", environment_directory], check=True)
    subprocess.run(
        [*uv_command, "pip", "install", "--python", environment_directory, *requirements], check=True
    )
    command = [environment_directory / "bin/python", local.PEERS_DIRECTORY / "quix_counts.py"]
    return _measure_peer(deployment, purchase_count, command)


def _measure_peer(deployment: local.Deployment, purchase_count: int, command: list[object]) -> float:
    """Run `command`, which increments the Redis key `peer-count`; return its purchases per second."""
    log_path = deployment.scratch_directory / "peer.log"
    with Process("the peer", command, log_path, deployment.settings.environment) as peer:

        def get_peer_count() -> int:
            peer.check_running()
            return int(deployment.redis.get("peer-count") or 0)

        throughput = measure_throughput(get_peer_count, purchase_count)
    deployment.redis.flushall()
    return throughput


def compare_throughput(deployment: local.Deployment, purchase_count: int) -> None:
    """Print one table row for each peer, with hybridrec's speedup over it."""
    throughput = measure_hybridrec(deployment, purchase_count)
    for name, measure_peer in {
        "the idiomatic Faust app": measure_faust,
        "Quix Streams": measure_quix,
    }.items():
        peer_throughput = measure_peer(deployment, purchase_count)
        speedup = throughput / peer_throughput
        result = f"{speedup:.1f}× ({throughput:,.0f} and {peer_throughput:,.0f} a second)"
        data.print_row(f"ingest against {name}", result)


def run_benchmark() -> None:
    """Run the comparison on the directory that the command line names."""
    directory = data.create_parser(__doc__).parse_args().directory
    with local.run_deployment(directory) as deployment:
        data.print_header("measure", "result")
        compare_throughput(deployment, len(data.read_table(directory, "purchases")))


if __name__ == "__main__":
    run_benchmark()
