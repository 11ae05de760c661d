"""Bought-together, buy-again and carts against simple baselines, on the baskets of the last 28 days."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from data import create_parser, load_shop, print_header, print_row
from hybridrec_core import Model, Shop, fit
from hybridrec_core.data.baskets import select_purchases
from hybridrec_core.data.columns.timestamps import DAY_MS
from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.numeric.arrays import Array, build_csr_matrix
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.ranking.buy_again import score_repurchases
from hybridrec_core.ranking.complements import add_basket_statistics, score_complements
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState

HOLDOUT_DAYS = 28
TOP = 10
BEST_SELLER_COUNT = 100
MAX_CART_ITEMS = 3
BASKET_COUNTS = {"bought-together": 4000, "buy-again": 2000, "cart": 800}


class Basket(NamedTuple):
    """A held-out basket."""

    history: Histories  # its user's earlier events
    time_ms: float
    items: Array  # distinct rows, shuffled


def sample_baskets(shop: Shop, cutoff_ms: float, count: int, min_size: int) -> Iterator[Basket]:
    """Yield up to `count` random baskets after `cutoff_ms` that have at least `min_size` items."""
    rng = np.random.default_rng(0)
    purchases = select_purchases(shop.histories)
    starts = np.flatnonzero(purchases.is_basket_start)
    stops = np.append(starts[1:], len(purchases.items))
    for index in rng.permutation(np.flatnonzero(purchases.times[starts] > cutoff_ms)):
        start = starts[index]
        items = np.unique(purchases.items[start : stops[index]])
        if len(items) >= min_size and (count := count - 1) >= 0:
            history = shop.histories[purchases.users[start : start + 1]]
            time_ms = purchases.times[start]
            yield Basket(history.filter_events(history.times < time_ms), time_ms, rng.permutation(items))


def measure_bought_together(model: Model, training: Shop, shop: Shop, cutoff_ms: float) -> None:
    """Print how often one item's answer holds another of its basket, and how often a hub recurs."""
    purchases = select_purchases(training.histories)
    baskets = purchases.is_basket_start.cumsum() - 1
    shape = (baskets[-1] + 1, len(shop.items))
    lines = build_csr_matrix(baskets, purchases.items, np.ones(len(baskets)), shape).sign()
    baskets_by_item = lines.T.tocsr()
    sales = lines.sum(axis=0)
    methods = {
        "raw co-occurrence": lambda item: (
            (baskets_by_item[[item]] @ lines).toarray()[0] + sales / sales.sum()
        ),
        "hybridrec": lambda item: score_complements(model, item),
    }
    print_header("bought-together", "hidden item found", "most best sellers with one item")
    for name, score_items in methods.items():

        def find_answer(item: int, score_items=score_items) -> Array:
            scores = score_items(item)
            scores[item] = -1
            return find_top_indices(scores, TOP)

        sample = sample_baskets(shop, cutoff_ms, BASKET_COUNTS["bought-together"], min_size=2)
        hit_rate = np.mean([np.isin(items[1:], find_answer(items[0])).mean() for _, _, items in sample])
        answers = [find_answer(item) for item in find_top_indices(sales, BEST_SELLER_COUNT)]
        print_row(name, float(hit_rate), np.bincount(np.concatenate(answers)).max())


def measure_buy_again(model: Model, shop: Shop, cutoff_ms: float) -> None:
    """Print the NDCG of three orders of a user's purchases, against the repurchases in their next basket."""
    discounts = 1 / np.log2(np.arange(TOP) + 2)
    ndcgs: dict[str, list[float]] = {"frequency": [], "recency": [], "hybridrec": []}
    for history, time_ms, items in sample_baskets(shop, cutoff_ms, BASKET_COUNTS["buy-again"], min_size=1):
        purchases = select_purchases(history)
        latest_first = slice(None, None, -1)
        rows, indices, counts = np.unique(
            purchases.items[latest_first], return_index=True, return_counts=True
        )
        last_times = purchases.times[latest_first][indices]
        is_repurchased = np.isin(rows, items)
        orders = {
            "frequency": np.lexsort((-last_times, -counts)),
            "recency": np.lexsort((-counts, -last_times)),
            "hybridrec": np.argsort(-score_repurchases(model, history, time_ms)[rows]),
        }
        for name, order in orders.items() if is_repurchased.any() else ():
            gains = is_repurchased[order[:TOP]]
            ndcgs[name].append(gains @ discounts[: len(gains)] / discounts[: is_repurchased.sum()].sum())
    print_header("buy-again", "NDCG@10")
    for name, values in ndcgs.items():
        print_row(name, float(np.mean(values)))


def measure_carts(model: Model, shop: Shop, cutoff_ms: float) -> None:
    """Print how many items of the rest of a basket a cart's list holds, alone and with its user."""
    state = ServingState.from_model(model)
    print_header("cart", "alone", "with the user", "items shared with the home page")
    for repeats in (True, False):
        results = []
        sample = sample_baskets(shop, cutoff_ms, BASKET_COUNTS["cart"], min_size=MAX_CART_ITEMS + 1)
        for index, (history, _, items) in enumerate(sample):
            cart, rest = np.split(items, [1 + index % MAX_CART_ITEMS])
            if not repeats:
                rest = np.setdiff1d(rest, history.items)
            request = RankingRequest(top=TOP, repeats=repeats)
            cart_request = replace(request, cart_rows=cart.tolist())
            no_history = history.filter_events(np.zeros(len(history.items), bool))
            alone = recommend_items(state, no_history, cart_request).items
            personal = recommend_items(state, history, cart_request).items
            home = recommend_items(state, history, request).items
            results.append(
                [np.isin(*pair).sum() for pair in ((rest, alone), (rest, personal), (home, personal))]
            )
        print_row("with repeats" if repeats else "new items only", *np.mean(results, axis=0).tolist())


def main() -> None:
    shop = load_shop(create_parser(__doc__).parse_args().directory)
    cutoff_ms = shop.histories.times.max() - HOLDOUT_DAYS * DAY_MS
    training = shop.filter_events(shop.histories.times <= cutoff_ms)
    model = add_basket_statistics(fit(training, unseen=False), PartitionedShop.from_shop(training))
    measure_bought_together(model, training, shop, cutoff_ms)
    measure_buy_again(model, shop, cutoff_ms)
    measure_carts(model, shop, cutoff_ms)


if __name__ == "__main__":
    main()
