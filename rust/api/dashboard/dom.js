// Builds the page's elements. A string always becomes a text node.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {"ok" | "warn" | "error" | "muted"} Severity */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} classes
 * @param {Child[]} children
 */
export function createElement(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  element.append(...filterTruthy(children));
  return element;
}

/**
 * @template T
 * @param {(T | false | null | undefined | "")[]} items
 * @returns {T[]}
 */
export function filterTruthy(items) {
  return /** @type {T[]} */ (items.filter(Boolean));
}

/** @param {string} id */
export function getElement(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function getInput(id) {
  return /** @type {HTMLInputElement} */ (getElement(id));
}

/**
 * Sets the children, reusing existing nodes that are equal, so that a refresh preserves the
 * focus, the selection and the scroll position.
 * @param {Element} parent
 * @param {(Element | false | "")[]} children
 */
export function updateChildren(parent, children) {
  const unused = new Set(parent.children);
  const nextChildren = filterTruthy(children).map((child) => {
    const reused = [...unused].find((existing) => existing.isEqualNode(child)) ?? child;
    unused.delete(reused);
    return reused;
  });
  for (const existing of unused) existing.remove();
  nextChildren.forEach((child, index) => {
    if (parent.children[index] !== child)
      parent.insertBefore(child, parent.children[index] ?? null);
  });
}

/**
 * Writes `text` only if it differs, because a screen reader announces every write to a live region.
 * @param {Element} element
 * @param {string} text
 */
export function updateText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Each severity has its own icon, so that color is never the only indicator.
 * @param {Severity} severity
 * @param {string} text
 */
export function createBadge(severity, text) {
  const icon = { ok: "✓", warn: "!", error: "✕", muted: "–" }[severity];
  return createElement("span", `badge ${severity}`, `${icon} ${text}`);
}

/**
 * @param {Severity} severity
 * @param {Child[]} children
 */
export function createNotice(severity, ...children) {
  return createElement("p", `notice ${severity}`, ...children);
}

/**
 * @param {string} text
 * @param {string} label The accessible name.
 * @param {(button: HTMLButtonElement) => void} onClick
 */
export function createButton(text, label, onClick) {
  const button = createElement("button", "", text);
  button.ariaLabel = label;
  button.addEventListener("click", () => onClick(button));
  return button;
}
