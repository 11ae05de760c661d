"""Every Prometheus metric, declared once. The table in the docs is generated from `METRICS`.

A metric of the deployment scope has the same value at every worker, so aggregate it by `max`, not by `sum`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, override

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from hybridrec.domain.events import DEAD_LETTER_CODES
from hybridrec.domain.responses import ModelRecord
from hybridrec.ops.monitor import Monitor, Overview

NAMESPACE = "hybridrec"
SECONDS_PER_MS = 1e-3
LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A counter or a gauge.

    Attributes:
        name: Without the namespace. The suffix `_total` makes it a counter.
        read_value: Returns the value; with a `label`, a value for each label value; None if it is unknown.
    """

    name: str
    description: str
    read_value: Callable[[Monitor, Overview], float | Mapping[str, float] | None]
    scope: Literal["deployment", "worker"] = "deployment"
    label: str | None = None

    @property
    def metric_type(self) -> Literal["counter", "gauge"]:
        return "counter" if self.name.endswith("_total") else "gauge"


class HistogramMetric(NamedTuple):
    name: str
    description: str
    labels: tuple[str, ...]


def _build_sample_metric(name: str, field: str, description: str, *, scale: float = 1) -> Metric:
    """Return a metric whose value is `scale` times the `field` of the latest `Sample`."""

    def read_value(_: Monitor, overview: Overview) -> float | None:
        value = getattr(overview.samples[-1], field) if overview.samples else None
        return None if value is None else value * scale

    return Metric(name=name, description=description, read_value=read_value)


def _build_model_metric(
    name: str, get_value: Callable[[ModelRecord], float | None], description: str
) -> Metric:
    """Return a metric whose value is `get_value` of the active model's record."""

    def read_value(_: Monitor, overview: Overview) -> float | None:
        return get_value(overview.model) if overview.model else None

    return Metric(name=name, description=description, read_value=read_value)


def _read_failing_flags(monitor: Monitor, _: Overview) -> dict[str, bool]:
    """Return whether each agent has a recent error."""
    return {name: health.recent_error is not None for name, health in monitor.task_health.items()}


def _read_stuck_flags(monitor: Monitor, _: Overview) -> dict[str, bool]:
    """Return whether each agent's heartbeat is overdue."""
    stuck_names = monitor.find_stuck_tasks()
    return {name: name in stuck_names for name in monitor.task_health}


def _count_stuck_partitions(monitor: Monitor, _: Overview) -> dict[str, int]:
    """Return the count of stuck partitions of each output topic, and of each input topic that has any."""
    counts = Counter(partition.topic for partition in monitor.stalls.find_stuck_partitions())
    return dict.fromkeys(monitor.stalls.output_topics, 0) | counts


