"""Which rows of a purchases file are sales, by the status of their orders."""

import re

import polars as pl

from hybridrec.errors import Problem
from hybridrec.files import parsing
from hybridrec.files.names import build_word_set
from hybridrec.files.reader import FieldReader
from hybridrec.files.report import format_flag, format_ignore_flag, format_values

# All statuses are in the form of `parsing.normalize_word`.
SALE_STATUSES = build_word_set("""
    completed complete paid processing processed shipped delivered fulfilled dispatched intransit invoiced
    approved authorized captured settled confirmed accepted closed done finished success successful succeeded
    ok sold purchased unshipped unfulfilled partiallypaid partiallyrefunded partiallyshipped
    partiallyfulfilled awaitingfulfillment awaitingshipment awaitingpickup
    bezahlt versendet geliefert abgeschlossen rechnung payé payée expédié expédiée livré livrée pagado
    enviado entregado
""")
REFUND_STATUSES = build_word_set("refunded refund returned return erstattet remboursé reembolsado")
VOID_STATUSES = REFUND_STATUSES | build_word_set("""
    cancelled canceled failed voided void declined rejected denied chargeback fraud restocked
    storniert gutschrift annulé annulée cancelado
""")
NO_SALE_STATUSES = VOID_STATUSES | build_word_set("""
    pending pendingpayment awaitingpayment unpaid onhold draft checkoutdraft abandoned incomplete expired
    trash deleted unavailable
""")
KNOWN_STATUSES = SALE_STATUSES | NO_SALE_STATUSES
_STATUS_NAME_PATTERN = r"(?:status|statut|estado|stato|orderstate|paymentstate)(?:name|code)?$"
_SHIPPING_NAME_PATTERN = r"fulfil|ship|deliver"  # such a status may be pending after a sale
_UNRELATED_NAME_PATTERN = (
    r"customer|user|member|account|loyalty|marital|employ|club|mail|marketing|subscri|consent|tax|stock"
    r"|product|review|risk|http|sync|login"
)
_CANCELLATION_NAME_PATTERN = r"(?:order)?(?:is|was)?(?:cancell?ed|refunded|voided|deleted)(?:at|on|date)?"
_OUTCOME_NAME_PATTERN = (
    r"(?:is|was|has)?(?:return(?:ed)?|refund|purchased?|bought|ordered|paid|converted|click(?:ed)?|liked?"
    r"|label|target|captured|test|storno|storniert|annulée?|cancelado)(?:flag)?"
)
_OUTCOME_WORDS = build_word_set("-1 ja nein oui non si sí wahr falsch vrai faux").union(
    parsing.BOOLEAN_VALUES
)
_UNSOLD_QUANTITY_NAME_PATTERN = (
    r"(?:qty|quantity)(?:cancell?ed|refunded|returned)|(?:cancell?ed|refunded|returned)(?:qty|quantity)"
)


def skip_unsold_rows(reader: FieldReader) -> None:
    """Skip the purchases whose order was not paid, or was cancelled or refunded.

    `reader.frame` must have its `type` and `quantity` converted. A column that `--where` names is left to it.

    Raises:
        Problem: A column may decide whether a row is a sale, and its values are unknown or ambiguous.
    """
    if "status" in reader.explicit_columns:
        for name in reader.explicit_columns["status"]:
            if name not in reader.filter_columns.values():
                _apply_status(reader, name, is_shipping=False)
        return
    for name in reader.list_undecided_columns():
        match_name = reader.table.get_match_name(name)
        if re.search(_UNRELATED_NAME_PATTERN, match_name):
            continue
        if re.search(_STATUS_NAME_PATTERN, match_name):
            _apply_status(reader, name, is_shipping=bool(re.search(_SHIPPING_NAME_PATTERN, match_name)))
        elif re.fullmatch(_CANCELLATION_NAME_PATTERN, match_name):
            _apply_cancellations(reader, name)
        elif re.fullmatch(_UNSOLD_QUANTITY_NAME_PATTERN, match_name):
            _subtract_unsold_quantities(reader, name)
        else:
            _check_other_column(reader, name)


def _has_type(reader: FieldReader, *event_types: str) -> pl.Expr:
    """Return an expression for whether a row has one of `event_types`, which include `purchase`."""
    return pl.col("type").fill_null("purchase").is_in(event_types) if "type" in reader.frame else pl.lit(True)


