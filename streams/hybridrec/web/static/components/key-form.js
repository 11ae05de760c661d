// The form that asks for the API key.

import { useState } from "preact/hooks";
import { fetchJson, setApiKey } from "../lib/api.js";
import { html } from "../lib/html.js";
import { ErrorNotice } from "./card.js";

/** Calls `onAccept` once the worker has accepted a key. A key that it refuses is never stored. */
export function KeyForm({ onAccept }) {
  const [error, setError] = useState(null);

  async function submitKey(event) {
    event.preventDefault();
    const apiKey = event.target.elements.key.value.trim();
    setError(null);
    try {
      await fetchJson("overview", { apiKey });
    } catch (requestError) {
      setError(requestError.status === 401 ? new Error("it is not this deployment's API key") : requestError);
      return;
    }
    setApiKey(apiKey);
    onAccept();
  }

  return html`
    <main class="sign-in">
      <form class="card" onSubmit=${submitKey}>
        <h1 class="brand"><img src="static/icon.svg" alt="" />hybridrec</h1>
        <p class="description">Enter the <code>api_key</code> setting. Only this tab keeps it.</p>
        <label>
          API key
          <input name="key" type="password" autocomplete="current-password" required autofocus />
        </label>
        <${ErrorNotice} summary="That key does not open the dashboard" error=${error} />
        <button class="primary">Sign in</button>
      </form>
    </main>
  `;
}
