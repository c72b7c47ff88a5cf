// Signing in and out.

import { openDashboard } from "./dashboard.js";
import { getElement, getInput, updateText } from "./dom.js";
import { ZONE } from "./names.js";
import { ApiError, Session } from "./session.js";

/** @type {Session | undefined} */
let activeSession;

/** @param {string} reason */
function showSignInForm(reason) {
  getElement("sign-in").hidden = false;
  getElement("sign-out").hidden = true;
  updateText(getElement("sign-in-error"), reason);
  getElement("credential").focus();
}

/**
 * Returns an error message, or an empty string if the node accepts the session's credential.
 * @param {Session} session
 */
async function checkCredential(session) {
  try {
    await session.get("/v1/cluster/status");
    return "";
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    // The token is valid, but its scope excludes this endpoint.
    if (error.status === 403) return "";
    if (error.status === 401) return "The node does not accept that password or token.";
    return `Cannot sign in: ${error.message}.`;
  }
}

async function signIn() {
  activeSession?.end("");
  const session = new Session(
    getInput("credential")
      .value.trim()
      .replace(/^Bearer +/, ""),
  );
  activeSession = session;
  updateText(getElement("sign-in-error"), "");
  const errorMessage = await checkCredential(session);
  if (session.signal.aborted) return;
  getInput("credential").value = "";
  session.signal.addEventListener("abort", () => showSignInForm(session.signal.reason));
  if (errorMessage) return session.end(errorMessage);
  getElement("sign-in").hidden = true;
  getElement("sign-out").hidden = false;
  openDashboard(session);
}

getElement("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn();
});
getElement("sign-out").addEventListener("click", () => activeSession?.end(""));
// Otherwise the back/forward cache would restore the page signed in.
addEventListener("pagehide", () => activeSession?.end(""));
updateText(getElement("zone"), ZONE);
showSignInForm("");
