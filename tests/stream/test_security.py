"""SASL, TLS, ACLs and a topic policy on real servers. The ACLs of `shop` are those that the docs list."""

import json
import socket
import subprocess
import threading
import time
from base64 import b64encode, urlsafe_b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from aiokafka import TopicPartition, errors
from confluent_kafka import admin

from harness import LOOPBACK, make_kafka_address, make_redis_url, run_command, wait_until
from hybridrec import Client, Problem, Settings
from hybridrec.local import downloads, servers
from hybridrec.local.process import find_free_port
from hybridrec.ops.checks.kafka import check_kafka
from hybridrec.runtime import kafka
from hybridrec.settings import load_settings
from kafka_topologies import read_topic_config, set_topic_config

SCRAM_MECHANISMS = ["SCRAM-SHA-256", "SCRAM-SHA-512"]
MECHANISMS = ["PLAIN", *SCRAM_MECHANISMS]
NAMES = ("safe", "small", "managed", "readable")
ACLS = [
    *(("TOPIC", f"{name}.", ["CREATE", "READ", "WRITE"]) for name in NAMES),
    *(("GROUP", f"{name}-", ["READ"]) for name in NAMES),
    *(("TRANSACTIONAL_ID", f"{name}-publisher-", ["WRITE"]) for name in NAMES),
    ("TOPIC", "orders", ["READ"]),
    ("TOPIC", "readable.", ["DESCRIBE_CONFIGS"]),  # beyond the docs' minimum, for this name only
]
POLICY_SOURCE_PATH = Path(__file__).with_name("ManagedTopicPolicy.java")
NO_SASL = {"kafka_username": None, "kafka_password": None}


