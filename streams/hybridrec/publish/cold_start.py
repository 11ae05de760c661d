"""Publishing cold-start records: one for each item on sale that has content and too few buyers.

Items are checked from three queues. The urgent one has small catalogue changes and erasures. The bulk one has
larger changes, the items with a new buyer, and the records that name an ineligible item or a merged visitor.
The scan compares every record's similar items with the current ones after any change of the model or of the
eligible items.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import batched
from typing import Literal

import msgspec
import numpy as np

from hybridrec.domain.responses import ColdStart
from hybridrec.publish.changes import ChangeDetector, Comparison, compute_settings_fingerprint
from hybridrec.publish.session import PublisherSession
from hybridrec.serve.audiences import BetweenBlocks
from hybridrec.serve.items import describe_tags, list_similar_items
from hybridrec.serve.recommender import Recommender
from hybridrec.store import publications
from hybridrec.store.publications import (
    SHORT_HASH_BYTES,
    STALE_COLD_START_PUBLICATION,
    ColdStartPublication,
    compute_short_hashes,
    match_short_hashes,
    pack_short_hashes,
    split_entries,
)
from hybridrec.store.state import StoreState
from hybridrec_core.numeric.arrays import Array

type QueueName = Literal["urgent", "bulk", "scan"]

STEP_SECONDS: dict[QueueName, float] = {"urgent": 0.03, "bulk": 0.03, "scan": 0.01}
MAX_URGENT_ITEMS = 100  # a larger change is a bulk load, whose records are background work
FILTER_BLOCK_ITEMS = 1000  # tested for coldness without yielding


class ColdStartPublisher:
    """Keeps the cold-start topic current for one session's shards."""

    def __init__(
        self, recommender: Recommender, session: PublisherSession, between_blocks: BetweenBlocks
    ) -> None:
        """`between_blocks` is awaited between the blocks of users that an audience is scored in."""
        self._scheduler = recommender.scheduler
        self._follower = recommender.follower
        self._audiences = recommender.audiences
        self._session = session
        self._store = session.store
        self._between_blocks = between_blocks
        self._detector = ChangeDetector(session.store)
        self._settings_fingerprint = compute_settings_fingerprint(session.store.settings)
        self._publications: dict[str, ColdStartPublication] = {}
        # Ordered sets of item ids, taken oldest first.
        self._queues: dict[QueueName, OrderedDict[str, None]] = {name: OrderedDict() for name in STEP_SECONDS}
        # What the queues already account for.
        self._shards: list[int] = []
        self._full_fit_version = 0
        self._erasure_count = 0
        self._scanned_generation = -1
        self._ineligible_ids: frozenset[str] = frozenset()
        self._discontinued_ids: frozenset[str] = frozenset()

    async def enqueue_changes(self, store_state: StoreState, shards: list[int]) -> int:
        """Queue the items of `shards` whose record may be outdated, and store their number. Return 0."""
        if shards != self._shards:
            self._publications = await publications.read_cold_start_publications(self._store, shards)
            self._shards = shards
            self._full_fit_version = 0
            self._erasure_count = -1  # so that the records are checked for users who left meanwhile
            self._ineligible_ids = frozenset()
        if self._audiences.is_complete:
            await self._enqueue_erased_audiences(store_state)
            self._enqueue_merged_audiences()
            await self._enqueue_changed_items()
            self._enqueue_ineligible_holders()
            generation = self._follower.ranking_generation
            if not self._queues["scan"] and generation != self._scanned_generation:
                self._queues["scan"] = OrderedDict.fromkeys(self._publications)
                self._scanned_generation = generation
        await self._store_pending_count(store_state)
        return 0

    async def publish_records(self, queue_name: QueueName) -> int:
        """Work on one queue for its STEP_SECONDS. Return 0 only if it has nothing that can be done now."""
        queue = self._queues[queue_name]
        if not queue or not self._audiences.is_complete:
            return 0
        await self._audiences.sync_index()
        clock = self._scheduler.clock
        deadline = clock.get_monotonic_seconds() + STEP_SECONDS[queue_name]
        values: dict[str, bytes | None] = {}
        new_publications: dict[str, ColdStartPublication | None] = {}
        while queue and self._audiences.is_complete and clock.get_monotonic_seconds() < deadline:
            item_id, _ = queue.popitem(last=False)
            if self._store.get_shard(item_id) not in self._shards:
                continue
            fingerprint = self._compute_fingerprint(item_id)
            if not fingerprint and item_id in self._publications:
                values[item_id] = None
                new_publications[item_id] = None
            elif fingerprint and await self._is_outdated(item_id, fingerprint):
                record = await self._build_record(item_id, is_urgent=queue_name == "urgent")
                values[item_id] = msgspec.json.encode(record)
                new_publications[item_id] = _build_publication(record, fingerprint)
        if values:
            await self._commit_records(values, new_publications)
        return max(len(values), 1)

    async def _commit_records(
        self, values: dict[str, bytes | None], new_publications: dict[str, ColdStartPublication | None]
    ) -> None:
        """Publish `values`, then store `new_publications`.

        The items are marked stale first, so that a crash cannot leave a record that nothing tracks.
        """
        publisher_id = self._session.transactional_id
        stale_marks = dict.fromkeys(values, STALE_COLD_START_PUBLICATION)
        await publications.write_cold_start_publications(self._store, publisher_id, stale_marks)
        await self._session.publish_records("cold-start", values)
        await publications.write_cold_start_publications(self._store, publisher_id, new_publications)
        for item_id, publication in new_publications.items():
            if publication:
                self._publications[item_id] = publication
            else:
                del self._publications[item_id]

    async def _enqueue_changed_items(self) -> None:
        """Queue the items whose content, availability or customers changed; after a full fit, all."""
        state = self._follower.state
        generation = self._follower.ranking_generation
        changed_ids = self._follower.take_changed_ids()
        traded_ids = self._audiences.take_changed_ids()
        if self._discontinued_ids is not state.discontinued_ids:
            changed_ids |= self._discontinued_ids ^ state.discontinued_ids
            self._discontinued_ids = state.discontinued_ids
        if state.model.full_fit_version != self._full_fit_version:
            self._full_fit_version = state.model.full_fit_version
            self._queues["bulk"] |= await self._select_affected(
                {*state.catalogue.products, *self._publications}
            )
            self._queues["scan"].clear()  # the bulk queue holds every record
            self._scanned_generation = generation
            return
        if changed_ids:
            affected_ids = await self._select_affected(changed_ids)
            is_urgent = len(self._queues["urgent"]) + len(affected_ids) <= MAX_URGENT_ITEMS
            self._queues["urgent" if is_urgent else "bulk"] |= affected_ids
        for item_id in await self._select_affected(traded_ids):
            self._queues["bulk"][item_id] = None
            self._queues["bulk"].move_to_end(item_id, last=False)

    async def _select_affected(self, item_ids: Iterable[str]) -> dict[str, None]:
        """Return, as an ordered set, those of `item_ids` in the owned shards that have or need a record."""
        affected_ids: dict[str, None] = {}
        for block in batched(item_ids, FILTER_BLOCK_ITEMS, strict=False):
            for item_id in block:
                if item_id in self._publications or (
                    self._store.get_shard(item_id) in self._shards
                    and self._audiences.find_cold_customers(item_id) is not None
                ):
                    affected_ids[item_id] = None
            await self._scheduler.yield_to_requests()
        return affected_ids

    def _enqueue_ineligible_holders(self) -> None:
        """Put first in the bulk queue each record with a similar item that has become ineligible."""
        ineligible_ids = self._follower.state.ineligible_ids
        if ineligible_ids is self._ineligible_ids:
            return
        if item_hashes := set(compute_short_hashes(ineligible_ids - self._ineligible_ids)):
            holder_ids = [
                item_id
                for item_id, publication in self._publications.items()
                if not item_hashes.isdisjoint(split_entries(publication.similar_hashes))
            ]
            self._queues["bulk"] = OrderedDict.fromkeys(holder_ids) | self._queues["bulk"]
        self._ineligible_ids = ineligible_ids

    async def _enqueue_erased_audiences(self, store_state: StoreState) -> None:
        """After an erasure, mark as stale and urgent each record whose audience holds a user who is gone."""
        erasure_count = store_state.sum_counter("erasures")
        if erasure_count == self._erasure_count:
            return
        self._enqueue_audiences("urgent", await self._audiences.list_user_hashes(), invert=True)
        self._erasure_count = erasure_count

    def _enqueue_merged_audiences(self) -> None:
        """Mark as stale, in the bulk queue, each record whose audience holds a user who left the index."""
        if len(removed_hashes := self._audiences.take_removed_hashes()):
            self._enqueue_audiences("bulk", removed_hashes, invert=False)

    def _enqueue_audiences(self, queue_name: QueueName, user_hashes: Array, *, invert: bool) -> None:
        """Mark as stale, and queue, each record with a user of `user_hashes`; if `invert`, with any other."""
        audiences = [publication.audience_hashes for publication in self._publications.values()]
        is_match = match_short_hashes(b"".join(audiences), user_hashes) != invert
        ends = np.cumsum([len(audience) // SHORT_HASH_BYTES for audience in audiences])
        item_ids = list(self._publications)
        for index in np.unique(np.searchsorted(ends, np.flatnonzero(is_match), side="right")).tolist():
            self._publications[item_ids[index]] = STALE_COLD_START_PUBLICATION
            self._queues[queue_name][item_ids[index]] = None

    async def _store_pending_count(self, store_state: StoreState) -> None:
        """Store about how many records remain to be checked, all in the first owned shard."""
        pending_count = sum(map(len, self._queues.values()))
        if self._follower.ranking_generation != self._scanned_generation:
            pending_count = max(pending_count, len(self._publications))
        counts = dict.fromkeys(self._shards, 0) | dict.fromkeys(self._shards[:1], pending_count)
        stored_counts = store_state.pending_cold_start_counts
        if changed_counts := {
            shard: count for shard, count in counts.items() if count != stored_counts[shard]
        }:
            await publications.write_pending_cold_start_counts(
                self._store, self._session.transactional_id, changed_counts
            )

    def _compute_fingerprint(self, item_id: str) -> bytes:
        """Return a hash of what the item's audience and tags depend on; b"" if it should have no record."""
        customer_hashes = self._audiences.find_cold_customers(item_id)
        if customer_hashes is None:
            return b""
        model = self._follower.state.model
        content_digest = int(model.content.digests[model.item_rows[item_id]])
        inputs = (content_digest, model.full_fit_version, self._settings_fingerprint, sorted(customer_hashes))
        return pack_short_hashes([f"{inputs} {self._follower.state.get_audience_source(item_id)}"])

    async def _is_outdated(self, item_id: str, fingerprint: bytes) -> bool:
        """Return whether the item lacks a record of `fingerprint` whose similar items are current."""
        publication = self._publications.get(item_id)
        if not publication or publication.fingerprint != fingerprint:
            return True
        state = self._follower.state
        similar_ids = [entry.item for entry in list_similar_items(state, item_id, self._store.settings.top)]
        comparison = Comparison(
            old_hashes=publication.similar_hashes,
            old_model_version=publication.model_version,
            old_time_ms=publication.computed_at_ms,
            new_ids=similar_ids,
            new_hashes=pack_short_hashes(similar_ids),
        )
        return bool(await self._detector.find_outdated(state, {item_id: comparison}))

    async def _build_record(self, item_id: str, *, is_urgent: bool) -> ColdStart:
        async def yield_between_blocks() -> None:
            if not is_urgent:
                await self._scheduler.pause_under_load()
            await self._between_blocks()

        settings = self._store.settings
        audience = await self._audiences.find_audience(item_id, settings.audience, yield_between_blocks)
        state = self._follower.state
        return ColdStart(
            item=item_id,
            users=audience,
            similar=list_similar_items(state, item_id, settings.top),
            tags=describe_tags(state, item_id),
            model=state.model.version,
            source=state.get_audience_source(item_id),
        )


def _build_publication(record: ColdStart, fingerprint: bytes) -> ColdStartPublication:
    """Return the publication record of `record`, which was built from the inputs of `fingerprint`."""
    return ColdStartPublication(
        fingerprint=fingerprint,
        audience_hashes=pack_short_hashes(entry.user for entry in record.users),
        similar_hashes=pack_short_hashes(entry.item for entry in record.similar),
        model_version=record.model,
        computed_at_ms=int(record.timestamp.timestamp() * 1000),
    )
