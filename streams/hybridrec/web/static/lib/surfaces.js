// The lists that a storefront can request, and the request that previews one.

// `subject` is the preview parameter that goes into the path. Any surface may also get a user.
export const SURFACES = {
  recommendations: { title: "Recommended for a user", path: "users/{}/recommendations", subject: "user" },
  "buy-again": { title: "Buy again", path: "users/{}/buy-again", subject: "user" },
  similar: { title: "Similar items", path: "items/{}/similar", subject: "item" },
  "bought-together": { title: "Bought together", path: "items/{}/bought-together", subject: "item" },
  trending: { title: "Trending", path: "trending" },
  "new-arrivals": { title: "New arrivals", path: "new-arrivals" },
};

/** Return the entry of SURFACES for `name`, or the first one if there is none. */
export function getSurface(name) {
  return Object.hasOwn(SURFACES, name) ? SURFACES[name] : SURFACES.recommendations;
}

/**
 * Return the path under /v1/ for the preview `parameters`, or null if they lack their user or item.
 * It never names an experiment, so it enrols nobody.
 */
export function buildPreviewPath(parameters) {
  const { path, subject } = getSurface(parameters.surface);
  if (subject && !parameters[subject]) return null;
  const names = ["scenario", "filter", "top", ...(subject === "user" ? [] : ["user"])].filter(
    (name) => parameters[name],
  );
  const query = new URLSearchParams(names.map((name) => [name, parameters[name]])).toString();
  return path.replace("{}", encodeURIComponent(parameters[subject])) + (query && `?${query}`);
}
