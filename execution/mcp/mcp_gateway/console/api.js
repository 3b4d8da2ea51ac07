// The server's API, and the session that signs each request.

import { loaded, state, update } from "./state.js";

const SESSION = "grantgate-session";
// Sessions that were signed out of, and that the server has yet to hear of.
const UNENDED = "grantgate-unended";
const LINK = "#sign-in=";
const PATIENCE_MS = 20_000;
const SILENCE_MS = 5000;
const RETRY_MS = 2000;

/** `status` is undefined if nothing came back. */
class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const agentPath = (agent) => `/agents/${encodeURIComponent(agent)}`;
export const searchOf = (query) => String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
export const hasSession = () => localStorage.getItem(SESSION) !== null;
export const hasUnendedSession = () => localStorage.getItem(UNENDED) !== null;

function leave(why) {
  localStorage.removeItem(SESSION);
  update({ operator: null, signedOut: why, prompts: null, outage: null, sheet: null, form: null, toast: null });
}

async function send(path, { method = "GET", query = {}, body, signal, secret }) {
  const session = localStorage.getItem(SESSION);
  const headers = { Authorization: `Bearer ${secret ?? session}`, ...(body && { "Content-Type": "application/json" }) };
  const json = typeof body === "string" ? body : JSON.stringify(body);
  const response = await fetch(`${path}?${searchOf(query)}`, { method, headers, signal, body: json });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  // A proxy in front may say 401 for reasons of its own.
  if (response.status === 401 && error && !secret && session && session === localStorage.getItem(SESSION)) {
    leave("Your session has expired or was ended. Sign in again.");
  }
  throw new ApiError(error ?? `the server answered ${response.status}`, response.status);
}

/** A connection that drops gives no error, only silence, so every request has a time limit. */
export async function api(path, { signal, patience = PATIENCE_MS, ...options } = {}) {
  const limited = AbortSignal.any([AbortSignal.timeout(patience), ...(signal ? [signal] : [])]);
  try {
    const response = await send(path, { ...options, signal: limited });
    return response.status === 204 ? null : await response.json();
  } catch (error) {
    if (error instanceof ApiError) throw error;
    throw new ApiError(limited.aborted ? "the server did not reply" : "the server cannot be reached");
  }
}

/** For views: see `loaded`. */
export const fetched = (path, query = {}, wait) =>
  loaded(`${path}?${searchOf(query)}`, (signal) => api(path, { query, signal }), wait);

/** Calls `onData` for each server-sent event, until the stream ends. EventSource cannot send a token. */
export async function listen(path, controller, onData) {
  // The server speaks every second.
  const watch = () => setTimeout(() => controller.abort(), SILENCE_MS);
  let watchdog = watch();
  try {
    const response = await send(path, { signal: controller.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let chunk; !(chunk = await reader.read()).done;) {
      clearTimeout(watchdog);
      watchdog = watch();
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data: ")) onData(JSON.parse(line.slice(6)));
    }
  } finally {
    clearTimeout(watchdog);
  }
}

export const isLink = (text) => text.includes(LINK);

/** Takes a token, or a whole sign-in link. */
export async function signIn(text) {
  const secret = text
    .split(LINK)
    .pop()
    .trim()
    .replace(/^["'<]|["'>]$/g, "");
  const { token } = await api("/session", { method: "POST", secret: encodeURIComponent(secret) });
  localStorage.setItem(SESSION, token);
}

const unended = () => JSON.parse(localStorage.getItem(UNENDED) ?? "[]");

/** Goes on until the server has ended each. */
export async function endSessions() {
  for (let secret; (secret = unended()[0]);) {
    const isOver = await api("/session", { method: "DELETE", secret, patience: SILENCE_MS }).then(
      () => true,
      (error) => error.status === 401,
    );
    if (isOver) {
      const rest = unended().filter((other) => other !== secret);
      if (rest.length) localStorage.setItem(UNENDED, JSON.stringify(rest));
      else localStorage.removeItem(UNENDED);
    }
    update({});
    if (!isOver) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

export function signOut() {
  localStorage.setItem(UNENDED, JSON.stringify([...unended(), localStorage.getItem(SESSION)]));
  leave(null);
  endSessions();
}

// Another tab has signed in or out.
addEventListener("storage", (event) => {
  if (event.key === SESSION && (state.operator || event.newValue)) location.reload();
});
