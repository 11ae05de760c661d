"""The `hybridrec` command. Its modules import lazily, so that `--help` starts fast."""

import click

from hybridrec.cli import admin, offline, servers, streaming

main = click.Group(
    "hybridrec",
    [*servers.COMMANDS, *streaming.COMMANDS, *admin.COMMANDS, *offline.COMMANDS],
    help="A recommender that plugs into Kafka. Start with `hybridrec demo`.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(package_name="hybridrec")(main)
