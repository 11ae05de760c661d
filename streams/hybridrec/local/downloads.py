"""Locates Redis, Java and Kafka, and downloads what is missing into the user's cache directory."""

import os
import re
import shutil
import ssl
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path

import platformdirs
from filelock import FileLock
lazy from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12
lazy from cryptography.x509 import load_der_x509_certificate

from hybridrec.errors import Problem
from hybridrec.runtime.progress import show_progress

POM_PATH = Path(__file__).with_name("pom.xml")
COPY_DEPENDENCIES_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"


@cache
def ensure_redis() -> Path:
    """Return the path of a `redis-server` of version 7 or later, and install one if PATH has none."""
    installed_path = _find_executable("redis-server", r"v=(\d+)", min_version=7)
    return installed_path or install_from_conda("redis-server>=7", "redis-server")


@cache
def ensure_java() -> Path:
    """Return the path of a `java` of version 25 or later, and install one if PATH has none."""
    return _find_executable("java", r"(\d+)", min_version=25) or install_from_conda("openjdk=25", "java")


@cache
def ensure_kafka_jars() -> Path:
    """Return the directory that holds Kafka's jars, and download them if they are not cached."""
    cache_key = f"kafka-{sha256(POM_PATH.read_bytes()).hexdigest()[:8]}"
    return _ensure_cached(cache_key, "Apache Kafka from Maven Central", _download_kafka_jars)


def install_from_conda(package_spec: str, program: str, *, cache_key: str | None = None) -> Path:
    """Return the path of `program` from the conda-forge package `package_spec`, installed at most once.

    `cache_key` names its directory, by default `program`, so that several versions can be installed.
    """

    def run_installer(prefix: Path) -> None:
        command = [sys.executable, "-P", "-m", "hybridrec.local.conda", package_spec, str(prefix)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise OSError(result.stderr.strip())

    prefix = _ensure_cached(cache_key or program, f"{program} from conda-forge", run_installer)
    return prefix / "bin" / program


def _download_kafka_jars(directory: Path) -> None:
    """Have Maven copy the dependencies of pom.xml into `directory`. Raise OSError if it fails."""
    maven = _find_executable("mvn", r"Maven (\d+)", min_version=3) or install_from_conda("maven", "mvn")
    command: list[str | Path] = [
        maven,
        "-B",
        "-f",
        shutil.copy(POM_PATH, directory),
        COPY_DEPENDENCIES_GOAL,
        "-DincludeScope=runtime",
        f"-DoutputDirectory={directory}",
        f"-Dmaven.repo.local={directory.parent / 'maven-repository'}",
    ]
    environment = dict(os.environ)
    java = ensure_java()
    if "hybridrec" in java.parts:  # a Java from our cache does not have the system's certificates
        environment["JAVA_HOME"] = str(java.resolve().parent.parent)
        command.append(f"-Djavax.net.ssl.trustStore={_write_trust_store(directory.parent)}")
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode:
        output_lines = (result.stdout + result.stderr).splitlines()
        error_lines = [line for line in output_lines if "ERROR" in line]
        raise OSError(" ".join(error_lines[:2] or output_lines[-1:])[:800])


def _write_trust_store(directory: Path) -> Path:
    """Return the path of a new Java trust store in `directory`, with the CAs that Python trusts."""
    with warnings.catch_warnings(action="ignore"):  # some old root certificates have invalid serial numbers
        entries = [
            pkcs12.PKCS12Certificate(load_der_x509_certificate(certificate), b"%d" % index)
            for index, certificate in enumerate(ssl.create_default_context().get_ca_certs(binary_form=True))
        ]
    path = directory / "trusted.p12"
    path.write_bytes(pkcs12.serialize_java_truststore(entries, NoEncryption()))
    return path


def _find_executable(program: str, version_pattern: str, *, min_version: int) -> Path | None:
    """Return the path of `program` on PATH, or None if it is absent or older than `min_version`.

    The first group of `version_pattern` captures the major version in the output of `--version`.
    """
    path = shutil.which(program)
    if not path:
        return None
    output = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
    match = re.search(version_pattern, output)
    return Path(path) if match and int(match[1]) >= min_version else None


def _ensure_cached(cache_key: str, description: str, download: Callable[[Path], None]) -> Path:
    """Return the cache directory `cache_key`, after `download` has filled it. Processes share one download.

    Raises:
        Problem: `download` raised OSError. The message names `description`.
    """
    directory = platformdirs.user_cache_path("hybridrec", ensure_exists=True) / cache_key
    completion_marker = directory / "complete"
    with FileLock(f"{directory}.lock"):
        if not completion_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            try:
                with show_progress(f"Fetching {description}"):
                    download(directory)
            except OSError as error:
                raise Problem(
                    f"could not fetch {description}: {error}\nCheck the network and any proxy and try "
                    "again, or run `hybridrec worker` against a Kafka and a Redis of your own"
                ) from error
            completion_marker.touch()
    return directory
