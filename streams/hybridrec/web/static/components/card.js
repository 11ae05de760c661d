// Cards, and the small elements that they hold.

import { useId } from "preact/hooks";
import { html } from "../lib/html.js";

/** A titled section. `description` explains its measure; `span` is its width, in twelfths of the grid. */
export function Card({ title, description, span = 12, action, children }) {
  const titleId = useId();
  return html`
    <section class="card span-${span}" aria-labelledby=${titleId}>
      <div class="card-heading">
        <h2 id=${titleId}>${title}</h2>
        ${action}
      </div>
      ${description && html`<p class="description">${description}</p>`} ${children}
    </section>
  `;
}

/** A card's main figure. */
export function Headline({ value, caption }) {
  return html`<p class="headline"><strong>${value}</strong> <span>${caption}</span></p>`;
}

/** A short label. `tone` is neutral, info, success, warning or error. */
export function Badge({ tone = "neutral", children }) {
  return html`<span class="badge ${tone}">${children}</span>`;
}

/** A row of short `labels`; nothing if there are none. */
export function Chips({ labels }) {
  if (!labels.length) return null;
  return html`<ul class="chips">
    ${labels.map((label) => html`<li>${label}</li>`)}
  </ul>`;
}

/** What a card shows in place of data that does not exist yet. */
export function Placeholder({ children }) {
  return html`<p class="placeholder">${children}</p>`;
}

/** A message from the server, whose `backquoted` parts are shown as code. */
export function Message({ text }) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));
}

/** An error that stays until its cause is gone: `summary`, then the message of `error`, if there is one. */
export function ErrorNotice({ summary, error }) {
  if (!error) return null;
  return html`<p class="notice error" role="alert">
    <strong>${summary}:</strong> <${Message} text=${error.message} />
  </p>`;
}

/** The error of `resource`, a result of `useResource`, or a placeholder until its first response. */
export function ResourceStatus({ resource: { data, error } }) {
  if (error) {
    const summary = data === undefined ? "This cannot be shown" : "This may be out of date";
    return html`<${ErrorNotice} summary=${summary} error=${error} />`;
  }
  return data === undefined ? html`<${Placeholder}>Loading…<//>` : null;
}
