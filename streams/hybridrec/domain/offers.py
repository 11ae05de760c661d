"""The index that filters are evaluated on.

An offer is what a customer can order: a variant, or a product that has none. A variant inherits the price and
the attributes that it lacks from its product. A product matches a filter if one of its offers that is on sale
matches the whole filter.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, repeat
from typing import NamedTuple

import numpy as np

from hybridrec.domain.catalogue import EMPTY_RECORD, NEVER_ON_SALE, Catalogue, SaleWindow
from hybridrec.domain.filters import (
    ID_FIELDS,
    VALUE_TYPES,
    Condition,
    Expression,
    ValueType,
    compute_key,
    iter_conditions,
    quote_value,
)
from hybridrec_core.numeric.arrays import Array

BUILTIN_FIELD_TYPES: dict[str, ValueType] = {"price": "number", **dict.fromkeys(ID_FIELDS, "string")}

type ColumnName = tuple[str, ValueType]  # a field, and the type of those of its values that a column holds


class Column(NamedTuple):
    """A field's values of one type, with the slot of the offer that has each."""

    keys: Array  # float64, ascending
    slots: Array  # int32

    def find_slots(self, operator: str, keys: Array) -> Array:
        """Return the slots that have a value which is `$in` the `keys`, or compares so with the one key."""
        starts = np.searchsorted(self.keys, keys, "left")
        stops = np.searchsorted(self.keys, keys, "right")
        if operator == "$in":
            return np.concatenate([self.slots[start:stop] for start, stop in zip(starts, stops, strict=True)])
        boundary = starts[0] if operator in ("$lt", "$gte") else stops[0]
        return self.slots[:boundary] if operator in ("$lt", "$lte") else self.slots[boundary:]

    def replace_entries(
        self, changed_slots: Sequence[int], keys: Sequence[float], slots: Sequence[int]
    ) -> Column:
        """Return a column without the entries of `changed_slots`, and with `keys` for `slots`."""
        is_kept = ~np.isin(self.slots, changed_slots)
        kept_keys = self.keys[is_kept]
        order = np.argsort(keys)
        new_keys = np.array(keys)[order]
        positions = np.searchsorted(kept_keys, new_keys)
        return Column(
            keys=np.insert(kept_keys, positions, new_keys),
            slots=np.insert(self.slots[is_kept], positions, np.array(slots, np.int32)[order]),
        )


EMPTY_COLUMN = Column(np.zeros(0), np.zeros(0, np.int32))


