"""Parsing of columns of dates and times, as people and programs write them."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import polars as pl
from dateutil import parser

from hybridrec_core.data.columns.timestamps import (
    MIN_EPOCH_MS,
    MIN_EPOCH_NS,
    MIN_EPOCH_US,
    parse_timestamp_ms,
)
from hybridrec_core.errors import InvalidInputError

type DateOrder = Literal["dmy", "mdy"]

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
DAY_SECONDS = 86_400
EPOCH_SERIAL_DAY = 25_569  # 1970-01-01 as a spreadsheet's serial date
MAX_SERIAL_DAY = 80_000
LAST_SERIAL_DAY = "2958465"  # 9999-12-31, which stands for never
MIN_SERIAL_SHARE = 0.9  # of a column's small numbers, for the others to be stray values
_ZONES_BY_OFFSET = {
    "-1000": "HST",
    "-0900": "AKST",
    "-0800": "PST AKDT",
    "-0700": "PDT MST",
    "-0600": "MDT CST",  # as in RFC 5322
    "-0500": "CDT EST",
    "-0400": "EDT",
    "-0300": "BRT",
    "+0000": "UT WET",
    "+0100": "WEST BST CET MEZ",
    "+0200": "CEST MESZ EET SAST",
    "+0300": "EEST MSK",
    "+0800": "HKT SGT AWST",
    "+0900": "JST KST",
    "+1000": "AEST",
    "+1100": "AEDT",
    "+1200": "NZST",
    "+1300": "NZDT",
}
ZONE_OFFSETS = {zone: offset for offset, zones in _ZONES_BY_OFFSET.items() for zone in zones.split()}
_DATE_AND_TIME_PATTERN = r"(?s)^(.*?)(?:[\sT,]+(\d{1,2}:\d\d.*))?$"  # a date, and an optional time of day
_COMPACT_PATTERN = (
    r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])([01]\d|2[0-3])([0-5]\d)([0-5]\d)?(?:\.0+)?$"
)
_SMALL_NUMBER_PATTERN = r"^[0-9]{1,7}(?:[.,][0-9]+)?$"
_ZONE_PATTERN = r"(?i)^(.*:\d\d(?:\.\d+)?(?:\s*[ap]m)?)\s*([a-z]{2,5}|[a-z]+/[a-z_/]+)$"
_GROUPED_EPOCH_PATTERN = r"^[0-9]{1,3}(?:[,. \xa0\u202f][0-9]{3}){3,}$"
# Matches every text that `_standardize_texts` may change.
_NONSTANDARD_PATTERN = (
    rf"[A-Za-z]{{2}}|{_SMALL_NUMBER_PATTERN}|{_GROUPED_EPOCH_PATTERN}|^(?:19|20)[0-9]{{10}}"
)


class TimeColumnParser:
    """Converts string columns to Int64 epoch milliseconds, with null for an unparseable value.

    A time without a zone is in UTC, and one before 1970 is null. Both methods raise `InvalidInputError` if
    the order of day and month is ambiguous, and `date_order` is None; `date_order_hint` ends that message.
    """

    def __init__(self, date_order: DateOrder | None, date_order_hint: str) -> None:
        self._date_order = date_order
        self._date_order_hint = date_order_hint
        self._last_column = pl.Series(dtype=pl.String)
        self._last_timestamps = pl.Series(dtype=pl.Int64)

    def parse_column(self, column: pl.Series) -> pl.Series:
        """Return the timestamps of `column`. Raise `InvalidInputError` for an unknown time zone."""
        return self.parse_standard_column(_standardize_texts(column))

    def parse_standard_column(self, column: pl.Series) -> pl.Series:
        """Return the timestamps of `column`, without regard to zone names, compact times and stray numbers.

        Idempotency keys are derived from the result, so it must not change for any text: support a further
        notation in `_standardize_texts`. The last result is cached.
        """
        if not column.equals(self._last_column):
            times = column.str.to_datetime("%+", time_unit="ms", time_zone="UTC", strict=False)
            timestamps = times.dt.epoch("ms").fill_null(_parse_epochs_and_local_times(column, times))
            unparsed_texts = column.filter(timestamps.is_null()).drop_nulls().unique()
            if len(unparsed_texts):
                parsed = _parse_other_timestamps(unparsed_texts, self._is_day_first)
                timestamps = timestamps.fill_null(column.replace_strict(unparsed_texts, parsed, default=None))
            self._last_column = column
            self._last_timestamps = timestamps.set(timestamps < 0, None)
        return self._last_timestamps.alias(column.name)

    def _is_day_first(self, dates: pl.Series) -> bool:
        """Return whether numeric `dates` have the day before the month.

        Without other evidence, a date with dots has the day first.
        """
        if self._date_order:
            return self._date_order == "dmy"
        leading_numbers = {
            date: (int(match[1]), int(match[2]))
            for date in dates
            if (match := re.match(r"(\d\d?)[/.-](\d\d?)[/.-]", date))
        }
        has_day_first = any(first > 12 for first, _ in leading_numbers.values())
        has_month_first = any(second > 12 for _, second in leading_numbers.values())
        affected_dates = [date for date, (first, second) in leading_numbers.items() if first != second]
        if (
            affected_dates
            and has_day_first == has_month_first
            and (has_day_first or "." not in affected_dates[0])
        ):
            raise InvalidInputError(
                f"the date {affected_dates[0]} may have its day or its month first: {self._date_order_hint}"
            )
        return not has_month_first


def _standardize_texts(column: pl.Series) -> pl.Series:
    """Return `column` with compact times as ISO 8601, zones as offsets, and stray numbers as null."""
    texts = column.filter(column.str.contains(_NONSTANDARD_PATTERN) & ~column.str.ends_with(" UTC")).unique()
    if texts.is_empty():
        return column
    standard_texts = _replace_zone_names(
        texts.str.replace(_COMPACT_PATTERN, "$1-$2-${3}T$4:$5:$6")
        .str.strip_suffix(":")
        .replace(LAST_SERIAL_DAY, "9999-12-31")
        .str.replace(r"(:\d\d.*?)\s*\([^)]*[a-z][^)]*\)$", "$1")  # JavaScript appends the zone's long name
        .str.replace(r"^(.*?) (\d{1,2}:\d\d.*) (\d{4})$", "$1 $3 $2")  # date(1) puts the year last
        .str.replace(r"(?i)\s*\(?(?:GMT|UTC)\s*([+-][\d:]+)\)?$", " $1")
    )
    is_grouped = texts.str.contains(_GROUPED_EPOCH_PATTERN)
    if is_grouped.any():
        standard_texts = texts.str.replace_all(r"\D", "").zip_with(is_grouped, standard_texts)
    is_small_number = standard_texts.str.contains(_SMALL_NUMBER_PATTERN)
    if is_small_number.any():
        has_dates = column.str.contains(r"\d[-/ :]|\d\.\d+\.").any()
        numbers = standard_texts.str.replace(",", ".").cast(pl.Float64, strict=False)
        is_serial = numbers.is_between(EPOCH_SERIAL_DAY, MAX_SERIAL_DAY).fill_null(False)
        serial_share = len(is_serial.arg_true()) / len(is_small_number.arg_true())
        if has_dates or serial_share > MIN_SERIAL_SHARE:  # otherwise they are epoch seconds
            serial_dates = _convert_serial_days(numbers.set(~is_serial, None)).cast(pl.Datetime("ms"))
            standard_texts = serial_dates.dt.to_string("%FT%TZ").zip_with(is_small_number, standard_texts)
    return column if standard_texts.equals(texts) else column.replace(texts, standard_texts)


def _replace_zone_names(texts: pl.Series) -> pl.Series:
    """Return `texts` with each trailing zone name as an offset. Raise `InvalidInputError` if unknown."""
    suffixes = texts.str.extract(_ZONE_PATTERN, 2).str.to_uppercase()
    zones = suffixes.set(suffixes.is_in(["AM", "PM", "UHR", "UTC", "GMT"]).fill_null(False), None)
    offsets = zones.replace_strict(ZONE_OFFSETS, default=None, return_dtype=pl.String)
    unknown_texts = texts.filter(zones.is_not_null() & offsets.is_null())
    if len(unknown_texts):
        raise InvalidInputError(
            f"the time zone of {unknown_texts.min()!r} is unknown or ambiguous: "
            "write it as an offset, such as +05:30"
        )
    texts_with_offsets = texts.str.extract(_ZONE_PATTERN, 1) + " " + offsets
    return texts_with_offsets.zip_with(offsets.is_not_null(), texts)


def _convert_serial_days(serial_days: pl.Series) -> pl.Series:
    """Return a spreadsheet's `serial_days` as epoch milliseconds, rounded to seconds."""
    return ((serial_days - EPOCH_SERIAL_DAY) * DAY_SECONDS).round().cast(pl.Int64) * 1000


