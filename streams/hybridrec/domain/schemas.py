"""Confluent's wire format, and a cache of the schemas that it refers to.

A framed payload is a schema id, followed by the serialized value. A producer may put the id in a header.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from hybridrec.errors import Problem
from hybridrec.settings import Settings
lazy from hybridrec.domain import registry

KEY_SCHEMA_HEADER = "__key_schema_id"
VALUE_SCHEMA_HEADER = "__value_schema_id"
SCHEMA_ID_BYTES = {0: 5, 1: 17}  # by the first byte, which an integer or a GUID follows
FAILURE_TTL_SECONDS = 10  # an unknown id may be registered later
MAX_CACHED_FAILURES = 100_000
MAX_FETCH_ATTEMPTS = 10  # for one schema, while the registry answers other requests

type Headers = Sequence[tuple[str, bytes | None]]


class SchemaError(Exception):
    """A schema is unknown or invalid, or a payload does not follow it."""


class SchemaUnavailableError(Problem):
    """The registry answers other requests, but fails or refuses the request for one schema."""


class LoadedSchema(NamedTuple):
    """A schema with its references, which decodes framed payloads into JSON types without any I/O."""

    schema_type: str  # AVRO, PROTOBUF or JSON
    decode_payload: Callable[[bytes], Any]
    definition: Mapping[str, Any]  # the parsed JSON of an Avro or JSON schema's root object, or empty


class _Failure(NamedTuple):
    message: str
    expiry_time: float


def get_framed_payload(payload: bytes, headers: Headers, header_name: str) -> bytes | None:
    """Return `payload` with its schema id in front, or None if neither it nor `header_name` has one."""
    framed = (dict(headers).get(header_name) or b"") + payload
    is_framed = framed and framed[0] in SCHEMA_ID_BYTES and len(framed) >= SCHEMA_ID_BYTES[framed[0]]
    return framed if is_framed else None


def get_schema_id(framed: bytes) -> bytes:
    """Return the schema id at the start of the `framed` payload, with its first byte."""
    return framed[: SCHEMA_ID_BYTES[framed[0]]]


class SchemaCache:
    """Schemas from the `schema_registry`. Only `fetch_schemas` does I/O, or imports the registry's client."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._schemas: dict[bytes, LoadedSchema] = {}
        self._failures = LRUCache[bytes, _Failure](MAX_CACHED_FAILURES)
        self._attempt_counts = Counter[bytes]()

    def is_resolved(self, schema_id: bytes) -> bool:
        """Return whether the schema is loaded, or was found unusable within FAILURE_TTL_SECONDS."""
        if schema_id in self._schemas:
            return True
        failure = self._failures.get(schema_id)
        return failure is not None and time.monotonic() < failure.expiry_time

    async def fetch_schemas(self, schema_ids: Iterable[bytes]) -> None:
        """Resolve each of `schema_ids`.

        Raises:
            Problem: The registry is not configured, is unreachable or refuses the request. Try again later.
        """
        missing_ids = [
            schema_id for schema_id in dict.fromkeys(schema_ids) if not self.is_resolved(schema_id)
        ]
        if not missing_ids:
            return
        messages = {}
        try:
            with await asyncio.to_thread(self._open_client) as client:
                for schema_id in missing_ids:
                    try:
                        self._schemas[schema_id] = await self._fetch_schema(client, schema_id)
                    except SchemaError as error:
                        messages[schema_id] = str(error)
        finally:
            expiry_time = time.monotonic() + FAILURE_TTL_SECONDS
            for schema_id, message in messages.items():
                self._failures[schema_id] = _Failure(message, expiry_time)

    def decode_payload(self, framed: bytes) -> tuple[Any, LoadedSchema]:
        """Return the value in the `framed` payload and its resolved schema, or raise SchemaError."""
        schema_id = get_schema_id(framed)
        schema = self._schemas.get(schema_id)
        if schema is None:
            failure = self._failures.get(schema_id)
            raise SchemaError(failure.message if failure else "its schema has not been fetched")
        try:
            return schema.decode_payload(framed), schema
        except Exception as error:  # a corrupt payload can raise any exception type
            raise SchemaError(f"it does not follow its schema: {error!r}") from error

    def _open_client(self) -> registry.RegistryClient:
        """Return a new client. The first call blocks while it imports confluent-kafka."""
        return registry.RegistryClient(self._settings)

    async def _fetch_schema(self, client: registry.RegistryClient, schema_id: bytes) -> LoadedSchema:
        """Load one schema. One that is unavailable MAX_FETCH_ATTEMPTS times raises SchemaError."""
        try:
            return await asyncio.to_thread(client.load_schema, schema_id)
        except SchemaUnavailableError as error:
            self._attempt_counts[schema_id] += 1
            if self._attempt_counts[schema_id] < MAX_FETCH_ATTEMPTS:
                raise
            raise SchemaError(str(error)) from error
