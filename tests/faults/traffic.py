"""A steady, seeded stream of purchases, dismissals and merges for the fault-injection cluster."""

import itertools
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import KafkaException

from faults.store_reader import LARGE_SHARD, compute_user_shard
from harness import TIMEOUT_SECONDS

BATCHES_PER_SECOND = 5  # of each of the two producers
MAX_BATCH_BYTES = 8000
MIN_BATCH_INTERVAL_SECONDS = 0.02  # while a producer catches up after an outage
ABORTED_SHARE = 0.25  # of transactions
TRANSACTION_TIMEOUT_SECONDS = 10
SEGMENT_COUNT = 8  # of users; each segment buys from its range of items
ITEMS_PER_SEGMENT = 500
LARGE_SHARD_SHARE = 0.2  # of purchases
# The other purchases are by a sliding window of users. Every fault therefore overlaps some users' last
# events, and no later event repairs a list that it leaves stale.
WINDOW_USER_COUNT = 300
EVENTS_PER_WINDOW_STEP = 150  # of each producer
# Every so many users of the window also shop as a visitor, whom a few of their events merge into them.
VISITOR_STRIDE = 10
VISITOR_EVENT_SHARE = 0.5  # of such a user's events
MERGE_SHARE = 0.2  # of a visitor's events
DISMISSAL_SHARE = 0.03  # of the window's events with an item
PRODUCER_CONFIG = {
    "enable.idempotence": True,
    "batch.size": MAX_BATCH_BYTES,
    "queue.buffering.max.messages": 10**7,
    "reconnect.backoff.max.ms": 1000,
    "topic.metadata.refresh.interval.ms": 2000,
}


class TrafficGenerator:
    """Produces purchases without keys, from a plain and a transactional producer, until it is stopped."""

    def __init__(self, deployment, *, seed, large_shard_user_count, events_per_second):
        """`large_shard_user_count` users of LARGE_SHARD each make a purchase first, and more later."""
        self._deployment = deployment
        self._topic = deployment.settings.topic("purchases")
        self._seed = seed
        self._batch_event_count = events_per_second // (2 * BATCHES_PER_SECOND)
        candidates = (user for user in itertools.count(10**9) if compute_user_shard(str(user)) == LARGE_SHARD)
        self._large_shard_users = list(itertools.islice(candidates, large_shard_user_count))
        self._sent_counts = Counter()  # by producer, each of which has a thread
        self._stop_event = threading.Event()
        self._executor = ThreadPoolExecutor()
        self._futures = []

    def __enter__(self):
        rng = random.Random(self._seed)
        values = [json.dumps(_make_purchase(user, rng)) for user in self._large_shard_users]
        self._deployment.produce_records("purchases", values, PRODUCER_CONFIG)
        self._futures = [
            self._executor.submit(self._produce_batches),
            self._executor.submit(self._run_transactions),
        ]
        return self

    def __exit__(self, *_):
        self.stop_producing()

    @property
    def sent_count(self):
        """The purchases sent so far, without those in aborted or failed transactions."""
        return self._sent_counts["plain"] + self._sent_counts["transactional"]

    def stop_producing(self):
        """Stop, and wait until the purchases so far are delivered. Raise any error of a producer's thread."""
        self._stop_event.set()
        self._executor.shutdown()
        for future in self._futures:
            future.result()

    def _produce_batches(self):
        producer = self._deployment.create_producer(PRODUCER_CONFIG)
        for values in self._generate_batches("plain"):
            for value in values:
                producer.produce(self._topic, value)
            producer.poll(0)
            self._sent_counts["plain"] += len(values)
        assert producer.flush(TIMEOUT_SECONDS) == 0

    def _run_transactions(self):
        """Write each batch in a transaction, and then commit or abort it."""
        rng = random.Random(self._seed)
        producer = None
        for values in self._generate_batches("transactional"):
            try:
                producer = producer or self._create_transactional_producer()
                producer.begin_transaction()
                for value in values:
                    producer.produce(self._topic, value)
                producer.flush(TRANSACTION_TIMEOUT_SECONDS)
                if rng.random() < ABORTED_SHARE:
                    producer.abort_transaction(TRANSACTION_TIMEOUT_SECONDS)
                else:
                    producer.commit_transaction(TRANSACTION_TIMEOUT_SECONDS)
                    self._sent_counts["transactional"] += len(values)
            except KafkaException:
                producer = None  # the oracle reads the batch's outcome from Kafka

    def _create_transactional_producer(self):
        config = {
            "transactional.id": self._topic,
            "transaction.timeout.ms": 1000 * TRANSACTION_TIMEOUT_SECONDS,
        }
        producer = self._deployment.create_producer(PRODUCER_CONFIG | config)
        producer.init_transactions(TRANSACTION_TIMEOUT_SECONDS)
        return producer

    def _generate_batches(self, producer_name):
        """Yield lists of JSON events, at the pace of what `producer_name` has sent, until stopped."""
        rng = random.Random(f"{self._seed} {producer_name}")
        events_per_second = self._batch_event_count * BATCHES_PER_SECOND
        start_time = time.monotonic()
        while True:
            sent_count = self._sent_counts[producer_name]
            delay_seconds = start_time + sent_count / events_per_second - time.monotonic()
            if self._stop_event.wait(max(delay_seconds, MIN_BATCH_INTERVAL_SECONDS)):
                return
            window_start = int((time.monotonic() - start_time) * events_per_second) // EVENTS_PER_WINDOW_STEP
            yield [json.dumps(self._make_event(window_start, rng)) for _ in range(self._batch_event_count)]

    def _make_event(self, window_start, rng):
        if rng.random() < LARGE_SHARD_SHARE:
            return _make_purchase(rng.choice(self._large_shard_users), rng)
        user = window_start + rng.randrange(WINDOW_USER_COUNT)
        event = _make_purchase(user, rng)
        if rng.random() < DISMISSAL_SHARE:
            event["type"] = "dismiss"
        if user % VISITOR_STRIDE or rng.random() >= VISITOR_EVENT_SHARE:
            return event
        if rng.random() < MERGE_SHARE:
            return {"user": f"visitor-{user}", "type": "merge", "into": user}
        return event | {"user": f"visitor-{user}"}


def _make_purchase(user, rng):
    """Return a purchase by the integer `user`, skewed toward the first items of their segment."""
    first_item = user % SEGMENT_COUNT * ITEMS_PER_SEGMENT
    return {"user": user, "item": first_item + int(ITEMS_PER_SEGMENT * rng.random() ** 2)}
