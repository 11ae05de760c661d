"""The steps of the demo. The first three consume Kafka topics, and the last makes HTTP requests."""

import json
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from hybridrec.client import Client
from hybridrec.demo.simulation import ShopSimulator
from hybridrec.domain.responses import Recommendations
from hybridrec.errors import Problem
from hybridrec.local import stack
from hybridrec.local.process import find_free_port, require_free_port
from hybridrec.runtime.progress import show_progress
from hybridrec.settings import Settings

IDLE_TIMEOUT_SECONDS = 300  # long, because the first run compiles the kernels
MAX_TABLE_ROWS = 6
MAX_PRICE = 10
TRAFFIC_BATCH_SIZE = 5
TRAFFIC_INTERVAL_SECONDS = 0.5
console = Console(highlight=False)


def run_demo(settings: Settings, duration_seconds: float | None) -> None:
    """Run the walkthrough on a temporary stack, then send purchases for `duration_seconds`, or forever."""
    settings = _assign_free_ports(settings)
    with (
        tempfile.TemporaryDirectory(prefix="hybridrec-demo-") as data_directory,
        stack.run_stack(settings, Path(data_directory), workers=1),
        Client(settings) as client,
    ):
        simulator = ShopSimulator()
        published_lists = client.lists(idle=IDLE_TIMEOUT_SECONDS)
        first_list = _show_first_list(client, simulator, published_lists)
        _show_list_update(client, simulator, published_lists, first_list)
        _show_cold_start(client, simulator)
        _show_storefront(client, first_list.user or "")
        console.print("\nThe shop goes on trading; Ctrl-C stops it.")
        console.print(f"[bold]The dashboard is at {settings.url}[/]")
        deadline = time.monotonic() + (math.inf if duration_seconds is None else duration_seconds)
        while time.monotonic() < deadline:
            client.send("purchases", [simulator.generate_purchase() for _ in range(TRAFFIC_BATCH_SIZE)])
            time.sleep(TRAFFIC_INTERVAL_SECONDS)


def _show_first_list(
    client: Client, simulator: ShopSimulator, published_lists: Iterator[Recommendations]
) -> Recommendations:
    """Send the catalogue and the history, then print and return a coffee buyer's first personal list."""
    history = simulator.generate_history()
    client.send("items", simulator.list_items())
    client.send("purchases", history)
    coffee_users = {user for user, interests in simulator.interests.items() if interests == ["coffee"]}
    with show_progress(f"Learning from {len(history):,} purchases (a first run also compiles the kernels)"):
        first_list = _wait_for_record(
            record
            for record in published_lists
            if record.user in coffee_users and record.source == "personal"
        )
    purchased_items = ", ".join(client.user(first_list.user or "").purchases)
    console.print(f"\n[bold]1. A personal list.[/] {first_list.user} has bought {purchased_items}.")
    _print_table({"their list": [scored.item for scored in first_list.items]})
    return first_list


def _show_list_update(
    client: Client,
    simulator: ShopSimulator,
    published_lists: Iterator[Recommendations],
    old_list: Recommendations,
) -> None:
    """Send purchases from another category for the user of `old_list`, and print the list that results."""
    user = old_list.user or ""
    basket = ["camping: tent", "camping: sleeping bag", "camping: gas stove"]
    start_time = time.monotonic()
    sent_at = time.time()
    client.send("purchases", [{"user": user, "item": item} for item in basket])
    new_list = _wait_for_record(
        record for record in published_lists if record.user == user and record.timestamp.timestamp() > sent_at
    )
    latency_ms = (time.monotonic() - start_time) * 1000
    simulator.interests[user].append("camping")
    console.print(
        f"\n[bold]2. A purchase changes it.[/] They buy {', '.join(basket)}. After {latency_ms:.0f} ms:"
    )
    _print_table(
        {
            "before": [scored.item for scored in old_list.items],
            "after": [scored.item for scored in new_list.items],
        }
    )


def _show_cold_start(client: Client, simulator: ShopSimulator) -> None:
    """Tag an item that has no buyers, and print its cold-start record."""
    item = "baking: sourdough starter"
    tags = ("baking", "flour", "sourdough")
    client.tag(item, *tags)
    records = client.cold_starts(idle=IDLE_TIMEOUT_SECONDS)
    cold_start = _wait_for_record(record for record in records if record.item == item and record.users)
    console.print(
        f"\n[bold]3. A new item finds its audience.[/] Nobody has bought {item}, tagged {', '.join(tags)}."
    )
    _print_table(
        {
            "likely buyers": [scored.user for scored in cold_start.users],
            "who are into": [" and ".join(simulator.interests[scored.user]) for scored in cold_start.users],
            "similar items": [scored.item for scored in cold_start.similar],
        }
    )


def _show_storefront(client: Client, user: str) -> None:
    """Print the list of `user` under a price filter, and the complements of an item."""
    price_filter = {"price": {"$lt": MAX_PRICE}}
    item = "camping: tent"
    console.print(f"\n[bold]4. A storefront asks for more.[/] The filter is {json.dumps(price_filter)}.")
    _print_table(
        {
            f"for them, under {MAX_PRICE}": [
                scored.item for scored in client.recommend(user, filter=price_filter).items
            ],
            f"bought together with {item}": [scored.item for scored in client.bought_together(item)],
        }
    )


def _wait_for_record[Record](records: Iterator[Record]) -> Record:
    """Return the first of `records`. Raise a `Problem` if they end, which means an idle timeout."""
    for record in records:
        return record
    raise Problem(f"the worker published nothing for {IDLE_TIMEOUT_SECONDS} seconds")


def _print_table(columns: dict[str, list[str]]) -> None:
    """Print the first MAX_TABLE_ROWS rows of `columns`, which are keyed by heading."""
    table = Table(*columns)
    for row in list(zip(*columns.values(), strict=False))[:MAX_TABLE_ROWS]:
        table.add_row(*row)
    console.print(table)


def _assign_free_ports(settings: Settings) -> Settings:
    """Return `settings` with a free port for each address that the user has not set.

    HTTP keeps its default port if that is free.
    """
    http_port = settings.http_port
    try:
        require_free_port(settings.http_host, http_port, server_name="a worker", flag="--http-port")
    except Problem:
        http_port = find_free_port()
    defaults: dict[str, Any] = {
        "kafka": f"127.0.0.1:{find_free_port()}",
        "redis": f"redis://127.0.0.1:{find_free_port()}",
        "http_port": http_port,
    }
    explicit_values = {name: getattr(settings, name) for name in settings.model_fields_set}
    return Settings(**(defaults | explicit_values))
