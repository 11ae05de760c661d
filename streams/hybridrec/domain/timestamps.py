"""Encoding epoch milliseconds so that they cannot be misread, and the end of a day."""

from datetime import UTC, datetime, timedelta

from hybridrec_core.data.columns.timestamps import DAY_MS, MAX_TIMESTAMP_MS, MIN_EPOCH_MS

MAX_PLAIN_EPOCH_MS = 10**13  # the year 2286; a number of 14 digits may be YYYYMMDDhhmmss
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def encode_timestamp(epoch_ms: int) -> int | str:
    """Return the JSON value that `parse_timestamp_ms` reads as `epoch_ms`: itself, or else ISO 8601."""
    if MIN_EPOCH_MS <= epoch_ms < MAX_PLAIN_EPOCH_MS:
        return epoch_ms
    moment = _EPOCH + timedelta(milliseconds=min(epoch_ms, MAX_TIMESTAMP_MS))
    return moment.isoformat(timespec="milliseconds")


def extend_date_to_end_of_day(epoch_ms: int) -> int:
    """Return the last millisecond of the day if `epoch_ms` is a bare date (midnight UTC), else itself."""
    return epoch_ms if epoch_ms % DAY_MS else epoch_ms + DAY_MS - 1
