"""Loading schemas with confluent-kafka's registry client. The calls block, and so does the import."""

import logging
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from http import HTTPStatus
from json import JSONDecodeError
from typing import Any, override
from urllib.parse import unquote, urlsplit

import httpx2
import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.error import SchemaRegistryError

from hybridrec.domain.protobuf import ProtobufDecoder
from hybridrec.domain.schemas import LoadedSchema, SchemaError, SchemaUnavailableError, get_schema_id
from hybridrec.errors import Problem, UnreachableError
from hybridrec.runtime import kafka
from hybridrec.settings import Settings

REQUEST_TIMEOUT_SECONDS = 5
INTEGER_ID_PREFIX = 0
UNKNOWN_SCHEMA_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_CONTENT)
OUTAGE_STATUSES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
REQUEST_ERRORS = (SchemaRegistryError, httpx2.HTTPError, JSONDecodeError)

logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs each request


class RegistryClient(AbstractContextManager["RegistryClient"]):
    """A connection to the `schema_registry`. It follows no redirect, and no URL in a schema."""

    def __init__(self, settings: Settings) -> None:
        """Raise `Problem` if `schema_registry` is not set, or `kafka_ca` cannot be read."""
        if not settings.schema_registry:
            raise Problem("its records need a schema registry: set schema_registry")
        url = urlsplit(settings.schema_registry.get_secret_value())
        self._address = url.netloc.rpartition("@")[2]
        credentials = (unquote(url.username or ""), unquote(url.password or ""))
        self._client = SchemaRegistryClient(
            {"url": url._replace(netloc=self._address).geturl(), "max.retries": 0}
        )
        # The client has no option for an SSLContext, or for ignoring the environment's proxies.
        self._client.close()
        self._client._rest_client.session = httpx2.Client(
            auth=credentials if any(credentials) else None,
            verify=kafka.create_ssl_context(settings),
            timeout=REQUEST_TIMEOUT_SECONDS,
            trust_env=False,
        )

    @override
    def __exit__(self, *_: object) -> None:
        self._client.close()

    def load_schema(self, schema_id: bytes) -> LoadedSchema:
        """Fetch and parse the schema `schema_id`, in its wire format, with its references.

        Raises:
            SchemaError: The registry does not have the schema or one of its references, or one is invalid.
            SchemaUnavailableError: The registry fails or refuses this request, but answers others.
            Problem: The registry is unreachable, or fails or refuses every request.
        """
        name = f"schema {_parse_schema_id(schema_id)}"
        try:
            return self._build_schema(schema_id)
        except REQUEST_ERRORS as error:
            if isinstance(error, SchemaRegistryError) and error.http_status_code in UNKNOWN_SCHEMA_STATUSES:
                message = f"the registry does not have {name}, or a schema that it refers to"
                raise SchemaError(f"{message} (status {error.http_status_code})") from error
            raise self._build_problem(name, error) from error
        except Exception as error:  # an invalid schema can raise any exception type
            raise SchemaError(f"{name} cannot be used: {error!r}") from error

    def _build_schema(self, schema_id: bytes) -> LoadedSchema:
        schema = self._fetch_schema(schema_id)
        if schema.schema_type == "PROTOBUF":
            decoder = ProtobufDecoder(self._fetch_schema(schema_id, "serialized"), self._client)
            return LoadedSchema("PROTOBUF", decoder.decode_payload, {})
        parsed = msgspec.json.decode(schema.schema_str or "")
        definition = parsed if isinstance(parsed, dict) else {}
        if schema.schema_type == "JSON":
            return LoadedSchema("JSON", _decode_json, definition)
        # Given a schema, the deserializer fetches its references at once, and later uses the client's cache.
        deserializer = AvroDeserializer(self._client, schema)
        _reject_empty_array_items(deserializer._reader_schema, set())
        return LoadedSchema("AVRO", partial(_decode_avro, deserializer), definition)

    def _fetch_schema(self, schema_id: bytes, schema_format: str | None = None) -> Schema:
        parsed_id = _parse_schema_id(schema_id)
        if isinstance(parsed_id, int):
            return self._client.get_schema(parsed_id, fmt=schema_format)
        return self._client.get_schema_by_guid(parsed_id, fmt=schema_format)

    def _build_problem(self, schema_name: str, error: Exception) -> Problem:
        """Return the problem behind `error`. A second request tells an outage from one schema's failure."""
        server = f"the schema registry at {self._address}"
        if isinstance(error, SchemaRegistryError):
            cause = f"status {error.http_status_code}"
            if error.http_status_code == HTTPStatus.UNAUTHORIZED:
                return Problem(f"{server} refused with {cause}: check user:password@ in schema_registry")
            if error.http_status_code in OUTAGE_STATUSES:
                return Problem(f"{server} refused with {cause}")
        else:
            cause = str(error) or type(error).__name__
        with suppress(*REQUEST_ERRORS):
            self._client.get_schema_types()
            return SchemaUnavailableError(f"{server} does not serve {schema_name}: {cause}")
        if isinstance(error, SchemaRegistryError):
            return Problem(f"{server} refused with {cause}")
        return UnreachableError(f"cannot reach {server}: {cause}")


def _parse_schema_id(schema_id: bytes) -> int | str:
    """Return the integer or the GUID in the wire format `schema_id`."""
    if schema_id[0] == INTEGER_ID_PREFIX:
        return int.from_bytes(schema_id[1:])
    return str(uuid.UUID(bytes=schema_id[1:]))


def _decode_json(framed: bytes) -> Any:
    """Decode without validating against the schema, which could fetch the URL in a `$ref`."""
    return msgspec.json.decode(framed[len(get_schema_id(framed)) :])


def _decode_avro(deserializer: AvroDeserializer, framed: bytes) -> Any:
    return msgspec.to_builtins(deserializer(framed))


def _reject_empty_array_items(schema: Any, empty_names: set[str]) -> bool:
    """Return whether a value of the parsed Avro `schema` takes no bytes, and add such types to `empty_names`.

    Raises:
        ValueError: The items of an array take no bytes. A payload of ten bytes could then hold 2**62 of them.
    """
    if isinstance(schema, str):
        return schema == "null" or schema in empty_names
    if not isinstance(schema, Mapping):
        for branch in schema:
            _reject_empty_array_items(branch, empty_names)
        return False
    match schema["type"]:
        case "array":
            if _reject_empty_array_items(schema["items"], empty_names):
                raise ValueError("it has an array whose items hold no data")
            return False
        case "map":
            _reject_empty_array_items(schema["values"], empty_names)
            return False
        case "record" | "error":
            empty_flags = [
                _reject_empty_array_items(field["type"], empty_names) for field in schema["fields"]
            ]
            is_empty = all(empty_flags)
        case "fixed":
            is_empty = schema["size"] <= 0
        case other_type:
            return _reject_empty_array_items(other_type, empty_names)
    if is_empty:
        empty_names.add(schema["name"])
    return is_empty
