"""Rendering results as text for a terminal, and as a self-contained HTML page."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from operator import attrgetter
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from hybridrec_core.evaluation.results import (
    ColdMetrics,
    Estimate,
    EvaluationResults,
    ReplayResults,
    ReplayStep,
    WarmMetrics,
)
from hybridrec_core.training.schedule import DAY_SECONDS


class Series(NamedTuple):
    """One line of a plot."""

    x: Sequence[float]
    y: Sequence[float]
    y_margins: Sequence[float] | None = None


class Plot(NamedTuple):
    x_label: str
    y_label: str
    series: Mapping[str, Series]  # by method


class Section(NamedTuple):
    """A table, and a plot that only the HTML page shows."""

    title: str
    header: list[str]
    rows: list[list[str]]
    plot: Plot | None = None


class Report(NamedTuple):
    summary: str
    sections: list[Section]


def build_report(results: EvaluationResults) -> Report:
    """Return the tables and plots of an experiment."""
    return Report(_format_summary(results), list(_build_sections(results)))


def build_replay_report(results: ReplayResults) -> Report:
    """Return the tables and plots of a replay: one for all items, and one for new items if any was bought."""
    summary = (
        f"The last {results.event_count:,} events, in {len(results.steps)} steps. Each model is scored on "
        "the step that follows its training. ± is the 95% confidence interval."
    )
    get_scores = attrgetter("query_count", "ndcg")
    sections = [_build_replay_section("All items", results.steps, get_scores, results.ndcg)]
    if results.new_item_ndcg:
        get_scores = attrgetter("new_item_query_count", "new_item_ndcg")
        sections.append(_build_replay_section("New items", results.steps, get_scores, results.new_item_ndcg))
    elif results.new_item_count:
        summary += (
            "\nNew items are not scored: no returning user bought an item that had no buyer when the replay "
            f"began ({results.new_item_count:,} in the catalogue)."
        )
    else:
        summary += "\nNew items are not scored: every item had a buyer when the replay began."
    return Report(summary, sections)


def render_text(report: Report) -> str:
    """Return the summary line and the tables of `report`, with aligned columns."""
    lines = [report.summary]
    for section in report.sections:
        rows = [section.header, *section.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", section.title]
        lines += ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
    return "\n".join(lines) + "\n"


def render_html(report: Report) -> str:
    """Return an HTML page with the tables of `report` and inline SVG plots."""
    template = jinja2.Template((files(__package__) / "report.html").read_text("utf-8"), autoescape=True)
    sections = [(section, _render_svg(section.plot) if section.plot else "") for section in report.sections]
    return str(template.render(summary=report.summary, sections=sections))


def _build_replay_section(
    title: str,
    steps: list[ReplayStep],
    get_scores: Callable[[ReplayStep], tuple[int, dict[str, Estimate]]],
    totals: dict[str, Estimate],
) -> Section:
    """Return a row for each of `steps` that has queries, and one for their `totals`.

    `get_scores` returns a step's query count and its estimates by method.
    """
    scored_steps = [(step, *get_scores(step)) for step in steps]
    scored_steps = [(step, query_count, scores) for step, query_count, scores in scored_steps if query_count]
    rows = [
        [
            datetime.fromtimestamp(step.time_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M"),
            step.training,
            f"{query_count:,}",
            *map(_format_estimate, scores.values()),
        ]
        for step, query_count, scores in scored_steps
    ]
    total_count = sum(query_count for _, query_count, _ in scored_steps)
    rows.append(["all steps", "", f"{total_count:,}", *map(_format_estimate, totals.values())])
    days = [(step.time_ms - steps[0].time_ms) / 1000 / DAY_SECONDS for step, _, _ in scored_steps]
    series = {
        method: _build_series(days, [scores[method] for _, _, scores in scored_steps]) for method in totals
    }
    header = ["from", "training", "lists", *totals]
    return Section(f"{title}: NDCG@10", header, rows, Plot("days", "NDCG@10", series))


def _format_summary(results: EvaluationResults) -> str:
    return (
        f"{results.event_count:,} purchases by {results.user_count:,} users, "
        f"of {results.item_count:,} items. "
        f"Hidden: {results.holdout_description}; {results.query_count:,} lists scored. "
        "± is the 95% confidence interval."
    )


def _build_sections(results: EvaluationResults) -> Iterator[Section]:
    """Yield a section for each part of `results` that is not empty."""
    top = results.top
    accuracy = {
        metrics.method: _build_series(range(1, top + 1), metrics.accuracy) for metrics in results.warm
    }
    yield _build_warm_section("Lists", results.warm, top, Plot("L", "top-L accuracy", accuracy))
    if results.cold:
        yield _build_cold_section(results.cold, top)
    if results.smoothings:
        yield _build_warm_section("Smoothings of continuous pLSI", results.smoothings, top)
    if results.by_topic_count:
        yield _build_topic_count_section(results.by_topic_count, top)


def _build_warm_section(
    title: str, methods: list[WarmMetrics], top: int, plot: Plot | None = None
) -> Section:
    """Return a row for each of `methods`. The gain column is present only if one of them has a gain."""
    header = [
        "method",
        f"NDCG@{top}",
        f"recall@{top}",
        f"top-{top} accuracy",
        "utility",
        "coverage",
        "entropy",
    ]
    rows = [
        [
            metrics.method,
            _format_estimate(metrics.ndcg),
            _format_estimate(metrics.recall),
            _format_estimate(metrics.accuracy[-1]),
            _format_estimate(metrics.utility, ".2f"),
            f"{metrics.coverage:.1%}",
            f"{metrics.entropy:.2f}",
        ]
        for metrics in methods
    ]
    if any(metrics.ndcg_gain for metrics in methods):
        header.append("NDCG gain")
        for row, metrics in zip(rows, methods, strict=True):
            row.append(_format_estimate(metrics.ndcg_gain, "+.4f") if metrics.ndcg_gain else "")
    return Section(title, header, rows, plot)


def _build_cold_section(methods: list[ColdMetrics], top: int) -> Section:
    curves = {metrics.method: Series(*metrics.roc) for metrics in methods}
    return Section(
        title="Cold items: a tenth hidden",
        header=["method", "AUC", f"NDCG@{top}"],
        rows=[
            [metrics.method, _format_estimate(metrics.auc), _format_estimate(metrics.ndcg)]
            for metrics in methods
        ],
        plot=Plot("false positive rate", "true positive rate", curves),
    )


def _build_topic_count_section(by_topic_count: dict[int, list[WarmMetrics]], top: int) -> Section:
    topic_counts = list(by_topic_count)
    ndcg_by_method: dict[str, list[Estimate]] = {}
    for methods in by_topic_count.values():
        for metrics in methods:
            ndcg_by_method.setdefault(metrics.method, []).append(metrics.ndcg)
    series = {method: _build_series(topic_counts, estimates) for method, estimates in ndcg_by_method.items()}
    return Section(
        title=f"NDCG@{top} by number of tastes",
        header=["method", *map(str, topic_counts)],
        rows=[[method, *map(_format_estimate, estimates)] for method, estimates in ndcg_by_method.items()],
        plot=Plot("tastes", f"NDCG@{top}", series),
    )


def _format_estimate(estimate: Estimate, format_spec: str = ".4f") -> str:
    """Return `mean ±margin`. A `+` in `format_spec` applies to the mean only."""
    return f"{estimate.mean:{format_spec}} ±{estimate.margin:{format_spec.lstrip('+')}}"


def _build_series(x: Sequence[float], estimates: list[Estimate]) -> Series:
    return Series(x, [estimate.mean for estimate in estimates], [estimate.margin for estimate in estimates])


def _render_svg(plot: Plot) -> str:
    """Return `plot` as an <svg> element, without the XML prolog."""
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for method, series in plot.series.items():
        axes.errorbar(series.x, series.y, series.y_margins, label=method, capsize=2, elinewidth=0.6)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label, ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    output = io.StringIO()
    figure.savefig(output, format="svg")
    document = output.getvalue()
    return document[document.index("<svg") :]
