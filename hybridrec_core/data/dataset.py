"""The training dataset: a catalogue of items, and each user's history."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np
import numpy.typing as npt
lazy import polars as pl

from hybridrec_core.data.interactions import DEFAULT_NEUTRAL_RATING, DISMISSAL_INTEREST, Events, Histories
from hybridrec_core.errors import InvalidInputError
from hybridrec_core.numeric.arrays import Array, CsrMatrix, build_csr_matrix
lazy from hybridrec_core.data.columns.cells import is_missing
lazy from hybridrec_core.data.columns.events import parse_events
lazy from hybridrec_core.data.columns.ids import convert_ids
lazy from hybridrec_core.data.columns.times import DateOrder

type ColumnOrScalar = Iterable[object] | npt.ArrayLike | date


class Item(msgspec.Struct, frozen=True, gc=False):
    """One item's content. `tags` maps each tag, as it was spelled, to its vote count.

    Snapshots store a hash of its MessagePack encoding, so the fields are part of the stored format.
    """

    id: str
    tags: dict[str, float] = {}
    title: str = ""
    group: str = ""
    categories: tuple[str, ...] = ()
    features: tuple[float, ...] = ()

    @property
    def has_content(self) -> bool:
        """Whether any field other than `id` is set."""
        return bool(self.tags or self.title or self.group or self.categories or self.features)


@dataclass(frozen=True)
class Shop:
    """A dataset. In `histories`, a user is an index into `users` and an item a row of `items`."""

    users: Sequence[str]
    items: Sequence[Item]
    histories: Histories
    launch_times: Array | None = None  # float64, (items,), in the unit of event times; NaN if unknown
    return_only_ids: frozenset[str] = frozenset()  # of uncatalogued items with only returns or dismissals

    @classmethod
    def of(
        cls,
        users: Iterable[object],
        items: Iterable[object],
        *,
        times: ColumnOrScalar | None = None,
        quantities: ColumnOrScalar = 1,
        ratings: ColumnOrScalar = np.nan,
        interest: ColumnOrScalar = np.nan,
        dismissed: ColumnOrScalar = False,
        orders: Iterable[object] | None = None,
        catalogue: Iterable[Item] = (),
        neutral_rating: float = DEFAULT_NEUTRAL_RATING,
        launches: Mapping[Any, Any] = {},
        date_order: DateOrder | None = None,
    ) -> Self:
        """Build a dataset from columns with one value per event, by the rules of the file commands.

        A column is a pandas or Polars series, an array or any iterable, and is read by position. A scalar
        applies to every event. Rows without a user or an item are skipped, and their number is logged.

        Args:
            users: user ids of any type. They become text, and 17850.0 becomes "17850".
            items: item ids, likewise.
            times: dates, times, text or epoch numbers, which become epoch milliseconds; or smaller numbers
                in any unit. A missing time is the latest. By default the events are in time order.
            quantities: negative for a return; 1 if missing.
            ratings: missing or 0 if unrated.
            interest: the weight of a non-purchase event such as a view; missing for a purchase or a return.
            dismissed: true for an event that keeps its item out of every list of its user.
            orders: order numbers. The lines of one order with the same item are one purchase.
            catalogue: item content. It may include items that have no events.
            neutral_rating: a rating above it is a like, and any other a dislike.
            launches: by item id, when it went on sale, in the notation of `times`.
            date_order: whether the day or the month comes first in text such as 01/02/2026.

        Raises:
            InvalidInputError: The columns differ in length, or one is unreadable or ambiguous.
        """
        values = {
            "times": times,
            "quantities": quantities,
            "ratings": ratings,
            "interest": interest,
            "dismissed": dismissed,
            "orders": orders,
        }
        frame, launch_times = parse_events(users, items, values, launches, date_order)
        catalogue = _normalize_items(list(catalogue))
        shop = cls.from_parsed_columns(
            frame["users"].to_list(),
            frame["items"].to_list(),
            times=frame["times"].to_numpy(),
            quantities=frame["quantities"].to_numpy(),
            ratings=frame["ratings"].to_numpy(),
            interest=frame["interest"].to_numpy(),
            catalogue=catalogue,
            neutral_rating=neutral_rating,
            launches=launch_times,
        )
        is_return = (frame["quantities"] < 0) & frame["interest"].is_null()
        is_dismissal = frame["interest"].eq_missing(DISMISSAL_INTEREST)
        return_only_ids = find_return_only_ids(frame["items"], (is_return | is_dismissal).to_numpy())
        return replace(shop, return_only_ids=return_only_ids.difference(item.id for item in catalogue))

    @classmethod
    def from_parsed_columns(
        cls,
        users: Iterable[str],
        items: Iterable[str],
        *,
        times: npt.ArrayLike | None = None,
        quantities: npt.ArrayLike = 1,
        ratings: npt.ArrayLike = np.nan,
        interest: npt.ArrayLike = np.nan,
        catalogue: Iterable[Item] = (),
        neutral_rating: float = DEFAULT_NEUTRAL_RATING,
        launches: Mapping[str, float] = {},
    ) -> Self:
        """Build a dataset as `of` does, but take every id and number as it is. It does not import Polars."""
        items_by_id = {item.id: item for item in catalogue}
        user_ids, user_indices = _factorize_ids(users, extra_ids=())
        item_ids, item_rows = _factorize_ids(items, extra_ids=items_by_id)
        if times is None:
            times = np.arange(len(user_indices))
        columns = [np.asarray(column).astype(np.float64) for column in (times, quantities, ratings, interest)]
        event_items, event_times, event_quantities, event_ratings, event_interest = np.broadcast_arrays(
            item_rows, *columns
        )
        events = Events(
            user_count=len(user_ids),
            users=user_indices,
            items=event_items,
            times=event_times,
            quantities=event_quantities,
            ratings=event_ratings,
            interest=event_interest,
            neutral_rating=neutral_rating,
        )
        all_items = [items_by_id.get(item_id) or Item(item_id) for item_id in item_ids]
        launch_times = np.array([launches.get(item_id, np.nan) for item_id in item_ids], np.float64)
        return cls(user_ids, all_items, events.to_histories(), launch_times)

    def filter_events(self, mask: Array) -> Shop:
        """Return the same users and items with only the events where the boolean `mask` is true."""
        return replace(self, histories=self.histories.filter_events(mask))

    @cached_property
    def positive_histories(self) -> Histories:
        """The histories with only the events of positive weight."""
        is_positive = self.histories.weights > 0
        return self.histories if is_positive.all() else self.histories.filter_events(is_positive)

    def find_first_event_times(self) -> Array:
        """Return the time of each item's first event of positive weight; inf if it has none."""
        histories = self.positive_histories
        first_times = np.full(len(self.items), np.inf)
        np.minimum.at(first_times, histories.items, histories.times)
        return first_times

    def build_interaction_matrix(self, values: Array) -> CsrMatrix:
        """Sum `values`, one for each event of `positive_histories`, into a (users, items) matrix."""
        histories = self.positive_histories
        return build_csr_matrix(histories.users, histories.items, values, (len(histories), len(self.items)))

    def build_count_matrix(self) -> CsrMatrix:
        """Return the number of positive events as a (users, items) matrix."""
        return self.build_interaction_matrix(np.ones(len(self.positive_histories.items)))

    def build_weight_matrix(self) -> CsrMatrix:
        """Return the total event weight as a (users, items) matrix."""
        return self.build_interaction_matrix(self.positive_histories.weights)

    @cached_property
    def purchase_matrix(self) -> CsrMatrix:
        """(users, items): the total weight capped at 1, so 1 for a purchase and less for mere interest."""
        matrix = self.build_weight_matrix()
        np.minimum(matrix.data, 1, out=matrix.data)
        return matrix

    def release_caches(self) -> None:
        """Free the cached arrays that have an element for each event. They are rebuilt when next read."""
        vars(self).pop("purchase_matrix", None)
        vars(self).pop("positive_histories", None)
        vars(self.histories).pop("users", None)

    @cached_property
    def buyer_counts(self) -> Array:
        """float32, (items,): the column sums of `purchase_matrix`."""
        return np.asarray(self.purchase_matrix.sum(axis=0), np.float32)


