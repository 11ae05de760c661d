"""Reads files with the flags of the command line, without starting a process."""

import json
import shlex

import click

from hybridrec import Settings
from hybridrec.cli.file_options import add_read_flags, build_read_options
from hybridrec.files.rows import read_rows
from hybridrec.files.sending import encode_purchases


def parse_flags(flags):
    """Return the ReadOptions of the command-line text `flags`."""
    command = click.command(add_read_flags(lambda **values: build_read_options(**values)))
    return command.main(shlex.split(flags), standalone_mode=False)


def read_file(path, flags="", *, kind="purchases", complete=False, **settings):
    """Return the ParsedRows of the file at `path`."""
    return read_rows(kind, path, parse_flags(flags), Settings(**settings), complete=complete)


def read_content(directory, content, flags="", *, file_name="file.csv", **options):
    """Write `content` (text, bytes, or a list of JSON records) to a file, and read it as `read_file` does."""
    if isinstance(content, list):
        content = "".join(f"{json.dumps(record)}\n" for record in content)
    path = directory / file_name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_file(path, flags, **options)


def get_item_fields(rows):
    """Return the fields that an items file sets or clears, by item id."""
    return {update.item: update.get_assigned_fields() for update in rows.item_updates}


def get_purchase_records(rows):
    """Return the records that `send` writes for a purchases file, without their null fields."""
    records = map(json.loads, encode_purchases(rows, Settings()))
    return [{name: value for name, value in record.items() if value is not None} for record in records]
