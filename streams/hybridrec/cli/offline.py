"""Commands that need no servers: recommend, relevance and evaluate."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
lazy import msgspec
lazy import numpy as np
lazy import polars as pl
lazy from threadpoolctl import threadpool_limits

from hybridrec.cli.command import SettingsCommand
from hybridrec.cli.file_options import INPUT_FILE, add_read_flags, build_read_options, validate_output_path
from hybridrec_core.data.columns.timestamps import DAY_MS
lazy from hybridrec.domain.catalogue_state import CatalogueState
lazy from hybridrec.domain.events import InvalidEventError
lazy from hybridrec.domain.filters import parse_filters
lazy from hybridrec.domain.offers import OfferIndex
lazy from hybridrec.domain.requests import Ask
lazy from hybridrec.domain.scenarios import Scenarios
lazy from hybridrec.files.loading import LoadedFiles, load_files, load_product_ids, load_ranked_lists
lazy from hybridrec.files.times import TimestampParser
lazy from hybridrec.files.writing import format_csv
lazy from hybridrec.runtime.logs import logger
lazy from hybridrec.runtime.progress import show_progress
lazy from hybridrec.settings import Settings
lazy from hybridrec_core import Model, Shop, fit
lazy from hybridrec_core.data.content import ContentEncoder
lazy from hybridrec_core.evaluation import experiment, replay, report
lazy from hybridrec_core.ranking.pipeline import recommend_items
lazy from hybridrec_core.ranking.topics import get_tag_relevance
lazy from hybridrec_core.training.exploration import ExplorationPolicy

TRAINING_SETTINGS = (
    "model",
    "tastes",
    "sweeps",
    "threads",
    "seed",
    "language",
    "priors",
    "smoothing",
    "gaussians",
    "tempering",
    "feature_power",
    "weights",
    "neutral_rating",
)
RANKING_SETTINGS = (*TRAINING_SETTINGS, "top", "repeats")
LIST_SETTINGS = (*RANKING_SETTINGS, "unseen", "repeat_after_days", "exploration_share")
MAX_TASTE_COUNT = 4096
RELEVANCE_THRESHOLD = 0.5


def _add_dataset_flags[Callback: Callable[..., Any]](callback: Callback) -> Callback:
    """Decorate a command's `callback` with the flags that `_load_dataset_files` takes."""
    add_read_flags(callback)
    click.option("--items", type=INPUT_FILE, help="The catalogue.")(callback)
    click.option("--tags", type=INPUT_FILE, help="Votes for tags on items.")(callback)
    return click.option(
        "--purchases", type=INPUT_FILE, required=True, help="Without timestamps, row order is time order."
    )(callback)


_add_csv_output_flag = click.option(
    "--out",
    "output_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    required=True,
    callback=validate_output_path,
    help="The CSV file to write.",
)


@click.command("recommend", cls=SettingsCommand, visible_settings=LIST_SETTINGS)
@_add_dataset_flags
@_add_csv_output_flag
@click.option("--only", "only_path", type=INPUT_FILE, help="Rank only these items, one id a line.")
@click.option("--scenario", metavar="NAME", help="Follow this scenario of the settings, not `default`.")
def write_recommendations(
    settings: Settings, output_path: Path, only_path: Path | None, scenario: str | None, **dataset_flags: Any
) -> None:
    """Fit a model to files, and write user,item,rank,score for every user."""
    query = _build_query(settings, scenario)
    files = _load_dataset_files(settings, **dataset_flags)
    if query.repeat_after_days and not files.has_timestamps:
        raise click.UsageError("repeat_after_days needs purchases with timestamps")
    now_ms = time.time() * 1000
    catalogue = files.catalogue
    eligible_ids = catalogue.products.keys() - catalogue.find_ineligible(now_ms)
    if only_path:
        eligible_ids &= load_product_ids(only_path, files.read_options, catalogue)
        if not eligible_ids:
            raise click.ClickException(f"{only_path} names no item that may be shown")
    offers = OfferIndex.from_catalogue(catalogue) if query.list_filters() or query.tags else OfferIndex()
    for problem in offers.list_problems(parse_filters(query.list_filters())):
        logger.warning("the scenario has a condition that matches nothing: %s", problem)
    model = _fit_model(files.dataset, settings.model_copy(update={"top": query.top}))
    state = CatalogueState(
        generation=0,
        model=model,
        catalogue=catalogue,
        eligible=model.create_eligible_items(np.array([id in eligible_ids for id in model.item_ids], bool)),
        offers=offers,
        time_ms=now_ms,
    )
    request = state.translate_product_request(query)
    with show_progress(f"Ranking for {len(files.dataset.users):,} users"), threadpool_limits(1):
        lists = recommend_items(state, files.dataset.histories, request, threads=settings.threads)
    columns = lists.to_columns(files.dataset.users, model.item_ids, request.offset)
    output_path.write_text(format_csv(columns), "utf-8")
    click.echo(f"Wrote {len(columns['user']):,} rows to {output_path}")


