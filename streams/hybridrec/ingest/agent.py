"""The ingest agents: one for each kind of event, fed by a batch consumer."""

from collections import Counter
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

import faust
import msgspec

from hybridrec.domain.events import Purchase
from hybridrec.domain.normalize import encode_event
from hybridrec.domain.responses import DeadLetter
from hybridrec.domain.timestamps import encode_timestamp
from hybridrec.ingest.consumer import BatchConsumer
from hybridrec.ingest.decoder import MAX_INLINE_RECORDS
from hybridrec.runtime import kafka
from hybridrec.runtime.agents import Agent
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import call_blocking, report_error, run_until_first_completes
from hybridrec.settings import InputKind, Settings
from hybridrec.store.alias_tasks import CONFIRMATION_DELAY_SECONDS, AliasTaskRunner
from hybridrec.store.connection import Store, open_store
from hybridrec.store.coordination import notify_workers
from hybridrec.store.erasures import EXACT_ID_PREFIX
from hybridrec.store.fields import count_ignored_fields
from hybridrec.store.row_writes import add_row_changes
from hybridrec.store.writer import (
    BatchWrite,
    PartitionBatch,
    apply_batch_write,
    build_batch_write,
    register_event_types,
)

ALIAS_POLL_INTERVAL_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class _WriteRequest:
    store: Store
    producer: kafka.Producer
    alias_tasks: AliasTaskRunner
    write: BatchWrite
    ignored_fields: Counter[str]  # by KIND.FIELD


class IngestAgent:
    """Registers the Faust agent that writes events of one kind. `consume_topics` feeds it."""

    def __init__(self, app: faust.App, kind: InputKind, settings: Settings, scheduler: Scheduler) -> None:
        self._kind = kind
        self._settings = settings
        self._scheduler = scheduler
        self._agent = Agent(
            app, _write_batch, name=f"{settings.name}.ingest.{kind}", topic_name=settings.topic(kind)
        )

    async def consume_topics(self) -> None:
        """Send batches from Kafka to the agent until cancelled. Raise `Problem` if a server fails."""
        settings = self._settings
        await kafka.prepare_topics(settings, [self._kind, "dead-letters"])
        async with open_store(settings) as store, kafka.open_producer(settings) as producer:
            type_codes = await register_event_types(store)
            alias_tasks = AliasTaskRunner(store, partial(_announce_erasures, producer))

            async def prepare_write(
                batches: list[PartitionBatch], is_live: bool
            ) -> Coroutine[Any, Any, bool]:
                # Dead letters go first: once the checkpoints have advanced, nothing would send them.
                if dead_letters := [letter for batch in batches for letter in batch.new_dead_letters]:
                    values = map(msgspec.json.encode, dead_letters)
                    await producer.send_records("dead-letters", values, _shrink_dead_letter)
                ignored_fields: Counter[str] = Counter()
                for batch in batches:
                    ignored_fields.update(
                        {f"{self._kind}.{name}": count for name, count in batch.ignored_fields.items()}
                    )
                write = await call_blocking(
                    partial(build_batch_write, self._kind, batches, type_codes, is_live=is_live),
                    on_thread=sum(len(batch.events) for batch in batches) > MAX_INLINE_RECORDS,
                )
                row_changes = [change for batch in batches for change in batch.row_changes]
                write = await add_row_changes(store, self._kind, write, row_changes, type_codes)
                request = _WriteRequest(
                    store=store,
                    producer=producer,
                    alias_tasks=alias_tasks,
                    write=write,
                    ignored_fields=ignored_fields,
                )
                return self._agent.call_handler(request)

            jobs = [BatchConsumer(self._kind, store, self._scheduler, prepare_write).consume_batches()]
            if self._kind == "purchases":
                jobs.append(self._poll_alias_tasks(store, alias_tasks))
            await run_until_first_completes(*jobs)

    async def _poll_alias_tasks(self, store: Store, alias_tasks: AliasTaskRunner) -> None:
        """Run confirmations, and the tasks of a crashed worker, a trim or a restore, until cancelled."""
        while True:
            await self._scheduler.wait_for_tick(ALIAS_POLL_INTERVAL_SECONDS)
            if await alias_tasks.run_tasks(CONFIRMATION_DELAY_SECONDS):
                await notify_workers(store)


async def _announce_erasures(producer: kafka.Producer, cutoffs_ms: list[tuple[str, int]]) -> None:
    """Write a `forget` for each (user, cutoff), which a store that is rebuilt from Kafka could not derive."""
    erasures = [
        Purchase(
            user=user,
            type="forget",
            timestamp=encode_timestamp(cutoff_ms),
            id=f"{EXACT_ID_PREFIX}{cutoff_ms}",
        )
        for user, cutoff_ms in cutoffs_ms
    ]
    await producer.send_records("purchases", map(encode_event, erasures))


def _shrink_dead_letter(value: bytes) -> bytes | None:
    """Return the encoded dead letter `value` with less of its record, or None if it has none left."""
    letter = msgspec.json.decode(value, type=DeadLetter)
    if not (letter.value_base64 or letter.key_base64 or letter.headers):
        report_error("dead letters are counted but not written: raise max.message.bytes on their topic")
        return None
    letter.value_base64 = letter.value_base64[: len(letter.value_base64) // 2]
    letter.key_base64 = None
    letter.headers = []
    letter.truncated = True
    return msgspec.json.encode(letter)


async def _write_batch(request: _WriteRequest) -> bool:
    """Write a batch of events to Redis, exactly once.

    Returns:
        False if the store's checkpoints were not the expected ones.
    """
    store = request.store
    result = await apply_batch_write(store, request.write)
    await notify_workers(store)
    if result.extended_erasures:
        await _announce_erasures(request.producer, result.extended_erasures)
    if result.has_alias_tasks:
        await request.alias_tasks.run_tasks()
        await notify_workers(store)
    if result.was_applied and request.ignored_fields:
        await count_ignored_fields(store, request.ignored_fields)
    return result.was_applied
