"""Publishing users' lists.

In order of urgency: lists that hold an ineligible item, lists pending after an event, and the backfill of
lists that a change of the model, the catalogue or the settings has affected.
"""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice

import msgspec
import numpy as np

from hybridrec.domain.responses import Recommendations
from hybridrec.publish.backfill import BackfillPlanner
from hybridrec.publish.changes import ChangeDetector, Comparison, compute_settings_fingerprint
from hybridrec.publish.hit_rate import HitRateTracker
from hybridrec.publish.journal import PublicationJournal
from hybridrec.publish.session import PublisherSession
from hybridrec.serve.recommender import Recommender
from hybridrec.serve.state import StoreServingState
from hybridrec.store import publications
from hybridrec.store.changelog import read_pages
from hybridrec.store.histories import read_joined_histories
from hybridrec.store.publications import (
    ListPublication,
    ShardProgress,
    compute_short_hashes,
    pack_short_hashes,
    split_entries,
)
from hybridrec.store.records import count_events, is_recipient
from hybridrec.store.state import MAX_DELAY_MS, StoreState
from hybridrec_core.data.interactions import Events
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.request import RankingRequest

URGENT_STEP_USERS = 256
BACKFILL_STEP_USERS = 64


class ListPublisher:
    """A round calls `start_round`, then steps, each of which returns about how many users it processed."""

    def __init__(
        self, recommender: Recommender, session: PublisherSession, journal: PublicationJournal
    ) -> None:
        self._journal = journal
        self._recommender = recommender
        self._follower = recommender.follower
        self._session = session
        self._store = session.store
        self._hit_rate = HitRateTracker(session.store.settings, recommender.scheduler.clock)
        self._settings_fingerprint = compute_settings_fingerprint(
            session.store.settings, ignored_names=["audience"]
        )
        self._planner = BackfillPlanner(session, recommender.scheduler.clock, self._settings_fingerprint)
        self._detector = ChangeDetector(session.store)
        self._listable_rows: Mapping[str, int] = {}  # no published list holds an item outside these
        self._scanned_ids: dict[int, frozenset[str]] = {}  # by shard: the ineligible ids searched for
        self._ineligible_holders: dict[int, set[str]] = defaultdict(set)  # by shard: users to republish

    async def start_round(self, store_state: StoreState, shards: list[int]) -> None:
        """Make a backfill due in each of the owned `shards` whose lists' inputs have changed."""
        self._planner.load_shards(store_state, shards)
        await self._planner.invalidate_shards(self._recommender.get_list_policy(self._follower.state))

    async def replace_ineligible_lists(self, shards: list[int]) -> int:
        """Republish some of the lists in `shards` that hold an ineligible item."""
        await self._find_ineligible_holders(shards)
        for shard in shards:
            if users := list(islice(self._ineligible_holders[shard], URGENT_STEP_USERS)):
                joined = dict(zip(users, await read_joined_histories(self._store, users), strict=True))
                histories = {
                    user: entry.history if entry.root == user else b"" for user, entry in joined.items()
                }
                visitor_counts = {user: entry.visitor_count for user, entry in joined.items()}
                await self._publish_lists(histories, visitor_counts, {})
                self._ineligible_holders[shard].difference_update(users)
                return len(users)
        return 0

    async def publish_pending_lists(self, store_state: StoreState, shards: list[int]) -> int:
        """Publish for some users of `shards` whose history has changed. Return 0 only if there is none."""
        cursors = {shard: cursor for shard, cursor in store_state.pending_cursors.items() if shard in shards}
        if not cursors:
            return 0
        pages = await read_pages(self._store, "users", cursors, URGENT_STEP_USERS // len(cursors) + 1)
        heads = store_state.get_changelog_heads("users")
        progress = {
            shard: ShardProgress(cursor=page.cursor if page.sequence_numbers else heads[shard])
            for shard, page in pages.items()
        }
        histories = {user: history for page in pages.values() for user, history in page.values.items()}
        change_times_us = {shard: page.sequence_numbers for shard, page in pages.items()}
        visitor_counts = {
            user: count for page in pages.values() for user, count in page.visitor_counts.items()
        }
        await self._publish_lists(histories, visitor_counts, progress, change_times_us=change_times_us)
        return max(sum(map(len, change_times_us.values())), 1)

    async def advance_backfill(self, store_state: StoreState) -> int:
        """Check some lists of one owned shard against the serving state, and republish those that differ."""
        state = self._follower.state
        if state.model.version != store_state.active_model_version:
            return 0  # another worker may be backfilling from the newer model
        policy = self._recommender.get_list_policy(state)
        if not (selection := await self._planner.get_next_backfill(store_state, policy)):
            return 0
        shard, backfill = selection
        page_size = self._recommender.scheduler.scale_step_size(BACKFILL_STEP_USERS)
        page = (await read_pages(self._store, "users", {shard: backfill.cursor}, page_size))[shard]
        advanced = backfill._replace(cursor=page.cursor if page.sequence_numbers else backfill.end)
        # The users after the end are published because of their events.
        entry_count = bisect_right(page.sequence_numbers, backfill.end)
        histories = dict(islice(page.values.items(), entry_count))
        users = await self._publish_lists(
            histories, page.visitor_counts, {shard: ShardProgress(backfill=advanced)}, only_changed=True
        )
        self._ineligible_holders[shard].difference_update(users)
        return max(len(page.values), 1)

    async def _find_ineligible_holders(self, shards: list[int]) -> None:
        """Queue the users of `shards` whose list holds an item that has become ineligible."""
        state = self._follower.state
        ineligible_ids = self._recommender.get_list_policy(state).unlistable_ids
        self._scanned_ids = {shard: ids for shard, ids in self._scanned_ids.items() if shard in shards}
        for shard in shards:
            scanned_ids = self._scanned_ids.get(shard)
            if scanned_ids is ineligible_ids:
                continue
            new_ids = set(ineligible_ids)
            if scanned_ids is not None:
                new_ids = {item_id for item_id in new_ids - scanned_ids if item_id in self._listable_rows}
            if new_ids:
                users = await publications.find_lists_containing(self._store, shard, new_ids)
                self._ineligible_holders[shard].update(users)
            self._scanned_ids[shard] = ineligible_ids
        self._listable_rows = state.model.item_rows

    async def _track_state(self, state: StoreServingState) -> None:
        """Prepare to publish from `state`, which may be newer than the one that the round started with."""
        policy = self._recommender.get_list_policy(state)
        await self._planner.invalidate_shards(policy)
        self._listable_rows = state.model.item_rows
        for shard, scanned_ids in self._scanned_ids.items():
            if scanned_ids is not policy.unlistable_ids:
                self._scanned_ids[shard] = scanned_ids & policy.unlistable_ids

    async def _publish_lists(
        self,
        histories: Mapping[str, bytes],
        visitor_counts: Mapping[str, int],
        progress: Mapping[int, ShardProgress],
        *,
        change_times_us: Mapping[int, Sequence[int]] = {},
        only_changed: bool = False,
    ) -> list[str]:
        """Rank and publish the lists of some users, then store their publication records with `progress`.

        Args:
            histories: Packed histories by user. A user who is not a recipient gets a tombstone.
            visitor_counts: For each user who has any, the number of other ids that their history joins.
            change_times_us: By shard, when each history changed, for the latency counters.
            only_changed: Skip a list whose published one is still current.

        Returns:
            The users whose list was published.
        """
        store = self._store
        recipients = {
            user: history
            for user, history in histories.items()
            if is_recipient(history, include_visitors=store.settings.visitors)
        }
        old = await publications.read_list_publications(store, histories)
        state, events = await self._follower.decode_events(list(recipients.values()))
        lists = self._recommender.rank_default_lists(state, recipients, events)
        await self._track_state(state)
        new = {user: self._build_publication(lists[user], history) for user, history in recipients.items()}
        for user in new.keys() & visitor_counts.keys():
            new[user].visitor_count = visitor_counts[user]
        if only_changed:
            outdated_users = await self._find_outdated_users(state, events, lists, old, new)
            new = {user: record for user, record in new.items() if user in outdated_users}
        hit_counts = self._hit_rate.evaluate_purchases(state, events, list(recipients), old, new)

        # A visitor who never had a list needs no tombstone, and a merged one needs none in each backfill.
        tombstones = {
            user: None
            for user in histories
            if user not in recipients and (user in old or not (histories[user] or only_changed))
        }
        values = {user: msgspec.json.encode(lists[user]) for user in new}
        if not change_times_us:  # after a crash, no changelog cursor would publish these users again
            await self._mark_uncertain({user: old[user] for user in tombstones if user in old} | new, old)
            self._journal.add_publications(store, new)
        oversized_users = await self._session.publish_records("recommendations", {**tombstones, **values})
        for user in oversized_users & new.keys():  # so that the next backfill tries again
            new[user] = msgspec.structs.replace(new[user], is_uncertain=True)

        progress = defaultdict(ShardProgress, progress)
        for user, counts in hit_counts.items():
            progress[store.get_shard(user)].counter_increments.update(counts)
        now_us = time.time_ns() // 1000
        for shard, times_us in change_times_us.items():
            delay_ms = sum(min(max(now_us - time_us, 0) // 1000, MAX_DELAY_MS) for time_us in times_us)
            progress[shard].counter_increments.update(refreshed=len(times_us), refresh_ms=delay_ms)
        await publications.write_list_publications(
            store, self._session.transactional_id, {**tombstones, **new}, progress
        )
        return list(new)

    async def _mark_uncertain(
        self, records: Mapping[str, ListPublication], old: Mapping[str, ListPublication]
    ) -> None:
        """Store, flagged as uncertain, the `old` record of each user in `records`, or else the one given."""
        if not records:
            return
        uncertain = {
            user: msgspec.structs.replace(old.get(user, record), is_uncertain=True)
            for user, record in records.items()
        }
        await publications.write_list_publications(self._store, self._session.transactional_id, uncertain, {})

    async def _find_outdated_users(
        self,
        state: StoreServingState,
        events: Events,
        lists: Mapping[str, Recommendations],
        old: Mapping[str, ListPublication],
        new: Mapping[str, ListPublication],
    ) -> set[str]:
        """Return the users of `lists` whose published list must be replaced.

        Args:
            events: The histories of the users of `lists`, in that order, decoded by `state`.
            old: The publication records of the published lists.
            new: Those of `lists`.
        """
        outdated_users = set()
        comparisons = {}
        for user, record in new.items():
            published = old.get(user)
            if published is None or should_replace_list(record, published):
                outdated_users.add(user)
            elif record.item_hashes != published.item_hashes:
                comparisons[user] = Comparison(
                    old_hashes=published.item_hashes,
                    old_model_version=published.model_version,
                    old_time_ms=published.computed_at_ms,
                    new_ids=[entry.item for entry in lists[user].items],
                    new_hashes=record.item_hashes,
                )
        outdated_users |= await self._detector.find_outdated(state, comparisons)
        is_excluding = _find_excluding_events(events, self._recommender.get_list_policy(state).request)
        if not is_excluding.any():
            return outdated_users
        for index, user in enumerate(lists):
            if user in comparisons and user not in outdated_users:
                excluded_rows = events.items[(events.users == index) & is_excluding]
                excluded_hashes = compute_short_hashes(
                    state.model.item_ids[row] for row in excluded_rows.tolist()
                )
                if not set(split_entries(old[user].item_hashes)).isdisjoint(excluded_hashes):
                    outdated_users.add(user)
        return outdated_users

    def _build_publication(self, recommendations: Recommendations, history: bytes) -> ListPublication:
        """Return the publication record of `recommendations`, computed from the packed `history`."""
        return ListPublication(
            item_hashes=pack_short_hashes(entry.item for entry in recommendations.items),
            is_personal=recommendations.source == "personal",
            computed_at_ms=int(recommendations.timestamp.timestamp() * 1000),
            event_count=count_events(history),
            model_version=recommendations.model,
            settings_fingerprint=self._settings_fingerprint,
        )


def _find_excluding_events(events: Events, request: RankingRequest) -> Array:
    """Return for each of `events` whether `request` keeps its item out of its user's list."""
    if request.ranks_all_items:
        return events.is_dismissal
    is_transaction = np.isnan(events.interest)
    if request.repeat_cutoff_time is None:
        is_unrepeatable = is_transaction & (not request.repeats)
    else:
        is_unrepeatable = is_transaction & (events.times > request.repeat_cutoff_time)
    return np.asarray(is_unrepeatable | events.is_dismissal | request.unseen)


def should_replace_list(new: ListPublication, old: ListPublication) -> bool:
    """Return whether `old` is uncertain, has another source, or has other items under other settings."""
    has_other_settings = new.settings_fingerprint != old.settings_fingerprint
    has_other_items = new.item_hashes != old.item_hashes
    return old.is_uncertain or new.is_personal != old.is_personal or (has_other_settings and has_other_items)
