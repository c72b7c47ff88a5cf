// The panel of recent changes, each with the command that reverts it.

import { createButton, createElement, getElement, updateChildren } from "./dom.js";
import { escapeControlCharacters, formatCount, formatDateTime, formatTarget } from "./format.js";
import { Panel } from "./panel.js";

/** @typedef {string | Record<string, unknown> | null} ResourceValue */
/** @typedef {{resource: string, before: ResourceValue, after: ResourceValue}} Change */

/**
 * @typedef {object} Entry
 * @property {number} generation
 * @property {string} time
 * @property {string} subject
 * @property {Change[]} changes
 * @property {number} [omitted]
 * @property {number} [rolled_back_to]
 * @property {number} [reverted]
 */

const ENTRIES_SHOWN = 10;
const CHANGES_SHOWN = 3;
const SUBJECT_CHARACTERS_SHOWN = 200;
const COPY_FEEDBACK_MS = 1500;

/** @param {import("./session.js").Session} session */
export function createChangesPanel(session) {
  return new Panel(session, "changes", {
    requiredScope: "the scope site:* or domain:*",
    load: () => session.get("/v1/history", { limit: ENTRIES_SHOWN, brief: true }),
    /** @param {{may_revert: boolean, entries: Entry[]}} history */
    render({ may_revert, entries }) {
      const rows = entries.map((entry) => createEntryRow(entry, may_revert));
      getElement("revert-hint").hidden = !may_revert || !rows.length;
      updateChildren(
        getElement("change-list"),
        rows.length ? rows : [createElement("li", "muted", "No changes.")],
      );
    },
  });
}

/**
 * @param {Entry} entry
 * @param {boolean} canRevert
 */
function createEntryRow(entry, canRevert) {
  const { generation, time, subject, changes, omitted = 0, rolled_back_to, reverted } = entry;
  const hiddenCount = Math.max(0, changes.length - CHANGES_SHOWN) + omitted;
  const isTruncated = subject.length > SUBJECT_CHARACTERS_SHOWN;
  const author = createElement(
    "bdi",
    "",
    escapeControlCharacters(subject.slice(0, SUBJECT_CHARACTERS_SHOWN)),
    isTruncated && "…",
  );
  return createElement(
    "li",
    "",
    createElement(
      "p",
      "muted",
      createElement("b", "", `#${generation}`),
      ` at ${formatDateTime(time)} by `,
      author,
    ),
    rolled_back_to !== undefined && createElement("p", "", `Rolled back to #${rolled_back_to}`),
    reverted !== undefined && createElement("p", "", `Reverted #${reverted}`),
    ...changes.slice(0, CHANGES_SHOWN).map(createChangeLine),
    hiddenCount > 0 &&
      createElement("p", "muted", `and ${formatCount(hiddenCount, "more change")}`),
    !changes.length && !omitted && createElement("p", "muted", "Nothing changed."),
    canRevert &&
      changes.some(({ resource }) => resource !== "/v1/purge") &&
      createCommandLine(`waypost revert ${generation}`),
  );
}

/** @param {Change} change */
function createChangeLine(change) {
  const name = decodeURIComponent(change.resource.replace(/^\/v1\//, ""));
  return createElement(
    "p",
    "",
    createElement("b", "", createElement("bdi", "", escapeControlCharacters(name))),
    " ",
    describeChange(change),
  );
}

/** @param {Change} change */
function describeChange({ resource, before, after }) {
  if (resource === "/v1/purge") return "of the cache";
  const [oldTarget, newTarget] = [before, after].map(
    (value) => typeof value === "string" && formatTarget(value),
  );
  if (after === null) return oldTarget ? `deleted, was ${oldTarget}` : "deleted";
  if (before === null) return newTarget ? `created as ${newTarget}` : "created";
  if (typeof before === "string" || typeof after === "string") return `${oldTarget} → ${newTarget}`;
  const fields = Object.keys({ ...before, ...after }).filter(
    (key) => JSON.stringify(before[key]) !== JSON.stringify(after[key]),
  );
  return fields.length ? `changed: ${fields.join(", ")}` : "changed";
}

/** @param {string} command */
function createCommandLine(command) {
  const code = createElement("code", "muted", command);
  const copyButton = createButton("Copy", `Copy ${command}`, async (button) => {
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      // The browser may deny clipboard access.
      getSelection()?.selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => button.replaceChildren("Copy"), COPY_FEEDBACK_MS);
  });
  return createElement("div", "line", code, createElement("span", "align-end", copyButton));
}
