"""The base of all commands: a flag for each setting, signal handling, and one-line error reports."""

import signal
from collections.abc import Coroutine
from functools import cached_property
from typing import Any, override
lazy import asyncio

import click
lazy import uvloop

lazy from hybridrec.domain.scenarios import Scenarios
lazy from hybridrec.errors import Problem
lazy from hybridrec.runtime.logs import configure_logging
lazy from hybridrec.settings import Settings, format_default, load_settings
lazy from hybridrec_core.errors import InvalidInputError

CONNECTION_SETTINGS = ("kafka", "redis", "name", "shards")


class SettingsCommand(click.Command):
    """A command that accepts a flag for every setting, and passes its callback a `settings` argument."""

    def __init__(self, *args: Any, visible_settings: tuple[str, ...] = ("",), **kwargs: Any) -> None:
        """`--help` lists the settings whose names start with one of `visible_settings`; by default, all."""
        super().__init__(*args, **kwargs)
        self._visible_settings = visible_settings

    @override
    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *self._setting_options]

    @cached_property
    def _setting_options(self) -> list[click.Option]:
        options = []
        for name, field in Settings.model_fields.items():
            flag = name.replace("_", "-")
            default = format_default(name)
            option = click.Option(
                [f"--{flag}/--no-{flag}" if field.annotation is bool else f"--{flag}"],
                default=None,
                help=f"{field.description}  [default: {default}]" if default else field.description,
                hidden=not name.startswith(self._visible_settings),
            )
            options.append(option)
        return options

    @override
    def invoke(self, ctx: click.Context) -> Any:
        """Load the settings and run the callback. A user-facing error is reported without a traceback."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
        flag_values = {name: ctx.params.pop(name) for name in Settings.model_fields}
        try:
            settings = load_settings(
                {name: value for name, value in flag_values.items() if value is not None}
            )
            if settings.scenarios:
                Scenarios(settings)  # validates them before any server starts
            ctx.params["settings"] = settings
            configure_logging(as_json=settings.log_json)
            return super().invoke(ctx)
        except BrokenPipeError:  # click exits quietly when the reader of standard output has gone
            raise
        except (Problem, InvalidInputError, OSError) as error:
            raise click.ClickException(str(error)) from error


def run_coroutine[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run `coroutine` and return its result. SIGINT and SIGTERM cancel it, then raise KeyboardInterrupt."""

    async def run_with_signal_handlers() -> Result:
        task = asyncio.ensure_future(coroutine)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        return await task

    try:
        return uvloop.run(run_with_signal_handlers())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
