"""Keeping a worker's serving state in step with the store."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hybridrec.domain.catalogue import Catalogue
from hybridrec.domain.offers import OfferIndex
from hybridrec.runtime.logs import warn_rate_limited
from hybridrec.runtime.scheduler import DutyCycle, Scheduler
from hybridrec.runtime.tasks import call_blocking, record_heartbeat
from hybridrec.serve.state import StoreServingState, build_eligible_items
from hybridrec.store.connection import Store
from hybridrec.store.coordination import WakeupListener
from hybridrec.store.histories import read_sales
from hybridrec.store.model_cache import decode_model
from hybridrec.store.models import download_snapshot
from hybridrec.store.records import UnknownItemError, compute_item_key
from hybridrec.store.replica import CatalogueReplica
from hybridrec.store.sales import find_unsold_items
from hybridrec.store.state import StoreState, read_store_state
from hybridrec_core.data.dataset import Item, Shop
from hybridrec_core.data.interactions import Events
from hybridrec_core.ranking.model import Model
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.snapshot import CorruptSnapshotError

MAX_INLINE_ITEMS = 500  # more are added to the index of offers on another thread
MIN_SYNC_INTERVAL_SECONDS = 0.25
MAX_SYNC_INTERVAL_SECONDS = 1
SALES_IDLE_RATIO = 30  # counting sales takes at most a thirtieth of the time
SALES_EXEMPT_SECONDS = 0.05


class StateFollower:
    """Builds each generation of the serving state.

    Attributes:
        state: The latest generation. It is replaced by one assignment, so any thread may rank with it.
        is_ready: Whether the first sync, with the model in use if there is one, is complete.
        replica: The catalogue replica, which may be ahead of `state`.
        ranking_generation: The latest generation that changed the model or the eligible items. Later ones
            differ from it only in what no ranking without a filter depends on, such as prices.
    """

    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self.is_ready = False
        self.ranking_generation = 0
        self.replica = CatalogueReplica(store)
        self._store = store
        self._scheduler = scheduler
        self._lock = asyncio.Lock()  # held while the next generation is built
        self._offers = OfferIndex()  # of the catalogue of `state`, or of the one that is being applied
        self._unapplied_ids: set[str] = set()  # changed in the replica, and not yet in `state`
        self._changed_ids: set[str] = set()
        self._next_transition_ms = math.inf
        self._attempted_version = 0  # of the last snapshot that was downloaded
        self._counted_purchases = -1  # behind the popular list and the unsold items
        self._sales_cycle = DutyCycle(scheduler.clock, exempt_seconds=SALES_EXEMPT_SECONDS)
        empty_model = Model.from_sales([], np.zeros(0, np.float32))
        self.state = self._build_state(0, empty_model, self.replica.catalogue, frozenset(), frozenset())

    async def follow_store(self) -> None:
        """Apply catalogue changes and new models until cancelled. A model loads beside the one in use."""
        listener = WakeupListener(self._store)
        while True:
            version = (await self.sync_state()).active_model_version
            if version not in (0, self._attempted_version):
                await self._load_model(version)
            self.is_ready = True
            record_heartbeat()
            await self._scheduler.wait_for_tick(MIN_SYNC_INTERVAL_SECONDS)
            await listener.wait_for_wakeup(MAX_SYNC_INTERVAL_SECONDS)

    async def sync_state(self) -> StoreState:
        """Apply the catalogue as it is now. Return the store's state that `state` has caught up with."""
        return await self._sync_state(force_sales=False)

    async def refresh_sales(self) -> None:
        """As `sync_state`, but bring the popular list up to date whatever its duty cycle."""
        await self._sync_state(force_sales=True)

    async def decode_events(self, histories: Sequence[bytes]) -> tuple[StoreServingState, Events]:
        """Return a state that knows every item in the packed `histories`, and their events in its rows."""
        try:
            return self.state, self.state.decoder.decode_events(histories)
        except UnknownItemError:
            await self.sync_state()
            return self.state, self.state.decoder.decode_events(histories)

    def take_changed_ids(self) -> set[str]:
        """Return the ids of the items whose content, variants or sale windows changed since the last call."""
        changed_ids = self._changed_ids
        self._changed_ids = set()
        return changed_ids

    async def _sync_state(self, *, force_sales: bool) -> StoreState:
        async with self._lock:
            store_state = await read_store_state(self._store)
            self._unapplied_ids |= await self.replica.sync_catalogue(store_state)
            if self._unapplied_ids or self._get_time_ms() >= self._next_transition_ms:
                await self._apply_catalogue(self.replica.catalogue)
            purchase_count = store_state.sum_counter("purchases")
            may_count_sales = force_sales or not self._sales_cycle.remaining_delay_seconds
            if purchase_count != self._counted_purchases and may_count_sales:
                job = self._refresh_unsold_items if self.state.model.version else self._count_sales
                await self._sales_cycle.run_job(job, SALES_IDLE_RATIO)
                self._counted_purchases = purchase_count
            return store_state

    async def _apply_catalogue(self, catalogue: Catalogue) -> None:
        """Replace `state` with one of `catalogue`, whose changed products are added to the model."""
        old = self.state
        item_ids = frozenset(self._unapplied_ids)
        product_ids = sorted(item_id for item_id in item_ids if item_id in catalogue.products)
        products = [
            catalogue.products[item_id]
            for item_id in product_ids
            if catalogue.products[item_id] is not old.catalogue.products.get(item_id)
        ]
        model = await asyncio.to_thread(old.model.add_items, products) if products else old.model
        unsold_ids = await self._find_unsold_items(model, catalogue, product_ids)
        unsold_ids |= old.catalogue.unsold_ids - item_ids
        catalogue = replace(catalogue.replace_unsold_ids(unsold_ids), changed_ids=item_ids)
        self._offers = await call_blocking(
            partial(self._offers.with_catalogue, catalogue, item_ids),
            on_thread=len(item_ids) > MAX_INLINE_ITEMS,
        )
        now_ms = self._get_time_ms()
        if now_ms >= self._next_transition_ms:
            self._replace_state(model, catalogue)
        else:
            self._update_state(model, catalogue, now_ms)
        self._changed_ids.update(
            item_id for item_id in item_ids if not catalogue.has_same_product(old.catalogue, item_id)
        )
        self._unapplied_ids = set()

    def _update_state(self, model: Model, catalogue: Catalogue, now_ms: float) -> None:
        """As `_replace_state`, if only `catalogue.changed_ids` can differ from `state` at `now_ms`."""
        old = self.state
        item_ids = catalogue.changed_ids
        rows = {item_id: model.item_rows[item_id] for item_id in item_ids if item_id in model.item_rows}
        former_product_ids = {item_id for item_id in rows if item_id not in catalogue.products}
        ineligible_ids = catalogue.find_ineligible(now_ms, among=item_ids) | former_product_ids
        discontinued_ids = catalogue.find_ineligible(now_ms, allow_prelaunch=True, among=item_ids)
        eligible = old.eligible
        if model is not old.model or ineligible_ids != old.ineligible_ids & item_ids:
            mask = np.resize(eligible.mask, len(model.item_ids))  # a copy; each new row is set below
            mask[list(rows.values())] = [item_id not in ineligible_ids for item_id in rows]
            eligible = model.create_eligible_items(mask)
            self.ranking_generation = old.generation + 1
        decoder = old.decoder
        has_same_variants = catalogue.variant_index is old.catalogue.variant_index
        if model is not old.model or not has_same_variants:
            decoder = self.replica.create_decoder(catalogue, model.item_rows)
            if has_same_variants:
                decoder.copy_cached_rows(old.decoder)
        self.state = replace(
            old,
            generation=old.generation + 1,
            model=model,
            catalogue=catalogue,
            offers=self._offers,
            time_ms=now_ms,
            eligible=eligible,
            decoder=decoder,
            ineligible_ids=_replace_members(old.ineligible_ids, item_ids, ineligible_ids),
            discontinued_ids=_replace_members(
                old.discontinued_ids, item_ids, discontinued_ids | former_product_ids
            ),
        )
        next_transition_ms = catalogue.find_next_transition(now_ms, among=item_ids)
        self._next_transition_ms = min(self._next_transition_ms, next_transition_ms)

    async def _find_unsold_items(
        self, model: Model, catalogue: Catalogue, item_ids: Iterable[str]
    ) -> set[str]:
        """Return those of `item_ids` that have events, but no description, sale or interest in `model`."""
        candidate_ids = [
            item_id
            for item_id in item_ids
            if not catalogue.is_described(item_id) and not model.buyer_counts[model.item_rows[item_id]]
        ]
        return await find_unsold_items(self._store, candidate_ids)

    async def _refresh_unsold_items(self) -> bool:
        """Replace `state` if one of its unsold items has been sold."""
        state = self.state
        unsold_ids = await find_unsold_items(self._store, state.catalogue.unsold_ids)
        if unsold_ids != state.catalogue.unsold_ids:
            self._replace_state(state.model, state.catalogue.replace_unsold_ids(unsold_ids))
        return True

    async def _count_sales(self) -> bool:
        """Replace the placeholder model, which is served before the first training, with current sales."""
        sales_by_key = await read_sales(self._store)
        state = self.state
        sales = np.zeros(len(state.model.item_ids), np.float32)
        for item_id in state.catalogue.records:
            if (row := state.find_item_row(item_id)) is not None:
                sales[row] += sales_by_key[compute_item_key(item_id)]
        await self._replace_model(Model.from_sales(list(state.model.item_ids), sales))
        return True

    async def _load_model(self, version: int) -> None:
        """Download model `version` and serve it. If it is corrupt, log that and keep the model in use."""
        snapshot = await download_snapshot(self._store, version)
        loaded_products = self.state.catalogue.products
        try:
            model = await asyncio.to_thread(_prepare_model, snapshot, loaded_products.values())
        except CorruptSnapshotError as error:
            warn_rate_limited(f"model {version} is not served: {error}")
        else:
            async with self._lock:
                products = self.state.catalogue.products.values()
                newer_products = [item for item in products if item is not loaded_products.get(item.id)]
                await self._replace_model(model.add_items(newer_products))
        self._attempted_version = version

    async def _replace_model(self, model: Model) -> None:
        """Replace `state` with one of `model`, which must have a row for every product."""
        catalogue = self.state.catalogue
        item_ids = (model.item_ids[row] for row in np.flatnonzero(model.buyer_counts == 0).tolist())
        product_ids = (item_id for item_id in item_ids if item_id in catalogue.products)
        unsold_ids = await self._find_unsold_items(model, catalogue, product_ids)
        self._replace_state(model, catalogue.replace_unsold_ids(unsold_ids))

    def _replace_state(self, model: Model, catalogue: Catalogue) -> None:
        """Replace `state` with the next generation, whose eligible items are those of the present time."""
        old = self.state
        now_ms = self._get_time_ms()
        former_product_ids = model.item_rows.keys() - catalogue.products.keys()
        ineligible_ids = catalogue.find_ineligible(now_ms).union(former_product_ids)
        discontinued_ids = catalogue.find_ineligible(now_ms, allow_prelaunch=True).union(former_product_ids)
        if (ineligible_ids, discontinued_ids) == (old.ineligible_ids, old.discontinued_ids):
            # The publishers detect a change by identity.
            ineligible_ids, discontinued_ids = old.ineligible_ids, old.discontinued_ids
        self.state = self._build_state(old.generation + 1, model, catalogue, ineligible_ids, discontinued_ids)
        self.ranking_generation = self.state.generation
        self._next_transition_ms = catalogue.find_next_transition(now_ms)

    def _build_state(
        self,
        generation: int,
        model: Model,
        catalogue: Catalogue,
        ineligible_ids: frozenset[str],
        discontinued_ids: frozenset[str],
    ) -> StoreServingState:
        return StoreServingState(
            generation=generation,
            model=model,
            catalogue=catalogue,
            offers=self._offers,
            time_ms=self._get_time_ms(),
            eligible=build_eligible_items(model, ineligible_ids),
            decoder=self.replica.create_decoder(catalogue, model.item_rows),
            ineligible_ids=ineligible_ids,
            discontinued_ids=discontinued_ids,
        )

    def _get_time_ms(self) -> float:
        return self._scheduler.clock.get_epoch_seconds() * 1000


def _replace_members(members: frozenset[str], scope: frozenset[str], new: frozenset[str]) -> frozenset[str]:
    """Return `members` with those in `scope` replaced by `new`; the same object if they are equal."""
    toggled_members = (members & scope) ^ new
    return toggled_members ^ members if toggled_members else members


def _prepare_model(snapshot: bytes, products: Iterable[Item]) -> Model:
    """Load `snapshot`, add `products`, and rank once, so that no kernel compiles on the event loop."""
    model = decode_model(snapshot).add_items(sorted(products, key=lambda item: item.id))
    if model.item_ids:
        history = Shop.from_parsed_columns(["user"], ["item"]).histories
        request = RankingRequest(top=1, repeats=True, diversity=1)
        recommend_items(ServingState.from_model(model), history, request)
    return model
