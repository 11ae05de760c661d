"""Decoding Kafka records into normalized events and dead letters."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from aiokafka import ConsumerRecord

from hybridrec.domain.changes import InvalidRowError
from hybridrec.domain.events import (
    DECODE_ERRORS,
    MAX_RECORD_BYTES,
    Event,
    InvalidEventError,
    ItemUpdate,
    to_invalid_event_error,
    validate_event_type,
)
from hybridrec.domain.normalize import RecordEvents
from hybridrec.domain.sources import RecordReader
from hybridrec.ingest.dlq import build_dead_letter
from hybridrec.ingest.json_events import JsonEventDecoder
from hybridrec.runtime.tasks import call_blocking
from hybridrec.settings import InputKind
from hybridrec.store.connection import Store
from hybridrec.store.fields import count_feature_lengths
from hybridrec.store.writer import PartitionBatch

MAX_INLINE_RECORDS = 1000  # a larger batch is decoded and packed on a thread


class BatchDecoder:
    """Decodes the records of every topic that carries events of one kind."""

    def __init__(self, kind: InputKind, store: Store) -> None:
        self._kind = kind
        self._store = store
        self.reader = RecordReader(kind, store.settings)
        self._json_decoder = JsonEventDecoder(kind)

    async def fill_batch(self, batch: PartitionBatch, records: list[ConsumerRecord]) -> None:
        """Add the events, dead letters and ignored fields of `records` to `batch`.

        An invalid event rejects its whole record. An invalid optional field gives a partial dead letter.
        The schemas of `records` must be resolved in `reader`.
        """
        on_thread = len(records) > MAX_INLINE_RECORDS
        has_fast_path = not self.reader.sources[batch.partition.topic] and self._kind != "items"
        if has_fast_path and await call_blocking(
            partial(self._try_decode_all, batch, records), on_thread=on_thread
        ):
            return
        results = await call_blocking(partial(self._decode_each, batch, records), on_thread=on_thread)
        if self._kind == "items":
            await self._check_feature_lengths(results)
        for record, result in zip(records, results, strict=True):
            if result.field_errors:
                batch.dead_letters.append(
                    build_dead_letter(self._kind, record, result.field_errors, is_partial=True)
                )
            batch.ignored_fields.update(result.unknown_fields)
            batch.row_changes += result.row_changes
            batch.row_timestamps += [record.timestamp] * len(result.row_changes)
            batch.events += result.events
            batch.offsets += [record.offset] * len(result.events)
            batch.kafka_timestamps += [record.timestamp] * len(result.events)

    def _decode_each(self, batch: PartitionBatch, records: list[ConsumerRecord]) -> list[RecordEvents]:
        """Return the events of each of `records`. An invalid one only adds a dead letter to `batch`."""
        results = []
        for record in records:
            try:
                result = self.reader.read_events(batch.partition.topic, record)
            except DECODE_ERRORS as error:
                result = RecordEvents(
                    row_changes=error.row_changes if isinstance(error, InvalidRowError) else []
                )
                batch.dead_letters.append(
                    build_dead_letter(self._kind, record, [to_invalid_event_error(error)])
                )
            results.append(result)
        return results

    def _try_decode_all(self, batch: PartitionBatch, records: list[ConsumerRecord]) -> bool:
        """Fill `batch` straight from JSON, which is several times as fast as `normalize_event`.

        Returns False, with `batch` unchanged, unless every field of every record is valid.
        """
        values = [record.value or b"" for record in records]
        if max(map(len, values), default=0) > MAX_RECORD_BYTES:
            return False
        try:
            events, unknown_fields = self._json_decoder.decode_values(values)
            if self._kind == "purchases":
                for event_type in {event.type for event in events}:
                    validate_event_type(event_type, self._store.settings)
        except DECODE_ERRORS:
            return False
        batch.events = events
        batch.offsets = [record.offset for record in records]
        batch.kafka_timestamps = [record.timestamp for record in records]
        batch.ignored_fields = unknown_fields
        return True

    async def _check_feature_lengths(self, results: list[RecordEvents]) -> None:
        """Report, in `results`, each feature vector whose length is not the configured or the commonest one.

        The vector is stored all the same, and the catalogue uses it if its length becomes the commonest.
        """
        length_counts = Counter(
            length for result in results for _, length in _iter_vectors(result.list_all_events())
        )
        if not length_counts:
            return
        configured_length = self._store.settings.feature_length
        expected_length = configured_length or await count_feature_lengths(self._store, length_counts)
        for result in results:
            for update, length in _iter_vectors(result.list_all_events()):
                if length != expected_length and update.checked:
                    result.unknown_fields.append("features (wrong length)")
                elif length != expected_length:
                    message = f"{length} features, where the catalogue's items have {expected_length}"
                    result.field_errors.append(InvalidEventError("wrong-length", message))


def _iter_vectors(events: Iterable[Event]) -> Iterator[tuple[ItemUpdate, int]]:
    """Yield each of `events` that sets a feature vector, with the vector's length."""
    for event in events:
        if isinstance(event, ItemUpdate) and event.features:
            yield event, len(event.features)
