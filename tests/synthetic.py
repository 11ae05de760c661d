"""Synthetic shops with a known ground truth: each user buys from exactly one theme."""

import numpy as np

from hybridrec_core import Item, Shop

THEMES = ("tea", "tools", "toys", "books")


def get_theme(id):
    """Return the theme of a synthetic user or item id."""
    return id.split("-")[0]


def make_catalogue(items_per_theme=15, seed=0):
    """Return item messages whose title, tags, categories, group and features all identify their theme."""
    rng = np.random.default_rng(seed)
    centroids = 4 * np.eye(len(THEMES))
    return [
        {
            "item": f"{theme}-{n}",
            "title": f"{theme} number{n}",
            "tags": [theme, f"{theme}kind{n % 3}"],
            "categories": [theme],
            "group": f"{theme} maker {n % 3}",
            "features": (centroid + rng.normal(size=len(THEMES)) / 2).tolist(),
        }
        for theme, centroid in zip(THEMES, centroids, strict=True)
        for n in range(items_per_theme)
    ]


def make_purchases(user_count=200, items_per_theme=15, purchases_per_user=6, seed=0):
    """Return purchase messages in time order. Within a theme, lower-numbered items are more popular."""
    rng = np.random.default_rng(seed)
    popularity = 1 / (np.arange(items_per_theme) + 5)
    probabilities = popularity / popularity.sum()
    purchases = []
    for n in range(user_count):
        theme = THEMES[n % len(THEMES)]
        for item in rng.choice(items_per_theme, purchases_per_user, replace=False, p=probabilities):
            timestamp = 1_700_000_000 + int(rng.integers(10**7))
            purchases.append({"user": f"{theme}-fan{n}", "item": f"{theme}-{item}", "timestamp": timestamp})
    return sorted(purchases, key=lambda purchase: purchase["timestamp"])


def make_item(message):
    """Convert a message from `make_catalogue` to an `Item`."""
    return Item(
        id=message["item"],
        tags=dict.fromkeys(message["tags"], 1.0),
        title=message["title"],
        group=message["group"],
        categories=tuple(message["categories"]),
        features=tuple(message["features"]),
    )


def make_shop(purchases=None, extra_items=(), items_per_theme=15):
    """Return a `Shop` of `purchases` (default: `make_purchases`), the catalogue and `extra_items`."""
    if purchases is None:
        purchases = make_purchases(items_per_theme=items_per_theme)
    return Shop.from_parsed_columns(
        [purchase["user"] for purchase in purchases],
        [purchase["item"] for purchase in purchases],
        times=[purchase["timestamp"] for purchase in purchases],
        catalogue=[*map(make_item, make_catalogue(items_per_theme)), *extra_items],
    )
