// The connectors panel: each origin's health on each node.

import {
  createBadge,
  createElement,
  createNotice,
  filterTruthy,
  getElement,
  getInput,
  updateChildren,
} from "./dom.js";
import { formatAddress, formatCount, formatDateTime, formatNumber } from "./format.js";
import { FULL_ACCESS, Panel } from "./panel.js";

/**
 * @typedef {object} OriginHealth
 * @property {string} address
 * @property {string | null} ip
 * @property {number} port
 * @property {string} server_role
 * @property {"up" | "down" | "drained" | "unresolved"} state
 * @property {string | null} since
 * @property {string | null} reason
 */

/**
 * @typedef {object} ClusterHealth
 * @property {Record<string, {nodes: Record<string, OriginHealth[]>}>} connectors
 * @property {number} total
 * @property {number} unhealthy
 * @property {string[]} missing_nodes
 */

/** @typedef {(OriginHealth & {node: string})[]} HealthReports One origin's health on each node. */

const CONNECTORS_SHOWN = 20;
const ORIGINS_SHOWN = 8;
/** @type {Record<OriginHealth["state"], import("./dom.js").Severity>} */
const HEALTH_SEVERITIES = { up: "ok", down: "error", unresolved: "warn", drained: "muted" };

/** @param {import("./session.js").Session} session */
export function createConnectorsPanel(session) {
  const getPrefix = () =>
    getInput("connector-prefix")
      .value.trim()
      .toLowerCase()
      .replace(/^connector:/, "");
  const panel = new Panel(session, "connectors", {
    requiredScope: FULL_ACCESS,
    load: () =>
      session.get("/v1/health", {
        prefix: getPrefix(),
        limit: CONNECTORS_SHOWN,
        unhealthy: getInput("unhealthy-only").checked,
      }),
    render: renderHealth,
  });
  getElement("connector-prefix").addEventListener("input", () => panel.refreshDebounced());
  getElement("unhealthy-only").addEventListener("change", () => panel.refresh());
  return panel;
}

/** @param {ClusterHealth} health */
function renderHealth({ connectors, total, unhealthy, missing_nodes }) {
  const listed = Object.entries(connectors)
    .map(([name, { nodes }]) => ({ name, origins: groupByOrigin(nodes) }))
    .map((connector) => ({ ...connector, hasUnhealthyOrigin: connector.origins.some(isUnhealthy) }))
    .sort(
      (a, b) =>
        Number(b.hasUnhealthyOrigin) - Number(a.hasUnhealthyOrigin) || a.name.localeCompare(b.name),
    );
  const hasMore = listed.length < (getInput("unhealthy-only").checked ? unhealthy : total);
  const missing = missing_nodes.join(", ");
  updateChildren(getElement("connector-count"), [
    missing &&
      createNotice("warn", `No response from ${missing}. Health checks from there are omitted.`),
    createElement(
      "p",
      "muted",
      `${formatCount(total, "connector")}, ${unhealthy ? formatNumber(unhealthy) : "none"} unhealthy.`,
      hasMore && ` These are the first ${listed.length}; search for others.`,
    ),
  ]);
  updateChildren(
    getElement("connector-list"),
    listed.map(({ name, origins }) => createConnectorRow(name, origins)),
  );
}

/**
 * @param {Record<string, OriginHealth[]>} nodes
 * @returns {HealthReports[]} Unhealthy origins first.
 */
function groupByOrigin(nodes) {
  /** @type {Map<string, HealthReports>} */
  const origins = new Map();
  for (const [node, reports] of Object.entries(nodes)) {
    for (const report of reports) {
      const key = [report.address, report.ip, report.port, report.server_role].join(" ");
      origins.set(key, [...(origins.get(key) ?? []), { ...report, node }]);
    }
  }
  return [...origins.values()].sort((a, b) => Number(isUnhealthy(b)) - Number(isUnhealthy(a)));
}

/** @param {HealthReports} reports */
function isUnhealthy(reports) {
  return reports.some(({ state }) => state === "down" || state === "unresolved");
}

/**
 * @param {string} name
 * @param {HealthReports[]} origins
 */
function createConnectorRow(name, origins) {
  const hiddenCount = origins.length - ORIGINS_SHOWN;
  return createElement(
    "li",
    "",
    createElement("div", "line", createElement("h3", "", name), createConnectorBadge(origins)),
    ...origins.slice(0, ORIGINS_SHOWN).map(createOriginRow),
    hiddenCount > 0 && createElement("p", "origin muted", `and ${formatNumber(hiddenCount)} more`),
  );
}

/** @param {HealthReports[]} origins */
function createConnectorBadge(origins) {
  if (!origins.length) return createBadge("muted", "storage, with no origins");
  if (!origins.flat().some(({ state }) => state === "up"))
    return createBadge("error", "no origin is up");
  const unhealthyCount = origins.filter(isUnhealthy).length;
  return (
    unhealthyCount > 0 &&
    createBadge("warn", `${unhealthyCount} of ${origins.length} origins unhealthy`)
  );
}

/** @param {HealthReports} reports */
function createOriginRow(reports) {
  const [{ address, ip, port, server_role }] = reports;
  const down = reports.filter(({ state }) => state === "down");
  const [since] = filterTruthy(down.map((report) => report.since)).sort();
  const reasons = [...new Set(filterTruthy(down.map(({ reason }) => reason)))].join("; ");
  const states = reports.map(({ node, state }) =>
    createBadge(HEALTH_SEVERITIES[state], `${state} from ${node}`),
  );
  const [{ state }] = reports;
  const isUnanimous = reports.every((report) => report.state === state);
  const reporters = reports.length > 1 ? `${reports.length} nodes` : reports[0].node;
  return createElement(
    "div",
    "origin",
    createElement(
      "div",
      "line",
      createElement("span", "", formatAddress(address, port)),
      createElement("span", "muted", filterTruthy([server_role, ip !== address && ip]).join(" · ")),
      isUnanimous &&
        createElement(
          "span",
          "align-end",
          createBadge(HEALTH_SEVERITIES[state], `${state} from ${reporters}`),
        ),
    ),
    !isUnanimous && createElement("div", "line", ...states),
    down.length > 0 &&
      createElement(
        "p",
        "error",
        "Down",
        since && ` since ${formatDateTime(since)}`,
        `: ${reasons}`,
      ),
  );
}
