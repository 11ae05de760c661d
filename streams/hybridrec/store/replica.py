"""An in-memory replica of the store's catalogue."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from hybridrec.domain.catalogue import Catalogue, ItemRecord
from hybridrec.domain.semantics import build_interest_table
from hybridrec.settings import Settings
from hybridrec.store.changelog import ChangelogReader, ItemIdReader
from hybridrec.store.connection import Store, open_store
from hybridrec.store.records import HistoryDecoder, compute_item_key
from hybridrec.store.state import StoreState, read_store_state
from hybridrec.store.writer import (
    ATTRIBUTE_FIELD_PREFIX,
    ROW_ATTRIBUTES_FIELD_PREFIX,
    WRITE_VERSION_LENGTH,
    register_event_types,
)

VOTE_FIELD_PREFIX = "#"
# Each merge copies the catalogue's dictionaries, and blocks the event loop while it runs.
MERGE_BATCH_RECORDS = 4000


class CatalogueReplica:
    """Follows the catalogue's changelog and the log of item ids.

    Attributes:
        catalogue: The latest catalogue. It is replaced, never modified.
        item_ids_by_key: The id behind each item key. Entries are only ever added.
    """

    def __init__(self, store: Store) -> None:
        self.catalogue = Catalogue(configured_feature_length=store.settings.feature_length)
        self.item_ids_by_key: dict[int, str] = {}
        self._store = store
        self._changelog_reader = ChangelogReader("catalogue", store.shards)
        self._id_reader = ItemIdReader(store)
        self._interest_by_code = np.zeros(0, np.float32)
        self._unmerged_records: dict[str, ItemRecord] = {}
        self._changed_ids: set[str] = set()

    async def sync_catalogue(self, store_state: StoreState) -> set[str]:
        """Catch up with `store_state`. Calls must not overlap; one that fails loses nothing.

        Returns:
            The ids whose record, content or sale windows may have changed since the last call that returned.
        """
        store = self._store
        if not len(self._interest_by_code):
            self._interest_by_code = build_interest_table(
                await register_event_types(store), store.settings.weights
            )
        async for page in self._changelog_reader.poll_pages(store, store_state):
            for item_id, packed_fields in page.values.items():
                self._unmerged_records[item_id] = _decode_item_record(packed_fields)
            if len(self._unmerged_records) >= MERGE_BATCH_RECORDS:
                self._merge_records()
        for item_id in await self._id_reader.poll_ids(store_state):
            if item_id not in self.catalogue.records:
                self._unmerged_records.setdefault(item_id, ItemRecord())
        self._merge_records()
        changed_ids = self._changed_ids
        self._changed_ids = set()
        return changed_ids

    def create_decoder(self, catalogue: Catalogue, item_rows: Mapping[str, int]) -> HistoryDecoder:
        """Return a decoder that maps each item to its product in `catalogue`, and that to `item_rows`."""
        item_ids = self.item_ids_by_key

        def get_item_row(item_key: int) -> int:
            return item_rows[catalogue.get_product_id(item_ids[item_key])]

        return HistoryDecoder(get_item_row, self._interest_by_code, self._store.settings.neutral_rating)

    def create_portable_decoder(self, product_ids: Sequence[str]) -> HistoryDecoder:
        """Return a decoder to the rows `product_ids` that holds no catalogue, to be sent to Dask workers."""
        item_rows = {product_id: row for row, product_id in enumerate(product_ids)}
        decoder = self.create_decoder(self.catalogue, item_rows)
        rows_by_key = {item_key: decoder.get_item_row(item_key) for item_key in self.item_ids_by_key}
        return replace(decoder, get_item_row=rows_by_key.__getitem__)

    def _merge_records(self) -> None:
        """Replace `catalogue` with one that includes the records read since the last merge."""
        if records := self._unmerged_records:
            self.item_ids_by_key.update((compute_item_key(item_id), item_id) for item_id in records)
            self.catalogue = self.catalogue.with_records(records)
            self._changed_ids |= self.catalogue.changed_ids
            self._unmerged_records = {}


async def read_catalogue(settings: Settings) -> Catalogue:
    """Connect to the store, and return its whole catalogue."""
    async with open_store(settings) as store:
        replica = CatalogueReplica(store)
        await replica.sync_catalogue(await read_store_state(store))
        return replica.catalogue


def _decode_item_record(packed_fields: bytes) -> ItemRecord:
    """Decode an item's hash, which item_hashes.lua describes."""
    names_and_values = msgspec.msgpack.decode(packed_fields)
    fields: dict[str, Any] = {}
    votes = {}
    attributes = {}
    for name, value in zip(names_and_values[::2], names_and_values[1::2], strict=True):
        if name.startswith(VOTE_FIELD_PREFIX):
            votes[name.removeprefix(VOTE_FIELD_PREFIX)] = int(value)
        elif name.startswith(ATTRIBUTE_FIELD_PREFIX):
            attribute_name = name.removeprefix(ATTRIBUTE_FIELD_PREFIX)
            attributes[attribute_name] = msgspec.json.decode(value[WRITE_VERSION_LENGTH:])
        elif name != "attributes" and not name.startswith(ROW_ATTRIBUTES_FIELD_PREFIX):
            fields[name] = msgspec.json.decode(value[WRITE_VERSION_LENGTH:])
    return ItemRecord(**fields, attributes=attributes, votes=votes)
