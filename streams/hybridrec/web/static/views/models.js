// The models view: training on request, pinning a stored model, and each training's results.

import { useState } from "preact/hooks";
import { Badge, Card, ErrorNotice, ResourceStatus } from "../components/card.js";
import { ConfirmDialog } from "../components/confirm-dialog.js";
import { Table } from "../components/table.js";
import { fetchJson } from "../lib/api.js";
import { formatDateTime, formatDuration, formatInteger, formatNdcg } from "../lib/format.js";
import { html } from "../lib/html.js";
import { useResource } from "../lib/use-resource.js";
import { NoModelCard } from "./setup.js";
import { AccuracyCard, TrainingCurveCard } from "./training-charts.js";

const REFRESH_INTERVAL_MS = 2000;

/** Return the texts and the request that pin the model `version`, or end the pin if it has it. */
function describePinAction(version, { in_use: activeVersion, pinned: isPinned, kept }) {
  const latestVersion = kept.at(-1).model;
  if (isPinned && version === activeVersion) {
    return {
      label: `Unpin model ${version}`,
      consequence: `Customers get lists from the latest model, ${latestVersion}, and then from each new one.`,
      failureSummary: `Model ${version} is still pinned`,
      body: { model: null },
    };
  }
  const isRollback = version < activeVersion;
  return {
    label: isRollback ? `Roll back to model ${version}` : `Pin model ${version}`,
    consequence: `Customers get lists from model ${version}. No newer model is used until you unpin it.`,
    failureSummary: `Model ${version} was not pinned`,
    body: { model: version },
  };
}

/** Return the columns of the table of `models`. A row's button calls `onSelect` with its pin action. */
function buildColumns(models, onSelect) {
  function renderName({ model: version }) {
    const badge = models.pinned
      ? html`<${Badge} tone="warning">Pinned<//>`
      : html`<${Badge} tone="success">In use<//>`;
    return html`<b>Model ${version}</b> ${version === models.in_use && badge}`;
  }
  function renderButton({ model: version }) {
    const action = describePinAction(version, models);
    return html`<button onClick=${() => onSelect(action)}>${action.label}</button>`;
  }
  return [
    { heading: "Model", renderCell: renderName },
    { heading: "Trained", renderCell: (record) => formatDateTime(record.timestamp) },
    { heading: "Events", renderCell: (record) => formatInteger(record.purchases), isNumeric: true },
    { heading: "Accuracy", renderCell: (record) => formatNdcg(record.ndcg), isNumeric: true },
    { heading: "Took", renderCell: (record) => formatDuration(record.seconds), isNumeric: true },
    { heading: "Action", renderCell: renderButton, isNumeric: true },
  ];
}

/** The stored `models` and their controls. `onChange` is called after each request, and reloads them. */
function StoredModelCard({ models, isTraining, onChange }) {
  const [unconfirmedAction, setUnconfirmedAction] = useState(null);
  const [failure, setFailure] = useState(null);

  async function submitRequest(path, body, failureSummary) {
    setFailure(null);
    await fetchJson(path, { body }).catch((error) => setFailure({ summary: failureSummary, error }));
    onChange();
  }
  function requestTraining() {
    if (!isTraining) submitRequest("models", {}, "The training was not started");
  }
  function closeDialog(isConfirmed) {
    setUnconfirmedAction(null);
    if (isConfirmed) submitRequest("models/pin", unconfirmedAction.body, unconfirmedAction.failureSummary);
  }

  // A disabled button would lose the focus, so it has only the ARIA state.
  const trainButton = html`<button class="primary" aria-disabled=${isTraining} onClick=${requestTraining}>
    ${isTraining ? "Training…" : "Train now"}
  </button>`;
  const description =
    "Models are trained by themselves as events arrive. If one does badly, roll back to an older one.";
  const latestTraining = models.trainings.at(-1);
  return html`
    <${Card} title="Stored models" description=${description} action=${trainButton}>
      <${ErrorNotice} ...${failure} />
      ${
        latestTraining?.published === false &&
        html`<p class="notice warning">The latest training was not put to use: ${latestTraining.reason}.</p>`
      }
      <${Table}
        columns=${buildColumns(models, setUnconfirmedAction)}
        rows=${models.kept.toReversed()}
        getKey=${(record) => record.model}
      />
      ${
        unconfirmedAction &&
        html`<${ConfirmDialog} title="${unconfirmedAction.label}?" onClose=${closeDialog}>
        ${unconfirmedAction.consequence}
      <//>`
      }
    <//>
  `;
}

export function ModelsView({ overview }) {
  const resource = useResource(() => fetchJson("models"), [], REFRESH_INTERVAL_MS);
  const models = resource.data;
  if (models && !models.kept.length) return html`<${NoModelCard} overview=${overview} />`;
  const isTraining = Boolean(models?.training_asked);
  return html`
    <${ResourceStatus} resource=${resource} />
    ${
      models &&
      html`
      <${StoredModelCard} models=${models} isTraining=${isTraining} onChange=${resource.reload} />
      <${AccuracyCard} models=${models} />
      <${TrainingCurveCard} models=${models} />
    `
    }
  `;
}
