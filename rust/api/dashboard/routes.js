// The routes panel: sites and domains in one list, read from the node a page at a time.

import {
  createButton,
  createElement,
  getElement,
  getInput,
  updateChildren,
  updateText,
} from "./dom.js";
import { formatTarget } from "./format.js";
import { normalizeName, ZONE } from "./names.js";
import { Panel } from "./panel.js";
import { ApiError } from "./session.js";
import { showHostTraffic } from "./traffic.js";

/** @import {Session} from "./session.js" */

/** @typedef {{kind: "site" | "domain", name: string, target: string}} Route */

const ROUTES_SHOWN = 10;

/**
 * @param {Session} session
 * @param {() => boolean} canReadTraffic
 */
export function createRoutesPanel(session, canReadTraffic) {
  /** @type {string[]} The last name of each page before this one. */
  let cursors = [];
  /** The last name on this page if more follow, or else empty. */
  let nextCursor = "";
  /** @type {Set<string>} */
  const forbidden = new Set();

  const panel = new Panel(session, "routes", {
    requiredScope: "the scope site:* or domain:*",
    load: () =>
      findRoutes(session, getInput("route-search").value, cursors.at(-1) ?? "", forbidden),
    /** @param {Route[]} routes */
    render(routes) {
      nextCursor = routes.length > ROUTES_SHOWN ? routes[ROUTES_SHOWN - 1].name : "";
      const emptyText = getInput("route-search").value.trim() ? "No route matches." : "No routes.";
      updateChildren(getElement("route-list"), [
        ...routes.slice(0, ROUTES_SHOWN).map((route) => createRouteRow(route, canReadTraffic())),
        !routes.length && createElement("li", "muted", emptyText),
        ...[...forbidden].map((kind) =>
          createElement("li", "muted", `This token may not read ${kind}s.`),
        ),
      ]);
      getElement("pager").hidden = !cursors.length && !nextCursor;
      // The `disabled` attribute would remove the keyboard focus from the button.
      getElement("previous").ariaDisabled = String(!cursors.length);
      getElement("next").ariaDisabled = String(!nextCursor);
      updateText(getElement("page-number"), `Page ${cursors.length + 1}`);
    },
  });

  /** @param {string[]} pageCursors */
  const goToPage = (pageCursors) => {
    cursors = pageCursors;
    nextCursor = "";
    panel.refreshDebounced();
  };
  getElement("route-search").addEventListener("input", () => goToPage([]));
  getElement("previous").addEventListener("click", () => goToPage(cursors.slice(0, -1)));
  getElement("next").addEventListener(
    "click",
    () => nextCursor && goToPage([...cursors, nextCursor]),
  );
  return panel;
}

/**
 * Returns the routes in the node's sort order: more than `ROUTES_SHOWN` if there is a next page.
 * @param {Session} session
 * @param {string} input
 * @param {string} after
 * @param {Set<string>} forbidden The route kinds that returned 403. This function adds to it.
 */
async function findRoutes(session, input, after, forbidden) {
  /**
   * @param {Route["kind"]} kind
   * @param {string} prefix
   * @returns {Promise<Route[]>}
   */
  const fetchRoutes = async (kind, prefix) => {
    if (forbidden.has(kind)) return [];
    try {
      const map = await session.get(`/v1/${kind}s`, { prefix, after, limit: ROUTES_SHOWN + 1 });
      return Object.entries(map).map(([name, target]) => ({ kind, name, target }));
    } catch (error) {
      if (!(error instanceof ApiError && error.status === 403)) throw error;
      if (forbidden.add(kind).size === 2) throw error;
      return [];
    }
  };

  const text = normalizeName(input);
  const [label, ...rest] = text.split(".");
  // Text with a dot matches at most one site, and only if the rest is a prefix of the zone.
  const canBeSite = `${ZONE}.`.startsWith(rest.join("."));
  const [sites, domains] = await Promise.all([
    canBeSite ? fetchRoutes("site", label) : [],
    fetchRoutes("domain", rest.length > 1 ? text.replace(/\.$/, "") : text),
  ]);
  return [...sites.filter(({ name }) => !rest.length || name === label), ...domains].sort((a, b) =>
    a.name < b.name ? -1 : 1,
  );
}

/**
 * @param {Route} route
 * @param {boolean} canReadTraffic
 */
function createRouteRow({ kind, name, target }, canReadTraffic) {
  const suffix = kind === "site" ? `.${ZONE}` : "";
  const host = name + suffix;
  const hasTraffic = canReadTraffic && /^(connector|application):/.test(target);
  return createElement(
    "li",
    "line",
    createElement("span", "", createElement("b", "", name), createElement("span", "muted", suffix)),
    createElement("code", "", `→ ${formatTarget(target)}`),
    hasTraffic &&
      createElement(
        "span",
        "align-end",
        createButton("Traffic", `Traffic of ${host}`, () => showHostTraffic(host)),
      ),
  );
}
