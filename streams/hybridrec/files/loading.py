"""Loads files as a dataset for `hybridrec_core`, with the same semantics as ingesting their events."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hybridrec.domain.catalogue import Catalogue, ItemRecord
from hybridrec.domain.events import ItemUpdate
from hybridrec.errors import Problem
from hybridrec.files.dataset import build_dataset, find_unsold_ids
from hybridrec.files.formats import decode_text
from hybridrec.files.names import COLUMN_ALIASES
from hybridrec.files.options import FileKind, ReadOptions
from hybridrec.files.reader import FieldReader
from hybridrec.files.report import format_flag
from hybridrec.files.rows import ParsedRows, read_rows
from hybridrec.runtime.logs import logger
from hybridrec.settings import Settings
from hybridrec_core.data.columns.ids import parse_ids
from hybridrec_core.data.dataset import Shop


@dataclass(frozen=True, kw_only=True)
class LoadedFiles:
    """The result of `load_files`.

    Attributes:
        dataset: The events and item content, with variants replaced by products, and visitors by users.
        read_options: The options for further files, in which a named column may be absent.
        has_timestamps: Whether the dataset's times are epoch milliseconds; if not, they are row indices.
    """

    dataset: Shop
    catalogue: Catalogue
    read_options: ReadOptions
    has_timestamps: bool


def load_files(
    settings: Settings,
    purchases_path: Path,
    tags_path: Path | None,
    items_path: Path | None,
    options: ReadOptions,
) -> LoadedFiles:
    """Load a purchases file, and optional tags and items files. Each file's report is logged.

    With several files, each takes those of `options` that fit it.

    Raises:
        Problem: A file is unreadable or ambiguous, an option fits no file, or there are no purchases.
    """
    options = replace(options, is_shared=bool(tags_path or items_path))
    purchases = _read_and_report("purchases", purchases_path, options, settings)
    if not purchases.frame["item"].count():
        raise Problem(f"{purchases_path} has no purchases")
    tags = _read_and_report("tags", tags_path, options, settings) if tags_path else None
    items = _read_and_report("items", items_path, options, settings) if items_path else None
    _require_options_applied(options, [rows.reader for rows in (purchases, tags, items) if rows])
    purchased_ids = purchases.frame["item"]
    item_updates = items.item_updates if items else []
    catalogue = _build_catalogue(purchased_ids, tags.frame if tags else None, item_updates, settings)
    if items and items.listed_ids.union(catalogue.variant_index).isdisjoint(purchased_ids):
        logger.warning("%s has no item of %s: check --column item=COLUMN", items_path, purchases_path)
    dataset = build_dataset(purchases.frame, catalogue, settings)
    if "timestamp" in purchases.frame:  # row indices cannot be compared with launch times
        launches_ms = catalogue.find_launch_times()
        launch_times_ms = np.array([launches_ms.get(item.id, np.nan) for item in dataset.items], np.float64)
        dataset = replace(dataset, launch_times=launch_times_ms)
    return LoadedFiles(
        dataset=dataset,
        catalogue=catalogue.replace_unsold_ids(find_unsold_ids(purchases.frame, settings)),
        read_options=replace(options, is_shared=True),
        has_timestamps="timestamp" in purchases.frame,
    )


def load_product_ids(path: Path, options: ReadOptions, catalogue: Catalogue) -> set[str]:
    """Return the products of the items in a file of one id per line. Log those that `catalogue` lacks."""
    lines = pl.Series("item", decode_text(path.read_bytes(), options).splitlines(), pl.String)
    product_ids = set(map(catalogue.get_product_id, parse_ids(lines.str.strip_chars()))) - {""}
    if unknown_ids := product_ids - catalogue.products.keys():
        logger.warning(
            "%s: %d ids are in no other file, such as %r", path, len(unknown_ids), min(unknown_ids)
        )
    return product_ids


def load_ranked_lists(
    path: Path, options: ReadOptions, settings: Settings, catalogue: Catalogue
) -> dict[str, list[str]]:
    """Return each user's product ids from a lists file: by rank, else by score, else in row order."""
    frame = _read_and_report("lists", path, options, settings).frame
    if "rank" in frame.columns:
        frame = frame.sort("rank", nulls_last=True, maintain_order=True)
    elif "score" in frame.columns:
        frame = frame.sort("score", descending=True, nulls_last=True, maintain_order=True)
    return {
        user_id: list(map(catalogue.get_product_id, item_ids))
        for user_id, item_ids in frame.group_by("user").agg("item").iter_rows()
    }


