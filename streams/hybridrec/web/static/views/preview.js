// The preview view: any surface, under any scenario and filter, for a user or an item.

import { useEffect, useId, useRef, useState } from "preact/hooks";
import { Card, ErrorNotice, Placeholder, ResourceStatus } from "../components/card.js";
import { FilterEditor, parseFilter } from "../components/filter-editor.js";
import { ItemLink, UserLink } from "../components/links.js";
import { ProductList } from "../components/product-list.js";
import { fetchJson, fetchProducts } from "../lib/api.js";
import { html } from "../lib/html.js";
import { buildHash, navigateTo } from "../lib/router.js";
import { SURFACES, buildPreviewPath, getSurface } from "../lib/surfaces.js";
import { useResource } from "../lib/use-resource.js";

const MAX_TOP = 100;
const DEFAULT_SCENARIO = "default"; // of a request that names none
const SURFACE_OPTIONS = Object.entries(SURFACES).map(
  ([name, { title }]) => html`<option value=${name}>${title}</option>`,
);

/** Return the ids and titles of the items that match `query`. */
async function loadSuggestions(query) {
  if (!query) return [];
  const { items: itemIds } = await fetchJson(`search?${new URLSearchParams({ q: query })}`);
  const products = await fetchProducts(itemIds);
  return itemIds.map((itemId) => ({ itemId, title: products.get(itemId)?.title }));
}

/** An input for an item id, which suggests the items whose title matches. `inputProps` bind its value. */
function ItemInput({ inputProps }) {
  const listId = useId();
  const query = inputProps.value.trim();
  const { data: suggestions = [] } = useResource(() => loadSuggestions(query), [query]);
  return html`
    <label>Item <input required list=${listId} placeholder="Id or title" ...${inputProps} /></label>
    <datalist id=${listId}>
      ${suggestions.map(({ itemId, title }) => html`<option key=${itemId} value=${itemId}>${title}</option>`)}
    </datalist>
  `;
}

/** The form of the preview `parameters`. `options` is the response of /v1/scenarios. */
function RequestCard({ parameters, options }) {
  const formId = useId();
  const [draft, setDraft] = useState(parameters);
  const [filterError, setFilterError] = useState(null);
  useEffect(() => setDraft(parameters), [parameters]);
  const { subject } = getSurface(draft.surface);
  const bindField = (name, defaultValue = "") => ({
    value: draft[name] ?? defaultValue,
    onInput: ({ target }) => setDraft({ ...draft, [name]: target.value }),
  });

  function applyFilter(filter) {
    try {
      parseFilter(filter);
    } catch (error) {
      setFilterError(error);
      return;
    }
    setFilterError(null);
    navigateTo(
      buildHash("preview", { ...draft, user: draft.user?.trim(), item: draft.item?.trim(), filter }),
    );
  }
  function submitDraft(event) {
    event.preventDefault();
    applyFilter(draft.filter?.trim() ?? "");
  }

  const scenarioNames = Object.keys(options.scenarios);
  const scenarioName = draft.scenario || DEFAULT_SCENARIO;
  const isConfigured = scenarioNames.includes(scenarioName);
  return html`
    <${Card} title="Request" span="5" description="A preview changes nothing, and joins no experiment.">
      <form id=${formId} class="fields" aria-label="List" onSubmit=${submitDraft}>
        <label class="wide">
          Surface
          <select ...${bindField("surface", "recommendations")}>
            ${SURFACE_OPTIONS}
          </select>
        </label>
        ${subject === "item" && html`<${ItemInput} inputProps=${bindField("item")} />`}
        <label>
          ${subject === "user" ? "User" : "User (optional)"}
          <input required=${subject === "user"} placeholder="Id" ...${bindField("user")} />
        </label>
        <label>
          Length <input type="number" min="1" max=${MAX_TOP} placeholder="Default" ...${bindField("top")} />
        </label>
        <label class="wide">
          Scenario
          <select ...${bindField("scenario")}>
            <option value="">${scenarioNames.length ? "(default)" : "(none in hybridrec.toml)"}</option>
            ${scenarioNames.map((name) => html`<option value=${name}>${name}</option>`)}
          </select>
        </label>
      </form>
      ${isConfigured && html`<${ScenarioDetails} name=${scenarioName} options=${options} />`}
      <${FilterEditor}
        valuesByField=${options.fields}
        text=${draft.filter ?? ""}
        inheritedFilter=${options.scenarios[scenarioName]?.filter}
        onInput=${(filter) => setDraft({ ...draft, filter })}
        onApply=${applyFilter}
        onError=${setFilterError}
      />
      <${ErrorNotice} summary="The filter cannot be used" error=${filterError} />
      <button class="primary" form=${formId}>Preview</button>
    <//>
  `;
}

