"""The online hit rate, for one user. With `top` 1, the popular list is their first unbought item."""

from collections import Counter

import numpy as np
import pytest

from hybridrec import Settings
from hybridrec.publish.hit_rate import RETENTION_SECONDS, HitRateTracker
from hybridrec.store.publications import ListPublication, compute_short_hashes
from hybridrec_core.data.interactions import DISMISSAL_INTEREST, Events
from hybridrec_core.ranking.model import Model
from hybridrec_core.ranking.state import ServingState
from simulated_clock import SimulatedClock

ITEM_IDS = ["bestseller", "runner-up", "listed", "unlisted"]


class Timeline:
    """One user's events and published lists."""

    def __init__(self):
        self.clock = SimulatedClock()
        self.tracker = HitRateTracker(Settings(top=1), self.clock)
        self.state = ServingState.from_model(Model.from_sales(ITEM_IDS, np.array([9, 5, 2, 1], np.float32)))
        self.rows = []
        self.publications = {}

    def add_event(self, item_id, time_ms, interest=np.nan, quantity=1):
        self.rows.append((ITEM_IDS.index(item_id), time_ms, quantity, interest))

    def publish_list(self, item_id, time_ms, visitor_count=0):
        """Replace the user's list with one of `item_id`, and return the counter increments."""
        items, times, quantities, interest = np.array(self.rows).reshape(-1, 4).T
        events = Events(
            user_count=1,
            users=np.zeros(len(items), int),
            items=items.astype(int),
            times=times,
            quantities=quantities,
            ratings=np.full(len(items), np.nan),
            interest=interest,
        )
        new = {"user": ListPublication(*compute_short_hashes([item_id]), True, time_ms, len(items))}
        new["user"].visitor_count = visitor_count
        increments = self.tracker.evaluate_purchases(self.state, events, ["user"], self.publications, new)
        self.publications = new
        return increments.get("user", Counter())


@pytest.fixture
def timeline():
    timeline = Timeline()
    timeline.publish_list("listed", time_ms=100)
    return timeline


@pytest.mark.parametrize(
    ("item_id", "hits", "popular_hits"), [("listed", 1, 0), ("bestseller", 0, 1), ("unlisted", 0, 0)]
)
def test_purchase_is_evaluated_against_both_lists(timeline, item_id, hits, popular_hits):
    timeline.add_event(item_id, 200)
    assert timeline.publish_list("unlisted", 300) == Counter(judged=1, hits=hits, popular_hits=popular_hits)


def test_purchases_that_a_merge_brings_are_not_evaluated_and_later_ones_are(timeline):
    timeline.add_event("unlisted", 200)
    assert timeline.publish_list("listed", 300, visitor_count=1) == Counter()
    timeline.add_event("listed", 400)
    assert timeline.publish_list("bestseller", 500, visitor_count=1) == Counter(judged=1, hits=1)


def test_a_dismissal_is_not_evaluated_and_leaves_the_popular_list(timeline):
    timeline.add_event("bestseller", 200, interest=DISMISSAL_INTEREST)
    timeline.add_event("runner-up", 201)
    assert timeline.publish_list("listed", 300) == Counter(judged=1, popular_hits=1)


def test_popular_list_omits_earlier_purchases(timeline):
    timeline.add_event("bestseller", 200)
    timeline.add_event("runner-up", 201)
    assert timeline.publish_list("listed", 300) == Counter(judged=2, popular_hits=2)


def test_purchase_before_the_first_list_is_not_evaluated(timeline):
    timeline.add_event("listed", 50)
    assert timeline.publish_list("unlisted", 300) == Counter()


def test_repeat_purchase_and_return_are_not_evaluated(timeline):
    timeline.add_event("listed", 200)
    timeline.publish_list("listed", 300)
    timeline.add_event("listed", 400)
    timeline.add_event("unlisted", 401, quantity=-1)
    assert timeline.publish_list("listed", 500) == Counter()


def test_list_caused_by_a_view_gets_no_credit_for_the_purchase(timeline):
    timeline.add_event("unlisted", 200, interest=0.2)
    assert timeline.publish_list("unlisted", 300) == Counter()
    timeline.add_event("unlisted", 400)
    assert timeline.publish_list("listed", 500) == Counter(judged=1)


@pytest.mark.parametrize(("rotation_count", "expected"), [(1, Counter(judged=1, hits=1)), (2, Counter())])
def test_late_purchase_is_evaluated_while_its_list_is_retained(timeline, rotation_count, expected):
    timeline.publish_list("unlisted", 300)
    for _ in range(rotation_count):
        timeline.clock.seconds += RETENTION_SECONDS + 1
        timeline.tracker.evaluate_purchases(timeline.state, Events(0, *np.zeros((6, 0))), [], {}, {})
    timeline.add_event("listed", 200)
    assert timeline.publish_list("unlisted", 400) == expected
