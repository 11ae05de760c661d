"""Output records and HTTP response types. The class names are public, as OpenAPI schema names."""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct, field

AudienceSource = Literal["content", "popular"]
ListSource = Literal["personal", "popular", "trending", "newest", "external"]


def get_current_time() -> datetime:
    """Return the current time in UTC."""
    return datetime.now(UTC)


def round_score(score: float) -> float:
    """Return `score` rounded to five significant digits."""
    return float(f"{score:.5g}")


class ScoredUser(Struct, gc=False):
    user: str
    score: float


class TagRelevance(Struct):
    """A `relevance` below 0.5 marks the tag as irrelevant; a tag unknown to the model has 0.5."""

    tag: str
    relevance: float


class Cause(Struct):
    """An item in the user's history, and the decrease in the log score when it is left out."""

    item: str
    effect: float


class TagCause(Struct):
    """One of the item's tags, and the decrease in the log score when it is left out."""

    tag: str
    effect: float


class Reasons(Struct):
    """The purchases and tags that contribute most to an item's score."""

    purchases: list[Cause]
    tags: list[TagCause]


class ScoredItem(Struct, gc=False, omit_defaults=True):
    """`promoted` marks an item that a promotion or exploration placed."""

    item: str
    score: float
    reasons: Reasons | None = None
    promoted: bool = False


class Recommendations(Struct, omit_defaults=True):
    """One user's top-N list, by descending score. Scores are comparable only within one list.

    `arm` is the user's arm in the request's experiment. An `external` arm gets no items.
    """

    user: str | None
    items: list[ScoredItem]
    source: ListSource
    model: int
    timestamp: datetime = field(default_factory=get_current_time)
    arm: str | None = None


class ColdStart(Struct):
    """The likely buyers, similar items and tag relevances of an item with few or no buyers."""

    item: str
    users: list[ScoredUser]
    similar: list[ScoredItem]
    tags: list[TagRelevance]
    model: int
    timestamp: datetime = field(default_factory=get_current_time)
    source: AudienceSource = "content"


class Quality(Struct):
    """NDCG@10 of the new and the current model, on a holdout of purchases by `users` users."""

    users: int
    ndcg: float
    current_ndcg: float


class ModelRecord(Struct):
    """The result of one training run. If it was not `published`, `model` is the version that stays in use."""

    model: int
    purchases: int
    users: int
    items: int
    bytes: int
    seconds: float
    kind: str
    refresh: bool
    ndcg: float | None  # this training's own, on held-out purchases; None if it had too few
    curve: list[float] = []  # the topic model's log-likelihood per event, over the training iterations
    quality: Quality | None = None
    published: bool = True
    reason: str | None = None
    timestamp: datetime = field(default_factory=get_current_time)


class Models(Struct):
    """`kept` are the models that can be pinned, and `trainings` the latest 100 training runs."""

    in_use: int
    pinned: bool
    training_asked: bool
    kept: list[ModelRecord]
    trainings: list[ModelRecord]


class RecordHeader(Struct):
    """One header of a Kafka record."""

    name: str
    value_base64: bytes | None


class DeadLetter(Struct):
    """An input record that was rejected or, if `partial`, counted without an invalid optional field.

    `truncated` is true if its value or its key was cut to the size limit.
    """

    topic: str
    partition: int
    offset: int
    code: str
    error: str
    value_base64: bytes
    truncated: bool
    kind: str  # the input kind that it was decoded as
    received: int  # its Kafka timestamp, in epoch milliseconds
    partial: bool = False
    key_base64: bytes | None = None
    headers: list[RecordHeader] = []
    tombstone: bool = False  # whether its value was null


class Status(Struct):
    """Counts of ingested events and distinct ids, the consumer lag in records, and the model version.

    `pending_lists` and `pending_cold_starts` are about how many records remain to be checked, and to be
    republished if they have changed. `problems` names each failing agent, missing role and stalled topic.
    """

    purchases: int
    tags: int
    users: int
    items: int
    dead_letters: int
    lag: int
    model: int
    pending_lists: int = 0
    pending_cold_starts: int = 0
    problems: list[str] = []


class Taste(Struct):
    """A latent topic: its `share` of a user's purchases, and its most typical items and tags."""

    number: int
    share: float
    items: list[str]
    tags: list[str]


class User(Struct):
    """A user's purchase count for each item, and their tastes."""

    user: str
    purchases: dict[str, int]
    tastes: list[Taste]
    model: int


class Similar(Struct, omit_defaults=True):
    """Items that are related to one item, by descending score. `arm` is as in a user's list."""

    items: list[ScoredItem]
    arm: str | None = None


class Audience(Struct):
    """`source` is `popular` if nothing that the model knows describes the item."""

    users: list[ScoredUser]
    source: AudienceSource = "content"


class Accepted(Struct, omit_defaults=True):
    """The number of events that Kafka has acknowledged, and `warnings` about their ignored fields."""

    accepted: int
    warnings: list[str] = []


class Health(Struct):
    status: str


class Refusal(Struct):
    """An error response."""

    error: str
