"""A local Kafka and Redis for one benchmark, and the workers and commands that run on them."""

import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import redis

import data
from hybridrec import Client, Settings
from hybridrec.local import stack
from hybridrec.local.process import Process, find_free_port

PEERS_DIRECTORY = Path(__file__).with_name("peers")
LOOPBACK = "127.0.0.1"
WAIT_TIMEOUT_SECONDS = 1200


@dataclass(frozen=True)
class Deployment:
    """A running Kafka and Redis. Counters are read directly from Redis, so that polling loads no worker."""

    settings: Settings
    scratch_directory: Path

    @cached_property
    def redis(self) -> redis.Redis:
        """A client of the deployment's Redis."""
        return redis.from_url(self.settings.redis.get_secret_value())

    def run_command(self, *arguments: object) -> float:
        """Run `hybridrec` with `arguments`, and return the elapsed seconds."""
        return self.run_python("-m", "hybridrec", *arguments)

    def run_python(self, *arguments: object) -> float:
        """Run Python with `arguments` and the settings in its environment. Return the elapsed seconds."""
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | self.settings.environment
        return data.measure_seconds(
            lambda: subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)
        )

    def start_worker(self, **overrides: object) -> Process:
        """Start a worker with `overrides` on the settings, without waiting for it."""
        return stack.start_worker(self.settings.model_copy(update=overrides), None)

    def wait_until_ready(self, worker: Process) -> float:
        """Wait until /readyz succeeds, and return the elapsed seconds. Raise Problem if `worker` exits."""

        def is_ready() -> bool:
            with suppress(OSError), urllib.request.urlopen(f"{self.settings.url}/readyz"):
                return True
            worker.check_running()
            return False

        return wait_until(is_ready)

    def ingest_backlog(self) -> None:
        """Ingest every record in Kafka without training, so that the first model is trained on all data."""
        with self.start_worker(roles=("ingest",)) as worker, Client(self.settings) as client:
            self.wait_until_ready(worker)
            wait_until(lambda: client.status().lag == 0)

    @contextmanager
    def run_steady_worker(self) -> Iterator[Process]:
        """Run a worker with every role, and yield it once every user has a list from the latest model."""
        self.ingest_backlog()
        with self.start_worker() as worker:
            wait_until(self.is_backfill_complete)
            yield worker

    def read_shard_counters(self, field: str) -> list[int]:
        """Return `field` of each shard's state hash, or 0 where it is absent."""
        pipeline = self.redis.pipeline(transaction=False)
        for shard in range(self.settings.shards):
            pipeline.hget(f"{self.settings.name}:{{{shard}}}:state", field)
        return [int(value or 0) for value in pipeline.execute()]

    def count_purchases(self) -> int:
        """Return the number of ingested purchases."""
        return sum(self.read_shard_counters("purchases"))

    def read_model_version(self) -> int:
        """Return the latest model version, or 0 before the first training."""
        return int(self.redis.hget(f"{self.settings.name}:{{meta}}:state", "model") or 0)

    def is_publisher_caught_up(self) -> bool:
        """Return whether the publisher's cursor is at the end of every shard's user changelog."""
        return self.read_shard_counters("served") == self.read_shard_counters("users_changed")

    def is_backfill_complete(self) -> bool:
        """Return whether every user has a list from the latest model, and no update is pending."""
        cursors = self.read_shard_counters("walk")
        end_cursors = self.read_shard_counters("walk_end")
        if any(cursor < end for cursor, end in zip(cursors, end_cursors, strict=True)):
            return False
        if not self.is_publisher_caught_up():
            return False
        backfilled_versions = set(self.read_shard_counters("walked"))
        latest_version = self.read_model_version()
        return latest_version > 0 and backfilled_versions == {latest_version}


@contextmanager
def run_deployment(directory: Path, **overrides: object) -> Iterator[Deployment]:
    """Run Kafka, loaded with the files in `directory`, and an empty Redis. No worker is started."""
    settings = Settings(
        kafka=f"{LOOPBACK}:{find_free_port()}",
        redis=f"redis://{LOOPBACK}:{find_free_port()}",
        http_port=find_free_port(),
        **overrides,
    )
    with tempfile.TemporaryDirectory() as scratch_path, stack.run_stack(settings, Path(scratch_path), 0):
        deployment = Deployment(settings, Path(scratch_path))
        for kind, path in data.find_files(directory).items():
            deployment.run_command("send", kind, path)
        yield deployment


def wait_until(condition: Callable[[], object], poll_interval_seconds: float = 0.2) -> float:
    """Poll `condition` until it is true, and return the elapsed seconds.

    Raises:
        TimeoutError: It is still false after WAIT_TIMEOUT_SECONDS.
    """
    start_time = time.monotonic()
    while not condition():
        if time.monotonic() > start_time + WAIT_TIMEOUT_SECONDS:
            raise TimeoutError(f"the condition is still false after {WAIT_TIMEOUT_SECONDS} s")
        time.sleep(poll_interval_seconds)
    return time.monotonic() - start_time
