"""Every example, and the code of docs/python.md, runs from an installed wheel. mypy checks the examples."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka import TopicPartition

from harness import LOOPBACK, TIMEOUT_SECONDS, wait_until
from hybridrec.local.process import Process, find_free_port

PROJECT_ROOT = Path(__file__).parents[2]
EXAMPLES_DIRECTORY = PROJECT_ROOT / "examples"
AGENT_SUFFIXES = ("ingest.items", "ingest.purchases", "ingest.tags", "publish", "train")
PURCHASES = [{"user": "bo", "item": item} for item in ("teapot", "cups", "tea")]


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory in which the project's wheel is installed, without its dependencies."""
    wheel_directory = tmp_path_factory.mktemp("wheel")
    site_directory = tmp_path_factory.mktemp("site")
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", wheel_directory]
    subprocess.run(build_command, cwd=PROJECT_ROOT, check=True)
    install_command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*install_command, "--target", site_directory, *wheel_directory.iterdir()], check=True)
    # Numba keys its cache by the content of a source file, so the kernels need not be compiled again.
    for cache_path in PROJECT_ROOT.glob("hybridrec_core/**/__pycache__/*.nb[ic]"):
        copy_path = site_directory / cache_path.relative_to(PROJECT_ROOT)
        copy_path.parent.mkdir(exist_ok=True)
        shutil.copy(cache_path, copy_path)
    return site_directory


@pytest.fixture(scope="module")
def deployment(make_deployment):
    with make_deployment() as deployment:
        yield deployment


@pytest.fixture(scope="module")
def environment(deployment, site_directory):
    """The variables that select the deployment and the installed wheel."""
    return deployment.settings.environment | {"PYTHONPATH": str(site_directory)}


@pytest.fixture(scope="module")
def run_python(deployment, environment):
    """A function that runs Python with its arguments, outside the project, and returns standard output."""

    def run_python(*arguments):
        return subprocess.check_output(
            [sys.executable, *arguments],
            cwd=deployment.directory,
            env=os.environ | environment,
            text=True,
            timeout=2 * TIMEOUT_SECONDS,
        )

    return run_python


@pytest.fixture(scope="module")
def mounted_app(deployment, environment, run_python):
    """mounted.py, once it has a model of PURCHASES and of the events of producer.py."""
    assert run_python(EXAMPLES_DIRECTORY / "producer.py") == "sent\n"
    deployment.produce_records("purchases", PURCHASES)
    with start_app("mounted.py", deployment, environment) as app:
        app.wait_for_port(LOOPBACK, deployment.settings.http_port)
        wait_until(lambda: deployment.get_purchases("ada") == {"teapot": 1})
        wait_until(lambda: deployment.wait_for_publication()["model"])
        yield app


def start_app(file_name, deployment, environment):
    """Start the Faust worker of the example `file_name`, and return its Process."""
    command = [sys.executable, EXAMPLES_DIRECTORY / file_name, "--datadir", deployment.directory / file_name]
    return Process(file_name, [*command, "worker"], deployment.log_path, environment)


def test_this_file_runs_every_example():
    source = Path(__file__).read_text()
    assert [path.name for path in EXAMPLES_DIRECTORY.glob("*.py") if f'"{path.name}"' not in source] == []


def test_the_wheel_is_imported_and_is_typed(site_directory, run_python):
    for package in ("hybridrec", "hybridrec_core"):
        path = run_python("-c", f"import {package}; print({package}.__file__)")
        assert Path(path).parent == site_directory / package
        assert (site_directory / package / "py.typed").exists()


def test_data_frame(run_python):
    rows = run_python(EXAMPLES_DIRECTORY / "data_frame.py").splitlines()
    assert rows[1].startswith("ada,cups,1")
    assert rows[3].startswith("cy,hammer,1")


def test_faust_lists_the_ingest_train_and_publish_agents(deployment, run_python):
    output = run_python(EXAMPLES_DIRECTORY / "mounted.py", "--datadir", deployment.directory, "agents")
    for suffix in AGENT_SUFFIXES:
        assert f"{deployment.settings.name}.{suffix}" in output


def test_the_agents_of_a_host_consume_the_output_topics(deployment, mounted_app):
    wait_until(lambda: "new model: 1" in deployment.read_log())
    wait_until(lambda: re.search(r"new list for ada: .*'cups'", deployment.read_log()))


def test_subscriber(mounted_app, run_python):
    lines = run_python(EXAMPLES_DIRECTORY / "subscriber.py").splitlines()
    assert {line.split()[0] for line in lines} == {"ada", "bo"}


def test_async_client(mounted_app, run_python):
    output = run_python(EXAMPLES_DIRECTORY / "async_client.py")
    assert re.fullmatch(r"for you: \[.*'cups'.*]\nsimilar: \[.*'cups'.*]\n", output)


def test_enrich_orders(deployment, environment, mounted_app):
    order = {"customer": "ada", "skus": ["tea"]}
    invalid_order = {"customer": "", "skus": ["tea"]}
    deployment.create_topic("example.orders")
    deployment.produce_records("example.orders", [invalid_order, order])
    environment = environment | {"HYBRIDREC_HTTP_PORT": str(find_free_port())}
    with (
        start_app("enrich_orders.py", deployment, environment),
        closing(deployment.create_consumer()) as consumer,
    ):
        wait_until(lambda: "example.enriched-orders" in consumer.list_topics().topics)
        consumer.assign([TopicPartition("example.enriched-orders", 0, 0)])
        enriched = [json.loads(message.value()) for message in consumer.consume(2, TIMEOUT_SECONDS)]
    assert enriched == [invalid_order | {"suggestions": []}, order | {"suggestions": ["cups"]}]


def test_the_code_of_the_manual(deployment, mounted_app, run_python):
    blocks = re.findall(r"```python\n(.*?)```", (PROJECT_ROOT / "docs/python.md").read_text(), re.DOTALL)
    rows = [
        f"{order},{item},1,2011-{month}-01 10:00,{customer}"
        for order, (item, month, customer) in enumerate(
            [("85123A", 10, ""), *[("85123A", 10, n) for n in range(4)], (22633, 10, 0), (22633, 12, 1)], 1
        )
    ]
    header = "InvoiceNo,StockCode,Quantity,InvoiceDate,CustomerID"
    (deployment.directory / "orders.csv").write_text("\n".join([header, *rows]))
    output = run_python("-c", "\n".join(blocks))
    assert "cups" in output
    assert "Estimate(mean=1.0, margin=0.79346)" in output
