// Converts the `/v1/traffic` response to chart series. The palette is Okabe and Ito's, which stays
// distinguishable with the common kinds of color blindness.

import { filterTruthy } from "./dom.js";
import { formatAddress, sumValues } from "./format.js";

/** @import {Series, Buckets} from "./plot.js" */

/**
 * @typedef {object} OriginTraffic
 * @property {string | null} connector
 * @property {string | null} address
 * @property {number | null} port
 * @property {string | null} server_role
 * @property {number[]} requests
 */

/**
 * @typedef {object} Traffic
 * @property {number} step_seconds
 * @property {number} start
 * @property {number} complete_since
 * @property {string[]} missing_nodes
 * @property {Record<string, number[]>} statuses
 * @property {OriginTraffic[]} origins
 * @property {number[]} other_origins
 * @property {Record<string, number[]>} cache
 * @property {number[]} failovers
 * @property {{requests: number, succeeded: number, success_share: number | null,
 *   requests_while_moving: number, error_rate_while_moving: number | null}} summary
 */

/** Backups are assigned colors from the end, so that amber marks a backup, as in the tiles. */
const ORIGIN_COLORS = ["#1a7fc1", "#8fd0f5", "#009e73", "#cc79a7", "#e69f00"];
const OTHERS_COLOR = "#667080";
const CACHE_COLOR = "#b9c0ca";
const PROXY_COLOR = "#8c2d04";
/** The status that nginx logs when the client disconnects before the response. */
export const CLIENT_CLOSED_REQUEST = 499;
const STATUS_CLASSES = [
  { label: "Success", codes: /^[12]/, color: "#009e73" },
  { label: "Redirect", codes: /^3/, color: "#56b4e9" },
  { label: "Client error", codes: /^4(?!99)/, color: "#e8d53a" },
  { label: "Client disconnected", codes: /^499/, color: "#8d5fb0" },
  { label: "Server error", codes: /^[5-9]/, color: "#d55e00" },
];
/** A rate over a shorter interval is mostly noise. */
const BUCKET_SECONDS_MIN = 2;

/**
 * @param {Traffic} traffic
 * @param {number} nowMs
 * @param {number} rangeSeconds
 * @returns {Buckets}
 */
export function getBuckets(traffic, nowMs, rangeSeconds) {
  const bucketMs = traffic.step_seconds * 1000;
  const startTimesMs = traffic.failovers.map(
    (_, bucket) => traffic.start * 1000 + bucket * bucketMs,
  );
  const seconds = startTimesMs.map(() => traffic.step_seconds);
  const elapsedSeconds = (nowMs - (startTimesMs.at(-1) ?? 0)) / 1000;
  seconds[seconds.length - 1] = Math.min(
    traffic.step_seconds,
    Math.max(elapsedSeconds, BUCKET_SECONDS_MIN),
  );
  if (elapsedSeconds < BUCKET_SECONDS_MIN && startTimesMs.length > 1) startTimesMs.pop();
  return {
    startTimesMs,
    seconds,
    bucketMs,
    fromMs: Math.min(startTimesMs[0], nowMs - rangeSeconds * 1000),
  };
}

/**
 * @param {Traffic} traffic
 * @param {number[][]} rows
 */
export function sumByBucket(traffic, rows) {
  return traffic.failovers.map((_, bucket) => sumValues(rows.map((row) => row[bucket])));
}

/** @param {Traffic} traffic */
export function getStatusSeries(traffic) {
  return STATUS_CLASSES.flatMap(({ label, codes, color }) => {
    const members = Object.entries(traffic.statuses).filter(
      ([code, counts]) => codes.test(code) && counts.some(Boolean),
    );
    const detail = members.map(([code]) => code).join(", ");
    const rows = members.map(([, counts]) => counts);
    return members.length ? [{ label, detail, color, counts: sumByBucket(traffic, rows) }] : [];
  });
}

/** @param {OriginTraffic} origin */
export function describeOrigin({ connector, address, port, server_role }) {
  if (address === null) return { label: "Direct upstreams", detail: "routes with no connector" };
  const label = port === 80 || port === null ? address : formatAddress(address, port);
  return { label, detail: `${server_role} of ${connector}` };
}

/**
 * @param {Traffic} traffic
 * @param {string[]} results
 */
export function getCacheCounts(traffic, results = ["HIT", "STALE"]) {
  return sumByBucket(traffic, filterTruthy(results.map((result) => traffic.cache[result])));
}

/**
 * One series for each of the busiest origins, then the other origins, the cache and the proxy itself.
 * @param {Traffic} traffic
 * @param {Map<string, string>} colors Persists between calls, so that an origin keeps its color.
 * @returns {Series[]}
 */
export function getOriginSeries(traffic, colors) {
  // Ranked by peak, so that a backup is included immediately after a failover.
  const ranked = traffic.origins
    .map((origin) => ({ origin, peak: Math.max(...origin.requests) }))
    .filter(({ peak }) => peak > 0)
    .sort((a, b) => b.peak - a.peak)
    .map(({ origin }) => origin);
  const topOrigins = ranked.slice(0, ORIGIN_COLORS.length);
  const keys = topOrigins.map(getSortKey);
  for (const key of colors.keys()) if (!keys.includes(key)) colors.delete(key);
  for (const origin of topOrigins.filter((origin) => !colors.has(getSortKey(origin)))) {
    const usedColors = [...colors.values()];
    const unusedColors = ORIGIN_COLORS.filter((color) => !usedColors.includes(color));
    colors.set(
      getSortKey(origin),
      unusedColors[origin.server_role === "backup" ? unusedColors.length - 1 : 0],
    );
  }
  const series = topOrigins
    .sort((a, b) => (getSortKey(a) < getSortKey(b) ? -1 : 1))
    .map((origin) => ({
      ...describeOrigin(origin),
      color: colors.get(getSortKey(origin)) ?? OTHERS_COLOR,
      counts: origin.requests,
    }));

  const rest = ranked.slice(topOrigins.length).map(({ requests }) => requests);
  const others = sumByBucket(traffic, [...rest, traffic.other_origins]);
  series.push(
    { label: "Other origins", detail: "", color: OTHERS_COLOR, counts: others },
    { label: "Cache", detail: "", color: CACHE_COLOR, counts: getCacheCounts(traffic) },
  );
  const rows = series.map(({ counts }) => counts);
  const attributedCounts = sumByBucket(traffic, rows);
  const all = sumByBucket(traffic, Object.values(traffic.statuses));
  series.push({
    label: "No origin",
    detail: "responses generated by the proxy",
    color: PROXY_COLOR,
    counts: all.map((count, bucket) => Math.max(0, count - attributedCounts[bucket])),
  });
  return series.filter(({ counts }) => counts.some(Boolean));
}

/**
 * Identifies an origin, and sorts a connector's primaries before its backups.
 * @param {OriginTraffic} origin
 */
function getSortKey({ connector, server_role, address, port }) {
  return `${connector ?? "~"} ${server_role === "backup"} ${address} ${port}`;
}