@click.command("relevance", cls=SettingsCommand, visible_settings=TRAINING_SETTINGS)
@_add_dataset_flags
@_add_csv_output_flag
def write_tag_relevance(settings: Settings, output_path: Path, **dataset_flags: Any) -> None:
    """Write tag,count,relevance: each tag's votes, and 0 to 1, where below 0.5 is irrelevant."""
    dataset = _load_dataset_files(settings, **dataset_flags).dataset
    if settings.priors == "paper":  # there is no tag filter, so relevance comes from the Gibbs sampler
        model = _fit_model(dataset, settings.model_copy(update={"model": "relevance"}))
        encoder = model.encoder
        relevance = get_tag_relevance(model)
    else:
        encoder = ContentEncoder.fit(dataset, settings.options)
        relevance = encoder.tag_relevance
    tag_count = (encoder.tag_counts > 0).sum()
    if not tag_count:
        raise click.ClickException("there are no tags: give --tags, or --items with a tags column")
    tag_indices = (-encoder.tag_counts).argsort(kind="stable")[:tag_count]
    columns = {
        "tag": [encoder.term_labels[index] for index in tag_indices],
        "count": encoder.tag_counts[tag_indices].astype(int),
        # Truncated, because rounding could lift a value to the threshold.
        "relevance": relevance[tag_indices].astype(float) * 10**4 // 1 / 10**4,
    }
    output_path.write_text(format_csv(columns), "utf-8")
    irrelevant_count = (relevance[tag_indices] < RELEVANCE_THRESHOLD).sum()
    click.echo(f"Wrote {tag_count:,} tags to {output_path}; {irrelevant_count:,} are irrelevant")


@click.command("evaluate", cls=SettingsCommand, visible_settings=RANKING_SETTINGS)
@_add_dataset_flags
@click.option(
    "--out",
    "output_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="evaluation",
    callback=validate_output_path,
    show_default=True,
    help="Write OUT.json and OUT.html.",
)
@click.option(
    "--split", metavar="DATE", help="Hold out everything after this date, not each user's last purchase."
)
@click.option(
    "--compare",
    "compare_path",
    type=INPUT_FILE,
    help="Also score these lists (user,item,rank), made from the data before the split.",
)
@click.option("--folds", type=click.IntRange(2, 20), help="Cross-validate over this many random folds.")
@click.option(
    "--smoothing-table", is_flag=True, help="Also run pLSI with each of the eight combinations of smoothings."
)
@click.option("--taste-range", metavar="K,K,...", help="Also run with each of these numbers of tastes.")
@click.option(
    "--replay",
    "should_replay",
    is_flag=True,
    help="Play the latest events through the training schedule, beside a full fit and a frozen model.",
)
def evaluate_models(
    settings: Settings,
    output_path: Path,
    split: str | None,
    compare_path: Path | None,
    folds: int | None,
    smoothing_table: bool,
    taste_range: str | None,
    should_replay: bool,
    **dataset_flags: Any,
) -> None:
    """Evaluate our models and the papers' baselines on your own files.

    All three models run unless --model names one.
    """
    taste_counts = _parse_taste_counts(taste_range or "")
    if folds and (split or compare_path):
        raise click.UsageError(
            "--folds hides purchases at random, so it goes with neither --split nor --compare"
        )
    if should_replay and (split or compare_path or folds or smoothing_table or taste_counts):
        raise click.UsageError(
            "--replay goes with none of --split, --compare, --folds, --smoothing-table and --taste-range"
        )
    files = _load_dataset_files(settings, **dataset_flags)
    if should_replay:
        _replay_files(files, settings, output_path)
        return
    split_time_ms = _parse_split_time(split, files) if split else None
    external_lists = None
    if compare_path:
        external_lists = load_ranked_lists(compare_path, files.read_options, settings, files.catalogue)
    plan = experiment.ExperimentPlan(
        options=settings.options,
        top=settings.top,
        repeats=settings.repeats,
        split_time=split_time_ms,
        fold_count=folds,
        external_lists=external_lists,
        compare_smoothings=smoothing_table,
        topic_counts=taste_counts,
    )
    with show_progress("Evaluating") as report_step:
        results = experiment.run_experiment(files.dataset, plan, report_step)
    _write_report(output_path, results, report.build_report(results))


