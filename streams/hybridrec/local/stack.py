"""The local stack: Kafka, Redis and workers, at the addresses in the settings."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from hybridrec.errors import Problem, UnreachableError
from hybridrec.local import downloads, servers
from hybridrec.local.process import Process, require_free_port
from hybridrec.runtime import kafka
from hybridrec.runtime.progress import show_progress
from hybridrec.settings import Settings, is_loopback
from hybridrec.store.connection import open_store

DATA_FORMAT_VERSION = "1"
MAX_CONNECT_ATTEMPTS = 600
CONNECT_RETRY_DELAY_SECONDS = 0.1


@contextmanager
def run_stack(
    settings: Settings, directory: Path, workers: int, *, quiet: bool = False
) -> Iterator[list[Process]]:
    """Run Redis, Kafka and workers for the duration of the context.

    Args:
        directory: The data directory, which is created if absent and locked while in use.
        workers: The number of workers. Worker n listens on `settings.http_port` + n.
        quiet: Send the workers' logs to files in `directory`, not to standard error.

    Yields:
        The processes of Redis, Kafka and the workers, in that order, once all accept connections.

    Raises:
        Problem: An address is not a free loopback port, `directory` is unusable, or a process fails to start.
    """
    kafka_address = _parse_listen_address(
        f"//{settings.kafka}", default_port=9092, server_name="Kafka", flag="--kafka 127.0.0.1:PORT"
    )
    redis_address = _parse_listen_address(
        f"//{settings.redis_address}",
        default_port=6379,
        server_name="Redis",
        flag="--redis redis://127.0.0.1:PORT",
    )
    http_ports = range(settings.http_port, settings.http_port + workers)
    for port in http_ports:
        require_free_port(settings.http_host, port, server_name="a worker", flag="--http-port")
    redis_arguments = ["--requirepass", settings.redis_url.options.get("password", "")]
    # Download first: a download's progress display cannot be nested in the one below.
    downloads.ensure_redis()
    downloads.ensure_java()
    downloads.ensure_kafka_jars()

    with _lock_data_directory(directory), ExitStack() as exit_stack:
        with show_progress("Starting Kafka and Redis"):
            redis_process = exit_stack.enter_context(
                servers.start_redis(directory / "redis", *redis_address, redis_arguments)
            )
            kafka_process = exit_stack.enter_context(servers.start_kafka(directory / "kafka", *kafka_address))
            redis_process.wait_for_port(*redis_address)
            kafka_process.wait_for_port(*kafka_address)
            _initialize_servers(settings, [redis_process, kafka_process])
        worker_processes = []
        for index, port in enumerate(http_ports):
            log_path = directory / f"worker-{index}.log" if quiet else None
            worker_settings = settings.model_copy(update={"http_port": port})
            worker_processes.append(exit_stack.enter_context(start_worker(worker_settings, log_path)))
        for process, port in zip(worker_processes, http_ports, strict=True):
            process.wait_for_port(urlsplit(settings.url).hostname or "", port)
        yield [redis_process, kafka_process, *worker_processes]


def start_worker(settings: Settings, log_path: Path | None) -> Process:
    """Start `hybridrec worker` with `settings`. It logs to `log_path`, or else to standard error."""
    command = [sys.executable, "-P", "-m", "hybridrec", "worker"]
    return Process("a worker", command, log_path, settings.environment)


def _parse_listen_address(url: str, *, default_port: int, server_name: str, flag: str) -> tuple[str, int]:
    """Return `url`'s host and port. Raise a `Problem` naming `flag` unless it is a free loopback port."""
    try:
        parsed_url = urlsplit(url)
        host = parsed_url.hostname or ""
        port = parsed_url.port or default_port
    except ValueError:
        host = ""
    if not is_loopback(host):
        raise Problem(f"the local {server_name} listens on one loopback address only: use {flag}")
    require_free_port(host, port, server_name=server_name, flag=flag)
    return host, port


@contextmanager
def _lock_data_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. Raise a `Problem` if it is locked already or has another format."""
    directory.mkdir(parents=True, exist_ok=True)
    version_path = directory / "format"
    try:
        with FileLock(directory / "lock", timeout=0):
            if not version_path.exists():
                version_path.write_text(DATA_FORMAT_VERSION)
            version = version_path.read_text().strip()
            if version != DATA_FORMAT_VERSION:
                raise Problem(
                    f"{directory} has format {version[:20]}, and this hybridrec reads {DATA_FORMAT_VERSION}"
                )
            yield
    except Timeout:
        raise Problem(
            f"another `hybridrec up` is using {directory}: stop it, or choose another with --data"
        ) from None


def _initialize_servers(settings: Settings, server_processes: list[Process]) -> None:
    """Wait until Redis and Kafka respond, and create the topics. Raise a `Problem` if a server exits."""

    async def connect_and_create_topics() -> None:
        async with open_store(settings):
            await kafka.create_topics(settings)

    for attempt in range(1, MAX_CONNECT_ATTEMPTS + 1):
        try:
            asyncio.run(connect_and_create_topics())
            return
        except UnreachableError:
            for process in server_processes:
                process.check_running()
            if attempt == MAX_CONNECT_ATTEMPTS:
                raise
            time.sleep(CONNECT_RETRY_DELAY_SECONDS)
