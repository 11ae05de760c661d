"""Drives a deployment through its public interfaces, with a Kafka client that the product does not use."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import quote

import confluent_kafka
import redis
from confluent_kafka.admin import AdminClient, NewTopic

import synthetic
from fork_server import ForkedWorker, run_forked_command
from hybridrec.local import servers, stack
from hybridrec.local.process import Process, find_free_port

LOOPBACK = "127.0.0.1"
TIMEOUT_SECONDS = 120  # long enough for a first run, which compiles the kernels
POLL_INTERVAL_SECONDS = 0.05  # at first
MAX_POLL_INTERVAL_SECONDS = 0.25
POLL_BACKOFF_FACTOR = 1.1  # one request for the status costs a worker and Kafka 17 ms of CPU
CLUSTER_NODE_COUNT = 3
CLUSTER_SLOT_COUNT = 16_384


class Response(NamedTuple):
    status: int
    body: Any  # decoded if it is JSON, and otherwise text


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition`, and return its first true result. Fail the test after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    interval_seconds = POLL_INTERVAL_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(interval_seconds)
        interval_seconds = min(interval_seconds * POLL_BACKOFF_FACTOR, MAX_POLL_INTERVAL_SECONDS)
    return result


def get_item_ids(recommendations):
    """Return the item ids of a list record or response, in rank order."""
    return [entry["item"] for entry in recommendations["items"]]


def make_kafka_address():
    """Return a `kafka` setting with a free loopback port."""
    return f"{LOOPBACK}:{find_free_port()}"


def make_redis_url():
    """Return a `redis` setting with a free loopback port."""
    return f"redis://{LOOPBACK}:{find_free_port()}"


def is_serving_http(port):
    """Return whether a loopback `port` responds to an HTTP request, rather than refusing or resetting it."""
    with closing(HTTPConnection(LOOPBACK, port, timeout=TIMEOUT_SECONDS)) as connection:
        try:
            connection.request("GET", "/healthz")
            connection.getresponse().read()
        except ConnectionError:
            return False
    return True


def run_command(*arguments, env=None, **options):
    """Run `hybridrec` with `arguments` and the extra variables in `env`, and return the CompletedProcess.

    `options` are further arguments of `subprocess.run`.
    """
    return subprocess.run(
        [sys.executable, "-m", "hybridrec", *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT_SECONDS,
        check=False,
        **options,
    )


@contextmanager
def run_redis_cluster(data_directory):
    """Run a Redis Cluster with its data in `data_directory`, and yield the URL of one node."""
    ports = [find_free_port() for _ in range(CLUSTER_NODE_COUNT)]
    bus_ports = [find_free_port() for _ in range(CLUSTER_NODE_COUNT)]
    nodes = [redis.Redis(LOOPBACK, port) for port in ports]
    with ExitStack() as processes:
        for index, (node, port, bus_port) in enumerate(zip(nodes, ports, bus_ports, strict=True)):
            arguments = ["--cluster-enabled", "yes", "--cluster-port", bus_port]
            process = servers.start_redis(data_directory / f"node{index}", LOOPBACK, port, arguments)
            processes.enter_context(process).wait_for_port(LOOPBACK, port)
            first_slot = index * CLUSTER_SLOT_COUNT // CLUSTER_NODE_COUNT
            last_slot = (index + 1) * CLUSTER_SLOT_COUNT // CLUSTER_NODE_COUNT - 1
            node.execute_command("CLUSTER ADDSLOTSRANGE", first_slot, last_slot)
            node.execute_command("CLUSTER MEET", LOOPBACK, ports[0], bus_ports[0])
        wait_until(
            lambda: all(node.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in nodes)
        )
        yield f"redis://{LOOPBACK}:{ports[0]}"


class Deployment(ExitStack):
    """The workers, topics and Redis keys under one `name` setting.

    On exit it stops every process that it started, and fails the test if a worker logged a traceback.
    """

    def __init__(self, settings, directory):
        super().__init__()
        self.settings = settings
        self.directory = directory
        self.log_path = directory / "worker.log"
        self.workers = []
        self._consumers = {}
        self._records = defaultdict(list)

    def __exit__(self, *exception_info):
        super().__exit__(*exception_info)
        log = self.read_log()
        print(log)
        assert "Traceback" not in log

    @cached_property
    def redis(self):
        """A client of the one Redis that the `redis` setting names."""
        return redis.Redis.from_url(self.settings.redis.get_secret_value())

    def read_log(self):
        """Return what all workers have logged so far."""
        return self.log_path.read_text() if self.log_path.exists() else ""

    def update_settings(self, **overrides):
        """Change the settings of later workers, commands and requests. `overrides` are not validated."""
        self.settings = self.settings.model_copy(update=overrides)

    def start_worker(self, **overrides):
        """Start a worker with `overrides` on the settings, and return its Process once it serves HTTP."""
        settings = self.settings.model_copy(update=overrides)
        process = self.enter_context(self._spawn_worker(settings))
        process.wait_for_port(LOOPBACK, settings.http_port)
        while not is_serving_http(settings.http_port):  # the port was still an earlier process's
            process.wait_for_port(LOOPBACK, settings.http_port)
        self.workers.append(process)
        return process

    def start_dedicated_redis(self):
        """Start a Redis at the address in the settings, for a test that would disturb the shared one."""
        port = int(self.settings.redis_address.split(":")[1])
        process = self.enter_context(servers.start_redis(self.directory / "redis", LOOPBACK, port))
        process.wait_for_port(LOOPBACK, port)
        return process

    def start_dask(self, worker_count):
        """Start a Dask cluster on loopback. Return the scheduler's address and the workers' Processes."""
        port = find_free_port()
        address = f"tcp://{LOOPBACK}:{port}"
        log_path = self.directory / "dask.log"
        dask = [sys.executable, "-m", "dask"]
        bind_flags = ["--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        scheduler = Process("Dask scheduler", [*dask, "scheduler", *bind_flags, "--port", port], log_path)
        self.enter_context(scheduler).wait_for_port(LOOPBACK, port)
        command = [*dask, "worker", address, *bind_flags, "--no-nanny", "--nthreads", 1]
        command += ["--memory-limit", 0, "--local-directory", self.directory]
        workers = [self.enter_context(Process("Dask worker", command, log_path)) for _ in range(worker_count)]
        wait_until(lambda: log_path.read_text().count("Registered to") == worker_count)
        return address, workers

    def start_with_model(self):
        """Start a worker, send the synthetic data set, and wait until every user has a personal list.

        The data set has 60 items, 200 users and 1,200 purchases. Returns this deployment.
        """
        purchases = synthetic.make_purchases()
        user_count = len({purchase["user"] for purchase in purchases})

        def count_personal_lists():
            lists = self.read_latest_records("recommendations").values()
            return sum(record["source"] == "personal" for record in lists)

        self.start_worker()
        self.produce_records("items", synthetic.make_catalogue())
        self.wait_for_zero_lag()
        self.produce_batch("purchases", purchases)
        wait_until(lambda: count_personal_lists() == user_count)  # far cheaper to poll than the status
        wait_until(lambda: self.wait_for_zero_lag()["model"])
        wait_until(lambda: self.read_records("models"))  # the record may be written after the lists
        return self

    def run_command(self, *arguments):
        """Run `hybridrec` with `arguments` and this deployment's settings. Return the CompletedProcess."""
        return run_command(*arguments, env=self.settings.environment)

    def create_producer(self, config=None):
        """Return a Kafka producer, with the librdkafka properties in `config`."""
        return confluent_kafka.Producer(self._build_kafka_config(config))

    def create_consumer(self, config=None):
        """Return a Kafka consumer that commits no offsets. The caller closes it."""
        defaults = {"group.id": uuid.uuid4().hex, "enable.auto.commit": False}
        return confluent_kafka.Consumer(self._build_kafka_config(defaults | (config or {})))

    def create_admin(self):
        """Return a Kafka admin client. Its futures complete only while a reference to it is held."""
        return AdminClient(self._build_kafka_config())

    def create_topic(self, topic, partition_count=1):
        """Create the topic with the full name `topic`."""
        admin = self.create_admin()
        admin.create_topics([NewTopic(topic, partition_count)])[topic].result()

    def produce_records(self, topic, values, config=None, **options):
        """Write `values` (dictionaries as JSON, others as they are), and wait for their acknowledgement.

        Args:
            topic: `purchases`, `tags`, `items`, or the full name of any other topic.
            config: The producer's librdkafka properties.
            options: Further arguments of `Producer.produce`, such as `partition`.
        """
        producer = self.create_producer(config)
        topic_name = self.settings.topic(topic) if topic in ("purchases", "tags", "items") else topic
        for value in values:
            producer.produce(topic_name, json.dumps(value) if isinstance(value, dict) else value, **options)
        assert producer.flush(TIMEOUT_SECONDS) == 0

    def produce_batch(self, topic, values):
        """Write `values` as one Kafka batch, so that no training starts on a part of them."""
        self.produce_records(topic, values, {"linger.ms": 5000}, partition=0)

    def read_records(self, kind):
        """Return the (key, decoded value) of every record so far on the topic of `kind`, such as `models`."""
        if kind not in self._consumers:
            consumer = self._consumers[kind] = self.create_consumer({"fetch.wait.max.ms": 50})
            self.callback(consumer.close)
            topic = self.settings.topic(kind)
            partitions = consumer.list_topics(topic).topics[topic].partitions
            consumer.assign([confluent_kafka.TopicPartition(topic, index, 0) for index in partitions])
        consumer = self._consumers[kind]
        while messages := [message for message in consumer.consume(10_000, 0.1) if not message.error()]:
            self._records[kind] += map(_decode_message, messages)
        return list(self._records[kind])

    def read_values(self, kind):
        """Return the decoded value of every record so far on the topic of `kind`."""
        return [value for _, value in self.read_records(kind)]

    def read_latest_records(self, kind):
        """Return the latest value for each key on the topic of `kind`. A tombstone's value is None."""
        return dict(self.read_records(kind))

    def send_request(self, path, body=None, headers=None):
        """GET `path`, or POST `body` (bytes as they are, others as JSON) to it. Return the Response."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        all_headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.settings.url + path, data, all_headers)
        try:
            response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error_response:
            response = error_response
        with response:
            text = response.read().decode()
            is_json = "json" in response.headers["Content-Type"]
            return Response(response.status, json.loads(text) if is_json else text)

    def fetch_body(self, path, body=None):
        """Send a request as `send_request` does, assert that it succeeds, and return the response's body."""
        response = self.send_request(path, body)
        assert response.status in (200, 202), response.body
        return response.body

    def read_metric(self, series):
        """Return the value of `hybridrec_SERIES`, labels included; None if it is not exported."""
        pattern = rf"^hybridrec_{re.escape(series)} (\S+)$"
        match = re.search(pattern, self.fetch_body("/metrics"), re.MULTILINE)
        return match and float(match[1])

    def get_purchases(self, user):
        """Return the purchase count of each item that `user` has bought, or None for an unknown user."""
        response = self.send_request(f"/v1/users/{quote(user, safe='')}")
        return None if response.status == 404 else response.body["purchases"]

    def get_recommended_items(self, user, query=""):
        """Return the item ids that HTTP recommends to `user`, given the query string `query`."""
        return get_item_ids(self.fetch_body(f"/v1/users/{quote(user, safe='')}/recommendations?{query}"))

    def read_shard_states(self):
        """Return each `state` hash of the store by its Redis key. Keys, fields and values are bytes."""
        return {key: self.redis.hgetall(key) for key in self.redis.keys(f"{self.settings.name}:*:state")}

    def wait_for_zero_lag(self):
        """Wait until every produced record has been ingested, and return the body of /v1/status."""

        def get_status_without_lag():
            response = self.send_request("/v1/status")
            return response.body if response.status == 200 and response.body["lag"] == 0 else None

        return wait_until(get_status_without_lag)

    def wait_for_publication(self):
        """Wait until there is no lag and no pending record, and return the body of /v1/status."""

        def get_status_without_pending_records():
            status = self.wait_for_zero_lag()
            return None if status["pending_lists"] or status["pending_cold_starts"] else status

        return wait_until(get_status_without_pending_records)

    def _spawn_worker(self, settings):
        return stack.start_worker(settings, self.log_path)

    def _build_kafka_config(self, overrides=None):
        return {"bootstrap.servers": self.settings.kafka, "log_level": 0, **(overrides or {})}


class ForkingDeployment(Deployment):
    """A deployment whose workers and commands come from the fork server, which saves their start-up."""

    def run_command(self, *arguments):
        return run_forked_command(arguments, self.settings.environment, 2 * TIMEOUT_SECONDS)

    def _spawn_worker(self, settings):
        return ForkedWorker(settings, self.log_path)


def _decode_message(message):
    """Return a Kafka message's key as text and its value decoded from JSON. Either may be None."""
    key = message.key()
    value = message.value()
    return key and key.decode(), value and json.loads(value)
