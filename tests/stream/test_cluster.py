"""Several workers, a Redis Cluster and Dask workers in one deployment."""

from collections import Counter

import pytest

from harness import get_item_ids, wait_until
from hybridrec.local.process import find_free_port
from synthetic import get_theme, make_purchases


@pytest.mark.scale_out
def test_distributed_deployment_counts_exactly_and_survives_a_lost_dask_worker(
    make_deployment, redis_cluster_url
):
    with make_deployment(redis=redis_cluster_url, train_every=3600) as deployment:
        scheduler_address, dask_workers = deployment.start_dask(2)
        deployment.update_settings(dask=scheduler_address)
        deployment.start_worker(http_port=find_free_port())
        deployment.start_with_model()
        purchases = make_purchases()
        for user, record in list(deployment.read_latest_records("recommendations").items())[:40]:
            expected_counts = Counter(row["item"] for row in purchases if row["user"] == user)
            assert deployment.get_purchases(user) == expected_counts
            assert {get_theme(item) for item in get_item_ids(record)[:5]} == {get_theme(user)}

        deployment.fetch_body("/v1/models", {"afresh": True})
        dask_workers[0].child.kill()
        wait_until(lambda: len(deployment.read_records("models")) >= 2)
        for model_record in deployment.read_values("models"):
            assert model_record["purchases"] == 1200
            assert model_record["users"] == 200
        assert "Dask worker failed" in deployment.read_log()
        assert deployment.run_command("backup", deployment.directory / "backup").returncode == 0
