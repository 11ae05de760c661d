"""`up` and `demo`, as a user runs them."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from harness import LOOPBACK, make_kafka_address, make_redis_url, run_command, wait_until
from hybridrec.local import stack
from hybridrec.local.process import find_free_port

pytestmark = pytest.mark.integration


@pytest.fixture
def deployment(make_deployment):
    """A deployment whose Kafka and Redis are not running."""
    with make_deployment(kafka=make_kafka_address(), redis=make_redis_url()) as deployment:
        yield deployment


@contextmanager
def run_up_command(deployment, *flags):
    """Run `hybridrec up` with the deployment's settings, and yield its Popen once it is ready."""
    command = [sys.executable, "-m", "hybridrec", "up", "--data", deployment.directory / "däta dir", *flags]
    environment = os.environ | deployment.settings.environment
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.terminate()


def read_process_table(columns):
    """Return the values of the `ps` format `columns`, one list for each process."""
    return [
        line.split() for line in subprocess.check_output(["ps", "-A", "-o", columns], text=True).splitlines()
    ]


def find_child_ids(process):
    """Return the ids of the children of `process`. Each child of `up` leads a process group."""
    return {pid for pid, parent_pid in read_process_table("pid=,ppid=") if parent_pid == str(process.pid)}


def has_live_process(group_ids):
    """Return whether any process group in `group_ids` has a member that is not a zombie."""
    rows = read_process_table("pgid=,stat=")
    return any(group_id in group_ids and not state.startswith("Z") for group_id, state in rows)


def test_up_leaves_no_orphan_process_and_persists_its_data(deployment):
    exit_code_by_signal = {signal.SIGKILL: -signal.SIGKILL, signal.SIGINT: 0}
    for run_count, (stop_signal, expected_exit_code) in enumerate(exit_code_by_signal.items(), 1):
        with run_up_command(deployment) as process:
            deployment.produce_records("purchases", [{"user": "a", "item": "x"}])
            deployment.wait_for_zero_lag()
            assert deployment.get_purchases("a") == {"x": run_count}
            group_ids = find_child_ids(process)
            assert len(group_ids) == 3
            process.send_signal(stop_signal)
            assert process.wait() == expected_exit_code
            wait_until(lambda group_ids=group_ids: not has_live_process(group_ids))


@pytest.mark.popular_fallback
def test_worker_waits_for_its_servers_and_survives_their_outage(deployment):
    worker = deployment.enter_context(stack.start_worker(deployment.settings, deployment.log_path))
    result = deployment.run_command("status")
    assert result.returncode == 1
    assert result.stderr == f"Error: cannot reach Redis at {deployment.settings.redis_address}\n"
    wait_until(lambda: "cannot reach Kafka" in deployment.read_log())
    for run_count in (1, 2):
        new_user = f"new{run_count}"
        with run_up_command(deployment, "--workers", "0"):
            worker.wait_for_port(LOOPBACK, deployment.settings.http_port)
            events = [{"user": "a", "item": "x"}, {"user": new_user, "item": "y"}]
            deployment.produce_records("purchases", events)
            wait_until(lambda count=run_count: deployment.get_purchases("a") == {"x": count})
            wait_until(lambda user=new_user: user in deployment.read_latest_records("recommendations"))
        wait_until(lambda: "cannot reach Redis" in deployment.read_log())
        assert deployment.fetch_body("/v1/users/a/recommendations")["source"] == "popular"


def test_port_in_use_error_names_the_flag(deployment):
    kafka_port = int(deployment.settings.kafka.split(":")[1])
    with socket.create_server((LOOPBACK, kafka_port)):
        result = deployment.run_command("up", "--data", deployment.directory)
    assert result.returncode == 1
    assert "choose another with --kafka" in result.stderr


def test_download_error_names_the_remedy(deployment, tmp_path):
    with socket.socket() as proxy_socket:  # bound but not listening, so it refuses connections
        proxy_socket.bind((LOOPBACK, 0))
        proxy_url = f"http://{LOOPBACK}:{proxy_socket.getsockname()[1]}"
        proxy_variables = {"HTTPS_PROXY": proxy_url, "https_proxy": proxy_url, "NO_PROXY": "", "no_proxy": ""}
        empty_search_paths = {"XDG_CACHE_HOME": str(tmp_path), "PATH": str(tmp_path)}
        environment = deployment.settings.environment | proxy_variables | empty_search_paths
        result = run_command("up", "--data", tmp_path / "data", env=environment)
    assert result.returncode == 1
    assert "could not fetch redis-server" in result.stderr
    assert "Check the network" in result.stderr


def test_demo_shows_each_step_and_leaves_no_files(tmp_path):
    result = run_command("demo", "--seconds", 1, "--http-port", find_free_port(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    steps = {number: result.stdout.split(f"\n{number}. ")[1].split("\n\n")[0] for number in range(1, 5)}
    assert steps[1].count("│ coffee") >= 4
    assert "│ camping" in steps[2]
    assert steps[3].count("│ baking:") == 6
    assert "│ camping: roll mat" in steps[4]
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())
