"""A worker: the Faust agents of its roles, the tasks that feed them, and the HTTP API."""

import asyncio
import gc
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import override

import faust
from faust.app import base
from mode import Service
from threadpoolctl import threadpool_limits

from hybridrec.domain.events import EVENT_CLASSES
from hybridrec.errors import Problem
from hybridrec.ingest.agent import IngestAgent
from hybridrec.plugin import Plugin
from hybridrec.publish.agent import PublishAgent
from hybridrec.runtime import kafka
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import TaskHealth, retry_forever, run_until_first_completes
from hybridrec.serve.recommender import Recommender
from hybridrec.settings import Settings
from hybridrec.store.connection import open_store
from hybridrec.store.coordination import wait_for_new_epoch
from hybridrec.train.agent import TrainAgent
from hybridrec.web.backend import Backend
from hybridrec.web.server import serve_http

GIL_SWITCH_INTERVAL_SECONDS = 0.0005  # how long the training thread may delay a request, after each kernel
GC_THRESHOLD_ALLOCATIONS = 100_000  # with the default, each batch of records causes dozens of collections
HANGING_TRANSACTION_POLL_SECONDS = 10
type Job = Callable[[], Awaitable[None]]


def mount(app: faust.App, settings: Settings | None = None) -> Plugin:
    """Add hybridrec's agents to the Faust `app`, none of whose settings are read or changed.

    hybridrec opens its own connections, and serves HTTP on its own port.

    Returns:
        The plugin, through which the app's own agents request lists and consume the output topics.
    """
    scheduler = Scheduler()
    backend = Backend(settings or Settings(), scheduler)
    worker = _Worker(app, backend, scheduler)

    @app.service
    class Hybridrec(Service):
        @override
        async def on_start(self) -> None:
            self._task = asyncio.create_task(worker.run_tasks())

        @override
        async def on_stop(self) -> None:
            self._task.cancel()
            await asyncio.wait([self._task])

    return Plugin(app, backend, scheduler)


async def run_worker(settings: Settings) -> None:
    """Run a worker in a Faust app of its own until cancelled. This tunes the whole interpreter for it."""

    class AgentsOnlyApp(faust.App):
        class BootStrategy(base.BootStrategy):
            enable_kafka = False  # the agents are fed by the batch consumers

    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD_ALLOCATIONS)
    with tempfile.TemporaryDirectory() as data_directory, threadpool_limits(1):
        loop = asyncio.get_running_loop()
        app = AgentsOnlyApp(settings.name, web_enabled=False, datadir=data_directory, loop=loop)
        mount(app, settings)
        await app.start()
        try:
            await asyncio.Future()
        finally:
            await app.stop()


class _Worker:
    """Registers the agents of the worker's roles with a Faust app, and runs the tasks around them."""

    def __init__(self, app: faust.App, backend: Backend, scheduler: Scheduler) -> None:
        self._settings = settings = backend.settings
        self._scheduler = scheduler
        self._backend = backend
        self._monitored_jobs: dict[str, Job] = {"follow": self._serve_from_store}
        if "ingest" in settings.roles:
            for kind in EVENT_CLASSES:
                self._monitored_jobs[f"ingest-{kind}"] = IngestAgent(
                    app, kind, settings, scheduler
                ).consume_topics
        if "train" in settings.roles:
            self._monitored_jobs["train"] = TrainAgent(app, settings, scheduler).hold_lease
        self._publish_agent = PublishAgent(app, settings, scheduler) if "serve" in settings.roles else None

    async def run_tasks(self) -> None:
        """Run every task until cancelled, retrying each after a failure."""
        with suppress(Problem):  # the agents retry this, and meanwhile probes must get a response
            await kafka.create_topics(self._settings)
        async with aclosing(self._backend.producer):
            await run_until_first_completes(
                *(self._run_monitored(name, job) for name, job in self._monitored_jobs.items()),
                retry_forever(partial(serve_http, self._backend), self._scheduler),
                self._backend.monitor.run_monitor(),
            )

    async def _run_monitored(self, name: str, job: Job) -> None:
        """Retry `job` forever, and report its health to the monitor under `name`."""
        health = self._backend.monitor.task_health.setdefault(name, TaskHealth())
        await retry_forever(job, self._scheduler, health)

    async def _serve_from_store(self) -> None:
        """Follow the store, and publish. The state survives an outage, but not a new store epoch."""
        while True:
            async with open_store(self._settings) as store:
                recommender = Recommender(store, self._scheduler)
                self._backend.attach_recommender(recommender)
                jobs = [
                    wait_for_new_epoch(store, self._scheduler),
                    self._run_monitored("follow", recommender.follower.follow_store),
                ]
                if self._publish_agent and self._settings.experiments:
                    jobs.append(self._run_monitored("serve", recommender.experiments.follow_store))
                if self._publish_agent:
                    jobs.append(self._run_monitored("serve", recommender.audiences.follow_store))
                    jobs.append(self._run_monitored("serve", self._end_hanging_transactions))
                    jobs.append(
                        self._run_monitored("serve", partial(self._publish_agent.run_sessions, recommender))
                    )
                await run_until_first_completes(*jobs)

    async def _end_hanging_transactions(self) -> None:
        """End each transaction that the monitor finds hanging in an output partition, until cancelled."""
        stalls = self._backend.monitor.stalls
        while True:
            await self._scheduler.wait_for_tick(HANGING_TRANSACTION_POLL_SECONDS)
            for partition, offset in stalls.find_stuck_partitions().items():
                if partition.topic in stalls.output_topics:
                    await kafka.end_hanging_transaction(self._settings, partition, offset)
