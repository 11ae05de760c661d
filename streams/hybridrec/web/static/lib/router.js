// Routing by the URL fragment, which has the form #VIEW?PARAMETERS.

import { createContext } from "preact";
import { useEffect, useState } from "preact/hooks";

/** The `navigationId` of the current route. Resources are fetched again when it changes. */
export const NavigationContext = createContext(0);

/** Return the fragment of `viewName` with those `parameters` that are not empty. */
export function buildHash(viewName, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return query ? `#${viewName}?${query}` : `#${viewName}`;
}

/** Go to the fragment `hash`. Going to the current one counts as a navigation too. */
export function navigateTo(hash) {
  if (hash === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = hash;
}

function parseRoute(navigationId) {
  const [viewName, ...queryParts] = location.hash.slice(1).split("?");
  const parameters = Object.fromEntries(new URLSearchParams(queryParts.join("?")));
  return { viewName, parameters, navigationId };
}

/** Return the current `{viewName, parameters, navigationId}`. Each navigation increments `navigationId`. */
export function useRoute() {
  const [route, setRoute] = useState(() => parseRoute(0));
  useEffect(() => {
    addEventListener("hashchange", () => setRoute(({ navigationId }) => parseRoute(navigationId + 1)));
    addEventListener("click", ({ target }) => {
      if (target.closest("a")?.href === location.href) navigateTo(location.hash);
    });
  }, []);
  return route;
}
