"""The filter language and the offer index, against a plain Python reference."""

import operator
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridrec.domain.catalogue import ItemRecord
from hybridrec.domain.catalogue_state import CatalogueState
from hybridrec.domain.events import InvalidEventError
from hybridrec.domain.filters import MAX_FILTER_CONDITIONS, MAX_FILTER_DEPTH, MAX_FILTER_VALUES, parse_filter
from hybridrec.domain.offers import OfferIndex
from hybridrec_core import Model

NOW_MS = 1000
ITEM_IDS = ["a", "b", "c", "d", "e", "7"]
WORDS = st.sampled_from(["red", "Red", "blue", "1", "é*"])
NUMBERS = st.sampled_from([-1.5, 0.0, 1.0, 19.99, 20.0])
RANGE_FUNCTIONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
OPERANDS = {
    "price": NUMBERS,
    "weight": NUMBERS,
    "is_organic": st.booleans(),
    "mixed": WORDS | NUMBERS | st.booleans(),
    "item": st.sampled_from(ITEM_IDS),
    **dict.fromkeys(["stores", "group", "categories", "tags"], WORDS),
}
# Holds a value of each type in each attribute, so that no comparison has a wrong type.
TYPE_RECORDS = {
    f"typed{index}": ItemRecord(attributes={"weight": 5.0, "is_organic": True, "stores": "x", "mixed": value})
    for index, value in enumerate(["x", 5.0, True])
}

records = st.builds(
    ItemRecord,
    parent=st.sampled_from([None, None, "a", "b", "parent without a record"]),
    available=st.sampled_from([None, None, False]),
    launches=st.sampled_from([None, None, NOW_MS + 1]),
    group=st.none() | WORDS,
    categories=st.none() | st.lists(WORDS, unique=True),
    votes=st.dictionaries(WORDS, st.integers(-1, 2)),
    price=st.none() | NUMBERS,
    attributes=st.fixed_dictionaries(
        {},
        optional={
            "stores": st.none() | WORDS | st.lists(WORDS, unique=True),
            **{name: st.none() | OPERANDS[name] for name in ("weight", "is_organic", "mixed")},
        },
    ),
)


def build_operators(field):
    values = OPERANDS[field]
    operators = dict.fromkeys(["$eq", "$ne"], values) | dict.fromkeys(["$in", "$nin"], st.lists(values))
    if field in ("price", "weight", "mixed"):
        operators |= dict.fromkeys(RANGE_FUNCTIONS, NUMBERS)
    pairs = st.one_of(st.tuples(st.just(name), operand) for name, operand in operators.items())
    plain = st.lists(pairs, min_size=1, max_size=2).map(dict)
    return values | plain | st.fixed_dictionaries({"$not": plain})


conditions = st.one_of(st.tuples(st.just(field), build_operators(field)) for field in OPERANDS)
filters = st.recursive(
    st.lists(conditions, max_size=2).map(dict),
    lambda inner: (
        st.fixed_dictionaries({"$not": inner})
        | st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(inner, min_size=1, max_size=3))
    ),
    max_leaves=5,
)


def has_value(values, expected):
    return any(type(value) is type(expected) and value == expected for value in values)


def match_operator(values, name, operand):
    if name == "$not":
        return not match_field(values, operand)
    if name in RANGE_FUNCTIONS:
        return any(type(value) is float and RANGE_FUNCTIONS[name](value, operand) for value in values)
    is_found = any(has_value(values, value) for value in (operand if name in ("$in", "$nin") else [operand]))
    return is_found == (name in ("$eq", "$in"))


def match_field(values, operators):
    operators = operators if isinstance(operators, dict) else {"$eq": operators}
    return all(match_operator(values, name, operand) for name, operand in operators.items())


def match_document(fields, document):
    def match_entry(name, operand):
        if name == "$not":
            return not match_document(fields, operand)
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(match_document(fields, term) for term in operand)
        return match_field(fields.get(name, []), operand)

    return all(match_entry(name, operand) for name, operand in document.items())


def iter_offers(catalogue):
    """Yield the product id and the fields, each a list, of every offer that is on sale."""
    for item_id, record in catalogue.records.items():
        product = catalogue.products[catalogue.get_product_id(item_id)]
        sources = [catalogue.records.get(product.id, ItemRecord()), record]
        is_on_sale = all(source.available is None and source.launches is None for source in sources)
        if catalogue.variant_index.get(item_id) or not is_on_sale:
            continue
        fields = {
            "item": [item_id, product.id],
            "group": [product.group],
            "categories": list(product.categories),
            "tags": [tag for tag, votes in product.tags.items() if votes > 0],
        }
        for source in sources:
            for name, value in {"price": source.price, **source.attributes}.items():
                if value is not None:
                    fields[name] = value if isinstance(value, list) else [value]
        yield product.id, fields


