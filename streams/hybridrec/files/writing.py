"""CSV output that is safe from formula injection in a spreadsheet."""

from collections.abc import Mapping
from typing import Any

lazy import polars as pl  # slow to import, and a worker seldom needs it

from hybridrec_core.data.columns.ids import FORMULA_PREFIX_PATTERN


def format_csv(columns: Mapping[str, Any]) -> str:
    """Return CSV text with a header, from iterables of equal length by column name.

    A string that could be evaluated as a formula gets a leading apostrophe, which `parse_ids` removes.
    """
    frame = pl.DataFrame({name: list(column) for name, column in columns.items()})
    text = pl.col(pl.String)
    is_formula = text.str.contains(f"^'*{FORMULA_PREFIX_PATTERN}") & ~text.str.contains(r"^-\d+$")
    escaped = pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text)
    return frame.with_columns(escaped.name.keep()).write_csv()