def _build_query(settings: Settings, scenario: str | None) -> Ask:
    """Return the request that `recommend` makes for every user. Its flags override the `scenario`."""
    context = click.get_current_context()
    flag_values = {
        name: getattr(settings, name)
        for name in ("top", "repeats", "repeat_after_days", "unseen")
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    try:
        return Scenarios(settings).apply_defaults(Ask(scenario=scenario, **flag_values))
    except InvalidEventError as error:
        raise click.UsageError(str(error)) from None


def _replay_files(files: LoadedFiles, settings: Settings, output_path: Path) -> None:
    """Run `evaluate --replay` on `files`."""
    if not files.has_timestamps:
        raise click.UsageError("--replay needs purchases with timestamps")
    plan = replay.ReplayPlan(
        options=settings.options,
        repeats=settings.repeats,
        unseen=settings.unseen,
        exploration=ExplorationPolicy(settings.exploration_share),
    )
    with show_progress("Replaying") as report_step:
        results = replay.run_replay(files.dataset, plan, report_step)
    _write_report(output_path, results, report.build_replay_report(results))


def _write_report(output_path: Path, results: msgspec.Struct, document: report.Report) -> None:
    """Write `results` as OUT.json and `document` as OUT.html, and print the latter's tables."""
    stem = output_path.with_suffix("") if output_path.suffix in (".json", ".html") else output_path
    Path(f"{stem}.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    Path(f"{stem}.html").write_text(report.render_html(document), "utf-8")
    click.echo(f"{report.render_text(document)}\nWrote {stem}.json and {stem}.html")


def _parse_taste_counts(taste_range: str) -> list[int]:
    """Return the numbers in the value of `--taste-range`, or raise BadParameter."""
    counts = taste_range.replace(",", " ").split()
    if not all(count.isdecimal() and 0 < int(count) <= MAX_TASTE_COUNT for count in counts):
        raise click.BadParameter("give numbers of tastes, as in 16,32,64", param_hint="--taste-range")
    return list(map(int, counts))


def _parse_split_time(split: str, files: LoadedFiles) -> int:
    """Return `--split` in epoch milliseconds. A date without a time means the end of that day."""
    if not files.has_timestamps:
        raise click.UsageError("--split needs purchases with timestamps")
    split_time_ms: int | None = TimestampParser(files.read_options).parse_column(pl.Series([split]))[0]
    if split_time_ms is None:
        raise click.BadParameter(f"{split!r} is not a date such as 2026-11-30", param_hint="--split")
    is_date_only = ":" not in split and split_time_ms % DAY_MS == 0
    return split_time_ms + DAY_MS - 1 if is_date_only else split_time_ms


def _load_dataset_files(
    settings: Settings, purchases: Path, tags: Path | None, items: Path | None, **read_flags: Any
) -> LoadedFiles:
    """Load the files that the flags of `_add_dataset_flags` name."""
    return load_files(settings, purchases, tags, items, build_read_options(**read_flags))


def _fit_model(dataset: Shop, settings: Settings) -> Model:
    """Fit the model that a worker would to `dataset`, and show the progress."""
    description = f"Fitting to {len(dataset.histories.items):,} purchases of {len(dataset.items):,} items"
    with show_progress(description) as report_step:
        return fit(
            dataset,
            settings.options,
            exploration=ExplorationPolicy(settings.exploration_share, settings.top),
            progress=report_step,
        )


COMMANDS = [write_recommendations, write_tag_relevance, evaluate_models]
