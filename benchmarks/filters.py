"""The latency of uncached lists over HTTP: plain, with a filter on three attributes, and of candidates."""

import http.client
import json
import random
from collections import defaultdict
from contextlib import closing
from statistics import median

import data
import local
from hybridrec import Client

ROUND_COUNT = 200
STORE_COUNT = 10
CANDIDATE_COUNT = 1000


def build_attribute_updates(item_ids: list[str], rng: random.Random) -> list[dict[str, object]]:
    """Return an update with a random price, stores and flag for each of `item_ids`."""
    stores = [f"store{number}" for number in range(STORE_COUNT)]
    return [
        {
            "item": item_id,
            "price": round(rng.uniform(1, 50), 2),
            "attributes": {"stores": rng.sample(stores, STORE_COUNT // 2), "is_organic": rng.random() < 0.5},
        }
        for item_id in item_ids
    ]


def build_requests(item_ids: list[str], rng: random.Random) -> dict[str, dict[str, object]]:
    """Return the fields of one request of each kind. No two calls give the same request."""
    store = f"store{rng.randrange(STORE_COUNT)}"
    max_price = rng.uniform(10, 50)
    return {
        "plain": {"exclude": [str(max_price)]},
        "a narrow filter": {"filter": {"price": {"$lt": max_price}, "stores": store, "is_organic": True}},
        "a broad filter": {
            "filter": {"price": {"$lt": max_price + 30}, "stores": {"$ne": "x"}, "is_organic": {"$ne": False}}
        },
        f"{CANDIDATE_COUNT:,} candidates": {"candidates": rng.sample(item_ids, CANDIDATE_COUNT)},
    }


def send_request(connection: http.client.HTTPConnection, body: str) -> None:
    """POST `body` as a request for a list, and read the response."""
    connection.request("POST", "/v1/recommendations", body)
    response = connection.getresponse()
    text = response.read()
    assert response.status == 200, text


def main() -> None:
    directory = data.create_parser(__doc__).parse_args().directory
    purchases = data.read_table(directory, "purchases")
    users = purchases["user"].unique().sort().to_list()
    item_ids = purchases["item"].unique().sort().to_list()
    rng = random.Random(0)
    latencies = defaultdict(list)
    with local.run_deployment(directory, train_every=86_400) as deployment:
        with Client(deployment.settings) as client:
            client.send("items", build_attribute_updates(item_ids, rng))
        connection = http.client.HTTPConnection(local.LOOPBACK, deployment.settings.http_port)
        deployment.ingest_backlog()
        # Without the `serve` role, no publishing competes with the requests.
        with deployment.start_worker(roles=("train",)) as worker, closing(connection):
            deployment.wait_until_ready(worker)
            with Client(deployment.settings) as client:
                local.wait_until(lambda: client.status().model)
            for _ in range(ROUND_COUNT):
                for name, fields in build_requests(item_ids, rng).items():
                    body = json.dumps({"user": rng.choice(users), **fields})
                    latencies[name].append(data.measure_seconds(send_request, connection, body))
    data.print_header("request", "median, ms", "× plain")
    for name, seconds in latencies.items():
        data.print_row(name, median(seconds) * 1000, median(seconds) / median(latencies["plain"]))


if __name__ == "__main__":
    main()
