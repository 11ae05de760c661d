"""Starts Redis and one KRaft node of Apache Kafka, each with its own data directory."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from hybridrec.errors import Problem
from hybridrec.local import downloads
from hybridrec.local.process import LOG_TAIL_LENGTH, Process, find_free_port

CLUSTER_ID = "aHlicmlkcmVjLWxvY2FsIQ"
JVM_OPTIONS = (
    # One collector thread and only the C1 compiler: the node starts fast and leaves the cores to the workers.
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
)
REDIS_DURABILITY_ARGUMENTS = ("--appendonly", "yes", "--save", "", "--maxmemory-policy", "noeviction")


def start_redis(directory: Path, host: str, port: int, extra_arguments: Sequence[object] = ()) -> Process:
    """Start Redis with its data and log in `directory`. It may not yet be listening on return."""
    directory.mkdir(parents=True, exist_ok=True)
    command = [downloads.ensure_redis(), "--bind", host, "--port", port, "--dir", directory.resolve()]
    return Process(
        "Redis", [*command, *REDIS_DURABILITY_ARGUMENTS, *extra_arguments], directory / "redis.log"
    )


def start_kafka(
    directory: Path,
    host: str,
    port: int,
    extra_properties: Mapping[str, object] = {},
    *,
    heap_megabytes: int = 512,
    plugin_directories: Sequence[Path] = (),
) -> Process:
    """Start Kafka with its data and log in `directory`. It may not yet be listening on return.

    `extra_properties` override the broker's properties; a value that starts with a comma is appended instead.
    `plugin_directories` are added to its class path.
    """
    directory.mkdir(parents=True, exist_ok=True)
    properties = _build_broker_properties(directory, host, port)
    for key, value in extra_properties.items():
        properties[key] = f"{properties[key]}{value}" if str(value).startswith(",") else value
    properties_path = directory / "server.properties"
    _write_java_properties(properties_path, properties)

    classpath = ":".join(map(str, [downloads.ensure_kafka_jars() / "*", *plugin_directories]))
    java_command = [
        str(downloads.ensure_java()),
        f"-Xmx{heap_megabytes}m",
        *JVM_OPTIONS,
        "-cp",
        classpath,
    ]
    if not (directory / "logs" / "meta.properties").exists():
        format_arguments = ["kafka.tools.StorageTool", "format", "-t", CLUSTER_ID, "-c", str(properties_path)]
        result = subprocess.run(java_command + format_arguments, capture_output=True, text=True, check=False)
        if result.returncode:
            raise Problem(f"could not prepare {directory} for Kafka: {result.stderr[-LOG_TAIL_LENGTH:]}")
    return Process("Kafka", [*java_command, "kafka.Kafka", properties_path], directory / "kafka.log")


def _build_broker_properties(directory: Path, host: str, port: int) -> dict[str, object]:
    """Return the properties of a single node that is both broker and controller."""
    broker_address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    controller_address = f"127.0.0.1:{find_free_port()}"
    return {
        "process.roles": "broker,controller",
        "node.id": 1,
        "listeners": f"PLAINTEXT://{broker_address},CONTROLLER://{controller_address}",
        "controller.listener.names": "CONTROLLER",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "controller.quorum.voters": f"1@{controller_address}",
        "log.dirs": directory.resolve() / "logs",
        "auto.create.topics.enable": "false",
        "group.initial.rebalance.delay.ms": 0,
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "log.cleaner.dedupe.buffer.size": 2**24,
        "broker.session.timeout.ms": 3000,  # a node that was killed may rejoin after this long
        "broker.heartbeat.interval.ms": 500,
    }


def _write_java_properties(path: Path, properties: Mapping[str, object]) -> None:
    """Write a .properties file. Java reads it as Latin-1, so non-ASCII characters are escaped."""
    lines = (f"{key}={value}".encode("unicode_escape") for key, value in properties.items())
    path.write_bytes(b"\n".join(lines).replace(b"\\x", b"\\u00"))
