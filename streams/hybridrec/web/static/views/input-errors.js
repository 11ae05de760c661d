// Input that was not understood: dead letters by cause, and unknown field names.

import { useEffect, useRef, useState } from "preact/hooks";
import { Badge, Card, ErrorNotice, Message, Placeholder } from "../components/card.js";
import { fetchJson } from "../lib/api.js";
import { formatCount, formatTimestamp } from "../lib/format.js";
import { html } from "../lib/html.js";
import { useResource } from "../lib/use-resource.js";

const EXAMPLE_REFRESH_INTERVAL_MS = 4000;
const CAUSES_BY_CODE = {
  "not-json": "Not JSON",
  "not-avro": "Not valid Avro",
  "bad-schema": "Does not follow its schema",
  invalid: "A field is missing or invalid",
  "bad-timestamp": "Unreadable time",
  "unknown-type": "Unknown event type",
  "wrong-length": "Feature vector of the wrong length",
  "too-large": "Record too large",
};

function decodeBase64Text(base64) {
  return new TextDecoder().decode(Uint8Array.from(atob(base64), (character) => character.charCodeAt(0)));
}

function formatOrigin({ topic, partition, offset }) {
  return `${topic}, partition ${partition}, offset ${offset}`;
}

/** Return whether the user has selected text inside the element of `elementRef`. */
function useHasSelection(elementRef) {
  const [hasSelection, setHasSelection] = useState(false);
  useEffect(() => {
    function handleChange() {
      const selection = getSelection();
      setHasSelection(!selection.isCollapsed && elementRef.current.contains(selection.anchorNode));
    }
    document.addEventListener("selectionchange", handleChange);
    return () => document.removeEventListener("selectionchange", handleChange);
  }, []);
  return hasSelection;
}

function Example({ letter }) {
  const { received, partial: isPartial } = letter;
  return html`
    <li>
      <p>
        <${Badge} tone=${isPartial ? "warning" : "error"}>
          ${isPartial ? "Counted without the invalid field" : "Rejected"}
        <//>${" "}
        <${Message} text=${letter.error} />
      </p>
      <pre>${decodeBase64Text(letter.value_base64) || "(empty)"}${letter.truncated && "…"}</pre>
      <p class="description">
        ${received > 0 && html`<time>${formatTimestamp(received)}</time>${" · "}`}
        ${formatOrigin(letter)}
      </p>
    </li>
  `;
}

/** One error code's `count` and `letters`. While text in them is selected, newer letters are held back. */
function Cause({ code, count, letters }) {
  const elementRef = useRef();
  const visibleLettersRef = useRef(letters);
  if (!useHasSelection(elementRef)) visibleLettersRef.current = letters;
  // After a crash, a record's dead letter may have been written twice.
  const lettersByOrigin = Map.groupBy(visibleLettersRef.current, formatOrigin);
  const examples = Array.from(
    lettersByOrigin,
    ([origin, [letter]]) => html`<${Example} key=${origin} letter=${letter} />`,
  );
  return html`
    <li ref=${elementRef}>
      <h3 class="split">
        <span>${CAUSES_BY_CODE[code] ?? code} <code>${code}</code></span>
        <span>${formatCount(count, "record")}</span>
      </h3>
      <ul class="examples">${examples}</ul>
    </li>
  `;
}

/** The causes in `countsByCode`, in a fixed order, each with its latest examples. */
function CauseList({ countsByCode }) {
  const { data: letters = [], error } = useResource(
    () => fetchJson("dead-letters"),
    [],
    EXAMPLE_REFRESH_INTERVAL_MS,
  );
  const renderCause = (code) => {
    const codeLetters = letters.filter((letter) => letter.code === code);
    return html`<${Cause} key=${code} code=${code} count=${countsByCode[code]} letters=${codeLetters} />`;
  };
  return html`
    <${ErrorNotice} summary="The examples cannot be read" error=${error} />
    <ul class="rows">${Object.keys(countsByCode).toSorted().map(renderCause)}</ul>
  `;
}

export function DeadLetterCard({ countsByCode }) {
  const description = html`Records that could not be read, by cause, with the latest examples. After
    correcting a mapping or a setting, run <code>hybridrec replay</code> to count them.`;
  const content = Object.keys(countsByCode).length
    ? html`<${CauseList} countsByCode=${countsByCode} />`
    : html`<${Placeholder}>No record has been rejected.<//>`;
  return html`<${Card} title="Dead letters" description=${description}>${content}<//>`;
}

export function IgnoredFieldCard({ countsByField }) {
  const rows = Object.entries(countsByField)
    .toSorted(([, firstCount], [, secondCount]) => secondCount - firstCount)
    .map(
      ([field, count]) =>
        html`<li key=${field} class="split">
          <code>${field}</code> <span>${formatCount(count, "event")}</span>
        </li>`,
    );
  const description = "These were ignored. A misspelled name shows up here.";
  const content = rows.length
    ? html`<ul class="rows">${rows}</ul>`
    : html`<${Placeholder}>No unknown field has arrived.<//>`;
  return html`<${Card} title="Unknown fields" span="6" description=${description}>${content}<//>`;
}
