"""Building the core's dataset from a file's purchases, with the same result as ingesting them."""

import time

import numpy as np
import polars as pl

from hybridrec.domain.aliases import Merge, resolve_aliases
from hybridrec.domain.catalogue import Catalogue
from hybridrec.domain.semantics import (
    BUILTIN_TYPE_CODES,
    DISMISSAL_CODE,
    ERASURE_CODE,
    FIRST_CUSTOM_CODE,
    MERGE_CODE,
    PURCHASE_CODE,
    RATING_CODE,
    RETURN_CODE,
    TypeCodes,
    build_interest_table,
    classify_events,
    expand_amounts,
)
from hybridrec.domain.timestamps import extend_date_to_end_of_day
from hybridrec.settings import Settings
from hybridrec_core.data.dataset import Shop, find_return_only_ids
from hybridrec_core.numeric.arrays import Array


def build_dataset(purchases: pl.DataFrame, catalogue: Catalogue, settings: Settings) -> Shop:
    """Return the dataset of `purchases`, with each variant replaced by its product in `catalogue`.

    `purchases` has the columns `user` and `item`, and any of `timestamp` (epoch milliseconds), `quantity`,
    `rating`, `type`, `id` and `into`. Without timestamps, row order is time order. A merged visitor's events
    count for their user.
    """
    type_codes = _assign_type_codes(settings)
    codes, amounts = _compute_row_codes(purchases, type_codes)
    events = purchases.select(
        "user",
        "item",
        id=pl.col("id") if "id" in purchases.columns else pl.lit(None, pl.String),
        into=pl.col("into") if "into" in purchases.columns else pl.lit(None, pl.String),
        code=codes,
        amount=amounts,
        time=_resolve_times(purchases, codes == ERASURE_CODE),
    )
    events = _drop_duplicates(_apply_erasures_and_merges(events))

    product_ids = {
        item_id: catalogue.get_product_id(item_id)
        for item_id, record in catalogue.records.items()
        if record.parent
    }
    interest_by_code = build_interest_table(type_codes, settings.weights)
    values = expand_amounts(events["code"].to_numpy(), events["amount"].to_numpy(), interest_by_code)
    return Shop.from_parsed_columns(
        events["user"].to_list(),
        events["item"].replace(product_ids).to_list(),
        times=events["time"].to_numpy(),
        quantities=values.quantities,
        ratings=values.ratings,
        interest=values.interest,
        neutral_rating=settings.neutral_rating,
        catalogue=catalogue.products.values(),
    )


def find_unsold_ids(purchases: pl.DataFrame, settings: Settings) -> frozenset[str]:
    """Return the ids of the items whose only rows in `purchases` are returns and dismissals."""
    codes, _ = _compute_row_codes(purchases, _assign_type_codes(settings))
    return find_return_only_ids(purchases["item"], np.isin(codes, (RETURN_CODE, DISMISSAL_CODE)))


def _assign_type_codes(settings: Settings) -> TypeCodes:
    """Return the code of each built-in event type, and of each in `settings.weights`."""
    custom_codes: TypeCodes = {name: code for code, name in enumerate(settings.weights, FIRST_CUSTOM_CODE)}
    return {**BUILTIN_TYPE_CODES, **custom_codes}


def _compute_row_codes(purchases: pl.DataFrame, type_codes: TypeCodes) -> tuple[Array, Array]:
    """Return each row's code and amount, as `classify_events` does."""
    row_codes = np.full(len(purchases), PURCHASE_CODE)
    if "type" in purchases.columns:
        row_codes = purchases["type"].replace_strict(type_codes, return_dtype=pl.Int64).to_numpy()
    return classify_events(row_codes, _get_numbers(purchases, "quantity"), _get_numbers(purchases, "rating"))


def _get_numbers(frame: pl.DataFrame, name: str) -> Array:
    """Return the column `name` as floats, with NaN for a null or an absent column."""
    return frame[name].cast(pl.Float64).to_numpy() if name in frame.columns else np.full(len(frame), np.nan)


def _resolve_times(purchases: pl.DataFrame, is_erasure: Array) -> Array:
    """Return each row's time, where a missing or future one is now; without timestamps, the row indices."""
    if "timestamp" not in purchases.columns:
        return np.arange(len(purchases))
    now_ms = time.time_ns() // 10**6
    times_ms = purchases["timestamp"].fill_null(now_ms).to_numpy(writable=True)
    times_ms[is_erasure & (times_ms == 0)] = now_ms
    times_ms[is_erasure] = list(map(extend_date_to_end_of_day, times_ms[is_erasure].tolist()))
    return times_ms.clip(max=now_ms)


def _apply_erasures_and_merges(events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` without those that a `forget` covers and their resends, and with visitors merged."""
    is_erasure = pl.col("code") == ERASURE_CODE
    is_merge = pl.col("code") == MERGE_CODE
    if not events.select((is_erasure | is_merge).any()).item():
        return events
    has_id = pl.col("id").is_not_null()
    events = events.filter(~(is_erasure & has_id) | pl.struct("user", "id", "code").is_first_distinct())
    merges = [Merge(*row) for row in events.filter(is_merge).select("time", "user", "into").iter_rows()]
    erasures = events.filter(is_erasure).group_by("user").agg(pl.col("time").max())
    root_by_visitor, cutoffs_ms = resolve_aliases(merges, dict(erasures.iter_rows()))
    cutoff = pl.col("user").replace_strict(cutoffs_ms, default=-1, return_dtype=pl.Int64)
    events = events.with_columns(is_covered=pl.col("time") <= cutoff)
    has_erased_id = has_id & pl.col("is_covered").any().over("user", "item", "id")
    events = events.filter(~pl.col("is_covered") & ~has_erased_id & ~is_merge)
    return events.with_columns(pl.col("user").replace(root_by_visitor))


def _drop_duplicates(events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` with one event for each idempotency key: the first, or its latest rating."""
    if events["id"].null_count() == len(events):
        return events
    is_rating = pl.col("code") == RATING_CODE
    key = pl.struct("user", "item", "id", pl.col("code").replace(RATING_CODE, PURCHASE_CODE))
    if events.select(is_rating.any()).item():
        ratings = events.filter(is_rating).sort("time", maintain_order=True)
        is_unchanged = pl.col("id").is_not_null() & pl.col("amount").eq_missing(
            pl.col("amount").shift().over(key)
        )
        ratings = ratings.filter(~is_unchanged).sort("time", descending=True, maintain_order=True)
        events = pl.concat([ratings, events.filter(~is_rating)])
    return events.filter(pl.col("id").is_null() | key.is_first_distinct())
