"""A soak test of one worker with every role at 1,000 purchases a second: lag and memory for each minute."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

import data
import local
import traffic
from hybridrec.local.process import Process

SAMPLES_PER_MINUTE = 30  # of /v1/overview
BYTES_PER_MB = 2**20


def report_minute(deployment: local.Deployment, worker: Process, minute: int) -> None:
    """Print the row of `minute`, which has just ended."""
    with urllib.request.urlopen(f"{deployment.settings.url}/v1/overview") as response:
        samples = json.load(response)["samples"][-SAMPLES_PER_MINUTE:]
    data.print_row(
        minute,
        f"{deployment.count_purchases():,}",
        deployment.read_model_version(),
        max(sample["lag"] or 0 for sample in samples),
        max(sample["owed"] for sample in samples),
        psutil.Process(worker.child.pid).memory_info().rss // BYTES_PER_MB,
        samples[-1]["redis_bytes"] // BYTES_PER_MB,
    )


def run_benchmark() -> None:
    """Run the soak test on the directory that the command line names."""
    parser = data.create_parser(__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    arguments = parser.parse_args()
    purchases = data.read_table(arguments.directory, "purchases")
    with (
        local.run_deployment(arguments.directory) as deployment,
        deployment.run_steady_worker() as worker,
        ThreadPoolExecutor() as executor,
    ):
        traffic_future = executor.submit(
            traffic.measure_list_latencies,
            deployment.settings,
            purchases,
            duration_seconds=arguments.minutes * 60,
            basket_size=traffic.compute_mean_basket_size(purchases),
        )
        data.print_header(
            "minute", "purchases", "model", "max lag", "max pending lists", "worker, MB", "Redis, MB"
        )
        for minute in range(1, arguments.minutes + 1):
            if wait([traffic_future], timeout=60).done:
                traffic_future.result()  # raises if the load generator has failed
            report_minute(deployment, worker, minute)
        print("\nPurchase to list, p99:", traffic_future.result().format_summary())


if __name__ == "__main__":
    run_benchmark()
