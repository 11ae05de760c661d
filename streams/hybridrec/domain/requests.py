"""HTTP request types and their limits. The class names are public, as OpenAPI schema names."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from hybridrec.domain.events import Id, Text
from hybridrec.settings import MAX_TOP

MAX_RULE_COUNT = 10  # of boosts, and of promotions
MAX_PROMOTED_SLOTS = 10
MAX_TRENDING_HOURS = 720
DEFAULT_TRENDING_HOURS = 24

type Top = Annotated[int, Meta(ge=1, le=MAX_TOP)]
type Ids = Annotated[list[Id], Meta(max_length=1000)]
type Hours = Annotated[float, Meta(gt=0, le=MAX_TRENDING_HOURS)]
type FilterDocument = dict[str, Any]  # filters.py has the language


class Size(Struct, kw_only=True, forbid_unknown_fields=True):
    """A request for the `top` best results."""

    top: Top | None = None


class Boost(Struct, forbid_unknown_fields=True):
    """Multiplies the scores of the items that match `filter` by `factor`."""

    filter: FilterDocument
    factor: Annotated[float, Meta(ge=0, le=1e6)]


class Promotion(Struct, forbid_unknown_fields=True):
    """Reserves `slots` of each ten positions for the best items that match `filter`."""

    filter: FilterDocument
    slots: Annotated[int, Meta(ge=0, le=MAX_PROMOTED_SLOTS)]


class Filter(Size, kw_only=True):
    """The filters and rules of a list of items. A field that is left out comes from the scenario."""

    offset: Annotated[int, Meta(ge=0, lt=MAX_TOP)] | None = None
    candidates: Ids | None = None
    tags: Annotated[list[Id], Meta(max_length=20)] | None = None
    filter: FilterDocument | None = None
    category: Annotated[list[Id], Meta(max_length=100)] = []
    exclude: Ids = []
    repeats: bool | None = None
    repeat_after_days: Annotated[float, Meta(gt=0, le=36_500)] | None = None
    unseen: bool | None = None
    boosts: Annotated[list[Boost], Meta(max_length=MAX_RULE_COUNT)] | None = None
    promotions: Annotated[list[Promotion], Meta(max_length=MAX_RULE_COUNT)] | None = None
    per_group: Top | None = None
    diversity: Annotated[float, Meta(ge=0, le=1)] | None = None
    explain: bool = False
    scenario: Text | None = None
    experiment: Text | None = None

    def __post_init__(self) -> None:
        if sum(promotion.slots for promotion in self.promotions or ()) > MAX_PROMOTED_SLOTS:
            raise ValueError(f"the `slots` of `promotions` add up to over {MAX_PROMOTED_SLOTS}")

    def list_filters(self) -> list[FilterDocument]:
        """Return `filter`, if there is one, and those of the boosts and the promotions."""
        rules: list[Boost | Promotion] = [*(self.boosts or ()), *(self.promotions or ())]
        return [rule.filter for rule in rules] + ([self.filter] if self.filter else [])


class ListQuery(Filter, kw_only=True):
    """A request for a list of items. If it has a `user`, the list omits what they must not be shown."""

    user: Id | None = None


class TrendingQuery(ListQuery, kw_only=True):
    """A request for the items with the most buyers in the last `hours`."""

    hours: Hours | None = None


class Ask(ListQuery, kw_only=True):
    """A recommendation request for a basket of `items`, a `user`, or both.

    `tastes` has a multiplier for each taste of the version `model`: 1 leaves it unchanged, and 0 disables it.
    """

    items: Ids = []
    model: int | None = None
    tastes: dict[str, Annotated[float, Meta(ge=0, le=100)]] = {}


class Campaign(Size, kw_only=True):
    """A request for the audiences of several `items`, of `top` users each.

    Each user is assigned to their best item. If `users` is given, only those are candidates.
    """

    items: Annotated[list[Id], Meta(min_length=1, max_length=200)]
    users: Annotated[list[Id], Meta(max_length=200_000)] | None = None
