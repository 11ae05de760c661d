// The experiments view: each A/B test's verdict, its arms, and their differences from the control.

import { Badge, Card, Message, ResourceStatus } from "../components/card.js";
import { IntervalPlot } from "../components/interval-plot.js";
import { Table } from "../components/table.js";
import { fetchJson } from "../lib/api.js";
import { createNumberFormatter, formatInteger, formatPercent, formatAmount } from "../lib/format.js";
import { html } from "../lib/html.js";
import { buildHash } from "../lib/router.js";
import { useResource } from "../lib/use-resource.js";

const REFRESH_INTERVAL_MS = 10000;
const EXTERNAL_SCENARIO = "external";
const EXAMPLE_SETTINGS = `[scenarios.home]

[experiments.home-page]
arms = { incumbent = "external", ours = "home" }`;

const formatSigned = createNumberFormatter({ signDisplay: "exceptZero", maximumSignificantDigits: 3 });
const METRICS = {
  conversion: {
    title: "Conversion",
    formatValue: formatPercent,
    formatDifference: (share) => `${formatSigned(100 * share)} points`,
  },
  purchases: { title: "Purchases per user", formatValue: formatAmount, formatDifference: formatSigned },
  revenue: { title: "Revenue per user", formatValue: formatAmount, formatDifference: formatSigned },
};

/** Return the tone, the label and the sentence that sum up `result`, an experiment of /v1/experiments. */
function describeVerdict({ arms, winner, winners, sample_ratio_mismatch: hasMismatch }) {
  const listMetrics = (names) =>
    new Intl.ListFormat("en").format(names.map((name) => METRICS[name].title.toLowerCase()));
  if (hasMismatch) {
    return {
      tone: "error",
      label: "Not reliable",
      text: "Users are not divided as configured: trust no figure.",
    };
  }
  if (winner) {
    const metrics = listMetrics(Object.keys(winners));
    const text = `“${winner}” does better on ${metrics}, by more than chance explains.`;
    return { tone: "success", label: "Has a winner", text };
  }
  if (Object.keys(winners).length) {
    const wins = Object.entries(winners).map(([name, arm]) => `“${arm}” wins on ${listMetrics([name])}`);
    return { tone: "warning", label: "Mixed result", text: `${wins.join("; ")}.` };
  }
  if (arms.some(({ users }) => users > 0)) {
    const text = "No arm is ahead of all the others by more than chance explains. Let it run.";
    return { tone: "neutral", label: "No winner yet", text };
  }
  return { tone: "neutral", label: "Not started", text: "No request has named this experiment yet." };
}

function formatInterval({ low, high }, formatValue) {
  return low == null || high == null ? "too little data" : `${formatValue(low)} to ${formatValue(high)}`;
}

/** Return the columns of the table of `arms`, the first of which is the control. */
function buildColumns(arms) {
  const renderCell = (value, note) =>
    html`<span class="estimate"><span>${value}</span> <small>${note}</small></span>`;
  function renderArm({ arm, scenario }) {
    const source =
      scenario === EXTERNAL_SCENARIO
        ? "The shop's own recommender"
        : html`<a href=${buildHash("preview", { scenario })}>Scenario ${scenario}</a>`;
    return renderCell(html`<b>${arm}</b> ${arm === arms[0].arm && html`<${Badge}>Control<//>`}`, source);
  }
  const renderUsers = ({ users, expected_share: share }) =>
    renderCell(formatInteger(users), `${formatPercent(share)} planned`);
  const metricColumns = Object.entries(METRICS).map(([name, { title, formatValue }]) => ({
    heading: title,
    renderCell: (arm) =>
      renderCell(formatValue(arm.users ? arm[name].mean : null), formatInterval(arm[name], formatValue)),
    isNumeric: true,
  }));
  return [
    { heading: "Arm", renderCell: renderArm },
    { heading: "Users", renderCell: renderUsers, isNumeric: true },
    ...metricColumns,
  ];
}

/** Return the tone and the label of a `difference` from the control. */
function classifyDifference({ low, high }, isReliable) {
  if (!isReliable) return { tone: "neutral", label: "Not reliable" };
  if (low == null || high == null) return { tone: "neutral", label: "Too early" };
  if (low > 0) return { tone: "success", label: "Better" };
  if (high < 0) return { tone: "error", label: "Worse" };
  return { tone: "neutral", label: "Could be chance" };
}

/** The differences of `arm` from `control`, one for each metric. */
function Comparison({ arm, control, isReliable }) {
  function renderMetric([name, { title, formatDifference }]) {
    const difference = arm.difference[name];
    const { tone, label } = classifyDifference(difference, isReliable);
    return html`
      <li key=${name}>
        <p class="split"><span>${title}</span> <${Badge} tone=${tone}>${label}<//></p>
        <b>${formatDifference(difference.mean)}</b>
        <${IntervalPlot} estimate=${difference} tone=${tone} />
        <p class="description">${formatInterval(difference, formatDifference)}</p>
      </li>
    `;
  }
  return html`
    <h3>“${arm.arm}” compared with “${control.arm}”</h3>
    <ul class="comparison">${Object.entries(METRICS).map(renderMetric)}</ul>
  `;
}

function ExperimentCard({ result }) {
  const { experiment: name, arms, warnings, sample_ratio_mismatch: hasMismatch } = result;
  const { tone, label, text } = describeVerdict(result);
  const [control, ...treatments] = arms;
  const renderComparison = (arm) =>
    html`<${Comparison} key=${arm.arm} arm=${arm} control=${control} isReliable=${!hasMismatch} />`;
  return html`
    <${Card} title=${name} action=${html`<${Badge} tone=${tone}>${label}<//>`}>
      <p>${text}</p>
      ${warnings.map((warning) => html`<p class="notice warning"><${Message} text=${warning} /></p>`)}
      <${Table} columns=${buildColumns(arms)} rows=${arms} getKey=${({ arm }) => arm} />
      ${treatments.filter((arm) => arm.users && control.users).map(renderComparison)}
    <//>
  `;
}

function GuideCard({ confidence }) {
  return html`
    <${Card} title="How to read this">
      <p>
        Each user is put in one arm at random. From their first request on, all that they buy counts for that
        arm, whatever they were shown. <b>Conversion</b> is the share of them who bought anything.
      </p>
      <p>
        The range under a figure holds its true value with ${formatPercent(confidence)} confidence,
        however often you look. An arm beats the control once the whole range of their difference is above
        zero. That range is stricter, because several figures and arms are compared at once.
      </p>
    <//>
  `;
}

function NoExperimentCard() {
  return html`
    <${Card} title="No experiment yet" description="An experiment shows which recommender sells more.">
      <p>Add one to <code>hybridrec.toml</code>, and restart the workers:</p>
      <pre>${EXAMPLE_SETTINGS}</pre>
      <p>Then add <code>experiment=home-page</code> to the storefront's requests.</p>
    <//>
  `;
}

export function ExperimentsView() {
  const resource = useResource(() => fetchJson("experiments"), [], REFRESH_INTERVAL_MS);
  const { experiments, confidence } = resource.data ?? {};
  return html`
    <${ResourceStatus} resource=${resource} />
    ${experiments?.map((result) => html`<${ExperimentCard} key=${result.experiment} result=${result} />`)}
    ${experiments?.length > 0 && html`<${GuideCard} confidence=${confidence} />`}
    ${experiments?.length === 0 && html`<${NoExperimentCard} />`}
  `;
}
