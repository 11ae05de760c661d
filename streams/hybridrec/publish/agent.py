"""The serving agent, which publishes lists and cold-start records for this worker's shards."""

import uuid
from contextlib import suppress
from functools import partial

import faust

from hybridrec.publish.cold_start import ColdStartPublisher
from hybridrec.publish.hold import BacklogHold
from hybridrec.publish.journal import PublicationJournal
from hybridrec.publish.lists import ListPublisher
from hybridrec.publish.segments import SegmentRoller
from hybridrec.publish.session import FencedError, PublisherSession, open_session
from hybridrec.runtime import kafka
from hybridrec.runtime.agents import Agent
from hybridrec.runtime.scheduler import Scheduler, Step
from hybridrec.runtime.tasks import record_heartbeat, run_until_first_completes
from hybridrec.serve.recommender import Recommender
from hybridrec.settings import Settings
from hybridrec.store.coordination import WakeupListener, read_flags
from hybridrec.store.models import get_data_version, get_trained_version
from hybridrec.store.state import StoreState


class PublishAgent:
    """Registers the Faust agent that publishes. `run_sessions` wakes it whenever the store changes."""

    def __init__(self, app: faust.App, settings: Settings, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._worker_id = uuid.uuid4().hex
        self._hold = BacklogHold(scheduler.clock)
        self._journal = PublicationJournal(scheduler.clock)
        self._agent = Agent(
            app,
            Publisher.run_round,
            name=f"{settings.name}.publish",
            topic_name=settings.topic("recommendations"),
        )

    async def run_sessions(self, recommender: Recommender) -> None:
        """Publish until cancelled, in a new session after each fencing. Raise `Problem` if a server fails."""

        async def is_ready() -> bool:
            record_heartbeat()
            return recommender.follower.is_ready

        await kafka.prepare_topics(recommender.store.settings, ["recommendations", "cold-start"])
        await self._scheduler.wait_until(is_ready)
        while True:
            with suppress(FencedError):
                async with open_session(recommender.store, self._worker_id) as session:
                    await run_until_first_completes(
                        session.send_heartbeats(self._scheduler), self._request_rounds(recommender, session)
                    )

    async def _request_rounds(self, recommender: Recommender, session: PublisherSession) -> None:
        """Have the agent run rounds while there is urgent work, and otherwise after each wake-up."""
        publisher = Publisher(recommender, session, self._hold, self._journal)
        listener = WakeupListener(session.store)
        await recommender.follower.refresh_sales()
        while True:
            record_heartbeat()
            if not await self._agent.call_handler(publisher):
                was_woken = await listener.wait_for_wakeup(self._scheduler.get_idle_timeout())
                self._scheduler.record_idle_wait(was_woken=was_woken)


class Publisher:
    """The publishing work of one session, as steps for the scheduler."""

    def __init__(
        self,
        recommender: Recommender,
        session: PublisherSession,
        hold: BacklogHold,
        journal: PublicationJournal,
    ) -> None:
        self._follower = recommender.follower
        self._scheduler = recommender.scheduler
        self._session = session
        self._listener = WakeupListener(session.store)
        self._hold = hold
        self._journal = journal
        self._lists = ListPublisher(recommender, session, journal)
        self._segment_roller = SegmentRoller(session, recommender.scheduler.clock)
        self._cold_starts = ColdStartPublisher(recommender, session, self._publish_pending_lists)

    async def run_round(self) -> int:
        """Publish the lists and cold-start records that have changed.

        Returns:
            The units of urgent work that this round did; 0 if there was none.
        """
        await self._journal.enqueue_lost_lists(self._session.store)
        store_state = await self._follower.sync_state()
        shards = await self._session.claim_shards(store_state)
        await self._segment_roller.write_due_markers(store_state, shards)
        await self._lists.start_round(store_state, shards)
        replace_ineligible: Step = partial(self._lists.replace_ineligible_lists, shards)
        if await self._should_hold(store_state):
            return await self._scheduler.run_round([replace_ineligible])
        urgent_units = await self._scheduler.run_round(
            urgent_steps=[
                replace_ineligible,
                partial(self._lists.publish_pending_lists, store_state, shards),
                partial(self._cold_starts.enqueue_changes, store_state, shards),
                partial(self._cold_starts.publish_records, "urgent"),
            ],
            background_steps=[
                partial(self._lists.advance_backfill, store_state),
                partial(self._cold_starts.publish_records, "bulk"),
                partial(self._cold_starts.publish_records, "scan"),
            ],
        )
        if not urgent_units:
            self._hold.reset_timer()
        return urgent_units

    async def _publish_pending_lists(self) -> None:
        """Publish pending lists in the middle of an audience, which takes as long as hundreds of lists."""
        if not await self._listener.poll_wakeup():
            return
        store_state = await self._follower.sync_state()
        if not await self._should_hold(store_state):
            shards = await self._session.claim_shards(store_state)
            await self._lists.start_round(store_state, shards)
            await self._lists.publish_pending_lists(store_state, shards)

    async def _should_hold(self, store_state: StoreState) -> bool:
        """Return whether publishing must wait. When a hold ends, first bring the popular list up to date."""
        store = self._session.store
        flags = await read_flags(store)
        served_version = self._follower.state.model.version
        was_active = self._hold.is_active
        is_model_pending = False
        if was_active:
            data_version = get_data_version(store_state, store.settings)
            is_training_due = data_version.needs_immediate_training(get_trained_version(store_state))
            will_serve_next_model = flags.has_trainer and not store_state.is_pinned
            is_loading = served_version != store_state.active_model_version
            is_model_pending = is_loading or (is_training_due and will_serve_next_model)
        must_wait = self._hold.should_hold(
            flags,
            is_model_pending=is_model_pending,
            has_lost_model=store_state.was_rebuilt and not served_version,
        )
        if was_active and not self._hold.is_active:
            await self._follower.refresh_sales()
        return must_wait
