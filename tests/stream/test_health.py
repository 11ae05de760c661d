"""Ingest that has stopped shows in status, in the metrics and in what the dashboard's header lists."""

import json

import pytest

from harness import wait_until


def list_troubles(deployment):
    return [
        trouble
        for worker in deployment.fetch_body("/v1/overview")["workers"]
        for trouble in worker["troubles"]
    ]


@pytest.mark.gap_detection
def test_recreated_topic_is_reported_as_unread_until_its_gap_is_accepted(make_deployment):
    with make_deployment(roles="ingest", partitions=1) as deployment:
        with deployment.start_worker():
            deployment.produce_records("purchases", [{"user": "a", "item": "old"}] * 3)
            deployment.wait_for_zero_lag()
            wait_until(lambda: "hybridrec_ingest_stopped 0.0" in deployment.fetch_body("/metrics"))
        topic = deployment.settings.topic("purchases")
        admin = deployment.create_admin()
        admin.delete_topics([topic])[topic].result()
        deployment.create_topic(topic)

        deployment.produce_records("purchases", [{"user": "a", "item": "new"}] * 2)
        status = json.loads(deployment.run_command("status", "--json").stdout)
        assert status["lag"] == 2
        assert status["problems"] == [
            "no worker is running, so nothing is ingested or published",
            f"ingest has stopped on {topic}, which was recreated: run `hybridrec accept-gap`",
        ]

        assert f"FIX  ingest has stopped on {topic}" in deployment.run_command("check").stdout

        # The topic now ends exactly at the checkpoint, so only the ingest agent can tell.
        deployment.produce_records("purchases", [{"user": "a", "item": "new"}])
        deployment.start_worker()
        wait_until(lambda: deployment.fetch_body("/v1/status")["lag"] == 3)
        error = f"{topic}, partition 0: the topic is not the one that was read before"
        assert f"problem: ingest-purchases: {error}" in deployment.run_command("status").stdout
        assert any(error in trouble for trouble in list_troubles(deployment))
        wait_until(lambda: "hybridrec_lag_records 3.0" in deployment.fetch_body("/metrics"))
        assert "hybridrec_ingest_stopped 1.0" in deployment.fetch_body("/metrics")

        assert deployment.run_command("accept-gap").returncode == 0
        assert not [
            problem for problem in deployment.fetch_body("/v1/status")["problems"] if topic in problem
        ]
        assert deployment.wait_for_zero_lag()["purchases"] == 6
        wait_until(lambda: "hybridrec_ingest_stopped 0.0" in deployment.fetch_body("/metrics"))
