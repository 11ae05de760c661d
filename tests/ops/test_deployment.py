"""The deployment files: validated by their tools, and executed as far as is possible without a container."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from harness import LOOPBACK, wait_until
from hybridrec import Client, Settings
from hybridrec.local import downloads, servers
from hybridrec.local.process import Process, find_free_port

pytestmark = pytest.mark.ops

PROJECT_ROOT = Path(__file__).parents[2]
COMPOSE_PORTS = ("19092", "9092", "9093", "6379", "6066")


@pytest.fixture(scope="module")
def compose_json():
    """The resolved docker-compose.yml, as JSON text. It must fail to resolve without an API key."""
    executable = downloads.install_from_conda("docker-compose", "docker-compose")
    command = [executable, "--profile", "monitoring", "config", "--format", "json"]
    assert subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, check=False).returncode != 0
    environment = os.environ | {"HYBRIDREC_API_KEY": "secret"}
    return subprocess.check_output(command, cwd=PROJECT_ROOT, env=environment, text=True)


def convert_stage_to_script(stage):
    """Return the ENV and RUN instructions of a Dockerfile `stage`, except `chown`, as a shell script."""
    instructions = re.findall(r"^(RUN|ENV) (?!chown)(.*)", stage, re.MULTILINE)
    lines = [f"export {argument}" if keyword == "ENV" else argument for keyword, argument in instructions]
    return "\n".join(lines)


def run_dockerfile(directory):
    """Run the Dockerfile's instructions with `directory` as /opt, and return the image's environment."""
    dockerfile = (PROJECT_ROOT / "deploy/Dockerfile").read_text().replace("/opt/", f"{directory}/")
    _, build_stage, runtime_stage = dockerfile.split("\nFROM ")
    assert re.search(r"^USER [1-9]", runtime_stage, re.MULTILINE)

    build_context = directory / "source"
    build_context.mkdir()
    for name in re.findall(r"^!(.*)", (PROJECT_ROOT / ".dockerignore").read_text(), re.MULTILINE):
        copy_path = shutil.copytree if (PROJECT_ROOT / name).is_dir() else shutil.copy
        copy_path(PROJECT_ROOT / name, build_context / name)
    # Python then writes bytecode for the few modules that are imported, not for every installed one.
    build_script = f"export PIP_COMPILE=false\n{convert_stage_to_script(build_stage)}"
    subprocess.run(["bash", "-ec", build_script], cwd=build_context, check=True)
    shutil.rmtree(build_context)

    script = f"{convert_stage_to_script(runtime_stage)}\nenv -0"
    assignments = subprocess.check_output(["bash", "-ec", script], text=True).split("\0")
    return dict(assignment.split("=", 1) for assignment in assignments if assignment)


def rebind_services(compose_json, port_map):
    """Return the compose services with each host replaced by loopback, and each port by `port_map`."""
    text = re.sub(r'"image": "[^"]*",', "", compose_json)  # `kafka:4.4.0` would match as an address
    text = re.sub(r"\b(kafka|redis)(?=[:/]\d)|0\.0\.0\.0", LOOPBACK, text)
    text = re.sub(rf"\b({'|'.join(port_map)})\b", lambda match: port_map[match[1]], text)
    return json.loads(text)["services"]


def read_kernel_mtimes(environment):
    """Return the modification time of each compiled kernel in the Numba cache of `environment`."""
    return {path: path.stat().st_mtime for path in Path(environment["NUMBA_CACHE_DIR"]).rglob("*.nbc")}


def wait_until_healthy(service, environment):
    """Run the health check of the compose `service` until it succeeds."""
    _, *command = service["healthcheck"]["test"]
    wait_until(
        lambda: subprocess.run(command, env=environment, capture_output=True, check=False).returncode == 0
    )


def test_every_service_has_a_health_check_and_only_loopback_ports(compose_json):
    for service in json.loads(compose_json)["services"].values():
        assert service["healthcheck"]["test"]
        assert {port["host_ip"] for port in service["ports"]} == {LOOPBACK}
        bind_mounts = [volume for volume in service.get("volumes", ()) if volume["type"] == "bind"]
        assert all(Path(mount["source"]).exists() for mount in bind_mounts)


def test_kubernetes_manifests_and_their_settings_are_valid():
    kubectl = downloads.install_from_conda("kubernetes-client", "kubectl")
    output = subprocess.check_output([kubectl, "kustomize", PROJECT_ROOT / "deploy/kubernetes"])
    manifests = {manifest["kind"]: manifest for manifest in yaml.safe_load_all(output)}
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.34", strict=True)
    variables = manifests["ConfigMap"]["data"]
    overrides = {name.removeprefix("HYBRIDREC_").lower(): value for name, value in variables.items()}
    assert Settings(**overrides, api_key="secret").log_json


@pytest.mark.integration
def test_image_instructions_and_service_commands_run(compose_json, tmp_path):
    image_environment = run_dockerfile(tmp_path)
    image_environment["PATH"] += f":{downloads.ensure_redis().parent}"
    kernel_mtimes = read_kernel_mtimes(image_environment)
    port_map = {port: str(find_free_port()) for port in COMPOSE_PORTS}
    services = rebind_services(compose_json, port_map)

    kafka_properties = {
        name.removeprefix("KAFKA_").lower().replace("_", "."): value
        for name, value in services["kafka"]["environment"].items()
        if name != "KAFKA_LOG_DIRS"
    }
    redis_flags = ["--bind", LOOPBACK, "--port", port_map["6379"], "--dir", tmp_path]
    redis_command = [*services["redis"]["command"], *redis_flags]
    worker_command = ["hybridrec", *services["worker"]["command"]]
    worker_environment = image_environment | services["worker"]["environment"]
    worker_environment["HYBRIDREC_HTTP_PORT"] = port_map["6066"]

    with ExitStack() as processes:
        processes.enter_context(servers.start_kafka(tmp_path / "kafka", LOOPBACK, 0, kafka_properties))
        processes.enter_context(Process("Redis", redis_command, tmp_path / "redis.log", image_environment))
        wait_until_healthy(services["redis"], image_environment)
        wait_until_healthy(services["kafka"], image_environment)
        processes.enter_context(
            Process("worker", worker_command, tmp_path / "worker.log", worker_environment)
        )
        wait_until_healthy(services["worker"], image_environment)
        with Client(Settings(kafka=f"{LOOPBACK}:{port_map['9092']}")) as client:
            client.send("purchases", [{"user": "a", "item": "x"}, {"user": "b", "item": "y"}])
            personal_lists = (record for record in client.lists(idle=100) if record.source == "personal")
            assert next(personal_lists).items

    assert len(kernel_mtimes) > 20
    assert read_kernel_mtimes(image_environment) == kernel_mtimes  # the worker recompiled nothing
