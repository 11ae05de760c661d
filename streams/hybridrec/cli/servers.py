"""Commands that run servers (demo, up and worker), and compile, which prepares their kernels."""

import time
from contextlib import suppress
from pathlib import Path
lazy from importlib.util import find_spec

import click

from hybridrec.cli.command import SettingsCommand, run_coroutine
lazy from hybridrec.demo.walkthrough import run_demo
lazy from hybridrec.local.process import require_free_port
lazy from hybridrec.local.stack import run_stack
lazy from hybridrec.runtime.progress import show_progress
lazy from hybridrec.settings import Settings
lazy from hybridrec.worker import run_worker
lazy from hybridrec_core.training import warmup

PROCESS_POLL_INTERVAL_SECONDS = 0.5


@click.command("demo", cls=SettingsCommand, visible_settings=("kafka", "redis", "http_port", "model"))
@click.option(
    "--seconds", type=click.FloatRange(0), help="Stop this long after the walkthrough, rather than at Ctrl-C."
)
def start_demo(settings: Settings, seconds: float | None) -> None:
    """Run a simulated shop on a local stack, and show its lists."""
    _require_local_extra()
    with suppress(KeyboardInterrupt):
        run_demo(settings, seconds)


@click.command("up", cls=SettingsCommand)
@click.option(
    "--data",
    "data_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="hybridrec-data",
    show_default=True,
    help="The data directory of Kafka and Redis.",
)
@click.option(
    "--workers",
    "worker_count",
    type=click.IntRange(0, 64),
    default=1,
    show_default=True,
    help="Workers to start, on consecutive HTTP ports.",
)
def start_stack(settings: Settings, data_directory: Path, worker_count: int) -> None:
    """Start Apache Kafka, Redis and workers on this machine."""
    _require_local_extra()
    with suppress(KeyboardInterrupt), run_stack(settings, data_directory, worker_count) as processes:
        click.echo(
            f"Kafka is at {settings.kafka} and Redis at {settings.redis_address}; Ctrl-C stops them", err=True
        )
        if worker_count:
            click.echo(f"The dashboard is at {settings.url}", err=True)
        click.echo("ready")
        while True:
            time.sleep(PROCESS_POLL_INTERVAL_SECONDS)
            for process in processes:
                process.check_running()


@click.command("worker", cls=SettingsCommand)
def start_worker(settings: Settings) -> None:
    """Run one worker against any Kafka and Redis."""
    require_free_port(settings.http_host, settings.http_port, server_name="the worker", flag="--http-port")
    with suppress(KeyboardInterrupt):
        run_coroutine(run_worker(settings))


@click.command("compile")
def compile_kernels() -> None:
    """Compile the kernels for this CPU now, which a first training would do otherwise."""
    with show_progress("Compiling"):
        warmup.compile_kernels()


def _require_local_extra() -> None:
    """Fail with an installation hint unless the packages of the `local` extra are installed."""
    if not all(map(find_spec, ("filelock", "platformdirs", "rattler"))):
        raise click.ClickException(
            "the local stack needs an extra: install hybridrec again as hybridrec[local]"
        )


COMMANDS = [start_demo, start_stack, start_worker, compile_kernels]
