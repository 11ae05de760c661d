"""Regenerate the manual's reference tables from the code. Each follows a line `<!-- table: NAME -->`."""

import inspect
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from hybridrec.cli import main
from hybridrec.domain.events import DEAD_LETTER_CODES
from hybridrec.ops.metrics import METRICS, REQUEST_LATENCY
from hybridrec.settings import Settings, Source, format_default
from hybridrec.web.openapi import ROUTES

type Row = Sequence[str]

TABLE_PATTERN = re.compile(r"(?P<marker><!-- table: (?P<name>\w+) -->\n)(\|.*\n)*")
KEY_NAMES = {"public": "none", "read_key": "read", "api_key": "API"}


def format_code(text: str | None) -> str:
    """Return `text` as a Markdown code span, or "" if it is empty."""
    return f"`{text}`" if text else ""


def format_table(header: Row, rows: Iterable[Row]) -> str:
    """Return a Markdown table."""
    separator = ["---"] * len(header)
    escaped_rows = ([cell.replace("|", r"\|") for cell in row] for row in (header, separator, *rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in escaped_rows)


def list_choices(annotation: object) -> list[str]:
    """Return the values of each `Literal` in the type `annotation`."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in list_choices(argument)]


def describe_field(field: FieldInfo) -> str:
    """Return the description of `field`, followed by its allowed values unless it names them all."""
    description = field.description or ""
    choices = list_choices(field.annotation)
    if all(choice in description for choice in choices):
        return description
    return f"{description} Values: {', '.join(map(format_code, choices))}."


def get_summary(function: object) -> str:
    """Return the first paragraph of the docstring of `function`, as one line."""
    first_paragraph = (inspect.getdoc(function) or "").split("\n\n")[0]
    return " ".join(first_paragraph.split())


def build_tables() -> dict[str, str]:
    """Return each Markdown table, by the name in its marker."""
    setting_rows = [
        (format_code(name), format_code(format_default(name)), describe_field(field))
        for name, field in Settings.model_fields.items()
    ]
    source_rows = [(format_code(name), describe_field(field)) for name, field in Source.model_fields.items()]
    command_rows = [
        (format_code(name), get_summary(command.callback)) for name, command in main.commands.items()
    ]
    route_rows = [
        (format_code(f"{route.method} {route.path}"), KEY_NAMES[route.access], get_summary(route.handler))
        for route in ROUTES
    ]
    code_rows = [(format_code(code), cause) for code, cause in DEAD_LETTER_CODES.items()]
    metric_rows = [
        (
            format_code(metric.name),
            metric.metric_type,
            metric.scope,
            format_code(metric.label),
            metric.description,
        )
        for metric in METRICS
    ]
    latency_labels = ", ".join(map(format_code, REQUEST_LATENCY.labels))
    latency_row = (
        format_code(REQUEST_LATENCY.name),
        "histogram",
        "worker",
        latency_labels,
        REQUEST_LATENCY.description,
    )
    return {
        "settings": format_table(("setting", "default", "meaning"), setting_rows),
        "source": format_table(("key", "meaning"), source_rows),
        "commands": format_table(("command", "description"), command_rows),
        "routes": format_table(("route", "key", "description"), route_rows),
        "codes": format_table(("code", "cause"), code_rows),
        "metrics": format_table(
            ("`hybridrec_…`", "type", "scope", "labels", "meaning"), [*metric_rows, latency_row]
        ),
    }


def update_tables(page_text: str) -> str:
    """Return `page_text` with the table after each marker regenerated."""
    tables = build_tables()
    return TABLE_PATTERN.sub(lambda match: match["marker"] + tables[match["name"]], page_text)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(update_tables(path.read_text()))
