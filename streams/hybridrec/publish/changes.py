"""Deciding whether a published ranking (a list, or a cold-start record's similar items) must be replaced.

Every new model reorders rankings slightly, and that alone is not worth a record. Any other cause is.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from hybridrec.serve.state import StoreServingState
from hybridrec.settings import DEFAULT_SCENARIO, Settings
from hybridrec.store.connection import Store
from hybridrec.store.publications import compute_short_hashes, read_item_change_times, split_entries
from hybridrec_core.options import Options

CHANGE_THRESHOLD = 0.3  # the share of a ranking's items that must be new for a new model to replace it
# An item that changed this long before a ranking was computed may not have reached that worker, by its clock.
CHANGE_MARGIN_MS = 10_000
# Any other setting counts as an input of published records. The training options act through the model.
_OPERATIONAL_SETTINGS = frozenset(Options.model_fields) | {
    "cold_buyers",
    "dask",
    "experiments",
    "horizon_days",
    "name",
    "partitions",
    "roles",
    "shards",
    "sources",
    "stuck_after",
    "train_every",
}
_OPERATIONAL_PREFIXES = ("api_key", "http_", "kafka", "log_", "read_key", "redis", "schema_registry")


def compute_settings_fingerprint(settings: Settings, *, ignored_names: Sequence[str] = ()) -> int:
    """Return a 32-bit hash of the settings that can shape a published record, other than `ignored_names`."""
    names = {name for name in type(settings).model_fields if not name.startswith(_OPERATIONAL_PREFIXES)}
    values = settings.model_dump(mode="json", include=names.difference(_OPERATIONAL_SETTINGS, ignored_names))
    if "scenarios" in values:
        values["scenarios"] = values["scenarios"].get(DEFAULT_SCENARIO, {})
    return xxh3_64_intdigest(msgspec.json.encode(values, order="sorted")) >> 32


class Comparison(NamedTuple):
    """A published ranking beside the current one."""

    old_hashes: bytes  # concatenated short hashes, best first
    old_model_version: int
    old_time_ms: int  # when the published ranking was computed
    new_ids: list[str]
    new_hashes: bytes


def is_beyond_tolerance(new_hashes: bytes, old_hashes: bytes) -> bool:
    """Return whether two rankings, as concatenated short hashes, differ in length or by CHANGE_THRESHOLD."""
    if len(new_hashes) != len(old_hashes):
        return True
    new_entries = split_entries(new_hashes)
    added_count = len(set(new_entries) - set(split_entries(old_hashes)))
    return added_count > 0 and added_count >= CHANGE_THRESHOLD * len(new_entries)


class ChangeDetector:
    """Compares published rankings with current ones."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._indexed_rows: Mapping[str, int] = {}
        self._ids_by_hash: dict[bytes, str] = {}

    async def find_outdated(
        self, state: StoreServingState, comparisons: Mapping[str, Comparison]
    ) -> set[str]:
        """Return the keys of the `comparisons` whose published ranking must be replaced.

        It must if it differs at all under the same model. Under another model, it must if it exceeds the
        tolerance, holds an item that is ineligible in `state`, or lacks one that changed or launched later.
        """
        outdated_keys = set()
        added_ids_by_key = {}
        for key, comparison in comparisons.items():
            if comparison.new_hashes == comparison.old_hashes:
                continue
            old_entries = set(split_entries(comparison.old_hashes))
            new_entries = split_entries(comparison.new_hashes)
            # Version 0 is the popular list, which changes with every sale.
            is_same_model = comparison.old_model_version == state.model.version != 0
            if (
                is_same_model
                or is_beyond_tolerance(comparison.new_hashes, comparison.old_hashes)
                or not all(self._is_eligible(state, entry) for entry in old_entries.difference(new_entries))
            ):
                outdated_keys.add(key)
            else:
                pairs = zip(comparison.new_ids, new_entries, strict=True)
                added_ids_by_key[key] = [item_id for item_id, entry in pairs if entry not in old_entries]

        change_times_ms = await self._read_change_times(state, set().union(*added_ids_by_key.values()))
        for key, added_ids in added_ids_by_key.items():
            cutoff_ms = comparisons[key].old_time_ms - CHANGE_MARGIN_MS
            if any(change_times_ms[item_id] > cutoff_ms for item_id in added_ids):
                outdated_keys.add(key)
        return outdated_keys

    def _is_eligible(self, state: StoreServingState, item_hash: bytes) -> bool:
        """Return whether the short hash `item_hash` is of an item that is eligible in `state`."""
        item_rows = state.model.item_rows
        if item_rows is not self._indexed_rows:
            new_ids = list(item_rows.keys() - self._indexed_rows.keys())
            self._ids_by_hash.update(zip(compute_short_hashes(new_ids), new_ids, strict=True))
            self._indexed_rows = item_rows
        row = item_rows.get(self._ids_by_hash.get(item_hash, ""))
        return row is not None and bool(state.eligible.mask[row])

    async def _read_change_times(self, state: StoreServingState, product_ids: set[str]) -> dict[str, float]:
        """Return when each of `product_ids`, or one of its variants, last changed or launched."""
        catalogue = state.catalogue
        item_ids = [item_id for product_id in product_ids for item_id in catalogue.list_item_ids(product_id)]
        item_times_ms = await read_item_change_times(self._store, item_ids)
        return {
            product_id: max(
                catalogue.get_launch_time(product_id),
                *(item_times_ms[item_id] for item_id in catalogue.list_item_ids(product_id)),
            )
            for product_id in product_ids
        }
