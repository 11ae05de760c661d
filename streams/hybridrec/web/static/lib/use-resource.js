// The hook through which every view loads its data.

import { useContext, useEffect, useState } from "preact/hooks";
import { NavigationContext } from "./router.js";

const RETRY_INTERVAL_MS = 3000;

/** Return whether repeating a request that failed with `error` may succeed. */
function isTransient(error) {
  return error.status === 0 || error.status >= 500;
}

/**
 * Call `load`, and again after each navigation, change of `dependencies`, or transient error.
 * The previous data stays until the next arrives, so that no element is replaced meanwhile. A late response
 * to an earlier call is discarded. Nothing is repeated while the tab is hidden.
 * @param {() => Promise<any>} load
 * @param {any[]} dependencies
 * @param {number} [refreshIntervalMs] If given, `load` is also repeated this long after each response.
 * @returns {{data: any, error: ?Error, reload: () => void}}
 */
export function useResource(load, dependencies, refreshIntervalMs) {
  const navigationId = useContext(NavigationContext);
  const [reloadCount, setReloadCount] = useState(0);
  const [state, setState] = useState({ data: undefined, error: null });

  useEffect(() => {
    const controller = new AbortController();
    const { signal } = controller;
    let timerId;

    function loadWhenVisible() {
      if (document.hidden) document.addEventListener("visibilitychange", loadData, { once: true, signal });
      else loadData();
    }

    async function loadData() {
      const result = await load().then(
        (data) => ({ data, error: null }),
        (error) => ({ error }),
      );
      if (signal.aborted) return;
      setState((previous) => ({ ...previous, ...result }));
      const shouldRetry = result.error && isTransient(result.error);
      const delayMs = shouldRetry
        ? Math.min(RETRY_INTERVAL_MS, refreshIntervalMs ?? Infinity)
        : refreshIntervalMs;
      if (delayMs) timerId = setTimeout(loadWhenVisible, delayMs);
    }

    loadData();
    return () => {
      controller.abort();
      clearTimeout(timerId);
    };
  }, [...dependencies, navigationId, reloadCount]);

  return { ...state, reload: () => setReloadCount((count) => count + 1) };
}
