// The next step, for a deployment that has no model yet.

import { Badge, Card } from "../components/card.js";
import { formatCount, formatElapsed } from "../lib/format.js";
import { html } from "../lib/html.js";

function SetupStep({ title, isDone, children }) {
  return html`
    <li class=${isDone ? "done" : undefined}>
      <h3>${title} ${isDone && html`<${Badge} tone="success">Done<//>`}</h3>
      ${children}
    </li>
  `;
}

/** Return a sentence about the first training, given the `summary` and the number of events. */
function describeFirstTraining(summary, eventCount) {
  if (summary.training_since) {
    const elapsed = formatElapsed(summary.training_since);
    return `Training has run for ${elapsed}. Until it ends, every user gets the best sellers.`;
  }
  return eventCount ? "Training is about to start." : "Training starts by itself once there are purchases.";
}

/** The steps from an empty store to the first model. `overview` must have a sample. */
export function SetupCard({ overview: { samples, summary, items: itemCount } }) {
  const eventCount = samples.at(-1).purchases;
  const sendInstructions = html`
    <p>Send a file of past orders, with a user and an item in each row:</p>
    <pre>hybridrec send purchases orders.csv</pre>
    <p>Or post events to <code>/v1/events/purchases</code>, or add your own
      Kafka topic to <code>sources</code>.</p>
  `;
  return html`
    <${Card} title="Get started" description="Three steps lead to personal recommendations.">
      <ol class="steps">
        <${SetupStep} title="Send purchases" isDone=${eventCount > 0}>
          ${eventCount ? html`<p>${formatCount(eventCount, "event")} counted.</p>` : sendInstructions}
        <//>
        <${SetupStep} title="Send the catalogue (optional)">
          <p>
            Titles, prices and tags let it filter lists and recommend new items.
            ${itemCount > 0 && ` It knows ${formatCount(itemCount, "item")} so far.`}
          </p>
          <pre>hybridrec send items products.csv</pre>
        <//>
        <${SetupStep} title="Wait for the first model">
          <p>${describeFirstTraining(summary, eventCount)}</p>
          ${summary.training && html`<progress aria-label="Training"></progress>`}
        <//>
      </ol>
    <//>
  `;
}

/** What a view that needs a model shows before the first one. */
export function NoModelCard({ overview: { summary, samples } }) {
  return html`
    <${Card} title="No model yet">
      <p>
        ${describeFirstTraining(summary, samples.at(-1)?.purchases)}${" "}
        <a href="#overview">See the next step</a>.
      </p>
    <//>
  `;
}
