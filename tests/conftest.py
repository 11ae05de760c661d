"""Fixtures that start real servers, and the markers that follow from them."""

import gc
import uuid

import hypothesis
import pytest

from harness import ForkingDeployment, make_kafka_address, make_redis_url, run_redis_cluster
from hybridrec import Settings
from hybridrec.local import stack
from hybridrec.local.process import find_free_port

SERVER_FIXTURES = {"server_addresses", "redis_cluster_url"}

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    """Mark each test that depends on a server fixture as `integration`."""
    for test in items:
        if SERVER_FIXTURES.intersection(test.fixturenames):
            test.add_marker(pytest.mark.integration)


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, which would scan them again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def server_addresses(tmp_path_factory):
    """The `kafka` and `redis` settings of shared servers, started as `hybridrec up` starts them."""
    addresses = {"kafka": make_kafka_address(), "redis": make_redis_url()}
    with stack.run_stack(Settings(**addresses), tmp_path_factory.mktemp("stack"), 0):
        yield addresses


@pytest.fixture(scope="session")
def make_deployment(server_addresses, tmp_path_factory):
    """A function from settings to a Deployment on the shared servers, with a unique name and no worker."""

    def make_deployment(**overrides):
        defaults = {
            "name": f"t{uuid.uuid4().hex[:8]}",
            "http_port": find_free_port(),
            "tastes": 8,
            "sweeps": 90,
        }
        settings = Settings(**server_addresses | defaults | overrides)
        return ForkingDeployment(settings, tmp_path_factory.mktemp("deployment"))

    return make_deployment


@pytest.fixture
def settings(make_deployment):
    """The settings of a new deployment."""
    return make_deployment().settings


@pytest.fixture(scope="session")
def redis_cluster_url(tmp_path_factory):
    """The URL of one node of a shared Redis Cluster."""
    with run_redis_cluster(tmp_path_factory.mktemp("cluster")) as url:
        yield url
