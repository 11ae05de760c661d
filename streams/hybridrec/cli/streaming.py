"""Commands that feed and inspect a streaming deployment: send, tail, status and check."""

import gc
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
lazy import json

import click
lazy import msgspec

from hybridrec.cli.command import CONNECTION_SETTINGS, SettingsCommand, run_coroutine
from hybridrec.cli.file_options import INPUT_FILE, add_read_flags, build_read_options
lazy from hybridrec.domain.normalize import encode_event
lazy from hybridrec.files.rows import read_rows
lazy from hybridrec.files.sending import (
    build_complete_updates,
    count_erasures,
    encode_purchases,
    encode_votes,
    find_omitted_ids,
)
lazy from hybridrec.ops.checks.runner import run_checks
lazy from hybridrec.ops.status import read_status
lazy from hybridrec.runtime import kafka
lazy from hybridrec.runtime.progress import show_progress
lazy from hybridrec.runtime.scheduler import Scheduler
lazy from hybridrec.runtime.tasks import retry_forever
lazy from hybridrec.settings import InputKind, OutputKind, Settings
lazy from hybridrec.store.changelog import ItemIdReader
lazy from hybridrec.store.connection import open_store
lazy from hybridrec.store.replica import read_catalogue

SEND_CHUNK_RECORDS = 100_000  # records between two updates of the progress display


@click.command(
    "send", cls=SettingsCommand, visible_settings=(*CONNECTION_SETTINGS, "weights", "neutral_rating")
)
@click.argument("kind", type=click.Choice(["purchases", "tags", "items"]))
@click.argument("file", type=INPUT_FILE)
@add_read_flags
@click.option(
    "--complete", is_flag=True, help="The file is the whole catalogue: hide the items that it lacks."
)
@click.option("--force", is_flag=True, help="Do so even if that is over a fifth of them.")
def send_file(
    settings: Settings, kind: InputKind, file: Path, complete: bool, force: bool, **read_flags: Any
) -> None:
    """Send a CSV, TSV, Excel, JSON Lines, Parquet or XML file into its topic.

    Sending it again, whole or after an interruption, counts nothing twice.
    """
    if complete and kind != "items":
        raise click.UsageError("--complete is for items")
    gc.disable()  # the records hold no cycles, and scanning them takes a twentieth of the time
    click.get_current_context().call_on_close(gc.enable)
    with show_progress(f"Reading {file}"):
        rows = read_rows(kind, file, build_read_options(**read_flags), settings, complete=complete)
    if kind == "purchases" and not {"timestamp", "id"}.intersection(rows.frame.columns):
        rows.report.notes.append("without times or ids, a file that overlaps this one would count again")
    rows.report.log_summary()

    async def send_rows() -> int:
        await kafka.create_topics(settings)
        if kind != "items":
            encode_rows = encode_purchases if kind == "purchases" else encode_votes
            values = encode_rows(rows, settings)
            is_ordered = count_erasures(rows) > 0  # an erasure covers the records before it in its partition
            await _send_with_progress(settings, kind, values, len(rows.frame), is_ordered=is_ordered)
            return len(rows.frame)
        updates = rows.item_updates
        omitted_ids = []
        if complete:
            catalogue = await read_catalogue(settings)
            omitted_ids = find_omitted_ids(rows, catalogue, force=force)
            click.echo(f"Hiding {len(omitted_ids):,} items that the file lacks", err=True)
            updates = build_complete_updates(rows, catalogue, omitted_ids)
        values = iter([encode_event(update) for update in updates])  # fails before any is sent
        await _send_with_progress(settings, kind, values, len(updates), is_ordered=True)
        return len(rows.item_updates) + len(omitted_ids)

    sent_count = run_coroutine(send_rows())
    click.echo(f"Sent {sent_count:,} {kind} to {settings.topic(kind)}")


@click.command("tail", cls=SettingsCommand, visible_settings=("kafka", "name"))
@click.argument("topic", type=click.Choice(["recommendations", "cold-start", "models", "dead-letters"]))
@click.option("--new", "from_end", is_flag=True, help="Skip the records that the topic already holds.")
@click.option("--idle", type=click.FloatRange(0), help="Stop after this many seconds without a record.")
def print_topic(settings: Settings, topic: OutputKind, from_end: bool, idle: float | None) -> None:
    """Print a topic, one JSON record a line, and follow it."""

    async def print_records() -> None:
        await retry_forever(lambda: kafka.create_topics(settings), Scheduler())
        batches = kafka.follow_topic(settings, topic, from_end=from_end, idle_timeout_seconds=idle)
        async for records in batches:
            for record in records:
                click.echo(record.value or json.dumps({"key": record.key.decode(), "tombstone": True}))

    with suppress(KeyboardInterrupt):
        run_coroutine(print_records())


@click.command("status", cls=SettingsCommand, visible_settings=CONNECTION_SETTINGS)
@click.option("--json", "as_json", is_flag=True, help="Print the response of GET /v1/status.")
def show_status(settings: Settings, as_json: bool) -> None:
    """Show the ingested counts, the consumer lag, the model version, the pending records and any problems."""

    async def fetch_status() -> dict[str, Any]:
        async with open_store(settings) as store:
            return msgspec.structs.asdict(await read_status(store, ItemIdReader(store)))

    status = run_coroutine(fetch_status())
    if as_json:
        click.echo(msgspec.json.encode(status))
        return
    problems = status.pop("problems")
    for name, count in status.items():
        click.echo(f"{name.replace('_', ' '):<20}{count:>14,}")
    for problem in problems:
        click.echo(f"problem: {problem}")


@click.command("check", cls=SettingsCommand)
def check_deployment(settings: Settings) -> None:
    """Check connections, permissions, Redis's settings and the mappings, and report what to fix."""

    async def print_results() -> bool:
        has_all_passed = True
        async for has_passed, message in run_checks(settings):
            click.echo(f"{'ok ' if has_passed else 'FIX'}  {message}")
            has_all_passed &= has_passed
        return has_all_passed

    raise SystemExit(0 if run_coroutine(print_results()) else 1)


async def _send_with_progress(
    settings: Settings, kind: InputKind, values: Iterator[bytes], record_count: int, *, is_ordered: bool
) -> None:
    """Write the `record_count` `values` to the topic of `kind`, and show the percentage sent."""
    async with kafka.open_producer(settings) as producer:
        with show_progress(f"Sending {record_count:,} {kind}") as report_step:
            for start in range(0, record_count, SEND_CHUNK_RECORDS):
                chunk = islice(values, SEND_CHUNK_RECORDS)
                await producer.send_records(kind, chunk, is_ordered=is_ordered)
                report_step(f"{start / record_count:.0%}")


COMMANDS = [send_file, print_topic, show_status, check_deployment]
