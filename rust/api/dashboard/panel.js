// Polls one panel's data, and shows a notice when it is stale or unavailable.

import { getElement, updateText } from "./dom.js";
import { formatDateTime } from "./format.js";
import { ApiError } from "./session.js";

const REFRESH_MS = 2000;
/** A hung node returns no error, so data older than this counts as stale. */
const STALE_MS = 7000;
const DEBOUNCE_MS = 150;

/** @typedef {"loading" | "live" | "stale" | "failed" | "forbidden"} PanelState */

/**
 * @template Data
 * @typedef {object} DataSource
 * @property {() => Promise<Data>} load
 * @property {(data: Data) => void} render
 * @property {string} requiredScope Shown when the node responds with 403.
 */

/** @template Data */
export class Panel {
  /** @type {PanelState} */
  state = "loading";
  /** When the displayed data was received, or 0 if there is none. */
  updatedAtMs = 0;
  /** Whether the node has sent no response, as opposed to an error response. */
  isUnresponsive = false;
  /** @type {ApiError | null} */
  #lastError = null;
  #requestId = 0;
  #timer = 0;
  #session;
  #section;
  #source;

  /**
   * @param {import("./session.js").Session} session
   * @param {string} id
   * @param {DataSource<Data>} source
   */
  constructor(session, id, source) {
    this.#session = session;
    this.#section = getElement(id);
    this.#source = source;
    this.updateState();
    this.refresh();
  }

  /** Reloads once the input has been idle for `DEBOUNCE_MS`. */
  refreshDebounced() {
    this.refresh(DEBOUNCE_MS);
  }

  /** Reloads after `delayMs`, and discards the response to any request in flight. */
  refresh(delayMs = 0) {
    const requestId = ++this.#requestId;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#load(requestId), delayMs);
  }

  /** Hides the previous query's data, and reloads. */
  reset() {
    this.updatedAtMs = 0;
    this.#lastError = null;
    this.updateState();
    this.refresh();
  }

  /** @param {number} requestId */
  async #load(requestId) {
    // Each 403 logs a warning on the node, and a token's scope never changes.
    if (this.#session.signal.aborted || this.state === "forbidden") return;
    if (document.hidden) return;
    const isCurrent = () => requestId === this.#requestId && !this.#session.signal.aborted;
    try {
      const data = await this.#source.load();
      if (!isCurrent()) return;
      this.#lastError = null;
      this.updatedAtMs = Date.now();
      // Before rendering, because a hidden chart has no dimensions.
      this.updateState();
      this.#source.render(data);
    } catch (error) {
      if (!isCurrent()) return;
      if (!(error instanceof ApiError)) reportError(error);
      this.#lastError = error instanceof ApiError ? error : new ApiError(500, String(error));
      if (this.#lastError.status === 401) {
        this.#session.end("The credential has expired or been revoked. Sign in again.");
      }
      this.updateState();
    }
    this.refresh(REFRESH_MS);
  }

  /** Recomputes `state` and the status message from the last response and its age. */
  updateState() {
    const isStale = this.updatedAtMs > 0 && Date.now() - this.updatedAtMs > STALE_MS;
    const [state, text] = this.#computeState(isStale);
    this.state = state;
    this.isUnresponsive = this.#lastError ? this.#lastError.status === 0 : isStale;
    this.#section.dataset.state = state;
    const message = /** @type {HTMLElement} */ (this.#section.querySelector(".status-message"));
    message.className = `status-message notice ${state === "stale" || state === "failed" ? "error" : "muted"}`;
    updateText(message, text);
  }

  /**
   * @param {boolean} isStale
   * @returns {[PanelState, string]}
   */
  #computeState(isStale) {
    const lastError = this.#lastError;
    if (lastError?.status === 403) {
      return ["forbidden", `This token may not read this. It needs ${this.#source.requiredScope}.`];
    }
    if (lastError && (!this.updatedAtMs || (lastError.status >= 400 && lastError.status < 500))) {
      return ["failed", `Cannot show this: ${lastError.message}.`];
    }
    if (lastError || isStale) {
      const cause = lastError?.message ?? "waiting for the node";
      return [
        "stale",
        `Not live: ${cause}. Showing data from ${formatDateTime(this.updatedAtMs)}.`,
      ];
    }
    return this.updatedAtMs ? ["live", ""] : ["loading", "Loading…"];
  }
}

export const FULL_ACCESS = "full access: the password, or the scope * with no constraints";