def _is_sale(reader: FieldReader) -> pl.Expr:
    """Return an expression for whether a row is a purchase of a quantity that is not negative."""
    is_purchase = _has_type(reader, "purchase")
    return is_purchase & (pl.col("quantity").fill_null(1) >= 0) if "quantity" in reader.frame else is_purchase


def _apply_status(reader: FieldReader, name: str, *, is_shipping: bool) -> None:
    """Skip the rows whose status in the column `name` is no sale. A refunded return is kept.

    Raises:
        Problem: The statuses differ, and one is unknown; unless the column `is_shipping`.
    """
    replacements = reader.options.get_replacements(reader.kind, "status")

    def read_statuses() -> pl.Series:
        return parsing.replace_values(reader.read_column(name), replacements)

    words = {text: parsing.normalize_word(text) for text in parsing.list_distinct(read_statuses())}
    unknown_texts = [text for text, word in words.items() if word not in KNOWN_STATUSES]
    if unknown_texts and len(words) > 1 and not is_shipping:
        raise Problem(
            f"the column {name!r} looks like an order status, and has the unknown values "
            f"{format_values(unknown_texts)}. List the values that are sales with "
            f"{format_flag('--where', f'{name}=VALUE,VALUE')}, or ignore it with {format_ignore_flag(name)}"
        )
    skipped_statuses = VOID_STATUSES if is_shipping else NO_SALE_STATUSES
    skipped_texts = [text for text, word in words.items() if word in skipped_statuses]
    if skipped_texts or not (is_shipping or unknown_texts):
        reader.report.columns.setdefault("status", []).append(name)
    for text in skipped_texts:
        is_refund = words[text] in REFUND_STATUSES
        is_affected = _is_sale(reader) if is_refund else _has_type(reader, "purchase", "return")
        cause = f"{name!r} {format_values([text])}, which is no sale"
        reader.skip_rows(cause, pl.lit(read_statuses() == text) & is_affected)


def _apply_cancellations(reader: FieldReader, name: str) -> None:
    """Skip the sales whose column `name` is true or a date; not an amount, which may be a partial refund."""
    is_cancelled = parsing.parse_marks(reader.read_column(name))
    reader.report.columns.setdefault("status", []).append(name)
    reader.skip_rows(f"{name!r} set, which is no sale", pl.lit(is_cancelled) & _is_sale(reader))


def _subtract_unsold_quantities(reader: FieldReader, name: str) -> None:
    """Reduce each sale by the units in the column `name`, and skip it if none are left."""
    units = parsing.parse_numbers(reader.read_column(name, is_line_field=True), reader.options).abs()
    is_affected = _is_sale(reader) & pl.lit(units.fill_null(0) > 0)
    quantity = pl.col("quantity") if "quantity" in reader.frame else pl.lit(None, pl.Float64)
    remainder = quantity.fill_null(1) - pl.lit(units)
    is_unsold = reader.frame.select(is_affected & (remainder <= 0)).to_series()
    reader.set_column(pl.when(is_affected).then(remainder).otherwise(quantity).alias("quantity"))
    reader.report.columns.setdefault("status", []).append(name)
    reader.skip_rows(f"all units in {name!r}, which is no sale", is_unsold)


def _check_other_column(reader: FieldReader, name: str) -> None:
    """Raise a `Problem` if the column `name` looks like a Boolean outcome, or has mostly statuses."""
    texts = parsing.list_distinct(reader.sample_column(name))
    if not 1 < len(texts) <= len(KNOWN_STATUSES):
        return
    words = set(map(parsing.normalize_word, texts))
    has_outcome_name = re.fullmatch(_OUTCOME_NAME_PATTERN, reader.table.get_match_name(name))
    is_outcome = has_outcome_name and words <= _OUTCOME_WORDS
    is_status = words & VOID_STATUSES and 2 * len(words & KNOWN_STATUSES) >= len(words)
    if is_outcome or is_status:
        raise Problem(
            f"the column {name!r} may decide whether a row is a purchase: it has {format_values(texts)}. "
            f"Select the purchases with {format_flag('--where', f'{name}=VALUE')}; read it with "
            f"{format_flag('--column', f'type={name}')} and --value type:VALUE=TYPE; "
            f"or ignore it with {format_ignore_flag(name)}"
        )
