// Links to the lookup view.

import { html } from "../lib/html.js";
import { buildHash } from "../lib/router.js";

/** A link to the item `id`, with its title in `products`, or else its id. */
export function ItemLink({ id, products }) {
  return html`<a href=${buildHash("lookup", { item: id })}>${products.get(id)?.title || id}</a>`;
}

/** A link to the user `id`. */
export function UserLink({ id }) {
  return html`<a href=${buildHash("lookup", { user: id })}>${id}</a>`;
}