def create_certificate(directory, name, *options):
    """Write NAME.key and NAME.pem, a certificate for the loopback address. It has no keyUsage extension."""
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-days", "2", "-subj", f"/CN={name}"]
    command += ["-addext", f"subjectAltName=IP:{LOOPBACK}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
    subprocess.run([*command, *options], cwd=directory, check=True, capture_output=True)


def compile_topic_policy(directory):
    """Compile the policy of a managed Kafka into `directory`."""
    javac = downloads.ensure_java().resolve().with_name("javac")
    command = [javac, "-proc:none", "-cp", downloads.ensure_kafka_jars() / "*", "-d", directory]
    subprocess.run([*command, POLICY_SOURCE_PATH], check=True)


def make_token(lifetime_seconds):
    """Return an unsigned JWT for `shop`, which the broker's default validator accepts until it expires."""
    claims = {"sub": "shop", "iat": time.time() - 600, "exp": time.time() + lifetime_seconds}
    parts = (urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in ({"alg": "none"}, claims))
    return b".".join([*parts, b""]).decode()


class TokenHandler(BaseHTTPRequestHandler):
    """A token endpoint for the client credentials grant. Its refusal repeats the request's credentials."""

    def do_POST(self):
        self.server.request_bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        is_valid = self.headers["Authorization"] == f"Basic {b64encode(b'shop:kafka-secret').decode()}"
        self.send_response(200 if is_valid else 401)
        self.end_headers()
        token = {"access_token": make_token(600), "expires_in": 600}
        refusal = {"error": "invalid_client", "error_description": "wrong-secret is wrong"}
        self.wfile.write(json.dumps(token if is_valid else refusal).encode())


def build_broker_properties(sasl_port, mutual_tls_port, directory):
    """Return the properties that add a SASL_SSL and a mutual TLS listener, and enforce ACLs on them."""
    package = "org.apache.kafka.common.security"
    broker_claim = 'unsecuredLoginStringClaim_sub="broker"'
    jaas_configs = {
        "PLAIN": f'{package}.plain.PlainLoginModule required user_shop="kafka-secret";',
        **dict.fromkeys(SCRAM_MECHANISMS, f"{package}.scram.ScramLoginModule required;"),
        "OAUTHBEARER": f"{package}.oauthbearer.OAuthBearerLoginModule required {broker_claim};",
    }
    return {
        "listeners": f",SASL_SSL://{LOOPBACK}:{sasl_port},SSL://{LOOPBACK}:{mutual_tls_port}",
        "listener.security.protocol.map": ",SASL_SSL:SASL_SSL,SSL:SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": directory / "keystore.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": directory / "ca.pem",
        "listener.name.ssl.ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
        "sasl.enabled.mechanisms": ",".join(jaas_configs),
        **{
            f"listener.name.sasl_ssl.{mechanism.lower()}.sasl.jaas.config": config
            for mechanism, config in jaas_configs.items()
        },
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "create.topic.policy.class.name": POLICY_SOURCE_PATH.stem,
    }


async def collect_check_results(settings):
    return [result async for result in check_kafka(settings)]


def configure_broker(client):
    """Create the user `shop` with the permissions in ACLS, and the source topic."""
    for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
        credential_info = admin.ScramCredentialInfo(mechanism, 4096)
        credential = admin.UserScramCredentialUpsertion("shop", credential_info, b"kafka-secret")
        client.alter_user_scram_credentials([credential])["shop"].result()
    bindings = [
        admin.AclBinding(resource_type, prefix, "PREFIXED", "User:shop", "*", operation, "ALLOW")
        for resource_type, prefix, operations in ACLS
        for operation in operations
    ]
    for future in client.create_acls(bindings).values():
        future.result()
    client.create_topics([admin.NewTopic("orders", 1)])["orders"].result()


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    """A directory with the certificates and keys of a private CA, the broker, the client and Redis."""
    directory = tmp_path_factory.mktemp("secure")
    signing_options = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    create_certificate(directory, "ca", "-nodes")
    create_certificate(directory, "redis", "-nodes")
    create_certificate(directory, "broker", "-nodes", *signing_options)
    create_certificate(directory, "shop", "-passout", "pass:key-secret", *signing_options)
    keystore = (directory / "broker.key").read_text() + (directory / "broker.pem").read_text()
    (directory / "keystore.pem").write_text(keystore)
    return directory


@pytest.fixture(scope="module")
def ports():
    return {name: find_free_port() for name in ("plaintext", "sasl", "mutual_tls", "redis")}


@pytest.fixture(scope="module")
def superuser(certificate_directory, ports):
    """An AdminClient with every permission, on a running broker."""
    directory = certificate_directory
    compile_topic_policy(directory / "plugins")
    properties = build_broker_properties(ports["sasl"], ports["mutual_tls"], directory)
    with servers.start_kafka(
        directory / "kafka",
        LOOPBACK,
        ports["plaintext"],
        properties,
        plugin_directories=[directory / "plugins"],
    ) as broker:
        broker.wait_for_port(LOOPBACK, ports["sasl"])
        client = admin.AdminClient({"bootstrap.servers": f"{LOOPBACK}:{ports['plaintext']}", "log_level": 0})
        configure_broker(client)
        yield client


@pytest.fixture(scope="module")
def secure_settings(certificate_directory, ports, superuser):
    """The settings for a running Kafka and Redis that both require TLS and a password."""
    directory = certificate_directory
    redis_flags = ["--port", 0, "--tls-port", ports["redis"], "--requirepass", "redis-secret"]
    redis_flags += ["--tls-cert-file", directory / "redis.pem", "--tls-key-file", directory / "redis.key"]
    redis_flags += ["--tls-auth-clients", "no"]
    with servers.start_redis(directory / "redis", LOOPBACK, ports["redis"], redis_flags) as redis_process:
        redis_process.wait_for_port(LOOPBACK, ports["redis"])
        yield {
            "name": "safe",
            "kafka": f"{LOOPBACK}:{ports['sasl']}",
            "kafka_tls": True,
            "kafka_ca": directory / "ca.pem",
            "kafka_username": "shop",
            "kafka_password": "kafka-secret",
            "redis": f"rediss://:redis-secret@{LOOPBACK}:{ports['redis']}/0?ssl_ca_certs={directory}/redis.pem",
            "sources": [{"topic": "orders", "fields": {"user": "u", "item": "i"}}],
        }


@pytest.fixture
def mutual_tls_settings(secure_settings, certificate_directory, ports):
    return (
        secure_settings
        | NO_SASL
        | {
            "kafka": f"{LOOPBACK}:{ports['mutual_tls']}",
            "kafka_certificate": certificate_directory / "shop.pem",
            "kafka_key": certificate_directory / "shop.key",
            "kafka_key_password": "key-secret",
        }
    )


@pytest.fixture
def token_server():
    with HTTPServer((LOOPBACK, 0), TokenHandler) as server:
        server.request_bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def oauth_settings(secure_settings, token_server):
    token_url = f"http://{LOOPBACK}:{token_server.server_port}/token"
    return secure_settings | {"kafka_sasl": "OAUTHBEARER", "kafka_token_url": token_url}


async def test_check_passes_with_mutual_tls(mutual_tls_settings):
    assert all(result.passed for result in await collect_check_results(Settings(**mutual_tls_settings)))


async def test_check_passes_with_oauth_and_requests_one_token(oauth_settings, token_server):
    settings = Settings(**oauth_settings, kafka_token_scope="kafka", kafka_sasl_extensions='{"cluster": "a"}')
    assert all(result.passed for result in await collect_check_results(settings))
    assert token_server.request_bodies == [b"grant_type=client_credentials&scope=kafka"]


async def test_token_file_is_read_again_after_its_token_is_rejected(secure_settings, tmp_path):
    token_path = tmp_path / "token"
    settings = Settings(**secure_settings | NO_SASL, kafka_sasl="OAUTHBEARER", kafka_token_file=token_path)
    token_path.write_text(make_token(-300))
    with pytest.raises(Problem, match="rejected the OAuth token"):
        await kafka.create_topics(settings)
    token_path.write_text(make_token(300) + "\n")
    await kafka.create_topics(settings)


async def test_each_connection_error_names_its_cause_and_no_secret(
    secure_settings, mutual_tls_settings, oauth_settings, certificate_directory, ports
):
    no_certificate = {"kafka_certificate": None, "kafka_key": None}
    cases = [
        (secure_settings | {"kafka": make_kafka_address()}, "connection refused"),
        (
            secure_settings | {"kafka_ca": certificate_directory / "redis.pem"},
            "cannot verify the certificate",
        ),
        (secure_settings | {"kafka_tls": False}, "check kafka_tls"),
        (secure_settings | NO_SASL, "kafka_username"),
        (secure_settings | {"kafka_password": "wrong-secret"}, "refused kafka_username and kafka_password"),
        (
            secure_settings | {"kafka_tls": False, "kafka": f"{LOOPBACK}:{ports['plaintext']}"},
            "does not use SASL",
        ),
        (mutual_tls_settings | no_certificate, "kafka_certificate"),
        (mutual_tls_settings | {"kafka_key_password": "wrong-secret"}, "cannot load the client certificate"),
        (oauth_settings | {"kafka_password": "wrong-secret"}, r"answered 401 \(invalid_client\)"),
    ]
    for overrides, expected_message in cases:
        with pytest.raises(Problem, match=expected_message) as error:
            await kafka.create_topics(Settings(**overrides))
        assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"kafka_sasl": "OAUTHBEARER"}, "needs either kafka_token_url or kafka_token_file"),
        ({"kafka_token_url": "http://login.example/token"}, "must start with https://"),
        ({"kafka_token_url": "https://shop:top/secret@login.example"}, "must hold no credentials"),
        ({"kafka_certificate": "shop.pem"}, "needs kafka_tls"),
    ],
)
def test_incomplete_or_unsafe_security_settings_are_refused(overrides, expected_message):
    with pytest.raises(Problem, match=expected_message):
        load_settings(overrides)


