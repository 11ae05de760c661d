"""Changes to the rows of a database table. A row's latest change says which events the row stands for."""

from dataclasses import dataclass, field
from typing import Literal

from hybridrec.domain.events import Event, InvalidEventError

type Operation = Literal["create", "update", "delete", "truncate"]


@dataclass(frozen=True, kw_only=True)
class RowChange:
    """One row's new state, or the truncation of its table.

    Attributes:
        topic: The table's topic. With `partition` and `offset`, it locates the change's record.
        operation: A row read in a snapshot is an `update`.
        row_key: A canonical form of the primary key, whose hash is stored. Empty for a truncation.
        capture_time_us: When the connector read the change, which orders changes across partitions; or 0.
        event_time_ms: The time of the row's purchases.
        events: What the row stands for after the change; none if it is deleted, or `where` excludes it.
        deleted_item: The item that a deleted row's key names, in a table of items.
        is_partial: The update left out a large column, so the row may have attributes that `events` lack.
    """

    topic: str
    partition: int
    offset: int
    operation: Operation
    row_key: bytes = b""
    capture_time_us: int = 0
    event_time_ms: int = 0
    events: list[Event] = field(default_factory=list)
    deleted_item: str | None = None
    is_partial: bool = False


class InvalidRowError(InvalidEventError):
    """A row that cannot be mapped. Its `row_changes` still apply: they retract the row's earlier events."""

    def __init__(self, cause: InvalidEventError, row_changes: list[RowChange]) -> None:
        super().__init__(cause.code, str(cause))
        self.row_changes = row_changes
