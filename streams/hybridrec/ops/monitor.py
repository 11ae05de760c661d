"""Periodic samples of the whole deployment. They are held in memory, so they are available in an outage.

The struct names are public, as OpenAPI schema names.
"""

import asyncio
import socket
import time
import uuid
from collections import deque

import msgspec
from aiokafka import TopicPartition
from msgspec import Struct

from hybridrec.domain.responses import ModelRecord
from hybridrec.ingest.gaps import GapError
from hybridrec.ops import lag
from hybridrec.ops.dead_letters import DeadLetterSampler
from hybridrec.ops.health import Worker, decode_workers, describe_problems
from hybridrec.ops.rejections import RejectionDetector
from hybridrec.ops.stalls import StallDetector, describe_unread_topic
from hybridrec.ops.summary import MAX_HEALTHY_BACKLOG, Summary, classify_state
from hybridrec.runtime import kafka
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import TaskHealth, retry_forever, run_until_first_completes
from hybridrec.serve.recommender import Recommender
from hybridrec.settings import Settings
from hybridrec.store import coordination, models, offsets, publications
from hybridrec.store.connection import Store, open_store
from hybridrec.store.fields import read_ignored_fields
from hybridrec.store.state import StoreState, read_store_state

SAMPLE_INTERVAL_SECONDS = 2
REDIS_PHASE_SECONDS = 0.1  # Redis is sampled just after Kafka, so that the lag uses fresh watermarks
MAX_SAMPLE_COUNT = 450  # 15 minutes
SESSION_TIMEOUT_MS = 8000  # how long a worker is listed after its latest heartbeat
MICROSECONDS_PER_SECOND = 1_000_000


class Sample(Struct):
    """The deployment's gauges and cumulative counters at `time`, in epoch seconds."""

    time: float
    lag: int | None  # None while Kafka is unreachable
    owed: int  # pending list updates
    backfill_lists: int  # that a running or due backfill has yet to check
    pending_cold_starts: int
    workers: int
    redis_bytes: int
    redis_limit_bytes: int
    model: int
    # The remaining fields are the store's counters, which `CounterName` describes.
    purchases: int
    users: int
    tags: int
    read: int
    read_ms: int
    refreshed: int
    refresh_ms: int
    judged: int
    hits: int
    popular_hits: int


class Overview(Struct):
    """One worker's view of the deployment. `kafka` and `redis` are its connection errors, or null.

    `ignored_fields` counts the events that had an unknown field, by `KIND.FIELD`. `items` counts the
    item ids, and is null until the worker has loaded the catalogue. `served_model` is the version that it
    serves, which follows `model` after a moment.
    """

    name: str
    kafka: str | None
    redis: str | None
    samples: list[Sample]
    workers: list[Worker]
    dead_letters: dict[str, int]
    ignored_fields: dict[str, int]
    model: ModelRecord | None
    pinned: bool
    summary: Summary
    items: int | None = None
    served_model: int = 0


