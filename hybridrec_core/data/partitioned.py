"""A dataset partitioned by user, which training reads only through map-reduce operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from hybridrec_core.data.dataset import Item, Shop, check_shop
from hybridrec_core.numeric.arrays import Array, CsrMatrix
from hybridrec_core.numeric.partitions import Partitions

TIME_SAMPLE_SIZE = 500_000  # events from which time quantiles are estimated
REFERENCE_TIME_QUANTILE = 0.999  # below 1, so that an outlying timestamp cannot move it
MIN_HALF_LIFE = 1e-6  # in the unit of event times
EVENT_CLOCK_POINTS = 4000


class EventClock(NamedTuple):
    """Measures an age as the fraction of all events that came later, so that a quiet period ages nothing."""

    times: Array  # ascending, up to the reference time
    ages: Array

    def compute_ages(self, times: Array) -> Array:
        """Return the age of each of `times`, from 0 to 1; NaN stays NaN."""
        return np.asarray(np.where(np.isnan(times), np.nan, np.interp(times, self.times, self.ages)))


@dataclass(frozen=True)
class PartitionedShop:
    """The catalogue, and disjoint sets of users that may be stored on other machines."""

    partitions: Partitions[Shop]  # of a partition's `items`, only the length is read
    items: Sequence[Item]
    known_launch_times: Array | None = None  # see `Shop.launch_times`

    @staticmethod
    def from_shop(shop: Shop | PartitionedShop) -> PartitionedShop:
        """Wrap `shop` as a single in-process partition, unless it is already partitioned."""
        if isinstance(shop, PartitionedShop):
            return shop
        check_shop(shop)
        return PartitionedShop(Partitions([shop]), shop.items, shop.launch_times)

    @property
    def launch_times(self) -> Array:
        """float64, (items,): when each item went on sale, or NaN."""
        if self.known_launch_times is None:
            return np.full(len(self.items), np.nan)
        return self.known_launch_times

    @cached_property
    def purchase_matrices(self) -> Partitions[CsrMatrix]:
        """Each partition's `Shop.purchase_matrix`."""
        return self.partitions.map_partitions(attrgetter("purchase_matrix"))

    def release_caches(self) -> None:
        """Call `Shop.release_caches` on each partition."""
        vars(self).pop("purchase_matrices", None)
        self.partitions.map_collect(Shop.release_caches)

    @cached_property
    def buyer_counts(self) -> Array:
        """`Shop.buyer_counts` over all partitions."""
        return self.partitions.map_sum(attrgetter("buyer_counts"))  # type: ignore[no-any-return]

    @cached_property
    def user_count(self) -> int:
        return self.partitions.map_sum(lambda shop: len(shop.histories))

    @cached_property
    def event_count(self) -> int:
        """The number of events of positive weight."""
        return self.partitions.map_sum(lambda shop: len(shop.positive_histories.items))

    @cached_property
    def latest_time(self) -> float:
        """The time of the latest event; -inf if there is none."""
        return max(self.partitions.map_collect(lambda shop: float(shop.histories.times.max(initial=-np.inf))))

    @cached_property
    def reference_time(self) -> float:
        """The time of the latest events, ignoring outliers. Event ages are measured from it."""
        return self.find_cutoff_time(0)

    def find_cutoff_time(self, fraction: float) -> float:
        """Return the time after which the latest `fraction` of events occurred, or 0 if there are none."""
        times = self._sampled_times
        if not len(times):
            return 0
        return float(times[int((REFERENCE_TIME_QUANTILE - fraction) * (len(times) - 1))])

    def compute_half_life(self, fraction: float) -> float:
        """Return the time spanned by the latest `fraction` of events: a decay scale for any time unit."""
        return max(self.reference_time - self.find_cutoff_time(fraction), MIN_HALF_LIFE)

    @cached_property
    def event_clock(self) -> EventClock:
        """The clock that measures ages in this dataset's events."""
        sampled_times = self._sampled_times
        stride = len(sampled_times) // EVENT_CLOCK_POINTS + 1
        times = np.unique(
            np.append(sampled_times[::stride].clip(max=self.reference_time), self.reference_time)
        )
        ranks = np.searchsorted(sampled_times, times, "right")
        return EventClock(times, (ranks[-1] - ranks) / max(len(sampled_times), 1))

    @cached_property
    def _sampled_times(self) -> Array:
        max_events_per_user = 3 * self.event_count // max(self.user_count, 1) + 1
        stride = self.event_count // TIME_SAMPLE_SIZE + 1
        samples = self.partitions.map_collect(_sample_times, max_events_per_user, stride)
        return np.sort(np.concatenate(samples))


def _sample_times(shop: Shop, max_events_per_user: int, stride: int) -> Array:
    """Return the time of every `stride`-th positive event of `shop`.

    A user with more than `max_events_per_user` is subsampled further, so that a bot cannot dominate.
    """
    histories = shop.positive_histories
    event_indices = np.arange(0, len(histories.times), stride)
    history_lengths = histories.lengths[histories.users[event_indices]]
    user_strides = -(-history_lengths // max_events_per_user)  # ceiling division
    return np.asarray(histories.times[event_indices[event_indices // stride % user_strides == 0]])
