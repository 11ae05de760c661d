"""The storefront's routes, request fields and scenarios, on the real stack."""

import csv
import json
import re
import shlex
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import pytest

from harness import get_item_ids, run_command, wait_until
from hybridrec import Settings
from synthetic import THEMES, get_theme, make_catalogue, make_purchases

MANUAL = (Path(__file__).parents[2] / "docs" / "storefront.md").read_text()
MANUAL_SETTINGS = tomllib.loads(re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])
USER = "tea-fan0"
SHOPPER = "shopper"  # has bought every tea and every toy, so that buy-again has enough items
LIST_ROUTES = [
    f"/v1/users/{USER}/recommendations",
    f"/v1/users/{SHOPPER}/buy-again",
    "/v1/items/tea-0/similar",
    "/v1/items/tea-0/bought-together",
    "/v1/trending",
    "/v1/new-arrivals",
]
HOUR_SECONDS = 3600
SCENARIOS = {
    **MANUAL_SETTINGS["scenarios"],
    "toys": {"top": 3, "filter": {"categories": "toys"}},
    "misspelled": {"filter": {"colour": {"$ne": "red"}}},
    "explained": {"explain": True},
}


def get_price(item_id):
    return int(item_id.split("-")[1]) + 1


@pytest.fixture(scope="module")
def deployment(make_deployment):
    """A deployment with prices, the manual's scenarios, and baskets of tea-0 with books-14."""
    overrides = {"scenarios": SCENARIOS, "experiments": MANUAL_SETTINGS["experiments"], "train_every": 3600}
    with make_deployment(**overrides) as deployment:
        catalogue = [
            {
                "item": item_id,
                "price": get_price(item_id),
                "attributes": {"is_odd": get_price(item_id) % 2 == 1},
            }
            for item_id in (item["item"] for item in make_catalogue())
        ]
        deployment.start_worker()
        deployment.produce_records("items", make_catalogue() + catalogue)
        deployment.wait_for_zero_lag()
        now = int(time.time())
        purchases = make_purchases()
        purchases += [
            {"user": f"pair{n}", "item": item_id, "timestamp": now - 48 * HOUR_SECONDS}
            for n in range(12)
            for item_id in ("tea-0", "books-14")
        ]
        purchases += [
            {"user": SHOPPER, "item": f"{theme}-{n}", "timestamp": now - hours * HOUR_SECONDS}
            for theme, hours in (("tea", 5), ("toys", 4), ("tools", 24 * 40))
            for n in range(15)
        ]
        deployment.produce_batch("purchases", purchases)
        wait_until(lambda: deployment.wait_for_zero_lag()["model"])
        deployment.wait_for_publication()
        yield deployment


def build_path(path, **parameters):
    texts = {
        name: value if isinstance(value, str) else json.dumps(value) for name, value in parameters.items()
    }
    return f"{path}?{urlencode(texts)}"


def fetch_items(deployment, path, **parameters):
    return get_item_ids(deployment.fetch_body(build_path(path, **parameters)))


def send_events(deployment, kind, events):
    deployment.produce_records(kind, events)
    deployment.wait_for_zero_lag()


@pytest.mark.parametrize("path", LIST_ROUTES)
def test_every_route_takes_filters_pages_and_rules(deployment, path):
    whole = fetch_items(deployment, path, top=100)
    assert len(whole) >= 30
    matches = [item_id for item_id in whole if get_price(item_id) > 5 and get_price(item_id) % 2]
    document = {"price": {"$gt": 5}, "is_odd": True}
    assert sorted(fetch_items(deployment, path, filter=document, top=100)) == sorted(matches)
    assert len(fetch_items(deployment, path, filter=document)) == 10
    assert [id for offset in (0, 10, 20) for id in fetch_items(deployment, path, offset=offset)] == whole[:30]
    assert fetch_items(deployment, path, exclude=whole[:2]) == whole[2:12]
    assert sorted(fetch_items(deployment, path, candidates=whole[5:20])) == sorted(whole[5:20])

    first_only = {"item": whole[0]}
    assert fetch_items(deployment, path, boosts=[{"filter": first_only, "factor": 0}])[0] != whole[0]
    promotions = [{"filter": {"item": whole[-1]}, "slots": 1}]
    entries = deployment.fetch_body(build_path(path, promotions=promotions))["items"]
    assert [entry["item"] for entry in entries if entry.get("promoted")] == [whole[-1]]
    assert fetch_items(deployment, path, diversity=1) != whole[:10]
    assert set(map(get_theme, fetch_items(deployment, path, scenario="toys"))) == {"toys"}


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"filter": {"colour": "red"}}, "colour"),
        ({"filter": {"is_odd": "yes"}}, "'is_odd' is a boolean"),
        ({"filter": "{price: 1}"}, "`filter` must be JSON"),
        ({"filter": '{"$not":' * 5000 + "{}" + "}" * 5000}, ""),
        ({"boosts": [{"filter": {"colour": "red"}, "factor": 2}]}, "colour"),
        ({"boosts": [{"filter": {}, "factor": -1}]}, "factor"),
        ({"promotions": [{"filter": {}, "slots": 6}] * 2}, "slots"),
        ({"offset": 995}, "`offset` + `top`"),
        ({"diversity": 2}, "diversity"),
        ({"candidates": ["a"] * 1001}, "candidates"),
        ({"scenario": "absent"}, "absent"),
        ({"experiment": "absent"}, "absent"),
        ({"experiment": "home"}, "needs a `user`"),
        ({"experiment": "home", "user": USER, "scenario": "toys"}, "leave out `scenario`"),
        ({"hours": 721}, "hours"),
        ({"filters": {}}, "filters"),
    ],
)
def test_an_invalid_request_is_a_400_that_names_its_cause(deployment, parameters, cause):
    response = deployment.send_request(build_path("/v1/trending", **parameters))
    assert response.status == 400
    assert cause in response.body["error"]


