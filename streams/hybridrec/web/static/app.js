// The entry point: polls the worker, shows its state, and renders the view that the URL fragment names.

import { render } from "preact";
import { useEffect, useLayoutEffect, useRef } from "preact/hooks";
import { KeyForm } from "./components/key-form.js";
import { Sidebar } from "./components/sidebar.js";
import { ProblemList, StatusBadges } from "./components/status-bar.js";
import { fetchJson } from "./lib/api.js";
import { html } from "./lib/html.js";
import { NavigationContext, useRoute } from "./lib/router.js";
import { useResource } from "./lib/use-resource.js";
import { DEFAULT_VIEW_NAME, VIEWS } from "./views/index.js";

const POLL_INTERVAL_MS = 2000;
const POLL_TIMEOUT_MS = 5000;

/** Return the problems to show, given the latest `overview` and the latest poll's `error`. */
function listProblems(overview, error) {
  if (error) return [`The dashboard has lost its connection: ${error.message}. It retries by itself.`];
  return overview?.summary.problems ?? [];
}

function App() {
  const { viewName: requestedName, parameters, navigationId } = useRoute();
  const viewName = Object.hasOwn(VIEWS, requestedName) ? requestedName : DEFAULT_VIEW_NAME;
  const { title, component: View } = VIEWS[viewName];
  const poll = useResource(() => fetchJson("overview", { timeoutMs: POLL_TIMEOUT_MS }), [], POLL_INTERVAL_MS);
  // While `isStale`, the latest sample and the workers are not current, and views must not show them as such.
  const overview = poll.data && { ...poll.data, isStale: Boolean(poll.error || poll.data.redis) };
  const headingRef = useRef();

  useEffect(() => {
    document.title = `${title} · ${overview?.name ?? "hybridrec"}`;
  }, [title, overview?.name]);
  useLayoutEffect(() => {
    if (!navigationId || document.activeElement.closest("main form")) return; // a search keeps its focus
    scrollTo(0, 0);
    headingRef.current?.focus({ preventScroll: true });
  }, [viewName, viewName === "lookup" && (parameters.user ?? parameters.item)]);

  if (poll.error?.isUnauthorized) return html`<${KeyForm} onAccept=${poll.reload} />`;
  return html`
    <div class="shell">
      <${Sidebar} views=${VIEWS} currentName=${viewName} deploymentName=${overview?.name} />
      <main>
        <div class="page-heading">
          <h1 ref=${headingRef} tabindex="-1">${title}</h1>
          <${StatusBadges} overview=${overview} isUnreachable=${Boolean(poll.error)} />
        </div>
        <${ProblemList} problems=${listProblems(overview, poll.error)} />
        <${NavigationContext.Provider} value=${navigationId}>
          <div class="grid">
            ${overview && html`<${View} overview=${overview} parameters=${parameters} />`}
          </div>
        <//>
      </main>
    </div>
  `;
}

render(html`<${App} />`, document.querySelector("#app"));
