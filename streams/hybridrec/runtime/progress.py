"""Progress indication for long-running commands."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[str], None]]:
    """Show `description` on standard error: with a spinner on a terminal, otherwise as one line.

    Yields:
        A function that takes the name of the current step, and shows it beside the spinner.
    """
    if not sys.stderr.isatty():
        print(f"{description}...", file=sys.stderr, flush=True)
        yield lambda _: None
        return
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task_id = progress.add_task(description)
        yield lambda step: progress.update(task_id, description=f"{description}: {step}")
