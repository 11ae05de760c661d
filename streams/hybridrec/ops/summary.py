"""The deployment's state in one word, for the dashboard's header.

The struct name is public, as an OpenAPI schema name.
"""

from typing import Literal

from msgspec import Struct

MAX_HEALTHY_BACKLOG = 5000  # unread records, or pending list updates
IDLE_AFTER_SECONDS = 3600

type State = Literal["failing", "starting", "empty", "catching_up", "untrained", "idle", "healthy"]


class Summary(Struct, kw_only=True):
    """`state` is `healthy` only while events are being counted and personal lists published.

    `last_event` is when a history last changed, and `training_since` when the training in progress started,
    both in epoch seconds. `training` is also true while the first or a requested one is about to start.
    """

    state: State
    problems: list[str]
    last_event: float | None = None
    training: bool = False
    training_since: float | None = None


def classify_state(*, event_count: int, backlog_size: int, has_model: bool, idle_seconds: float) -> State:
    """Return the state of a deployment that has no problem.

    Args:
        event_count: The events in all histories.
        backlog_size: The unread records or the pending list updates, whichever is more.
        idle_seconds: The time since a history last changed.
    """
    if backlog_size > MAX_HEALTHY_BACKLOG:
        return "catching_up"
    if not event_count:
        return "empty"
    if not has_model:
        return "untrained"
    return "idle" if idle_seconds > IDLE_AFTER_SECONDS else "healthy"
