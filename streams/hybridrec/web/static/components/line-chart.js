// A line chart with axes, and with the values under the pointer or the keyboard's cursor.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { html } from "../lib/html.js";

const DEFAULT_HEIGHT_PX = 140;
const AXIS_FONT = "11px system-ui, sans-serif";
const AXIS_CHARACTER_PX = 7;
const AXIS_PADDING_PX = 12;
const MIN_X_TICK_SPACING_PX = 72;
const MAX_MARKED_POINTS = 30;
const INTEGER_STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8].flatMap((power) => [
  power,
  2 * power,
  5 * power,
]);
const CLOCK_STEPS_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 180, 240, 300, 360, 600, 900];
const INDEX_STEPS_BY_KEY = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

/** Return a function that reads the CSS variable `name`, so that a redraw follows the color scheme. */
function createColorGetter(name) {
  return () => getComputedStyle(document.documentElement).getPropertyValue(name);
}

/** Return the indices of the points to mark: all of up to `maxCount`, or else those without neighbors. */
function selectMarkedPoints(values, maxCount) {
  const isIsolated = (index) => values[index - 1] == null && values[index + 1] == null;
  return [...values.keys()].filter((index) => values.length <= maxCount || isIsolated(index));
}

/** Return uPlot's options for the properties of a LineChart. `onCursor` gets the index under the cursor. */
function buildOptions(
  { series, formatX, formatY, formatTick, isTime, isCount, startsAtZero, height },
  onCursor,
) {
  const axis = {
    font: AXIS_FONT,
    stroke: createColorGetter("--muted-color"),
    ticks: { show: false },
    gap: 4,
  };
  const getRangeFromZero = (_plot, _min, max) => uPlot.rangeNum(0, max || 1, 0.1, true);
  return {
    width: 0,
    height,
    padding: [8, 26, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false } },
    scales: {
      x: { time: false, range: (_plot, min, max) => (min === max ? [min - 1, max + 1] : [min, max]) },
      y: startsAtZero ? { range: getRangeFromZero } : {},
    },
    axes: [
      {
        ...axis,
        size: 26,
        gap: 9,
        space: MIN_X_TICK_SPACING_PX,
        incrs: isTime ? CLOCK_STEPS_SECONDS : INTEGER_STEPS,
        grid: { show: false },
        values: (_plot, ticks) => ticks.map((tick) => formatX(tick)),
      },
      {
        ...axis,
        ...(isCount && { incrs: INTEGER_STEPS }),
        space: 28,
        size: (_plot, labels) =>
          AXIS_PADDING_PX + AXIS_CHARACTER_PX * Math.max(2, ...(labels ?? []).map((label) => label.length)),
        grid: { stroke: createColorGetter("--border-color"), width: 1 },
        values: (_plot, ticks) => ticks.map((tick) => (formatTick ?? formatY)(tick)),
      },
    ],
    series: [
      {},
      ...series.map((_, index) => {
        const getColor = createColorGetter(`--series-${index}-color`);
        return {
          stroke: getColor,
          fill: series.length === 1 && startsAtZero ? createColorGetter("--area-color") : undefined,
          width: 2,
          spanGaps: !isTime,
          points: {
            show: false,
            filter: (plot) => selectMarkedPoints(plot.data[index + 1], isTime ? 0 : MAX_MARKED_POINTS),
            size: 5,
            fill: getColor,
          },
        };
      }),
    ],
    hooks: { setCursor: [(plot) => onCursor(plot.cursor.idx)] },
  };
}

/** The x value and each series' value at `index`. */
function Tooltip({ index, xValues, series, formatX, formatY }) {
  const side = index > xValues.length / 2 ? "left" : "right"; // away from the cursor
  const renderValue = ({ label, values }) => html`<span>${label}: <b>${formatY(values[index])}</b></span>`;
  return html`<div class="tooltip ${side}">
    <span>${formatX(xValues[index])}</span>${series.map(renderValue)}
  </div>`;
}

/**
 * Only `xValues` and the series' values may change while the chart is mounted.
 * @param {object} props
 * @param {string} props.label The chart's accessible name.
 * @param {number[]} props.xValues Ascending: epoch seconds if `isTime`, and otherwise integers.
 * @param {{label: string, values: ?number[]}[]} props.series At most two, with one value for each x.
 * @param {(x: number) => string} props.formatX
 * @param {(y: number) => string} props.formatY
 * @param {(y: number) => string} [props.formatTick] For the y axis, in place of `formatY`.
 * @param {boolean} [props.isTime]
 * @param {boolean} [props.isCount] Whether the y axis has integer ticks.
 * @param {boolean} [props.startsAtZero]
 * @param {number} [props.height] In pixels.
 */
export function LineChart({ startsAtZero = true, height = DEFAULT_HEIGHT_PX, ...props }) {
  const { label, xValues, series } = props;
  const containerRef = useRef();
  const plotRef = useRef();
  const [cursorIndex, setCursorIndex] = useState(null);

  useLayoutEffect(() => {
    const options = buildOptions({ ...props, startsAtZero, height }, setCursorIndex);
    const container = containerRef.current;
    const plot = new uPlot({ ...options, width: container.clientWidth }, [], container);
    const observer = new ResizeObserver(() => plot.setSize({ width: container.clientWidth, height }));
    observer.observe(container);
    plotRef.current = plot;
    return () => {
      observer.disconnect();
      plot.destroy();
    };
  }, []);
  useEffect(
    () => plotRef.current.setData([xValues, ...series.map(({ values }) => values)]),
    [xValues, series],
  );

  function moveCursor(event) {
    const step = INDEX_STEPS_BY_KEY[event.key];
    if (!step || !xValues.length) return;
    event.preventDefault();
    const index = Math.min(Math.max((cursorIndex ?? xValues.length) + step, 0), xValues.length - 1);
    plotRef.current.setCursor({ left: Math.max(plotRef.current.valToPos(xValues[index], "x"), 0), top: 0 });
  }
  const hideCursor = () => plotRef.current.setCursor({ left: -10, top: -10 });

  const hasCursor = cursorIndex != null && cursorIndex < xValues.length;
  const legendEntries = series.map((entry, index) => html`<li class="series-${index}">${entry.label}</li>`);
  return html`
    <figure class="chart" tabindex="0" aria-label=${label} onKeyDown=${moveCursor} onBlur=${hideCursor}>
      <div ref=${containerRef}></div>
      <div aria-live="polite">${hasCursor && html`<${Tooltip} index=${cursorIndex} ...${props} />`}</div>
      ${series.length > 1 && html`<ul class="legend">${legendEntries}</ul>`}
    </figure>
  `;
}
