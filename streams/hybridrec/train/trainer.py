"""One training from start to end: read the store, fit, validate, and publish."""

import asyncio
import os
import threading
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from hybridrec.domain.responses import ModelRecord
from hybridrec.runtime import kafka
from hybridrec.runtime.logs import warn_rate_limited
from hybridrec.runtime.memory import release_freed_memory
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import record_heartbeat, report_busy, report_error
from hybridrec.store import models
from hybridrec.store.coordination import TrainerLease, notify_workers, read_flags
from hybridrec.store.histories import trim_histories
from hybridrec.store.model_cache import decode_model, encode_model
from hybridrec.store.records import HistoryDecoder
from hybridrec.store.replica import CatalogueReplica
from hybridrec.store.state import StoreState, read_store_state
from hybridrec.train.dask import DaskCluster, open_cluster
from hybridrec.train.gate import ValidationGate
from hybridrec.train.histories import HistoryReplica, find_users_with_events_until
from hybridrec.train.launches import resolve_launch_times
from hybridrec.train.schedule import TrainingSchedule
from hybridrec_core.data.dataset import Item
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.numeric.partitions import Partitions, PerPartition
from hybridrec_core.ranking.complements import add_basket_statistics
from hybridrec_core.ranking.model import Model
from hybridrec_core.ranking.topics import get_training_curve
from hybridrec_core.snapshot import CorruptSnapshotError
from hybridrec_core.training.exploration import ExplorationPolicy
from hybridrec_core.training.fit import fit
from hybridrec_core.training.schedule import is_full_fit_due

BACKLOG_TIMEOUT_SECONDS = 5  # how long a training that is due waits for ingest to read a backlog
MIN_REPORTED_USERS = 20  # in the gate's holdout, for its NDCG to be recorded as the model's


class _TrainingCancelledError(Exception):
    """Ends the training thread, which asyncio cannot cancel."""


class _ExpiredEvents(NamedTuple):
    users: list[str]  # those who have expired events
    horizon_ms: int  # events up to this time have expired


class _FitResult(NamedTuple):
    model: Model
    record: ModelRecord
    expired_events: _ExpiredEvents


