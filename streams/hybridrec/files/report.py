"""What reading a file used, ignored and skipped."""

import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hybridrec.runtime.logs import logger

MAX_LISTED_VALUES = 10
MAX_QUOTED_CHARACTERS = 60


@dataclass
class ReadReport:
    """The report on the file at `path`.

    Attributes:
        columns: The columns that each field was read from.
        row_counts: The number of rows taken as each event type.
        skipped_counts: The number of rows left out, by cause.
        dropped_counts: The number of cells left out of rows that were taken, by cause.
        notes: The other decisions that the user should know of.
        warnings: Those that may leave out or misstate values.
    """

    path: Path
    columns: dict[str, list[str]] = field(default_factory=dict)
    ignored_columns: list[str] = field(default_factory=list)
    row_counts: Counter[str] = field(default_factory=Counter)
    skipped_counts: Counter[str] = field(default_factory=Counter)
    dropped_counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def log_summary(self) -> None:
        """Write the report to the log, which is on standard error."""
        assignments = (f"{name}={'+'.join(map(repr, columns))}" for name, columns in self.columns.items())
        logger.info("%s: columns: %s", self.path, ", ".join(assignments))
        ignored_columns = ", ".join(map(repr, self.ignored_columns))
        logger.info("%s: ignored columns: %s", self.path, ignored_columns or "none")
        for note in self.notes:
            logger.info("%s: %s", self.path, note)
        for warning in self.warnings:
            logger.warning("%s: %s", self.path, warning)
        row_counts = (f"{count:,} {name}" for name, count in self.row_counts.most_common())
        logger.info("%s: rows: %s", self.path, ", ".join(row_counts) or "none")
        for template, counts in (
            ("%s: skipped %s rows: %s", self.skipped_counts),
            ("%s: dropped %s cells, and kept their rows: %s", self.dropped_counts),
        ):
            if counts:
                logger.warning(template, self.path, f"{counts.total():,}", format_causes(counts))


def format_causes(counts: Counter[str]) -> str:
    """Return the most common causes in `counts`, each with its count."""
    return "; ".join(f"{count:,} with {cause}" for cause, count in counts.most_common(MAX_LISTED_VALUES))


def format_ignore_flag(name: str) -> str:
    """Return the flag that ignores the status column `name` and no other: a filter that every row passes."""
    return format_flag("--where", f"{name}=*,null")


def format_values(values: Iterable[str], max_count: int = MAX_LISTED_VALUES) -> str:
    """Return the first `max_count` of `values`, each truncated and quoted, for a message."""
    texts = [repr(value[:MAX_QUOTED_CHARACTERS]) for value in values]
    return ", ".join(texts[:max_count]) + (", ..." if len(texts) > max_count else "")


def format_flag(flag: str, argument: str) -> str:
    """Return `flag` and its `argument` as they are typed in a shell, on one line."""
    return f"{flag} {shlex.quote(''.join(filter(str.isprintable, argument)))}"
