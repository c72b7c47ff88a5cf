// The four summary tiles above the charts.

import { createElement } from "./dom.js";
import { formatCount, formatNumber, formatPercent, formatTime, sumValues } from "./format.js";
import { CLIENT_CLOSED_REQUEST, describeOrigin, getCacheCounts, sumByBucket } from "./series.js";

/** @import {Buckets} from "./plot.js" */
/** @import {Severity} from "./dom.js" */
/** @import {Traffic} from "./series.js" */

/** @typedef {{value: string, detail: string, severity?: Severity | undefined}} Tile */

/**
 * @param {Traffic} traffic
 * @param {Buckets} buckets
 */
export function createSummaryTiles(traffic, buckets) {
  const totals = sumByBucket(traffic, Object.values(traffic.statuses));
  // On a low-traffic host, the current bucket is often still empty.
  const newest = buckets.startTimesMs.length - 1;
  const bucket = totals[newest] || newest === 0 ? newest : newest - 1;
  /** @type {[string, Tile][]} */
  const tiles = [
    [
      "Active origin",
      totals[bucket]
        ? summarizeActiveOrigin(traffic, bucket, totals[bucket])
        : summarizeIdle(totals, buckets),
    ],
    ["Current status code", summarizeStatusCodes(traffic, bucket, buckets.seconds[bucket])],
    ["Success rate", summarizeSuccessRate(traffic)],
    ["Error rate during traffic shifts", summarizeTrafficShifts(traffic)],
  ];
  return tiles.map(([title, { value, detail, severity }]) =>
    createElement(
      "div",
      severity ?? "",
      createElement("dt", "", title),
      createElement("dd", "value", value),
      createElement("dd", "", detail),
    ),
  );
}

/**
 * @param {number[]} totals
 * @param {Buckets} buckets
 * @returns {Tile}
 */
function summarizeIdle(totals, buckets) {
  const lastMs = buckets.startTimesMs.findLast((_, bucket) => totals[bucket] > 0);
  const detail = lastMs ? `since ${formatTime(lastMs + buckets.bucketMs)}` : "in this time range";
  return { value: "No requests", detail };
}

/**
 * @param {Traffic} traffic
 * @param {number} bucket
 * @param {number} total
 * @returns {Tile}
 */
function summarizeActiveOrigin(traffic, bucket, total) {
  const activeOrigins = traffic.origins
    .filter(({ requests }) => requests[bucket] > 0)
    .sort((a, b) => b.requests[bucket] - a.requests[bucket]);
  if (!activeOrigins.length) return summarizeWithoutOrigin(traffic, bucket, total);
  // A backup with any traffic indicates a failover, so it takes precedence.
  const backup = activeOrigins.find(({ server_role }) => server_role === "backup");
  const origin = backup ?? activeOrigins[0];
  const { label, detail } = describeOrigin(origin);
  const share = formatPercent(Math.min(1, origin.requests[bucket] / total), 0);
  const others =
    activeOrigins.length > 1 ? ` · ${formatCount(activeOrigins.length - 1, "other origin")}` : "";
  return {
    value: label,
    detail: `${detail} · ${share} of requests${others}`,
    severity: backup && "warn",
  };
}

/**
 * @param {Traffic} traffic
 * @param {number} bucket
 * @param {number} total
 * @returns {Tile}
 */
function summarizeWithoutOrigin(traffic, bucket, total) {
  if (traffic.other_origins[bucket]) return { value: "Other origins", detail: "not the busiest" };
  const cacheHits = getCacheCounts(traffic)[bucket];
  if (!cacheHits)
    return { value: "No origin", detail: "the proxy generates the responses", severity: "warn" };
  const stale = getCacheCounts(traffic, ["STALE"])[bucket];
  return {
    value: stale ? "Cache (stale)" : "Cache",
    detail: `${formatPercent(cacheHits / total, 0)} of requests`,
    severity: stale ? "warn" : undefined,
  };
}

/**
 * @param {Traffic} traffic
 * @param {number} bucket
 * @param {number} seconds
 * @returns {Tile}
 */
function summarizeStatusCodes(traffic, bucket, seconds) {
  const codes = Object.entries(traffic.statuses)
    .map(([code, counts]) => ({ code, count: counts[bucket] }))
    .filter(({ count }) => count > 0)
    .sort((a, b) => b.count - a.count);
  if (!codes.length) return { value: "–", detail: "no requests" };
  const total = sumValues(codes.map(({ count }) => count));
  const failures = sumValues(
    codes.filter(({ code }) => Number(code) >= CLIENT_CLOSED_REQUEST).map(({ count }) => count),
  );
  const [{ code, count }] = codes;
  const failureText =
    failures > 0 && Number(code) < CLIENT_CLOSED_REQUEST
      ? ` · ${formatPercent(failures / total, 1)} fail`
      : "";
  return {
    value: code,
    detail: `${formatPercent(count / total, 0)} of ${formatNumber(total / seconds)} requests/s${failureText}`,
    severity: getSeverity(failures / total),
  };
}

/**
 * @param {Traffic} traffic
 * @returns {Tile}
 */
function summarizeSuccessRate({ summary }) {
  const share = summary.success_share;
  if (share === null) return { value: "–", detail: "no requests in this time range" };
  return {
    value: formatPercent(share),
    detail: `${formatNumber(summary.requests - summary.succeeded)} of ${formatNumber(summary.requests)} failed`,
    severity: getSeverity(1 - share),
  };
}

/**
 * @param {Traffic} traffic
 * @returns {Tile}
 */
function summarizeTrafficShifts({ summary, failovers }) {
  const rate = summary.error_rate_while_moving;
  if (rate === null) return { value: "–", detail: "no traffic shifts" };
  const requests = formatCount(summary.requests_while_moving, "request");
  return {
    value: formatPercent(rate),
    detail: `of ${requests} · ${formatNumber(sumValues(failovers))} failed over`,
    severity: getSeverity(rate),
  };
}

/**
 * @param {number} failureRatio
 * @returns {Severity}
 */
function getSeverity(failureRatio) {
  if (failureRatio >= 0.01) return "error";
  return failureRatio >= 0.001 ? "warn" : "ok";
}
