"""Reads the rows of a purchases file as events."""

from collections import Counter

import polars as pl

from hybridrec.files import event_types, ids, inference, orders, prices, statuses
from hybridrec.files.reader import FieldReader
from hybridrec.files.times import TIME_OF_DAY_PATTERN, append_time_of_day
from hybridrec.settings import Settings

TIME_OF_DAY_ALIASES = ("time", "timeofday", "ordertime", "transactiontime", "invoicetime", "purchasetime")


def read_purchases(reader: FieldReader, settings: Settings) -> None:
    """Fill `reader.frame` with the valid events, with typed fields. Raise a `Problem` if they are unclear."""
    order_column = orders.find_order_column(reader)
    if order_column:
        reader.group_rows(order_column)
    reader.apply_filters()
    ids.add_id_fields(reader)
    for field_name in ("timestamp", "quantity", "rating"):
        reader.add_field(field_name)
    orders.add_id_field(reader, order_column)
    event_types.add_type_field(reader, settings)
    ids.add_into_field(reader)
    ids.skip_rows_without_ids(reader)

    if "type" in reader.frame:
        event_types.convert_event_types(reader, settings)
        ids.skip_incomplete_events(reader)
    elif reader.is_unmapped("type"):
        event_types.check_unmapped_types(reader, settings)
    _convert_timestamps(reader)
    if reader.is_unmapped("quantity"):
        inference.infer_quantity(reader)
    if "quantity" in reader.frame:
        reader.parse_number_field("quantity")
    prices.read_purchase_prices(reader)
    statuses.skip_unsold_rows(reader)
    if "rating" in reader.frame:
        reader.parse_number_field("rating")
        inference.check_rating_scale(reader, settings)
    elif reader.is_unmapped("rating"):
        inference.check_unmapped_ratings(reader)
    ids.check_guest_ids(reader, has_orders=order_column is not None)

    reader.report.row_counts = _count_event_types(reader.frame)
    if "id" in reader.frame:
        orders.convert_ids(reader)
        orders.merge_equal_lines(reader)


def _convert_timestamps(reader: FieldReader) -> None:
    """Convert the field `timestamp`, with the time of day from a separate column if there is one."""
    if reader.is_unmapped("timestamp"):
        inference.infer_timestamp(reader)
    if "timestamp" not in reader.frame:
        return
    for name in reader.find_aliased(TIME_OF_DAY_ALIASES):
        if reader.sample_column(name).str.contains(TIME_OF_DAY_PATTERN).any():
            texts = append_time_of_day(reader.frame["timestamp"], reader.read_column(name))
            reader.set_column(texts.replace("", None))
            reader.report.columns["timestamp"].append(name)
            break
    reader.parse_timestamp_field("timestamp")
    if len(reader.frame) and not reader.frame["timestamp"].count():
        reader.frame = reader.frame.drop("timestamp")


def _count_event_types(frame: pl.DataFrame) -> Counter[str]:
    """Return the number of rows of each event type. A purchase of a negative quantity is a return."""
    counts: Counter[str] = Counter()
    purchases = frame
    if "type" in frame:
        counts.update(dict(frame["type"].drop_nulls().value_counts().rows()))
        purchases = frame.filter(pl.col("type").fill_null("purchase") == "purchase")
    is_return = pl.col("quantity").fill_null(1) < 0 if "quantity" in frame else pl.lit(False)
    is_rated = (pl.col("rating") > 0) & ~is_return if "rating" in frame else pl.lit(False)
    return_count = purchases.select(is_return.sum()).item()
    counts["return"] += return_count
    counts["rated purchase"] = purchases.select(is_rated.sum()).item()
    counts["purchase"] = len(purchases) - return_count - counts["rated purchase"]
    return +counts
