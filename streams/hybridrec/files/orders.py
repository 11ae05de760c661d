"""The orders in a purchases file: which id identifies a row, and which rows are lines of one order."""

import re

import polars as pl

from hybridrec.files.reader import ROW_INDEX, FieldReader
from hybridrec_core.data.columns.ids import PLACEHOLDER_IDS

_ORDER_ALIASES = "orderid invoiceno invoice orderno ordernumber transactionid invoicenumber invoiceid"
_ORDER_NAME_PATTERN = r"(?:order|invoice|receipt|basket|transaction)(?:id|no|nr|num|number|name|ref|code)?"
_IS_ORDER_LINE = "is order line"  # whether the row's `id` is shared by the lines of its order
_EVENT_ID = "event id"  # the row's own id, beside that of its order


def find_order_column(reader: FieldReader) -> str | None:
    """Return the column of order numbers, if any. Beside `Lineitem` columns, that may be `Name`."""
    aliases = _ORDER_ALIASES.split()
    if any(reader.table.get_match_name(name).startswith("lineitem") for name in reader.table.names):
        aliases.append("name")
    for name in reader.explicit_columns.get("id", ()):
        match_name = reader.table.get_match_name(name)
        if match_name in aliases or re.fullmatch(_ORDER_NAME_PATTERN, match_name):
            return name
    return next(
        (name for name in reader.find_aliased(aliases) if reader.table.read_column(name).count()), None
    )


def add_id_field(reader: FieldReader, order_column: str | None) -> None:
    """Add the field `id`, unconverted: the user's column, or else `order_column`, or else the row's own."""
    names = reader.find_columns("id")
    if "id" in reader.explicit_columns or order_column is None:
        if reader.add_field("id", names):
            is_order_id = names[0] == order_column or reader.is_group_column(names[0])
            reader.set_column(pl.lit(is_order_id).alias(_IS_ORDER_LINE))
        return
    reader.add_field("id", [order_column])
    reader.set_column(pl.lit(True).alias(_IS_ORDER_LINE))
    if names and not reader.is_group_column(names[0]):
        reader.set_column(reader.read_column(names[0]).alias(_EVENT_ID))
        reader.report.columns["id"].append(names[0])


def convert_ids(reader: FieldReader) -> None:
    """Normalize the field `id`. A row that belongs to no order takes its own id, if it has one."""
    has_id = ~pl.col("id").is_in(PLACEHOLDER_IDS).fill_null(True)
    if reader.frame["user"].filter(reader.frame["id"] == "0").n_unique() > 1:  # an order has one customer
        has_id &= ~pl.col(_IS_ORDER_LINE) | (pl.col("id") != "0")
    fallback_id = pl.lit(None, pl.String)
    if _EVENT_ID in reader.frame:
        fallback_id = pl.col(_EVENT_ID)
        has_id &= pl.col("id") != "0"
        if "type" in reader.frame:
            has_id &= pl.col("type").fill_null("purchase").is_in(["purchase", "return"])
    reader.frame = reader.frame.with_columns(
        pl.when(has_id).then("id").otherwise(fallback_id).alias("id"), pl.col(_IS_ORDER_LINE) & has_id
    )
    reader.parse_id_field("id", is_required=False)


def merge_equal_lines(reader: FieldReader) -> None:
    """Replace the equal lines of each order by the first, with their total quantity and mean price.

    Rows that repeat an event's own id, or a line with another status or with a rating, remain resends.
    """
    frame = reader.frame
    is_nested = reader.table.record_indices is not None
    is_line = pl.col("id").is_not_null() if is_nested else pl.col(_IS_ORDER_LINE)
    if "rating" in frame:
        is_line &= pl.col("rating").fill_null(0) == 0
    if not frame.select(is_line.any()).item():
        return
    old_quantity = pl.col("quantity") if "quantity" in frame else pl.lit(None, pl.Float64)
    frame = frame.with_columns(quantity=old_quantity)
    keys = _build_line_keys(reader, frame)
    # Grouping is slow, so it runs only on the few rows whose hash is not unique.
    is_candidate = frame.select(is_line).to_series() & keys.hash_rows().is_duplicated()
    if not is_candidate.any():
        return
    lines = frame.filter(is_candidate).with_columns(key=keys.filter(is_candidate).to_struct())
    quantity = pl.col("quantity").fill_null(1)
    if _EVENT_ID in frame and not is_nested:
        quantity *= pl.col(_EVENT_ID).is_first_distinct() | pl.col(_EVENT_ID).is_null()
    aggregates = [pl.col(ROW_INDEX).first(), quantity.sum()]
    if "price" in frame:
        price = pl.col("price")
        mean_price = (price * quantity).sum() / quantity.sum()
        has_mean = (price.n_unique() > 1) & (quantity.sum() != 0)
        aggregates.append(pl.when(has_mean).then(mean_price).otherwise(price.first()).alias("price"))
    totals = lines.group_by("key").agg(aggregates)
    merged_rows = lines.join(totals, on=ROW_INDEX, how="anti")[ROW_INDEX]
    frame = frame.with_columns(
        pl.col(ROW_INDEX)
        .replace_strict(totals[ROW_INDEX], total, default=pl.col(total.name))
        .alias(total.name)
        for total in totals.drop("key", ROW_INDEX)
    )
    reader.frame = frame.filter(~pl.col(ROW_INDEX).is_in(merged_rows.implode()))
    if len(merged_rows):
        reader.report.notes.append(f"merged {len(merged_rows):,} rows into equal lines of their orders")


def _build_line_keys(reader: FieldReader, frame: pl.DataFrame) -> pl.DataFrame:
    """Return the columns in which two rows of `frame` must agree to be equal lines of one order."""
    keys = frame.select("id", "user", "item", is_negative=pl.col("quantity").fill_null(1) < 0)
    if "type" in frame:
        keys = keys.with_columns(frame["type"].fill_null("purchase"))
    if "into" in frame:
        keys = keys.with_columns(frame["into"])
    if reader.table.record_indices is not None:  # a record that is repeated is a resend
        keys = keys.with_columns(record=reader.select_rows(reader.table.record_indices))
    status_columns = {*reader.report.columns.get("status", ()), *reader.filter_columns.values()}
    return keys.with_columns(reader.read_column(name).alias(f"status {name}") for name in status_columns)
