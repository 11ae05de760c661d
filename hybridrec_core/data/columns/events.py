"""Parsing the columns of a data frame into events, with the result that a file of them gives."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from hybridrec_core.data.columns.cells import convert_to_series, format_column, strip_cells
from hybridrec_core.data.columns.ids import GUEST_WORDS, NULL_WORDS, PLACEHOLDER_IDS, convert_ids
from hybridrec_core.data.columns.times import DateOrder, TimeColumnParser
from hybridrec_core.data.interactions import DISMISSAL_INTEREST
from hybridrec_core.errors import InvalidInputError

MIN_EPOCH_SECONDS = 10**8  # March 1973; smaller numbers are in a unit of the caller's
MAX_FUTURE_SECONDS = 365 * 86_400
DATE_NUMBER_RANGE = (1970_01_01, 2199_12_31)  # YYYYMMDD
DATE_ORDER_HINT = 'pass date_order="dmy" or date_order="mdy"'

logger = logging.getLogger("hybridrec")


class ParsedEvents(NamedTuple):
    """The result of `parse_events`."""

    # The strings `users` and `items`, and the floats `times`, `quantities`, `ratings` and `interest`.
    # Only the last two have nulls.
    frame: pl.DataFrame
    launches: dict[str, float]  # by item id, in the unit of `times`


def parse_events(
    users: Iterable[object],
    items: Iterable[object],
    values: Mapping[str, Any],
    launches: Mapping[Any, Any],
    date_order: DateOrder | None,
) -> ParsedEvents:
    """Parse the arguments of `Shop.of`, and log the rows that are skipped and the cells that are unreadable.

    Args:
        values: by the name of its parameter, each other column, a scalar for every row, or None.

    Raises:
        InvalidInputError: A column has another length than `users`, or is unreadable or ambiguous.
    """
    user_ids = convert_ids("users", users, (*NULL_WORDS, *GUEST_WORDS))
    columns = [convert_ids("items", items)]
    columns += (_broadcast_column(name, value, len(user_ids)) for name, value in values.items())
    for column in columns:
        if len(column) != len(user_ids):
            raise InvalidInputError(
                f"{column.name} has {len(column):,} values, but users has {len(user_ids):,}"
            )
    frame = _skip_rows_without_ids(pl.DataFrame([user_ids, *columns]))
    frame = frame.with_columns(_parse_numbers(frame[name]) for name in ("quantities", "ratings", "interest"))
    frame = _apply_dismissals(frame)
    frame = _merge_equal_lines(_apply_ratings(frame))
    times, launch_times = _parse_times(frame["times"], launches, date_order)
    return ParsedEvents(frame.with_columns(times), launch_times)


def _broadcast_column(name: str, value: Any, row_count: int) -> pl.Series:
    """Return the column `value` as a series, or the scalar `value` repeated `row_count` times."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return convert_to_series(name, value)
    return convert_to_series(name, [value]).new_from_index(0, row_count)


