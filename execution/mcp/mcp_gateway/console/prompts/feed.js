// Keeps `state.prompts` as the server has them.

import { listen } from "../api.js";
import { h } from "../dom.js";
import { state, update } from "../state.js";

const RETRY_MS = 1000;
const URGENT_SECONDS = 15;
const LOST = "the connection to the server is lost, so prompts may be missing or over. Trying again…";
const OTHER_TAB = "another tab";

export const secondsLeft = (prompt) =>
  Math.max(0, (Date.parse(prompt.expires_at) - Date.now() - state.clockSkew) / 1000);

export function countdown(prompt) {
  const left = Math.ceil(secondsLeft(prompt));
  const [days, hours, minutes] = [left / 86400, (left / 3600) % 24, (left / 60) % 60].map(Math.floor);
  const text = days
    ? `${days} d ${hours} h`
    : hours
      ? `${hours} h ${minutes} min`
      : `${minutes}:${String(left % 60).padStart(2, "0")}`;
  return h("span.clock", { role: "timer", title: "Time left to answer", "data-urgent": left <= URGENT_SECONDS }, text);
}

const listeners = [];
/** `listener(before)` is called after each new list. */
export const onPrompts = (listener) => listeners.push(listener);

function receive({ now, prompts, error }) {
  // An outage says nothing of what waits, so the last list stays.
  if (error) return update({ outage: `Prompts cannot be read: ${error}` });
  const before = state.prompts;
  update({ prompts, outage: null, clockSkew: Date.parse(now) - Date.now() });
  for (const listener of listeners) listener(before);
}

let controller = null;

async function follow() {
  while (state.operator) {
    controller = new AbortController();
    await listen("/consent/stream", controller, (event) => state.operator && receive(event)).catch(() => {});
    if (!state.operator) break;
    update({ outage: LOST });
    await new Promise((resolve) => {
      if (controller.signal.reason !== OTHER_TAB) setTimeout(resolve, RETRY_MS);
      document.addEventListener("visibilitychange", resolve, { once: true });
    });
  }
  controller = null;
}

/** Follows for as long as someone is signed in. */
export function followPrompts() {
  if (!state.operator) controller?.abort();
  else if (!controller) follow();
}

// A browser opens six connections to a host at most, so a hidden tab leaves the stream to the one in use.
const tabs = new BroadcastChannel("grantgate");
tabs.onmessage = () => document.hidden && controller?.abort(OTHER_TAB);
document.onvisibilitychange = () => document.hidden || tabs.postMessage("in use");
document.onvisibilitychange();

setInterval(() => document.querySelector("[role=timer]") && update({}), 1000);