async def test_check_names_what_the_documented_acls_do_not_let_it_verify(secure_settings):
    results = await collect_check_results(Settings(**secure_settings))
    topics_note, source_note = (message for _, message in results if message.startswith("could not verify"))
    assert "DescribeConfigs on safe.purchases, safe.tags" in topics_note
    assert source_note.endswith("DescribeConfigs on orders")


async def test_topic_that_loses_data_and_cannot_be_corrected_is_refused_by_name(secure_settings, superuser):
    superuser.create_topics([admin.NewTopic("readable.tags", 1)])["readable.tags"].result()
    settings = Settings(**secure_settings | {"name": "readable"})
    expected_message = r"readable\.tags has retention\.ms=604800000.*Set retention\.ms=-1.*AlterConfigs"
    with pytest.raises(Problem, match=expected_message):
        await kafka.prepare_topics(settings, ["tags"])
    await kafka.prepare_topics(settings, ["purchases"])
    (failure,) = (message for passed, message in await collect_check_results(settings) if not passed)
    assert "readable.tags" in failure


async def test_topics_are_created_without_what_a_managed_kafka_forbids(secure_settings, superuser):
    await kafka.create_topics(Settings(**secure_settings | {"name": "managed"}))
    config = read_topic_config(superuser, "managed.recommendations")
    assert config["cleanup.policy"] == "compact"
    assert config["max.compaction.lag.ms"] == str(2 * kafka.DAY_MS)
    assert config["segment.ms"] == str(7 * kafka.DAY_MS)


