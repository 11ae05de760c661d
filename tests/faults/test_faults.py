"""A short run of every fault, on replicated servers. benchmarks/endurance.py is the long run."""

import pytest

from faults import oracle
from faults.cluster import FaultCluster
from faults.servers import run_servers
from faults.topic_reader import read_committed_records
from harness import TIMEOUT_SECONDS

pytestmark = [pytest.mark.integration, pytest.mark.faults, pytest.mark.exactly_once]

TRAFFIC_OPTIONS = {"seed": 1, "large_shard_user_count": 500, "events_per_second": 300}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with run_servers(tmp_path_factory.mktemp("servers")) as servers:
        yield servers


def test_oracle_detects_wrong_counts_and_an_open_transaction(servers, tmp_path):
    options = {"name": "unchecked", "roles": "ingest", "worker_count": 1, "check_offsets": False}
    with FaultCluster(servers, tmp_path, **TRAFFIC_OPTIONS, **options) as cluster:
        for _ in range(3):
            cluster.inject_fault("delay_redis_write")
        error_counts = oracle.count_ingest_errors(cluster, oracle.drain_cluster(cluster))
        assert error_counts["duplicate events"] + error_counts["lost events"] > 0

        producer = cluster.deployment.create_producer({"transactional.id": "open"})
        producer.init_transactions(TIMEOUT_SECONDS)
        producer.begin_transaction()
        producer.produce("unchecked.recommendations", b"{}", b"user")
        assert producer.flush(TIMEOUT_SECONDS) == 0
        with pytest.raises(AssertionError, match="is stuck"):
            list(read_committed_records(cluster.deployment, "recommendations", timeout_seconds=0))


@pytest.mark.list_freshness
def test_no_fault_loses_or_duplicates_an_event_or_leaves_a_stale_list(servers, tmp_path):
    with FaultCluster(servers, tmp_path, **TRAFFIC_OPTIONS, worker_count=2) as cluster:
        cluster.wait_for_first_model()
        cluster.inject_all_faults()
        input_log = oracle.drain_cluster(cluster)
        error_counts = oracle.count_ingest_errors(cluster, input_log)
        error_counts |= oracle.count_list_errors(cluster, input_log)
        assert error_counts == dict.fromkeys(error_counts, 0)
        assert input_log.event_count > 5000
        assert len(input_log.merges) > 10
        assert len(oracle.read_published_versions(cluster.deployment)) > 1
