// The charts of the models view. Each takes `models`, a response of /v1/models with at least one model.

import { Card, Headline, Placeholder } from "../components/card.js";
import { LineChart } from "../components/line-chart.js";
import { formatDecimal, formatNdcg } from "../lib/format.js";
import { html } from "../lib/html.js";

const CHART_HEIGHT_PX = 180;

function findActiveRecord({ kept, in_use: activeVersion }) {
  return kept.find((record) => record.model === activeVersion);
}

/** The holdout NDCG of each published model. */
export function AccuracyCard({ models }) {
  const description =
    "Some recent purchases are hidden from training. The score, NDCG@10, is 1 if they come first in their " +
    "customers' lists, and 0 if none is in the top ten. Compare points of one line, not shops.";
  const records = models.trainings.filter((record) => record.published);
  const series = [
    { label: "When fully trained", values: records.map((record) => (record.refresh ? null : record.ndcg)) },
    { label: "On the newest purchases", values: records.map((record) => record.quality?.ndcg ?? null) },
  ];
  const ndcg = findActiveRecord(models)?.ndcg;
  const caption = ndcg == null ? "too few purchases to tell" : "for the model in use";
  const chart = html`<${LineChart}
    label="Accuracy of each model"
    xValues=${records.map((record) => record.model)}
    series=${series}
    formatX=${(version) => `Model ${version}`}
    formatY=${formatNdcg}
    height=${CHART_HEIGHT_PX}
  />`;
  return html`
    <${Card} title="Accuracy" span="6" description=${description}>
      <${Headline} value=${formatNdcg(ndcg)} caption=${caption} />
      ${records.length > 1 ? chart : html`<${Placeholder}>The trend appears with the second model.<//>`}
    <//>
  `;
}

/** The log-likelihood curve of the latest full fit up to the model in use. */
export function TrainingCurveCard({ models }) {
  const description =
    "How well the tastes explain past purchases at each step of training (log-likelihood; higher " +
    "is better). A curve that levels off means that longer training would not help.";
  // A warm start begins where the previous model converged, so its curve is flat.
  const fullFits = models.trainings.filter((record) => record.published && !record.refresh);
  const record = fullFits.findLast(({ model }) => model <= models.in_use) ?? findActiveRecord(models);
  const curve = record?.curve ?? [];
  const content = html`
    <${Headline} value=${formatDecimal(curve.at(-1))} caption="at the end, for model ${record?.model}" />
    <${LineChart}
      label="Training curve"
      xValues=${curve.map((_, index) => index + 1)}
      series=${[{ label: "Log-likelihood", values: curve }]}
      formatX=${(step) => `Step ${step}`}
      formatY=${formatDecimal}
      startsAtZero=${false}
      height=${CHART_HEIGHT_PX}
    />
  `;
  return html`
    <${Card} title="Training curve" span="6" description=${description}>
      ${curve.length ? content : html`<${Placeholder}>This model has no curve.<//>`}
    <//>
  `;
}
