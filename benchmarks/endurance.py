"""The long run of the tests' fault-injection cluster."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from data import print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from faults import oracle
from faults.cluster import FaultCluster
from faults.servers import run_servers

LARGE_SHARD_USER_COUNT = 16_000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="the minimum number of faults")
    parser.add_argument("--events", type=int, default=5_000_000, help="the minimum number of events")
    parser.add_argument("--rate", type=int, default=3000, help="events per second")
    parser.add_argument("--minutes", type=float, default=120, help="after which no round of faults starts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--directory", type=Path, help="a new directory that keeps the servers' data and logs"
    )
    return parser.parse_args()


def run_benchmark(
    cluster: FaultCluster, *, min_fault_count: int, min_event_count: int, max_seconds: float
) -> None:
    """Inject faults until both minimums are reached or `max_seconds` have passed, and print the error counts.

    Raises:
        AssertionError: There is an error, an output partition is unreadable, or ingest does not resume.
    """
    cluster.wait_for_first_model()
    start_time = time.monotonic()
    while cluster.fault_counts.total() < min_fault_count or cluster.traffic.sent_count < min_event_count:
        if time.monotonic() - start_time > max_seconds:
            break
        cluster.inject_all_faults()
        progress = f"{cluster.fault_counts.total()} faults, {cluster.traffic.sent_count:,} events"
        print(f"{time.monotonic() - start_time:.0f} s: {progress}", file=sys.stderr)
    input_log = oracle.drain_cluster(cluster)
    print_table(
        {
            "faults": cluster.fault_counts.total(),
            "events": input_log.event_count,
            "users": len(input_log.item_keys_by_user),
            "fewest users in a resharded slot": min(cluster.redis_faults.resharded_user_counts),
            "models": len(oracle.read_published_versions(cluster.deployment)),
        }
    )
    ingest_error_counts = oracle.count_ingest_errors(cluster, input_log)
    print_table(ingest_error_counts)
    list_error_counts = oracle.count_list_errors(cluster, input_log)
    print_table(list_error_counts)
    print("\nEvery output partition was read to its end.", flush=True)
    assert not any((ingest_error_counts | list_error_counts).values())


def print_table(values_by_column: dict[str, int]) -> None:
    print_header(*values_by_column)
    print_row(*values_by_column.values())


if __name__ == "__main__":
    arguments = parse_arguments()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        run_servers(directory := arguments.directory or Path(temporary_directory)) as servers,
        FaultCluster(
            servers,
            directory,
            seed=arguments.seed,
            large_shard_user_count=LARGE_SHARD_USER_COUNT,
            events_per_second=arguments.rate,
        ) as cluster,
    ):
        run_benchmark(
            cluster,
            min_fault_count=arguments.faults,
            min_event_count=arguments.events,
            max_seconds=60 * arguments.minutes,
        )
