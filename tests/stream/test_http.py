"""The HTTP API, directly and through `Client`."""

import csv
import json
import subprocess
import sys
from collections import Counter

import pytest

from harness import get_item_ids, wait_until
from hybridrec import Client, Problem
from synthetic import get_theme, make_catalogue

USER = "tea-fan0"


@pytest.fixture(scope="module")
def deployment(make_deployment):
    """A deployment with a model, shared by the tests that change no state."""
    with make_deployment(train_every=3600) as deployment:
        yield deployment.start_with_model()


@pytest.fixture
def writable_deployment(make_deployment):
    """A deployment with a model, for one test that changes its state."""
    with make_deployment(train_every=3600) as deployment:
        yield deployment.start_with_model()


@pytest.fixture(scope="module")
def client(deployment):
    with Client(deployment.settings) as client:
        yield client


def test_status_route_and_command_return_the_same_document(deployment):
    expected = {
        "purchases": 1200,
        "tags": 0,
        "users": 200,
        "items": 60,
        "dead_letters": 0,
        "lag": 0,
        "model": 1,
        "pending_lists": 0,
        "pending_cold_starts": 0,
        "problems": [],
    }
    assert deployment.wait_for_publication() == expected
    assert json.loads(deployment.run_command("status", "--json").stdout) == expected
    assert json.loads(deployment.run_command("tail", "models", "--idle", 2).stdout)["model"] == 1


def test_unknown_user_gets_the_popular_list(deployment):
    response = deployment.fetch_body("/v1/users/unknown/recommendations?top=4")
    assert response["source"] == "popular"
    assert len(response["items"]) == 4
    assert deployment.get_purchases("unknown") is None


def test_exclude_removes_items_and_keeps_the_order(deployment):
    items = deployment.get_recommended_items(USER)
    assert deployment.get_recommended_items(USER, f"exclude={items[0]}&exclude={items[1]}")[:8] == items[2:]


def test_category_filter_applies_before_top_k(deployment):
    items = deployment.get_recommended_items(USER, "category=toys&category=books&top=50")
    assert Counter(map(get_theme, items)) == {"toys": 15, "books": 15}
    assert len(deployment.get_recommended_items(USER, "category=tea")) == 9
    assert len(deployment.get_recommended_items(USER, "category=tea&repeats=true&top=50")) == 15
    assert deployment.get_recommended_items(USER, "category=nothing") == []


def test_per_group_caps_the_items_of_each_group(deployment):
    group_by_item = {row["item"]: row["group"] for row in make_catalogue()}
    capped_items = deployment.get_recommended_items(USER, "per_group=1")
    assert capped_items[0] == deployment.get_recommended_items(USER)[0]
    assert len({group_by_item[item] for item in capped_items}) == 10


def test_basket_request_ranks_related_items_and_excludes_purchases(deployment, client):
    response = client.recommend(items=["toys-1", "toys-2", "unknown"], top=13)
    assert response.user is None
    assert response.source == "personal"
    expected_items = {f"toys-{index}" for index in range(15)} - {"toys-1", "toys-2"}
    assert {entry.item for entry in response.items} == expected_items

    response = client.recommend(USER, items=["tea-14"], top=60)
    assert not deployment.get_purchases(USER).keys() & {entry.item for entry in response.items}


def test_similar_items_share_the_theme(client):
    assert {get_theme(entry.item) for entry in client.similar("books-3")} == {"books"}
    with pytest.raises(Problem, match="404"):
        client.similar("no/such {item}")


def test_audience_shares_the_theme_and_excludes_buyers(deployment, client):
    users = [entry.user for entry in client.audience("books-0", 5)]
    assert len(users) == 5
    for user in users:
        assert get_theme(user) == "books"
        assert "books-0" not in deployment.get_purchases(user)


def test_campaign_assigns_each_user_to_their_best_item(client):
    items = ["tea-14", "toys-14"]
    rows = list(csv.DictReader(client.campaign(items, top=15).splitlines()))
    assignment_counts = Counter((row["item"], get_theme(row["user"])) for row in rows)
    assert assignment_counts == {("tea-14", "tea"): 15, ("toys-14", "toys"): 15}

    users = [rows[0]["user"], rows[-1]["user"], "unknown", rows[0]["user"]]
    restricted_rows = csv.DictReader(client.campaign(items, users).splitlines())
    assignments = [(row["user"], row["item"]) for row in restricted_rows]
    assert assignments == [(users[0], "tea-14"), (users[1], "toys-14")]


def test_explanations_name_purchases_and_tags_of_the_same_theme(client):
    response = client.recommend(items=["tea-1", "toys-1"], top=20, explain=True)
    for entry in response.items:
        theme = get_theme(entry.item)
        assert get_theme(entry.reasons.purchases[0].item) == theme
        assert all(reason.tag.startswith((theme, "number")) for reason in entry.reasons.tags)
    assert any(entry.reasons.tags for entry in response.items)


