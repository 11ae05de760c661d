"""Loading a benchmark's data set, timing, and printing results as Markdown tables."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import polars as pl

from hybridrec import Settings
from hybridrec.files.loading import load_files
from hybridrec.files.options import FileKind, ReadOptions
from hybridrec.files.rows import read_rows
from hybridrec_core import Shop


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a command-line parser whose first argument is the data set's `directory`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "directory", type=Path, help="contains purchases.*, and optionally tags.* and items.*"
    )
    return parser


def find_files(directory: Path) -> dict[str, Path]:
    """Return the data set's files by kind (items, tags, purchases), omitting absent kinds."""
    return {kind: path for kind in ("items", "tags", "purchases") for path in directory.glob(f"{kind}.*")}


def load_shop(directory: Path) -> Shop:
    """Load the data set as the file commands do, with default settings."""
    paths = find_files(directory)
    return load_files(
        Settings(), paths["purchases"], paths.get("tags"), paths.get("items"), ReadOptions()
    ).dataset


def read_table(directory: Path, kind: FileKind) -> pl.DataFrame:
    """Return the valid rows of the data set's file of that `kind`."""
    return read_rows(kind, find_files(directory)[kind], ReadOptions(), Settings()).frame


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Call `function(*arguments)`, and return the elapsed wall-clock time."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def print_row(*cells: object) -> None:
    """Print one table row, with floats to four significant digits."""
    texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*column_names: str) -> None:
    """Start a new table."""
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))
