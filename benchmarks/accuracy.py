"""NDCG@10 of the default lists against a directory's truth.csv (user,item).

The lists come from the file command, from one worker's topic, or from three workers on a Redis Cluster
with two Dask workers.
"""

import resource
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import polars as pl

import data
import local
from hybridrec import Client, Settings
from hybridrec.local.process import find_free_port

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import harness

LIST_LENGTH = 10
KIB_PER_GIB = 2**20

type ItemsByUser = dict[str, list[str]]


def read_items_by_user(path: Path) -> ItemsByUser:
    """Return each user's items, in row order, from a CSV file with `user` and `item` columns."""
    return dict(pl.read_csv(path, infer_schema=False).group_by("user").agg("item").iter_rows())


def compute_mean_ndcg(lists: ItemsByUser, ground_truth: ItemsByUser) -> float:
    """Return NDCG averaged over the users of `ground_truth`; one who is not in `lists` scores zero."""
    discounts = 1 / np.log2(np.arange(LIST_LENGTH) + 2)
    scores = []
    for user, relevant_items in ground_truth.items():
        hit_ranks = np.flatnonzero(np.isin(lists.get(user, []), relevant_items))
        scores.append(discounts[hit_ranks].sum() / discounts[: len(relevant_items)].sum())
    return float(np.mean(scores))


def recommend_from_files(directory: Path, flags: list[str]) -> tuple[ItemsByUser, str]:
    """Run `hybridrec recommend` with `flags`; return its lists, and a summary of its time and memory."""
    paths = data.find_files(directory) | {path.stem: path for path in directory.glob("only.txt")}
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, "-m", "hybridrec", "recommend", "--out", output.name, *flags]
        command += [f"--{kind}={path}" for kind, path in paths.items()]
        seconds = data.measure_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.PIPE))
        peak_memory_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / KIB_PER_GIB
        return read_items_by_user(Path(output.name)), f"{seconds:.0f} s, {peak_memory_gib:.2f} GB"


@contextmanager
def run_single_worker(deployment: local.Deployment) -> Iterator[None]:
    """Run one worker with every role, and yield once it accepts connections."""
    with deployment.start_worker() as worker:
        worker.wait_for_port(local.LOOPBACK, deployment.settings.http_port)
        yield


@contextmanager
def run_distributed_workers(deployment: local.Deployment) -> Iterator[None]:
    """Run three workers on the Kafka of `deployment`, with a new Redis Cluster and two Dask workers."""
    scratch_directory = deployment.scratch_directory
    with ExitStack() as processes:
        redis_url = processes.enter_context(harness.run_redis_cluster(scratch_directory / "cluster"))
        settings = Settings(**dict(deployment.settings) | {"redis": redis_url})
        dask_address, _ = processes.enter_context(harness.Deployment(settings, scratch_directory)).start_dask(
            2
        )
        cluster = local.Deployment(settings, scratch_directory)
        for port in (settings.http_port, find_free_port(), find_free_port()):
            worker = processes.enter_context(cluster.start_worker(dask=dask_address, http_port=port))
            worker.wait_for_port(local.LOOPBACK, port)
        yield


def recommend_from_topic(directory: Path, *, is_distributed: bool) -> tuple[ItemsByUser, str]:
    """Stream the data set through workers; return the published lists, and a check of the stored counts."""
    purchases = data.read_table(directory, "purchases")
    run_workers = run_distributed_workers if is_distributed else run_single_worker
    with (
        local.run_deployment(directory, train_every=3600) as deployment,
        run_workers(deployment),
        Client(deployment.settings) as client,
    ):
        local.wait_until(lambda: client.status().model, poll_interval_seconds=1)
        lists = {record.user: [entry.item for entry in record.items] for record in client.lists(idle=10)}
        histories = purchases.group_by("user").agg("item").iter_rows()
        mismatch_count = sum(client.user(user).purchases != Counter(items) for user, items in histories)
        purchase_count = client.status().purchases
        return lists, f"{purchase_count:,} purchases, {len(lists):,} lists, {mismatch_count} users miscounted"


def main() -> None:
    parser = data.create_parser(__doc__)
    parser.add_argument("--via", choices=["file", "worker", "cluster"], default="file")
    arguments, recommend_flags = parser.parse_known_args()  # such as --repeats
    directory = arguments.directory
    if arguments.via == "file":
        lists, summary = recommend_from_files(directory, recommend_flags)
    else:
        lists, summary = recommend_from_topic(directory, is_distributed=arguments.via == "cluster")
    ndcg = compute_mean_ndcg(lists, read_items_by_user(directory / "truth.csv"))
    data.print_row(directory.name, arguments.via, ndcg, summary)


if __name__ == "__main__":
    main()
