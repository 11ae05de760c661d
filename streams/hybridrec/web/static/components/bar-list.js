// Horizontal bars.

import { html } from "../lib/html.js";

/** A decorative bar that is filled to `fraction`. The text beside it must give the value. */
export function Bar({ fraction }) {
  const width = `${100 * Math.min(Math.max(fraction || 0, 0), 1)}%`;
  return html`<span class="bar"><span style=${{ width }}></span></span>`;
}

/**
 * A list of labeled bars.
 * @param {object} props
 * @param {{key: any, label: any, value: number, text: string}[]} props.bars
 * @param {number} [props.maxValue] The value of a full bar; by default, the largest.
 */
export function BarList({ bars, maxValue = Math.max(...bars.map(({ value }) => value)) }) {
  const renderRow = ({ key, label, value, text }) => html`
    <li key=${key}>
      <span>${label}</span>
      <span class="value">${text}</span>
      <${Bar} fraction=${value / maxValue} />
    </li>
  `;
  return html`<ul class="bar-list">
    ${bars.map(renderRow)}
  </ul>`;
}
