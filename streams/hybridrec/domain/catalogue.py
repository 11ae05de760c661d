"""The catalogue: item records merged into products, and the times at which each product is on sale.

A product is an item without a parent, together with its variants. Models know only products.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from hybridrec_core.data.dataset import Item

type AttributeValue = str | float | bool | list[str]


class SaleWindow(NamedTuple):
    """The half-open interval, in epoch milliseconds, in which an item is on sale."""

    start_ms: float
    end_ms: float


ALWAYS_ON_SALE = SaleWindow(0, math.inf)
NEVER_ON_SALE = SaleWindow(0, 0)


class ItemRecord(msgspec.Struct, frozen=True, gc=False):
    """One item's catalogue fields and tag votes, before variants are merged. None is an unset field."""

    title: str | None = None
    group: str | None = None
    parent: str | None = None
    categories: list[str] | None = None
    tags: list[str] | None = None
    features: list[float] | None = None
    available: bool | None = None
    launches: int | None = None
    expires: int | None = None
    deleted: bool | None = None
    tombstone: bool | None = None
    price: float | None = None
    attributes: dict[str, AttributeValue | None] = {}  # None for one that was cleared
    votes: dict[str, int] = {}

    @property
    def sale_window(self) -> SaleWindow:
        """When the item is on sale, by its own fields alone."""
        if self.deleted or self.tombstone or self.available is False:
            return NEVER_ON_SALE
        return SaleWindow(self.launches or 0, math.inf if self.expires is None else self.expires)


EMPTY_RECORD = ItemRecord()  # of an item that is known only from purchase events


