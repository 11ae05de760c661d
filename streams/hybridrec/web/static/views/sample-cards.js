// The overview's charts of the last 15 minutes.

import { Card, Headline } from "../components/card.js";
import { LineChart } from "../components/line-chart.js";
import {
  formatCompact,
  formatCount,
  formatDuration,
  formatInteger,
  formatMegabytes,
  formatTimeOfDay,
} from "../lib/format.js";
import { html } from "../lib/html.js";

const SECONDS_PER_MS = 0.001;
const COUNT_AXIS = { formatY: formatInteger, formatTick: formatCompact, isCount: true };

/** Format the `time` of a sample. */
export function formatSampleTime(epochSeconds) {
  return formatTimeOfDay(epochSeconds * 1000);
}

/**
 * Return, for each sample, `scale` times the increase of `numeratorField` over that of `denominatorField`.
 * The ratio is null for the first sample, after a counter reset, and where the denominator did not increase.
 */
function computeDeltaRatios(samples, numeratorField, denominatorField, scale = 1) {
  return samples.map((sample, index) => {
    const previous = samples[index - 1];
    if (!previous) return null;
    const numerator = sample[numeratorField] - previous[numeratorField];
    const denominator = sample[denominatorField] - previous[denominatorField];
    return denominator > 0 && numerator >= 0 ? (scale * numerator) / denominator : null;
  });
}

/** Return the properties of each card. `current` is the last of `samples`, or undefined if that is stale. */
function describeCards(samples, current) {
  const selectField = (field) => samples.map((sample) => sample[field]);
  const eventRates = computeDeltaRatios(samples, "read", "time");
  const ingestSeconds = computeDeltaRatios(samples, "read_ms", "read", SECONDS_PER_MS);
  const publishSeconds = computeDeltaRatios(samples, "refresh_ms", "refreshed", SECONDS_PER_MS);
  const totalSeconds =
    publishSeconds.findLast(Number.isFinite) + (ingestSeconds.findLast(Number.isFinite) ?? 0);
  return [
    {
      title: "Throughput",
      description: "How fast events are being counted.",
      value: formatCompact(current && eventRates.at(-1)),
      caption: "events a second",
      series: [{ label: "Events a second", values: eventRates }],
      yAxis: { formatY: formatCompact },
    },
    {
      title: "Lag",
      description: "Sent to Kafka, and not yet counted.",
      value: formatInteger(current?.lag),
      caption: "records unread",
      series: [{ label: "Unread records", values: selectField("lag") }],
      yAxis: COUNT_AXIS,
    },
    {
      title: "From purchase to list",
      description: "How soon an event updates its user's list.",
      value: formatDuration(current && totalSeconds),
      caption: "on average",
      series: [
        { label: "Counting", values: ingestSeconds },
        { label: "Publishing", values: publishSeconds },
      ],
      yAxis: { formatY: formatDuration },
    },
    {
      title: "Pending lists",
      description: "Lists that lag behind a new event.",
      value: formatInteger(current?.owed),
      caption: "users waiting",
      series: [{ label: "Users waiting", values: selectField("owed") }],
      yAxis: COUNT_AXIS,
    },
    {
      title: "Pending republish",
      description: "Rechecked after a model or item change.",
      value: formatInteger(current?.backfill_lists),
      caption: `lists, ${formatCount(current?.pending_cold_starts, "new item")}`,
      series: [
        { label: "Lists", values: selectField("backfill_lists") },
        { label: "New items", values: selectField("pending_cold_starts") },
      ],
      yAxis: COUNT_AXIS,
    },
    {
      title: "Redis memory",
      description: "Holds histories, items and models.",
      value: formatMegabytes(current?.redis_bytes),
      caption: current?.redis_limit_bytes ? `of ${formatMegabytes(current.redis_limit_bytes)}` : "in use",
      series: [{ label: "In use", values: selectField("redis_bytes") }],
      yAxis: { formatY: formatMegabytes },
    },
  ];
}

/** A card with a chart for each measure of `samples`. `current` is as for `describeCards`. */
export function SampleCards({ samples, current }) {
  const xAxis = { xValues: samples.map(({ time }) => time), formatX: formatSampleTime, isTime: true };
  return describeCards(samples, current).map(
    ({ title, description, value, caption, series, yAxis }) => html`
      <${Card} key=${title} title=${title} description=${description} span="4">
        <${Headline} value=${value} caption=${caption} />
        <${LineChart} label="${title} over time" series=${series} ...${xAxis} ...${yAxis} />
      <//>
    `,
  );
}