def test_candidates_are_ranked_exactly(deployment):
    bought_id = min(deployment.get_purchases(USER))
    variants = [
        {"item": "cup", "title": "cup", "price": 3},
        {"item": "cup-red", "parent": "cup"},
        {"item": "cup-blue", "parent": "cup", "available": False},
    ]
    send_events(deployment, "items", variants)
    send_events(deployment, "purchases", [{"user": USER, "item": "toys-2", "type": "dismiss"}])
    candidates = ["unknown", "toys-1", "toys-2", "toys-3", bought_id, "cup-red", "cup-blue", "toys-1"]
    request = {"user": USER, "candidates": candidates, "exclude": ["toys-3"], "filter": {}}

    def rank_candidates(**fields):
        return get_item_ids(deployment.fetch_body("/v1/recommendations", request | fields))

    wait_until(lambda: "cup-blue" not in rank_candidates())
    ranking = rank_candidates()
    assert (ranking[0], sorted(ranking[1:3]), ranking[3:]) == (bought_id, ["cup-red", "toys-1"], ["unknown"])
    assert rank_candidates(offset=1, top=2) == ranking[1:3]
    assert rank_candidates(filter={"price": {"$gt": 0}}) == ranking[:3]
    assert rank_candidates(candidates=[]) == []
    send_events(deployment, "items", [{"item": "cup", "deleted": True}])


def test_bought_together_finds_the_complement_and_similar_does_not(deployment):
    assert fetch_items(deployment, "/v1/items/books-14/bought-together")[0] == "tea-0"
    assert get_theme(fetch_items(deployment, "/v1/items/books-14/similar")[0]) == "books"
    assert "tea-0" not in fetch_items(deployment, "/v1/items/books-14/bought-together", user="pair0")
    assert deployment.send_request("/v1/items/unknown/bought-together").status == 404


def test_buy_again_has_only_kept_purchases(deployment):
    events = [{"user": "returner", "item": f"tea-{n}", "timestamp": 1_700_000_000} for n in range(4)]
    events += [{"user": "returner", "item": "tea-0", "type": "return"}]
    events += [{"user": "returner", "item": "tea-1", "type": "dismiss"}]
    send_events(deployment, "purchases", [*events, {"user": "returner", "item": "tea-9", "type": "view"}])
    assert sorted(fetch_items(deployment, "/v1/users/returner/buy-again")) == ["tea-2", "tea-3"]
    assert fetch_items(deployment, "/v1/users/unknown/buy-again") == []


def test_trending_counts_distinct_buyers_in_its_window(deployment):
    def fetch_scores(hours):
        body = deployment.fetch_body(f"/v1/trending?top=2&hours={hours}")
        return body["source"], {entry["item"]: entry["score"] for entry in body["items"]}

    assert fetch_scores(1)[0] == "popular"
    assert fetch_scores(72) == ("trending", {"tea-0": 13, "books-14": 12})
    events = [{"user": "bot", "item": "tools-1"}] * 50 + [
        {"user": f"new{n}", "item": "tools-2"} for n in range(3)
    ]
    send_events(deployment, "purchases", [*events, {"user": "new0", "item": "tools-3", "type": "view"}])
    wait_until(lambda: fetch_scores(1) == ("trending", {"tools-2": 3, "tools-1": 1}))
    erasures = [{"user": user, "type": "forget"} for user in ("bot", "new0")]
    send_events(deployment, "purchases", [*erasures, {"user": "new1", "item": "tools-2", "type": "return"}])
    wait_until(lambda: fetch_scores(1) == ("trending", {"tools-2": 1}))


