"""The keyword arguments of the clients' methods, for type checkers and editors. The worker validates them."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, TypedDict

type Id = str | int
type Time = datetime | str | float  # ISO 8601, or an epoch number
type ItemFilter = Mapping[str, Any]  # such as {"price": {"$lt": 20}}


class EventFields(TypedDict, total=False):
    """The optional fields of every event on the purchases topic."""

    timestamp: Time | None
    id: Id | None


class PurchaseFields(EventFields, total=False):
    """The optional fields of a purchase, or of an event of another `type`."""

    quantity: float | None
    rating: float | None
    price: float | Decimal | None
    type: str | None
    alternate_id: Id | None


class TagFields(TypedDict, total=False):
    """The optional fields of a vote for tags."""

    id: Id | None
    user: Id | None
    remove: bool | None


class ItemFields(TypedDict, total=False):
    """An item's catalogue fields. None clears one."""

    title: str | None
    group: Id | None
    parent: Id | None
    categories: Collection[Id] | None
    tags: Collection[Id] | None
    features: Collection[float] | None
    price: float | Decimal | None
    attributes: Mapping[str, str | float | bool | Collection[Id] | None] | None
    available: bool | None
    launches: Time | None
    expires: Time | None
    deleted: bool | None
    timestamp: Time | None


class Boost(TypedDict):
    """Multiplies the scores of the items that match `filter` by `factor`."""

    filter: ItemFilter
    factor: float


class Promotion(TypedDict):
    """Reserves `slots` in each ten positions for the best items that match `filter`."""

    filter: ItemFilter
    slots: int


class ListOptions(TypedDict, total=False):
    """The request fields of every route that returns items, apart from `top`."""

    category: Collection[Id]
    exclude: Collection[Id]
    repeats: bool | None
    unseen: bool | None
    per_group: int | None
    explain: bool
    offset: int | None
    filter: ItemFilter | None
    candidates: Collection[Id] | None
    tags: Collection[Id] | None
    boosts: Sequence[Boost] | None
    promotions: Sequence[Promotion] | None
    diversity: float | None
    repeat_after_days: float | None
    scenario: str | None
    experiment: str | None


class ListFields(ListOptions, total=False):
    """The request fields of every route that returns items."""

    top: int | None


class SurfaceOptions(ListOptions, total=False):
    """The request fields of a route that is not about one user, apart from `top`."""

    user: Id | None


class RecommendFields(ListFields, total=False):
    """The fields of POST /v1/recommendations, apart from `user`."""

    items: Collection[Id]
    model: int | None
    tastes: Mapping[str, float]