def _skip_rows_without_ids(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `frame` that have a user and an item. Raise `InvalidInputError` if none has."""
    kept_rows = frame.drop_nulls(["users", "items"])
    if len(frame) and kept_rows.is_empty():
        raise InvalidInputError(f"none of the {len(frame):,} rows has both a user and an item")
    if len(kept_rows) < len(frame):
        logger.warning(f"skipped {len(frame) - len(kept_rows):,} rows without a user or an item")
    return kept_rows


def _parse_numbers(column: pl.Series) -> pl.Series:
    """Return `column` as Float64. Raise `InvalidInputError` for a value that is no finite number."""
    is_number = column.dtype.is_numeric() or column.dtype == pl.Boolean
    cells = column if is_number else strip_cells(format_column(column)).replace(PLACEHOLDER_IDS, None)
    numbers = cells.cast(pl.Float64, strict=False)
    is_valid = numbers.is_finite()
    if column.name == "interest":
        is_valid |= numbers == DISMISSAL_INTEREST
    invalid_cells = cells.filter(cells.is_not_null() & ~is_valid.fill_null(False))
    if len(invalid_cells):
        raise InvalidInputError(f"{column.name} must be finite numbers, but has {invalid_cells[0]!r}")
    return numbers.alias(column.name)


def _apply_dismissals(frame: pl.DataFrame) -> pl.DataFrame:
    """Give each row that is `dismissed` the interest that marks a dismissal."""
    flags = frame["dismissed"]
    if flags.dtype == pl.String:  # Python's booleans, in a column of objects
        flags = flags.replace({"True": "1", "False": "0"})
    is_dismissed = _parse_numbers(flags).fill_null(0) != 0
    return frame.with_columns(interest=pl.when(is_dismissed).then(DISMISSAL_INTEREST).otherwise("interest"))


def _apply_ratings(frame: pl.DataFrame) -> pl.DataFrame:
    """Keep only the ratings of purchases, other than 0. A rated purchase, or an unknown quantity, is 1."""
    quantity = pl.col("quantities").fill_null(1)
    is_rated = (pl.col("ratings").fill_null(0) != 0) & (quantity >= 0) & pl.col("interest").is_null()
    return frame.with_columns(
        ratings=pl.when(is_rated).then("ratings"), quantities=pl.when(is_rated).then(1).otherwise(quantity)
    )


def _merge_equal_lines(frame: pl.DataFrame) -> pl.DataFrame:
    """Replace the lines of one of the `orders` that sell, or that return, one item by the first of them."""
    if not frame["orders"].count():
        return frame
    orders = strip_cells(format_column(frame["orders"])).replace(PLACEHOLDER_IDS, None)
    is_zero = orders.is_in(["0", "0.0"]).fill_null(False)
    if frame["users"].filter(is_zero).n_unique() > 1:  # an order has one customer
        orders = orders.set(is_zero, None)
    frame = frame.with_columns(orders=orders)
    is_line = pl.col("orders").is_not_null() & pl.col("ratings").is_null() & pl.col("interest").is_null()
    keys = ["orders", "users", "items", "is_line", "is_return"]
    frame = frame.with_columns(is_line=is_line, is_return=pl.col("quantities") < 0)
    total = pl.when("is_line").then(pl.col("quantities").sum().over(keys)).otherwise("quantities")
    return frame.with_columns(quantities=total).filter(
        ~pl.col("is_line") | pl.struct(keys).is_first_distinct()
    )


def _parse_times(
    times: pl.Series, launches: Mapping[Any, Any], date_order: DateOrder | None
) -> tuple[pl.Series, dict[str, float]]:
    """Return `times` as Float64 without nulls, and the known `launches` by item id, in the same unit.

    Calendar times become epoch milliseconds, and a missing or future one is now. Other numbers keep their
    unit, and a missing one is the latest. Without any time, the row indices are the times.
    """
    launch_pairs = list(launches.items())
    launch_ids = convert_ids("launches", [item_id for item_id, _ in launch_pairs])
    launch_times = convert_to_series("launches", [launch_time for _, launch_time in launch_pairs])
    is_duration = times.dtype == pl.Duration
    if is_duration:
        times = times.dt.total_milliseconds()
    if not times.count():
        times = pl.int_range(len(times), eager=True).alias(times.name)
    if not is_duration and _is_calendar_time(times):
        now_ms = time.time_ns() // 10**6
        times = _parse_calendar_times(times, date_order).fill_null(now_ms).clip(upper_bound=now_ms)
        launch_times = _parse_calendar_times(launch_times, date_order)
    else:
        times = _parse_numbers(times).fill_null(strategy="max")
        launch_times = _parse_numbers(launch_times)
    known_launches = pl.DataFrame({"item": launch_ids, "time": launch_times.cast(pl.Float64)}).drop_nulls()
    return times.cast(pl.Float64), dict(known_launches.iter_rows())


def _is_calendar_time(times: pl.Series) -> bool:
    """Return whether `times` are dates, text, epoch numbers, or numbers of the form YYYYMMDD."""
    if not times.dtype.is_numeric():
        return True
    numbers = times.drop_nulls().cast(pl.Float64)
    if 2 * (numbers >= MIN_EPOCH_SECONDS).sum() > len(numbers):
        return _is_epoch_column(numbers)
    if numbers.is_empty() or not numbers.is_between(*DATE_NUMBER_RANGE).all():
        return False
    dates = numbers.cast(pl.Int64).cast(pl.String).str.to_date("%Y%m%d", strict=False)
    return not dates.null_count()


def _is_epoch_column(numbers: pl.Series) -> bool:
    """Return whether mostly large `numbers` count from 1970, and not from a start of the caller's.

    They do unless one is small but positive, or most would be in the future in seconds, milliseconds,
    microseconds and nanoseconds alike.
    """
    numbers = numbers.filter(numbers > 0)
    units = 1000.0 ** np.floor(np.log10(numbers.to_numpy() / MIN_EPOCH_SECONDS) / 3)
    future_count = (numbers.to_numpy() / units > time.time() + MAX_FUTURE_SECONDS).sum()
    return bool((numbers >= MIN_EPOCH_SECONDS).all() and 2 * future_count < len(numbers))


def _parse_calendar_times(column: pl.Series, date_order: DateOrder | None) -> pl.Series:
    """Return `column` as epoch milliseconds, with null for a value that is unreadable or before 1970.

    Raises:
        InvalidInputError: The notation is ambiguous, or most of the event times are unreadable.
    """
    if column.dtype in (pl.Datetime, pl.Date):
        times_ms = column.dt.epoch("ms")
        times_ms = times_ms.set((times_ms < 0).fill_null(False), None)
    else:
        if column.dtype.is_float() and (column == column.floor()).all():
            column = column.cast(pl.Int64, strict=False)
        column = strip_cells(format_column(column)).replace(PLACEHOLDER_IDS, None).alias(column.name)
        times_ms = TimeColumnParser(date_order, DATE_ORDER_HINT).parse_column(column)
    unreadable_cells = column.filter(column.is_not_null() & times_ms.is_null())
    if len(unreadable_cells):
        example = str(unreadable_cells[0])
        cause = f"{len(unreadable_cells):,} {column.name} are unreadable or before 1970, such as {example!r}"
        if column.name == "times" and len(unreadable_cells) > times_ms.count():
            raise InvalidInputError(cause)
        logger.warning(f"{cause}, and count as missing")
    return times_ms
