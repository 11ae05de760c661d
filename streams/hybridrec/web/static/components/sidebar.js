// The navigation between views.

import { getApiKey, setApiKey } from "../lib/api.js";
import { html } from "../lib/html.js";

function signOut() {
  setApiKey(null);
  location.reload();
}

/** Links to `views`, by name. `deploymentName` is shown if it is not the default. */
export function Sidebar({ views, currentName, deploymentName }) {
  const renderLink = ([name, { title, iconPath }]) => html`
    <a key=${name} href="#${name}" aria-current=${name === currentName ? "page" : undefined}>
      <svg viewBox="0 0 20 20" aria-hidden="true"><path d=${iconPath} /></svg>${title}
    </a>
  `;
  return html`
    <header class="sidebar">
      <p class="brand">
        <img src="static/icon.svg" alt="" />hybridrec
        ${deploymentName !== "hybridrec" && html`<small>${deploymentName}</small>`}
      </p>
      <nav aria-label="Views">${Object.entries(views).map(renderLink)}</nav>
      ${getApiKey() && html`<button class="sign-out" onClick=${signOut}>Sign out</button>`}
    </header>
  `;
}
