"""A user's stored events, dated and in pages.

The struct names are public, as OpenAPI schema names.
"""

from collections import Counter
from datetime import UTC, datetime, timedelta

import numpy as np
from msgspec import Struct

from hybridrec.domain.responses import round_score
from hybridrec.domain.semantics import RATING_CODE
from hybridrec.serve.recommender import Recommender
from hybridrec.store.histories import read_histories
from hybridrec.store.records import unpack_records
from hybridrec.store.writer import register_event_types

EPOCH = datetime.fromtimestamp(0, UTC)
OBSOLETE_TYPE = "other"  # of an event whose type is no longer in the `weights` setting


class HistoryEvent(Struct, kw_only=True):
    """One stored event. A purchase with a `rating` has no `quantity`."""

    item: str
    type: str
    timestamp: datetime
    quantity: float | None
    rating: float | None


class History(Struct, kw_only=True):
    """A page of a user's events, latest first. `total` and `counts`, by type, are of the whole history."""

    user: str
    total: int
    counts: dict[str, int]
    events: list[HistoryEvent]


async def read_history_page(recommender: Recommender, user: str, offset: int, limit: int) -> History | None:
    """Return up to `limit` events of `user`, after the `offset` latest; None if the user has no event."""
    histories = await read_histories(recommender.store, [user])
    if not histories[0]:
        return None
    await recommender.follower.decode_events(histories)  # so that the replica knows every item
    item_ids = recommender.follower.replica.item_ids_by_key
    type_codes = await register_event_types(recommender.store)
    type_names = {code: name for name, code in type_codes.items() if name}
    type_names[RATING_CODE] = "purchase"

    records = unpack_records(histories)
    types = [type_names.get(code, OBSOLETE_TYPE) for code in records.type_codes.tolist()]
    latest_first = np.argsort(records.times_ms, kind="stable")[::-1]
    events = []
    for index in latest_first[offset : offset + limit].tolist():
        amount = round_score(records.amounts[index])
        is_rating = records.type_codes[index] == RATING_CODE
        event = HistoryEvent(
            item=item_ids[int(records.item_keys[index])],
            type=types[index],
            timestamp=EPOCH + timedelta(milliseconds=int(records.times_ms[index])),
            quantity=None if is_rating else amount,
            rating=amount if is_rating else None,
        )
        events.append(event)
    return History(user=user, total=len(types), counts=dict(Counter(types).most_common()), events=events)
