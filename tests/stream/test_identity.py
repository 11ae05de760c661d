"""Dismissals, merges and experiments, from the topic to lists, audiences and reports, on one deployment."""

import uuid

import pytest

from harness import get_item_ids, wait_until


@pytest.fixture(scope="module")
def deployment(make_deployment):
    experiments = {"homepage": {"arms": {"incumbent": "external", "ours": "home"}}}
    options = {"scenarios": {"home": {"top": 3}}, "experiments": experiments}
    with make_deployment(train_every=3600, audience=300, **options) as deployment:
        yield deployment.start_with_model()


@pytest.fixture
def user():
    return f"user-{uuid.uuid4().hex}"


@pytest.fixture
def visitor():
    return f"visitor-{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def items(deployment):
    """The ten most popular items."""
    return deployment.get_recommended_items("nobody")


def send_events(deployment, *events):
    """Send `events` over HTTP, and return the status once the lists are published."""
    deployment.fetch_body("/v1/events/purchases", list(events))
    return deployment.wait_for_publication()


def wait_for_record(deployment, topic, key, condition):
    """Wait until `condition` is true of the latest value of `key` on `topic`, and return that value."""

    def find_record():
        records = deployment.read_latest_records(topic)
        return [records[key]] if key in records and condition(records[key]) else None

    return wait_until(find_record)[0]


def add_cold_item(deployment):
    item = f"tea-{uuid.uuid4().hex}"
    deployment.fetch_body("/v1/events/items", {"item": item, "tags": ["tea"], "title": "tea"})
    deployment.wait_for_zero_lag()
    return item


def get_users(record):
    return {entry["user"] for entry in record["users"]}


def test_a_dismissed_product_is_in_no_list_of_its_user(deployment, user, items):
    send_events(deployment, {"user": user, "item": items[0]})
    first, second, *others = deployment.get_recommended_items(user)
    deployment.fetch_body("/v1/events/items", {"item": f"{second}-large", "parent": second})
    send_events(
        deployment, *({"user": user, "item": item, "type": "dismiss"} for item in (first, f"{second}-large"))
    )
    for query in ("top=100", "top=100&repeats=true", "top=100&unseen=true"):
        assert not {first, second} & set(deployment.get_recommended_items(user, query))
    record = wait_for_record(
        deployment, "recommendations", user, lambda record: first not in get_item_ids(record)
    )
    assert second not in get_item_ids(record)
    assert set(others) <= set(get_item_ids(record))
    assert deployment.get_purchases(user) == {items[0]: 1}
    assert {first, second} <= set(deployment.get_recommended_items("nobody", "top=100"))


def test_every_surface_omits_a_dismissed_item_by_either_id(deployment, user, visitor):
    send_events(deployment, *({"user": user, "item": f"tea-{number}"} for number in range(4)))
    send_events(deployment, {"user": visitor, "type": "merge", "into": user})
    requests = [
        (f"/v1/users/{user}/recommendations?candidates=tea-0&candidates=tea-1&candidates=toys-0", None),
        (f"/v1/users/{user}/recommendations?tags=toys", None),
        ("/v1/recommendations", {"user": user, "items": ["books-0"]}),
        (f"/v1/users/{user}/buy-again", None),
        (f"/v1/trending?user={user}&repeats=true", None),
        (f"/v1/new-arrivals?user={user}", None),
        (f"/v1/items/tools-0/similar?user={user}", None),
        (f"/v1/items/tools-0/bought-together?user={user}", None),
    ]
    for path, body in requests:
        first = get_item_ids(deployment.fetch_body(path, body))[0]
        deployment.fetch_body("/v1/events/purchases", {"user": visitor, "item": first, "type": "dismiss"})
        deployment.wait_for_zero_lag()
        assert first not in get_item_ids(deployment.fetch_body(path, body)), path


def test_an_experiment_counts_what_each_arm_buys_after_its_first_request(deployment, user, items):
    def request_arm(user):
        response = deployment.fetch_body(f"/v1/users/{user}/recommendations?experiment=homepage")
        assert len(response["items"]) == {"incumbent": 0, "ours": 3}[response["arm"]]
        return response["arm"]

    visitors = [f"participant-{number}" for number in range(80)]
    send_events(
        deployment,
        *({"user": visitor, "item": items[0], "price": 100, "timestamp": 1} for visitor in visitors),
    )
    arms = {visitor: request_arm(visitor) for visitor in visitors}
    first, *others = buyers = [visitor for visitor in visitors if arms[visitor] == "ours"]
    purchases = [
        {"user": buyer, "item": items[1], "price": 2.5, "quantity": 2, "id": 1} for buyer in (user, *others)
    ]
    send_events(deployment, {"user": first, "type": "merge", "into": user}, *purchases, *purchases)
    assert request_arm(user) == "ours"

    (result,) = deployment.fetch_body("/v1/experiments")["experiments"]
    assert [
        (
            arm["arm"],
            arm["users"],
            arm["conversion"]["mean"],
            arm["purchases"]["mean"],
            arm["revenue"]["mean"],
        )
        for arm in result["arms"]
    ] == [("incumbent", len(visitors) - len(buyers), 0, 0, 0), ("ours", len(buyers), 1, 1, 5)]
    assert (result["winner"], result["sample_ratio_mismatch"]) == ("ours", False)
    assert result["arms"][1]["difference"]["revenue"]["low"] > 0


def test_a_dismissal_alone_personalizes_nothing_and_offers_no_unknown_item(deployment, user, items):
    send_events(
        deployment, *({"user": user, "item": item, "type": "dismiss"} for item in (items[0], "unknown"))
    )
    response = deployment.fetch_body(f"/v1/users/{user}/recommendations")
    assert response["source"] == "popular"
    assert items[0] not in get_item_ids(response)
    assert "unknown" not in deployment.get_recommended_items("nobody", "top=1000")


