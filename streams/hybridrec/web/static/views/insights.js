// The insights view: signal importances, cold items with their audiences, irrelevant tags and tastes.

import { useState } from "preact/hooks";
import { Bar, BarList } from "../components/bar-list.js";
import { Card, Chips, Headline, Placeholder, ResourceStatus } from "../components/card.js";
import { ItemLink, UserLink } from "../components/links.js";
import { fetchJson, fetchProducts } from "../lib/api.js";
import { capitalizeText, formatInteger, formatPercent } from "../lib/format.js";
import { html } from "../lib/html.js";
import { getTasteName } from "../lib/terms.js";
import { useResource } from "../lib/use-resource.js";
import { NoModelCard } from "./setup.js";

const INITIAL_TASTE_COUNT = 12;
// What each signal says about an item, by the signal's name in /v1/learned.
const SIGNAL_LABELS = {
  "popular and trending": "It sells well at the moment",
  "bought together": "It is bought together with their items",
  "bought before": "They have bought it before",
  "what follows what": "It is often bought soon after their items",
  "what comes next": "It continues their latest events",
  "shared words": "It shares tags or words with their items",
  "same group": "It is of a brand that they buy",
  "newly launched": "It is newly launched",
  "who else buys it (ALS)": "Similar customers buy it (ALS)",
  "who else buys it (SVD)": "Similar customers buy it (SVD)",
  "foreseen from its kin": "Items described like it suit them",
  "foreseen from its traits": "Its description suits them",
  "tastes from purchases and tags": "It fits their tastes, by purchases and tags",
  "tastes from groups and features": "It fits their tastes, by brands and features",
};

async function loadReport() {
  const report = await fetchJson("learned");
  const itemIds = [
    ...report.arrivals.map(({ item }) => item),
    ...report.tastes.flatMap(({ items }) => items),
  ];
  return { report, products: await fetchProducts(itemIds) };
}

function SignalCard({ importanceBySignal }) {
  const description = "How much each reason counts when an item is ranked for a customer.";
  const bars = Object.entries(importanceBySignal)
    .map(([name, value]) => ({
      key: name,
      label: SIGNAL_LABELS[name] ?? capitalizeText(name),
      value,
      text: formatPercent(value),
    }))
    .toSorted((left, right) => right.value - left.value);
  return html`<${Card} title="What drives the lists" span="6" description=${description}>
    <${BarList} bars=${bars} />
  <//>`;
}

function ColdItemCard({ coldItems, products }) {
  const description = "Items with few or no buyers yet, and the customers most likely to want them.";
  const renderItem = ({ item, users }) => html`
    <li key=${item}>
      <${ItemLink} id=${item} products=${products} />
      <${Chips} labels=${users.map(({ user }) => html`<${UserLink} id=${user} />`)} />
    </li>
  `;
  const content = coldItems.length
    ? html`<ul class="rows">${coldItems.map(renderItem)}</ul>`
    : html`<${Placeholder}>No item on sale is waiting for buyers.<//>`;
  return html`<${Card} title="New items and their audiences" span="6" description=${description}>
    ${content}
  <//>`;
}

function IrrelevantTagCard({ tags, count }) {
  const caption = count > tags.length ? `in all, of which the ${tags.length} most used are:` : "in all";
  const content = html`
    <${Headline} value=${formatInteger(count)} caption=${caption} />
    <${Chips} labels=${tags.map(({ tag }) => tag)} />
  `;
  const description = "Tags that say nothing about who buys an item. They are ignored.";
  return html`
    <${Card} title="Irrelevant tags" description=${description}>
      ${count ? content : html`<${Placeholder}>No tag was found irrelevant.<//>`}
    <//>
  `;
}

function TasteCard({ tastes, products }) {
  const [showsAll, setShowsAll] = useState(false);
  const description = "Groups of items that the same customers buy, each with its share of all purchases.";
  const renderItem = (item) => html`<li key=${item}><${ItemLink} id=${item} products=${products} /></li>`;
  const renderTaste = (taste) => html`
    <li key=${taste.number}>
      <h3 class="split">
        <span>${getTasteName(taste, products)}</span> <span>${formatPercent(taste.share)}</span>
      </h3>
      <${Bar} fraction=${taste.share / tastes[0].share} />
      <ul>${taste.items.map(renderItem)}</ul>
    </li>
  `;
  const hasMore = tastes.length > INITIAL_TASTE_COUNT;
  const toggle = html`<button aria-expanded=${showsAll} onClick=${() => setShowsAll(!showsAll)}>
    ${showsAll ? "Show fewer" : `Show all ${tastes.length}`}
  </button>`;
  return html`
    <${Card} title="Tastes" description=${description} action=${hasMore && toggle}>
      <ul class="tastes">${(showsAll ? tastes : tastes.slice(0, INITIAL_TASTE_COUNT)).map(renderTaste)}</ul>
    <//>
  `;
}

function ReportCards({ modelVersion }) {
  const resource = useResource(loadReport, [modelVersion]);
  const { report, products } = resource.data ?? {};
  return html`
    <${ResourceStatus} resource=${resource} />
    ${
      report?.model > 0 &&
      html`
      <${SignalCard} importanceBySignal=${report.signals} />
      <${ColdItemCard} coldItems=${report.arrivals} products=${products} />
      <${TasteCard} tastes=${report.tastes} products=${products} />
      <${IrrelevantTagCard} tags=${report.irrelevant} count=${report.irrelevant_count} />
    `
    }
  `;
}

export function InsightsView({ overview }) {
  if (!overview.served_model) return html`<${NoModelCard} overview=${overview} />`;
  return html`<${ReportCards} modelVersion=${overview.served_model} />`;
}
