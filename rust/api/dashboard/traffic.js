// The traffic panel.

import { Chart } from "./chart.js";
import { createNotice, getElement, getInput, updateChildren } from "./dom.js";
import { formatDateTime } from "./format.js";
import { parseHostName } from "./names.js";
import { FULL_ACCESS, Panel } from "./panel.js";
import { getBuckets, getOriginSeries, getStatusSeries } from "./series.js";
import { createSummaryTiles } from "./summary.js";

/** @param {import("./session.js").Session} session */
export function createTrafficPanel(session) {
  const byOrigin = new Chart(getElement("by-origin"), session.signal);
  const byStatus = new Chart(getElement("by-status"), session.signal);
  /** @type {Map<string, string>} */
  const colors = new Map();
  const getRangeSeconds = () => Number(getInput("range").value);
  let host = "";

  const panel = new Panel(session, "traffic", {
    requiredScope: FULL_ACCESS,
    load() {
      const since = Math.floor(session.nowMs() / 1000) - getRangeSeconds();
      return session.get("/v1/traffic", { host, since });
    },
    /** @param {import("./series.js").Traffic} traffic */
    render(traffic) {
      const buckets = getBuckets(traffic, session.nowMs(), getRangeSeconds());
      const missing = traffic.missing_nodes.join(", ");
      updateChildren(getElement("traffic-gaps"), [
        missing &&
          createNotice("warn", `No response from ${missing}. The totals omit that traffic.`),
        traffic.complete_since > traffic.start &&
          createNotice(
            "warn",
            `Counts before ${formatDateTime(traffic.complete_since * 1000)} are incomplete.`,
          ),
      ]);
      updateChildren(getElement("summary"), createSummaryTiles(traffic, buckets));
      byOrigin.render(buckets, getOriginSeries(traffic, colors));
      byStatus.render(buckets, getStatusSeries(traffic));
    },
  });

  const applyHostFilter = () => {
    const nextHost = parseHostName(getInput("host").value);
    getInput("host").value = nextHost;
    if (nextHost === host) return;
    host = nextHost;
    getElement("traffic-title").textContent = host ? `Traffic of ${host}` : "Traffic";
    colors.clear();
    panel.reset();
  };
  getElement("host").addEventListener("change", applyHostFilter);
  getElement("host").addEventListener("input", () => getInput("host").value || applyHostFilter());
  getElement("host-form").addEventListener("submit", (event) => {
    event.preventDefault();
    applyHostFilter();
  });
  getElement("range").addEventListener("change", () => panel.refresh());
  return panel;
}

/** @param {string} host */
export function showHostTraffic(host) {
  const input = getInput("host");
  input.value = host;
  input.dispatchEvent(new Event("change"));
  input.closest("section")?.scrollIntoView();
  getElement("range").focus();
}
