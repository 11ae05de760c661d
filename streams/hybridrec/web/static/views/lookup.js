// The lookup view: a search form, and its matches, a user or an item.

import { useEffect, useState } from "preact/hooks";
import { Card, Placeholder, ResourceStatus } from "../components/card.js";
import { UserLink } from "../components/links.js";
import { ProductList } from "../components/product-list.js";
import { fetchJson, fetchProducts } from "../lib/api.js";
import { formatCount } from "../lib/format.js";
import { html } from "../lib/html.js";
import { buildHash, navigateTo } from "../lib/router.js";
import { useResource } from "../lib/use-resource.js";
import { ItemCards } from "./item.js";
import { UserCards } from "./user.js";

const MAX_QUERY_LENGTH = 256;
const SEARCH_LABEL = "User id, item id or title";

/** The search form. Its text is reset whenever `currentQuery` changes. */
function SearchForm({ currentQuery }) {
  const [query, setQuery] = useState(currentQuery);
  useEffect(() => setQuery(currentQuery), [currentQuery]);
  function submitQuery(event) {
    event.preventDefault();
    navigateTo(buildHash("lookup", { q: query.trim() }));
  }
  return html`
    <form class="search span-12" role="search" onSubmit=${submitQuery}>
      <input
        type="search"
        value=${query}
        maxlength=${MAX_QUERY_LENGTH}
        aria-label=${SEARCH_LABEL}
        placeholder=${SEARCH_LABEL}
        onInput=${(event) => setQuery(event.target.value)}
      />
      <button class="primary">Look up</button>
    </form>
  `;
}

async function loadMatches(query) {
  const found = await fetchJson(`search?${new URLSearchParams({ q: query })}`);
  return { ...found, products: await fetchProducts(found.items) };
}

function MatchCard({ matches: { users: userIds, items: itemIds, item_count: itemCount, products } }) {
  const description =
    itemCount > itemIds.length &&
    `The ${itemIds.length} best of ${formatCount(itemCount, "item")}. Add a word to narrow them.`;
  return html`
    <${Card} title="Matches" description=${description}>
      ${userIds.map((userId) => html`<p>User <${UserLink} id=${userId} /></p>`)}
      <${ProductList} entries=${itemIds.map((item) => ({ item }))} products=${products} />
      ${!userIds.length && !itemIds.length && html`<${Placeholder}>No user or item matches.<//>`}
    <//>
  `;
}

/** The matches of `query`, or the cards of the match if there is exactly one. */
function SearchResults({ query }) {
  const resource = useResource(() => loadMatches(query), []);
  const matches = resource.data;
  const isUnique = matches && matches.users.length + matches.items.length === 1;
  return html`
    <${ResourceStatus} resource=${resource} />
    ${isUnique && html`<${Subject} user=${matches.users[0]} item=${matches.items[0]} />`}
    ${matches && !isUnique && html`<${MatchCard} matches=${matches} />`}
  `;
}

/** The cards of `user` if it is set, and otherwise of `item`. */
function Subject({ user, item }) {
  return user
    ? html`<${UserCards} key=${user} userId=${user} />`
    : html`<${ItemCards} key=${item} itemId=${item} />`;
}

export function LookupView({ parameters: { q: query, user, item } }) {
  const introduction = html`<${Card} title="Why does a customer see this?">
    <p>Look up a user for their history, their list and the reasons for it.</p>
    <p>Look up an item for its sales, similar items and likely buyers.</p>
  <//>`;
  return html`
    <${SearchForm} currentQuery=${query ?? user ?? item ?? ""} />
    ${query && html`<${SearchResults} key=${query} query=${query} />`}
    ${!query && (user || item ? html`<${Subject} user=${user} item=${item} />` : introduction)}
  `;
}
