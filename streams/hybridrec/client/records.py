"""Decoding the records of the output topics, and following those topics."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec

from hybridrec.domain.responses import ColdStart, DeadLetter, ModelRecord, Recommendations
from hybridrec.runtime import kafka
from hybridrec.settings import OutputKind, Settings

type RecordDecoder[Record] = Callable[[bytes, bytes | None], Record]  # takes a key and a value


def decode_list(key: bytes, value: bytes | None) -> Recommendations:
    """Decode a published list. The tombstone of an erased user is a list with no items."""
    if value:
        return msgspec.json.decode(value, type=Recommendations)
    return Recommendations(user=key.decode(), items=[], source="popular", model=0)


def decode_cold_start(key: bytes, value: bytes | None) -> ColdStart:
    """Decode a cold-start record. The tombstone of an item that is no longer cold has model 0."""
    if value:
        return msgspec.json.decode(value, type=ColdStart)
    return ColdStart(item=key.decode(), users=[], similar=[], tags=[], model=0)


def decode_model_record(_key: bytes, value: bytes | None) -> ModelRecord:
    """Decode a record of the models topic, which has no tombstones."""
    return msgspec.json.decode(value or b"", type=ModelRecord)


def decode_dead_letter(_key: bytes, value: bytes | None) -> DeadLetter:
    """Decode a record of the dead-letters topic, which has no tombstones."""
    return msgspec.json.decode(value or b"", type=DeadLetter)


async def follow_records[Record](
    settings: Settings, kind: OutputKind, decode: RecordDecoder[Record], idle_timeout_seconds: float | None
) -> AsyncGenerator[list[Record]]:
    """Yield the topic of `kind` in non-empty batches, from its beginning. It is created if it is absent."""
    await kafka.create_topics(settings)
    batches = kafka.follow_topic(settings, kind, idle_timeout_seconds=idle_timeout_seconds)
    async with aclosing(batches):
        async for records in batches:
            yield [decode(record.key, record.value) for record in records]
