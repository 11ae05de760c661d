// The overview: exact counts, throughput and latency, rejected input, and the workers.

import { Card, Chips, Headline, Placeholder } from "../components/card.js";
import { MISSING_VALUE, formatElapsed, formatInteger } from "../lib/format.js";
import { html } from "../lib/html.js";
import { DeadLetterCard, IgnoredFieldCard } from "./input-errors.js";
import { SampleCards } from "./sample-cards.js";
import { SetupCard } from "./setup.js";

/** The exact counts of `overview`. `sample` is its current one, if it has any. */
function Counts({ overview, sample }) {
  const lastEventTime = overview.summary.last_event;
  const eventNote = sample?.purchases && lastEventTime ? `Latest ${formatElapsed(lastEventTime)} ago` : null;
  const counts = [
    { label: "Events", value: sample?.purchases, note: eventNote ?? "Purchases, views and others" },
    { label: "Users", value: sample?.users, note: "With at least one event" },
    { label: "Items", value: sample && overview.items, note: "Described, tagged or bought" },
    { label: "Tags", value: sample?.tags, note: "Tag events counted" },
  ];
  const renderCount = ({ label, value, note }) => html`
    <div class="card">
      <dt>${label}</dt>
      <dd class="count">${formatInteger(value)}</dd>
      <dd class="description">${note}</dd>
    </div>
  `;
  return html`<dl class="counts span-12">${counts.map(renderCount)}</dl>`;
}

function WorkerCard({ overview: { workers, isStale } }) {
  const renderWorker = ({ name, roles, started }) => html`
    <li key="${name} ${started}">
      <p class="split"><b>${name}</b> <span class="description">up ${formatElapsed(started)}</span></p>
      <${Chips} labels=${roles} />
    </li>
  `;
  const content = isStale
    ? html`<${Placeholder}>Unknown until the connection is back.<//>`
    : html`<ul class="rows">${workers.map(renderWorker)}</ul>`;
  return html`
    <${Card} title="Workers" span="6" description="The processes that count events, train and serve lists.">
      <${Headline} value=${isStale ? MISSING_VALUE : workers.length} caption=${!isStale && "running"} />
      ${content}
    <//>
  `;
}

export function OverviewView({ overview }) {
  const sample = overview.isStale ? undefined : overview.samples.at(-1);
  const needsSetup = sample && !sample.model;
  const hasInput = overview.samples.some(({ read }) => read > 0);
  return html`
    ${needsSetup && html`<${SetupCard} overview=${overview} />`}
    <${Counts} overview=${overview} sample=${sample} />
    ${hasInput && html`<${SampleCards} samples=${overview.samples} current=${sample} />`}
    <${DeadLetterCard} countsByCode=${overview.dead_letters} />
    <${IgnoredFieldCard} countsByField=${overview.ignored_fields} />
    <${WorkerCard} overview=${overview} />
  `;
}
