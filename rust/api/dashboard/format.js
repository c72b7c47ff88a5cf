// Formats numbers, times, addresses and names for display.

/** @param {number[]} values */
export function sumValues(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** @param {number} value */
export function formatNumber(value) {
  return value.toLocaleString("en", {
    maximumFractionDigits: value < 10 ? 1 : 0,
  });
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * Never rounds to 0% or 100%: a single failure in a million requests stays visible.
 * @param {number} ratio
 * @param {number} digits
 */
export function formatPercent(ratio, digits = 2) {
  const resolution = 10 ** -digits;
  if (ratio > 0 && ratio * 100 < resolution) return `<${resolution}%`;
  const capped = ratio < 1 ? Math.min(ratio * 100, 100 - resolution) : 100;
  return `${Number(capped.toFixed(digits))}%`;
}

/** @param {number} unixMs */
export function formatTime(unixMs) {
  return new Date(unixMs).toLocaleTimeString("en-GB");
}

/**
 * Uses the browser's time zone, and omits the date if it is the current one.
 * @param {number | string} time
 */
export function formatDateTime(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString("en-GB", { dateStyle: "medium" })} `;
  return day + formatTime(date.getTime());
}

/**
 * @param {string} address
 * @param {number} port
 */
export function formatAddress(address, port) {
  return address.includes(":") ? `[${address}]:${port}` : `${address}:${port}`;
}

/** @param {string} target */
export function formatTarget(target) {
  return target === "-" ? '"-" (responds with 503)' : target;
}

/**
 * Escapes control and bidirectional characters, which could hide or reorder the adjacent text.
 * @param {string} text
 */
export function escapeControlCharacters(text) {
  const toHex = (/** @type {string} */ character) =>
    character.charCodeAt(0).toString(16).padStart(4, "0");
  return text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (character) => `\\u${toHex(character)}`);
}