class Monitor:
    """Samples Kafka and Redis, and reports this worker's health to the other workers.

    Attributes:
        task_health: The health of each of this worker's agents, by name. The worker adds the entries.
        fallback_list_count: The lists that this worker served without their history. The route adds to it.
        recommender: The one that this worker serves from, whose scenarios are checked. The backend sets it.
        stalls: The partitions that make no progress.
        dead_letters: Finds examples of dead letters, on request.
    """

    def __init__(self, settings: Settings, scheduler: Scheduler) -> None:
        self.task_health: dict[str, TaskHealth] = {}
        self.fallback_list_count = 0
        self.recommender: Recommender | None = None
        self.stalls = StallDetector(settings, scheduler.clock)
        self.dead_letters = DeadLetterSampler(settings, scheduler.clock)
        self._rejections = RejectionDetector(scheduler.clock)
        self._gap_errors: dict[str, str] = {}  # each agent's latest error about an offset gap
        self._settings = settings
        self._scheduler = scheduler
        self._member_id = uuid.uuid4().hex
        self._start_time = scheduler.clock.get_epoch_seconds()
        self._kafka_health = TaskHealth()
        self._redis_health = TaskHealth()
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLE_COUNT)
        self._workers: list[Worker] = []
        self._store_state: StoreState | None = None
        self._ignored_fields: dict[str, int] = {}
        self._active_model: ModelRecord | None = None
        self._watermarks: dict[TopicPartition, lag.Watermarks] | None = None
        self._checkpoint_hashes: lag.CheckpointHashes = []
        self._recreated_topics: set[str] = set()  # those that end before a checkpoint

    @property
    def has_ingest_stopped(self) -> bool:
        """Whether no worker ingests, an input topic was recreated, or its records are not being read."""
        if not any("ingest" in worker.roles for worker in self._workers):
            return True
        stuck_topics = {partition.topic for partition in self.stalls.find_stuck_partitions()}
        stuck_input_topics = stuck_topics.difference(self.stalls.output_topics)
        return bool(self._list_recreated_topics() or self.stalls.find_unread_topics() or stuck_input_topics)

    def find_stuck_tasks(self) -> list[str]:
        """Return the names in `task_health` without a heartbeat for `settings.stuck_after` seconds."""
        cutoff_time = time.monotonic() - self._settings.stuck_after
        return [name for name, health in self.task_health.items() if health.heartbeat_time < cutoff_time]

    def list_scenario_problems(self) -> list[str]:
        """Return the problems of the scenarios of `recommender`; none before the first item has arrived."""
        if self.recommender is None or not self.recommender.follower.state.catalogue.records:
            return []
        return self.recommender.list_scenario_problems()

    def get_overview(self) -> Overview:
        """Return the samples, and the latest known state of the deployment. It contacts no server."""
        store_state = self._store_state
        return Overview(
            name=self._settings.name,
            kafka=self._kafka_health.error_message or None,
            redis=self._redis_health.error_message or None,
            samples=list(self._samples),
            workers=self._workers,
            dead_letters=store_state.dead_letter_counts if store_state else {},
            ignored_fields=self._ignored_fields,
            model=self._active_model,
            pinned=store_state is not None and store_state.is_pinned,
            summary=self._summarize_state(),
        )

    async def run_monitor(self) -> None:
        """Sample both servers every SAMPLE_INTERVAL_SECONDS until cancelled, and retry after any failure."""
        await run_until_first_completes(
            retry_forever(self._poll_kafka, self._scheduler, self._kafka_health),
            retry_forever(self._poll_redis, self._scheduler, self._redis_health),
        )

    def _get_served_version(self, store_state: StoreState) -> int:
        """Return the model version of `recommender` or, without one, the version that should be served."""
        if self.recommender is None:
            return store_state.active_model_version
        return self.recommender.follower.state.model.version

    def _summarize_state(self) -> Summary:
        """Return the deployment's state and problems, as of the latest sample."""
        outages = [health.error_message for health in (self._kafka_health, self._redis_health)]
        problems = [outage for outage in outages if outage]
        store_state = self._store_state
        if self._redis_health.error_message or store_state is None or not self._samples:
            return Summary(state="failing" if problems else "starting", problems=problems)
        sample = self._samples[-1]
        problems = describe_problems(self._workers, problems)
        if store_state.dead_letter_counts and not (sample.read or sample.purchases or problems):
            problems.append("every record so far was rejected: the dead letters give the cause")
        last_event_time = max(store_state.get_changelog_heads("users")) / MICROSECONDS_PER_SECOND
        state = classify_state(
            event_count=sample.purchases,
            backlog_size=max(sample.lag or 0, sample.owed),
            has_model=self._get_served_version(store_state) > 0,
            idle_seconds=sample.time - last_event_time,
        )
        if sample.lag is None:
            state = "starting"  # Kafka has not answered yet
        start_times = (worker.training_since for worker in self._workers if worker.training_since)
        training_since = min(start_times, default=None)
        has_trainer = any("train" in worker.roles for worker in self._workers)
        is_first_due = sample.purchases > 0 and not sample.model
        is_training_due = is_first_due or models.get_training_request(store_state) is not None
        return Summary(
            state="failing" if problems else state,
            problems=problems,
            last_event=last_event_time or None,
            training=training_since is not None or (has_trainer and is_training_due),
            training_since=training_since,
        )

    async def _poll_kafka(self) -> None:
        """Keep the watermarks current until a request fails, then discard them."""
        settings = self._settings
        topics = [*lag.list_input_topics(settings), *self.stalls.output_topics]
        try:
            async with (
                kafka.open_consumer(settings) as consumer,
                kafka.open_consumer(settings, isolation_level="read_uncommitted") as uncommitted_consumer,
            ):
                while True:
                    earlier_hashes = self._checkpoint_hashes
                    partitions = await kafka.list_partitions(consumer, topics)
                    request = uncommitted_consumer.end_offsets(partitions)
                    high_watermarks = await kafka.await_with_timeout(request, uncommitted_consumer)
                    watermarks = self._watermarks = await lag.fetch_watermarks(consumer, partitions)
                    stable_offsets = {partition: high for partition, (_, high) in watermarks.items()}
                    self.stalls.record_stable_offsets(stable_offsets, high_watermarks)
                    self._recreated_topics = lag.find_recreated_topics(settings, earlier_hashes, watermarks)
                    self._kafka_health.error_message = ""
                    await self._scheduler.wait_for_tick(SAMPLE_INTERVAL_SECONDS)
        finally:
            self._watermarks = None

    async def _poll_redis(self) -> None:
        """Send heartbeats and record samples until a request fails. Leave the group when cancelled."""
        async with open_store(self._settings) as store:
            try:
                while True:
                    await self._send_heartbeat(store)
                    await self._record_sample(store)
                    self._redis_health.error_message = ""
                    await self._scheduler.wait_for_tick(
                        SAMPLE_INTERVAL_SECONDS, phase_seconds=REDIS_PHASE_SECONDS
                    )
            except asyncio.CancelledError:
                await coordination.leave_group(store, "workers", self._member_id)
                raise

    async def _send_heartbeat(self, store: Store) -> None:
        """Report this worker's health to the group, and update the list of live workers."""
        errors = self._collect_agent_errors()
        troubles = sorted(set(errors.values()))
        troubles += self.stalls.describe_stalls()
        troubles += self._rejections.describe_rejections()
        troubles += self.list_scenario_problems()
        if self._watermarks is not None:
            troubles += lag.describe_unreadable_topics(
                self._settings, self._watermarks, self._recreated_topics
            )
        problems = [self.task_health[name].problem for name in errors]
        gaps = [problem for problem in problems if isinstance(problem, GapError)]
        gap_messages = list(map(str, gaps))
        gap_messages += map(lag.describe_recreated_topic, self._recreated_topics)
        if gap_messages:
            gap_messages += map(describe_unread_topic, self.stalls.find_unread_topics())
        worker = Worker(
            name=f"{socket.gethostname()}:{self._settings.http_port}",
            roles=list(self._settings.roles),
            started=self._start_time,
            troubles=troubles,
            stuck=self.find_stuck_tasks(),
            failing=errors,
            recreated_topics=[gap.recreated_topic for gap in gaps if gap.recreated_topic],
            gaps=gap_messages,
            training_since=self.task_health.get("train", TaskHealth()).busy_since,
        )
        members = await coordination.send_heartbeat(
            store,
            "workers",
            self._member_id,
            session_timeout_ms=SESSION_TIMEOUT_MS,
            metadata=msgspec.json.encode(worker),
        )
        self._workers = decode_workers(members.values())

    def _collect_agent_errors(self) -> dict[str, str]:
        """Return each agent's recent error, unless it is about an offset gap that the agent has got past."""
        errors = {}
        for name, health in self.task_health.items():
            if isinstance(health.problem, GapError):
                self._gap_errors[name] = health.error_message
            is_resolved_gap = health.problem is None and health.error_message == self._gap_errors.get(name)
            if health.recent_error and not is_resolved_gap:
                errors[name] = health.recent_error
        return errors

    def _list_recreated_topics(self) -> set[str]:
        return self._recreated_topics.union(*(worker.recreated_topics for worker in self._workers))

    async def _measure_lag(self, store: Store) -> int | None:
        """Return the number of unread records, or None while Kafka is unreachable."""
        watermarks = self._watermarks
        self._checkpoint_hashes = await offsets.read_checkpoint_hashes(store)
        if watermarks is None:
            return None
        lags = lag.compute_lags(
            self._settings, self._checkpoint_hashes, watermarks, self._list_recreated_topics()
        )
        self.stalls.record_lags(lags)
        return sum(partition_lag.unread_count for partition_lag in lags)

    async def _record_sample(self, store: Store) -> None:
        """Read the store's state and active model, and append one sample."""
        store_state = self._store_state = await read_store_state(store)
        self._active_model = await models.read_model_record(store, store_state.active_model_version)
        self._ignored_fields = await read_ignored_fields(store)
        pending_list_count = await publications.count_pending_lists(store, store_state)
        server_info = await store.read_server_info()
        unread_count = await self._measure_lag(store)
        has_publisher = any("serve" in worker.roles for worker in self._workers)
        should_publish = has_publisher and unread_count is not None and unread_count <= MAX_HEALTHY_BACKLOG
        self.stalls.record_pending_cursors(store_state.pending_cursors if should_publish else {})
        self.stalls.record_model_versions(
            self._get_served_version(store_state), store_state.active_model_version
        )
        self._rejections.record_counters(store_state)
        sample = Sample(
            time=self._scheduler.clock.get_epoch_seconds(),
            lag=unread_count,
            owed=pending_list_count,
            backfill_lists=await publications.count_backfill_lists(store, store_state),
            pending_cold_starts=sum(store_state.pending_cold_start_counts),
            workers=len(self._workers),
            redis_bytes=server_info.used_bytes,
            redis_limit_bytes=server_info.limit_bytes,
            model=store_state.active_model_version,
            purchases=store_state.sum_counter("purchases"),
            users=store_state.sum_counter("users"),
            tags=store_state.sum_counter("tags"),
            read=store_state.sum_counter("read"),
            read_ms=store_state.sum_counter("read_ms"),
            refreshed=store_state.sum_counter("refreshed"),
            refresh_ms=store_state.sum_counter("refresh_ms"),
            judged=store_state.sum_counter("judged"),
            hits=store_state.sum_counter("hits"),
            popular_hits=store_state.sum_counter("popular_hits"),
        )
        self._samples.append(sample)
