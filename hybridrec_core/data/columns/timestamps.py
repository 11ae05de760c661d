"""Parsing one timestamp into epoch milliseconds. Importing this module loads no numerical library."""

import re
from datetime import UTC, datetime
from functools import lru_cache

DAY_MS = 86_400_000
# An epoch number's magnitude gives its unit.
MIN_EPOCH_MS = 10**11  # March 1973; a smaller number is seconds
MIN_EPOCH_US = 10**14
MIN_EPOCH_NS = 10**17
MAX_TIMESTAMP_MS = 253_402_300_799_999  # the end of the year 9999, which many systems use for "never"
_COMPACT_DATETIME = re.compile(r"(19|20|21)\d{12}")
_UTC_SUFFIX = re.compile(r"\s*(UTC|GMT)$")


@lru_cache(4096)
def parse_timestamp_ms(timestamp: str | float) -> int:
    """Return `timestamp` as epoch milliseconds, capped at MAX_TIMESTAMP_MS.

    Args:
        timestamp: ISO 8601, in UTC unless it has an offset, and perhaps followed by `UTC` or `GMT`; or an
            epoch number of seconds, milliseconds, microseconds or nanoseconds. Eight digits in a string are
            YYYYMMDD, and 14 digits that start with a year are YYYYMMDDhhmmss.

    Raises:
        ValueError: `timestamp` is malformed, or before 1970.
    """
    text = str(timestamp).strip()
    try:
        if _COMPACT_DATETIME.fullmatch(text):
            epoch_ms = _parse_iso_8601(f"{text[:8]}T{text[8:]}")
        elif isinstance(timestamp, str) and (len(text) == 8 or not text.replace(".", "", 1).isdigit()):
            epoch_ms = _parse_iso_8601(_UTC_SUFFIX.sub("", text))
        else:
            epoch_ms = _scale_epoch_number(float(timestamp))
        if 0 <= epoch_ms < 2 * MAX_TIMESTAMP_MS:
            return min(round(epoch_ms), MAX_TIMESTAMP_MS)
    except ValueError, OverflowError:
        pass
    raise ValueError(f"{text[:64]!r} is not a time since 1970, in ISO 8601 or as an epoch number")


def _parse_iso_8601(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() * 1000


def _scale_epoch_number(number: float) -> float:
    """Return the epoch `number` in milliseconds."""
    if number < MIN_EPOCH_MS:
        return number * 1e3
    if number < MIN_EPOCH_US:
        return number
    return number / 1e3 if number < MIN_EPOCH_NS else number / 1e6
