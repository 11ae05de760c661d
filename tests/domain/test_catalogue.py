"""Merging of item records into products, and their eligibility."""

import copy
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridrec.domain.catalogue import Catalogue, ItemRecord
from hybridrec_core import Item


def build_catalogue(**records):
    return Catalogue().with_records(records)


def test_variants_merge_into_their_product():
    catalogue = build_catalogue(
        shirt=ItemRecord(title="Shirt", categories=["tops"]),
        red=ItemRecord(parent="shirt", title="Red shirt", group="acme", categories=["sale"]),
        small=ItemRecord(parent="red", group="other", features=[1.0, 2.0]),
    )
    expected = Item(id="shirt", title="Shirt", group="acme", categories=("sale", "tops"), features=(1.0, 2.0))
    assert catalogue.products == {"shirt": expected}
    assert catalogue.get_product_id("small") == "shirt"
    assert catalogue.find_ineligible(0) == {"red", "small"}


def test_parent_without_a_record_is_a_product():
    assert build_catalogue(red=ItemRecord(parent="shirt", title="Red")).products == {
        "shirt": Item(id="shirt", title="Red")
    }


def test_unknown_item_is_its_own_product():
    assert Catalogue().get_product_id("pot") == "pot"


def test_parent_cycle_resolves_to_the_least_id_in_the_cycle():
    catalogue = build_catalogue(a=ItemRecord(parent="c"), b=ItemRecord(parent="c"), c=ItemRecord(parent="b"))
    assert [catalogue.get_product_id(item_id) for item_id in "abc"] == ["b", "b", "b"]
    assert set(catalogue.products) == {"b"}


def test_catalogue_tag_counts_once_per_product_and_votes_add_up():
    catalogue = build_catalogue(
        shirt=ItemRecord(tags=["cotton"], votes={"cotton": 2, "soft": 1}),
        red=ItemRecord(parent="shirt", tags=["cotton", "red"], votes={"soft": 3}),
    )
    assert catalogue.products["shirt"].tags == {"cotton": 3, "soft": 4, "red": 1}


def test_moving_a_variant_updates_both_products():
    original = build_catalogue(shirt=ItemRecord(), red=ItemRecord(parent="shirt", categories=["sale"]))
    updated = original.with_records({"red": ItemRecord(parent="coat", categories=["sale"])})
    assert updated.products["shirt"].categories == ()
    assert updated.category_index["sale"] == {"coat"}
    assert updated.changed_ids == {"shirt", "coat", "red"}


@pytest.mark.parametrize(("now_ms", "is_eligible"), [(99, False), (100, True), (199, True), (200, False)])
def test_sale_window_is_half_open(now_ms, is_eligible):
    catalogue = build_catalogue(pot=ItemRecord(launches=100, expires=200))
    assert ("pot" not in catalogue.find_ineligible(now_ms)) == is_eligible


def test_allow_prelaunch_admits_only_items_that_launch_later():
    catalogue = build_catalogue(
        upcoming=ItemRecord(launches=100),
        expired=ItemRecord(expires=10),
        deleted=ItemRecord(deleted=True),
        unavailable=ItemRecord(available=False),
    )
    assert catalogue.find_ineligible(50, allow_prelaunch=True) == {"expired", "deleted", "unavailable"}


def test_product_is_on_sale_while_it_and_any_variant_are():
    catalogue = build_catalogue(
        shirt=ItemRecord(expires=300),
        red=ItemRecord(parent="shirt", expires=100),
        blue=ItemRecord(parent="shirt", launches=200),
    )
    times_ms = (50, 150, 250, 350)
    assert [now_ms for now_ms in times_ms if "shirt" not in catalogue.find_ineligible(now_ms)] == [50, 250]
    assert [catalogue.find_next_transition(now_ms) for now_ms in times_ms] == [100, 200, 300, math.inf]


ITEM_IDS = st.sampled_from("abcde")
RECORDS = st.builds(
    ItemRecord,
    parent=st.none() | ITEM_IDS,
    categories=st.lists(st.sampled_from(["x", "y"]), max_size=2),
    available=st.none() | st.booleans(),
)
RECORD_BATCHES = st.lists(st.dictionaries(ITEM_IDS, RECORDS, max_size=3), max_size=6)


@given(RECORD_BATCHES)
def test_with_records_leaves_the_original_unchanged(batches):
    catalogue = Catalogue()
    for records in batches:
        expected_attributes = copy.deepcopy(vars(catalogue))
        updated = catalogue.with_records(records)
        assert vars(catalogue) == expected_attributes
        catalogue = updated


@given(RECORD_BATCHES)
def test_incremental_updates_equal_a_single_update(batches):
    initial_records = dict.fromkeys("abcde", ItemRecord())
    catalogue = Catalogue().with_records(initial_records)
    for records in batches:
        catalogue = catalogue.with_records(records)
    expected = Catalogue().with_records(catalogue.records)
    assert catalogue.products == expected.products
    assert catalogue.sale_windows == expected.sale_windows
    for category in ("x", "y"):
        actual_ids = catalogue.category_index.get(category, set())
        assert actual_ids == expected.category_index.get(category, set())


def test_commonest_feature_length_wins_whichever_item_came_first():
    catalogue = Catalogue().with_records({"odd": ItemRecord(features=[1.0])})
    assert catalogue.products["odd"].features == (1,)
    catalogue = catalogue.with_records({item_id: ItemRecord(features=[1.0, 2.0]) for item_id in ("a", "b")})
    assert {item.id: item.features for item in catalogue.products.values()} == {
        "odd": (),
        "a": (1, 2),
        "b": (1, 2),
    }
    assert "odd" in catalogue.changed_ids
