"""Commands that administer a deployment: models, train, pin, release, replay, backup, restore, accept-gap."""

from collections.abc import Awaitable, Callable
from pathlib import Path
lazy import asyncio

import click

from hybridrec.cli.command import CONNECTION_SETTINGS, SettingsCommand, run_coroutine
from hybridrec.cli.file_options import INPUT_FILE, validate_output_path
lazy from hybridrec.domain.responses import ModelRecord
lazy from hybridrec.ingest.dlq import replay_dead_letters
lazy from hybridrec.ingest.gaps import accept_gaps
lazy from hybridrec.runtime.progress import show_progress
lazy from hybridrec.settings import Settings
lazy from hybridrec.store import models
lazy from hybridrec.store.backup import write_backup
lazy from hybridrec.store.connection import Store, open_store
lazy from hybridrec.store.restore import restore_backup

TRAINING_POLL_INTERVAL_SECONDS = 0.25


@click.command("models", cls=SettingsCommand, visible_settings=CONNECTION_SETTINGS)
def list_models(settings: Settings) -> None:
    """List the retained models, which can be pinned."""
    listing = _run_with_store(settings, models.list_models)
    if not listing.kept:
        click.echo("There is no model yet")
    active_label = " (pinned)" if listing.pinned else " (in use)"
    for record in listing.kept:
        label = active_label if record.model == listing.in_use else ""
        click.echo(_format_model_record(record) + label)


@click.command("train", cls=SettingsCommand, visible_settings=CONNECTION_SETTINGS)
@click.option(
    "--afresh",
    "from_scratch",
    is_flag=True,
    help="Train from scratch, with no warm start from the last model.",
)
def train_model(settings: Settings, from_scratch: bool) -> None:
    """Train now, and wait for the result."""

    async def request_and_wait(store: Store) -> ModelRecord:
        await models.request_training(store, from_scratch=from_scratch)
        with show_progress("Training"):
            while (listing := await models.list_models(store)).training_asked:
                await asyncio.sleep(TRAINING_POLL_INTERVAL_SECONDS)
        return listing.trainings[-1]

    record = _run_with_store(settings, request_and_wait)
    if not record.published:
        raise click.ClickException(f"the new model was refused: {record.reason}")
    click.echo(_format_model_record(record))


@click.command("pin", cls=SettingsCommand, visible_settings=CONNECTION_SETTINGS)
@click.argument("version", type=click.IntRange(1))
def pin_model(settings: Settings, version: int) -> None:
    """Roll back to a model, and serve it until it is released."""
    _run_with_store(settings, lambda store: models.pin_model(store, version))
    click.echo(f"Model {version} is pinned until `hybridrec release`")


@click.command("release", cls=SettingsCommand, visible_settings=CONNECTION_SETTINGS)
def release_model(settings: Settings) -> None:
    """Serve the latest model again."""
    _run_with_store(settings, lambda store: models.pin_model(store, None))
    click.echo("The latest model is served")


@click.command(
    "replay",
    cls=SettingsCommand,
    visible_settings=(*CONNECTION_SETTINGS, "weights", "sources", "schema_registry"),
)
def replay_dlq(settings: Settings) -> None:
    """Replay the dead-letter queue with the current mappings. Each record counts once, even if rerun."""
    outcome_counts = run_coroutine(replay_dead_letters(settings))
    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in outcome_counts.items())
    click.echo(summary or "There are no dead letters")


@click.command("backup", cls=SettingsCommand, visible_settings=CONNECTION_SETTINGS)
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), callback=validate_output_path)
def create_backup(settings: Settings, file: Path) -> None:
    """Copy the store and the model into a file, while workers keep running."""
    with show_progress("Backing up"):
        _run_with_store(settings, lambda store: write_backup(store, file))
    click.echo(f"Wrote {file.stat().st_size:,} bytes to {file}")


@click.command("restore", cls=SettingsCommand, visible_settings=CONNECTION_SETTINGS)
@click.argument("file", type=INPUT_FILE)
@click.option("--replace", is_flag=True, help="Delete the store's contents first.")
def restore_store(settings: Settings, file: Path, replace: bool) -> None:
    """Restore the store from a backup, into --shards shards. Stop the workers first."""
    with show_progress("Restoring"):
        _run_with_store(settings, lambda store: restore_backup(store, file, replace=replace), verify=False)
    click.echo(f"Restored into {settings.shards} shards; workers will resume from the backup's positions")


@click.command("accept-gap", cls=SettingsCommand, visible_settings=CONNECTION_SETTINGS)
def accept_gap(settings: Settings) -> None:
    """Resume after records expired unread, or a topic was recreated."""
    gaps = _run_with_store(settings, accept_gaps)
    click.echo("\n".join(f"Accepted {gap}" for gap in gaps) or "There is no gap")


def _run_with_store[Result](
    settings: Settings, operation: Callable[[Store], Awaitable[Result]], *, verify: bool = True
) -> Result:
    """Open the store, and return the result of `operation` on it. `verify` is passed to `open_store`."""

    async def run_operation() -> Result:
        async with open_store(settings, verify=verify) as store:
            return await operation(store)

    return run_coroutine(run_operation())


def _format_model_record(record: ModelRecord) -> str:
    """Return a one-line summary of the training `record`."""
    timestamp = f"{record.timestamp:%Y-%m-%d %H:%M:%S} UTC"
    duration = f"{'refreshed' if record.refresh else 'fitted'} in {record.seconds:.1f} s"
    quality = "" if record.ndcg is None else f", NDCG@10 {record.ndcg:.3f}"
    return f"model {record.model}: {timestamp}, {record.purchases:,} purchases, {duration}{quality}"


COMMANDS = [
    list_models,
    train_model,
    pin_model,
    release_model,
    replay_dlq,
    create_backup,
    restore_store,
    accept_gap,
]
