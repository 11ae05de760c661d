"""Training on request, model pinning, dead-letter replay, and backups."""

import json
import signal
import threading
import zipfile
from collections import Counter

import pytest

from harness import wait_until
from hybridrec import Settings
from synthetic import THEMES, make_purchases


def test_pinned_model_survives_training_and_a_restart(make_deployment):
    with make_deployment(train_every=3600, model="relevance") as deployment:
        assert "no purchases" in deployment.run_command("train").stderr
        deployment.start_with_model()
        initial_items = deployment.get_recommended_items("tea-fan0")
        assert deployment.run_command("train", "--afresh").stdout.startswith("model 2: ")
        assert deployment.run_command("pin", 1).returncode == 0
        assert "these are: 1, 2" in deployment.run_command("pin", 9).stderr
        for version in range(3, 7):
            deployment.fetch_body("/v1/models", {})
            wait_until(lambda: not deployment.fetch_body("/v1/models")["training_asked"])
            assert deployment.fetch_body("/v1/models")["kept"][-1]["model"] == version

        deployment.workers[0].stop()
        deployment.start_worker()
        assert deployment.wait_for_zero_lag()["model"] == 1
        assert deployment.get_recommended_items("tea-fan0") == initial_items
        lines = deployment.run_command("models").stdout.splitlines()
        assert [line[:7] for line in lines] == ["model 1", "model 4", "model 5", "model 6"]
        assert lines[0].endswith("(pinned)")
        assert deployment.run_command("release").returncode == 0
        wait_until(lambda: deployment.wait_for_zero_lag()["model"] == 6)


@pytest.mark.dead_letters
@pytest.mark.erasure
def test_dead_letter_replay_is_idempotent_and_restores_no_erased_user(make_deployment):
    def set_item_path(path):
        sources = [{"topic": topic, "each": "lines", "fields": {"user": "who", "item": path}}]
        deployment.settings = Settings(**dict(deployment.settings) | {"sources": sources})

    with make_deployment(roles="ingest") as deployment:
        topic = f"orders-{deployment.settings.name}"
        deployment.create_topic(topic)
        set_item_path("lines.wrong")
        deployment.start_worker()
        order = {"who": "ada", "lines": [{"sku": "x"}, {"sku": "x"}]}
        deployment.produce_records(topic, [order, order, order | {"who": "erased"}, b"{broken"])
        deployment.produce_records("purchases", [{"user": "erased", "type": "forget"}])
        assert deployment.wait_for_zero_lag()["dead_letters"] == 4
        assert deployment.get_purchases("ada") is None
        codes = Counter(dead_letter["code"] for dead_letter in deployment.fetch_body("/v1/dead-letters"))
        assert codes == {"invalid": 3, "not-json": 1}

        set_item_path("lines.sku")
        for _ in range(2):
            assert deployment.run_command("replay").stdout == "3 replayed, 1 still unreadable\n"
            assert deployment.wait_for_zero_lag()["purchases"] == 4
            assert deployment.get_purchases("ada") == {"x": 4}


def read_served_state(deployment):
    """Return the status, one item's record, and the purchases and lists of 36 users."""
    users = [
        f"{theme}-fan{len(THEMES) * index + theme_index}"
        for theme_index, theme in enumerate(THEMES)
        for index in range(1, 10)
    ]
    return {
        "status": deployment.wait_for_publication(),
        "item": deployment.fetch_body("/v1/items/tea-1"),
        "purchases": [deployment.get_purchases(user) for user in users],
        # `top` forces a new ranking. A list ranked in a batch may differ in a score's last digit.
        "lists": [
            deployment.fetch_body(f"/v1/users/{user}/recommendations?top=10")["items"] for user in users
        ],
    }


@pytest.mark.parametrize(("restored_shard_count", "model_kind"), [(16, "hybrid"), (5, "relevance")])
def test_restored_backup_has_the_same_counts_and_lists(make_deployment, restored_shard_count, model_kind):
    tag_event = {"item": "tea-1", "tag": "green", "id": 1}
    purchase = {"user": "tea-fan4", "item": "toys-1", "id": 1}
    erasure = {"user": "tea-fan0", "type": "forget"}
    with make_deployment(train_every=3600, model=model_kind) as deployment:
        deployment.start_with_model()
        deployment.produce_records("tags", [tag_event])
        deployment.produce_records("purchases", [purchase, purchase | {"type": "view"}, erasure, b"bad"])
        deployment.wait_for_zero_lag()
        assert deployment.run_command("pin", 1).returncode == 0
        expected_state = read_served_state(deployment)

        backup_path = deployment.directory / "backup"
        assert deployment.run_command("backup", backup_path).returncode == 0
        assert backup_path.stat().st_mode & 0o077 == 0
        assert "stop them first" in deployment.run_command("restore", backup_path, "--replace").stderr
        deployment.workers[0].stop()
        assert "not empty" in deployment.run_command("restore", backup_path).stderr
        truncated_path = deployment.directory / "truncated"
        truncated_path.write_bytes(backup_path.read_bytes()[:-100])
        result = deployment.run_command("restore", truncated_path, "--replace")
        assert "not a whole hybridrec backup" in result.stderr

        deployment.update_settings(shards=restored_shard_count)
        result = deployment.run_command("restore", backup_path, "--replace")
        assert result.returncode == 0, result.stderr
        deployment.start_worker()
        assert read_served_state(deployment) == expected_state

        # Idempotency keys and erasure tombstones are restored too, so only the new purchase counts.
        erased_purchases = [row for row in make_purchases() if row["user"] == "tea-fan0"]
        new_purchase = {"user": "new", "item": "tea-1"}
        deployment.produce_records("tags", [tag_event])
        deployment.produce_records("purchases", [purchase, *erased_purchases, new_purchase])
        status = expected_state["status"]
        expected_status = status | {"purchases": status["purchases"] + 1, "users": status["users"] + 1}
        assert deployment.wait_for_publication() == expected_status
        assert deployment.get_purchases("tea-fan0") is None


@pytest.mark.exactly_once
def test_backup_taken_under_traffic_resumes_at_the_exact_offsets(make_deployment):
    stop_event = threading.Event()
    sent_users = []

    def produce_traffic():
        producer = deployment.create_producer()
        while not stop_event.wait(0.002):
            user = len(sent_users) % 50
            producer.produce(deployment.settings.topic("purchases"), json.dumps({"user": user, "item": "x"}))
            sent_users.append(user)
        producer.flush()

    with make_deployment(roles="ingest") as deployment:
        backup_path = deployment.directory / "backup"
        worker = deployment.start_worker()
        traffic_thread = threading.Thread(target=produce_traffic)
        traffic_thread.start()
        try:
            wait_until(lambda: deployment.get_purchases("49"))
            result = deployment.run_command("backup", backup_path)
        finally:
            stop_event.set()
            traffic_thread.join()
        assert result.returncode == 0, result.stderr
        assert "manifest" in zipfile.ZipFile(backup_path).namelist()

        worker.child.send_signal(signal.SIGTERM)
        assert worker.child.wait() == 0
        deployment.update_settings(shards=3)
        assert deployment.run_command("restore", backup_path, "--replace").returncode == 0
        deployment.start_worker()
        assert deployment.wait_for_zero_lag()["purchases"] == len(sent_users)
        assert deployment.get_purchases("0") == {"x": sent_users.count(0)}