def find_return_only_ids(item_ids: pl.Series, is_return: Array) -> frozenset[str]:
    """Return the ids whose every event is a return, such as that of a postage refund. No list holds them."""
    return frozenset(item_ids.filter(is_return).unique()).difference(item_ids.filter(~is_return).unique())


def _normalize_items(items: Sequence[Item]) -> list[Item]:
    """Return `items`, whose fields may be cells of a data frame, with the types that `Item` declares."""
    if invalid_items := [item for item in items if not isinstance(item, Item)]:
        raise InvalidInputError(f"catalogue must hold Item objects, but has {invalid_items[0]!r}")
    item_ids = convert_ids("catalogue", [item.id for item in items])
    groups = convert_ids("group", [item.group for item in items], null_words=())
    return [
        Item(
            id=item_id,
            tags=item.tags if isinstance(item.tags, dict) else dict.fromkeys(_list_texts(item.tags), 1.0),
            title="" if is_missing(item.title) else str(item.title),
            group=group or "",
            categories=tuple(_list_texts(item.categories)),
            features=tuple(map(float, _list_values(item.features))),
        )
        for item, item_id, group in zip(items, item_ids, groups, strict=True)
        if item_id is not None
    ]


def check_shop(value: object, parameter_name: str = "shop") -> None:
    """Raise `InvalidInputError` unless `value`, the argument for `parameter_name`, is a `Shop`."""
    if not isinstance(value, Shop):
        raise InvalidInputError(
            f"{parameter_name} must be a Shop, not {type(value).__name__}: "
            "build one from columns with Shop.of(users, items)"
        )


def _list_values(cell: object) -> list[Any]:
    """Return the elements of a list `cell`; a scalar is one element, and a missing value is none."""
    if isinstance(cell, Iterable) and not isinstance(cell, str):
        return list(cell)
    return [] if is_missing(cell) else [cell]


def _list_texts(cell: object) -> list[str]:
    """Return the elements of `_list_values` that are not missing, as text."""
    return [str(value) for value in _list_values(cell) if not is_missing(value)]


def _factorize_ids(column: Iterable[str], extra_ids: Iterable[str]) -> tuple[list[str], Array]:
    """Return the sorted distinct ids of `column` and `extra_ids`, and the index of each value of `column`."""
    values = list(column)
    ids = sorted({*values, *extra_ids})
    index_by_id = {id: index for index, id in enumerate(ids)}
    return ids, np.fromiter(map(index_by_id.__getitem__, values), np.int32, len(values))
