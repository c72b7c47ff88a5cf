// Parses host names from user input.

export const ZONE = document.documentElement.dataset.zone ?? "";

/**
 * Converts a name, a name prefix or a URL's host to the form that the node stores.
 * @param {string} input
 */
export function normalizeName(input) {
  const text = input.trim().toLowerCase();
  // The URL parser would read a prefix such as `10` as an IP address.
  if (/^[\w.-]*$/.test(text)) return text;
  try {
    return new URL(text.includes("://") ? text : `http://${text}`).hostname;
  } catch {
    return text;
  }
}

/**
 * Returns the fully qualified host name. A single label is a site in the zone.
 * @param {string} input
 */
export function parseHostName(input) {
  const name = normalizeName(input).replace(/\.$/, "");
  return name === "" || name.includes(".") ? name : `${name}.${ZONE}`;
}
