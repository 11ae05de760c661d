"""Records of confluent-kafka's serializers, read through a schema registry on loopback."""

import base64
import json
import ssl
import subprocess
import sys

import pytest

from hybridrec import Settings
from hybridrec.domain import schemas
from hybridrec.domain.events import InvalidEventError, Purchase
from hybridrec.domain.sources import RecordReader
from hybridrec.errors import Problem
from hybridrec.local.process import find_free_port
from hybridrec.settings import load_settings
from schema_registry import FORMATS, SALE_FIELDS, SALE_TIME, Registry, SourceRecord, serialize_sale

EXPECTED_SALE = Purchase(user="ada", item="5", timestamp=SALE_TIME.isoformat())
EMPTY_RECORD = {"type": "record", "name": "Empty", "fields": [{"name": "nothing", "type": "null"}]}
INVALID_SCHEMAS = {
    "not JSON": {"schema": "{"},
    "undefined type": {"schema": '{"type": "array", "items": "Absent"}'},
    "absent reference": {"schema": '"A"', "references": [{"name": "A", "subject": "absent", "version": 1}]},
    "array of nulls": {"schema": '{"type": "array", "items": "null"}'},
    "array of empty records": {"schema": json.dumps([EMPTY_RECORD, {"type": "array", "items": "Empty"}])},
    "no descriptor": {"schema": "message {", "schemaType": "PROTOBUF"},
}


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry


def make_reader(registry_url, source_format="avro", **settings):
    source = {"topic": "sales", "format": source_format, "fields": SALE_FIELDS}
    return RecordReader("purchases", Settings(sources=[source], schema_registry=registry_url, **settings))


async def read_events(reader, record):
    await reader.fetch_schemas("sales", [record])
    return reader.read_events("sales", record).events


def frame_payload(schema_id, payload=b"\0"):
    return SourceRecord(b"\0" + schema_id.to_bytes(4) + payload)


@pytest.mark.parametrize("id_in_header", [False, True], ids=["prefix", "header"])
@pytest.mark.parametrize("source_format", FORMATS)
async def test_serialized_record_with_references_is_decoded(registry, source_format, id_in_header):
    record = serialize_sale(registry, source_format, "ada", id_in_header=id_in_header)
    assert bool(record.headers) == id_in_header
    for reader in (make_reader(registry.url, source_format), make_reader(registry.url, "json")):
        assert reader.find_first_unresolved("sales", [SourceRecord(b"{}"), record]) == 1
        await reader.fetch_schemas("sales", [record])
        registry.requested_paths.clear()
        assert await read_events(reader, record) == [EXPECTED_SALE]
        assert registry.requested_paths == []


@pytest.mark.parametrize("source_format", FORMATS)
async def test_corrupt_or_unframed_value_is_a_dead_letter(registry, source_format):
    value = serialize_sale(registry, source_format, "ada").value
    reader = make_reader(registry.url, source_format)
    for invalid_value in (value[:-2], value[:5], value[:3], b"", b"{}", frame_payload(999).value):
        with pytest.raises(InvalidEventError) as raised:
            await read_events(reader, SourceRecord(invalid_value))
        assert raised.value.code == ("not-avro" if source_format == "avro" else "bad-schema")


@pytest.mark.parametrize("body", INVALID_SCHEMAS.values(), ids=INVALID_SCHEMAS)
async def test_invalid_schema_is_a_dead_letter(registry, body):
    schema_id = registry.register_schema("invalid", body)["id"]
    with pytest.raises(InvalidEventError, match=f"schema {schema_id}"):
        await read_events(make_reader(registry.url), frame_payload(schema_id))


async def test_url_in_a_json_schema_is_not_fetched(registry):
    with Registry() as other_server:
        definition = json.dumps({"$schema": other_server.url, "$ref": f"{other_server.url}/sale.json"})
        schema_id = registry.register_schema("sale", {"schema": definition, "schemaType": "JSON"})["id"]
        record = frame_payload(schema_id, b'{"customer": {"id": 1}, "product": 2}')
        assert await read_events(make_reader(registry.url), record) == [Purchase(user="1", item="2")]
        assert other_server.requested_paths == []


async def test_unknown_schema_is_fetched_again_after_its_ttl(registry, monkeypatch):
    monkeypatch.setattr(schemas, "FAILURE_TTL_SECONDS", 0)
    record = serialize_sale(registry, "avro", "ada")
    reader = make_reader(registry.url)
    registry.failure_statuses = {"/schemas/ids": 404}
    with pytest.raises(InvalidEventError, match="does not have schema"):
        await read_events(reader, record)
    registry.failure_statuses = {}
    assert await read_events(reader, record) == [EXPECTED_SALE]


@pytest.mark.parametrize(
    ("path", "status"),
    [("/", 403), ("/", 500), ("/schemas/ids", 401), ("/schemas/ids", 429), ("/schemas/ids", 503)],
)
async def test_outage_or_refusal_is_never_a_dead_letter(registry, path, status, monkeypatch):
    monkeypatch.setattr(schemas, "MAX_FETCH_ATTEMPTS", 1)
    registry.failure_statuses = {path: status}
    with pytest.raises(Problem, match=f"refused with status {status}"):
        await read_events(make_reader(registry.url), frame_payload(1))


async def test_schema_that_alone_keeps_failing_becomes_a_dead_letter(registry, monkeypatch):
    monkeypatch.setattr(schemas, "MAX_FETCH_ATTEMPTS", 2)
    registry.failure_statuses = {"/schemas/ids/1": 500}
    reader = make_reader(registry.url)
    for expected_error in (Problem, InvalidEventError):
        with pytest.raises(expected_error, match="does not serve schema 1: status 500"):
            await read_events(reader, frame_payload(1))


async def test_credentials_in_the_url_are_sent_and_never_shown(registry):
    record = serialize_sale(registry, "avro", "ada")
    registry.authorization = "Basic " + base64.b64encode(b"shop:se,cr/et").decode()
    url = registry.url.replace("//", "//shop:se,cr%2Fet@")
    assert await read_events(make_reader(url), record) == [EXPECTED_SALE]

    for wrong_url in (url.replace("shop", "other"), f"{url.rpartition(':')[0]}:{find_free_port()}"):
        with pytest.raises(Problem, match=r"registry at 127\.0\.0\.1") as raised:
            await read_events(make_reader(wrong_url), record)
        assert "se,cr" not in str(raised.value)
    with pytest.raises(Problem, match="percent-encoded") as raised:
        load_settings({"schema_registry": url.replace("%2F", "/")})
    assert "se,cr" not in str(raised.value)


async def test_registry_certificate_is_verified_with_kafka_ca(registry, tmp_path):
    key_path = tmp_path / "key.pem"
    certificate_path = tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=registry"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key_path, "-out", certificate_path]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate_path, key_path)
    record = serialize_sale(registry, "avro", "ada")
    with Registry(context) as tls_registry:
        tls_registry.entries = registry.entries
        with pytest.raises(Problem, match="certificate verify failed"):
            await read_events(make_reader(tls_registry.url), record)
        assert await read_events(make_reader(tls_registry.url, kafka_ca=certificate_path), record) == [
            EXPECTED_SALE
        ]


async def test_missing_registry_setting_is_named():
    with pytest.raises(Problem, match="set schema_registry"):
        await read_events(make_reader(None), frame_payload(1))
    with pytest.raises(InvalidEventError, match="set schema_registry"):
        await read_events(make_reader(None, "json"), frame_payload(1))


def test_worker_does_not_import_the_registry_client():
    program = "import sys, hybridrec.ingest.agent; print('confluent_kafka' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
