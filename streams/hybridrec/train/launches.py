"""When each item was launched: as the catalogue says, or else when it first arrived."""

from collections.abc import Mapping, Sequence

import numpy as np

from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.model import Model

MAX_ARRIVAL_FRACTION = 0.5  # of the known items; more at once are a catalogue load, not launches


def resolve_launch_times(
    item_ids: Sequence[str], declared_times_ms: Mapping[str, float], previous: Model | None, now_ms: float
) -> Array:
    """Return the launch time of each of `item_ids` in epoch milliseconds, or NaN.

    It is the item's entry in `declared_times_ms`, or else the time that `previous` holds. An item that
    `previous` lacks has arrived at `now_ms`, unless it is part of a catalogue load.
    """
    known_times_ms = dict(zip(previous.item_ids, previous.launch_times, strict=True)) if previous else {}
    arrival_count = sum(item_id not in known_times_ms for item_id in item_ids)
    is_catalogue_load = arrival_count > MAX_ARRIVAL_FRACTION * len(known_times_ms)
    arrival_time_ms = np.nan if is_catalogue_load else now_ms
    times_ms = {**known_times_ms, **declared_times_ms}
    return np.array([times_ms.get(item_id, arrival_time_ms) for item_id in item_ids], np.float64)
