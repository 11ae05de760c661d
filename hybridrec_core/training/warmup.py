"""Ahead-of-time compilation of the Numba kernels."""

from typing import get_args

import numpy as np

from hybridrec_core.data.dataset import Item, Shop
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.options import ModelKind, Options
from hybridrec_core.ranking.audience import compute_audience_scores, compute_quantized_products
from hybridrec_core.ranking.complements import add_basket_statistics
from hybridrec_core.ranking.explain import explain_by_history
from hybridrec_core.ranking.model import MAX_EXHAUSTIVE_ITEMS
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.ranking.topics import infer_user_topics
from hybridrec_core.signals.sequence.signal import MIN_EVENTS
from hybridrec_core.snapshot import dump_snapshot, load_snapshot
from hybridrec_core.training.fit import fit


def compile_kernels() -> None:
    """Fill Numba's disk cache by fitting, refreshing and querying each model kind on a synthetic dataset."""
    shop = _build_synthetic_shop()
    history = shop.histories[:1]
    for kind in get_args(ModelKind):
        options = Options(model=kind, tastes=4, sweeps=6)
        previous = fit(shop, options, repeats=False, unseen=False)
        model = add_basket_statistics(fit(shop, options, previous=previous), PartitionedShop.from_shop(shop))
        model = load_snapshot(dump_snapshot(model)).add_items([Item("new", {"tag1": 1})])
        state = ServingState.from_model(model)
        items = recommend_items(state, history, RankingRequest(top=3, diversity=1)).items[0]
        explain_by_history(model, history, items, repeats=False)
        compute_audience_scores(model, history, items, state.eligible, repeats=False)
        topics = infer_user_topics(model, history)
        compute_quantized_products(topics.astype(np.uint8), topics[:, 0].copy(), topics[0])


def _build_synthetic_shop() -> Shop:
    """Return random purchases, with item content, some cold items, and enough items to need retrieval."""
    item_count = MAX_EXHAUSTIVE_ITEMS + 100
    cold_item_count = 9
    catalogue = [
        Item(str(n), {f"tag{n % 9}": 1}, group=str(n % 7), features=(n % 2, n % 5)) for n in range(item_count)
    ]
    event_count = MIN_EVENTS  # so that the sequence signal is tried
    rng = np.random.default_rng(0)
    users = rng.integers(300, size=event_count)
    items = rng.integers(item_count - cold_item_count, size=event_count)
    return Shop.of(users, items, catalogue=catalogue, launches={catalogue[-1].id: event_count})
