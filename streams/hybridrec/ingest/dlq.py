"""The dead-letter queue: building its records, and replaying them after a fix."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, cast

import msgspec
from aiokafka import ConsumerRecord
from xxhash import xxh3_64_hexdigest

from hybridrec.domain.changes import RowChange
from hybridrec.domain.events import (
    DECODE_ERRORS,
    EVENT_CLASSES,
    InvalidEventError,
    Purchase,
    Tagging,
    compute_vote_key,
)
from hybridrec.domain.normalize import encode_event
from hybridrec.domain.responses import DeadLetter, RecordHeader
from hybridrec.domain.schemas import KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER, Headers, SchemaUnavailableError
from hybridrec.domain.sources import RecordReader
from hybridrec.runtime import kafka
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.settings import InputKind, Settings
from hybridrec.store.connection import open_store
from hybridrec.store.coordination import notify_workers, read_flags
from hybridrec.store.row_writes import write_row_changes
from hybridrec.store.writer import register_event_types

# In base64, a value, a key and headers of these sizes still fit one Kafka record.
MAX_VALUE_BYTES = 700_000
MAX_KEY_BYTES = 20_000
MAX_HEADERS_JSON_BYTES = 20_000
MAX_ERROR_LENGTH = 500


class _OriginalRecord(NamedTuple):
    """What a dead letter keeps of its record."""

    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: Headers
    timestamp: int


class _Replay(NamedTuple):
    """The outcome of replaying one dead letter, and what to write for it."""

    outcome: str
    values: Sequence[bytes] = ()  # records for the input topic
    row_changes: Sequence[RowChange] = ()


def build_dead_letter(
    kind: InputKind, record: ConsumerRecord, errors: list[InvalidEventError], *, is_partial: bool = False
) -> DeadLetter:
    """Return the dead letter of `record`, read for events of `kind`, with the first of `errors`' codes."""
    value = record.value or b""
    return DeadLetter(
        topic=record.topic,
        partition=record.partition,
        offset=record.offset,
        code=errors[0].code,
        error="; ".join(dict.fromkeys(map(str, errors)))[:MAX_ERROR_LENGTH],
        value_base64=value[:MAX_VALUE_BYTES],
        truncated=len(value) > MAX_VALUE_BYTES or len(record.key or b"") > MAX_KEY_BYTES,
        kind=kind,
        received=record.timestamp,
        partial=is_partial,
        key_base64=record.key and record.key[:MAX_KEY_BYTES],
        headers=_select_headers(record.headers),
        tombstone=record.value is None,
    )


def _select_headers(headers: Headers) -> list[RecordHeader]:
    """Return all `headers` if they fit MAX_HEADERS_JSON_BYTES, else those with schema ids if they do."""
    all_headers = [RecordHeader(name, value) for name, value in headers]
    id_headers = [header for header in all_headers if header.name in (KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER)]
    for selection in (all_headers, id_headers):
        if len(msgspec.json.encode(selection)) <= MAX_HEADERS_JSON_BYTES:
            return selection
    return []


async def replay_dead_letters(settings: Settings) -> Counter[str]:
    """Send the events of each dead letter that `settings` can decode. Return the letters' counts by outcome.

    Each event gets an idempotency key from its record's origin, and keeps that record's time. So it counts
    once however often it is replayed, and it undoes no later update or erasure. A Debezium record's row
    changes are written to the store, with their original offsets.
    """
    readers = {kind: RecordReader(kind, settings) for kind in EVENT_CLASSES}
    seen_origins = set()
    outcomes = Counter[str]()
    await kafka.create_topics(settings)
    async with (
        kafka.open_producer(settings) as producer,
        aclosing(kafka.follow_topic(settings, "dead-letters", stop_at_end=True)) as batches,
    ):
        async for records in batches:
            replays_by_kind: dict[InputKind, list[_Replay]] = {kind: [] for kind in EVENT_CLASSES}
            for letter in decode_dead_letters(records):
                if _format_origin(letter) in seen_origins:
                    continue
                seen_origins.add(_format_origin(letter))
                kind = cast(InputKind, letter.kind)
                replay = await _replay_letter(letter, readers[kind])
                outcomes[replay.outcome] += 1
                replays_by_kind[kind].append(replay)
            for kind, replays in replays_by_kind.items():
                values = [value for replay in replays for value in replay.values]
                await producer.send_records(kind, values)
                if row_changes := [change for replay in replays for change in replay.row_changes]:
                    await _store_row_changes(settings, kind, row_changes)
    return outcomes


async def _store_row_changes(settings: Settings, kind: InputKind, row_changes: list[RowChange]) -> None:
    """Write replayed `row_changes`, once no backup pauses ingest."""
    async with open_store(settings) as store:

        async def is_unpaused() -> bool:
            return not (await read_flags(store)).is_paused

        await Scheduler().wait_until(is_unpaused)
        await write_row_changes(store, kind, row_changes, await register_event_types(store))
        await notify_workers(store)


def _format_origin(letter: DeadLetter) -> str:
    """Return a text that identifies the original record. Stored idempotency keys are derived from it."""
    return f"{letter.kind} {letter.topic} {letter.partition} {letter.offset} {letter.received}"


async def _replay_letter(letter: DeadLetter, reader: RecordReader) -> _Replay:
    """Decode the record of `letter` with `reader`."""
    # An item's fields and a table's row can be written again, but a purchase or a vote would count twice.
    is_idempotent = letter.kind == "items" or letter.topic in reader.tables
    if letter.partial and (not is_idempotent or letter.code == "wrong-length"):
        return _Replay("already counted")
    if letter.truncated:  # a prefix of a Protobuf message or of a key could still be decoded
        return _Replay("cut short")
    record = _OriginalRecord(
        partition=letter.partition,
        offset=letter.offset,
        key=letter.key_base64,
        value=None if letter.tombstone else letter.value_base64,
        headers=[(header.name, header.value_base64) for header in letter.headers],
        timestamp=letter.received,
    )
    try:
        await reader.fetch_schemas(letter.topic, [record])
        result = reader.read_events(letter.topic, record)
        if letter.partial and result.field_errors:
            return _Replay("already counted")
        for index, event in enumerate(result.events):
            _pin_to_origin(event, index, letter)
        return _Replay("replayed", list(map(encode_event, result.events)), result.row_changes)
    except (*DECODE_ERRORS, SchemaUnavailableError):
        return _Replay("still unreadable")


def _pin_to_origin(event: Any, index: int, letter: DeadLetter) -> None:
    """Give event number `index` of `letter` an idempotency key and its original time, in place."""
    event_id = xxh3_64_hexdigest(f"{_format_origin(letter)} {index}".encode())
    if isinstance(event, Tagging):
        event.vote_key = event.vote_key or compute_vote_key(
            event_id, str(event.item), event.user, event.remove, event.tags or ()
        )
        return
    if isinstance(event, Purchase) and event.id is None:
        event.id = event_id
    if letter.received > 0:
        event.timestamp = (
            letter.received if event.timestamp is None else min(event.timestamp, letter.received)
        )


def decode_dead_letters(records: Iterable[ConsumerRecord]) -> list[DeadLetter]:
    """Return the dead letters among `records`, skipping what another producer wrote to the topic."""
    letters = []
    for record in records:
        with suppress(msgspec.DecodeError):
            letters.append(msgspec.json.decode(record.value or b"", type=DeadLetter))
    return [letter for letter in letters if letter.kind in EVENT_CLASSES]
