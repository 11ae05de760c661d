"""Deciding up to which time a `forget` erases a user, without trusting its producer's clock.

An erasure applies to the user's events up to a cutoff time, whenever they arrive, so its result does not
depend on the order of partitions. The cutoff is the `forget`'s own time, extended over the events that
evidently came before it: if its producer's clock is slow, those have later times.
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from hybridrec.store.records import MAX_TIME_MS
from hybridrec_core.numeric.arrays import Array

# A `forget` dated this much before its Kafka timestamp is part of a history, and its time is exact.
MAX_CLOCK_SKEW_MS = 3_600_000
# Records that a consumer at the end of the topic fetches together were written within about this interval.
FETCH_SPREAD_MS = 1000
# Starts the `id` of a `forget` that ingest has written, whose time is a cutoff and is not extended again.
EXACT_ID_PREFIX = "hybridrec-cutoff-"


class EventTimes(NamedTuple):
    """When and where the events of a batch occurred. Those of one partition are in offset order."""

    times_ms: Array
    kafka_times_ms: Array
    partition_indices: Array
    is_live: bool  # whether the consumer had read every record just before it fetched these


class Erasure(NamedTuple):
    """One `forget` of a batch."""

    event_index: int
    stated_time_ms: int
    cutoff_ms: int  # the stated time, extended over earlier events of the batch
    stored_limit_ms: int  # the store extends the cutoff over stored events up to this time
    visitor_limit_ms: int  # the same for the user's visitors, and the time up to which enrollments are erased


def resolve_erasures(
    user_hashes: Array, is_erasure: Array, times: EventTimes, exact_indices: Container[int] = ()
) -> tuple[list[Erasure], Array]:
    """Return the erasures of a batch, and its events' times.

    An event that follows a `forget` in its partition, and has no time but Kafka's, is moved after the cutoff.
    The erasures at `exact_indices` keep their stated time.
    """
    times_ms = times.times_ms.copy()
    has_kafka_time = times_ms == times.kafka_times_ms
    affected_indices = np.flatnonzero(np.isin(user_hashes, user_hashes[is_erasure]))
    erasures = []
    for index in np.flatnonzero(is_erasure).tolist():
        stated_time_ms = int(times_ms[index])
        if index in exact_indices or stated_time_ms < times.kafka_times_ms[index] - MAX_CLOCK_SKEW_MS:
            erasures.append(Erasure(index, stated_time_ms, stated_time_ms, stated_time_ms, stated_time_ms))
            continue
        user_indices = affected_indices[user_hashes[affected_indices] == user_hashes[index]]
        is_same_partition = times.partition_indices[user_indices] == times.partition_indices[index]
        is_earlier = is_same_partition & (user_indices < index)
        if times.is_live:
            is_earlier |= ~is_same_partition & (times_ms[user_indices] > stated_time_ms + FETCH_SPREAD_MS)
        cutoff_ms = int(times_ms[user_indices[is_earlier]].max(initial=stated_time_ms))
        later_indices = user_indices[
            is_same_partition & (user_indices > index) & has_kafka_time[user_indices]
        ]
        times_ms[later_indices] = times_ms[later_indices].clip(min=cutoff_ms + 1)
        erasures.append(
            Erasure(
                event_index=index,
                stated_time_ms=stated_time_ms,
                cutoff_ms=cutoff_ms,
                stored_limit_ms=MAX_TIME_MS if times.is_live else cutoff_ms,
                visitor_limit_ms=int(times.kafka_times_ms[index]),
            )
        )
    return erasures, times_ms
