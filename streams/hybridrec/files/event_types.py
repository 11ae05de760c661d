"""Finds the column of a purchases file that holds event types, and converts its values."""

import polars as pl

from hybridrec.errors import Problem
from hybridrec.files import parsing
from hybridrec.files.names import COLUMN_ALIASES, build_word_set, split_name
from hybridrec.files.reader import FieldReader
from hybridrec.files.report import MAX_LISTED_VALUES, MAX_QUOTED_CHARACTERS, format_flag, format_values
from hybridrec.settings import BUILTIN_EVENT_TYPES, Settings

# All words are in the form of `parsing.normalize_word`.
_SYNONYMS = {
    "purchase": """
        purchased purchases transaction buy bought order ordered sale ordercompleted completedorder
        placedorder orderedproduct ecommercepurchase inapppurchase purchasecomplete
    """,
    "return": "returned refund refunded orderrefunded",
    "view": """
        viewed viewitem itemview productview productviewed viewedproduct viewcontent detailpageview pv
        click clicked productclicked selectitem
    """,
    "cart": "addtocart addedtocart addcart addtobasket productadded addedproduct",
    "dismiss": "dismissed notinterested",
}
EVENT_TYPES_BY_SYNONYM = {word: name for name, words in _SYNONYMS.items() for word in words.split()}
# Steps of a visit that are known to be no sale.
NEUTRAL_EVENT_WORDS = build_word_set("""
    page screen identify pageview impression viewitemlist viewpromotion selectpromotion viewcart
    removefromcart begincheckout addshippinginfo addpaymentinfo productlistviewed productremoved cartviewed
    checkoutstarted orderupdated ordercancelled
""")
_TYPE_NAME_WORDS = build_word_set("event action activity interaction behavior behaviour feedback")
MAX_DISTINCT_TYPES = 50  # a column with more distinct values holds no event types


def add_type_field(reader: FieldReader, settings: Settings) -> None:
    """Add the field `type`, unconverted, if a column has its name, or holds nothing but event types.

    Of several columns with such a name, the one with the most known types comes first.
    """
    if "type" in reader.explicit_columns:
        reader.add_field("type")
        return
    names = reader.find_aliased(COLUMN_ALIASES["purchases"]["type"])
    if len(names) > 1:
        names.sort(key=lambda name: -sum(map(bool, _sample_event_types(reader, name, settings))))
    elif not names:
        for name in reader.list_unused_columns():
            event_types = _sample_event_types(reader, name, settings)
            if all(event_types) and "purchase" in event_types and len(set(event_types)) > 1:
                names = [name]
    reader.add_field("type", names)


def check_unmapped_types(reader: FieldReader, settings: Settings) -> None:
    """Raise a `Problem` if an unused column looks like event types, by its name or by most of its values."""
    for name in reader.list_undecided_columns():
        event_types = _sample_event_types(reader, name, settings)
        words = split_name(name) - {"type", "kind", "name", "code"}
        known_types = list(filter(None, event_types))
        has_type_name = bool(words) and words <= _TYPE_NAME_WORDS
        has_type_values = len(set(known_types)) > 1 and 2 * len(known_types) >= len(event_types)
        if len(event_types) > 1 and (has_type_name or has_type_values):
            texts = parsing.list_distinct(reader.sample_column(name))
            raise Problem(
                f"the column {name!r} may hold event types: it has {format_values(texts)}. Read it with "
                f"{format_flag('--column', f'type={name}')} and --value type:VALUE=TYPE, "
                "or ignore it with --column type="
            )


def convert_event_types(reader: FieldReader, settings: Settings) -> None:
    """Convert the field `type` to event types, and skip the rows that have any other.

    Raises:
        Problem: There are unknown types and no purchases, so that one of those types may mean a purchase.
    """
    texts = reader.frame["type"]
    event_types = {text: _find_event_type(text, settings) for text in parsing.list_distinct(texts)}
    skipped_texts = [text for text, event_type in event_types.items() if event_type is None]
    unknown_texts = [
        text for text in skipped_texts if parsing.normalize_word(text) not in NEUTRAL_EVENT_WORDS
    ]
    if unknown_texts and "purchase" not in event_types.values() and not texts.null_count():
        name = reader.report.columns["type"][0]
        raise Problem(
            f"no row is a purchase, and the column {name!r} has the unknown event types "
            f"{format_values(unknown_texts)}. Say what each means, as in "
            f"{format_flag('--value', f'type:{unknown_texts[0]}=purchase')}; select the other rows with "
            f"{format_flag('--where', f'{name}=VALUE')}; or omit the column with --column type="
        )
    for text in skipped_texts[:MAX_LISTED_VALUES]:
        flag = format_flag("--value", f"type:{text[:MAX_QUOTED_CHARACTERS]}=TYPE")
        reader.skip_rows(f"the type {format_values([text])} ({flag} takes them)", pl.col("type") == text)
    if other_texts := skipped_texts[MAX_LISTED_VALUES:]:
        reader.skip_rows("other unknown types", pl.col("type").is_in(other_texts))
    reader.set_column(pl.col("type").replace_strict(event_types, default=None, return_dtype=pl.String))


def _sample_event_types(reader: FieldReader, name: str, settings: Settings) -> list[str | None]:
    """Return the event type, or None, of each distinct value in a sample of the column `name`, if few."""
    replacements = reader.options.get_replacements(reader.kind, "type")
    texts = parsing.list_distinct(reader.sample_column(name))
    if len(texts) > MAX_DISTINCT_TYPES:
        return []
    return [_find_event_type(replacements.get(text) or text, settings) for text in texts]


def _find_event_type(text: str, settings: Settings) -> str | None:
    """Return the event type that `text` names in any case, or else is a synonym of; or None."""
    event_types = (*BUILTIN_EVENT_TYPES, *settings.weights)
    if text in event_types:
        return text
    word = parsing.normalize_word(text)
    matches = (name for name in event_types if parsing.normalize_word(name) == word)
    return next(matches, EVENT_TYPES_BY_SYNONYM.get(word))
