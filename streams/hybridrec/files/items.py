"""Reads the rows of an items file as catalogue updates."""

from collections import Counter
from typing import Any

import msgspec
import polars as pl

from hybridrec.domain.events import TIMESTAMP_FIELDS, InvalidEventError, ItemUpdate
from hybridrec.domain.normalize import normalize_event
from hybridrec.domain.timestamps import encode_timestamp
from hybridrec.files import parsing
from hybridrec.files.attributes import add_object_field, read_attributes
from hybridrec.files.availability import read_availability
from hybridrec.files.names import COLUMN_ALIASES
from hybridrec.files.prices import read_item_prices
from hybridrec.files.reader import ROW_INDEX, FieldReader
from hybridrec.settings import Settings
from hybridrec_core.data.columns.ids import parse_ids

NO_PARENT_IDS = ("0", "-1")  # what a database writes in place of null
HANDLE_ALIASES = ("handle", "urlhandle")
_UNESCAPED_COMMA_PATTERN = r"(?<!\\),"


def read_items(reader: FieldReader) -> set[str]:
    """Fill `reader.frame` with the valid rows, with typed fields except for lists.

    Returns:
        The ids of all items that the file lists and `--where` selects, including those of skipped rows.

    Raises:
        Problem: The file lacks item ids, or a column is ambiguous.
    """
    handle_columns = _find_handle_columns(reader)
    if handle_columns:
        reader.group_rows(handle_columns[0])
        _remove_image_rows(reader, handle_columns[0])
    reader.apply_filters()
    item_columns = reader.find_columns("item")
    if "item" not in reader.explicit_columns:
        item_columns = list(dict.fromkeys([*item_columns, *handle_columns]))
    reader.require_field("item", item_columns)
    reader.add_field("parent", reader.find_columns("parent") or handle_columns)
    add_object_field(reader)
    excluded_fields = {"item", "parent", "available", "status", "price", "attributes"}
    if reader.find_aliased(["ishidden"]) and "timestamp" not in reader.explicit_columns:
        excluded_fields.add("timestamp")  # Gorse's is the item's date of creation, not the time of the update
    for field_name in COLUMN_ALIASES["items"]:
        if field_name not in excluded_fields:
            reader.add_field(field_name)

    listed_ids = set(parse_ids(reader.frame["item"]).drop_nulls().to_list())
    reader.skip_malformed_rows()
    reader.skip_rows("no item", pl.col("item").is_null())
    reader.parse_id_field("item", is_required=True)
    if "group" in reader.frame:
        reader.parse_id_field("group", is_required=False)
    if "parent" in reader.frame:
        _convert_parents(reader)
    for field_name in TIMESTAMP_FIELDS:
        if field_name in reader.frame:
            if field_name != "timestamp":  # these stand for no date, not for 1970
                reader.set_column(
                    pl.col(field_name).replace(["0", "0000-00-00", "0000-00-00 00:00:00"], None)
                )
            reader.parse_timestamp_field(field_name)
    if "deleted" in reader.frame:
        reader.set_parsed_column(parsing.parse_booleans(reader.frame["deleted"]))
    read_item_prices(reader)
    read_availability(reader)
    reader.report.row_counts = Counter(item=len(reader.frame))
    if "available" in reader.frame and (hidden_count := (~reader.frame["available"]).sum()):
        reader.report.notes.append(f"{hidden_count:,} rows are out of stock or hidden")
    return listed_ids


def build_item_updates(reader: FieldReader, settings: Settings, *, complete: bool) -> list[ItemUpdate]:
    """Return one update for each item that `read_items` has read, with the latest value of each field.

    An empty cell leaves its field unchanged, unless the file is `complete` or the field is `parent`. A JSON
    null clears its field. Invalid values are left out, and added to `reader.report`.
    """
    records = _merge_rows(reader, settings, complete=complete)
    updates = [_normalize_record(fields, reader, settings) for fields in records.values()]
    if _find_handle_columns(reader) and {"available", "parent"}.issubset(reader.frame.columns):
        # A handle that an earlier file listed without variants may still have that file's availability.
        handles = reader.frame["parent"].drop_nulls().unique(maintain_order=True)
        updates += (ItemUpdate(handle, available=None) for handle in handles if handle not in records)
    length_counts = Counter(len(update.features) for update in updates if update.features)
    if length_counts:  # a catalogue ignores the vectors of any other length
        length = settings.feature_length or length_counts.most_common(1)[0][0]
        other_count = length_counts.total() - length_counts[length]
        reader.report.dropped_counts += Counter({f"features that are not {length} numbers": other_count})
    return updates


def _normalize_record(fields: dict[str, Any], reader: FieldReader, settings: Settings) -> ItemUpdate:
    """Return the valid ones of an item's `fields` as an update, and add the others to `reader.report`."""
    try:
        update, field_errors, _ = normalize_event("items", fields, settings)
    except InvalidEventError as error:  # no field but `item` is valid
        update = ItemUpdate(fields["item"])
        field_errors = [error]
    for field_error in field_errors:
        reader.report.dropped_counts[f"an invalid value ({field_error})"] += 1
    assert isinstance(update, ItemUpdate)
    return update


def _find_handle_columns(reader: FieldReader) -> list[str]:
    """Return the column, if any, that names each row's product in a file with a row for each variant."""
    names = {reader.table.get_match_name(name): name for name in reader.table.names}
    if names.keys().isdisjoint({"variantsku", "option1value"}):
        return []
    return [names[alias] for alias in HANDLE_ALIASES if alias in names][:1]


