"""Reports on single products: their catalogue fields, and their sales up to this moment.

The struct names are public, as OpenAPI schema names.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from hybridrec.domain.catalogue import EMPTY_RECORD, ItemRecord
from hybridrec.domain.responses import TagRelevance, round_score
from hybridrec.serve.items import describe_tags
from hybridrec.serve.recommender import Recommender
from hybridrec.serve.state import StoreServingState
from hybridrec.store.changelog import ChangelogReader
from hybridrec.store.item_sales import count_purchases
from hybridrec.store.records import TYPE_CODE_OFFSET, compute_item_key
from hybridrec.store.state import StoreState

MAX_SCANNED_EVENTS = 2_000_000  # 40 MB of histories; a larger store's buyers are not counted


class Product(Struct):
    """A product's catalogue fields, merged over its variants, and its number of buyers in the model."""

    item: str
    title: str
    group: str
    categories: list[str]
    tags: list[TagRelevance]
    buyers: float
    on_sale: bool


class ProductSummary(Struct, kw_only=True):
    """What a list shows of the product `item`.

    Over the product and its variants, `price` is the lowest, and `attributes` has each distinct value.
    """

    item: str
    title: str
    price: float | None
    attributes: dict[str, list[str | float | bool]]
    group: str
    categories: list[str]
    on_sale: bool


class Sales(Struct, kw_only=True):
    """A product's stored purchases, returned ones too, and the users who have kept at least one.

    `buyers` is null if counting them would mean reading over two million events.
    """

    purchases: int
    buyers: int | None


def describe_product(state: StoreServingState, item_id: str) -> Product:
    """Return the product that `item_id` counts for. `state` must know the item."""
    model = state.model
    product = state.catalogue.products[state.catalogue.get_product_id(item_id)]
    return Product(
        item=product.id,
        title=product.title,
        group=product.group,
        categories=list(product.categories),
        tags=describe_tags(state, product.id) if model.version else [],
        buyers=round_score(model.buyer_counts[model.item_rows[product.id]]),
        on_sale=product.id not in state.ineligible_ids,
    )


def summarize_products(state: StoreServingState, item_ids: Iterable[str]) -> dict[str, ProductSummary]:
    """Return the product of each of `item_ids` that `state` knows, by item id."""
    catalogue = state.catalogue
    summaries = {}
    for item_id in item_ids:
        product = catalogue.products.get(catalogue.get_product_id(item_id))
        if product is None:
            continue
        records = [catalogue.records.get(key, EMPTY_RECORD) for key in catalogue.list_item_ids(product.id)]
        summaries[item_id] = ProductSummary(
            item=product.id,
            title=product.title,
            price=min((record.price for record in records if record.price is not None), default=None),
            attributes=_collect_attribute_values(records),
            group=product.group,
            categories=list(product.categories),
            on_sale=product.id not in state.ineligible_ids,
        )
    return summaries


def _collect_attribute_values(records: Iterable[ItemRecord]) -> dict[str, list[str | float | bool]]:
    """Return the distinct values of each attribute that any of `records` has, with lists flattened."""
    values_by_name: dict[str, list[str | float | bool]] = defaultdict(list)
    for record in records:
        for name, value in record.attributes.items():
            if value is not None:
                values_by_name[name] += value if isinstance(value, list) else [value]
    return {name: list(dict.fromkeys(values)) for name, values in sorted(values_by_name.items())}


async def count_sales(recommender: Recommender, item_id: str) -> Sales:
    """Return the sales of the product that `item_id` counts for, from the store instead of the model."""
    store_state = await recommender.follower.sync_state()
    catalogue = recommender.follower.state.catalogue
    item_ids = catalogue.list_item_ids(catalogue.get_product_id(item_id))
    purchase_count = await count_purchases(recommender.store, item_ids)
    if not purchase_count:
        return Sales(purchases=0, buyers=0)
    if store_state.sum_counter("purchases") > MAX_SCANNED_EVENTS:
        return Sales(purchases=purchase_count, buyers=None)
    return Sales(purchases=purchase_count, buyers=await _count_buyers(recommender, store_state, item_ids))


async def _count_buyers(recommender: Recommender, store_state: StoreState, item_ids: list[str]) -> int:
    """Return how many users have kept any of `item_ids`, a product and its variants. It reads all users."""
    packed_keys = [compute_item_key(item_id).to_bytes(TYPE_CODE_OFFSET) for item_id in item_ids]
    reader = ChangelogReader("users", recommender.store.shards)
    buyers: set[str] = set()
    async for page in reader.poll_pages(recommender.store, store_state):
        histories = {
            user: history
            for user, history in page.values.items()
            if any(packed_key in history for packed_key in packed_keys)
        }
        if histories:
            state, events = await recommender.follower.decode_events(list(histories.values()))
            is_kept = (events.items == state.find_item_row(item_ids[0])) & (
                events.compute_net_quantities() > 0
            )
            users = list(histories)
            buyers.update(users[index] for index in np.unique(events.users[is_kept]))
        await recommender.scheduler.yield_to_requests()
    return len(buyers)
