"""Publisher sessions: one publisher for each shard, fenced by Kafka.

Live workers divide the shards among them. Before it publishes for a shard, a worker

1. fences the transactional id of the shard's previous publisher, so that Kafka rejects that publisher's
   writes even if it is only paused; and
2. stores its own id as the shard's publisher, unless another worker has done so in between.

A transactional id is used for one session only, so a fenced worker cannot resume under it.

If Redis loses step 2 in a failover, the next publisher does not know whom to fence. A session therefore also
checks that it is the stored publisher between writing a transaction's records and committing them: any later
publisher's records then have later offsets.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaProducer, errors

from hybridrec.errors import Problem
from hybridrec.runtime import kafka
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import run_to_completion
from hybridrec.settings import OutputKind
from hybridrec.store import coordination
from hybridrec.store.connection import Store
from hybridrec.store.state import StoreState

SESSION_TIMEOUT_MS = 4000  # after its last heartbeat, for which a worker keeps its shards


class FencedError(Problem):
    """Another worker has taken over a shard. Start a new session for the remaining shards."""


class PublisherSession:
    """Ownership of some shards under one transactional id.

    Attributes:
        assigned_shards: The shards that this worker should own, by the latest group membership.
    """

    def __init__(
        self, store: Store, worker_id: str, transactional_id: str, producer: AIOKafkaProducer
    ) -> None:
        self.store = store
        self.worker_id = worker_id
        self.transactional_id = transactional_id
        self.assigned_shards: list[int] = []
        self._producer = producer

    async def send_heartbeats(self, scheduler: Scheduler) -> None:
        """Stay in the publishers' group, and update `assigned_shards`, until cancelled."""
        while True:
            members = await coordination.send_heartbeat(
                self.store, "publishers", self.worker_id, session_timeout_ms=SESSION_TIMEOUT_MS
            )
            member_index = list(members).index(self.worker_id)
            self.assigned_shards = list(self.store.shards[member_index :: len(members)])
            await scheduler.wait_for_tick()

    async def claim_shards(self, store_state: StoreState) -> list[int]:
        """Take over the assigned shards. Return those that this publisher already owns in `store_state`."""
        publisher_ids = store_state.publisher_ids
        assigned_shards = self.assigned_shards
        previous_ids = {
            shard: publisher_ids[shard]
            for shard in assigned_shards
            if publisher_ids[shard] != self.transactional_id
        }
        for previous_id in set(previous_ids.values()) - {""}:
            async with kafka.open_transactional_producer(self.store.settings, previous_id):
                pass  # starting a producer with this id fences its previous one
        if previous_ids:
            await coordination.replace_publishers(self.store, previous_ids, self.transactional_id)
        return [shard for shard in assigned_shards if shard not in previous_ids]

    async def publish_records(self, kind: OutputKind, values: Mapping[str, bytes | None]) -> set[str]:
        """Write `values` by key to the topic of `kind`, in one transaction. None is a tombstone.

        Returns:
            The keys that got a tombstone because the topic refuses the size of their value.

        Raises:
            FencedError: Another worker has fenced this publisher, or Redis lost its claim on a shard.
        """
        if not values:
            return set()
        settings = self.store.settings

        async def verify_ownership() -> None:
            publisher_ids = await coordination.read_publisher_ids(
                self.store, self.store.group_by_shard(values)
            )
            if publisher_ids != {self.transactional_id}:
                raise FencedError("this publisher no longer owns a shard")

        return await self._run_transaction(
            kafka.write_transaction(self._producer, settings, settings.topic(kind), values, verify_ownership)
        )

    async def write_markers(self, kinds: Iterable[OutputKind]) -> None:
        """Append a commit marker, and no record, to every partition of the topics of `kinds`.

        Raises:
            FencedError: Another worker has fenced this publisher.
        """
        await self._run_transaction(
            kafka.write_markers(self._producer, map(self.store.settings.topic, kinds))
        )

    async def _run_transaction[Result](self, transaction: Awaitable[Result]) -> Result:
        """Await `transaction`, even if cancelled. Raise `FencedError` if this publisher has been fenced."""
        with kafka.translate_kafka_errors(self.store.settings):
            try:
                # A transaction left open by a cancellation would block read_committed consumers.
                return await run_to_completion(transaction)
            except (errors.ProducerFenced, errors.InvalidProducerEpoch, errors.InvalidTxnState) as error:
                raise FencedError("another worker has taken over a shard") from error


@asynccontextmanager
async def open_session(store: Store, worker_id: str) -> AsyncIterator[PublisherSession]:
    """Open a session under a new transactional id. On cancellation, the worker leaves the group at once."""
    transactional_id = store.settings.publisher_id_prefix + uuid.uuid4().hex
    async with kafka.open_transactional_producer(store.settings, transactional_id) as producer:
        try:
            yield PublisherSession(store, worker_id, transactional_id, producer)
        except asyncio.CancelledError:
            await coordination.leave_group(store, "publishers", worker_id)
            raise
