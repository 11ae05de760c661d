"""Whether each row of an items file is on sale: it is if it is in stock and no status hides it."""

import re

import polars as pl

from hybridrec.domain.mapping import WILDCARD
from hybridrec.errors import Problem
from hybridrec.files import parsing
from hybridrec.files.names import build_word_set
from hybridrec.files.reader import FieldReader
from hybridrec.files.report import format_flag, format_ignore_flag, format_values

# All words are in the form of `parsing.normalize_word`.
_ON_SALE_WORDS = build_word_set("""
    instock available limitedavailability lowstock backorder onbackorder preorder buildtoorder onlineonly
    active published publish visible catalog catalog,search enabled live online public listed approved
""")
_HIDDEN_WORDS = build_word_set("""
    outofstock soldout unavailable notavailable discontinued inactive draft archived hidden private pending
    future unpublished unlisted disabled offline search trash deleted
""")
AVAILABILITY_WORDS = dict.fromkeys(_ON_SALE_WORDS, True) | dict.fromkeys(_HIDDEN_WORDS, False)
_STOCK_COUNT_ALIASES = """
    stock stockquantity stockqty stockcount stocklevel inventory inventoryquantity inventoryqty inventorycount
    variantinventoryqty quantityavailable availablequantity qtyavailable quantityinstock unitsinstock
    onhand qtyonhand quantityonhand quantity qty quantité
"""
# For each column that can make a stock count irrelevant, the values with which it does. "" is an empty cell.
UNCOUNTED_STOCK_VALUES = {
    "variantinventorypolicy": ("continue",),
    "inventorypolicy": ("continue",),
    "continuesellingwhenoutofstock": ("continue", "true"),
    "backordersallowed": ("1", "true", "yes", "notify"),
    "variantinventorytracker": ("",),
    "inventorytracker": ("",),
    "managestock": ("0", "false", "no"),
}
_STATUS_NAME_PATTERN = (
    r"(?:product|item|post|listing)?(?:is)?(?:status|published(?:ononlinestore)?|visible"
    r"|visibility(?:incatalog)?|active|enabled|online|listed|availableforsale|forsale|purchasable|sellable"
    r"|allowpurchases|lieferbar)"
)
_NEGATED_NAME_PATTERN = (
    r"(?:is)?(?:hidden|outofstock|soldout|unavailable|discontinued|disabled|inactive|archived|draft"
    r"|unpublished|not(?:available|instock|forsale|visible|active)|stockout|nostock|ausverkauft)"
)
_REMOVAL_TIME_NAME_PATTERN = r"(?:deleted|archived)(?:at|on|date)"
_STOCK_NAME_PATTERN = r"stock|inventory|availab|lager|bestand|verfügbar|disponib"
_VISIBILITY_NAME_PATTERN = r"visib|publish|hidden|hide|activ|aktiv|enabled|discontinu|status"
_UNRELATED_NAME_PATTERN = (
    r"attribute|tax|low|min|max|threshold|policy|tracker|manage|backorder|continuesell|code|id$|date|year"
    r"|time|at$|publisher|scope|review|comment|ping|size|colou?r|image|activity|ingredient|config"
)
MAX_DISTINCT_STATUSES = 20  # a column with more distinct values holds no statuses


def read_availability(reader: FieldReader) -> None:
    """Add the Boolean field `available` if any column decides it. `reader.frame` must have `item`.

    Raises:
        Problem: A column may decide whether an item is on sale, and its meaning is unclear.
    """
    if reader.explicit_columns.get("available") == []:
        return
    if reader.add_field("available"):
        _convert_stock_states(reader)
    elif names := reader.find_columns("available", _STOCK_COUNT_ALIASES.split()):
        _read_stock_counts(reader, names[0])
    has_stock = "available" in reader.frame
    if "status" in reader.explicit_columns:
        for name in reader.explicit_columns["status"]:
            if name not in reader.filter_columns.values():
                _apply_status(reader, name)
        return
    for name in reader.list_undecided_columns():
        if re.fullmatch(_REMOVAL_TIME_NAME_PATTERN, reader.table.get_match_name(name)):
            _combine_states(reader, name, ~parsing.parse_marks(reader.read_column(name)))
        elif _is_status_column(reader, name):
            _apply_status(reader, name)
        else:
            _check_other_column(reader, name, has_stock=has_stock)


def _parse_words(texts: pl.Series) -> pl.Series:
    """Return whether each of `texts` means on sale; null unless it is a Boolean or a known word."""
    known_words = parsing.BOOLEAN_VALUES | AVAILABILITY_WORDS
    states = {text: known_words.get(parsing.normalize_word(text)) for text in parsing.list_distinct(texts)}
    return texts.replace_strict(states, default=None, return_dtype=pl.Boolean)


def _parse_stock(texts: pl.Series) -> pl.Series:
    """Do as `_parse_words` does, and also accept counts, such as `1,200`, `10+` or `-1`."""
    is_number = texts.str.contains(r"^[>+-]?\d[\d\s.,']*\+?$").fill_null(False)
    is_positive = texts.str.contains("[1-9]") & ~texts.str.starts_with("-")
    return is_positive.zip_with(is_number, _parse_words(texts))


