// A modal confirmation.

import { useId, useLayoutEffect, useRef } from "preact/hooks";
import { html } from "../lib/html.js";

/**
 * A dialog that is open while it is mounted. Cancel has the focus, so a repeated Enter confirms nothing.
 * `onClose(isConfirmed)` is called after the focus has returned to where it was.
 */
export function ConfirmDialog({ title, onClose, children }) {
  const dialogRef = useRef();
  const titleId = useId();
  useLayoutEffect(() => dialogRef.current.showModal(), []);
  const handleClose = () => onClose(dialogRef.current.returnValue === "confirm");
  return html`
    <dialog ref=${dialogRef} aria-labelledby=${titleId} onClose=${handleClose}>
      <h2 id=${titleId}>${title}</h2>
      <p>${children}</p>
      <div class="actions">
        <button autofocus onClick=${() => dialogRef.current.close()}>Cancel</button>
        <button class="primary" onClick=${() => dialogRef.current.close("confirm")}>Confirm</button>
      </div>
    </dialog>
  `;
}
