"""Reading events from Kafka records: those of hybridrec's input topics, and of the `[[sources]]`."""

from collections.abc import Iterator, Sequence
from datetime import UTC
from typing import Any

import msgspec

from hybridrec.domain.debezium import TableReader
from hybridrec.domain.events import TIMESTAMP_FIELDS, InvalidEventError, validate_record_size
from hybridrec.domain.mapping import ABSENT, FieldMapping, resolve_path
from hybridrec.domain.normalize import RecordEvents, normalize_record
from hybridrec.domain.payloads import PayloadDecoder, Record
from hybridrec.domain.schemas import SchemaCache
from hybridrec.settings import InputKind, Settings, Source

PROTOBUF_ZERO_MEANS_UNSET = ("id", "alternate_id", *TIMESTAMP_FIELDS)  # proto3 cannot tell the two apart


class RecordReader:
    """Reads events of one kind from the records of every topic that carries them.

    Attributes:
        sources: The sources of each input topic. The list is empty for hybridrec's own topic.
        tables: The reader of each topic in the `debezium` format.
    """

    def __init__(self, kind: InputKind, settings: Settings) -> None:
        self._kind = kind
        self._settings = settings
        self._schemas = SchemaCache(settings)
        self.sources: dict[str, list[SourceReader]] = {topic: [] for topic in settings.get_input_topics(kind)}
        for source in settings.sources:
            if source.kind == kind:
                self.sources[source.topic].append(SourceReader(source, settings, self._schemas))
        self.tables = {
            topic: TableReader([reader.source for reader in readers], readers[0].decoder, settings)
            for topic, readers in self.sources.items()
            if readers and readers[0].source.format == "debezium"
        }

    def find_first_unresolved(self, topic: str, records: Sequence[Record]) -> int | None:
        """Return the index of the first of `records` of `topic` that needs `fetch_schemas`, or None."""
        for index, schema_id in self._iter_schema_ids(topic, records):
            if not self._schemas.is_resolved(schema_id):
                return index
        return None

    async def fetch_schemas(self, topic: str, records: Sequence[Record]) -> None:
        """Fetch and cache the schemas of `records` of `topic`. Call it before `read_events`.

        Raises:
            Problem: The schema registry is not configured, is unreachable or refuses the request.
        """
        await self._schemas.fetch_schemas(schema_id for _, schema_id in self._iter_schema_ids(topic, records))

    def read_events(self, topic: str, record: Record) -> RecordEvents:
        """Return all events in one `record` of `topic`. If any is invalid, raise one of DECODE_ERRORS."""
        validate_record_size(record.value or b"")
        if topic not in self.sources:
            raise InvalidEventError("invalid", f"no source reads the topic {topic}")
        if sources := self.sources[topic]:
            sources = [source for source in sources if not source.is_before_since(record)]
            if sources and topic in self.tables:
                return self.tables[topic].read_changes(record)
            objects = [fields for source in sources for fields in source.extract_fields(record)]
        elif record.value:
            objects = [msgspec.json.decode(record.value)]
        else:
            raise InvalidEventError("not-json", "the record has no value")
        return normalize_record(self._kind, objects, self._settings)

    def _iter_schema_ids(self, topic: str, records: Sequence[Record]) -> Iterator[tuple[int, bytes]]:
        """Yield (index, schema id) for each schema that one of `records` needs, in order."""
        if sources := [source for source in self.sources.get(topic, ()) if source.decoder.uses_registry]:
            for index, record in enumerate(records):
                for source in sources:
                    for schema_id in source.iter_schema_ids(record):
                        yield index, schema_id


class SourceReader:
    """Deserializes the records of one source topic, and applies the source's mapping."""

    def __init__(self, source: Source, settings: Settings, schemas: SchemaCache) -> None:
        self.source = source
        self.decoder = PayloadDecoder(source, settings, schemas)
        self.mapping = FieldMapping(
            fields=source.fields, each=source.each, values=source.values, where=source.where
        )
        self._has_item_keys = source.kind == "items" and source.each is None
        since = source.since
        self._since_ms = since.replace(tzinfo=since.tzinfo or UTC).timestamp() * 1000 if since else 0

    def is_before_since(self, record: Record) -> bool:
        """Return whether `since` excludes `record`. It never excludes one without a Kafka timestamp."""
        return 0 < record.timestamp < self._since_ms

    def iter_schema_ids(self, record: Record) -> Iterator[bytes]:
        """Yield the ids of the schemas that reading `record` needs."""
        if not self.is_before_since(record):
            needs_key = self.source.format == "debezium" or (record.value is None and self._has_item_keys)
            yield from self.decoder.iter_schema_ids(record, include_key=needs_key)

    def extract_fields(self, record: Record) -> list[dict[str, Any]]:
        """Return the fields of each event in `record`; none if `where` excludes it.

        In a topic of items, a tombstone hides the item that its key names until the item's next record.
        """
        if record.value is None:
            if self._has_item_keys and record.key:
                return [{"item": self._read_item_id(record), "tombstone": True}]
            return []
        content, schema = self.decoder.decode_value(record)
        objects = self.mapping.map_record(content)
        if schema and schema.schema_type == "PROTOBUF":
            for fields in objects:
                fields.update({name: None for name in PROTOBUF_ZERO_MEANS_UNSET if fields.get(name) == 0})
        return [fields | {"tombstone": None} for fields in objects] if self._has_item_keys else objects

    def _read_item_id(self, record: Record) -> Any:
        """Return the item id in the key of `record`: plain text, or a structure with the id's field."""
        key = self.decoder.decode_key(record).content
        if not isinstance(key, dict):
            return key
        for path in self.mapping.get_paths("item"):
            name = path.rpartition(".")[2]
            for key_path in (path, name, f"payload.{name}"):
                if (item_id := resolve_path(key, key_path)) is not ABSENT:
                    return item_id
        raise InvalidEventError("invalid", "the tombstone's key has no field with the item's id")