def build_offers(*batches):
    """Return the index of a catalogue that has received each of `batches` of records in turn."""
    offers = OfferIndex()
    for batch in batches:
        catalogue = offers.catalogue.with_records(batch)
        offers = offers.with_catalogue(catalogue, catalogue.changed_ids)
    return offers


def match_products(offers, document):
    item_ids = list(offers.catalogue.products)
    model = Model.from_sales(item_ids, np.zeros(len(item_ids), np.float32))
    state = CatalogueState(
        0,
        model,
        eligible=model.create_eligible_items(),
        catalogue=offers.catalogue,
        offers=offers,
        time_ms=NOW_MS,
    )
    return {item_ids[row] for row in np.flatnonzero(state.match_products(document))}


@settings(max_examples=120)
@given(
    st.lists(st.dictionaries(st.sampled_from(ITEM_IDS), records, min_size=1), min_size=1, max_size=3), filters
)
def test_filters_match_the_reference_after_any_updates(batches, document):
    offers = build_offers(TYPE_RECORDS, *batches)
    expected = {
        item_id for item_id, fields in iter_offers(offers.catalogue) if match_document(fields, document)
    }
    assert match_products(offers, document) == expected
    assert match_products(OfferIndex.from_catalogue(offers.catalogue), document) == expected


def test_one_variant_must_match_the_whole_filter():
    offers = build_offers(
        {
            "shirt": ItemRecord(price=20, attributes={"fabric": "linen"}),
            "red-s": ItemRecord(parent="shirt", attributes={"color": "red", "size": "S"}),
            "blue-m": ItemRecord(parent="shirt", price=15, attributes={"color": "blue", "size": "M"}),
            "red-l": ItemRecord(parent="shirt", available=False, attributes={"color": "red", "size": "L"}),
        }
    )
    assert match_products(offers, {"color": "red", "size": "S", "fabric": "linen", "price": 20}) == {"shirt"}
    assert match_products(offers, {"color": "red", "size": "M"}) == set()
    assert match_products(offers, {"color": "red", "price": {"$lt": 20}}) == set()
    assert match_products(offers, {"size": "L"}) == set()


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"colour": {"$ne": "red"}}, ["no item has ever had the attribute 'colour'"]),
        ({"$not": {"color": 3}}, ["'color' is a string, not a number"]),
        ({"color": {"$gt": 3}}, ["'color' is a string, not a number"]),
        ({"price": "20"}, ["'price' is a number, not a string"]),
        ({"is_organic": 1}, ["'is_organic' is a boolean, not a number"]),
        ({"cleared": 1}, []),
    ],
)
def test_unknown_attributes_and_wrong_types_are_named_and_match_nothing(document, expected):
    offers = build_offers({"a": ItemRecord(attributes={"color": "red", "is_organic": True, "cleared": None})})
    assert offers.list_problems(parse_filter(document)) == expected
    assert match_products(offers, document) == set()


def test_an_integer_is_an_id():
    assert match_products(build_offers({"7": ItemRecord(group="3")}), {"item": 7, "group": 3}) == {"7"}


def nest_filter(depth):
    return {"$not": nest_filter(depth - 1)} if depth else {"price": 1}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"price": {"$near": 1}}, "'$near' on 'price'"),
        ({"$nor": []}, "'$nor' is not a field"),
        ({"$or": []}, "$or takes an array"),
        ({"$and": [1]}, "expected an object"),
        ({"price": {}}, "'price' needs a value"),
        ({"price": {"$lt": "20"}}, "$lt on 'price' compares only numbers"),
        ({"price": {"$lt": True}}, "not a boolean"),
        ({"price": None}, "not null"),
        ({"price": 10**400}, "a finite number"),
        ({"price": float("nan")}, "a finite number"),
        ({"tags": ["a", "b"]}, "$in takes several"),
        ({"tags": {"$in": "a"}}, "takes an array"),
        (nest_filter(MAX_FILTER_DEPTH + 1), "depth"),
        ({"$or": [{}] * (MAX_FILTER_CONDITIONS + 1)}, "conditions"),
        ({"item": {"$in": ["a"] * (MAX_FILTER_VALUES + 1)}}, "values"),
    ],
)
def test_a_malformed_filter_is_refused_with_its_cause(document, message):
    with pytest.raises(InvalidEventError, match=re.escape(message)):
        parse_filter(document)