@dataclass(frozen=True, eq=False)
class Catalogue:
    """An immutable catalogue. Build one with `Catalogue().with_records(records)`.

    A mapping, or a product, that `with_records` does not change remains the same object.

    Attributes:
        records: Every item's record, by item id.
        products: Every product's merged content, by product id.
        category_index: The ids of the products in each category.
        variant_index: The ids of each product's variants.
        variant_checksum: An order-independent hash of `variant_index`.
        unsold_ids: Ids whose only events are returns. Unless it is described, such an item is not offered.
        sale_windows: For each id that is not always on sale, when it is. A variant has no window.
        changed_ids: The ids whose record, content or sale windows may differ from the preceding catalogue's.
        feature_length: The length of the products' feature vectors: the commonest. Others are ignored.
        configured_feature_length: The setting that overrides `feature_length`.
        feature_length_counts: The number of records with a feature vector of each length.
    """

    records: Mapping[str, ItemRecord] = field(default_factory=dict)
    products: Mapping[str, Item] = field(default_factory=dict)
    category_index: Mapping[str, frozenset[str]] = field(default_factory=dict)
    variant_index: Mapping[str, frozenset[str]] = field(default_factory=dict)
    variant_checksum: int = 0
    unsold_ids: frozenset[str] = frozenset()
    sale_windows: Mapping[str, Sequence[SaleWindow]] = field(default_factory=dict)
    changed_ids: frozenset[str] = frozenset()
    configured_feature_length: int | None = None
    feature_length_counts: Counter[int] = field(default_factory=Counter)
    feature_length: int = 0

    def get_product_id(self, item_id: str) -> str:
        """Return the id of the product that `item_id` counts for: its root ancestor, or itself.

        If the parents form a cycle, the root is the least id in the cycle.
        """
        ancestry = [item_id]
        while (record := self.records.get(ancestry[-1])) and record.parent:
            if record.parent in ancestry:
                return min(ancestry[ancestry.index(record.parent) :])
            ancestry.append(record.parent)
        return ancestry[-1]

    def list_item_ids(self, product_id: str) -> list[str]:
        """Return `product_id` and the ids of its variants."""
        return [product_id, *self.variant_index.get(product_id, ())]

    def is_described(self, item_id: str) -> bool:
        """Return whether `item_id` has a catalogue field, a tag or a variant."""
        return self.records.get(item_id, EMPTY_RECORD) != EMPTY_RECORD or bool(
            self.variant_index.get(item_id)
        )

    def get_launch_time(self, product_id: str) -> float:
        """Return the earliest start of a sale window of `product_id`, in epoch milliseconds; 0 for none."""
        windows = self.sale_windows.get(product_id, ())
        return min((start for start, end in windows if start < end), default=0)

    def replace_unsold_ids(self, item_ids: Iterable[str]) -> Catalogue:
        """Return a catalogue whose `unsold_ids` are `item_ids`."""
        return replace(self, unsold_ids=frozenset(item_ids))

    def with_records(self, records: Mapping[str, ItemRecord]) -> Catalogue:
        """Return a catalogue in which `records`, by item id, replace or add to this one's."""
        old_product_ids = {self.get_product_id(item_id) for item_id in records}
        old_variants = (self.variant_index.get(product_id, ()) for product_id in old_product_ids)
        affected_ids = set(records).union(*old_variants)
        replaced_records = (self.records[item_id] for item_id in records if item_id in self.records)
        length_counts = (
            self.feature_length_counts + _count_lengths(records.values()) - _count_lengths(replaced_records)
        )
        commonest_length = max(length_counts, key=lambda length: (length_counts[length], length), default=0)
        updated = replace(
            self,
            records={**self.records, **records},
            feature_length_counts=length_counts,
            feature_length=self.configured_feature_length or commonest_length,
        )
        old_pairs = self._list_variant_pairs(affected_ids)
        new_pairs = updated._list_variant_pairs(affected_ids)
        updated = replace(
            updated,
            variant_index=_update_index(self.variant_index, old_pairs, new_pairs),
            variant_checksum=self.variant_checksum + _sum_hashes(new_pairs) - _sum_hashes(old_pairs),
        )
        changed_ids = old_product_ids.union(records, *new_pairs)
        if updated.feature_length != self.feature_length:
            vector_ids = (item_id for item_id, record in updated.records.items() if record.features)
            changed_ids.update(map(updated.get_product_id, vector_ids))
        return updated._rebuild_products(changed_ids)

    def find_ineligible(
        self, now_ms: float, *, allow_prelaunch: bool = False, among: Set[str] | None = None
    ) -> frozenset[str]:
        """Return the ids that no list may hold at `now_ms`: all, or only those `among` some ids.

        They are variants, products that are not on sale, and items known only from returns, such as a postage
        refund. With `allow_prelaunch`, a product whose sale starts later is not returned.
        """
        off_sale_ids = frozenset(
            item_id
            for item_id, windows in self._select_windows(among).items()
            if not any((allow_prelaunch or start <= now_ms) and now_ms < end for start, end in windows)
        )
        unsold_ids = self.unsold_ids if among is None else self.unsold_ids & among
        return off_sale_ids.union(item_id for item_id in unsold_ids if not self.is_described(item_id))

    def find_launch_times(self) -> dict[str, float]:
        """Return the launch time of each product that has one: its earliest, in epoch milliseconds."""
        starts_ms = {
            item_id: min((window.start_ms for window in windows if window.end_ms), default=0)
            for item_id, windows in self.sale_windows.items()
        }
        return {item_id: start_ms for item_id, start_ms in starts_ms.items() if start_ms}

    def find_next_transition(self, now_ms: float, *, among: Set[str] | None = None) -> float:
        """Return the first launch or expiry after `now_ms`, of all ids or `among` some; or infinity."""
        window_lists = self._select_windows(among).values()
        bounds = (bound for windows in window_lists for window in windows for bound in window)
        return min((bound for bound in bounds if bound > now_ms), default=math.inf)

    def has_same_product(self, other: Catalogue, item_id: str) -> bool:
        """Return whether `item_id` has the same content, variants and sale windows in `other`."""
        return (
            self.products.get(item_id) == other.products.get(item_id)
            and self.variant_index.get(item_id) == other.variant_index.get(item_id)
            and self.sale_windows.get(item_id) == other.sale_windows.get(item_id)
        )

    def _select_windows(self, item_ids: Set[str] | None) -> Mapping[str, Sequence[SaleWindow]]:
        """Return the entries of `sale_windows` for `item_ids`; all of them for None."""
        if item_ids is None:
            return self.sale_windows
        return {item_id: self.sale_windows[item_id] for item_id in item_ids if item_id in self.sale_windows}

    def _list_variant_pairs(self, item_ids: Iterable[str]) -> list[tuple[str, str]]:
        """Return (product id, variant id) for each of `item_ids` that is a variant."""
        pairs = ((self.get_product_id(item_id), item_id) for item_id in item_ids)
        return [(product_id, item_id) for product_id, item_id in pairs if product_id != item_id]

    def _rebuild_products(self, item_ids: set[str]) -> Catalogue:
        """Return a catalogue with the products and sale windows of `item_ids` derived from the records."""
        new_products: dict[str, Item | None] = dict.fromkeys(item_ids)
        new_windows: dict[str, Sequence[SaleWindow] | None] = dict.fromkeys(item_ids)
        for item_id in item_ids:
            if self.get_product_id(item_id) != item_id:
                new_windows[item_id] = []
                continue
            if item_id not in self.records and not self.variant_index.get(item_id):
                continue  # a parent without a record, which has lost its last variant
            record = self.records.get(item_id, EMPTY_RECORD)
            variants = [self.records[variant] for variant in sorted(self.variant_index.get(item_id, ()))]
            new_products[item_id] = _merge_content(item_id, [record, *variants], self.feature_length)
            windows = _intersect_windows(record, variants)
            if ALWAYS_ON_SALE not in windows:
                new_windows[item_id] = windows
        products = _update_mapping(self.products, new_products)
        old_pairs = _list_category_pairs(self.products, item_ids)
        new_pairs = _list_category_pairs(products, item_ids)
        return replace(
            self,
            products=products,
            category_index=_update_index(self.category_index, old_pairs, new_pairs),
            sale_windows=_update_mapping(self.sale_windows, new_windows),
            changed_ids=frozenset(item_ids),
        )


