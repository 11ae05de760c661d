"""What a participant of an experiment has bought and paid since their enrollment."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np

from hybridrec.domain.semantics import RATING_CODE, RETURN_CODE
from hybridrec.store.records import RECORD_DTYPE, RecordColumns, unpack_entries, unpack_records
from hybridrec.store.revenue import REVENUE_DTYPE, Ledger
from hybridrec_core.numeric.arrays import Array

type ProductLookup = Callable[[int], Hashable]  # maps the keys of a product's items to one value


@dataclass
class _Line:
    """A purchase or a return of one user."""

    item_key: int
    order_hash: int  # of its `id`; 0 for none
    time_ms: int
    is_return: bool
    is_counted: bool  # whether it is since the user's start
    quantity: float  # for a purchase, what is not yet returned
    price: float | None


def compute_outcomes(
    ledgers: Sequence[Ledger], start_times_ms: Array, get_product: ProductLookup
) -> tuple[Array, Array]:
    """Return the number of purchases and the net revenue of each of `ledgers`, from its start time on."""
    events = unpack_records([ledger.history for ledger in ledgers])
    is_counted = _is_since_start(events, start_times_ms) & (events.amounts > 0)
    purchase_counts = np.bincount(
        events.users[is_counted & (events.type_codes <= RATING_CODE)], minlength=len(ledgers)
    )

    packed_revenue = [ledger.revenue for ledger in ledgers]
    entries = unpack_entries(packed_revenue, REVENUE_DTYPE)
    values = np.frombuffer(b"".join(packed_revenue), REVENUE_DTYPE)["value"].astype(np.float64)
    is_payment = _is_since_start(entries, start_times_ms) & (entries.type_codes <= RATING_CODE)
    revenues = np.bincount(entries.users[is_payment], values[is_payment], len(ledgers)).astype(np.float64)

    for user in np.unique(events.users[is_counted & (events.type_codes == RETURN_CODE)]).tolist():
        lines_by_product = defaultdict(list)
        for line in _iter_lines(ledgers[user], start_times_ms[user]):
            lines_by_product[get_product(line.item_key)].append(line)
        revenues[user] -= sum(map(_compute_refund, lines_by_product.values()))
    return purchase_counts, revenues.clip(0)


def _is_since_start(records: RecordColumns, start_times_ms: Array) -> Array:
    """Return whether each record is not before its user's start. A whole second counts as its end."""
    times_ms = records.times_ms.astype(np.int64)
    return np.asarray(np.where(times_ms % 1000, times_ms, times_ms + 999) >= start_times_ms[records.users])


def _iter_lines(ledger: Ledger, start_time_ms: float) -> Iterator[_Line]:
    """Iterate over the purchases and returns in `ledger`: those with a price, and then the others."""
    priced_counts: Counter[tuple[int, int, int, bool]] = Counter()
    for packed, dtype in ((ledger.revenue, REVENUE_DTYPE), (ledger.history, RECORD_DTYPE)):
        records = np.frombuffer(packed, dtype)
        columns = unpack_entries([packed], dtype)
        is_counted = _is_since_start(columns, np.array([start_time_ms]))
        quantities = np.where(columns.type_codes == RATING_CODE, 1, columns.amounts)
        for index in np.flatnonzero((columns.type_codes <= RETURN_CODE) & (quantities > 0)).tolist():
            quantity = float(quantities[index])
            line = _Line(
                item_key=int(columns.item_keys[index]),
                order_hash=int(records["idempotency_hash"][index]),
                time_ms=int(columns.times_ms[index]),
                is_return=bool(columns.type_codes[index] == RETURN_CODE),
                is_counted=bool(is_counted[index]),
                quantity=quantity,
                price=float(records["value"][index]) / quantity if dtype is REVENUE_DTYPE else None,
            )
            # A rating may have moved the time of an event that has an id.
            identity = (
                line.item_key,
                line.order_hash,
                0 if line.order_hash else line.time_ms,
                line.is_return,
            )
            priced_counts[identity] += -1 if line.price is None else 1
            if line.price is not None or priced_counts[identity] < 0:
                yield line


def _compute_refund(lines: list[_Line]) -> float:
    """Return what the returns among one user's `lines` of one product take from their counted revenue.

    A return takes back earlier purchases: those with its `id` first, then those of its price, then those of
    its variant, and of equals the latest. It is refunded at its price, but at most at theirs.
    """
    refund = 0.0
    for returned in sorted((line for line in lines if line.is_return), key=attrgetter("time_ms")):
        purchases = [line for line in lines if not line.is_return and line.time_ms <= returned.time_ms]
        for purchase in sorted(purchases, key=partial(_rate_match, returned), reverse=True):
            quantity = min(returned.quantity, purchase.quantity)
            returned.quantity -= quantity
            purchase.quantity -= quantity
            if purchase.is_counted and purchase.price is not None:
                refund += quantity * min(
                    purchase.price, math.inf if returned.price is None else returned.price
                )
    return refund


def _rate_match(returned: _Line, purchase: _Line) -> tuple[bool, bool, bool, int]:
    """Return a key that is higher the likelier it is that `returned` takes back `purchase`."""
    return (
        returned.order_hash == purchase.order_hash != 0,
        returned.price is not None and math.isclose(returned.price, purchase.price or 0, rel_tol=1e-4),
        returned.item_key == purchase.item_key,
        purchase.time_ms,
    )
