"""Everything that a release with storage format 1 wrote still opens, with no value lost.

write_fixtures.py made the files in format_1 with commit 545b05c. The deployment has three models, one of
each kind, of which the hybrid is pinned; one erased user; and one dead letter.
"""

import csv
import json
import lzma
import tarfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from harness import make_kafka_address, make_redis_url, wait_until
from hybridrec.domain.events import compute_vote_key
from hybridrec.local import stack
from hybridrec_core import Item, Options, Shop, fit
from hybridrec_core.ranking.ranker import Objective
from hybridrec_core.signals.retired import ContentTopicsSignal, RetiredSignal
from hybridrec_core.snapshot import dump_snapshot, load_snapshot
from snapshot_bodies import dump_body

FIXTURES = Path(__file__).with_name("format_1")
SNAPSHOT_HEADER_BYTES = 19
MODEL_VERSIONS = {"plsi": 1, "hybrid": 2, "relevance": 3}
# No worker trains, so that the stored models stay in use.
SETTINGS = {"name": "hybridrec", "shards": 4, "partitions": 1, "roles": "ingest,serve"}


def read_fixture(name):
    return lzma.decompress((FIXTURES / f"{name}.xz").read_bytes())


EXPECTED = json.loads(read_fixture("expected.json"))


def decode_snapshot_body(data):
    return msgspec.msgpack.decode(data[SNAPSHOT_HEADER_BYTES:])


def load_redis_fixture(client):
    for key, (key_type, content) in msgspec.msgpack.decode(read_fixture("redis.msgpack")).items():
        match key_type:
            case "string":
                client.set(key, content)
            case "hash":
                client.hset(key, mapping=content)
            case "list":
                client.rpush(key, *content)
            case "set":
                client.sadd(key, *content)
            case "zset":
                client.zadd(key, content)
            case "stream":
                for entry_id, fields in content:
                    client.xadd(key, fields, entry_id)


def assert_lists_match(deployment, model_kind):
    for user, expected_items in EXPECTED["lists"][model_kind].items():
        actual_items = deployment.fetch_body(f"/v1/users/{user}/recommendations?top=10")["items"]
        actual_scores = {entry["item"]: entry["score"] for entry in actual_items}
        expected_scores = {entry["item"]: entry["score"] for entry in expected_items}
        # Rounding decides which of two items with equal scores takes the last position.
        actual_last, expected_last = actual_items[-1], expected_items[-1]
        if actual_last["item"] not in expected_scores and actual_last["score"] == expected_last["score"]:
            actual_scores[expected_last["item"]] = actual_scores.pop(actual_last["item"])
        assert actual_scores == pytest.approx(expected_scores, rel=1e-3), user


def assert_content_matches(deployment):
    assert deployment.wait_for_zero_lag().items() >= EXPECTED["status"].items()
    assert {user: deployment.get_purchases(user) for user in EXPECTED["users"]} == EXPECTED["users"]
    assert deployment.get_purchases(EXPECTED["events"]["erased_user"]) is None
    for item, expected_fields in EXPECTED["items"].items():
        assert deployment.fetch_body(f"/v1/items/{item}").items() >= expected_fields.items()
    assert deployment.fetch_body("/v1/models")["pinned"]
    assert_lists_match(deployment, "hybrid")


@pytest.fixture
def empty_deployment(make_deployment):
    """A deployment with a dedicated Redis, whose only worker will read nothing from Kafka."""
    with make_deployment(**SETTINGS | {"redis": make_redis_url(), "roles": "serve"}) as deployment:
        deployment.start_dedicated_redis()
        yield deployment


