"""Who has bought each item that has few buyers. A model's buyer counts will not do: they include views."""

from collections import defaultdict
from collections.abc import Iterable, Set

import numpy as np

from hybridrec_core.data.interactions import Events
from hybridrec_core.numeric.arrays import Array

SPARE_BUYERS = 5  # tracked beyond the threshold, so that returns and erasures can make an item cold again


class BuyerIndex:
    """Each item's customers, by item key, until it has SPARE_BUYERS more buyers than `min_warm_buyers`.

    A customer is a user who has bought, returned or dismissed the item. A buyer has kept some of it.
    """

    def __init__(self, min_warm_buyers: int) -> None:
        self._min_warm_buyers = min_warm_buyers
        self._customers: dict[int, dict[int, bool]] = {}  # item key -> user hash -> is a buyer
        self._keys_by_user: dict[int, tuple[int, ...]] = {}  # the items that each user is a customer of
        self._untracked_keys: set[int] = set()  # of the items with too many buyers
        self._changed_keys: set[int] = set()

    def update_users(self, user_hashes: list[int], item_keys: Array, events: Events) -> None:
        """Record the whole histories `events` of the users `user_hashes`. `item_keys` has one per event."""
        is_transaction = np.isnan(events.interest) & (events.quantities != 0)
        is_untracked = np.fromiter(map(self._untracked_keys.__contains__, item_keys.tolist()), bool)
        is_customer = (is_transaction | events.is_dismissal) & ~is_untracked
        is_kept = events.compute_net_quantities() > 0
        columns = (column[is_customer].tolist() for column in (item_keys, events.users, is_kept))
        items_by_user: dict[int, dict[int, bool]] = defaultdict(dict)
        for item_key, user_index, is_event_kept in zip(*columns, strict=True):
            user_items = items_by_user[user_index]
            user_items[item_key] = is_event_kept or user_items.get(item_key, False)
        for user_index, user_hash in enumerate(user_hashes):
            self._replace_items(user_hash, items_by_user[user_index])

    def remove_users(self, user_hashes: Set[int]) -> None:
        """Remove the users `user_hashes` from every item."""
        for user_hash in user_hashes:
            self._replace_items(user_hash, {})

    def find_cold_customers(self, item_keys: Iterable[int]) -> set[int] | None:
        """Return the hashes of the customers of any of `item_keys`; None if these have enough buyers."""
        customer_hashes: set[int] = set()
        buyer_hashes: set[int] = set()
        for item_key in item_keys:
            if item_key in self._untracked_keys:
                return None
            customers = self._customers.get(item_key, {})
            customer_hashes.update(customers)
            buyer_hashes.update(user_hash for user_hash, is_buyer in customers.items() if is_buyer)
        return customer_hashes if len(buyer_hashes) < self._min_warm_buyers else None

    def take_changed_keys(self) -> set[int]:
        """Return the keys of the tracked items whose customers have changed since the last call."""
        changed_keys = self._changed_keys
        self._changed_keys = set()
        return changed_keys

    def _replace_items(self, user_hash: int, is_buyer_by_key: dict[int, bool]) -> None:
        """Make the user `user_hash` a customer of exactly the items in `is_buyer_by_key`."""
        for item_key in self._keys_by_user.pop(user_hash, ()):
            if item_key not in is_buyer_by_key and item_key in self._customers:
                del self._customers[item_key][user_hash]
                self._changed_keys.add(item_key)
        for item_key, is_buyer in is_buyer_by_key.items():
            self._set_customer(item_key, user_hash, is_buyer=is_buyer)
        self._store_tracked_keys(user_hash, is_buyer_by_key)

    def _store_tracked_keys(self, user_hash: int, item_keys: Iterable[int]) -> None:
        """Remember those of `item_keys` that are still tracked, for a user who has no entry."""
        if tracked_keys := tuple(key for key in item_keys if key not in self._untracked_keys):
            self._keys_by_user[user_hash] = tracked_keys

    def _set_customer(self, item_key: int, user_hash: int, *, is_buyer: bool) -> None:
        if item_key in self._untracked_keys:
            return
        customers = self._customers.setdefault(item_key, {})
        if customers.get(user_hash) == is_buyer:
            return
        customers[user_hash] = is_buyer
        self._changed_keys.add(item_key)
        if is_buyer and sum(customers.values()) >= self._min_warm_buyers + SPARE_BUYERS:
            del self._customers[item_key]
            self._untracked_keys.add(item_key)
            for customer_hash in customers:
                self._store_tracked_keys(customer_hash, self._keys_by_user.pop(customer_hash, ()))