def _remove_image_rows(reader: FieldReader, handle_column: str) -> None:
    """Remove the rows that continue a product without describing a variant, as those of its images do."""
    table = reader.table
    names = [name for name in table.names if table.get_match_name(name).startswith(("variant", "option"))]
    handles = table.read_column(handle_column)
    is_continuation = (handles == handles.shift()).fill_null(False)
    is_empty = pl.all_horizontal(pl.lit(table.read_column(name).is_null()) for name in names)
    reader.frame = reader.frame.filter(~(is_empty & is_continuation))


def _convert_parents(reader: FieldReader) -> None:
    """Convert the field `parent` to item ids, and to null where it is a placeholder or the item itself."""
    reader.parse_id_field("parent", is_required=False)
    items = reader.frame["item"]
    parents = reader.frame["parent"]
    # The id 0 is a real parent only in a file that lists that item, and leaves other parents empty.
    placeholders = [item_id for item_id in NO_PARENT_IDS if item_id not in items or not parents.null_count()]
    is_placeholder = parents.is_in(placeholders).fill_null(False) | parsing.is_null_marker(parents)
    parents = parents.set(is_placeholder, None)
    # A parent may be given by another of the file's id columns, as in `id:44` beside a SKU.
    for name in set(reader.table.names).difference(reader.report.columns["parent"]):
        if reader.table.get_match_name(name) in ("id", "productid", "sku"):
            pairs = pl.DataFrame({"key": reader.read_column(name).str.strip_suffix(".0"), "item": items})
            pairs = pairs.drop_nulls().unique().unique("key", keep="none")
            resolved = parents.str.strip_prefix("id:").replace_strict(
                pairs["key"], pairs["item"], default=None
            )
            is_item_id = parents.is_in(items.implode()).fill_null(False)
            parents = parents.zip_with(is_item_id | resolved.is_null(), resolved)
    reader.set_column(parents.set((parents == items).fill_null(False), None))


def _find_separator_patterns(reader: FieldReader) -> dict[str, str]:
    """Return the pattern that separates the elements of each list field, if a cell is not JSON."""
    patterns = {"categories": r"[|;]", "tags": parsing.TAG_SEPARATOR_PATTERN, "features": r"[|;,\s]+"}
    for field_name in {"categories", "tags"}.intersection(reader.frame.columns):
        name = reader.report.columns[field_name][0]
        cells = reader.frame[field_name]
        is_plural = reader.table.get_match_name(name).endswith("s")
        if name.endswith(":token_seq") and not cells.str.contains("[|;,]").any():
            patterns[field_name] = r"\s+"
        elif field_name == "categories" and is_plural and not cells.str.contains(r"^[^\[&]*[|;]").any():
            patterns[field_name] = _UNESCAPED_COMMA_PATTERN  # beside other separators, a comma is text
    return patterns


def _merge_rows(reader: FieldReader, settings: Settings, *, complete: bool) -> dict[str, dict[str, Any]]:
    """Return the fields of each item's record, merged over its rows in order of time.

    An invalid value does not replace an earlier one.
    """
    frame = reader.frame
    if "timestamp" in frame:
        frame = frame.sort("timestamp", nulls_last=True, maintain_order=True)
    row_indices = frame[ROW_INDEX].to_list()
    item_ids = frame["item"].to_list()
    records: dict[str, dict[str, Any]] = {item_id: {"item": item_id} for item_id in item_ids}
    separator_patterns = _find_separator_patterns(reader)
    for column in frame.drop(ROW_INDEX, "item", "attributes", strict=False):
        field_name = column.name
        values = _convert_values(column, separator_patterns.get(field_name))
        names = reader.report.columns.get(field_name, [])
        cleared_rows = reader.table.find_explicit_nulls(names[0]) if names and column.null_count() else set()
        unchanged_rows = reader.dropped_rows.get(field_name, set())
        if field_name == "parent" and not complete:
            unchanged_rows = unchanged_rows | reader.table.find_absent_cells(names[0])
        is_cleared_if_empty = complete or field_name == "parent"
        for row_index, item_id, value in zip(row_indices, item_ids, values, strict=True):
            if value is not None and records[item_id].get(field_name) not in (None, value):
                update = _normalize_record({"item": item_id, field_name: value}, reader, settings)
                if getattr(update, field_name, None) is msgspec.UNSET:
                    continue
            if value is not None or row_index in cleared_rows:
                records[item_id][field_name] = value
            elif is_cleared_if_empty and row_index not in unchanged_rows:
                records[item_id].setdefault(field_name, None)
    for item_id, attributes in read_attributes(reader, frame, complete=complete).items():
        records[item_id]["attributes"] = attributes
    return records


def _convert_values(column: pl.Series, separator_pattern: str | None) -> list[Any]:
    """Return the cells of a field as a record holds them. A list field has a `separator_pattern`."""
    if column.name in TIMESTAMP_FIELDS:
        return [None if time_ms is None else encode_timestamp(time_ms) for time_ms in column.to_list()]
    if separator_pattern is None:
        return column.to_list()
    lists = [cell and parsing.parse_list(cell, separator_pattern) for cell in column.to_list()]
    if separator_pattern == _UNESCAPED_COMMA_PATTERN and column.str.contains("\\,", literal=True).any():
        return [names and [str(name).replace("\\,", ",") for name in names] for names in lists]
    return lists
