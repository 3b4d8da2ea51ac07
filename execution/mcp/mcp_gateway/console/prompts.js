// The live list of prompts, and the dialog that answers one.

import { agentPath, api, listen } from "./api.js";
import { argumentRows } from "./arguments.js";
import { $, el, literal, pairs, plural, reporting, toast } from "./dom.js";

// A click or a key this soon after a prompt appears was meant for what was there before.
const READING_MS = 400;
const RETRY_MS = 1000;
const URGENT_SECONDS = 15;
const LONGEST_LISTED = 200;
const DONE = {
  allow: "Allowed once",
  allow_for_session: "Allowed for this run",
  deny: "Denied",
  deny_forever: "Denied forever",
};

const page = $("#prompts");
const dialog = $("#prompt");
const answers = [...dialog.querySelectorAll(".answers button")];
const cards = new Map();
// Prompts that do not open by themselves again: put off, or answered here.
const seen = new Set();
let pending = [];
let current = null;
let operatorName;
let clockSkew = 0;

const pathOf = (prompt) => `${agentPath(prompt.agent_sub || "-")}/mcp/consent/${prompt.consent_id}`;
const fullLabel = (prompt) => `${prompt.mcp_server}:${prompt.tool_name}`;
const labelOf = (prompt) => fullLabel(prompt).slice(0, LONGEST_LISTED);
const secondsLeft = (prompt) => Math.max(0, (Date.parse(prompt.expires_at) - Date.now() - clockSkew) / 1000);

function setClock(clock, prompt) {
  const left = Math.ceil(secondsLeft(prompt));
  clock.textContent = `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`;
  clock.classList.toggle("urgent", left <= URGENT_SECONDS);
}

function tick() {
  for (const prompt of pending) setClock($(".clock", cards.get(prompt.consent_id)), prompt);
  if (!current) return;
  setClock($(".clock", dialog), current);
  $("progress", dialog).value =
    (1000 * secondsLeft(current)) / (Date.parse(current.expires_at) - Date.parse(current.created_at));
}

function enableAnswers(enabled) {
  for (const button of answers) button.disabled = !enabled || !current.decisions.includes(button.value);
}

function open(prompt) {
  // A copy, so that reopening the same prompt does not count as still showing it.
  const shown = (current = { ...prompt });
  seen.add(prompt.consent_id);
  enableAnswers(false);
  $(".facts", dialog).replaceChildren(
    ...pairs([
      [prompt.kind === "builtin" ? "tool" : prompt.kind, fullLabel(prompt)],
      ["agent", prompt.agent_sub || "(no subject)"],
      ["operator", prompt.operator],
      ["asked by", prompt.asked_by === "server" ? "the tool's server, during the call" : "the agent's grant"],
    ]),
  );
  $("h3", dialog).textContent = "Loading the arguments…";
  $(".arguments", dialog).replaceChildren();
  $(".warning", dialog).hidden = true;
  tick();
  if (!dialog.open) dialog.showModal();
  $("h2", dialog).focus();
  $(".dialog-body", dialog).scrollTop = 0;
  reporting(dialog, async () => {
    const detail = await api(pathOf(prompt), { query: { format: "text" } }).catch((error) => {
      if (current === shown) throw error;
    });
    if (current !== shown) return;
    $("h3", dialog).textContent = plural(detail.arguments.length, "argument");
    $(".arguments", dialog).replaceChildren(...argumentRows(detail.arguments));
    $(".warning", dialog).hidden = !$("mark, bdi", dialog);
    setTimeout(() => current === shown && enableAnswers(true), READING_MS);
  });
}

/** The arguments leave the page with the prompt. */
function close() {
  current = null;
  $(".arguments", dialog).replaceChildren();
  dialog.close();
}

function openNext() {
  if (current || $("#confirm").open) return;
  // An admin at work on another page is not interrupted for other people's prompts.
  const next = pending.find((it) => !seen.has(it.consent_id) && (!page.hidden || it.operator === operatorName));
  if (next) open(next);
}

function putOff() {
  for (const prompt of pending) seen.add(prompt.consent_id);
  close();
}

async function answer(decision) {
  const prompt = current;
  enableAnswers(false);
  prompt.isAnswering = true;
  try {
    await api(pathOf(prompt), { method: "POST", body: { decision } });
    toast(`${DONE[decision]}: ${labelOf(prompt)}`);
  } catch (error) {
    toast(`${labelOf(prompt)}: ${error.message}`);
  }
  if (current === prompt) close();
  openNext();
}

function cardOf(prompt) {
  return el(
    "li.card.waiting",
    el(
      "div",
      el("strong.mono", literal(labelOf(prompt))),
      el("p.muted", literal(`${prompt.agent_sub || "(no subject)"}, for ${prompt.operator}`)),
    ),
    el("span.clock", { role: "timer" }),
    el("button.primary", { onclick: () => open(prompt) }, "Review"),
  );
}

function update(prompts) {
  pending = prompts;
  const ids = new Set(prompts.map((prompt) => prompt.consent_id));
  // Cards that stay are left alone, and so keep the keyboard's focus.
  for (const [id, card] of cards) {
    if (ids.has(id)) continue;
    card.remove();
    cards.delete(id);
    seen.delete(id);
  }
  for (const prompt of prompts) {
    if (!cards.has(prompt.consent_id)) cards.set(prompt.consent_id, $("ul", page).appendChild(cardOf(prompt)));
  }
  $(".empty", page).hidden = prompts.length > 0;
  Object.assign($("#pending-count"), { textContent: prompts.length, hidden: !prompts.length });
  document.title = prompts.length ? `(${prompts.length}) grantgate` : "grantgate";
  if (current && !ids.has(current.consent_id) && !current.isAnswering) {
    const why = secondsLeft(current) < 1 ? "timed out, and the call was denied" : "was withdrawn or answered elsewhere";
    if ($("#offline").hidden) toast(`The prompt for ${labelOf(current)} ${why}.`);
    close();
  }
  tick();
  openNext();
}

function showOutage(message) {
  $("#offline").replaceChildren(...literal(message));
  $("#offline").hidden = !message;
}

export const showPrompts = openNext;

export async function followPrompts(name) {
  operatorName = name;
  setInterval(tick, 250);
  // A browser opens six connections to a host at most, so a hidden tab leaves the stream to the one in use.
  const tabs = new BroadcastChannel("grantgate");
  let controller;
  tabs.onmessage = () => document.hidden && controller.abort("another tab");
  document.onvisibilitychange = () => document.hidden || tabs.postMessage("in use");
  document.onvisibilitychange();
  for (;;) {
    controller = new AbortController();
    await listen("/consent/stream", controller, ({ now, prompts, error }) => {
      clockSkew = Date.parse(now) - Date.now();
      showOutage(error && `Prompts cannot be read: ${error}`);
      update(prompts);
    }).catch(() => {});
    showOutage("The connection to the server is lost, so prompts cannot appear here. Trying again…");
    update([]);
    await new Promise((resolve) => {
      if (controller.signal.reason !== "another tab") setTimeout(resolve, RETRY_MS);
      document.addEventListener("visibilitychange", resolve, { once: true });
    });
  }
}

for (const button of answers) button.onclick = () => answer(button.value);
$("#later").onclick = putOff;
// Escape. Not `cancel`, which a browser may skip.
dialog.onclose = () => current && !dialog.open && putOff();
$("#confirm").addEventListener("close", openNext);
