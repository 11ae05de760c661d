"""The online hit rate, health probes and logs."""

import json
import random
import time
from collections import Counter
from datetime import datetime

import pytest

from harness import get_item_ids, make_kafka_address, make_redis_url, wait_until
from synthetic import get_theme, make_purchases


def read_hit_counts(deployment):
    """Wait until the publisher has processed every event, and return the totals of /v1/outcome."""

    def is_publisher_idle():
        sample = deployment.fetch_body("/v1/overview")["samples"][-1]
        if sample["owed"] != 0 or sample["lag"] != 0:
            return False
        states = deployment.read_shard_states().values()
        return all(state.get(b"served") == state.get(b"users_changed") for state in states)

    deployment.wait_for_zero_lag()
    wait_until(is_publisher_idle)
    days = deployment.fetch_body("/v1/outcome")["days"]
    return Counter({name: sum(day[name] for day in days) for name in ("judged", "hits", "popular_hits")})


def produce_live_events(deployment, users):
    """Produce and return 600 views and purchases by `users`, fast enough that some race their lists."""
    rng = random.Random(0)
    producer = deployment.create_producer({"linger.ms": 0})
    events = []
    for _ in range(600):
        user = rng.choice(users)
        theme = rng.choice([get_theme(user), "tea"])
        event = {
            "user": user,
            "item": f"{theme}-{rng.randrange(15)}",
            "type": rng.choice(["view", "purchase"]),
            "timestamp": time.time_ns() // 10**6,
        }
        producer.produce(deployment.settings.topic("purchases"), json.dumps(event), partition=0)
        events.append(event)
        time.sleep(0.003)
    producer.flush()
    return events


def find_list_before(list_records, event):
    """Return the item ids of the last list that was published for the event's user before the event."""
    earlier_records = [
        record
        for record in list_records
        if record["user"] == event["user"]
        and int(datetime.fromisoformat(record["timestamp"]).timestamp() * 1000) < event["timestamp"]
    ]
    return get_item_ids(earlier_records[-1])


def compute_hit_counts(history, events, list_records, popular_items):
    """Return the totals. A first purchase is a hit if it was listed before the user's first event on it."""
    counts = Counter()
    bought_pairs = {(row["user"], row["item"]) for row in history}
    hits_by_pair = {}
    for event in events:
        user = event["user"]
        item = event["item"]
        if (user, item) in bought_pairs:
            continue
        if (user, item) not in hits_by_pair:
            popular_list = [other for other in popular_items if (user, other) not in bought_pairs][:10]
            hits_by_pair[user, item] = {
                "hits": item in find_list_before(list_records, event),
                "popular_hits": item in popular_list,
            }
        if event["type"] == "purchase":
            bought_pairs.add((user, item))
            counts.update(judged=1, **hits_by_pair[user, item])
    return counts


def test_online_hit_rate_equals_a_reference_computed_from_the_topics(make_deployment):
    history = make_purchases()
    with make_deployment(train_every=3600) as deployment:
        deployment.start_with_model()
        popular_items = deployment.get_recommended_items("unknown", "top=60")
        events = produce_live_events(deployment, [row["user"] for row in history[:40]])
        actual_counts = read_hit_counts(deployment)
        list_records = deployment.read_values("recommendations")
        assert actual_counts == compute_hit_counts(history, events, list_records, popular_items)
        assert actual_counts["hits"] > actual_counts["popular_hits"] > 0

        # A late purchase is not evaluated: the list that contains the item was computed after it.
        user = history[-1]["user"]
        late_purchase = {
            "user": user,
            "item": deployment.get_recommended_items(user)[0],
            "timestamp": history[-1]["timestamp"] + 1,
        }
        deployment.produce_records("purchases", [late_purchase])
        assert read_hit_counts(deployment) == actual_counts


@pytest.mark.popular_fallback
def test_blocked_agent_fails_the_liveness_probe_while_lists_are_still_served(make_deployment):
    with make_deployment(stuck_after=4, roles="serve", redis=make_redis_url()) as deployment:
        deployment.start_dedicated_redis()
        deployment.start_worker()
        wait_until(
            lambda: all(deployment.send_request(path).status == 200 for path in ("/readyz", "/healthz"))
        )
        deployment.redis.client_pause(9000)
        assert deployment.fetch_body("/v1/users/a/recommendations")["source"] == "popular"
        wait_until(lambda: deployment.send_request("/healthz") == (503, {"error": "stuck: follow, serve"}))
        wait_until(lambda: deployment.send_request("/healthz").status == 200)


def test_worker_without_servers_is_live_but_not_ready_and_logs_json(make_deployment):
    addresses = {"kafka": make_kafka_address(), "redis": make_redis_url()}
    with make_deployment(**addresses, stuck_after=4, log_json=True) as deployment:
        worker = deployment.start_worker()
        time.sleep(6)  # longer than `stuck_after`
        assert deployment.send_request("/healthz").status == 200
        assert deployment.send_request("/readyz").status == 503
        assert 'hybridrec_reachable{server="kafka"} 0.0' in deployment.fetch_body("/metrics")
        worker.child.terminate()
        assert worker.child.wait() == 0
    levels = [json.loads(line)["level"] for line in deployment.read_log().splitlines()]
    assert levels.count("warning") == 2