def _sum_hashes(pairs: Iterable[tuple[str, str]]) -> int:
    """Return the sum of a 64-bit hash of each of `pairs`."""
    return sum(xxh3_64_intdigest(msgspec.msgpack.encode(pair)) for pair in pairs)


def _count_lengths(records: Iterable[ItemRecord]) -> Counter[int]:
    """Return how many of `records` have a feature vector of each length."""
    return Counter(len(record.features) for record in records if record.features)


def _merge_content(product_id: str, records: Sequence[ItemRecord], feature_length: int) -> Item:
    """Merge a product's `records`: votes add up, categories are united, and other fields take the first."""
    votes = Counter({tag for record in records for tag in record.tags or ()})
    for record in records:
        votes.update(record.votes)
    vectors = (record.features for record in records if record.features)
    return Item(
        id=product_id,
        tags={tag: float(count) for tag, count in votes.items()},
        title=next((record.title for record in records if record.title), ""),
        group=next((record.group for record in records if record.group), ""),
        categories=tuple(sorted({category for record in records for category in record.categories or ()})),
        features=next((tuple(vector) for vector in vectors if len(vector) == feature_length), ()),
    )


def _intersect_windows(product: ItemRecord, variants: Sequence[ItemRecord]) -> list[SaleWindow]:
    """Return each variant's sale window within its product's; without variants, the product's window."""
    start_ms, end_ms = product.sale_window
    windows = (record.sale_window for record in variants or [product])
    return [SaleWindow(max(start_ms, window.start_ms), min(end_ms, window.end_ms)) for window in windows]


def _list_category_pairs(products: Mapping[str, Item], item_ids: Iterable[str]) -> list[tuple[str, str]]:
    """Return (category, product id) for each category of those `item_ids` that are in `products`."""
    selected = (products[item_id] for item_id in item_ids if item_id in products)
    return [(category, product.id) for product in selected for category in product.categories]


def _update_mapping[Value](
    mapping: Mapping[str, Value], values: Mapping[str, Value | None]
) -> Mapping[str, Value]:
    """Return a copy of `mapping` with `values`, of which None removes its key; itself if none differs."""
    changes = {key: value for key, value in values.items() if value != mapping.get(key)}
    if not changes:
        return mapping
    updated = dict(mapping)
    for key, value in changes.items():
        if value is None:
            del updated[key]
        else:
            updated[key] = value
    return updated


def _update_index(
    index: Mapping[str, frozenset[str]],
    old_pairs: Iterable[tuple[str, str]],
    new_pairs: Iterable[tuple[str, str]],
) -> Mapping[str, frozenset[str]]:
    """Return `index` with its (key, member) `old_pairs` replaced by `new_pairs`. `index` is not modified."""
    toggled_members = defaultdict(set)
    for key, member in set(old_pairs).symmetric_difference(new_pairs):
        toggled_members[key].add(member)
    changes = {key: index.get(key, frozenset()) ^ members for key, members in toggled_members.items()}
    return {**index, **changes} if changes else index