class Trainer:
    """Trains for as long as one lease is held. It keeps the data and the latest model in memory."""

    def __init__(self, lease: TrainerLease, scheduler: Scheduler) -> None:
        self._lease = lease
        self._store = lease.store
        self._settings = settings = lease.store.settings
        self._scheduler = scheduler
        self._schedule = TrainingSchedule(scheduler.clock, settings.train_every)
        self._catalogue_replica = CatalogueReplica(self._store)
        self._history_replicas = self._create_history_replicas(Partitions([None]))
        self._gate = ValidationGate()
        self._cluster: DaskCluster | None = None
        self._cluster_connection = ExitStack()
        self._latest_model: Model | None = None
        self._needs_initial_trim = settings.horizon_days is not None
        self._current_step = ""
        self._is_closed = threading.Event()
        spare_cores = (os.cpu_count() or 1) - int("serve" in settings.roles)
        thread_count = max(min(settings.threads, spare_cores), 1)
        self._options = settings.options.model_copy(update={"threads": thread_count})

    async def aclose(self) -> None:
        """Stop the training thread at its next step, and disconnect from Dask."""
        self._is_closed.set()
        await asyncio.to_thread(self._cluster_connection.close)

    async def train_if_due(self) -> None:
        """Fit and publish a model, if one is due or has been requested. The first call also trims."""
        if self._needs_initial_trim and not (await read_flags(self._store)).is_rebuilding:
            # A full Redis admits no new events, so no training may ever be due to trim it.
            await self._trim_expired_events()
            self._needs_initial_trim = False
        store_state = await read_store_state(self._store)
        request = models.get_training_request(store_state)
        if not request and not await self._is_training_due(store_state):
            return
        if (await read_flags(self._store)).is_rebuilding:
            return
        with report_busy():
            await self.train_model(from_scratch=request is not None and request.is_from_scratch)
        if request:
            await models.complete_training_request(self._store, request)
        self._schedule.restart_period()

    async def train_model(self, *, from_scratch: bool = False) -> None:
        """Fit a model, warm-started from the latest unless `from_scratch`. Publish it if the gate allows."""
        store = self._store
        await self._scheduler.wait_until(self._is_backlog_read, BACKLOG_TIMEOUT_SECONDS)
        start_time = self._scheduler.clock.get_monotonic_seconds()
        store_state = await read_store_state(store)
        data_version = models.get_data_version(store_state, self._options)
        trained_version = models.get_trained_version(store_state)
        await self._sync_replicas()
        latest_version = store_state.latest_model_version

        result = await asyncio.to_thread(
            self._fit_model,
            version=latest_version + 1,
            latest=await self._load_model(latest_version),
            from_scratch=from_scratch,
            has_erasures=not trained_version or data_version.erasure_count != trained_version.erasure_count,
            should_validate=not data_version.needs_immediate_training(trained_version),
        )
        snapshot = await asyncio.to_thread(encode_model, result.model)
        record = result.record
        record.bytes = len(snapshot)
        record.seconds = round(self._scheduler.clock.get_monotonic_seconds() - start_time, 2)

        if not record.published:
            record.model = latest_version
            await models.record_rejection(self._lease, record)
        elif await models.publish_model(self._lease, snapshot, record, data_version):
            self._latest_model = result.model
            self._gate.rejection_count = 0
            await notify_workers(store)
            await asyncio.to_thread(self._history_replicas.map_collect, HistoryReplica.mark_trained)
            await trim_histories(store, *result.expired_events)
        await asyncio.to_thread(release_freed_memory)
        await self.drain_outbox()

    async def drain_outbox(self) -> None:
        """Send the records of trainings to Kafka. They wait in Redis until then, so a crash loses none."""
        while encoded_record := await models.read_outbox_head(self._store):
            async with kafka.open_producer(self._settings) as producer:
                await producer.send_records("models", [encoded_record], _skip_oversized_record)
            await models.remove_from_outbox(self._store, encoded_record)

    async def _trim_expired_events(self) -> None:
        """Delete the events beyond `horizon_days` from the store, without fitting a model."""
        await self._sync_replicas()

        def find_expired_events() -> _ExpiredEvents:
            items, decoder = self._build_catalogue(previous=None)
            return self._find_expired_events(self._build_dataset(items, decoder, latest=None))

        await trim_histories(self._store, *await asyncio.to_thread(find_expired_events))

    async def _sync_replicas(self) -> None:
        """Bring the replicas of the histories and of the catalogue up to date."""
        await asyncio.to_thread(self._sync_histories)
        # The catalogue is read second, so that it holds every item in the histories.
        await self._catalogue_replica.sync_catalogue(await read_store_state(self._store))

    async def _is_training_due(self, store_state: StoreState) -> bool:
        """Return whether the schedule calls for a training on the data of `store_state`."""
        data_version = models.get_data_version(store_state, self._options)
        trained_version = models.get_trained_version(store_state)
        if data_version == trained_version:
            return False
        record = await models.read_model_record(self._store, store_state.latest_model_version)
        return self._schedule.is_due(data_version, trained_version, record.bytes if record else 0)

    async def _is_backlog_read(self) -> bool:
        return not (await read_flags(self._store)).has_backlog

    async def _load_model(self, version: int) -> Model | None:
        """Return model `version` from memory or from the store; None if there is none, or it is corrupt."""
        if not version:
            return None
        if self._latest_model and self._latest_model.version == version:
            return self._latest_model
        snapshot = await models.download_snapshot(self._store, version)
        try:
            return await asyncio.to_thread(decode_model, snapshot)
        except CorruptSnapshotError as error:
            warn_rate_limited(f"model {version} is not used for a warm start: {error}")
            return None

    def _create_history_replicas(self, partitions: Partitions[None]) -> Partitions[HistoryReplica]:
        """Divide the shards among the empty `partitions`, and create a replica in each."""
        shards = PerPartition(
            self._store.shards[index :: len(partitions)] for index in range(len(partitions))
        )
        return partitions.map_partitions(HistoryReplica, shards, self._settings.store_settings)

    def _sync_histories(self) -> None:
        """Bring the history replicas up to date, first moving them to any new Dask workers. It blocks."""
        if self._settings.dask and (not self._cluster or self._cluster.has_unused_workers):
            self._cluster_connection.close()
            connection = open_cluster(self._settings.dask, max_workers=self._settings.shards)
            self._cluster = self._cluster_connection.enter_context(connection)
            self._history_replicas = self._create_history_replicas(self._cluster.empty_partitions)
        self._history_replicas.map_collect(HistoryReplica.sync_histories)

    def _fit_model(
        self,
        *,
        version: int,
        latest: Model | None,
        from_scratch: bool,
        has_erasures: bool,
        should_validate: bool,
    ) -> _FitResult:
        """Fit model `version` to the replicas. It blocks.

        Args:
            latest: The model to warm-start from and to validate against, unless `from_scratch`.
            has_erasures: A user was erased since `latest`, so nothing counted from old data may remain,
                and the gate cannot reject the new model.
            should_validate: First fit a candidate for the gate, without the latest purchases of some users.
        """
        replicas = self._history_replicas
        previous = None if from_scratch else latest
        self._gate.select_holdout(replicas, enabled=should_validate and previous is not None)
        items, decoder = self._build_catalogue(previous)
        dataset = self._build_dataset(items, decoder, latest)
        now_seconds = self._scheduler.clock.get_epoch_seconds()
        is_full_fit = previous is not None and is_full_fit_due(previous, now_seconds)
        model = self._fit_version(version, dataset, previous, thorough=has_erasures, full=is_full_fit)
        is_refresh = model.full_fit_version != version

        quality = None
        rejection_reason = None
        ndcg = model.ndcg
        if previous and self._gate.holdout:
            quality, rejection_reason = self._gate.validate_model(model, previous, decoder, items)
            if has_erasures:
                rejection_reason = None
            if is_refresh and quality.users >= MIN_REPORTED_USERS:
                ndcg = round(quality.ndcg, 4)
            if not rejection_reason:
                self._gate.select_holdout(replicas, enabled=False)
                # Starting again from `previous` lets the rankers learn from the holdout too.
                warm_start = previous if is_refresh else model
                del dataset, model  # before their successors are built
                dataset = self._build_dataset(items, decoder, latest)
                model = self._fit_version(version, dataset, warm_start, thorough=has_erasures and is_refresh)
        dataset.release_caches()
        self._report_progress("counting baskets")
        model = replace(add_basket_statistics(model, dataset), ndcg=ndcg)
        record = ModelRecord(
            model=version,
            purchases=replicas.map_sum(HistoryReplica.count_training_events),
            users=dataset.user_count,
            items=len(items),
            bytes=0,
            seconds=0,
            kind=self._options.model,
            refresh=model.full_fit_version != version,
            ndcg=ndcg,
            curve=[round(log_likelihood, 4) for log_likelihood in get_training_curve(model)],
            quality=quality,
            published=not rejection_reason,
            reason=rejection_reason,
        )
        return _FitResult(model, record, self._find_expired_events(dataset))

    def _find_expired_events(self, dataset: PartitionedShop) -> _ExpiredEvents:
        """Return the users of `dataset` with events beyond `horizon_days`; none if that is not set."""
        if not self._settings.horizon_days:
            return _ExpiredEvents(users=[], horizon_ms=0)
        horizon_ms = int(dataset.reference_time - self._settings.horizon_days * kafka.DAY_MS)
        users = dataset.partitions.map_sum(find_users_with_events_until, horizon_ms)
        return _ExpiredEvents(users, horizon_ms)

    def _build_catalogue(self, previous: Model | None) -> tuple[list[Item], HistoryDecoder]:
        """Return the items in the order of a new model's rows, and the decoder of histories to those rows."""
        # The previous model's items keep their rows, which a warm start needs.
        products = self._catalogue_replica.catalogue.products
        item_ids = list(dict.fromkeys([*(previous.item_ids if previous else ()), *sorted(products)]))
        items = [products.get(item_id) or Item(item_id) for item_id in item_ids]
        return items, self._catalogue_replica.create_portable_decoder(item_ids)

    def _build_dataset(
        self, items: list[Item], decoder: HistoryDecoder, latest: Model | None
    ) -> PartitionedShop:
        """Return the replicas' events outside the gate's holdout. `latest` knows when its items arrived."""
        partitions = self._history_replicas.map_partitions(HistoryReplica.build_shop, decoder, len(items))
        launch_times_ms = resolve_launch_times(
            [item.id for item in items],
            self._catalogue_replica.catalogue.find_launch_times(),
            latest,
            PartitionedShop(partitions, items).latest_time,
        )
        return PartitionedShop(partitions, items, launch_times_ms)

    def _fit_version(
        self,
        version: int,
        dataset: PartitionedShop,
        previous: Model | None,
        *,
        thorough: bool,
        full: bool = False,
    ) -> Model:
        """Return the result of `fit` as model `version`, with the time and the duration of a full fit."""
        clock = self._scheduler.clock
        start_seconds = clock.get_monotonic_seconds()
        model = fit(
            dataset,
            self._options,
            previous=previous,
            thorough=thorough,
            full=full,
            exploration=ExplorationPolicy(self._settings.exploration_share, self._settings.top),
            progress=self._report_progress,
        )
        if model.full_fit_version:
            return replace(model, version=version)
        return replace(
            model,
            version=version,
            full_fit_version=version,
            full_fit_time_seconds=clock.get_epoch_seconds(),
            full_fit_duration_seconds=clock.get_monotonic_seconds() - start_seconds,
        )

    def _report_progress(self, step: str) -> None:
        """Record a heartbeat from the training thread, and end that thread if the trainer is closed."""
        record_heartbeat()
        if step != self._current_step:
            self._current_step = step
            release_freed_memory()
        if self._is_closed.is_set():
            raise _TrainingCancelledError


def _skip_oversized_record(_: bytes) -> None:
    """Report a training's record that its topic refuses, which would otherwise block the outbox."""
    report_error("a training's record was not written: raise max.message.bytes on the models topic")
