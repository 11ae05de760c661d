// The deployment's state, which every view shows above its content.

import { formatCount, formatElapsed } from "../lib/format.js";
import { html } from "../lib/html.js";
import { Badge, Message } from "./card.js";

const STATES = {
  unreachable: { tone: "error", label: "No connection" },
  failing: { tone: "error", label: "Needs attention" },
  starting: { tone: "neutral", label: "Connecting" },
  empty: { tone: "neutral", label: "No events yet" },
  catching_up: { tone: "warning", label: "Catching up" },
  untrained: { tone: "warning", label: "No model yet" },
  idle: { tone: "neutral", label: "No recent events" },
  healthy: { tone: "success", label: "Healthy" },
};

/** Badges for a training in progress, a pending republish and a pin. */
function ActivityBadges({ overview: { summary, samples, pinned: isPinned, model } }) {
  const { backfill_lists: listCount = 0 } = samples.at(-1) ?? {};
  const elapsed = summary.training_since && ` for ${formatElapsed(summary.training_since)}`;
  return html`
    ${summary.training && html`<${Badge} tone="info">Training${elapsed}<//>`}
    ${listCount > 0 && html`<${Badge} tone="info">Republishing ${formatCount(listCount, "list")}<//>`}
    ${isPinned && html`<a class="badge warning" href="#models">Pinned to model ${model?.model}</a>`}
  `;
}

/** The state and the activities of `overview`, which is undefined until the first response. */
export function StatusBadges({ overview, isUnreachable }) {
  const state = isUnreachable ? "unreachable" : (overview?.summary.state ?? "starting");
  const { tone, label } = STATES[state];
  return html`
    <div class="status-badges">
      ${overview && !overview.isStale && html`<${ActivityBadges} overview=${overview} />`}
      <span id="status" class="badge state ${tone}" role="status">${label}</span>
    </div>
  `;
}

/** The `problems` of the deployment, as a live region. */
export function ProblemList({ problems }) {
  const entries = problems.map((problem) => html`<li key=${problem}><${Message} text=${problem} /></li>`);
  return html`<div id="problems" aria-live="polite">
    ${entries.length > 0 && html`<ul class="notice error">${entries}</ul>`}
  </div>`;
}
