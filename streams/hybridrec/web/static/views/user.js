// One user: their explained list, with sliders that reweight their tastes, and their history.

import { useState } from "preact/hooks";
import { Card, Placeholder, ResourceStatus } from "../components/card.js";
import { ProductList, listMentionedIds } from "../components/product-list.js";
import { fetchJson, fetchProducts } from "../lib/api.js";
import { formatPercent } from "../lib/format.js";
import { html } from "../lib/html.js";
import { getTasteName } from "../lib/terms.js";
import { useResource } from "../lib/use-resource.js";
import { HistoryCard } from "./history.js";

const TASTE_MULTIPLIERS = [0, 0.25, 0.5, 1, 2, 4, 8]; // by slider position

async function loadProfile(userId) {
  const profile = await fetchJson(`users/${encodeURIComponent(userId)}`);
  return {
    ...profile,
    products: await fetchProducts(profile.tastes.flatMap(({ items }) => items.slice(0, 1))),
  };
}

async function loadRecommendations(request) {
  const list = await fetchJson("recommendations", { body: { ...request, explain: true } });
  return { ...list, products: await fetchProducts(listMentionedIds(list.items)) };
}

function TasteSlider({ name, share, multiplier, onChange }) {
  return html`
    <label>
      <span class="taste-name" title=${name}>${name}</span>
      <input
        type="range"
        min="0"
        max=${TASTE_MULTIPLIERS.length - 1}
        value=${TASTE_MULTIPLIERS.indexOf(multiplier)}
        aria-valuetext="${multiplier} times"
        onInput=${(event) => onChange(TASTE_MULTIPLIERS[event.target.value])}
      />
      <span class="split description">
        <span>${formatPercent(share)} of history</span> <b>×${multiplier}</b>
      </span>
    </label>
  `;
}

/** The list of the user of `profile`, below their sliders. */
function RecommendationCard({ profile }) {
  // The multipliers apply only to the model whose taste numbers they use.
  const [weighting, setWeighting] = useState({ model: profile.model, tastes: {} });
  const multipliers = weighting.model === profile.model ? weighting.tastes : {};
  const request = { user: profile.user, model: profile.model, tastes: multipliers };
  const resource = useResource(() => loadRecommendations(request), [JSON.stringify(request)]);
  const list = resource.data;

  function setMultiplier(tasteNumber, multiplier) {
    setWeighting({ model: profile.model, tastes: { ...multipliers, [tasteNumber]: multiplier } });
  }
  const renderSlider = (taste) => html`<${TasteSlider}
    key=${taste.number}
    name=${getTasteName(taste, profile.products)}
    share=${taste.share}
    multiplier=${multipliers[taste.number] ?? 1}
    onChange=${(value) => setMultiplier(taste.number, value)}
  />`;
  const sliders = profile.tastes.map(renderSlider);
  const hasTastes = sliders.length > 0;
  const description =
    hasTastes && "Turn a taste up or down to see its effect. The customer's own list stays as it is.";
  return html`
    <${Card} title="Recommended for user ${profile.user}" span="7" description=${description}>
      ${hasTastes && html`<div class="sliders" role="group" aria-label="Tastes">${sliders}</div>`}
      <${ResourceStatus} resource=${resource} />
      ${list?.source === "popular" && html`<p class="notice info">Best sellers, not a personal list.</p>`}
      ${list?.items.length === 0 && html`<${Placeholder}>No item can be recommended to this user.<//>`}
      ${list && html`<${ProductList} entries=${list.items} products=${list.products} />`}
    <//>
  `;
}

export function UserCards({ userId }) {
  const resource = useResource(() => loadProfile(userId), []);
  const profile = resource.error?.status === 404 ? undefined : resource.data; // the user may have been erased
  return html`
    <${ResourceStatus} resource=${{ ...resource, data: profile }} />
    ${profile && html`<${RecommendationCard} profile=${profile} /><${HistoryCard} userId=${userId} />`}
  `;
}
