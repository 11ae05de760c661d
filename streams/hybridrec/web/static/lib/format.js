// Formatting of numbers, sizes, times and messages. A missing number is formatted as MISSING_VALUE.

export const MISSING_VALUE = "–";

const DURATION_UNITS = [
  { symbol: "days", unitSeconds: 86400, minSeconds: 172800 },
  { symbol: "h", unitSeconds: 3600, minSeconds: 7200 },
  { symbol: "min", unitSeconds: 60, minSeconds: 120 },
  { symbol: "s", unitSeconds: 1, minSeconds: 1 },
  { symbol: "ms", unitSeconds: 0.001, minSeconds: -Infinity },
];

/** Return a function that formats a number with the Intl.NumberFormat `options`. */
export function createNumberFormatter(options) {
  const format = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? format.format(value) : MISSING_VALUE);
}

/** Return a function that formats epoch milliseconds or an ISO time with Intl's `options`. */
function createTimeFormatter(options) {
  const format = new Intl.DateTimeFormat(undefined, options);
  return (time) => format.format(new Date(time));
}

export const formatInteger = createNumberFormatter({ maximumFractionDigits: 0 });
export const formatDecimal = createNumberFormatter({ maximumFractionDigits: 3 });
export const formatCompact = createNumberFormatter({ notation: "compact", maximumSignificantDigits: 3 });
export const formatPercent = createNumberFormatter({ style: "percent", maximumFractionDigits: 1 });
export const formatAmount = createNumberFormatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const formatNdcg = createNumberFormatter({ minimumFractionDigits: 3, maximumFractionDigits: 3 });
export const formatDateTime = createTimeFormatter({ dateStyle: "medium", timeStyle: "short" });
export const formatTimestamp = createTimeFormatter({ dateStyle: "medium", timeStyle: "medium" });
export const formatTimeOfDay = createTimeFormatter({ timeStyle: "medium", hourCycle: "h23" });
export const formatUtcDate = createTimeFormatter({ month: "short", day: "numeric", timeZone: "UTC" });

/** Format `count` with the singular or the plural of `noun`, such as "1,200 events". */
export function formatCount(count, noun) {
  return `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Format `byteCount` in megabytes, with one decimal below 10 MB. */
export function formatMegabytes(byteCount) {
  if (!Number.isFinite(byteCount)) return MISSING_VALUE;
  const decimalCount = byteCount > 0 && byteCount < 1e7 ? 1 : 0;
  return `${(byteCount / 1e6).toFixed(decimalCount)} MB`;
}

/** Format `seconds` in the largest unit that suits it. */
export function formatDuration(seconds) {
  if (!Number.isFinite(seconds)) return MISSING_VALUE;
  const { symbol, unitSeconds } = DURATION_UNITS.find(({ minSeconds }) => seconds >= minSeconds);
  const unitCount = Math.max(seconds / unitSeconds, 0);
  const decimalCount = symbol === "s" && unitCount < 10 ? 1 : 0;
  return `${Number(unitCount.toFixed(decimalCount))} ${symbol}`;
}

/** Format the time since `epochSeconds`, in whole seconds at least. */
export function formatElapsed(epochSeconds) {
  return formatDuration(Math.max(Math.round(Date.now() / 1000 - epochSeconds), 1));
}

/** Return `text` with its first letter in upper case. */
export function capitalizeText(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
