// A ranked list of products, with their prices, attributes and reasons.

import { formatAmount } from "../lib/format.js";
import { html } from "../lib/html.js";
import { removeRedundantTerms } from "../lib/terms.js";
import { Badge, Chips } from "./card.js";
import { ItemLink } from "./links.js";

/** Return the ids that a ProductList of `entries` needs the products of. */
export function listMentionedIds(entries) {
  return entries.flatMap(({ item, reasons }) => [
    item,
    ...(reasons?.purchases ?? []).map((cause) => cause.item),
  ]);
}

/** Return a label for the group, each category and each attribute of `product`. */
export function listProductLabels({ group, categories, attributes }) {
  const attributeLabels = Object.entries(attributes).map(([name, values]) => `${name}: ${values.join(", ")}`);
  return [group, ...categories, ...attributeLabels].filter(Boolean);
}

/** The history items, and the tags or title words, to which a recommendation is attributed. */
function Reasons({ reasons: { purchases, tags }, products }) {
  const links = purchases.map(({ item }, index) => [
    index ? ", " : "Because of ",
    html`<${ItemLink} id=${item} products=${products} />`,
  ]);
  const terms = removeRedundantTerms(tags.map(({ tag }) => tag)).map((term) => `“${term}”`);
  return html`
    ${links.length > 0 && html`<p class="reasons">${links}</p>`}
    ${terms.length > 0 && html`<p class="reasons">Shares ${terms.join(", ")} with their history</p>`}
  `;
}

/**
 * @param {object} props
 * @param {{item: string, reasons?: object, promoted?: boolean}[]} props.entries In rank order.
 * @param {Map<string, object>} props.products The result of `fetchProducts`.
 * @param {boolean} [props.showsAttributes]
 */
export function ProductList({ entries, products, showsAttributes = false }) {
  function renderEntry({ item, reasons, promoted: isPromoted }) {
    const product = products.get(item);
    return html`
      <li key=${item}>
        <div>
          <p class="product-title">
            <${ItemLink} id=${item} products=${products} />
            ${product?.title && html`<span class="product-id">${item}</span>`}
            ${isPromoted && html`<${Badge} tone="info">Promoted<//>`}
            ${product?.on_sale === false && html`<${Badge} tone="warning">Not on sale<//>`}
          </p>
          ${reasons && html`<${Reasons} reasons=${reasons} products=${products} />`}
          ${showsAttributes && product && html`<${Chips} labels=${listProductLabels(product)} />`}
        </div>
        ${
          product?.price != null &&
          html`<span class="price"><small>Price</small> ${formatAmount(product.price)}</span>`
        }
      </li>
    `;
  }
  return html`<ol class="product-list">
    ${entries.map(renderEntry)}
  </ol>`;
}
