"""The test oracle: compares the store and the output topics with the input, using no code of the product."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache

import msgspec
from xxhash import xxh3_64_digest

from faults.store_reader import SHARD_COUNT, compute_user_shard
from faults.topic_reader import read_committed_records, read_committed_values
from harness import get_item_ids, wait_until

HISTORY_RECORD_BYTES = 20
ITEM_KEY_BYTES = 7  # at the start of each history record
BACKFILL_TIMEOUT_SECONDS = 900
MAX_MISSING_ITEMS = 2  # of the current top ten, in a published list
MAX_LIST_COMPARISONS = 3  # one is discarded if the model changes while it runs


@dataclass
class InputLog:
    """The committed content of the purchases topic. A visitor is only ever merged into one user."""

    item_keys_by_user: dict[str, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    latest_timestamp_ms_by_user: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    buyers: set[str] = field(default_factory=set)  # any other user has only dismissed items
    merges: dict[str, str] = field(default_factory=dict)  # the user that each visitor is merged into
    poison_offsets: set[tuple[int, int]] = field(default_factory=set)  # (partition, offset)

    @property
    def event_count(self):
        return sum(map(len, self.item_keys_by_user.values()))

    def group_senders(self):
        """Return, for each user who should have a list, the ids whose events count for them."""
        groups = defaultdict(list)
        for user in self.item_keys_by_user:
            groups[self.merges.get(user, user)].append(user)
        return groups


class ListHeader(msgspec.Struct):
    """The fields that are decoded from every published list, of which there may be millions."""

    model: int
    timestamp: datetime


@cache
def compute_item_key(item):
    return xxh3_64_digest(str(item).encode())[:ITEM_KEY_BYTES]


def drain_cluster(cluster):
    """Stop the traffic, wait until the workers have read all of it, and return the InputLog."""
    cluster.stop_traffic()
    input_log = InputLog()
    latest_timestamps = input_log.latest_timestamp_ms_by_user
    for record in read_committed_records(cluster.deployment, "purchases"):
        try:
            event = json.loads(record.value())
            user = str(event["user"])
            is_merge = event.get("type") == "merge"
            target = str(event["into" if is_merge else "item"])
        except ValueError, KeyError, TypeError, RecursionError:
            input_log.poison_offsets.add((record.partition(), record.offset()))
            continue
        if is_merge:
            input_log.merges[user] = target
            continue
        input_log.item_keys_by_user[user].append(compute_item_key(target))
        if event.get("type") != "dismiss":
            input_log.buyers.add(user)
        _, timestamp_ms = record.timestamp()
        latest_timestamps[user] = max(latest_timestamps[user], timestamp_ms)
    cluster.deployment.wait_for_zero_lag()
    return input_log


def count_ingest_errors(cluster, input_log):
    """Return, by name, the count of each kind of difference between the input and what was ingested."""
    accepted_keys_by_user = defaultdict(list)
    for purchase in cluster.kafka_faults.accepted_purchases:
        accepted_keys_by_user[purchase["user"]].append(compute_item_key(purchase["item"]))
    # What a worker has accepted over HTTP must count once, whatever that worker wrote to Kafka.
    expected_keys_by_user = input_log.item_keys_by_user | accepted_keys_by_user

    lost_count = 0
    duplicate_count = 0
    for user, history in _read_histories(cluster.store, expected_keys_by_user):
        record_starts = range(0, len(history), HISTORY_RECORD_BYTES)
        actual = Counter(history[start : start + ITEM_KEY_BYTES] for start in record_starts)
        expected = Counter(expected_keys_by_user[user])
        lost_count += (expected - actual).total()
        duplicate_count += (actual - expected).total()
    dead_letters = read_committed_values(cluster.deployment, "dead-letters")
    dead_letter_offsets = {(record["partition"], record["offset"]) for record in dead_letters}
    status = cluster.deployment.wait_for_zero_lag()
    return {
        "lost events": lost_count,
        "duplicate events": duplicate_count,
        "purchase total error": abs(status["purchases"] - input_log.event_count),
        "dead-letter total error": abs(status["dead_letters"] - len(input_log.poison_offsets)),
        "wrong dead letters": len(dead_letter_offsets ^ input_log.poison_offsets),
    }


def read_published_versions(deployment):
    """Return the version of every model that was published."""
    return {record["model"] for record in read_committed_values(deployment, "models") if record["published"]}


def count_list_errors(cluster, input_log):
    """Wait for the final model's backfill, and return by name the count of each kind of wrong list.

    Together with `count_ingest_errors`, it reads every output partition to its end, or raises.
    """
    deployment = cluster.deployment
    for _ in range(MAX_LIST_COMPARISONS):
        model_version = wait_until(
            lambda: _find_final_version(deployment, input_log.event_count), BACKFILL_TIMEOUT_SECONDS
        )
        error_counts = _compare_lists(deployment, input_log, model_version)
        if deployment.wait_for_zero_lag()["model"] == model_version:
            read_committed_values(deployment, "cold-start")
            return error_counts
        print("The model changed while the lists were read, so this result is discarded:", error_counts)
    raise AssertionError("new models are still published, though no event has arrived")


def _read_histories(store, users):
    """Yield each of `users` with their packed history."""
    for shard in range(SHARD_COUNT):
        shard_users = [user for user in users if compute_user_shard(user) == shard]
        with store.connect_to_shard(shard) as client:
            for user in shard_users:
                yield user, client.get(store.build_key(shard, f"history:{user}")) or b""


def _find_final_version(deployment, event_count):
    """Return the version of the model in use if it has all `event_count` events, and no list is pending."""
    status = deployment.wait_for_zero_lag()
    response = deployment.send_request("/v1/models")
    if response.status != 200 or status["pending_lists"]:
        return None
    latest_model = response.body["kept"][-1]
    is_final = latest_model["purchases"] == event_count and latest_model["model"] == status["model"]
    return status["model"] if is_final else None


def _compare_lists(deployment, input_log, model_version):
    """Count each kind of wrong list on the topic, given that `model_version` is in use."""
    decode_header = msgspec.json.Decoder(ListHeader).decode
    latest_values = {}
    latest_times = {}
    served_versions = set()
    reordered_count = 0
    for record in read_committed_records(deployment, "recommendations"):
        user = record.key().decode()
        latest_values[user] = record.value()
        if record.value():
            header = decode_header(record.value())
            served_versions.add(header.model)
            reordered_count += header.timestamp < latest_times.get(user, header.timestamp)
            latest_times[user] = header.timestamp
    served_versions.discard(0)  # popular lists, before the first model

    stale_users = []
    divergent_users = []
    for user, senders in input_log.group_senders().items():
        event_timestamp_ms = max(input_log.latest_timestamp_ms_by_user[sender] for sender in senders)
        if not latest_values.get(user):
            stale_users.append(user)
            continue
        published_items = get_item_ids(json.loads(latest_values[user]))
        excluded_keys = {key for sender in senders for key in input_log.item_keys_by_user[sender]}
        has_excluded_item = not excluded_keys.isdisjoint(map(compute_item_key, published_items))
        if has_excluded_item or latest_times[user].timestamp() * 1000 < event_timestamp_ms:
            stale_users.append(user)
        if input_log.buyers.isdisjoint(senders):
            continue
        # A merged user is requested by their visitor's id.
        current_items = _fetch_current_items(deployment, max(senders), model_version)
        if len(set(current_items) - set(published_items)) > MAX_MISSING_ITEMS:
            divergent_users.append(user)
    if stale_users or divergent_users:
        print("Users with stale lists:", stale_users[:100], "and with divergent ones:", divergent_users[:100])
    return {
        "stale lists": len(stale_users),
        "divergent lists": len(divergent_users),
        "lists of merged visitors": sum(bool(latest_values.get(visitor)) for visitor in input_log.merges),
        "user total error": abs(deployment.wait_for_zero_lag()["users"] - len(input_log.group_senders())),
        "lists that replaced a newer one": reordered_count,
        "unpublished models served": len(served_versions - read_published_versions(deployment)),
    }


def _fetch_current_items(deployment, user, model_version):
    """Return the items that HTTP recommends to `user`, once it serves `model_version` from their history."""

    def fetch_personal_list():
        response = deployment.send_request(f"/v1/users/{user}/recommendations")
        is_personal = response.status == 200 and response.body["source"] == "personal"
        return response.body if is_personal and response.body["model"] >= model_version else None

    return get_item_ids(wait_until(fetch_personal_list))
