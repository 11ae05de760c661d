"""Lists by id and as columns, for a file or a data frame."""

import logging
from collections.abc import Iterable, Set
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from hybridrec_core.data.columns.ids import convert_ids
from hybridrec_core.data.dataset import Shop, check_shop
from hybridrec_core.data.interactions import Histories
from hybridrec_core.errors import InvalidInputError
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking import similar
from hybridrec_core.ranking.model import DEFAULT_LIST_LENGTH, Model
from hybridrec_core.ranking.pipeline import RankedLists, RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState

logger = logging.getLogger("hybridrec")


class AlignedShop(NamedTuple):
    """A dataset in terms of a model's item rows."""

    model: Model  # with the content of the dataset's items added
    histories: Histories  # without the events of items that `model` lacks
    is_offered: Array  # bool, (the model's items,): false for an item known only from returns


def recommend(
    model: Model,
    shop: Shop,
    top: int = DEFAULT_LIST_LENGTH,
    *,
    only: Iterable[object] | None = None,
    repeats: bool = False,
    unseen: bool = False,
    threads: int = 1,
) -> dict[str, Array]:
    """Return the columns `user`, `item`, `rank` (from 1) and `score`, with up to `top` rows per user.

    Args:
        model: a model fitted to any data. Items are matched by id.
        shop: the users and their histories. An item that `model` lacks counts, and may be recommended, if
            it has content. A user with no event that counts gets the popular items.
        top: the length of each list.
        only: the ids of the items that may be recommended; by default all.
        repeats: whether a user's own purchases may be recommended.
        unseen: recommend only items that the user has no event of, not even a view.
        threads: the number of threads to rank on.

    Raises:
        InvalidInputError: `shop` is no `Shop`, `top` is below 1, or `only` has ids of which none is known.
    """
    model, histories, is_offered = align_shop(model, shop)
    request = RankingRequest(top=top, repeats=repeats, unseen=unseen)
    lists = rank_histories(model, histories, select_items(model, only, is_offered), request, threads)
    return lists.to_columns(shop.users, model.item_ids)


def find_similar_items(
    model: Model, item: object, top: int = DEFAULT_LIST_LENGTH, *, only: Iterable[object] | None = None
) -> dict[str, Array]:
    """Return the columns `item`, `rank` (from 1) and `score` of the `top` items most similar to `item`.

    `only` has the ids of the items that may be returned; by default all.

    Raises:
        InvalidInputError: `model` lacks `item`, `top` is below 1, or `only` has ids of which none is known.
    """
    _check_list_length(top)
    [row] = _find_rows(model, "item", [item])
    if row < 0:
        raise InvalidInputError(f"the model has no item {item!r}")
    eligible = model.create_eligible_items(select_items(model, only, _build_offered_mask(model)))
    rows, scores = similar.find_similar_items(model, row, eligible, top)
    return {
        "item": np.array(model.item_ids, object)[rows],
        "rank": np.arange(1, len(rows) + 1),
        "score": scores,
    }


def align_shop(model: Model, shop: Shop) -> AlignedShop:
    """Match the items of `shop` to those of `model` by id. An item without content keeps the model's."""
    check_shop(shop)
    model = model.add_items([item for item in shop.items if item.has_content])
    rows = get_item_rows(model, shop)
    if len(rows) and rows.max() < 0:
        logger.warning(f"the model has none of the {len(rows):,} items, such as {shop.items[0].id!r}")
    offered_ids = {item.id for item in shop.items} - shop.return_only_ids
    is_offered = _build_offered_mask(model, offered_ids)
    return AlignedShop(model, map_item_rows(shop.histories, rows), is_offered)


def get_item_rows(model: Model, shop: Shop) -> Array:
    """Return the row in `model` of each item of `shop`, or -1: int32."""
    return np.array([model.item_rows.get(item.id, -1) for item in shop.items], np.int32)


def map_item_rows(histories: Histories, rows: Array) -> Histories:
    """Return `histories` with the item row n replaced by `rows[n]`, and without its events if that is -1."""
    dismissals = None if histories.dismissals is None else map_item_rows(histories.dismissals, rows)
    mapped = replace(histories, items=rows[histories.items], dismissals=dismissals)
    return mapped.filter_events(mapped.items >= 0)


def select_items(model: Model, only: Iterable[object] | None, default_mask: Array) -> Array:
    """Return the mask of the items of `model` with the ids `only`; `default_mask` if that is None.

    Raises:
        InvalidInputError: `only` is one string, or has ids of which none is known.
    """
    if only is None:
        return default_mask
    if isinstance(only, str):
        raise InvalidInputError(f"only must be a collection of ids, as in only=[{only!r}]")
    item_ids = list(only)
    rows = _find_rows(model, "only", item_ids)
    if item_ids and max(rows) < 0:
        raise InvalidInputError(f"the model has none of the items in only, such as {item_ids[0]!r}")
    return np.isin(np.arange(len(model.item_ids)), rows)


def rank_histories(
    model: Model, histories: Histories, mask: Array, request: RankingRequest, threads: int
) -> RankedLists:
    """Return the list of each of `histories`, from the items of `model` in the boolean `mask`."""
    _check_list_length(request.top)
    with threadpool_limits(1):  # BLAS threads would compete with `threads`
        return recommend_items(ServingState.from_model(model, mask), histories, request, threads=threads)


def _find_rows(model: Model, name: str, item_ids: list[object]) -> list[int]:
    """Return the row of each of `item_ids`, as it is or else in normal form; -1 if `model` lacks it."""
    return [
        model.item_rows.get(str(item_id), model.item_rows.get(normal_id, -1))
        for item_id, normal_id in zip(item_ids, convert_ids(name, item_ids), strict=True)
    ]


def _build_offered_mask(model: Model, offered_ids: Set[str] = frozenset()) -> Array:
    """Return false for each item that `model` knows only from returns, unless it is in `offered_ids`."""
    hidden_ids = set(model.return_only_ids) - offered_ids
    return np.array([item_id not in hidden_ids for item_id in model.item_ids], bool)


def _check_list_length(top: int) -> None:
    """Raise `InvalidInputError` unless `top` is at least 1."""
    if not isinstance(top, Integral):
        raise InvalidInputError(f"top must be an integer, not {top!r}")
    if top < 1:
        raise InvalidInputError(f"top must be at least 1, not {top}")
