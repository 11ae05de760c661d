"""Where an item's launch time comes from."""

from types import SimpleNamespace

import numpy as np

from hybridrec.domain.catalogue import Catalogue, ItemRecord
from hybridrec.train.launches import resolve_launch_times

PREVIOUS = SimpleNamespace(item_ids=list("abcd"), launch_times=np.array([np.nan, 5, 6, np.nan]))


def test_the_first_catalogue_load_is_undated_unless_declared():
    np.testing.assert_array_equal(resolve_launch_times("ab", {"b": 7}, None, now_ms=9), [np.nan, 7])


def test_a_later_item_is_dated_by_its_arrival_and_keeps_that_time():
    actual = resolve_launch_times("abcde", {"c": 7}, PREVIOUS, now_ms=9)
    np.testing.assert_array_equal(actual, [np.nan, 5, 7, np.nan, 9])


def test_a_later_bulk_load_is_undated():
    assert np.isnan(resolve_launch_times("abcdefg", {}, PREVIOUS, now_ms=9)[4:]).all()


def test_a_product_launches_with_its_first_variant():
    records = {
        "shirt": ItemRecord(),
        "small": ItemRecord(parent="shirt", launches=30),
        "large": ItemRecord(parent="shirt", launches=20),
        "undated": ItemRecord(expires=50),
    }
    assert Catalogue().with_records(records).find_launch_times() == {"shirt": 20}
