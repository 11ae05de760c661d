// Requests to the worker's HTTP API. The API key is stored in sessionStorage, so only this tab has it.

const API_KEY_STORAGE_NAME = "key";
const REQUEST_TIMEOUT_MS = 15000;
const MAX_PRODUCT_IDS = 1000;

/** A failed request. `status` is the HTTP status, or 0 if there was no response. */
export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isUnauthorized() {
    return this.status === 401 || this.status === 403;
  }
}

/** Return the stored API key, or null if there is none. */
export function getApiKey() {
  return sessionStorage.getItem(API_KEY_STORAGE_NAME);
}

/** Store `apiKey` for the later requests of this tab; null removes it. */
export function setApiKey(apiKey) {
  if (apiKey === null) sessionStorage.removeItem(API_KEY_STORAGE_NAME);
  else sessionStorage.setItem(API_KEY_STORAGE_NAME, apiKey);
}

/** Return `text` as a header value: its UTF-8 bytes, one character each, without control characters. */
function encodeHeaderValue(text) {
  const bytes = new TextEncoder().encode(text.replace(/\p{Cc}/gu, ""));
  return Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
}

/**
 * Send a request to the API.
 * @param {string} path The path under /v1/, with its query string.
 * @param {object} [options]
 * @param {object} [options.body] The body of a POST request. Without it, the request is a GET.
 * @param {?string} [options.apiKey] By default, the stored key.
 * @param {number} [options.timeoutMs]
 * @returns {Promise<any>} The decoded JSON response.
 * @throws {HttpError} If there is no response, or its status is not a success.
 */
export async function fetchJson(path, { body, apiKey = getApiKey(), timeoutMs = REQUEST_TIMEOUT_MS } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${encodeHeaderValue(apiKey)}`;
  let response;
  try {
    response = await fetch(`v1/${path}`, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers,
      signal: AbortSignal.timeout(timeoutMs),
    });
    if (response.ok) return await response.json();
  } catch {
    throw new HttpError(0, "the worker does not answer");
  }
  const refusal = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  throw new HttpError(response.status, refusal.error ?? `the server responded with ${response.status}`);
}

/**
 * Fetch the products of the first MAX_PRODUCT_IDS distinct `itemIds`.
 * @param {string[]} itemIds
 * @returns {Promise<Map<string, object>>} Product summaries by item id. An unknown item is omitted.
 */
export async function fetchProducts(itemIds) {
  const distinctIds = [...new Set(itemIds)].slice(0, MAX_PRODUCT_IDS);
  if (!distinctIds.length) return new Map();
  const products = await fetchJson("products", { body: { items: distinctIds } });
  return new Map(Object.entries(products));
}