def _convert_stock_states(reader: FieldReader) -> None:
    """Convert the field `available`, which holds Booleans, counts or words, to Boolean.

    Among Booleans or counts, an unknown word is a bad cell. Among words, it raises a `Problem`.
    """
    texts = reader.frame["available"]
    states = _parse_stock(texts)
    name = reader.report.columns["available"][0]
    has_only_words = not parsing.parse_booleans(texts).count() and not texts.str.contains(r"^-?\d+$").any()
    if has_only_words and reader.table.get_match_name(name) != "available":
        _require_known_values(name, "available", texts, states)
    reader.set_parsed_column(states)


def _read_stock_counts(reader: FieldReader, name: str) -> None:
    """Add the field `available` from the column `name`, unless that holds no stock."""
    if not _parse_stock(reader.sample_column(name)).count():
        return
    reader.add_field("available", [name])
    _convert_stock_states(reader)
    in_stock = pl.col("available")
    for alias, values in UNCOUNTED_STOCK_VALUES.items():
        for policy_name in reader.find_aliased([alias]):
            policies = reader.read_column(policy_name, is_line_field=True).fill_null("").str.to_lowercase()
            in_stock |= pl.lit(policies.is_in(values)) & in_stock.is_not_null()
            reader.report.columns["available"].append(policy_name)
    if "parent" in reader.frame:  # the variants hold the stock
        in_stock |= pl.col("item").is_in(pl.col("parent").drop_nulls().implode()) & in_stock.is_not_null()
    reader.set_column(in_stock)
    if "timestamp" not in reader.frame:  # the rows of one item are its locations
        reader.set_column(pl.col("available").max().over("item"))


def _is_status_column(reader: FieldReader, name: str) -> bool:
    """Return whether the column `name` holds a status: by its name, or because all its values are one."""
    match_name = reader.table.get_match_name(name)
    if re.fullmatch(f"{_STATUS_NAME_PATTERN}|{_NEGATED_NAME_PATTERN}", match_name):
        return True
    if re.search(_UNRELATED_NAME_PATTERN, match_name):
        return False
    texts = parsing.list_distinct(reader.sample_column(name))[:MAX_DISTINCT_STATUSES]
    return {AVAILABILITY_WORDS.get(parsing.normalize_word(text)) for text in texts} == {True, False}


def _apply_status(reader: FieldReader, name: str) -> None:
    """Make the field `available` false where the column `name` hides an item, unless it holds no status."""
    replacements = reader.options.get_replacements(reader.kind, "available")
    replacements.pop(WILDCARD, None)
    replacements |= reader.options.get_replacements(reader.kind, "status")
    texts = parsing.replace_values(reader.read_column(name), replacements)
    states = _parse_words(texts.replace(["-1", "-1.0"], "draft"))
    if not states.count():
        is_date = texts.str.contains(r"\d{4}").all()  # as in a book's `published`
        if is_date or len(parsing.list_distinct(texts)) <= 1:
            return
    _require_known_values(name, "status", texts, states)
    if re.fullmatch(_NEGATED_NAME_PATTERN, reader.table.get_match_name(name)):
        states = (~parsing.parse_booleans(texts)).fill_null(states)
    _combine_states(reader, name, states)


def _combine_states(reader: FieldReader, name: str, states: pl.Series) -> None:
    """Make the field `available` false where `states`, which come from the column `name`, are false."""
    reader.report.columns.setdefault("status", []).append(name)
    if "available" in reader.frame:
        reader.set_column(pl.min_horizontal("available", states.alias("status")))
    else:
        reader.set_column(states.alias("available"))


def _require_known_values(name: str, field_name: str, texts: pl.Series, states: pl.Series) -> None:
    """Raise a `Problem` if any of the `texts` of the column `name` is null in `states`."""
    if unknown_texts := parsing.list_distinct(texts.filter(states.is_null())):
        ignore_flag = format_ignore_flag(name) if field_name == "status" else f"--column {field_name}="
        raise Problem(
            f"the column {name!r} decides whether an item is on sale, and has the unknown values "
            f"{format_values(unknown_texts)}. Say what each means, as in "
            f"{format_flag('--value', f'{field_name}:{unknown_texts[0]}=true')} or =false; "
            f"or ignore it with {ignore_flag}"
        )


def _check_other_column(reader: FieldReader, name: str, *, has_stock: bool) -> None:
    """Raise a `Problem` if the column `name` looks like a visibility or, unless `has_stock`, like stock."""
    match_name = reader.table.get_match_name(name)
    is_stock = re.search(_STOCK_NAME_PATTERN, match_name)
    is_relevant = not has_stock if is_stock else re.search(_VISIBILITY_NAME_PATTERN, match_name)
    if not is_relevant or re.search(_UNRELATED_NAME_PATTERN, match_name):
        return
    cells = reader.sample_column(name)
    texts = parsing.list_distinct(cells)
    states = _parse_stock(cells)
    has_unknown_words = states.null_count() > 0 and 1 < len(texts) <= MAX_DISTINCT_STATUSES
    if states.drop_nulls().n_unique() > 1 or has_unknown_words:
        field_name = "available" if is_stock else "status"
        raise Problem(
            f"the column {name!r} may decide whether an item is on sale: it has {format_values(texts)}. "
            f"Read it with {format_flag('--column', f'{field_name}={name}')}, where true means on sale, and "
            f"--value {field_name}:VALUE=true or =false for a value that says otherwise; "
            f"or ignore it with {format_ignore_flag(name)}"
        )