@dataclass(frozen=True, eq=False, kw_only=True)
class OfferIndex:
    """The offers of one catalogue, each with a slot that it keeps. It is immutable.

    Attributes:
        slots: By item id. An id that is no offer, such as a product with variants, is never on sale.
        product_ids: By slot.
        sale_windows: float64, (slots, 2): the fields of each offer's `SaleWindow`.
        attribute_names: Every attribute that an item has or has had.
    """

    catalogue: Catalogue = field(default_factory=Catalogue)
    slots: Mapping[str, int] = field(default_factory=dict)
    product_ids: Sequence[str] = ()
    sale_windows: Array = field(default_factory=lambda: np.zeros((0, 2)))
    columns: Mapping[ColumnName, Column] = field(default_factory=dict)
    attribute_names: frozenset[str] = frozenset()
    # The latest result of `get_product_rows` and its inputs, shared with the indexes derived from this one.
    _row_cache: list[tuple[Sequence[str], Mapping[str, int], Array]] = field(default_factory=list, repr=False)

    @staticmethod
    def from_catalogue(catalogue: Catalogue) -> OfferIndex:
        """Index all of `catalogue`."""
        return OfferIndex().with_catalogue(catalogue, [*catalogue.records, *catalogue.products])

    def with_catalogue(self, catalogue: Catalogue, changed_ids: Iterable[str]) -> OfferIndex:
        """Return the index of `catalogue`, which differs from this one's only in `changed_ids`."""
        item_ids = self._add_inheriting_ids(catalogue, changed_ids)
        new_ids = [item_id for item_id in item_ids if item_id not in self.slots]
        new_slots = {item_id: slot for slot, item_id in enumerate(new_ids, len(self.slots))}
        slots = {**self.slots, **new_slots} if new_ids else self.slots
        product_ids = [*self.product_ids, *new_ids]
        for item_id in item_ids:
            product_ids[slots[item_id]] = catalogue.get_product_id(item_id)
        sale_windows = np.pad(self.sale_windows, [(0, len(new_ids)), (0, 0)])
        if item_ids:
            changed_slots = [slots[item_id] for item_id in item_ids]
            sale_windows[changed_slots] = [_get_sale_window(catalogue, item_id) for item_id in item_ids]
        records = (catalogue.records.get(item_id, EMPTY_RECORD) for item_id in item_ids)
        return replace(
            self,
            catalogue=catalogue,
            slots=slots,
            product_ids=self.product_ids if product_ids == self.product_ids else product_ids,
            sale_windows=sale_windows,
            columns=self._update_columns(catalogue, item_ids, slots),
            attribute_names=self.attribute_names.union(*(record.attributes for record in records)),
        )

    def get_product_rows(self, item_rows: Mapping[str, int]) -> Array:
        """Return the entry in `item_rows` of each slot's product, or -1. The result is cached."""
        for product_ids, cached_item_rows, rows in self._row_cache:
            if product_ids is self.product_ids and cached_item_rows is item_rows:
                return rows
        rows = np.fromiter(map(item_rows.get, self.product_ids, repeat(-1)), np.intp, len(self.product_ids))
        self._row_cache[:] = [(self.product_ids, item_rows, rows)]
        return rows

    def match_offers(self, expression: Expression) -> Array:
        """Return whether each slot matches `expression`. A condition that has a problem matches none."""
        if isinstance(expression, Condition):
            return self._match_condition(expression)
        if len(expression.terms) == 1:
            return self.match_offers(expression.terms[0])
        is_match = np.full(len(self.slots), expression.requires_all)
        combine_masks = np.logical_and if expression.requires_all else np.logical_or
        for term in expression.terms:
            combine_masks(is_match, self.match_offers(term), out=is_match)
        return is_match

    def list_problems(self, expression: Expression) -> list[str]:
        """Return a message for each unknown attribute of `expression`, and each value of the wrong type."""
        problems = map(self._find_problem, iter_conditions(expression))
        return list(dict.fromkeys(filter(None, problems)))

    def _find_problem(self, condition: Condition) -> str | None:
        """Return why `condition` cannot be evaluated, or None."""
        name = condition.field
        if name in BUILTIN_FIELD_TYPES:
            field_types = [BUILTIN_FIELD_TYPES[name]]
        elif name in self.attribute_names:
            field_types = sorted({kind for kind in VALUE_TYPES.values() if (name, kind) in self.columns})
        else:
            return f"no item has ever had the attribute {quote_value(name)}"
        wrong_types = {operand.value_type for operand in condition.operands}.difference(field_types)
        if field_types and wrong_types:
            return f"{quote_value(name)} is a {' or a '.join(field_types)}, not a {min(wrong_types)}"
        return None

    def _match_condition(self, condition: Condition) -> Array:
        if self._find_problem(condition):
            return np.zeros(len(self.slots), bool)
        is_match = np.full(len(self.slots), condition.is_negated)
        for value_type, operands in groupby(
            sorted(set(condition.operands)), lambda operand: operand.value_type
        ):
            column = self.columns.get((condition.field, value_type), EMPTY_COLUMN)
            keys = np.array([operand.key for operand in operands])
            is_match[column.find_slots(condition.operator, keys)] = not condition.is_negated
        return is_match

    def _add_inheriting_ids(self, catalogue: Catalogue, changed_ids: Iterable[str]) -> list[str]:
        """Return `changed_ids`, and the variants of those whose own record or merged content has changed."""
        old = self.catalogue
        item_ids = dict.fromkeys(changed_ids)
        for product_id in item_ids.keys() & catalogue.variant_index.keys():
            has_same_record = catalogue.records.get(product_id) is old.records.get(product_id)
            if not (has_same_record and catalogue.products.get(product_id) is old.products.get(product_id)):
                item_ids |= dict.fromkeys(catalogue.variant_index[product_id])
        return list(item_ids)

    def _update_columns(
        self, catalogue: Catalogue, item_ids: Iterable[str], slots: Mapping[str, int]
    ) -> dict[ColumnName, Column]:
        """Return the non-empty columns, with the values that `item_ids` have in `catalogue`."""
        changed_slots: dict[ColumnName, list[int]] = defaultdict(list)
        new_values: dict[ColumnName, list[str | float]] = defaultdict(list)
        new_slots: dict[ColumnName, list[int]] = defaultdict(list)
        for item_id in item_ids:
            slot = slots[item_id]
            old_values = _collect_values(self.catalogue, item_id) if item_id in self.slots else {}
            for name, values in _collect_values(catalogue, item_id).items():
                if values == old_values.get(name):
                    del old_values[name]
                else:
                    new_values[name] += values
                    new_slots[name] += [slot] * len(values)
            for name in old_values:
                changed_slots[name].append(slot)
        columns = dict(self.columns)
        for name in changed_slots.keys() | new_values.keys():
            keys_by_value = {value: compute_key(value).key for value in set(new_values[name])}
            keys = list(map(keys_by_value.__getitem__, new_values[name]))
            column = columns.get(name, EMPTY_COLUMN)
            columns[name] = column.replace_entries(changed_slots[name], keys, new_slots[name])
        return {name: column for name, column in columns.items() if len(column.keys)}


def _get_sale_window(catalogue: Catalogue, item_id: str) -> SaleWindow:
    """Return when `item_id` can be ordered; never if it is not an offer."""
    if item_id not in catalogue.records or catalogue.variant_index.get(item_id):
        return NEVER_ON_SALE
    window = catalogue.records[item_id].sale_window
    inherited = catalogue.records.get(catalogue.get_product_id(item_id), EMPTY_RECORD).sale_window
    return SaleWindow(max(window.start_ms, inherited.start_ms), min(window.end_ms, inherited.end_ms))


def _collect_values(catalogue: Catalogue, item_id: str) -> dict[ColumnName, Sequence[str | float]]:
    """Return the values of the offer `item_id` in each column; none if it is not an offer."""
    record = catalogue.records.get(item_id)
    if record is None or catalogue.variant_index.get(item_id):
        return {}
    product = catalogue.products[catalogue.get_product_id(item_id)]
    values_by_field: dict[str, Sequence[str | float]] = {
        "item": [item_id] if item_id == product.id else [item_id, product.id],
        "group": [product.group] if product.group else [],
        "categories": product.categories,
        "tags": [tag for tag, vote_count in product.tags.items() if vote_count > 0],
    }
    sources = [record] if item_id == product.id else [catalogue.records.get(product.id, EMPTY_RECORD), record]
    for source in sources:
        for name, value in (("price", source.price), *source.attributes.items()):
            if value is not None:
                values_by_field[name] = value if isinstance(value, list) else [value]
    return {
        (name, VALUE_TYPES[type(values[0])]): values for name, values in values_by_field.items() if values
    }
