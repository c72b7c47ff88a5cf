// Creates the panels, and shows whether the node is responding.

import { createChangesPanel } from "./changes.js";
import { createClusterPanel } from "./cluster.js";
import { createConnectorsPanel } from "./connectors.js";
import { createBadge, createElement, createNotice, getElement, updateChildren } from "./dom.js";
import { formatDateTime } from "./format.js";
import { createRoutesPanel } from "./routes.js";
import { createTrafficPanel } from "./traffic.js";

/** @import {ClusterStatus} from "./cluster.js" */

const STATUS_INTERVAL_MS = 250;

/** @param {import("./session.js").Session} session */
export function openDashboard(session) {
  const template = /** @type {HTMLTemplateElement} */ (getElement("panels"));
  getElement("dashboard").replaceChildren(template.content.cloneNode(true));
  /** @type {ClusterStatus | undefined} */
  let cluster;
  const traffic = createTrafficPanel(session);
  const hasFullAccess = () => traffic.state !== "forbidden";
  const panels = [
    traffic,
    createConnectorsPanel(session),
    createClusterPanel(session, (status) => {
      cluster = status;
    }),
    createRoutesPanel(session, hasFullAccess),
    createChangesPanel(session),
  ];
  let openedMs = Date.now();

  const updateStatus = () => {
    for (const panel of panels) panel.updateState();
    const readable = panels.filter(({ state }) => state !== "forbidden");
    const allUnresponsive =
      readable.length > 0 && readable.every(({ isUnresponsive }) => isUnresponsive);
    // A hidden tab does not poll, so stale data there does not indicate an outage.
    const isOutage = allUnresponsive && !document.hidden && Date.now() - openedMs > 1000;
    const lastUpdateMs = Math.max(...panels.map(({ updatedAtMs }) => updatedAtMs));
    updateChildren(getElement("outage"), [isOutage && createOutageNotice(lastUpdateMs, cluster)]);
    updateChildren(getElement("liveness"), [
      createLivenessBadge(readable.map(({ state }) => state)),
    ]);
    document.title = isOutage ? "Not responding · Waypost" : "Waypost";
  };
  const timer = setInterval(updateStatus, STATUS_INTERVAL_MS);
  const refreshPanels = () => {
    openedMs = Date.now();
    updateStatus();
    for (const panel of panels) panel.refresh();
  };
  document.addEventListener("visibilitychange", refreshPanels, { signal: session.signal });
  session.signal.addEventListener("abort", () => {
    clearInterval(timer);
    for (const id of ["dashboard", "liveness"]) getElement(id).replaceChildren();
    document.title = "Waypost";
  });
}

/** @param {import("./panel.js").PanelState[]} states */
function createLivenessBadge(states) {
  const hasFailure = states.some((state) => state === "stale" || state === "failed");
  if (states.includes("live"))
    return hasFailure ? createBadge("warn", "Partly live") : createBadge("ok", "Live");
  return hasFailure && createBadge("error", "Not live");
}

/**
 * @param {number} lastUpdateMs
 * @param {ClusterStatus | undefined} cluster
 */
function createOutageNotice(lastUpdateMs, cluster) {
  const links = (cluster?.nodes ?? [])
    .filter(({ node_id, address }) => node_id !== cluster?.node_id && /^https?:\/\//.test(address))
    .map(({ node_id, address }) => {
      const link = createElement("a", "", node_id);
      link.href = `${address.replace(/\/$/, "")}/dashboard`;
      return link;
    });
  return createNotice(
    "error",
    createElement("b", "", `${cluster?.node_id ?? "The node"} is not responding.`),
    lastUpdateMs > 0 && ` The last update was at ${formatDateTime(lastUpdateMs)}.`,
    " Retrying.",
    links.length > 0 && " Other nodes:",
    ...links.flatMap((link) => [" ", link]),
  );
}