/** The request fields of the scenario `name`, and the experiments that use it. */
function ScenarioDetails({ name, options: { scenarios, experiments } }) {
  const lines = Object.entries(scenarios[name]).map(([field, value]) => `${field}: ${JSON.stringify(value)}`);
  const experimentNames = Object.keys(experiments).filter((key) =>
    Object.values(experiments[key]).includes(name),
  );
  return html`
    ${lines.length > 0 && html`<pre>${lines.join("\n")}</pre>`}
    ${
      experimentNames.length > 0 &&
      html`<p class="description">Tested in <a href="#experiments">${experimentNames.join(", ")}</a>.</p>`
    }
  `;
}

async function loadPreview(path, itemId) {
  const list = await fetchJson(path);
  const products = await fetchProducts([itemId, ...list.items.map(({ item }) => item)].filter(Boolean));
  return { ...list, products };
}

/** The list at `path`, which `buildPreviewPath` made of `parameters`. Each response calls `onResponse`. */
function PreviewList({ path, parameters, onResponse }) {
  const { subject } = getSurface(parameters.surface);
  const itemId = subject === "item" && parameters.item;
  const userId = parameters.user;
  const resource = useResource(() => loadPreview(path, itemId), []);
  useEffect(() => {
    if (resource.data || resource.error) onResponse();
  }, [resource.data, resource.error?.message]);
  if (!resource.data) return html`<${ResourceStatus} resource=${resource} />`;
  const { items: entries, source, products } = resource.data;
  return html`
    ${itemId && html`<p class="description">For <${ItemLink} id=${itemId} products=${products} /></p>`}
    ${userId && html`<p class="description">For user <${UserLink} id=${userId} /></p>`}
    <${ResourceStatus} resource=${resource} />
    ${
      subject === "user" &&
      source === "popular" &&
      entries.length > 0 &&
      html`<p class="notice info">Best sellers: there is no history or no model to go by.</p>`
    }
    ${
      parameters.surface === "trending" &&
      source === "popular" &&
      html`<p class="notice info">Best sellers: nothing has been bought in the last hours.</p>`
    }
    <${ProductList} entries=${entries} products=${products} showsAttributes />
    ${!entries.length && html`<${Placeholder}>No item matches this request.<//>`}
    <details>
      <summary>The storefront's request</summary>
      <pre>GET /v1/${path}</pre>
    </details>
  `;
}

export function PreviewView({ parameters }) {
  const resource = useResource(() => fetchJson("scenarios"), []);
  const { title, subject } = getSurface(parameters.surface);
  const path = buildPreviewPath(parameters);
  const resultRef = useRef();
  function revealResult() {
    const isBelowForm = resultRef.current.getBoundingClientRect().top > innerHeight / 2; // on a narrow screen
    if (isBelowForm) resultRef.current.scrollIntoView();
  }
  const content = path
    ? html`<${PreviewList} key=${path} path=${path} parameters=${parameters} onResponse=${revealResult} />`
    : html`<${Placeholder}>Enter ${subject === "user" ? "a user" : "an item"} to see the list.<//>`;
  return html`
    <${ResourceStatus} resource=${resource} />
    ${
      resource.data &&
      html`
      <${RequestCard} parameters=${parameters} options=${resource.data} />
      <div class="span-7" ref=${resultRef}><${Card} title=${title}>${content}<//></div>
    `
    }
  `;
}
