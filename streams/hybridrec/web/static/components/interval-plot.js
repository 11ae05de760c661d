// A confidence interval on an axis whose center is zero.

import { html } from "../lib/html.js";

const MAX_EXTENT_PERCENT = 46; // from the center

/** A decorative plot of `estimate`, colored by `tone`; nothing if its bounds are null. */
export function IntervalPlot({ estimate: { mean, low, high }, tone }) {
  if (low == null || high == null) return null;
  const maxMagnitude = Math.max(Math.abs(low), Math.abs(high)) || 1;
  const getPosition = (value) => `${50 + (MAX_EXTENT_PERCENT * value) / maxMagnitude}%`;
  return html`
    <svg class="interval-plot ${tone}" aria-hidden="true">
      <line class="axis" x1="0" x2="100%" y1="12" y2="12" />
      <line class="range" x1=${getPosition(low)} x2=${getPosition(high)} y1="12" y2="12" />
      <line class="zero" x1="50%" x2="50%" y1="2" y2="22" />
      <circle cx=${getPosition(mean)} cy="12" r="5" />
      <text x="50%" y="34">0</text>
    </svg>
  `;
}