async def test_refused_creation_gives_the_reason_of_the_broker(secure_settings):
    with pytest.raises(Problem, match=r"cannot create the topic managed\.large\.\w+: .*at most 8 partitions"):
        await kafka.create_topics(Settings(**secure_settings | {"name": "managed.large"}, partitions=9))


async def test_size_limit_is_inferred_where_it_cannot_be_read(secure_settings, superuser):
    settings = Settings(**secure_settings | {"name": "small"})
    await kafka.create_topics(settings)
    set_topic_config(superuser, "small.models", {"max.message.bytes": 2000})
    values = [b"%0100d" % index for index in range(100)]
    async with kafka.open_producer(settings) as producer:
        await producer.send_records("models", [*values[:50], b"x" * 3000, *values[50:]], lambda _: None)
    batches = kafka.follow_topic(settings, "models", stop_at_end=True)
    assert [record.value async for batch in batches for record in batch] == values


async def test_hanging_transaction_is_ended_with_the_documented_acls(secure_settings):
    settings = Settings(**secure_settings | {"name": "small"}, partitions=1)
    await kafka.create_topics(settings)
    partition = TopicPartition("small.cold-start", 0)
    async with kafka.open_transactional_producer(settings, "small-publisher-1") as producer:
        await producer.begin_transaction()
        offset = (await producer.send_and_wait(partition.topic, b"{}", b"item")).offset
        await kafka.end_hanging_transaction(settings, partition, offset)
        with pytest.raises(errors.ProducerFenced):
            await producer.commit_transaction()


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_check_passes_with_each_sasl_mechanism(make_deployment, secure_settings, mechanism):
    result = make_deployment(**secure_settings, kafka_sasl=mechanism).run_command("check")
    assert result.returncode == 0, result.stdout + result.stderr


def test_worker_needs_only_the_documented_acls(make_deployment, secure_settings):
    with (
        make_deployment(**secure_settings, kafka_sasl="SCRAM-SHA-512") as deployment,
        Client(deployment.settings) as client,
    ):
        deployment.start_worker()
        client.send("purchases", [{"user": "a", "item": "x"}, {"user": "b", "item": "y"}])
        personal_list = next(
            record for record in client.lists(idle=100) if record.user == "a" and record.source == "personal"
        )
        assert personal_list.items[0].item == "y"
        wait_until(lambda: client.status().lag == 0)
    assert "secret" not in deployment.read_log()
    assert "retrying" not in deployment.read_log()


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("kafka_password", "password"),
        ("kafka_ca", "certificate"),
        ("name", "other.purchases"),
        ("redis", "refused"),
    ],
)
def test_check_names_the_cause_and_prints_no_secret(
    make_deployment, secure_settings, setting, expected_message
):
    wrong_values = {
        "kafka_password": "wrong-secret",
        "kafka_ca": None,
        "name": "other",
        "redis": secure_settings["redis"].replace("redis-secret", "wrong-secret"),
    }
    result = make_deployment(**secure_settings | {setting: wrong_values[setting]}).run_command("check")
    assert result.returncode == 1
    assert result.stderr == ""
    assert expected_message in result.stdout.split("FIX")[1]
    assert "secret" not in result.stdout


def test_non_loopback_http_host_requires_an_api_key():
    # The test holds the port, so a worker that skipped the check could still not listen on every interface.
    with socket.create_server((LOOPBACK, 0)) as listener:
        flags = ["--http-host", "0.0.0.0", "--http-port", listener.getsockname()[1]]
        result = run_command("worker", *flags, "--kafka", make_kafka_address(), "--redis", make_redis_url())
    assert result.returncode == 1
    assert "needs an API key" in result.stderr