def test_new_arrivals_are_newest_first_or_in_the_users_order(deployment):
    now = int(time.time())
    launches = {"toys": now - 60, "tea": now - 120, "books": now + 10**6}
    arrivals = [
        {"item": f"{theme}-99", "tags": [theme], "categories": [theme], "price": 100, "launches": launch}
        for theme, launch in launches.items()
    ]
    send_events(deployment, "items", arrivals)
    wait_until(lambda: fetch_items(deployment, "/v1/new-arrivals", top=2) == ["toys-99", "tea-99"])
    assert fetch_items(deployment, "/v1/new-arrivals", top=2, user=USER) == ["tea-99", "toys-99"]
    send_events(deployment, "items", [{"item": item["item"], "deleted": True} for item in arrivals])


def test_tags_give_a_new_user_a_personal_list(deployment):
    body = deployment.fetch_body("/v1/users/newcomer/recommendations?tags=Toys&tags=books&tags=unknown")
    assert body["source"] == "personal"
    assert set(map(get_theme, get_item_ids(body))) == {"toys", "books"}
    assert deployment.fetch_body("/v1/users/newcomer/recommendations?tags=unknown")["source"] == "popular"


def test_an_interest_of_several_words_matches_the_items_with_all_of_them(deployment):
    assert fetch_items(deployment, "/v1/users/newcomer/recommendations", tags="number14 toys")[0] == "toys-14"


def test_a_promotion_needs_a_variant_that_also_passes_the_filter(deployment):
    variants = [
        {"item": "mug-a", "parent": "mug", "price": 1},
        {"item": "mug-b", "parent": "mug", "price": 50},
    ]
    send_events(deployment, "items", variants)

    def list_promoted_items(min_price):
        request = {
            "filter": {"price": {"$gte": min_price}},
            "promotions": [{"filter": {"item": "mug-a"}, "slots": 1}],
        }
        entries = deployment.fetch_body("/v1/recommendations", {"user": USER, **request})["items"]
        return [entry["item"] for entry in entries if entry.get("promoted")]

    wait_until(lambda: list_promoted_items(1) == ["mug"])
    assert list_promoted_items(2) == []
    send_events(deployment, "items", [{"item": "mug", "deleted": True}])


def test_a_purchase_repeats_only_after_the_given_days(deployment):
    path = f"/v1/users/{SHOPPER}/recommendations"
    themes = {
        days: set(map(get_theme, fetch_items(deployment, path, top=100, repeat_after_days=days)))
        for days in (30, 50)
    }
    assert themes[30] - themes[50] == {"tools"}
    assert themes[30].isdisjoint({"tea", "toys"})


def test_a_request_overrides_its_scenario(deployment):
    path = f"/v1/users/{USER}/recommendations"
    assert len(fetch_items(deployment, path, scenario="toys")) == 3
    items = fetch_items(deployment, path, scenario="toys", top=5, filter={"categories": "books"})
    assert list(map(get_theme, items)) == ["books"] * 5


def test_a_scenario_with_an_unknown_attribute_matches_nothing_and_is_reported(deployment):
    assert fetch_items(deployment, "/v1/trending", scenario="misspelled") == []
    assert any(
        "misspelled" in text and "colour" in text for text in deployment.fetch_body("/v1/status")["problems"]
    )


def test_published_lists_follow_the_default_scenario_and_only_affected_ones_change(deployment):
    def read_published_items():
        deployment.wait_for_publication()
        records = deployment.read_latest_records("recommendations")
        return {user: get_item_ids(record) for user, record in records.items() if record}

    before = read_published_items()
    item_id = before[USER][0]
    record_count = len(deployment.read_records("recommendations"))
    send_events(deployment, "items", [{"item": item_id, "price": 0}])
    wait_until(lambda: not any(item_id in items for items in read_published_items().values()))
    republished_users = {user for user, _ in deployment.read_records("recommendations")[record_count:]}
    assert republished_users == {user for user, items in before.items() if item_id in items}
    send_events(deployment, "items", [{"item": item_id, "price": get_price(item_id)}])
    wait_until(lambda: read_published_items() == before)
    assert deployment.fetch_body("/v1/status")["model"] == 1


def test_an_experiment_selects_the_scenario_of_a_stable_arm(deployment):
    paths = [f"/v1/users/tea-fan{n}/recommendations?experiment=home" for n in range(0, 80, 4)]
    bodies = list(map(deployment.fetch_body, paths))
    assert {(body["arm"], len(body["items"])) for body in bodies} == {("incumbent", 0), ("ours", 4)}
    assert (
        deployment.fetch_body(f"/v1/items/tea-0/similar?experiment=home&user={USER}")["arm"]
        == bodies[0]["arm"]
    )