def test_a_dismissal_removes_its_user_from_the_items_audiences(deployment, user, items):
    send_events(deployment, {"user": user, "item": items[0]})
    item = add_cold_item(deployment)
    users = get_users(
        wait_for_record(deployment, "cold-start", item, lambda record: user in get_users(record))
    )
    dismissing_users = {user, *sorted(users)[:3]}  # more than `cold_buyers`
    send_events(deployment, *({"user": user, "item": item, "type": "dismiss"} for user in dismissing_users))
    record = wait_for_record(
        deployment, "cold-start", item, lambda record: not dismissing_users & get_users(record)
    )
    assert get_users(record) >= users - dismissing_users
    assert not dismissing_users & get_users(deployment.fetch_body(f"/v1/items/{item}/audience"))
    assert user not in deployment.fetch_body("/v1/audiences", {"items": [item], "users": [user]})


@pytest.mark.list_freshness
def test_a_merge_moves_the_visitors_list_and_audiences_to_the_user(deployment, user, visitor, items):
    user_count = send_events(deployment, {"user": visitor, "item": items[0]})["users"]
    item = add_cold_item(deployment)
    wait_for_record(deployment, "cold-start", item, lambda record: visitor in get_users(record))
    visitor_items = deployment.get_recommended_items(visitor)

    assert send_events(deployment, {"user": visitor, "type": "merge", "into": user})["users"] == user_count
    assert get_item_ids(wait_for_record(deployment, "recommendations", user, bool)) == visitor_items
    wait_for_record(deployment, "recommendations", visitor, lambda record: record is None)
    record = wait_for_record(deployment, "cold-start", item, lambda record: visitor not in get_users(record))
    assert user in get_users(record)
    campaign = deployment.fetch_body("/v1/audiences", {"items": [item], "users": [visitor, user]})
    assert [row.split(",")[1] for row in campaign.splitlines()[1:]] == [user]

    bought_items = [items[0], *visitor_items[:2]]
    assert send_events(deployment, {"user": user, "item": bought_items[1]})["users"] == user_count
    send_events(deployment, {"user": visitor, "item": bought_items[2]})
    wait_for_record(
        deployment, "recommendations", user, lambda record: not set(bought_items) & set(get_item_ids(record))
    )
    assert deployment.get_recommended_items(visitor) == deployment.get_recommended_items(user)
    assert (
        deployment.get_purchases(visitor) == deployment.get_purchases(user) == dict.fromkeys(bought_items, 1)
    )
    assert deployment.read_latest_records("recommendations")[visitor] is None


def test_merged_buyers_are_one_buyer_of_a_cold_item(deployment, user, visitor):
    item = add_cold_item(deployment)
    wait_for_record(deployment, "cold-start", item, bool)
    send_events(deployment, *({"user": buyer, "item": item} for buyer in (user, visitor, "third buyer")))
    wait_for_record(deployment, "cold-start", item, lambda record: record is None)
    send_events(deployment, {"user": visitor, "type": "merge", "into": user})
    assert user not in get_users(wait_for_record(deployment, "cold-start", item, bool))


def test_training_counts_merged_ids_as_one_user(deployment, user, visitor, items):
    purchases = [{"user": user, "item": items[0]}, {"user": visitor, "item": items[1]}]
    status = send_events(deployment, *purchases, {"user": visitor, "type": "merge", "into": user})
    assert deployment.run_command("train").returncode == 0
    record = wait_until(
        lambda: [record for record in deployment.read_values("models") if record["model"] > status["model"]]
    )[-1]
    assert (record["users"], record["purchases"]) == (status["users"], status["purchases"])
    assert "unknown" not in deployment.get_recommended_items("nobody", "top=1000")


@pytest.mark.erasure
@pytest.mark.store_rebuild
def test_erasing_the_user_leaves_neither_id_in_redis_and_a_rebuild_agrees(deployment, user, visitor, items):
    kept_user = f"kept-{uuid.uuid4().hex}"
    events = [
        {"user": visitor, "item": items[0], "price": 3},
        {"user": f"{kept_user}-visitor", "item": items[0]},
    ]
    events += [{"user": visitor, "type": "merge", "into": user}]
    send_events(deployment, *events, {"user": f"{kept_user}-visitor", "type": "merge", "into": kept_user})
    wait_for_record(deployment, "recommendations", user, bool)
    user_count = send_events(deployment, {"user": user, "type": "forget"})["users"]
    wait_for_record(deployment, "recommendations", user, lambda record: record is None)
    assert deployment.get_purchases(user) is deployment.get_purchases(visitor) is None

    redis = deployment.redis
    pattern = f"{deployment.settings.name}:*"

    def are_ids_gone():
        readers = {b"hash": redis.hgetall, b"zset": lambda key: redis.zrange(key, 0, -1)}
        text = repr(
            [(key, readers.get(redis.type(key), len)(key)) for key in redis.keys(f"{pattern}[0-9]}}:*")]
        )
        return user not in text and visitor not in text

    wait_until(are_ids_gone)
    redis.delete(*redis.keys(pattern))
    wait_until(lambda: deployment.send_request(f"/v1/users/{kept_user}").status == 200)
    wait_until(lambda: deployment.wait_for_zero_lag()["users"] == user_count)
    assert deployment.get_purchases(kept_user) == {items[0]: 1}
    assert deployment.get_purchases(user) is deployment.get_purchases(visitor) is None