METRICS = [
    _build_sample_metric("events_total", "read", "Events read from Kafka."),
    _build_sample_metric(
        "ingest_seconds_total",
        "read_ms",
        "Ingest latency summed over events: from the Kafka timestamp to the write in Redis.",
        scale=SECONDS_PER_MS,
    ),
    _build_sample_metric("lag_records", "lag", "Consumer lag: records not yet read."),
    _build_sample_metric("refreshes_total", "refreshed", "Lists refreshed because of an event."),
    _build_sample_metric(
        "refresh_seconds_total",
        "refresh_ms",
        "Publish latency summed over refreshes: from the write in Redis to the list in Kafka.",
        scale=SECONDS_PER_MS,
    ),
    _build_sample_metric("lists_owed", "owed", "Users with a pending list update."),
    _build_sample_metric(
        "backfill_lists",
        "backfill_lists",
        "Lists left to check after a new model, catalogue change or setting.",
    ),
    _build_sample_metric("pending_cold_starts", "pending_cold_starts", "Cold-start records left to check."),
    _build_sample_metric("purchases", "purchases", "Events stored in histories."),
    _build_sample_metric("users", "users", "Users who have a history."),
    _build_sample_metric("workers", "workers", "Live workers."),
    _build_sample_metric("redis_bytes", "redis_bytes", "Memory that Redis uses."),
    _build_sample_metric("redis_limit_bytes", "redis_limit_bytes", "Redis's `maxmemory`; 0 for none."),
    _build_sample_metric("judged_total", "judged", "Purchases evaluated for the live hit rate."),
    _build_sample_metric("hits_total", "hits", "Evaluated purchases that were in the user's list."),
    _build_sample_metric(
        "popular_hits_total", "popular_hits", "Evaluated purchases that were in the popular list."
    ),
    Metric(
        name="dead_letters_total",
        description="Records sent to the dead-letter topic.",
        read_value=lambda _, overview: dict.fromkeys(DEAD_LETTER_CODES, 0) | overview.dead_letters,
        label="code",
    ),
    Metric(
        name="ignored_fields_total",
        description="Events with an unknown field, which was ignored, by `KIND.FIELD`.",
        read_value=lambda _, overview: overview.ignored_fields,
        label="field",
    ),
    _build_sample_metric("model", "model", "The version of the model in use."),
    Metric(
        name="model_pinned",
        description="1 while a model is pinned.",
        read_value=lambda _, overview: overview.pinned,
    ),
    _build_model_metric(
        "model_timestamp_seconds",
        lambda record: record.timestamp.timestamp(),
        "When the model in use was trained.",
    ),
    _build_model_metric("model_ndcg", lambda record: record.ndcg, "The holdout NDCG@10 of the model in use."),
    _build_model_metric(
        "training_seconds", lambda record: record.seconds, "The training time of the model in use."
    ),
    Metric(
        name="ingest_stopped",
        description="1 if no worker ingests, a topic was recreated, or records stay unread for a minute.",
        read_value=lambda monitor, overview: monitor.has_ingest_stopped if overview.samples else None,
    ),
    Metric(
        name="stuck_partitions",
        description="Partitions whose last stable offset is held by a hanging transaction.",
        read_value=_count_stuck_partitions,
        label="topic",
    ),
    Metric(
        name="fallback_lists_total",
        description="Lists served without the user's history, because Redis failed or took over a second.",
        read_value=lambda monitor, _: monitor.fallback_list_count,
        scope="worker",
    ),
    Metric(
        name="reachable",
        description="1 if this worker can reach the server.",
        read_value=lambda _, overview: {"kafka": not overview.kafka, "redis": not overview.redis},
        scope="worker",
        label="server",
    ),
    Metric(
        name="agent_failing",
        description="1 if the agent has recently failed and is retrying.",
        read_value=_read_failing_flags,
        scope="worker",
        label="agent",
    ),
    Metric(
        name="agent_stuck",
        description="1 if the agent has sent no heartbeat for `stuck_after` seconds.",
        read_value=_read_stuck_flags,
        scope="worker",
        label="agent",
    ),
]
REQUEST_LATENCY = HistogramMetric("http_request_seconds", "HTTP request latency.", ("route", "status"))


class MetricsExporter(Collector):
    """One worker's metrics, in a separate registry, so that a host app's default registry is unaffected."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._registry = prometheus.CollectorRegistry()
        self._request_latency = prometheus.Histogram(
            name=REQUEST_LATENCY.name,
            documentation=REQUEST_LATENCY.description,
            labelnames=REQUEST_LATENCY.labels,
            namespace=NAMESPACE,
            registry=self._registry,
            buckets=LATENCY_BUCKETS_SECONDS,
        )
        prometheus.ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def record_request(self, route: str, status: int, duration_seconds: float) -> None:
        """Add one HTTP request to the latency histogram. `route` is a path template, which holds no id."""
        self._request_latency.labels(route, status).observe(duration_seconds)

    def render_text(self) -> str:
        """Return every metric in Prometheus's text exposition format."""
        return prometheus.generate_latest(self._registry).decode()

    @override
    def collect(self) -> Iterator[prometheus.Metric]:
        """Yield each of METRICS whose value is known. In a Redis outage, deployment metrics are stale."""
        overview = self._monitor.get_overview()
        for metric in METRICS:
            value = metric.read_value(self._monitor, overview)
            is_stale = metric.scope == "deployment" and overview.redis
            if value is not None and not is_stale:
                yield _build_family(metric, value)


def _build_family(metric: Metric, value: float | Mapping[str, float]) -> prometheus.Metric:
    """Return the Prometheus metric family of `metric`, whose `read_value` has returned `value`."""
    family_class = CounterMetricFamily if metric.metric_type == "counter" else GaugeMetricFamily
    label_names = [metric.label] if metric.label else []
    family = family_class(f"{NAMESPACE}_{metric.name}", metric.description, labels=label_names)
    if isinstance(value, Mapping):
        for label_value, series_value in value.items():
            family.add_metric([label_value], float(series_value))
    else:
        family.add_metric([], float(value))
    return family
