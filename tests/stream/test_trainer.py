"""When the trainer trains, and which models are served."""

import time
from dataclasses import replace

import pytest

from harness import wait_until
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.store import coordination
from hybridrec.store.connection import open_store
from hybridrec.store.state import read_store_state
from hybridrec.train import gate, trainer
from hybridrec_core import fit
from hybridrec_core.ranking.ranker import Objective
from synthetic import get_theme, make_catalogue, make_purchases

DAY_SECONDS = 86_400


def read_model_versions(deployment):
    """Return the set of versions on the models topic, where a stopped trainer's record may be twice."""
    return {record["model"] for record in deployment.read_values("models")}


def wait_for_training(deployment, purchase_count):
    """Wait until the latest training has used `purchase_count` purchases."""

    def is_trained():
        records = deployment.read_values("models")
        return records and records[-1]["purchases"] == purchase_count

    wait_until(is_trained)


@pytest.mark.parametrize("model_kind", ["relevance", "plsi"])
def test_training_runs_on_the_first_purchases_and_when_they_double(make_deployment, model_kind):
    with make_deployment(train_every=3600, model=model_kind) as deployment:
        deployment.start_with_model()
        deployment.produce_records("items", [make_catalogue()[0] | {"item": "tea-new"}])
        cold_start_record = wait_until(lambda: deployment.read_latest_records("cold-start").get("tea-new"))
        assert {get_theme(entry["user"]) for entry in cold_start_record["users"][:30]} == {"tea"}

        first_sales = [{"user": f"tea-fan{4 * index}", "item": "tea-new"} for index in range(5)]
        deployment.produce_records("purchases", first_sales)
        deployment.produce_records("purchases", make_purchases(seed=1))
        wait_until(lambda: len(deployment.read_records("models")) == 2)
        records = deployment.read_values("models")
        assert [record["model"] for record in records] == [1, 2]
        assert [record["kind"] for record in records] == [model_kind, model_kind]
        assert records[0]["purchases"] < 2400 <= records[1]["purchases"]
        # The item has buyers, so it is no longer cold.
        wait_until(lambda: deployment.read_latest_records("cold-start")["tea-new"] is None)


def test_periodic_training_skips_unchanged_data_and_warm_starts_after_a_restart(make_deployment):
    with make_deployment(train_every=0.5, roles="ingest,train") as deployment:
        with deployment.start_worker():
            deployment.produce_batch("purchases", make_purchases())
            wait_for_training(deployment, 1200)
        initial_versions = read_model_versions(deployment)
        deployment.start_worker()
        time.sleep(2)  # four training intervals
        assert read_model_versions(deployment) == initial_versions

        deployment.produce_records("purchases", [{"user": "one", "item": "more"}])
        wait_until(lambda: read_model_versions(deployment) > initial_versions)
        latest_record = deployment.read_values("models")[-1]
        assert latest_record["refresh"] is True
        assert latest_record["purchases"] == 1201


def test_events_older_than_the_horizon_are_dropped(make_deployment):
    purchases = make_purchases()
    cutoff_seconds = purchases[-3]["timestamp"] - 30 * DAY_SECONDS
    recent_count = sum(row["timestamp"] > cutoff_seconds for row in purchases)
    with make_deployment(train_every=0.5, horizon_days=30) as deployment:
        deployment.start_worker()
        deployment.produce_batch("purchases", purchases)
        wait_for_training(deployment, recent_count)
        assert deployment.wait_for_zero_lag()["purchases"] == recent_count


@pytest.mark.snapshot_integrity
def test_corrupt_snapshot_is_not_served(make_deployment):
    with make_deployment(roles="ingest,train") as deployment:
        with deployment.start_worker():
            deployment.produce_batch("purchases", make_purchases())
            version = wait_until(lambda: deployment.wait_for_zero_lag()["model"])
        snapshot_key = f"{deployment.settings.name}:{{meta}}:model:{version}"
        deployment.redis.lset(snapshot_key, 0, b"hybridrec\0\1" + bytes(50))
        deployment.start_worker(roles=("serve",))
        assert deployment.fetch_body("/v1/users/tea-fan0/recommendations")["source"] == "popular"
        assert "checksum is wrong" in deployment.read_log()


