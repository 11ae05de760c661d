"""Finds and converts the price of one unit, in a purchases file and in an items file.

A file is usable without prices, so a column that the user did not name never stops a command.
"""

import polars as pl

from hybridrec.domain.events import MAX_PRICE
from hybridrec.errors import Problem
from hybridrec.files import parsing
from hybridrec.files.reader import MIN_EVIDENCE_COUNT, SAMPLE_ROW_COUNT, FieldReader
from hybridrec.files.report import format_flag, format_values

SALE_PRICE_ALIASES = ("saleprice", "specialprice")
SALE_PERIOD_ALIASES = (
    "salepriceeffectivedate",
    "datesalepricestarts",
    "datesalepriceends",
    "specialpricefromdate",
    "specialpricetodate",
)
PRICE_DECIMALS = 6  # of a price that results from a division


def read_purchase_prices(reader: FieldReader) -> None:
    """Add the field `price`, from a column of unit prices or of line totals. `quantity` must be converted."""
    has_named_total = bool(reader.explicit_columns.get("total"))
    is_total = has_named_total and not reader.explicit_columns.get("price")
    if is_total or not _add_amounts(reader, "price"):
        is_omitted = "price" in reader.explicit_columns and not has_named_total
        if is_omitted or not _add_amounts(reader, "total"):
            return
        reader.frame = reader.frame.rename({"total": "price"})
        is_total = True
    quantity = pl.col("quantity").fill_null(1) if "quantity" in reader.frame else pl.lit(1)
    if not is_total and "price" not in reader.explicit_columns and _holds_line_totals(reader.frame):
        name = reader.report.columns["price"][0]
        reader.report.notes.append(
            f"{name!r} grows with the quantity, so it is taken as each line's total; "
            f"{format_flag('--column', f'price={name}')} takes it as the price of one unit"
        )
        is_total = True
    is_return = quantity < 0
    if "type" in reader.frame:
        is_return |= pl.col("type").eq_missing("return")
    price = pl.when(is_return).then(pl.col("price").abs()).otherwise("price")
    if is_total:
        price = pl.when(quantity != 0).then(price / quantity.abs()).round(PRICE_DECIMALS)
    reader.set_column(price.alias("price"))
    _drop_invalid_prices(reader)


def read_item_prices(reader: FieldReader) -> None:
    """Add the field `price`. A sale price replaces it in the rows that give the sale no period."""
    has_prices = _add_amounts(reader, "price")
    if "price" not in reader.explicit_columns and (names := reader.find_aliased(SALE_PRICE_ALIASES)[:1]):
        _add_amounts(reader, "sale", names)
    if "sale" in reader.frame:
        is_on_sale = (reader.frame["sale"] > 0).fill_null(False)
        for name in reader.find_aliased(SALE_PERIOD_ALIASES):
            is_on_sale &= reader.read_column(name).is_null()
        price = pl.when(is_on_sale).then("sale").otherwise("price" if has_prices else None)
        reader.frame = reader.frame.with_columns(price=price).drop("sale")
        reader.report.columns.setdefault("price", []).extend(reader.report.columns.pop("sale"))
    if "price" in reader.frame:
        _drop_invalid_prices(reader)


def _add_amounts(reader: FieldReader, field_name: str, names: list[str] | None = None) -> bool:
    """Add a field of money as Float64, from `names` or its own columns. Return whether it was added.

    Raises:
        Problem: The user named the column, and it is ambiguous or mostly unreadable.
    """
    is_explicit = field_name in reader.explicit_columns
    names = names or reader.find_columns(field_name)
    if reader.kind == "purchases" and not is_explicit:
        names = [name for name in names if not _is_order_column(reader, name)]
    if not reader.add_field(field_name, names):
        return False
    try:
        reader.set_parsed_column(_parse_prices(reader, reader.frame[field_name]))
    except Problem as problem:
        if is_explicit:
            raise
        reader.frame = reader.frame.drop(field_name)
        del reader.report.columns[field_name]
        reader.report.warnings.append(f"no price is read from {format_values(names)}: {problem}")
        return False
    return True


def _is_order_column(reader: FieldReader, name: str) -> bool:
    """Return whether the column `name` has one value for all the lines of an order or of a record."""
    record_indices = reader.table.record_indices
    if record_indices is None:
        return reader.is_group_column(name)
    if reader.table.is_element_path(name):
        return False
    return bool(record_indices.filter(reader.table.read_column(name).is_not_null()).is_duplicated().any())


def _parse_prices(reader: FieldReader, texts: pl.Series) -> pl.Series:
    """Return `texts` as Float64, and warn of several currencies. Raise a `Problem` if they are ambiguous."""
    numbers = texts.cast(pl.Float64, strict=False).fill_nan(None)
    if numbers.null_count() == texts.null_count() and reader.table.is_typed:
        return numbers
    distinct_texts = texts.unique(maintain_order=True).drop_nulls()  # prices recur, and patterns are slow
    currencies = distinct_texts.str.extract(parsing.CURRENCY_PATTERN, 0).drop_nulls().unique().sort()
    if len(currencies) > 1:
        reader.report.warnings.append(f"prices in {format_values(currencies)} are taken as one currency")
    distinct_numbers = parsing.parse_amounts(distinct_texts, reader.options)
    return texts.replace_strict(distinct_texts, distinct_numbers, default=None, return_dtype=pl.Float64)


def _holds_line_totals(frame: pl.DataFrame) -> bool:
    """Return whether an item's `price` is mostly proportional to `quantity` where its quantities differ."""
    if "quantity" not in frame:
        return False
    lines = frame.select("item", "quantity", "price").head(SAMPLE_ROW_COUNT)
    lines = lines.filter(pl.col("quantity") > 0, pl.col("price") > 0).sort("item", maintain_order=True)
    unit_price = pl.col("price") / pl.col("quantity")
    is_comparable = (pl.col("item") == pl.col("item").shift()) & (pl.col("quantity").diff() != 0)
    is_proportional = lines.select((unit_price.diff().abs() < unit_price / 100).filter(is_comparable))
    proportional_count = int(is_proportional.to_series().sum())
    return proportional_count >= MIN_EVIDENCE_COUNT and 2 * proportional_count > len(is_proportional)


def _drop_invalid_prices(reader: FieldReader) -> None:
    """Set the prices that are negative or over MAX_PRICE to null, and report them."""
    prices = reader.frame["price"]
    is_invalid = ~prices.is_between(0, MAX_PRICE).fill_null(True)
    if is_invalid.any():
        reader.drop_cells("price", f"a price that is negative or over {MAX_PRICE:g}", is_invalid)
        reader.set_column(prices.set(is_invalid, None))
