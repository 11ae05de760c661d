"""Write the fixtures of a released storage format, through that release's public interfaces only.

Usage: python write_fixtures.py HYBRIDREC_COMMAND OUTPUT_DIRECTORY

HYBRIDREC_COMMAND is the `hybridrec` executable of the release. Put Redis 7 on PATH, so that every supported
server can load the append-only file in the `up` data directory. Fixtures are written once, and never edited.
"""

import json
import lzma
import os
import random
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from pathlib import Path

import confluent_kafka
import msgspec
import redis

THEMES = ("tea", "tools", "toys")
USERS = [f"{THEMES[index % 3]}-fan{index}" for index in range(90)]
ERASED_USER = USERS[0]
# Files whose rows `send` derives idempotency keys for: with times, without, with some ids, and tags.
KEYED_FILES = {
    "purchases-timed.csv": (
        "user,item,timestamp,quantity,type\n"
        "ada,tea-1,2026-03-01T10:00:00Z,2,purchase\n"
        "ada,tea-1,2026-03-01T10:00:00Z,2,purchase\n"
        "ada,tea-2,2026-03-02T10:00:00Z,1,view\n"
    ),
    "purchases-untimed.csv": "user,item,rating\nbo,toys-1,5\nbo,toys-2,2\nbo,toys-1,5\n",
    "purchases-some-ids.csv": (
        "CustomerID,SKU,InvoiceDate,InvoiceNo\n"
        "cy,tools-1,2026-03-01 10:00,536365\n"
        "cy,tools-2,2026-03-01 10:00,\n"
        "cy,tools-3,,\n"
    ),
    "tags-untimed.csv": "item,tag,user\ntea-1,green,ada\ntea-1,green,bo\ntea-1,green,bo\n",
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def make_items():
    rng = random.Random(0)
    items = [
        {
            "item": f"{theme}-{index}",
            "title": f"{theme} number{index}",
            "tags": [theme, f"{theme}kind{index % 3}"],
            "categories": [theme],
            "group": f"{theme} maker {index % 2}",
            "features": [round(4 * (theme == other) + rng.gauss(0, 0.5), 2) for other in THEMES],
        }
        for theme in THEMES
        for index in range(12)
    ]
    items[5]["available"] = False
    return [*items, {"item": "tea-1-large", "parent": "tea-1"}, {"item": "tea-new", "tags": ["tea"]}]


def make_purchases():
    rng = random.Random(1)
    return [
        {"user": user, "item": f"{user.split('-')[0]}-{index}", "timestamp": 1.7e9 + rng.randrange(10**7)}
        for user in USERS
        for index in rng.sample(range(12), 5)
    ]


class Release:
    """Runs the commands of one release against one local stack."""

    def __init__(self, command):
        self.command = command
        self.kafka = f"127.0.0.1:{find_free_port()}"
        self.redis = redis.Redis("127.0.0.1", redis_port := find_free_port())
        self.http_port = find_free_port()
        self.environment = os.environ | {
            "HYBRIDREC_KAFKA": self.kafka,
            "HYBRIDREC_REDIS": f"redis://127.0.0.1:{redis_port}",
            "HYBRIDREC_HTTP_PORT": str(self.http_port),
            "HYBRIDREC_SHARDS": "4",
            "HYBRIDREC_PARTITIONS": "1",
            "HYBRIDREC_TASTES": "4",
            "HYBRIDREC_TRAIN_EVERY": "3600",
        }

    def run_command(self, *arguments):
        subprocess.run([self.command, *map(str, arguments)], env=self.environment, check=True)

    def start_command(self, *arguments):
        return subprocess.Popen([self.command, *map(str, arguments)], env=self.environment)

    def request_json(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{self.http_port}{path}", data) as response:
            return json.load(response)

    def wait_for_status(self, condition=lambda status: True):
        for _ in range(600):
            try:
                status = self.request_json("/v1/status")
                if status["lag"] == 0 and condition(status):
                    return status
            except OSError:
                pass
            time.sleep(0.5)
        raise TimeoutError("the worker did not reach the expected status")

    def read_topic(self, topic):
        config = {"bootstrap.servers": self.kafka, "group.id": "fixtures", "enable.auto.commit": False}
        consumer = confluent_kafka.Consumer(config)
        consumer.assign([confluent_kafka.TopicPartition(f"hybridrec.{topic}", 0, 0)])
        values = [json.loads(message.value()) for message in consumer.consume(10_000, 3)]
        consumer.close()
        return values

    def read_lists(self):
        return {
            user: self.request_json(f"/v1/users/{user}/recommendations?top=10")["items"] for user in USERS[1:]
        }

    def read_snapshot(self, version):
        return b"".join(self.redis.lrange(f"hybridrec:{{meta}}:model:{version}", 0, -1))

    def dump_redis(self):
        """Return every key without an expiry as (type, content), independent of Redis's RDB version."""
        readers = {
            b"string": self.redis.get,
            b"hash": self.redis.hgetall,
            b"list": lambda key: self.redis.lrange(key, 0, -1),
            b"set": lambda key: sorted(self.redis.smembers(key)),
            b"zset": lambda key: dict(self.redis.zrange(key, 0, -1, withscores=True)),
            b"stream": self.redis.xrange,
        }
        key_types = {key: self.redis.type(key) for key in self.redis.keys("*") if self.redis.ttl(key) == -1}
        return {key: (key_type.decode(), readers[key_type](key)) for key, key_type in key_types.items()}


def write_fixtures(release, output_directory):
    """Fill a deployment, and write its snapshots, store and backup. Return what it serves."""
    expected = {"lists": {}, "idempotency_keys": {}}
    worker = release.start_command("worker", "--roles", "ingest")
    release.wait_for_status()
    for name, text in KEYED_FILES.items():
        topic = name.split("-")[0]
        (output_directory / name).write_text(text)
        record_count = len(release.read_topic(topic))
        release.run_command("send", topic, output_directory / name)
        expected["idempotency_keys"][name] = [row["id"] for row in release.read_topic(topic)[record_count:]]
    release.request_json("/v1/events/items", make_items())
    release.request_json("/v1/events/purchases", make_purchases())
    release.wait_for_status()
    producer = confluent_kafka.Producer({"bootstrap.servers": release.kafka})
    for value in (json.dumps({"user": ERASED_USER, "type": "forget"}), "not JSON"):
        producer.produce("hybridrec.purchases", value)
    producer.flush()
    release.wait_for_status()

    for version, kind in enumerate(("plsi", "hybrid", "relevance"), 1):
        worker.terminate()
        worker.wait()
        worker = release.start_command("worker", "--model", kind)
        release.wait_for_status(lambda status, version=version: status["model"] == version)
        (output_directory / f"{kind}.snapshot.xz").write_bytes(lzma.compress(release.read_snapshot(version)))
        expected["lists"][kind] = release.read_lists()

    release.run_command("pin", 2)
    expected["status"] = release.wait_for_status(lambda status: status["model"] == 2)
    expected["users"] = {user: release.request_json(f"/v1/users/{user}")["purchases"] for user in USERS[1:]}
    expected["items"] = {item: release.request_json(f"/v1/items/{item}") for item in ("tea-1", "tea-5")}
    expected["events"] = {"purchases": make_purchases(), "erased_user": ERASED_USER}
    time.sleep(10)  # the backfill for the pinned model
    release.run_command("backup", output_directory / "store.backup")
    worker.terminate()
    worker.wait()
    store = msgspec.msgpack.encode(release.dump_redis())
    (output_directory / "redis.msgpack.xz").write_bytes(lzma.compress(store))
    return expected


def archive_data_directory(data_directory, path):
    """Archive the directory without logs and server.properties, which `up` writes on every start."""

    def filter_member(member):
        is_regenerated = Path(member.name).name in ("kafka.log", "redis.log", "server.properties")
        return None if is_regenerated else member

    with tarfile.open(path, "w:xz") as archive:
        archive.add(data_directory, "data", filter=filter_member)


if __name__ == "__main__":
    release, output_directory = Release(sys.argv[1]), Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as data_directory:
        servers = release.start_command("up", "--workers", 0, "--data", data_directory)
        try:
            expected = write_fixtures(release, output_directory)
        finally:
            servers.terminate()
            servers.wait()
        archive_data_directory(data_directory, output_directory / "up-data.tar.xz")
    (output_directory / "expected.json.xz").write_bytes(lzma.compress(json.dumps(expected).encode()))
