"""What a purchase event means, column-wise, for ingest and for files alike. The codes are a stored format."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hybridrec_core.data.interactions import DISMISSAL_INTEREST
from hybridrec_core.numeric.arrays import Array

PURCHASE_CODE = 0
RATING_CODE = 1  # a purchase with a rating
RETURN_CODE = 2
FIRST_CUSTOM_CODE = 3  # of the types in the `weights` setting
DISMISSAL_CODE = 255
ERASURE_CODE = -1  # negative codes are never stored
MERGE_CODE = -2
TYPE_CODE_COUNT = 256
type TypeCodes = Mapping[str | None, int]  # by event type
BUILTIN_TYPE_CODES: TypeCodes = {
    None: PURCHASE_CODE,
    "purchase": PURCHASE_CODE,
    "return": RETURN_CODE,
    "forget": ERASURE_CODE,
    "dismiss": DISMISSAL_CODE,
    "merge": MERGE_CODE,
}


class EventValues(NamedTuple):
    """The columns of the core's `Events` that follow from an event's code and amount."""

    quantities: Array
    ratings: Array
    interest: Array


def classify_events(type_codes: Array, quantities: Array, ratings: Array) -> tuple[Array, Array]:
    """Return each event's final code and its amount, which is a rating or else an unsigned quantity.

    A purchase of a negative quantity is a return. A rating counts only on a purchase, and 0 is no rating.
    `quantities` and `ratings` are NaN where the event has none.
    """
    codes = np.where((type_codes == PURCHASE_CODE) & (quantities < 0), RETURN_CODE, type_codes)
    is_rating = (codes == PURCHASE_CODE) & ~np.isnan(ratings) & (ratings != 0)
    codes[is_rating] = RATING_CODE
    # An amount has no sign, so a negative rating becomes the least positive one.
    amounts = np.where(is_rating, ratings.clip(1e-6), np.abs(np.nan_to_num(quantities, nan=1)))
    return codes, amounts


def build_interest_table(type_codes: TypeCodes, weights: Mapping[str, float]) -> Array:
    """Return the interest of each code, as in the core's `Events`; 0 for a type not in `weights`."""
    interest_by_code = np.zeros(TYPE_CODE_COUNT, np.float32)
    interest_by_code[:FIRST_CUSTOM_CODE] = np.nan
    interest_by_code[DISMISSAL_CODE] = DISMISSAL_INTEREST
    for name, weight in weights.items():
        interest_by_code[type_codes[name]] = weight
    return interest_by_code


def expand_amounts(codes: Array, amounts: Array, interest_by_code: Array) -> EventValues:
    """Return the quantity, rating and interest of events, from the results of `classify_events`."""
    is_rating = codes == RATING_CODE
    signed_amounts = np.where(codes == RETURN_CODE, -amounts, amounts)
    return EventValues(
        quantities=np.where(is_rating, 1, signed_amounts),
        ratings=np.where(is_rating & (amounts > 0), amounts, np.nan),
        interest=interest_by_code[codes],
    )
