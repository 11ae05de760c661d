"""End-to-end latency from a produced event to its consumed output, by a client the product does not use."""

import json
import random
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import confluent_kafka
import numpy as np
import polars as pl

from hybridrec import Client, Settings

PURCHASES_PER_SECOND = 1000
PURCHASES_PER_PROBE = 20
PROBE_USER_COUNT = 300
ITEM_SAMPLE_SIZE = 500_000
PROBE_TIMEOUT_SECONDS = 60  # after the last purchase
COLD_START_TIMEOUT_SECONDS = 300
NEW_ITEM_INTERVAL_SECONDS = 0.05
ECHO_KEY = b"echo"  # marks a record that measures a round trip through Kafka alone


class Latencies(NamedTuple):
    """Latencies in seconds: through hybridrec, and through Kafka alone during the same run."""

    end_to_end: list[float]
    kafka_round_trips: list[float]

    def format_summary(self) -> str:
        """Return the end-to-end p99 and median and Kafka's p99, in milliseconds, as text."""
        median_ms, p99_ms = np.quantile(self.end_to_end, [0.5, 0.99], method="higher") * 1000
        kafka_p99_ms = np.quantile(self.kafka_round_trips, 0.99) * 1000
        return f"{p99_ms:,.0f} ms (median {median_ms:,.0f}; Kafka alone, p99 {kafka_p99_ms:,.0f})"


class Probe(NamedTuple):
    """A purchase of `item` whose list update is awaited."""

    item: str
    send_time: float


class ProbeClient:
    """A producer of input events, and a consumer of the new records on the topic of `output_kind`."""

    def __init__(self, settings: Settings, output_kind: str) -> None:
        self.round_trip_seconds: list[float] = []
        self._settings = settings
        config = {"bootstrap.servers": settings.kafka, "log_level": 0}
        self._producer = confluent_kafka.Producer(config | {"linger.ms": 0, "enable.idempotence": True})
        self._consumer = confluent_kafka.Consumer(config | {"group.id": "traffic", "fetch.wait.max.ms": 100})
        partitions = [
            confluent_kafka.TopicPartition(topic, index)
            for topic in (settings.topic(output_kind), settings.topic("models"))
            for index in self._consumer.list_topics(topic).topics[topic].partitions
        ]
        for partition in partitions:
            _, partition.offset = self._consumer.get_watermark_offsets(partition)
        self._consumer.assign(partitions)

    def send_event(self, kind: str, **fields: object) -> None:
        """Produce one event to the input topic of `kind`."""
        self._producer.produce(self._settings.topic(kind), json.dumps(fields))

    def send_echo(self) -> None:
        """Produce a record that holds the current time, on a topic that no worker reads."""
        self._producer.produce(self._settings.topic("models"), str(time.perf_counter()), ECHO_KEY)

    def poll_records(self, timeout_seconds: float) -> Iterator[tuple[str, bytes]]:
        """Yield the key and value of each available output record, after at most `timeout_seconds`.

        An echo record is not yielded: its latency is appended to `round_trip_seconds`.
        """
        self._producer.poll(0)  # drains the delivery reports, which would fill the producer's queue
        record = self._consumer.poll(timeout_seconds)
        while record is not None:
            if record.key() == ECHO_KEY:
                self.round_trip_seconds.append(time.perf_counter() - float(record.value()))
            elif not record.error() and record.key():
                yield record.key().decode(), record.value()
            record = self._consumer.poll(0)

    def close(self) -> None:
        """Flush the producer and close the consumer."""
        self._producer.flush(10)
        self._consumer.close()


def compute_mean_basket_size(purchases: pl.DataFrame) -> int:
    """Return the mean number of `purchases` that share a user and a timestamp, rounded."""
    return round(len(purchases) / purchases.n_unique(["user", "timestamp"]))


def measure_list_latencies(
    settings: Settings, purchases: pl.DataFrame, *, duration_seconds: float, basket_size: int
) -> Latencies:
    """Produce PURCHASES_PER_SECOND for `duration_seconds`, and measure the time from a purchase to its list.

    Users and items are drawn from `purchases`, and each user buys `basket_size` items in a row. One purchase
    in PURCHASES_PER_PROBE is a probe: its user buys the first item of their list, and its latency ends when a
    list without that item arrives. A probe that times out has an infinite latency.
    """
    rng = random.Random(0)
    items = purchases["item"].head(ITEM_SAMPLE_SIZE).to_list()
    users = purchases["user"].unique().sort().shuffle(0).to_list()
    background_users = users[PROBE_USER_COUNT:]
    with Client(settings) as client:
        next_probes = deque((user, client.recommend(user).items[0].item) for user in users[:PROBE_USER_COUNT])
    pending_probes: dict[str, Probe] = {}
    latencies = []
    basket_user = ""
    sent_count = 0
    with closing(ProbeClient(settings, "recommendations")) as probe_client:
        start_time = time.perf_counter()
        while True:
            elapsed_seconds = time.perf_counter() - start_time
            grace_seconds = PROBE_TIMEOUT_SECONDS if pending_probes else 0
            if elapsed_seconds >= duration_seconds + grace_seconds:
                break
            while sent_count < min(elapsed_seconds, duration_seconds) * PURCHASES_PER_SECOND:
                if sent_count % basket_size == 0:
                    basket_user = rng.choice(background_users)
                user = basket_user
                item = rng.choice(items)
                sent_count += 1
                if sent_count % PURCHASES_PER_PROBE == 0 and next_probes:
                    user, item = next_probes.popleft()
                    pending_probes[user] = Probe(item, time.perf_counter())
                    probe_client.send_echo()
                probe_client.send_event("purchases", user=user, item=item)
            for user, value in probe_client.poll_records(timeout_seconds=0.004):
                if user not in pending_probes:
                    continue
                recommended_items = [entry["item"] for entry in json.loads(value)["items"]]
                if pending_probes[user].item not in recommended_items:
                    latencies.append(time.perf_counter() - pending_probes.pop(user).send_time)
                    next_probes.append((user, recommended_items[0]))
        latencies += [np.inf] * len(pending_probes)
        return Latencies(latencies, probe_client.round_trip_seconds)


def measure_cold_start_latencies(settings: Settings, tags: pl.DataFrame, item_count: int) -> Latencies:
    """Measure the time from a new item's first tags to its cold-start record, for `item_count` items in turn.

    Each new item copies the tags of a random item in `tags`.

    Raises:
        TimeoutError: A record does not arrive within COLD_START_TIMEOUT_SECONDS.
    """
    tags_by_item = tags.group_by("item", maintain_order=True).agg("tag")
    latencies = []
    with closing(ProbeClient(settings, "cold-start")) as probe_client:
        for item_tags in tags_by_item["tag"].sample(item_count, seed=0).to_list():
            time.sleep(NEW_ITEM_INTERVAL_SECONDS)
            item = uuid.uuid4().hex
            start_time = time.perf_counter()
            probe_client.send_echo()
            probe_client.send_event("tags", item=item, tags=item_tags)
            while item not in dict(probe_client.poll_records(timeout_seconds=0.1)):
                if time.perf_counter() > start_time + COLD_START_TIMEOUT_SECONDS:
                    raise TimeoutError(f"no cold-start record for the item {item}")
            latencies.append(time.perf_counter() - start_time)
        return Latencies(latencies, probe_client.round_trip_seconds)
