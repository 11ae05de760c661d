"""Finds a purchases file's time, quantity and rating among the columns that have no known name."""

import time

import polars as pl

from hybridrec.errors import Problem
from hybridrec.files.names import build_word_set, split_name
from hybridrec.files.reader import MIN_EVIDENCE_COUNT, SAMPLE_ROW_COUNT, FieldReader
from hybridrec.files.report import format_flag, format_values
from hybridrec.settings import Settings

MIN_MATCHING_SHARE = 0.8  # of a column's values, for it to look like times
MIN_PLAUSIBLE_EPOCH_SECONDS = 631_152_000  # 1990
MAX_FUTURE_SECONDS = 5 * 365 * 86_400
MAX_DEFAULT_RATING = 5
MAX_COMMON_RATING = 10
MAX_OUTLIER_SHARE = 0.01  # of the ratings, that may exceed the scale without being another scale
MAX_COMMON_QUANTITY = 100
_DATE_PATTERN = (
    r"(?i)^(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d|\d\d?[-/.]\d\d?[-/.]\d{4})(?:$|[ T,])"
    r"|^(?:\w+,? )?(?:\d\d?[ -])?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ .,-]+\d.*\d\d"
)
_COMPACT_DATE_PATTERN = r"^(?:19|20)\d\d[01]\d[0-3]\d(?:\d{4}|\d{6})?$"
_TIME_WORDS = build_word_set("date dat datum fecha time timestamp ts dt at on when created day")
_UNRELATED_TIME_WORDS = build_word_set("""
    birth birthday birthdate dob signup registered registration joined since first release released launch
    expiry expires expiration cancelled canceled refunded voided customer user id no number phone code isbn
    ean barcode version deleted
""")
_SECONDARY_TIME_WORDS = build_word_set(
    "ship shipped shipping delivery delivered due updated modified returned"
)
_QUANTITY_WORDS = build_word_set("quantity qty units count cnt plays menge anzahl cantidad quantite quantité")
_OTHER_COUNT_WORDS = build_word_set("""
    avg average mean total stock inventory refund refunded returned fulfillable current unique page view
    session review reviews rating orders items customer user seller age household cancelled canceled
""")
_IMPLICIT_COUNT_NAMES = build_word_set("weight count frequency times")
_RATING_WORDS = build_word_set("rating ratings stars bewertung")
_RATING_NAMES = build_word_set("score value eventvalue rate grade vote preference")


def infer_timestamp(reader: FieldReader) -> None:
    """Add the field `timestamp` from the only unused column of dates. Raise a `Problem` if it is unclear."""
    candidates = {}  # whether each column is certainly the time of the event, if it is the only such column
    for name in reader.list_unused_columns():
        words = split_name(name)
        if words & _UNRELATED_TIME_WORDS or (sample := reader.sample_column(name)).is_empty():
            continue
        is_primary = not words & _SECONDARY_TIME_WORDS
        if _get_share(sample.str.contains(_DATE_PATTERN)) >= MIN_MATCHING_SHARE:
            candidates[name] = is_primary
        elif _get_share(_is_epoch(sample) | sample.str.contains(_COMPACT_DATE_PATTERN)) >= MIN_MATCHING_SHARE:
            candidates[name] = is_primary and bool(words & _TIME_WORDS)
        elif is_primary and words & {"date", "datum", "timestamp"}:
            candidates[name] = False
    certain_names = [name for name, is_certain in candidates.items() if is_certain]
    if len(certain_names) == 1:
        reader.add_field("timestamp", certain_names)
    elif candidates:
        raise _build_ambiguity_error("timestamp", certain_names or list(candidates))


def infer_quantity(reader: FieldReader) -> None:
    """Add the field `quantity` from a count that is the only unused column. Raise a `Problem` for another."""
    unused_names = reader.list_unused_columns()
    for name in unused_names:
        words = split_name(name)
        match_name = reader.table.get_match_name(name)
        is_count = match_name in _IMPLICIT_COUNT_NAMES
        has_quantity_name = words & _QUANTITY_WORDS and not words & _OTHER_COUNT_WORDS
        if not (is_count or has_quantity_name or match_name == "amount"):
            continue
        numbers = _sample_numbers(reader, name)
        if (numbers == 1).all():
            continue
        is_whole = (numbers == numbers.round()).all()
        if match_name == "amount" and not (is_whole and (numbers.abs() <= MAX_COMMON_QUANTITY).all()):
            continue  # it is money
        if not has_quantity_name and _is_item_property(reader, name):
            continue
        if is_count and is_whole and len(unused_names) == 1:
            reader.add_field("quantity", [name])
        elif is_whole or has_quantity_name:
            raise _build_ambiguity_error("quantity", [name])