def test_an_empty_deployment_gives_empty_lists(make_deployment):
    with make_deployment(roles=("ingest",), repeat_after_days=30) as empty:
        empty.start_worker()
        rules = {"diversity": 1, "tags": ["a b"], "filter": {"price": 1}, "explain": True}
        for path in (path for path in LIST_ROUTES if "/items/" not in path):
            assert fetch_items(empty, path) == fetch_items(empty, path, **rules) == []
            assert fetch_items(empty, path, candidates=["a"]) == ([] if "buy-again" in path else ["a"])
        send_events(empty, "purchases", [{"user": SHOPPER, "item": "milk"}])
        assert fetch_items(empty, f"/v1/users/{SHOPPER}/buy-again") == ["milk"]


def test_the_read_key_gets_no_history_by_any_route_or_scenario(deployment, make_deployment):
    keys = {"api_key": "api", "read_key": "read", "roles": ("ingest",), "name": deployment.settings.name}
    with make_deployment(scenarios=SCENARIOS, **keys) as keyed:
        keyed.start_worker()
        paths = [*LIST_ROUTES, f"{LIST_ROUTES[0]}?scenario=explained", "/v1/experiments"]
        statuses = [
            keyed.send_request(path, headers={"Authorization": "Bearer read"}).status for path in paths
        ]
    assert statuses == [200, 403, 200, 200, 200, 200, 403, 403]


def test_every_request_of_the_manual_succeeds(deployment):
    items = [{"item": name, "title": f"tea {name}", "price": 5} for name in ("teapot", "cups", "kettle")]
    send_events(deployment, "items", items)
    send_events(deployment, "purchases", [{"user": 42, "item": "cups"}])
    commands = re.findall(r"^curl (.*?)\n(?=curl|```)", MANUAL, re.DOTALL | re.MULTILINE)
    assert len(commands) == MANUAL.count("curl ")
    for command in commands:
        address, *flags = (word for word in shlex.split(command) if word != "-G")
        path = address.removeprefix("127.0.0.1:6066")
        if flags[:1] == ["--data-urlencode"]:
            path += "?" + urlencode([tuple(flags[1].split("=", 1))])
        body = deployment.fetch_body(path, flags[1].encode() if flags[:1] == ["-d"] else None)
        deployment.wait_for_zero_lag()
        assert body.get("accepted") or body["items"] or "stores" in path or body["source"] == "external"


def test_recommend_follows_a_scenario(tmp_path):
    for kind, events in (("purchases", make_purchases()), ("items", make_catalogue())):
        (tmp_path / f"{kind}.jsonl").write_text("\n".join(map(json.dumps, events)))
    arguments = [
        "recommend",
        "--purchases",
        "purchases.jsonl",
        "--items",
        "items.jsonl",
        "--out",
        "lists.csv",
    ]
    arguments += ["--model", "relevance", "--sweeps", 9, "--scenario", "toys", "--top", 2]
    result = run_command(*arguments, env=Settings(scenarios=SCENARIOS).environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    rows = list(csv.DictReader((tmp_path / "lists.csv").read_text().splitlines()))
    assert [get_theme(row["item"]) for row in rows] == ["toys"] * 400


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"SCENARIOS": {"default": {"offset": 995}}}, "scenarios.default: `offset` + `top` must be at most"),
        ({"SCENARIOS": {"home": {"filtr": {}}}}, "scenarios.home: Object contains unknown field `filtr`"),
        ({"SCENARIOS": {"home": {"filter": {"price": {"$lt": "5"}}}}}, "scenarios.home: filter: $lt"),
        ({"SCENARIOS": {"home": {"user": "42"}}}, "`user` belongs in a request"),
        ({"EXPERIMENTS": {"test": {"arms": {"a": "external", "b": "absent"}}}}, "no scenario 'absent'"),
    ],
)
def test_an_invalid_scenario_stops_a_worker_at_its_start(settings, variables, cause):
    overrides = {f"HYBRIDREC_{name}": json.dumps(value) for name, value in variables.items()}
    result = run_command("worker", env=settings.environment | overrides)
    assert result.returncode == 1
    assert cause in result.stderr


def test_concurrent_requests_get_the_lists_that_they_get_alone(deployment):
    requests = [
        {"user": f"{theme}-fan{4 * n + index}", "top": top, "exclude": [f"{theme}-{n}"], "explain": n == 0}
        for index, theme in enumerate(THEMES)
        for n in range(4)
        for top in (5, 7)
    ]

    def fetch_list(request, unknown_id):
        body = deployment.fetch_body(
            "/v1/recommendations", request | {"exclude": [*request["exclude"], unknown_id]}
        )
        return body["user"], get_item_ids(body)

    with ThreadPoolExecutor(len(requests)) as pool:
        concurrent_lists = list(pool.map(partial(fetch_list, unknown_id="a"), requests))
    assert concurrent_lists == [fetch_list(request, "b") for request in requests]
    assert [user for user, _ in concurrent_lists] == [request["user"] for request in requests]
