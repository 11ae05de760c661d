"""What ingest and HTTP do with ratings, and with fields that are invalid or unknown."""

import uuid

import pytest

from harness import wait_until


@pytest.fixture(scope="module")
def deployment(make_deployment):
    with make_deployment(roles="ingest") as deployment:
        deployment.start_worker()
        yield deployment


@pytest.fixture
def user():
    return f"user-{uuid.uuid4().hex}"


def read_ignored_fields(deployment):
    counts = deployment.redis.hgetall(f"{deployment.settings.name}:{{meta}}:ignored_fields")
    return {name.decode(): int(count) for name, count in counts.items()}


def test_view_with_a_rating_is_no_purchase(deployment, user):
    deployment.produce_records("purchases", [{"user": user, "item": "a", "type": "view", "rating": 1}])
    deployment.wait_for_zero_lag()
    assert deployment.get_purchases(user) == {}


@pytest.mark.idempotency
def test_alternate_id_marks_a_resend(deployment, user):
    purchase = {"user": user, "item": "a"}
    for ids in ({"id": "old"}, {"id": "new", "alternate_id": "old", "rating": 5}):
        deployment.produce_records("purchases", [purchase | ids])
        deployment.wait_for_zero_lag()
    assert deployment.get_purchases(user) == {"a": 1}


@pytest.mark.dead_letters
def test_invalid_optional_field_is_reported_and_its_record_counts_once(deployment, user):
    deployment.produce_records("purchases", [{"user": user, "item": "hidden", "quantity": "many"}])
    deployment.produce_records("items", [{"item": "hidden", "available": False, "categories": ["x" * 257]}])
    dead_letter_count = deployment.wait_for_zero_lag()["dead_letters"]
    assert deployment.run_command("replay").returncode == 0
    assert deployment.wait_for_zero_lag()["dead_letters"] == dead_letter_count
    assert deployment.get_purchases(user) == {"hidden": 1}
    assert not deployment.fetch_body("/v1/items/hidden")["on_sale"]
    errors = [letter["error"] for letter in deployment.read_values("dead-letters") if letter["partial"]]
    assert any("quantity" in error for error in errors)
    assert any("categories" in error for error in errors)


@pytest.mark.dead_letters
def test_commonest_vector_length_wins_and_a_replay_adds_no_dead_letter(make_deployment):
    with make_deployment(roles="ingest") as deployment:
        deployment.start_worker()
        for prefix, count, length in (("first", 1, 2), ("usual", 20, 4), ("odd", 10, 3)):
            items = [{"item": f"{prefix}{index}", "features": [1] * length} for index in range(count)]
            deployment.produce_records("items", [item | {"available": False} for item in items])
            deployment.wait_for_zero_lag()
        deployment.fetch_body("/v1/events/items", {"item": "accepted", "features": [1]})
        for _ in range(2):
            assert deployment.run_command("replay").stdout == "10 already counted\n"
            assert deployment.wait_for_zero_lag()["dead_letters"] == 10
        assert not deployment.fetch_body("/v1/items/odd0")["on_sale"]
        assert read_ignored_fields(deployment) == {"items.features (wrong length)": 1}


def test_unknown_field_is_counted_from_kafka_and_from_http(deployment):
    update = {"item": "typo", "availible": False}
    deployment.produce_records("items", [update])
    deployment.produce_records("purchases", [{"user": "a", "item": "typo", "qty": 2}] * 3)
    response = deployment.fetch_body("/v1/events/items", update)
    assert response == {"accepted": 1, "warnings": ["the unknown field 'availible' is ignored"]}
    wait_until(lambda: read_ignored_fields(deployment) == {"items.availible": 2, "purchases.qty": 3})


@pytest.mark.parametrize(
    ("fields", "is_on_sale"),
    [
        ({"expires": "9999-12-31"}, True),
        ({"launches": "9999-12-31"}, False),
        ({"expires": "1971-01-01"}, False),
    ],
)
def test_distant_time_keeps_its_meaning_over_http(deployment, fields, is_on_sale):
    item = uuid.uuid4().hex
    deployment.fetch_body("/v1/events/items", {"item": item, **fields})
    deployment.wait_for_zero_lag()
    assert deployment.fetch_body(f"/v1/items/{item}")["on_sale"] is is_on_sale


@pytest.mark.parametrize("timestamp", ["", "2026-03-01 10:00:00 UTC"])
def test_http_accepts_the_timestamps_that_files_do(deployment, user, timestamp):
    event = {"user": user, "item": "a", "timestamp": timestamp}
    assert deployment.fetch_body("/v1/events/purchases", event) == {"accepted": 1}


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/v1/users/a/recommendations?colour=red", None, "colour"),
        ("/v1/items/a/similar?hours=3", None, "hours"),
        ("/v1/recommendations", {"user": "a", "tpo": 3}, "tpo"),
        ("/v1/recommendations?top=3", {"user": "a"}, "top"),
    ],
)
def test_unknown_request_parameter_is_named_in_a_400(deployment, path, body, name):
    response = deployment.send_request(path, body)
    assert response.status == 400
    assert name in response.body["error"]
