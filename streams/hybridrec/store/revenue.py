"""Revenue, which is stored apart from histories, so that a shop without prices pays nothing for it.

An entry is the record of a purchase or a return that has a price, followed by its value: the price times the
unsigned quantity. A user's entries are their field of the hash `revenue`, or are in their Debezium rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybridrec.store.connection import Store, hash_id
from hybridrec.store.records import RECORD_DTYPE, join_entries

REVENUE_KEY = "revenue"
VALUE_DTYPE = np.dtype(">f8")
REVENUE_DTYPE = np.dtype([*RECORD_DTYPE.descr, ("value", VALUE_DTYPE)])
NO_VALUE = -1.0  # in a write, the value of an event that has no entry


class Ledger(NamedTuple):
    """One person's packed history and packed revenue entries."""

    history: bytes
    revenue: bytes


async def read_ledgers(store: Store, groups: Sequence[Sequence[str]]) -> list[Ledger]:
    """Return the joined ledger of each of `groups` of ids."""
    users_by_shard = store.group_by_shard(user for group in groups for user in group)
    arguments = {
        shard: [value for user in users for value in (user, f"{hash_id(user):x}")]
        for shard, users in users_by_shard.items()
    }
    ledgers: dict[str, Ledger] = {}
    for shard, reply in (await store.run_script("read_revenue", arguments)).items():
        ledgers.update(zip(users_by_shard[shard], map(Ledger._make, reply), strict=True))
    return [
        Ledger(
            history=join_entries([ledgers[user].history for user in group], RECORD_DTYPE),
            revenue=join_entries([ledgers[user].revenue for user in group], REVENUE_DTYPE),
        )
        for group in groups
    ]
