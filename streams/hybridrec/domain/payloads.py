"""Deserializing the keys and values of a source's records, by its `format`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import msgspec

from hybridrec.domain.events import InvalidEventError
from hybridrec.domain.schemas import (
    KEY_SCHEMA_HEADER,
    VALUE_SCHEMA_HEADER,
    Headers,
    LoadedSchema,
    SchemaCache,
    SchemaError,
    get_framed_payload,
    get_schema_id,
)
from hybridrec.settings import Settings, Source

REGISTRY_FORMATS = ("avro", "protobuf", "json-schema")  # in which every value has a schema id


class Record(Protocol):
    """The parts of a Kafka record that events are read from. `timestamp` is -1 if it has none."""

    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> Headers: ...
    @property
    def timestamp(self) -> int: ...


class Payload(NamedTuple):
    """A key or a value as JSON types, and its schema if that is in the registry."""

    content: Any
    schema: LoadedSchema | None = None


class PayloadDecoder:
    """Deserializes one source's records. The registry's schema decides between Avro, Protobuf and JSON."""

    def __init__(self, source: Source, settings: Settings, schemas: SchemaCache) -> None:
        self._schemas = schemas
        self._requires_schema = source.format in REGISTRY_FORMATS
        self.uses_registry = self._requires_schema or bool(settings.schema_registry)
        self._error_code = "not-avro" if source.format == "avro" else "bad-schema"

    def iter_schema_ids(self, record: Record, *, include_key: bool) -> Iterator[bytes]:
        """Yield the ids of the schemas that must be resolved before `record` is decoded."""
        if framed := self._get_framed(record.value, record, VALUE_SCHEMA_HEADER):
            yield get_schema_id(framed)
        if include_key and (framed := self._get_framed(record.key, record, KEY_SCHEMA_HEADER)):
            yield get_schema_id(framed)

    def decode_value(self, record: Record) -> Payload:
        """Return the value of `record`, which is not a tombstone, or raise one of DECODE_ERRORS."""
        value = record.value or b""
        if framed := self._get_framed(value, record, VALUE_SCHEMA_HEADER):
            return self._decode_framed(framed)
        if self._requires_schema:
            raise InvalidEventError(
                self._error_code, "it has no schema id, in its first bytes or in a header"
            )
        try:
            return Payload(msgspec.json.decode(value))
        except msgspec.DecodeError:
            if get_framed_payload(value, record.headers, VALUE_SCHEMA_HEADER):
                raise InvalidEventError("not-json", "it has a schema id: set schema_registry") from None
            raise

    def decode_key(self, record: Record) -> Payload:
        """Return the key of `record`: framed, a JSON object or string, plain text, or None.

        Raises:
            InvalidEventError: The key is none of these.
        """
        if record.key is None:
            return Payload(None)
        if framed := self._get_framed(record.key, record, KEY_SCHEMA_HEADER):
            return self._decode_framed(framed)
        if record.key.startswith((b"{", b'"')):
            with suppress(msgspec.DecodeError):
                return Payload(msgspec.json.decode(record.key))
        try:
            return Payload(record.key.decode())
        except UnicodeDecodeError:
            raise InvalidEventError(
                "invalid", "its key is neither text nor framed with a schema id"
            ) from None

    def _get_framed(self, payload: bytes | None, record: Record, header_name: str) -> bytes | None:
        if payload is None or not self.uses_registry:
            return None
        return get_framed_payload(payload, record.headers, header_name)

    def _decode_framed(self, framed: bytes) -> Payload:
        try:
            return Payload(*self._schemas.decode_payload(framed))
        except SchemaError as error:
            raise InvalidEventError(self._error_code, str(error)) from error
