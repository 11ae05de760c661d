"""Finding a user by id, and products by id or title.

The struct name is public, as an OpenAPI schema name.
"""

import asyncio
import re

from msgspec import Struct

from hybridrec.serve.recommender import Recommender
from hybridrec.serve.state import StoreServingState
from hybridrec.store.histories import read_histories

MAX_SEARCH_ITEMS = 20


class Found(Struct):
    """The user ids and item ids that match a search. `items` are the best of `item_count` matches."""

    users: list[str]
    items: list[str]
    item_count: int = 0


async def search_ids(recommender: Recommender, query: str) -> Found:
    """Return the user whose id is `query`, and up to MAX_SEARCH_ITEMS matching products."""
    (history,) = await read_histories(recommender.store, [query])
    product_ids = await asyncio.to_thread(_find_products, recommender.follower.state, query)
    return Found(
        users=[query] if history else [], items=product_ids[:MAX_SEARCH_ITEMS], item_count=len(product_ids)
    )


def _find_products(state: StoreServingState, query: str) -> list[str]:
    """Return the product of the item whose id is `query`, then those whose id or title has all its words.

    Case is ignored, and a number matches only a whole number. The products in which each word of `query`
    starts a word come first, and ties are broken by descending number of buyers.
    """
    model = state.model
    words = query.casefold().split()
    patterns = [rf"(?<!\d){word}(?!\d)" if word.isdecimal() else re.escape(word) for word in words]
    substring_patterns = [re.compile(pattern) for pattern in patterns]
    prefix_patterns = [re.compile(rf"(?<!\w){pattern}") for pattern in patterns]
    longest_word = max(words, key=len, default="")  # a quick test, which most products fail
    sort_keys = {}
    for product_id, product in state.catalogue.products.items():
        text = f"{product_id} {product.title}".casefold()
        if longest_word in text and all(pattern.search(text) for pattern in substring_patterns):
            is_prefix_match = all(pattern.search(text) for pattern in prefix_patterns)
            sort_keys[product_id] = (not is_prefix_match, -model.buyer_counts[model.item_rows[product_id]])
    product_ids = sorted(sort_keys, key=sort_keys.__getitem__)
    exact_id = state.catalogue.get_product_id(query)
    if exact_id in model.item_rows:
        product_ids.insert(0, exact_id)
    return list(dict.fromkeys(product_ids))
