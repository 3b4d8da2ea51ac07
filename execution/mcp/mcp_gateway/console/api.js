// The server's API, and the session that signs each request.

const SESSION = "grantgate-session";

export const hasSession = () => localStorage.getItem(SESSION) !== null;
export const agentPath = (agent) => `/agents/${encodeURIComponent(agent)}`;

/** Loading the page afresh also drops all that it showed. */
function forgetSession() {
  localStorage.removeItem(SESSION);
  location.reload();
}

async function send(path, { method = "GET", query = {}, body, signal, secret } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const headers = { Authorization: `Bearer ${secret ?? localStorage.getItem(SESSION)}` };
  if (body) headers["Content-Type"] = "application/json";
  const request = { method, headers, signal, body: body && JSON.stringify(body) };
  const response = await fetch(`${path}?${search}`, request).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && !secret) forgetSession();
  const { error } = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  throw new Error(error);
}

export async function api(path, options) {
  return (await send(path, options)).json();
}

export async function signIn(secret) {
  const { token } = await api("/session", { method: "POST", secret: encodeURIComponent(secret.trim()) });
  localStorage.setItem(SESSION, token);
}

export async function signOut() {
  await send("/session", { method: "DELETE" }).finally(forgetSession);
}

const SILENCE_MS = 8000;

/** Calls `onData` for each server-sent event, until the stream ends. EventSource cannot send a token. */
export async function listen(path, controller, onData) {
  // The server speaks every second. A phone that changed networks gets no error, only silence.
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

addEventListener("storage", (event) => event.key === SESSION && location.reload());
