"""Logging: one line for each entry, as text or JSON, with repeated warnings rate-limited."""

import json
import logging
import time
from datetime import UTC, datetime
from typing import override

logger = logging.getLogger("hybridrec")
WARNING_REPEAT_INTERVAL_SECONDS = 60
HANDLED_ERROR_MODULES = ("aiokafka.errors", "aiohttp.http_exceptions", "aiohttp.web_protocol")
_warning_times: dict[str, float] = {}


def configure_logging(*, as_json: bool) -> None:
    """Send the process's log to standard error, as JSON objects if `as_json`, and silence library noise."""
    handler = logging.StreamHandler()
    text_formatter = logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else text_formatter)
    handler.addFilter(_should_log)
    logging.basicConfig(handlers=[handler], level=logging.ERROR)
    logging.captureWarnings(True)
    logger.setLevel(logging.INFO)
    for name in ("hybridrec.worker", "hybridrec.runtime"):  # Faust logs each start and stop under these
        logging.getLogger(name).setLevel(logging.ERROR)
    for library in ("aiokafka", "distributed", "redis"):  # their failures are reported once, as a Problem
        logging.getLogger(library).setLevel(logging.CRITICAL)


def warn_rate_limited(message: str, *, with_traceback: bool = False) -> None:
    """Log `message` as a warning, unless it was logged within WARNING_REPEAT_INTERVAL_SECONDS."""
    now = time.monotonic()
    for old_message, logged_at in list(_warning_times.items()):
        if now - logged_at > WARNING_REPEAT_INTERVAL_SECONDS:
            del _warning_times[old_message]
    if message not in _warning_times:
        _warning_times[message] = now
        logger.warning("%s", message, exc_info=with_traceback)


def _should_log(record: logging.LogRecord) -> bool:
    """Return False for a library's report of a malformed HTTP request or of a handled Kafka error."""
    error_type = record.exc_info[0] if record.exc_info else None
    error_module = error_type.__module__ if error_type else ""
    return record.name == logger.name or error_module not in HANDLED_ERROR_MODULES


class _JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": timestamp, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(entry)
