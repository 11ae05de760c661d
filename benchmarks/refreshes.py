"""Whether trainings keep up: a full fit at 85% of the events, then 15 steps of 1% through Kafka.

It prints each training's cost and the share of inactive users that it republishes. It then scores the lists
of the last model and of a full fit, over HTTP and on the topic, against the directory's truth.csv.
"""

import json
import tempfile
import urllib.request
from itertools import pairwise
from pathlib import Path

import polars as pl

import accuracy
import data
import local
from hybridrec import Client

STEP_COUNT = 15
STEP_FRACTION = 0.01


def wait_for_publication(deployment: local.Deployment, client: Client, purchase_count: int) -> None:
    """Wait until `purchase_count` purchases are ingested, and every list is from the latest model."""
    local.wait_until(lambda: deployment.count_purchases() >= purchase_count and client.status().lag == 0)
    local.wait_until(deployment.is_backfill_complete)


def train_model(deployment: local.Deployment, client: Client, *flags: str) -> float:
    """Run `hybridrec train` with `flags`, wait for its backfill, and return the training's seconds."""
    deployment.run_command("train", *flags)
    wait_for_publication(deployment, client, 0)
    with urllib.request.urlopen(f"{deployment.settings.url}/v1/models") as response:
        return float(json.load(response)["trainings"][-1]["seconds"])


def read_publication_records(deployment: local.Deployment) -> dict[bytes, bytes]:
    """Return each user's publication record, which changes whenever their list is published."""
    settings = deployment.settings
    shards = (deployment.redis.hgetall(f"{settings.name}:{{{n}}}:lists") for n in range(settings.shards))
    return {user: record for shard in shards for user, record in shard.items()}


def score_lists(client: Client, ground_truth: accuracy.ItemsByUser) -> dict[str, float]:
    """Return NDCG@10 of the lists that HTTP serves, and of the latest ones on the topic, by interface."""
    records_by_interface = {"HTTP": map(client.recommend, ground_truth), "topic": client.lists(idle=10)}
    return {
        interface: accuracy.compute_mean_ndcg(
            {record.user: [entry.item for entry in record.items] for record in records}, ground_truth
        )
        for interface, records in records_by_interface.items()
    }


def main() -> None:
    directory = data.create_parser(__doc__).parse_args().directory
    purchases = pl.read_csv(directory / "purchases.csv", infer_schema=False)
    purchases = purchases.sort("timestamp", maintain_order=True)
    stops = [round(len(purchases) * (1 - step * STEP_FRACTION)) for step in range(STEP_COUNT, -1, -1)]
    ground_truth = accuracy.read_items_by_user(directory / "truth.csv")
    with tempfile.TemporaryDirectory() as scratch_path:
        initial_directory = Path(scratch_path)
        for kind, path in data.find_files(directory).items():
            if kind != "purchases":
                (initial_directory / path.name).symlink_to(path.resolve())
        step_path = initial_directory / "purchases.csv"
        purchases[: stops[0]].write_csv(step_path)
        with (
            local.run_deployment(initial_directory, train_every=86_400) as deployment,
            deployment.run_steady_worker(),
            Client(deployment.settings) as client,
        ):
            data.print_header("step", "training, s", "inactive users republished")
            for step, (start, stop) in enumerate(pairwise(stops), start=1):
                step_purchases = purchases[start:stop]
                step_purchases.write_csv(step_path)
                purchase_count = deployment.count_purchases()
                deployment.run_command("send", "purchases", step_path)
                wait_for_publication(deployment, client, purchase_count + 1)
                old_records = read_publication_records(deployment)
                seconds = train_model(deployment, client)
                new_records = read_publication_records(deployment)
                inactive_users = old_records.keys() - {user.encode() for user in step_purchases["user"]}
                republished_count = sum(old_records[user] != new_records[user] for user in inactive_users)
                data.print_row(step, seconds, f"{republished_count / len(inactive_users):.1%}")
            refreshed_scores = score_lists(client, ground_truth)
            seconds = train_model(deployment, client, "--afresh")
            full_scores = score_lists(client, ground_truth)
    data.print_header("lists", "refreshed", "full fit", "ratio", "full fit, s")
    for interface, ndcg in refreshed_scores.items():
        full_ndcg = full_scores[interface]
        data.print_row(interface, ndcg, full_ndcg, round(ndcg / full_ndcg, 3), seconds)


if __name__ == "__main__":
    main()
