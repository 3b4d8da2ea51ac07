// The one state, and the one function that draws it. What a page shows of the server is named by its request.

import { patch } from "./dom.js";

const REFRESH_MS = 5000;
const RETRY_MS = 2000;
const TOAST_MS = 8000;

export const state = {
  /** Who is signed in, as `GET /session` says. */
  operator: null,
  /** Why the sign-in form is shown. */
  signedOut: null,
  /** The prompts as last heard, or null before that. `outage` says why they may be out of date. */
  prompts: null,
  outage: null,
  clockSkew: 0,
  /** The prompt that is open, and the form that is. */
  sheet: null,
  form: null,
  toast: null,
};

let draw;
let isDue = false;
const loads = new Map();
const inUse = new Set();

function render() {
  isDue = false;
  inUse.clear();
  const views = draw();
  for (const [key, load] of loads) {
    if (inUse.has(key)) continue;
    load.stop();
    loads.delete(key);
  }
  patch(document.getElementById("console"), views);
}

/** `update({ toast })` changes the state, and `update(sheet, { problem })` a part of it. */
export function update(...parts) {
  const changes = parts.pop();
  Object.assign(parts[0] ?? state, changes);
  if (!isDue) queueMicrotask(render);
  isDue = true;
}

export function show(view) {
  draw = view;
  update({});
}

let toastTimer;

export function toast(message) {
  update({ toast: message });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => update({ toast: null }), TOAST_MS);
}

class Load {
  data = null;
  /** Of the last try. `data` is then as it was at `loadedAt`. */
  error = null;
  loadedAt = null;

  constructor(read, wait) {
    Object.assign(this, { read, wait });
    this.run();
  }

  stop() {
    clearTimeout(this.timer);
    this.controller?.abort();
  }

  async run() {
    this.stop();
    const { signal } = (this.controller = new AbortController());
    const result = await this.read(signal).then(
      (data) => ({ data, error: null, loadedAt: new Date().toISOString() }),
      (error) => ({ error }),
    );
    if (signal.aborted) return;
    update(this, result);
    const mayPass = this.error && !(this.error.status < 500);
    const wait = mayPass ? RETRY_MS : this.wait(this.data);
    if (wait) this.timer = setTimeout(() => document.hidden || this.run(), wait);
  }
}

/**
 * For views. Starts `read(signal)` when `key` is first asked for, and drops it when no view asks any more, so data is
 * never shown under another's name. `wait(data)` gives the milliseconds until it is read again, or null for never.
 */
export function loaded(key, read, wait = () => REFRESH_MS) {
  inUse.add(key);
  if (!loads.has(key)) loads.set(key, new Load(read, wait));
  return loads.get(key);
}

export const refresh = () => Promise.all([...loads.values()].map((load) => load.run()));

document.addEventListener("visibilitychange", () => document.hidden || refresh());
