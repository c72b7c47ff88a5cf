// The cluster panel: members, leader, lag and problems, as reported by the current node.

import { createBadge, createElement, createNotice, getElement, updateChildren } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { Panel } from "./panel.js";

/**
 * @typedef {object} Member
 * @property {string} node_id
 * @property {string} address
 * @property {boolean} votes
 * @property {boolean} in_contact
 * @property {number | null} generation
 */

/**
 * @typedef {object} ClusterStatus
 * @property {string} node_id
 * @property {string} leader_id
 * @property {number} term
 * @property {number} generation
 * @property {number} sites
 * @property {number} domains
 * @property {string} problem
 * @property {Member[]} nodes
 */

/**
 * @param {import("./session.js").Session} session
 * @param {(status: ClusterStatus) => void} onStatus
 */
export function createClusterPanel(session, onStatus) {
  return new Panel(session, "cluster", {
    requiredScope: "the scope *",
    load: () => session.get("/v1/cluster/status"),
    /** @param {ClusterStatus} status */
    render(status) {
      onStatus(status);
      const summary = [
        status.leader_id ? `Term ${status.term}` : "No leader",
        `generation ${status.generation}`,
        formatCount(status.sites, "site"),
        formatCount(status.domains, "domain"),
      ];
      updateChildren(getElement("cluster-summary"), [
        status.problem && createNotice("error", `${status.node_id}: ${status.problem}`),
        createElement("p", "muted", summary.join(" · ")),
      ]);
      const members = status.nodes.toSorted((a, b) => a.node_id.localeCompare(b.node_id));
      updateChildren(
        getElement("members"),
        members.map((member) => createMemberRow(member, status)),
      );
    },
  });
}

/**
 * @param {Member} member
 * @param {ClusterStatus} status
 */
function createMemberRow(member, status) {
  const latestGeneration = Math.max(...status.nodes.map(({ generation }) => generation ?? 0));
  const lag = latestGeneration - (member.generation ?? latestGeneration);
  const lagText = `${formatNumber(lag)} behind`;
  let state = lag ? createBadge("warn", lagText) : createBadge("ok", "up to date");
  if (!member.in_contact)
    state = createBadge("error", lag ? `no contact, ${lagText}` : "no contact");
  return createElement(
    "li",
    "line",
    createElement("h3", "", member.node_id),
    member.node_id === status.leader_id
      ? createElement("span", "badge", "leader")
      : createElement("span", "muted", member.votes ? "follower" : "learner"),
    member.node_id === status.node_id && createElement("span", "muted", "(this node)"),
    createElement("span", "align-end", state),
  );
}
