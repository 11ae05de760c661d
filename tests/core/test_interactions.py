"""Event weights, returns and the reference time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridrec_core import Shop
from hybridrec_core.data.interactions import Events
from hybridrec_core.data.partitioned import PartitionedShop

TRANSACTIONS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(-5, 5)), max_size=25)


def make_events(transactions, order):
    """Return the (user, item, quantity) `transactions` in `order`; each one's index is its time."""
    users, items, quantities = np.array(transactions, int).reshape(-1, 3)[order].T
    missing = np.full(len(transactions), np.nan)
    return Events(
        user_count=3,
        users=users,
        items=items,
        times=np.array(order),
        quantities=quantities,
        ratings=missing,
        interest=missing,
    )


@given(TRANSACTIONS, st.randoms())
def test_returns_are_netted_in_any_order(transactions, random):
    order = random.sample(range(len(transactions)), len(transactions))
    shuffled = make_events(transactions, order)
    ordered = make_events(transactions, sorted(order))
    for user, item in {transaction[:2] for transaction in transactions}:
        actual = shuffled.compute_net_quantities()[(shuffled.users == user) & (shuffled.items == item)].sum()
        assert actual == max(sum(quantity for *pair, quantity in transactions if pair == [user, item]), 0)
    np.testing.assert_array_equal(shuffled.to_histories().weights, ordered.to_histories().weights)


@pytest.mark.parametrize(
    ("columns", "weights", "exclusion_flags"),
    [
        ({"ratings": [5, 4]}, [0, 1], [True, True]),
        ({"ratings": [np.nan, 3]}, [0, 0], [True, True]),
        ({"interest": [0.25, np.nan]}, [0.25, 1], [False, True]),
        ({"quantities": [2, -1]}, [1, 0], [True, True]),
    ],
)
def test_event_weights_and_exclusion_flags(columns, weights, exclusion_flags):
    histories = Shop.of("aa", "xx", **columns).histories
    assert histories.weights.tolist() == weights
    assert histories.exclusion_flags.tolist() == exclusion_flags


def test_the_weight_of_a_bulk_order_is_damped():
    assert Shop.of("aa", "xy", quantities=[1, 100_000]).histories.weights.max() < 13


def test_an_outlying_timestamp_does_not_move_the_reference_time():
    shop = Shop.of(range(100), "x" * 100, times=[*range(99), 10**15])
    assert PartitionedShop.from_shop(shop).reference_time == 98


@pytest.mark.parametrize("event_count", [0, 1, 40, 5000])
def test_histories_are_sorted_by_user_time_item_and_weight(event_count):
    rng = np.random.default_rng(0)
    users, items, times = rng.integers(6, size=(3, event_count))
    interest = rng.random(event_count, np.float32)
    events = Events(7, users, items, times, np.ones(event_count), np.full(event_count, np.nan), interest)
    histories = events.to_histories()
    order = np.lexsort((interest, items, times, users))
    np.testing.assert_array_equal(histories.users, users[order])
    np.testing.assert_array_equal(histories.weights, interest[order])
    assert len(histories) == 7