def _parse_epochs_and_local_times(column: pl.Series, known_times: pl.Series) -> pl.Series:
    """Return epoch milliseconds for whole epoch numbers and for `YYYY-MM-DD hh:mm:ss`, in bulk.

    Nothing is parsed if `known_times`, the cells of `column` that are parsed already, are all of them.
    """
    if known_times.null_count() == column.null_count():
        return known_times.dt.epoch("ms")
    text = pl.first()
    epoch = pl.when(text.str.contains(r"^[0-9]{9,19}$")).then(text).cast(pl.Float64)
    large_units = pl.when(epoch < MIN_EPOCH_MS).then(1e3).when(epoch < MIN_EPOCH_US).then(1.0)
    unit_ms = large_units.when(epoch < MIN_EPOCH_NS).then(1e-3).otherwise(1e-6)
    is_local_time = text.str.contains(r"^[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9]{2}:[0-9]{2}:[0-5][0-9]$")
    local_time = pl.when(is_local_time).then(text).str.to_datetime("%F %T", strict=False, cache=False)
    timestamp = pl.coalesce((epoch * unit_ms).round().cast(pl.Int64), local_time.dt.epoch("ms"))
    return column.to_frame().lazy().select(timestamp).collect().to_series()


def _parse_other_timestamps(texts: pl.Series, detect_day_first: Callable[[pl.Series], bool]) -> pl.Series:
    """Return epoch milliseconds for `texts` in rarer notations: serial dates, ISO 8601 or free-form."""
    numbers = texts.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if not numbers.null_count() and numbers.is_between(EPOCH_SERIAL_DAY, MAX_SERIAL_DAY).all():
        return _convert_serial_days(numbers)
    iso_texts = texts.set(~texts.str.contains(r"^\d{4}|^[\d.]+$"), None)
    timestamps = pl.Series([text and _try_parse_timestamp(text) for text in iso_texts], dtype=pl.Int64)
    if not timestamps.null_count():
        return timestamps
    free_form_texts = texts.set(timestamps.is_not_null(), None)
    return timestamps.fill_null(_parse_free_form(free_form_texts, detect_day_first))


