// The quality view: the live hit rate, and how widely the published lists spread over the catalogue.

import { Bar, BarList } from "../components/bar-list.js";
import { Card, Headline, Placeholder, ResourceStatus } from "../components/card.js";
import { LineChart } from "../components/line-chart.js";
import { ItemLink } from "../components/links.js";
import { fetchJson, fetchProducts } from "../lib/api.js";
import { formatCount, formatDecimal, formatInteger, formatPercent, formatUtcDate } from "../lib/format.js";
import { html } from "../lib/html.js";
import { useResource } from "../lib/use-resource.js";
import { formatSampleTime } from "./sample-cards.js";

const REFRESH_INTERVAL_MS = 10000;
const DAY_MS = 86400000;
const NO_LISTS = html`<${Placeholder}>No list has been published yet.<//>`;

async function loadOutcome() {
  const outcome = await fetchJson("outcome");
  return { outcome, products: await fetchProducts(outcome.hubs.map(({ item }) => item)) };
}

function sumField(records, field) {
  return records.reduce((sum, record) => sum + record[field], 0);
}

/** Both hit rates: by day if there are several `days`, and otherwise cumulative, from `samples`. */
function HitRateChart({ days, samples }) {
  const isDaily = days.length > 1;
  const points = (isDaily ? days : samples).filter((point) => point.judged);
  const series = [
    { label: "hybridrec", values: points.map((point) => point.hits / point.judged) },
    { label: "Best sellers", values: points.map((point) => point.popular_hits / point.judged) },
  ];
  const xAxis = isDaily
    ? {
        xValues: points.map(({ day }) => Date.parse(day) / DAY_MS),
        formatX: (day) => formatUtcDate(day * DAY_MS),
      }
    : { xValues: points.map(({ time }) => time), formatX: formatSampleTime, isTime: true };
  const props = { ...xAxis, series, formatY: formatPercent, height: 200 };
  return html`<${LineChart} key=${String(isDaily)} label="Hit rate over time" ...${props} />`;
}

function HitRateCard({ days, samples }) {
  const description =
    "How often an item that a customer bought for the first time was already in their list. " +
    "The same purchases are also checked against a plain list of best sellers.";
  const purchaseCount = sumField(days, "judged");
  const hitRate = formatPercent(sumField(days, "hits") / purchaseCount);
  const baselineRate = formatPercent(sumField(days, "popular_hits") / purchaseCount);
  const caption = `against ${baselineRate} for best sellers, on ${formatCount(purchaseCount, "purchase")}`;
  const content = purchaseCount
    ? html`<${Headline} value=${hitRate} caption=${caption} />
        <${HitRateChart} days=${days} samples=${samples} />`
    : html`<${Placeholder}>This appears once a customer who has a list buys something new.<//>`;
  return html`<${Card} title="Live hit rate" description=${description}>${content}<//>`;
}

function CoverageCard({ outcome: { shown: coveredCount, on_sale: eligibleCount, lists: listCount } }) {
  const description = "The share of the items on sale that are recommended to at least one customer.";
  const coverage = coveredCount / eligibleCount;
  const caption = `${formatInteger(coveredCount)} of ${formatCount(eligibleCount, "item")}`;
  const content = html`
    <${Headline} value=${formatPercent(coverage)} caption=${caption} />
    <${Bar} fraction=${coverage} />
    <p class="description">From ${formatCount(listCount, "published list")}.</p>
  `;
  return html`<${Card} title="Coverage" span="6" description=${description}>
    ${listCount ? content : NO_LISTS}
  <//>`;
}

function VarietyCard({ outcome: { entropy, lists: listCount } }) {
  const description =
    "How many different items lead the lists, in effect. At 1, everyone sees the same item first.";
  const content = html`
    <${Headline} value=${formatInteger(Math.exp(entropy))} caption="different first items" />
    <p class="description">
      The first items are as varied as that many equally likely ones: an entropy of ${formatDecimal(entropy)}.
    </p>
  `;
  return html`<${Card} title="Variety" span="6" description=${description}>
    ${listCount ? content : NO_LISTS}
  <//>`;
}

function HubCard({ hubs, products }) {
  const description =
    "The share of lists that hold each item. An item in nearly every list is not a personal choice.";
  const bars = hubs.map(({ item, score }) => ({
    key: item,
    label: html`<${ItemLink} id=${item} products=${products} />`,
    value: score,
    text: formatPercent(score),
  }));
  return html`
    <${Card} title="Most recommended items" description=${description}>
      ${bars.length ? html`<${BarList} bars=${bars} maxValue=${1} />` : NO_LISTS}
    <//>
  `;
}

export function QualityView({ overview }) {
  const resource = useResource(loadOutcome, [], REFRESH_INTERVAL_MS);
  const { outcome, products } = resource.data ?? {};
  return html`
    <${ResourceStatus} resource=${resource} />
    ${
      outcome &&
      html`
      <${HitRateCard} days=${outcome.days} samples=${overview.samples} />
      <${CoverageCard} outcome=${outcome} />
      <${VarietyCard} outcome=${outcome} />
      <${HubCard} hubs=${outcome.hubs} products=${products} />
    `
    }
  `;
}
