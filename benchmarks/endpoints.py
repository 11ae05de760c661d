"""The latency of every HTTP route, and the duration of every command."""

import json
import urllib.request
from pathlib import Path
from statistics import median
from urllib.parse import quote

import polars as pl

import data
import local

SAMPLE_SIZE = 15
BASKET_SIZE = 3
CAMPAIGN_ITEMS = 200
REPEAT_COUNT = 3  # of a route without parameters
USER_ROUTES = (
    "/v1/users/{}/recommendations?top=11",  # not the length of a published list, which is cached
    "/v1/users/{}/recommendations?explain=true",
    "/v1/users/{}/buy-again",
    "/v1/new-arrivals?user={}",
    "/v1/users/{}",
    "/v1/users/{}/history",
)
ITEM_ROUTES = (
    "/v1/items/{}/similar",
    "/v1/items/{}/bought-together",
    "/v1/items/{}/audience",
    "/v1/items/{}",
    "/v1/items/{}/sales",
    "/v1/search?q={}",
)
PLAIN_ROUTES = (
    "/v1/trending",
    "/v1/experiments",
    "/v1/status",
    "/v1/overview",
    "/v1/outcome",
    "/v1/learned",
    "/v1/dead-letters",
    "/v1/scenarios",
    "/v1/models",
    "/metrics",
)


def send_request(url: str, body: object = None) -> None:
    """GET `url`, or POST the JSON of `body` to it, and read the whole response."""
    with urllib.request.urlopen(url, body and json.dumps(body).encode()) as response:
        response.read()


def report_latencies(deployment: local.Deployment, purchases: pl.DataFrame) -> None:
    """Print each route's median and maximum latency, for users and items sampled from `purchases`."""
    sample = purchases.sample(SAMPLE_SIZE, seed=0)
    items = sample["item"].to_list()
    baskets = [items[start : start + BASKET_SIZE] for start in range(SAMPLE_SIZE - BASKET_SIZE)]
    requests_by_name: dict[str, list[tuple[str, object]]] = {}
    for routes, ids in (
        (USER_ROUTES, sample["user"]),
        (ITEM_ROUTES, items),
        (PLAIN_ROUTES, [""] * REPEAT_COUNT),
    ):
        for route in routes:
            requests_by_name[route] = [(route.format(quote(value, safe="")), None) for value in ids]
    for route in ("/v1/recommendations", "/v1/products", "/v1/titles"):
        requests_by_name[f"POST {route}"] = [(route, {"items": basket}) for basket in baskets]
    campaign_items = purchases["item"].unique().sort().shuffle(0).head(CAMPAIGN_ITEMS).to_list()
    requests_by_name[f"a campaign of {len(campaign_items)} items"] = [
        ("/v1/audiences", {"items": campaign_items})
    ]

    base_url = deployment.settings.url
    for name, requests in requests_by_name.items():
        latencies = [data.measure_seconds(send_request, base_url + path, body) for path, body in requests]
        data.print_row(name, f"{median(latencies) * 1000:,.1f} ms, at most {max(latencies) * 1000:,.0f}")


def report_commands(deployment: local.Deployment) -> None:
    """Print the duration of each command that needs a running worker or servers, other than `train`."""
    version = deployment.read_model_version()
    commands = ["--help", "status", "check", "models", f"pin {version}", "release", "replay", "accept-gap"]
    for command in [*commands, "tail models --idle 0.5"]:
        data.print_row(f"`{command}`", f"{deployment.run_command(*command.split()):.2f} s")


def report_file_commands(deployment: local.Deployment, directory: Path) -> None:
    """Print the duration of each command that fits models to the files in `directory`."""
    file_options = [f"--{kind}={path}" for kind, path in data.find_files(directory).items()]
    for command in ("relevance", "recommend", "evaluate"):
        output_option = f"--out={deployment.scratch_directory / command}"
        seconds = deployment.run_command(command, *file_options, output_option)
        data.print_row(f"`{command}`", f"{seconds:.1f} s")


def report_backup_and_restore(deployment: local.Deployment) -> None:
    """Print the durations of `backup` and `restore`. No worker may be running."""
    backup_path = deployment.scratch_directory / "backup"
    data.print_row("`backup`", f"{deployment.run_command('backup', backup_path):.1f} s")
    data.print_row("`restore`", f"{deployment.run_command('restore', backup_path, '--replace'):.1f} s")


def run_benchmark() -> None:
    """Time every route and command on the directory that the command line names."""
    parser = data.create_parser(__doc__)
    parser.add_argument("--files", action="store_true", help="also the commands that fit models to files")
    arguments = parser.parse_args()
    with local.run_deployment(arguments.directory) as deployment:
        data.print_header("route or command", "time")
        with deployment.run_steady_worker():
            report_latencies(deployment, data.read_table(arguments.directory, "purchases"))
            report_commands(deployment)
        report_backup_and_restore(deployment)
        if arguments.files:
            report_file_commands(deployment, arguments.directory)


if __name__ == "__main__":
    run_benchmark()