def _try_parse_timestamp(text: str) -> int | None:
    """Return epoch milliseconds for ISO 8601 or an epoch number, and None for any other `text`."""
    with suppress(ValueError):
        return parse_timestamp_ms(text)
    return None


def _parse_free_form(texts: pl.Series, detect_day_first: Callable[[pl.Series], bool]) -> pl.Series:
    """Return epoch milliseconds for `texts` such as `3 March 2024 9:05 pm`.

    Dates and times of day are parsed separately, because each has few distinct values.
    """
    dates = texts.str.extract(_DATE_AND_TIME_PATTERN, 1)
    times_of_day = texts.str.extract(_DATE_AND_TIME_PATTERN, 2).fill_null("0:00")
    distinct_dates = dates.drop_nulls().unique().sort()
    is_day_first = detect_day_first(distinct_dates)

    def parse_ms(text: str) -> int | None:
        is_year_first = bool(re.match(r"\d{4}", text))
        with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
            parsed = parser.parse(text, dayfirst=is_day_first and not is_year_first, default=EPOCH)
            return round(parsed.timestamp() * 1000)
        return None

    ms_by_date = {date: parse_ms(date) if _has_three_parts(date) else None for date in distinct_dates}
    ms_by_time = {time_of_day: parse_ms(time_of_day) for time_of_day in times_of_day.unique()}
    date_ms = dates.replace_strict(ms_by_date, default=None, return_dtype=pl.Int64)
    time_ms = times_of_day.replace_strict(ms_by_time, default=None, return_dtype=pl.Int64)
    return date_ms + time_ms


def _has_three_parts(date: str) -> bool:
    """Return whether `date` has at least three numbers or words, as a day, a month and a year need."""
    return len(re.findall(r"\d+|[^\W\d]+", date)) >= 3