def test_taste_weights_change_the_ranking(deployment, client):
    tea_profile = client.user(USER)
    toys_profile = client.user("toys-fan2")
    assert get_theme(tea_profile.tastes[0].items[0]) == "tea"
    assert "tea" in tea_profile.tastes[0].tags

    weights = {taste.number: 0 for taste in tea_profile.tastes} | {toys_profile.tastes[0].number: 10}
    response = client.recommend(USER, model=tea_profile.model, tastes=weights)
    assert get_theme(response.items[0].item) == "toys"

    neutral_request = {"user": USER, "model": 1, "tastes": {"0": 1}}
    neutral_items = get_item_ids(deployment.fetch_body("/v1/recommendations", neutral_request))
    assert neutral_items == deployment.get_recommended_items(USER)
    other_model_request = {"user": USER, "model": 99, "tastes": {"0": 2}}
    assert deployment.send_request("/v1/recommendations", other_model_request).status == 409


def test_posted_events_are_accepted_atomically(writable_deployment):
    valid_event = {"user": "web", "item": "tea-1", "timestamp": "1971-01-01"}
    response = writable_deployment.send_request("/v1/events/purchases", [valid_event, {"user": "web"}])
    assert response.status == 400
    assert "`item`" in response.body["error"]

    response = writable_deployment.send_request("/v1/events/purchases", valid_event)
    assert response.status == 202
    assert response.body == {"accepted": 1}
    with Client(writable_deployment.settings) as client:
        client.purchase("web", "tea-2")
        assert writable_deployment.wait_for_zero_lag()["dead_letters"] == 0
        assert writable_deployment.get_purchases("web") == {"tea-1": 1, "tea-2": 1}
        assert next(record for record in client.lists(idle=30) if record.user == "web").source == "personal"


@pytest.mark.parametrize("valid_count", [3, 2000])
@pytest.mark.parametrize("invalid_event", [b'{"user": "bulk"}', b'{"user": "bulk", "quantity": 1e999}'])
def test_rejected_array_names_its_invalid_event(deployment, valid_count, invalid_event):
    events = [b'{"user": "bulk", "item": "tea-1"}'] * valid_count + [invalid_event]
    response = deployment.send_request("/v1/events/purchases", b" [" + b",".join(events) + b"]")
    assert response.status == 400
    assert response.body["error"].startswith(f"event {valid_count}: ")


def test_campaign_names_its_unknown_item(deployment):
    response = deployment.send_request("/v1/audiences", {"items": ["tea-1", "nothing"]})
    assert (response.status, response.body["error"]) == (404, "no such item: items[1]")


@pytest.mark.parametrize(
    ("path", "body", "expected_status"),
    [
        (f"/v1/users/{USER}/recommendations?top=1001", None, 400),
        (f"/v1/users/{USER}/recommendations?top=many", None, 400),
        (f"/v1/users/{'u' * 257}", None, 400),
        ("/v1/events/tags", {"item": "x", "tags": ["t"] * 1001}, 400),
        ("/v1/events/items", {"item": "x", "features": [0] * 4097}, 400),
        ("/v1/events/purchases", {"user": "u", "item": "x", "type": "glance"}, 400),
        ("/v1/events/purchases", b" " * (2**23 + 1), 413),
        ("/table/", None, 404),
        ("/router/", None, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_requests_and_faust_routes_are_rejected(deployment, path, body, expected_status):
    assert deployment.send_request(path, body).status == expected_status


def test_cross_site_requests_are_rejected_without_an_api_key(deployment):
    assert deployment.send_request("/v1/status", headers={"Host": "shop.example"}).status == 403
    form_headers = {"Origin": "https://shop.example", "Content-Type": "text/plain"}
    erasure = {"user": USER, "type": "forget"}
    assert deployment.send_request("/v1/events/purchases", erasure, form_headers).status == 415


def test_each_key_authorizes_only_its_routes(make_deployment):
    def get_statuses(key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        requests = [
            ("/healthz", None),
            ("/v1/users/u/recommendations", None),
            ("/v1/users/u/recommendations?explain=true", None),
            ("/v1/users/u", None),
            ("/v1/items/x/audience", None),
            ("/v1/status", None),
            ("/v1/experiments", None),
            ("/v1/events/tags", {"item": "y", "tag": "t"}),
            ("/v1/events/purchases", {"user": "v", "type": "merge", "into": "u"}),
        ]
        return [deployment.send_request(path, body, headers).status for path, body in requests]

    with make_deployment(api_key="full-secret", read_key="read-secret", roles="serve") as deployment:
        deployment.start_worker()
        wait_until(lambda: deployment.send_request("/readyz").status == 200)
        assert get_statuses(None) == [200] + [401] * 8
        assert get_statuses("wrong") == [200] + [401] * 8
        assert get_statuses("read-secret") == [200, 200] + [403] * 7
        assert get_statuses("full-secret") == [200, 200, 200, 404, 404, 200, 200, 202, 202]
    assert "secret" not in deployment.read_log()
    assert "secret" not in repr(deployment.settings)


def test_schemathesis_finds_no_server_error_or_schema_mismatch(writable_deployment, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as main; main()", "run"]
    command += [f"{writable_deployment.settings.url}/openapi.json", "--checks", checks]
    command += ["--max-examples", "25", "--seed", "1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout[-6000:]