def _read_and_report(kind: FileKind, path: Path, options: ReadOptions, settings: Settings) -> ParsedRows:
    """Return the valid rows of a file, and log its report."""
    rows = read_rows(kind, path, options, settings)
    rows.report.log_summary()
    return rows


def _require_options_applied(options: ReadOptions, readers: list[FieldReader]) -> None:
    """Raise a `Problem` if `options` name a column, an array or a sheet that none of `readers` has."""
    for field_name, paths in options.columns.items():
        tables = [reader.table for reader in readers if field_name in COLUMN_ALIASES[reader.kind]]
        for path in paths:
            if options.is_shared and tables and not any(table.find_column(path) for table in tables):
                raise Problem(f"no column for the {field_name}: no file has a column {path!r}")
    for path, values in options.where.items():
        if not any(path in reader.filter_columns for reader in readers):
            flag = format_flag("--where", f"{path}={','.join(values)}")
            raise Problem(f"{flag} matches no row of any file")
    if options.attributes and not any(reader.kind == "items" for reader in readers):
        raise Problem("--attribute is for a file of items: add --items")
    if options.each and not any(reader.table.each for reader in readers):
        raise Problem(f"--each: no file has an array at {options.each!r}")
    if unused_sheets := set(options.sheets) - {reader.table.sheet_name for reader in readers}:
        raise Problem(f"--sheet: no file was read from a sheet {min(unused_sheets)!r}")


def _build_catalogue(
    purchased_item_ids: pl.Series,
    tags: pl.DataFrame | None,
    item_updates: list[ItemUpdate],
    settings: Settings,
) -> Catalogue:
    """Return a catalogue of every item that occurs in the purchases, the `tags` or the `item_updates`."""
    fields_by_item: dict[str, dict[str, Any]] = {
        str(update.item): update.get_assigned_fields() | {"attributes": update.attributes or {}}
        for update in item_updates
    }
    votes_by_item = {} if tags is None else _count_votes(tags)
    item_ids = dict.fromkeys([*purchased_item_ids.drop_nulls().unique(), *fields_by_item, *votes_by_item])
    records = {
        item_id: ItemRecord(**fields_by_item.get(item_id, {}), votes=votes_by_item.get(item_id, {}))
        for item_id in item_ids
    }
    return Catalogue(configured_feature_length=settings.feature_length).with_records(records)


def _count_votes(tags: pl.DataFrame) -> dict[str, dict[str, int]]:
    """Return each item's net vote count for each tag. A row with `remove` counts as -1, and a resend as 0."""
    votes = tags.with_columns(remove=pl.col("remove").fill_null(False) if "remove" in tags else pl.lit(False))
    if "id" in votes:
        key_columns = [name for name in ("id", "user", "item", "tag", "remove") if name in votes]
        votes = votes.filter(pl.col("id").is_null() | pl.struct(key_columns).is_first_distinct())
    counts = votes.group_by("item", "tag").agg((1 - 2 * pl.col("remove")).sum()).sort("item", "tag")
    votes_by_item: dict[str, dict[str, int]] = defaultdict(dict)
    for item_id, tag, count in counts.iter_rows():
        votes_by_item[item_id][tag] = count
    return votes_by_item
