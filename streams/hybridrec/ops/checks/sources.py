"""Checks of the source mappings, on the latest records of their topics."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from aiokafka import TopicPartition

from hybridrec.domain.column_types import is_encoded_decimal
from hybridrec.domain.events import (
    DECODE_ERRORS,
    TIMESTAMP_FIELDS,
    Event,
    Purchase,
    to_invalid_event_error,
)
from hybridrec.domain.mapping import ABSENT, resolve_path
from hybridrec.domain.sources import RecordReader
from hybridrec.ops.checks.result import CheckResult
from hybridrec.runtime import kafka
from hybridrec.settings import Settings, Source
from hybridrec_core.data.columns.timestamps import DAY_MS, MAX_TIMESTAMP_MS

SAMPLE_RECORDS_PER_PARTITION = 20
EXAMPLE_COUNT = 3
MAX_VALUE_LENGTH = 80  # characters
MIN_PLAUSIBLE_TIME_MS = 365 * DAY_MS  # an earlier time is a number of days, or a default of 0


class _SampledEvent(NamedTuple):
    event: Event
    default_time_ms: int  # what ingest uses if the event has no time; -1 for the time of reading


async def check_source(settings: Settings, source: Source, partitions: list[TopicPartition]) -> CheckResult:
    """Check that the latest records of `partitions` decode into events by the mapping `source`."""
    if not partitions:
        message = f"the topic {source.topic} does not exist, or this user may not describe it"
        return CheckResult(False, message)
    records = await kafka.fetch_latest_records(settings, partitions, SAMPLE_RECORDS_PER_PARTITION)
    reader = RecordReader(source.kind, settings.model_copy(update={"sources": (source,)}))
    await reader.fetch_schemas(source.topic, records)
    events = []
    errors = []
    deletion_count = 0
    for record in records:
        location = f"partition {record.partition}, offset {record.offset}"
        try:
            result = reader.read_events(source.topic, record)
        except DECODE_ERRORS as error:
            errors.append(f"{location}: {to_invalid_event_error(error)}")
            continue
        if result.unknown_fields:
            return CheckResult(
                False, f"{source.topic}: {source.kind} have no field {result.unknown_fields[0]!r}"
            )
        events += [_SampledEvent(event, record.timestamp) for event in result.events]
        for change in result.row_changes:
            events += [_SampledEvent(event, change.event_time_ms) for event in change.events]
        deletion_count += any(change.operation in ("delete", "truncate") for change in result.row_changes)
        errors += [f"{location}: {error}" for error in result.field_errors[:1]]
    if records and deletion_count == len(records) and not events:
        return CheckResult(True, f"{source.topic}: its latest {len(records)} records are deletions")
    return _summarize_sample(source, len(records), events, errors)


def _summarize_sample(
    source: Source, record_count: int, events: Sequence[_SampledEvent], errors: Sequence[str]
) -> CheckResult:
    """Return the result for `source`, of which `record_count` records decoded into `events` and `errors`."""
    summary = f"{source.topic}: its latest {record_count} records give {len(events)} {source.kind}"
    if errors:
        message = f"{summary} and {len(errors)} dead letters, as at {errors[0]}. Check `fields` and `values`"
        return CheckResult(False, message)
    if not record_count:
        return CheckResult(True, summary)
    if not events:
        return CheckResult(False, f"{summary}. Check `where`, `each` and `since`")
    event_fields = [msgspec.to_builtins(event) for event, _ in events]
    for name, path in source.fields.items():
        # Decoding moves `tag` into `tags`, so `tag` is always absent.
        if name != "tag" and all(resolve_path(fields, name) in (None, ABSENT) for fields in event_fields):
            return CheckResult(False, f"{summary}, but none has its {name}: nothing stands at {path}")
    for fields, sampled in zip(event_fields, events, strict=True):
        if symptom := _find_misread_value(source, fields):
            return CheckResult(False, f"{summary}, but {symptom}:\n    {_format_event(sampled)}")
    examples = "".join(f"\n    {_format_event(sampled)}" for sampled in events[-EXAMPLE_COUNT:])
    return CheckResult(True, f"{summary}, such as{examples}")


def _find_misread_value(source: Source, fields: dict[str, Any]) -> str | None:
    """Return the symptom and the remedy, if the event with these `fields` was evidently misread."""
    remedy = "" if source.format == "debezium" else '. For Debezium\'s records, set format = "debezium"'
    if fields.get("timestamp") is not None and fields["timestamp"] < MIN_PLAUSIBLE_TIME_MS:
        return f"a time is in 1970{remedy}"
    if source.format == "json" and any(is_encoded_decimal(fields.get(name)) for name in ("user", "item")):
        return f"an id is a number in base64{remedy}"
    return None


def _format_event(sampled: _SampledEvent) -> str:
    """Return the event as one line of JSON, with its times in ISO 8601 and long values cut."""
    fields = msgspec.to_builtins(sampled.event)
    if not fields.get("tombstone"):
        fields.pop("tombstone", None)
    if isinstance(sampled.event, Purchase) and sampled.default_time_ms > 0:
        fields.setdefault("timestamp", sampled.default_time_ms)
    for name, value in fields.items():
        if name in TIMESTAMP_FIELDS and value is not None:
            fields[name] = datetime.fromtimestamp(min(value, MAX_TIMESTAMP_MS) // 1000, UTC)
        elif len(str(value)) > MAX_VALUE_LENGTH:
            fields[name] = f"{str(value)[:MAX_VALUE_LENGTH]}…"
    return msgspec.json.encode(fields).decode()
