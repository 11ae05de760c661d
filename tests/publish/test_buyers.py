"""Counting the distinct buyers of cold items."""

import numpy as np

from hybridrec.serve.buyers import SPARE_BUYERS, BuyerIndex
from hybridrec_core.data.interactions import Events

ITEM_KEY = 7


def update_user(index, user_hash, quantities, *, item_key=ITEM_KEY, interest=np.nan):
    """Give `index` a history with one event of `item_key` for each of `quantities`."""
    zeros = np.zeros(len(quantities), np.int32)
    events = Events(
        user_count=1,
        users=zeros,
        items=zeros,
        times=np.arange(len(quantities)),
        quantities=np.array(quantities, float),
        ratings=zeros + np.nan,
        interest=zeros + interest,
    )
    index.update_users([user_hash], zeros + item_key, events)


def test_views_repeat_purchases_and_returned_purchases_add_no_buyer():
    index = BuyerIndex(2)
    update_user(index, 1, [1, 1, 1])
    update_user(index, 2, [1] * 20, interest=0.2)
    update_user(index, 3, [2, -2])
    assert index.find_cold_customers([ITEM_KEY]) == {1, 3}
    update_user(index, 3, [2, -2, 1])
    assert index.find_cold_customers([ITEM_KEY]) is None


def test_buyers_of_variants_are_united():
    index = BuyerIndex(2)
    update_user(index, 1, [1], item_key=1)
    update_user(index, 1, [1], item_key=2)
    assert index.find_cold_customers([1, 2]) == {1}
    update_user(index, 2, [1], item_key=2)
    assert index.find_cold_customers([1, 2]) is None


def test_erasure_makes_an_item_cold_again_and_is_reported_once():
    index = BuyerIndex(2)
    for user_hash in (1, 2):
        update_user(index, user_hash, [1])
    index.take_changed_keys()
    index.remove_users({2})
    assert index.find_cold_customers([ITEM_KEY]) == {1}
    assert index.take_changed_keys() == {ITEM_KEY}
    update_user(index, 1, [1, 1])
    assert index.take_changed_keys() == set()


def test_popular_item_is_warm_and_reports_no_changes():
    index = BuyerIndex(2)
    for user_hash in range(2 + SPARE_BUYERS):
        update_user(index, user_hash, [1])
    index.take_changed_keys()
    update_user(index, 100, [1])
    assert index.take_changed_keys() == set()
    assert index.find_cold_customers([ITEM_KEY]) is None
