// The API client. Only this module stores the credential.

const REQUEST_TIMEOUT_MS = 8000;

/** A failed request. `status` is 0 if there was no response. */
export class ApiError extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @typedef {string | {error: string} | {msg: string}[]} Detail */

/** @param {Response} response */
async function readErrorMessage(response) {
  /** @type {{detail?: Detail}} */
  const { detail } = await response.json().catch(() => ({}));
  if (Array.isArray(detail)) return detail.map((violation) => violation.msg).join("; ");
  return typeof detail === "object" ? detail.error : (detail ?? `status ${response.status}`);
}

export class Session {
  #authorization;
  #abortController = new AbortController();
  #clockOffsetMs = -Infinity;

  /** @param {string} credential */
  constructor(credential) {
    // A header takes one character for each byte.
    const bytes = new TextEncoder().encode(credential);
    this.#authorization = `Bearer ${Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")}`;
  }

  /** Aborts when the session ends. Its `reason` is the message for the user. */
  get signal() {
    return this.#abortController.signal;
  }

  /** @param {string} reason */
  end(reason) {
    this.#authorization = "";
    this.#abortController.abort(reason);
  }

  /** The time on the node, since the browser's clock may be wrong. */
  nowMs() {
    return Date.now() + (Number.isFinite(this.#clockOffsetMs) ? this.#clockOffsetMs : 0);
  }

  /**
   * @param {string} path
   * @param {Record<string, string | number | boolean>} query Empty and false values are omitted.
   * @returns {Promise<any>}
   */
  async get(path, query = {}) {
    const pairs = Object.entries(query).filter(([, value]) => value);
    const search = new URLSearchParams(pairs.map(([key, value]) => [key, String(value)]));
    try {
      const response = await fetch(pairs.length ? `${path}?${search}` : path, {
        headers: { Authorization: this.#authorization },
        cache: "no-store",
        signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
      });
      this.#updateClockOffset(response);
      if (response.ok) return await response.json();
      throw new ApiError(response.status, await readErrorMessage(response));
    } catch (error) {
      throw error instanceof ApiError ? error : new ApiError(0, "the node is not responding");
    }
  }

  /**
   * The `Date` header is truncated to a second and delayed by the network, so the largest offset is
   * the most accurate, unless either clock has been adjusted since.
   * @param {Response} response
   */
  #updateClockOffset(response) {
    const offsetMs = Date.parse(response.headers.get("Date") ?? "") - Date.now();
    if (offsetMs > this.#clockOffsetMs || offsetMs < this.#clockOffsetMs - REQUEST_TIMEOUT_MS) {
      this.#clockOffsetMs = offsetMs;
    }
  }
}
