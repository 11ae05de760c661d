// A user's events of every type, latest first, in pages.

import { useState } from "preact/hooks";
import { Badge, Card, Chips, ResourceStatus } from "../components/card.js";
import { ItemLink } from "../components/links.js";
import { fetchJson, fetchProducts } from "../lib/api.js";
import { capitalizeText, formatDateTime, formatDecimal, formatInteger } from "../lib/format.js";
import { html } from "../lib/html.js";
import { useResource } from "../lib/use-resource.js";

const PAGE_SIZE = 20;
const TONES_BY_TYPE = { purchase: "success", return: "warning", dismiss: "warning" };

async function loadPage(userId, offset) {
  const page = await fetchJson(
    `users/${encodeURIComponent(userId)}/history?offset=${offset}&limit=${PAGE_SIZE}`,
  );
  return { ...page, offset, products: await fetchProducts(page.events.map(({ item }) => item)) };
}

function EventRow({ event: { item, type, timestamp, quantity, rating }, products }) {
  return html`
    <li>
      <p><${ItemLink} id=${item} products=${products} /></p>
      <p class="split description">
        <span>
          <${Badge} tone=${TONES_BY_TYPE[type]}>${capitalizeText(type)}<//>
          ${rating != null && ` rated ${formatDecimal(rating)}`}
          ${quantity != null && quantity !== 1 && ` ×${formatDecimal(quantity)}`}
        </span>
        <time datetime=${timestamp}>${formatDateTime(timestamp)}</time>
      </p>
    </li>
  `;
}

/** Buttons that call `onSelect` with the offset of another page than `page`. */
function Pagination({ page: { offset, total, events }, onSelect }) {
  const lastOffset = Math.floor((total - 1) / PAGE_SIZE) * PAGE_SIZE;
  const renderButton = (label, targetOffset) =>
    html`<button aria-disabled=${targetOffset === offset} onClick=${() => onSelect(targetOffset)}>
      ${label}
    </button>`;
  const range = `${formatInteger(offset + 1)}–${formatInteger(offset + events.length)}`;
  return html`
    <div class="pagination">
      <span role="status">${range} of ${formatInteger(total)}</span>
      ${
        total > PAGE_SIZE &&
        html`<span class="actions">
        ${renderButton("Latest", 0)} ${renderButton("Newer", Math.max(offset - PAGE_SIZE, 0))}
        ${renderButton("Older", Math.min(offset + PAGE_SIZE, lastOffset))}
        ${renderButton("Oldest", lastOffset)}
      </span>`
      }
    </div>
  `;
}

export function HistoryCard({ userId }) {
  const [offset, setOffset] = useState(0);
  const resource = useResource(() => loadPage(userId, offset), [offset]);
  const page = resource.data;
  const formatTypeCount = ([type, count]) => `${capitalizeText(type)}: ${formatInteger(count)}`;
  // An event's index from the oldest stays the same when newer events arrive.
  const renderEvent = (event, index) =>
    html`<${EventRow} key=${page.total - page.offset - index} event=${event} products=${page.products} />`;
  return html`
    <${Card} title="History" span="5" description="Every stored event, latest first.">
      <${ResourceStatus} resource=${resource} />
      ${
        page &&
        html`
        <${Chips} labels=${Object.entries(page.counts).map(formatTypeCount)} />
        <${Pagination} page=${page} onSelect=${setOffset} />
        <ol class="rows history">${page.events.map(renderEvent)}</ol>
      `
      }
    <//>
  `;
}
