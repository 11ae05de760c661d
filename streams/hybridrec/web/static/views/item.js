// One item: its catalogue fields and sales, its tags, similar items and audience.

import { BarList } from "../components/bar-list.js";
import { Badge, Card, Chips, Headline, Placeholder, ResourceStatus } from "../components/card.js";
import { UserLink } from "../components/links.js";
import { ProductList, listProductLabels } from "../components/product-list.js";
import { fetchJson, fetchProducts } from "../lib/api.js";
import { formatInteger, formatPercent, formatAmount } from "../lib/format.js";
import { html } from "../lib/html.js";
import { useResource } from "../lib/use-resource.js";

const AUDIENCE_SIZE = 10;
const MAX_TAG_COUNT = 40;
const UNKNOWN_RELEVANCE = 0.5; // of a tag that the model has not seen; a lower one is irrelevant

async function loadItem(itemId) {
  const path = `items/${encodeURIComponent(itemId)}`;
  const [{ tags }, sales, similar, audience] = await Promise.all([
    fetchJson(path),
    fetchJson(`${path}/sales`),
    fetchJson(`${path}/similar`),
    fetchJson(`${path}/audience?top=${AUDIENCE_SIZE}`),
  ]);
  const products = await fetchProducts([itemId, ...similar.items.map(({ item }) => item)]);
  return { product: products.get(itemId), tags, sales, similarItems: similar.items, audience, products };
}

function CountHeadline({ count, noun }) {
  return html`<${Headline} value=${formatInteger(count)} caption=${count === 1 ? noun : `${noun}s`} />`;
}

function ProductCard({ product, sales: { purchases: purchaseCount, buyers: buyerCount } }) {
  const badge = html`<${Badge} tone=${product.on_sale ? "success" : "warning"}>
    ${product.on_sale ? "On sale" : "Not on sale"}
  <//>`;
  return html`
    <${Card} title=${product.title || product.item} description="Item ${product.item}" action=${badge}>
      <div class="figures">
        <${CountHeadline} count=${purchaseCount} noun="purchase" />
        ${buyerCount != null && html`<${CountHeadline} count=${buyerCount} noun="buyer" />`}
        ${product.price != null && html`<${Headline} value=${formatAmount(product.price)} caption="price" />`}
      </div>
      <${Chips} labels=${listProductLabels(product)} />
    <//>
  `;
}

function AudienceCard({ audience: { users, source } }) {
  const description =
    source === "popular"
      ? "Nothing is known about this item yet, so these are simply active customers."
      : "The customers most likely to buy it, each compared with the first.";
  const bars = users.map(({ user, score }) => ({
    key: user,
    label: html`<${UserLink} id=${user} />`,
    value: score,
    text: formatPercent(score / users[0].score),
  }));
  return html`
    <${Card} title="Likely buyers" span="5" description=${description}>
      ${bars.length ? html`<${BarList} bars=${bars} />` : html`<${Placeholder}>There are none yet.<//>`}
    <//>
  `;
}

function TagCard({ tags }) {
  const groups = [
    { title: "Relevant", isMember: ({ relevance }) => relevance > UNKNOWN_RELEVANCE },
    { title: "Too new to judge", isMember: ({ relevance }) => relevance === UNKNOWN_RELEVANCE },
    { title: "Ignored as irrelevant", isMember: ({ relevance }) => relevance < UNKNOWN_RELEVANCE },
  ];
  function renderGroup({ title, isMember }) {
    const labels = tags.filter(isMember).map(({ tag }) => tag);
    if (!labels.length) return null;
    const hiddenLabels = labels.splice(MAX_TAG_COUNT);
    if (hiddenLabels.length) labels.push(`and ${formatInteger(hiddenLabels.length)} more`);
    return html`<li key=${title}><h3>${title}</h3><${Chips} labels=${labels} /></li>`;
  }
  return html`
    <${Card} title="Tags" description="A tag is relevant if it helps to tell who buys an item.">
      <ul class="rows">${groups.map(renderGroup)}</ul>
    <//>
  `;
}

export function ItemCards({ itemId }) {
  const resource = useResource(() => loadItem(itemId), []);
  const { product, tags, sales, similarItems, audience, products } = resource.data ?? {};
  return html`
    <${ResourceStatus} resource=${resource} />
    ${
      product &&
      html`
      <${ProductCard} product=${product} sales=${sales} />
      <${Card} title="Similar items" span="7" description="Bought by the same customers, or described alike.">
        <${ProductList} entries=${similarItems} products=${products} />
        ${!similarItems.length && html`<${Placeholder}>There are none yet.<//>`}
      <//>
      <${AudienceCard} audience=${audience} />
      ${tags.length > 0 && html`<${TagCard} tags=${tags} />`}
    `
    }
  `;
}