def fit_inverted_model(*arguments, **options):
    """Fit a model as `fit` does, and negate its ranker's output, so that it ranks the worst items first."""
    model = fit(*arguments, **options)
    ranker = model.rankers[Objective.NEW_ITEMS]
    inverted_ranker = replace(ranker, output_weights=-ranker.output_weights)
    return replace(model, rankers={**model.rankers, Objective.NEW_ITEMS: inverted_ranker})


async def test_gate_rejects_a_worse_model_at_most_max_rejections_times(make_deployment, monkeypatch):
    async def train_with(new_purchases):
        """Ingest `new_purchases`, train once, and return that training's record."""
        training_count = len(deployment.read_records("models"))
        deployment.produce_records("purchases", new_purchases)
        deployment.wait_for_zero_lag()
        assert await lease.try_acquire()
        await model_trainer.train_model()
        return wait_until(lambda: deployment.read_values("models")[training_count:])[0]

    monkeypatch.setattr(coordination, "LEASE_DURATION_MS", 600_000)  # nothing renews it during a training
    purchases = make_purchases(user_count=400)
    with make_deployment(roles="ingest") as deployment:
        deployment.start_worker()
        async with open_store(deployment.settings) as store:
            lease = coordination.TrainerLease(store)
            model_trainer = trainer.Trainer(lease, Scheduler())
            assert (await train_with(purchases[:1900]))["quality"] is None
            accepted_record = await train_with(purchases[1900:2150])
            assert accepted_record["published"]
            assert accepted_record["quality"]["users"] >= gate.MIN_HOLDOUT_USERS
            assert accepted_record["purchases"] == 2150  # the holdout is learned before publication
            assert accepted_record["ndcg"] == round(accepted_record["quality"]["ndcg"], 4)

            monkeypatch.setattr(trainer, "fit", fit_inverted_model)
            for attempt in range(gate.MAX_REJECTIONS):
                rejected_record = await train_with(purchases[2150:] if attempt == 0 else [])
                assert rejected_record["published"] is False
                assert rejected_record["model"] == 2
                assert "NDCG@10 is 0.0" in rejected_record["reason"]
                assert (await read_store_state(store)).active_model_version == 2
            assert (await train_with([]))["model"] == 3


def test_an_item_that_arrives_after_the_first_model_is_explored(make_deployment):
    def has_new_item(user):
        items = deployment.fetch_body(f"/v1/users/{user}/recommendations")["items"]
        return any(entry["item"] == "tea-new" for entry in items)

    with make_deployment(train_every=0.5) as deployment:
        deployment.start_with_model()
        new_items = [make_catalogue()[0] | {"item": "tea-new"}, {"item": "unknown", "title": "zzyzx"}]
        deployment.produce_records("items", new_items)
        wait_until(lambda: deployment.read_values("models")[-1]["items"] == len(make_catalogue()) + 2)
        wait_until(lambda: sum(has_new_item(f"tea-fan{4 * index}") for index in range(50)) >= 10)
        for item_id, source in {"tea-new": "content", "unknown": "popular"}.items():
            assert deployment.fetch_body(f"/v1/items/{item_id}/audience")["source"] == source
            record = wait_until(
                lambda item_id=item_id: deployment.read_latest_records("cold-start").get(item_id)
            )
            assert record["source"] == source


def test_unseen_excludes_viewed_items(make_deployment):
    def fetch_item_ids(query):
        body = deployment.fetch_body(f"/v1/users/visitor/recommendations?top=60&{query}")
        return {entry["item"] for entry in body["items"]}

    with make_deployment(train_every=3600, unseen=True) as deployment:
        deployment.start_with_model()
        deployment.produce_records("purchases", [{"user": "visitor", "item": "tea-0", "type": "view"}])
        published = wait_until(lambda: deployment.read_latest_records("recommendations").get("visitor"))
        assert "tea-0" not in {entry["item"] for entry in published["items"]}
        assert fetch_item_ids("unseen=false") - fetch_item_ids("") == {"tea-0"}
