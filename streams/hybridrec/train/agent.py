"""The training agent, which a Faust timer wakes on the worker that holds the lease."""

import asyncio
from contextlib import aclosing, suppress

import faust

from hybridrec.errors import Problem
from hybridrec.runtime import kafka
from hybridrec.runtime.agents import Agent
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import record_heartbeat, run_until_first_completes
from hybridrec.settings import Settings
from hybridrec.store.connection import open_store
from hybridrec.store.coordination import TrainerLease, wait_for_new_epoch
from hybridrec.train.trainer import Trainer

TIMER_INTERVAL_SECONDS = 1


class TrainAgent:
    """Registers the Faust agent that trains, and its timer. `hold_lease` lets the timer's ticks through."""

    def __init__(self, app: faust.App, settings: Settings, scheduler: Scheduler) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._timer_fired = asyncio.Event()
        name = f"{settings.name}.train"
        self._agent = Agent(app, Trainer.train_if_due, name=name, topic_name=settings.topic("models"))

        @app.timer(TIMER_INTERVAL_SECONDS, name=name, traced=False)  # type: ignore[untyped-decorator]
        async def fire_timer() -> None:
            self._timer_fired.set()

    async def hold_lease(self) -> None:
        """Compete for the lease until cancelled, and train while it is held. Raise if a server fails."""
        await kafka.prepare_topics(self._settings, ["models"])
        while True:
            async with open_store(self._settings) as store:
                await run_until_first_completes(
                    wait_for_new_epoch(store, self._scheduler), self._train_while_leased(TrainerLease(store))
                )

    async def _train_while_leased(self, lease: TrainerLease) -> None:
        """Try to acquire `lease` on each tick. Losing it cancels the training in progress."""

        async def renew_lease() -> None:
            while await lease.try_acquire():
                await self._scheduler.wait_for_tick()

        try:
            while True:
                if await lease.try_acquire():
                    await run_until_first_completes(renew_lease(), self._forward_ticks(lease))
                record_heartbeat()
                await self._scheduler.wait_for_tick()
        finally:
            with suppress(Problem):
                await lease.release_if_held()

    async def _forward_ticks(self, lease: TrainerLease) -> None:
        """Wake the agent on each tick of the timer. Ticks that occur during a training count as one."""
        async with aclosing(Trainer(lease, self._scheduler)) as trainer:
            await trainer.drain_outbox()
            while True:
                await self._agent.call_handler(trainer)
                record_heartbeat()
                await self._timer_fired.wait()
                self._timer_fired.clear()