def check_unmapped_ratings(reader: FieldReader) -> None:
    """Raise a `Problem` if an unused column looks like the users' ratings."""
    for name in reader.list_undecided_columns():
        words = split_name(name)
        has_rating_name = words & _RATING_WORDS and not words & {"avg", "average", "mean", "count", "number"}
        is_unnamed = not reader.options.has_header and name.isdecimal()
        if has_rating_name or is_unnamed or reader.table.get_match_name(name) in _RATING_NAMES:
            numbers = _sample_numbers(reader, name)
            is_on_scale = numbers.is_between(-1, MAX_COMMON_RATING).all() and (numbers * 2 % 1 == 0).all()
            is_rating = numbers.n_unique() > 1 and (has_rating_name or is_on_scale)
            if is_rating and not _is_item_property(reader, name):
                raise _build_ambiguity_error("rating", [name])


def check_rating_scale(reader: FieldReader, settings: Settings) -> None:
    """Remove the converted field `rating` if it only marks interactions.

    Raises:
        Problem: The ratings are on a scale that the default `neutral_rating` does not fit.
    """
    ratings = reader.frame["rating"].drop_nulls()
    if ratings.is_empty() or settings.neutral_rating != Settings.model_fields["neutral_rating"].default:
        return
    name = reader.report.columns["rating"][0]
    minimum = ratings.to_numpy().min()
    maximum = ratings.to_numpy().max()
    is_inferable = len(ratings) >= MIN_EVIDENCE_COUNT and "rating" not in reader.explicit_columns
    is_constant = minimum == maximum and len(ratings) == len(reader.frame)
    if is_inferable and is_constant and not settings.neutral_rating < maximum <= MAX_DEFAULT_RATING:
        reader.frame = reader.frame.drop("rating")
        del reader.report.columns["rating"]
        reader.report.notes.append(
            f"every rating is {maximum:g}, so the rows are taken as plain purchases; "
            f"{format_flag('--column', f'rating={name}')} takes them as ratings"
        )
    elif _get_share(ratings > MAX_DEFAULT_RATING) > MAX_OUTLIER_SHARE:
        raise Problem(
            f"the ratings in the column {name!r} go up to {maximum:g}, but the default scale is 1 to "
            f"{MAX_DEFAULT_RATING}. Give the highest rating that is a dislike, as in --neutral-rating "
            f"{maximum / 2:g} (the workers need that setting too), or omit them with --column rating="
        )
    elif is_inferable and minimum < maximum <= 1:
        raise Problem(
            f"the ratings in the column {name!r} are from {minimum:g} to {maximum:g}, so that none is a "
            f"like. Select the likes with {format_flag('--where', f'{name}={maximum:g}')} --column rating=, "
            "or set --neutral-rating"
        )


def _build_ambiguity_error(field_name: str, names: list[str]) -> Problem:
    return Problem(
        f"the column {format_values(names)} may hold the {field_name}. Read it with "
        f"{format_flag('--column', f'{field_name}={names[0]}')}, or ignore it with --column {field_name}="
    )


def _get_share(mask: pl.Series) -> float:
    return float(mask.sum()) / len(mask)


def _is_epoch(texts: pl.Series) -> pl.Series:
    """Return whether each of `texts` is a plausible time, in seconds or in a smaller unit."""
    seconds = texts.str.extract(r"^([0-9]{9,10})(?:\d{3}|\d{6}|\d{9})?(?:\.\d+)?$").cast(pl.Int64)
    return seconds.is_between(MIN_PLAUSIBLE_EPOCH_SECONDS, time.time() + MAX_FUTURE_SECONDS).fill_null(False)


def _sample_numbers(reader: FieldReader, name: str) -> pl.Series:
    """Return a sample of the column `name` as numbers; an empty one unless most of its cells are numbers."""
    numbers = reader.sample_column(name).str.replace(",", ".").cast(pl.Float64, strict=False)
    return numbers.drop_nulls() if numbers.count() > numbers.null_count() else numbers.clear()


def _is_item_property(reader: FieldReader, name: str) -> bool:
    """Return whether items recur, and each always has one value in the column `name`, as a price does."""
    pairs = pl.DataFrame({"item": reader.frame["item"], "value": reader.read_column(name)})
    pairs = pairs.drop_nulls().head(10 * SAMPLE_ROW_COUNT)
    item_count = pairs["item"].n_unique()
    return len(pairs) - item_count >= MIN_EVIDENCE_COUNT and pairs.n_unique() == item_count