@pytest.mark.parametrize("model_kind", MODEL_VERSIONS)
def test_every_snapshot_value_survives_load_and_dump(model_kind):
    stored = read_fixture(f"{model_kind}.snapshot")
    model = load_snapshot(dump_snapshot(load_snapshot(stored)))
    assert model.version == MODEL_VERSIONS[model_kind]

    # Format 2 stores the rankers by objective instead of by position, and adds their feature names.
    expected_body = decode_snapshot_body(stored)
    new_items_ranker, repeats_ranker = expected_body.pop("blends")
    feature_names = list(model.signals.feature_names)
    if model_kind == "hybrid":  # its rankers are stored with the topics' features before four of content_knn
        index = feature_names.index("content_knn.popularity")
        feature_names[index : index + 7] = np.roll(feature_names[index : index + 7], 3).tolist()
    rankers = {key: ranker.reorder_features(tuple(feature_names)) for key, ranker in model.rankers.items()}
    model = replace(model, rankers=rankers)
    added_fields = {"feature_names": feature_names, "curvature": ["<f4", [0, 0], b""]}
    expected_body["rankers"] = {
        Objective.NEW_ITEMS: new_items_ranker | added_fields,
        Objective.REPEATS: repeats_ranker | added_fields,
    }
    # The retired features of ALS, of SVD and of the content neighbors are signals of their own.
    signals = expected_body["signals"]
    expected_body["signals"] = []
    for signal in signals:
        expected_body["signals"].append(signal)
        if signal["type"] in ("Als", "Svd"):
            expected_body["signals"].append({"type": f"{signal['type']}Score"})
        elif signal["type"] == "Kin":
            topics = {"mean_topic_roots": signal.pop("usual"), "predicted_topics": signal.pop("tastes")}
            expected_body["signals"].append({"type": "ContentTopics"} | topics)
    # What format 1 did not record is unknown.
    item_count = len(model.item_ids)
    expected_body |= {
        "recent_item_count": 512,
        "exploration": None,
        "latest_event_time": np.inf,
        "launch_times": ["<f8", [item_count], np.full(item_count, np.nan).tobytes()],
        "rejected_signals": {},
        "return_only_ids": [],
        "full_fit_time_seconds": 0,
        "full_fit_duration_seconds": 0,
    }
    body = dump_body(model)
    del body["baskets"]
    assert not len(model.baskets.sales)
    assert body == expected_body


def test_retired_signals_score_an_added_item_and_force_a_full_fit():
    model = load_snapshot(read_fixture("hybrid.snapshot"))
    topics = model.signals.get_signal(ContentTopicsSignal)
    recomputed = topics.add_items(model.content, np.arange(len(model.item_ids)), model.signals)
    np.testing.assert_allclose(recomputed.predicted_topics, topics.predicted_topics, atol=1e-5)

    options = Options()
    model = replace(model, options_identity=options.identity, drift=-np.inf)
    shop = Shop.from_parsed_columns(["user"], model.item_ids[:1], catalogue=list(map(Item, model.item_ids)))
    refitted = fit(shop, options, previous=model)
    assert not any(isinstance(signal, RetiredSignal) for signal in refitted.signals)


def test_redis_store_opens_with_every_model(empty_deployment):
    load_redis_fixture(empty_deployment.redis)
    empty_deployment.start_worker()
    assert_content_matches(empty_deployment)
    for model_kind, version in MODEL_VERSIONS.items():
        assert empty_deployment.run_command("pin", version).returncode == 0
        wait_until(lambda version=version: empty_deployment.wait_for_zero_lag()["model"] == version)
        assert_lists_match(empty_deployment, model_kind)


def test_backup_restores(empty_deployment):
    result = empty_deployment.run_command("restore", FIXTURES / "store.backup")
    assert result.returncode == 0, result.stderr
    empty_deployment.start_worker()
    assert_content_matches(empty_deployment)


def test_data_directory_opens_and_resent_events_count_once(make_deployment, tmp_path):
    with tarfile.open(FIXTURES / "up-data.tar.xz") as archive:
        archive.extractall(tmp_path)
    addresses = {"kafka": make_kafka_address(), "redis": make_redis_url()}
    with make_deployment(**SETTINGS, **addresses) as deployment:
        deployment.enter_context(stack.run_stack(deployment.settings, tmp_path / "data", 0))
        deployment.start_worker()
        assert_content_matches(deployment)

        for name in EXPECTED["idempotency_keys"]:
            assert deployment.run_command("send", name.split("-")[0], FIXTURES / name).returncode == 0
        events = EXPECTED["events"]
        erased_rows = [row for row in events["purchases"] if row["user"] == events["erased_user"]]
        deployment.produce_records("purchases", erased_rows)
        assert_content_matches(deployment)

        deployment.produce_records("purchases", [{"user": "new", "item": "tea-1"}])
        assert deployment.wait_for_zero_lag()["purchases"] == EXPECTED["status"]["purchases"] + 1
        wait_until(lambda: deployment.read_latest_records("recommendations").get("new"))


@pytest.mark.parametrize(("name", "expected_keys"), EXPECTED["idempotency_keys"].items())
def test_send_derives_the_same_idempotency_keys(make_deployment, name, expected_keys):
    topic = name.split("-")[0]
    with make_deployment(partitions=1) as deployment:
        assert deployment.run_command("send", topic, FIXTURES / name).returncode == 0
        events = wait_until(lambda: deployment.read_values(topic))
    if topic == "purchases":
        assert [event.get("alternate_id") or event["id"] for event in events] == expected_keys
    else:
        rows = csv.DictReader((FIXTURES / name).read_text().splitlines())
        assert [event["vote_key"] for event in events] == [
            compute_vote_key(key, row["item"], row["user"], None, [row["tag"]])
            for key, row in zip(expected_keys, rows, strict=True)
        ]
