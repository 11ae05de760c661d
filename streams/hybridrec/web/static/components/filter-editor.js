// A filter as JSON, with controls that add one condition to it at a time.

import { useId, useState } from "preact/hooks";
import { html } from "../lib/html.js";

const EQUALITY_LABELS = { $eq: "is", $ne: "is not" };
const ORDER_LABELS = { $lte: "is at most", $gte: "is at least", $lt: "is below", $gt: "is above" };

/** Return the filter in `text`, which may be blank. Throw an Error if it is not a JSON object. */
export function parseFilter(text) {
  let filter;
  try {
    filter = JSON.parse(text.trim() || "{}");
  } catch (error) {
    throw new Error(`it is not valid JSON. ${error.message}`);
  }
  if (filter?.constructor !== Object)
    throw new Error('it must be an object, such as `{"price": {"$lt": 20}}`');
  return filter;
}

function renderOption(value, label) {
  return html`<option value=${value}>${label}</option>`;
}

/** Return a filter that needs both `filter` and the `condition` on `field`. */
function addCondition(filter, field, condition) {
  if (!Object.hasOwn(filter, field)) return { ...filter, [field]: condition };
  return { ...filter, $and: [...(filter.$and ?? []), { [field]: condition }] };
}

/**
 * @param {object} props
 * @param {Object<string, any[]>} props.valuesByField Example values, which also give each field's type.
 * @param {string} props.text The filter.
 * @param {object} [props.inheritedFilter] What applies while `text` is blank. A first condition extends it.
 * @param {(text: string) => void} props.onInput
 * @param {(text: string) => void} props.onApply Called with the filter after a condition is added.
 * @param {(error: Error) => void} props.onError Called instead if `text` is not a filter.
 */
export function FilterEditor({ valuesByField, text, inheritedFilter, onInput, onApply, onError }) {
  const fields = Object.keys(valuesByField);
  const [draft, setDraft] = useState({ value: "" });
  const field = draft.field ?? (fields.includes("price") ? "price" : fields[0]);
  const values = valuesByField[field] ?? [];
  const valueType = typeof values[0];
  const labelsByOperator = valueType === "number" ? { ...ORDER_LABELS, ...EQUALITY_LABELS } : EQUALITY_LABELS;
  const operator = draft.operator ?? Object.keys(labelsByOperator)[0];
  const listId = useId();

  function applyCondition(event) {
    event.preventDefault();
    const convertValue = { number: Number, boolean: (input) => input === "true" }[valueType] ?? String;
    try {
      const currentFilter = text.trim() ? parseFilter(text) : (inheritedFilter ?? {});
      const filter = addCondition(currentFilter, field, { [operator]: convertValue(draft.value.trim()) });
      onApply(JSON.stringify(filter));
      setDraft({ ...draft, value: "" });
    } catch (error) {
      onError(error);
    }
  }

  const isReplacing = Boolean(inheritedFilter && text.trim());
  const conditionForm = html`
    <form class="fields" aria-label="Condition" onSubmit=${applyCondition}>
      <label>
        Only where
        <select value=${field} onChange=${({ target }) => setDraft({ field: target.value, value: "" })}>
          ${fields.map((name) => renderOption(name, name))}
        </select>
      </label>
      <label>
        Comparison
        <select value=${operator} onChange=${({ target }) => setDraft({ ...draft, operator: target.value })}>
          ${Object.entries(labelsByOperator).map(([name, label]) => renderOption(name, label))}
        </select>
      </label>
      <label>
        Value
        <input
          type=${valueType === "number" ? "number" : "text"}
          step="any"
          pattern=${valueType === "boolean" ? "true|false" : undefined}
          list=${listId}
          required
          value=${draft.value}
          onInput=${({ target }) => setDraft({ ...draft, value: target.value })}
        />
      </label>
      <datalist id=${listId}>${values.map((value) => renderOption(String(value)))}</datalist>
      <button>Add condition</button>
    </form>
  `;
  return html`
    ${fields.length > 0 && conditionForm}
    <label>
      Filter, as JSON
      <textarea
        rows="3"
        spellcheck=${false}
        placeholder='{"price": {"$lt": 20}}'
        value=${text}
        onInput=${({ target }) => onInput(target.value)}
      ></textarea>
    </label>
    ${isReplacing && html`<p class="description">This filter replaces the scenario's own.</p>`}
  `;
}
