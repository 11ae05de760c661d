"""Parsing of columns of dates and times, with the options of the command line."""

import polars as pl

from hybridrec.files.options import ReadOptions
from hybridrec_core.data.columns.times import TimeColumnParser

TIME_OF_DAY_PATTERN = r"^\d{1,2}:\d\d"


class TimestampParser(TimeColumnParser):
    """Parses times by `options.date_order`, and names its flag when a date is ambiguous."""

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options.date_order, "say --date-order dmy or --date-order mdy")


def append_time_of_day(dates: pl.Series, times_of_day: pl.Series) -> pl.Series:
    """Return `dates` with the time of day appended to each that has none."""
    date_and_time = pl.concat_str(dates, times_of_day.alias("time of day"), separator=" ", ignore_nulls=True)
    return pl.select(pl.when(dates.str.contains(":")).then(dates).otherwise(date_and_time)).to_series()
