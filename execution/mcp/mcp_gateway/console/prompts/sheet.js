// The dialog that answers one prompt. It belongs to that prompt until the operator leaves it, and says how it ended.

import { api, fetched } from "../api.js";
import { h } from "../dom.js";
import { actions, button, dialog, facts, notice } from "../parts.js";
import { refresh, state, update } from "../state.js";
import { code, isUnusual, labelOf, literal, moment, plural, prose, sentence, subjectOf } from "../text.js";
import { argumentList } from "./arguments.js";
import { ending, isSettled } from "./ending.js";
import { countdown, onPrompts, secondsLeft } from "./feed.js";

// A click or a key this soon after a prompt appears was meant for what was there before.
const READING_MS = 600;
const PATIENCE_MS = 8000;
const RETRY_MS = 1000;
const POLL_MS = 300;
const LONGEST_HEADING = 48;
const ANSWERS = [
  ["deny", "Deny", ".danger"],
  ["deny_forever", "Deny forever", ".danger"],
  ["allow_for_session", "Allow for session", ".apart"],
  ["allow", "Allow once", ".primary"],
];

const pathOf = (prompt) => `/consent/${prompt.consent_id}`;
const listed = (prompt) => state.prompts?.find((it) => it.consent_id === prompt.consent_id);
const shortened = (text) => (text.length > LONGEST_HEADING ? `${text.slice(0, LONGEST_HEADING)}...` : text);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Done once for each scale, and not for each tick of the clock. */
function layOut(sheet, scale) {
  const showMore = () => layOut(sheet, scale * 4);
  update(sheet, { shown: { ...argumentList(sheet.detail.arguments, scale, showMore), showMore }, hasRead: false });
}

export async function openSheet(prompt) {
  const sheet = {
    prompt,
    detail: null,
    loadProblem: null,
    shown: null,
    mayDeny: false,
    mayAllow: false,
    hasRead: false,
    answer: null,
  };
  update({ sheet });
  pause(READING_MS).then(() => update(sheet, { mayDeny: true }));
  while (state.sheet === sheet && listed(prompt)) {
    try {
      const detail = await api(pathOf(prompt), { query: { format: "text" }, patience: PATIENCE_MS });
      if (!detail.arguments) break;
      update(sheet, { detail, loadProblem: null });
      layOut(sheet, 1);
      await pause(READING_MS);
      return update(sheet, { mayAllow: true });
    } catch (error) {
      update(sheet, { loadProblem: error.message });
      await pause(RETRY_MS);
    }
  }
}

// A prompt opens by itself only where it can be taken for no other, and can take no keys from a form.
onPrompts((before) => {
  const [prompt, another] = state.prompts;
  const isIdle = document.querySelector(".prompts") && !state.sheet && !state.form;
  if (prompt?.decisions.length && !another && !before?.length && isIdle) openSheet(prompt);
});

async function send(sheet, decision, label) {
  const answer = { decision, label, state: "sending", problem: null };
  update(sheet, { answer });
  try {
    await api(pathOf(sheet.prompt), { method: "POST", body: { decision }, patience: PATIENCE_MS });
    update(answer, { state: "taken" });
  } catch (error) {
    update(answer, {
      state: error.status < 500 ? "refused" : "unsent",
      problem: error.message,
      isFailure: error.status === 503,
    });
  }
  refresh();
}

const needs = ({ quorum, approvers }) =>
  approvers.length ? `${quorum} of ${approvers.join(", ")}` : plural(quorum, "operator");

function details(sheet, prompt) {
  const { budgets = [], session_covers: covers } = sheet.detail ?? {};
  const lines = (texts) => texts.map((text) => h("div", prose(text)));
  return facts([
    ["Why it asks", prompt.asked_by === "server" ? "The tool's server asks, during the call" : lines(prompt.why)],
    ["Budget", lines(budgets)],
    ["Needs", lines(prompt.panels.map(needs))],
    ["Approved by", prompt.approved_by.length > 0 && literal(prompt.approved_by.join(", "))],
    [
      "Lasts",
      prompt.lasting && [
        "Until ",
        moment(prompt.expires_at, { full: true }),
        ". The approved call runs once, when the agent sends it again.",
      ],
    ],
    ["For session", covers && prompt.decisions.includes("allow_for_session") && prose(covers)],
    ["In the folder", prompt.folder && code(prompt.folder)],
    ["Operator", literal(prompt.operator)],
    ["Run", code(prompt.run_id)],
  ]);
}

/** Allow waits until the arguments are whole, and their end has been in view. */
function measure(sheet, body) {
  const list = body.querySelector(".arguments");
  const isRead = list && list.getBoundingClientRect().bottom <= body.getBoundingClientRect().bottom + 12;
  if (isRead && !sheet.hasRead) update(sheet, { hasRead: true });
}

export function sheetDialog(sheet) {
  const { answer, detail, shown } = sheet;
  const prompt = (sheet.prompt = listed(sheet.prompt) ?? sheet.prompt);
  const hasLeft = !listed(prompt) || secondsLeft(prompt) === 0;
  const whileOpen = (data) => data && !isSettled(data) && (hasLeft && !prompt.lasting ? POLL_MS : RETRY_MS);
  const status = hasLeft || answer ? fetched(pathOf(prompt), {}, whileOpen).data : null;
  const isOver = hasLeft || answer?.state === "taken" || (status && status.state !== "pending");
  const report = ending(sheet, status, hasLeft);
  const others =
    state.prompts?.filter((it) => it.consent_id !== prompt.consent_id && it.decisions.includes("allow")) ?? [];
  const close = () => state.sheet === sheet && update({ sheet: null });
  const canGive = (decision) =>
    !isOver &&
    answer?.state !== "sending" &&
    prompt.decisions.includes(decision) &&
    (decision.startsWith("allow") ? sheet.mayAllow && sheet.hasRead && shown.isWhole : sheet.mayDeny);
  const pageDown = (event) => {
    const body = event.target.closest("dialog").querySelector(".sheet-body");
    body.scrollBy(0, body.clientHeight * 0.8);
  };
  // The pressed button has just been disabled. The keyboard goes to the news, where Enter does nothing.
  const takeFocus = (element) => {
    const { activeElement } = document;
    if (activeElement.disabled || activeElement === document.body) element.focus();
  };

  return dialog(
    ".sheet",
    { key: prompt.consent_id, "aria-label": "Allow this call?", onclose: close },
    h(
      "div.sheet-head",
      h("h2", { tabindex: -1, autofocus: true }, code(shortened(labelOf(prompt)))),
      !isOver && countdown(prompt),
      button(".quiet", isOver ? "Close" : "Later", close),
      h("p", "by ", literal(shortened(subjectOf(prompt.agent_sub)))),
    ),
    h(
      "div.sheet-body",
      {
        tabindex: 0,
        role: "region",
        "aria-label": "Arguments",
        "data-over": Boolean(isOver),
        after: (body) => measure(sheet, body),
        onscroll: (event) => measure(sheet, event.target),
      },
      [labelOf(prompt), prompt.agent_sub, ...(detail?.arguments.flat() ?? [])].some((text) => isUnusual(text ?? "")) &&
        h(
          "p.note.marked",
          "Marked characters are invisible or not ASCII. A name that has them may only look like one you know.",
        ),
      // What the heading cut short must be read too.
      facts(
        [
          ["Call", labelOf(prompt)],
          ["Agent", prompt.agent_sub],
        ].map(([name, text]) => [name, text.length > LONGEST_HEADING && code(text)]),
      ),
      shown?.view ??
        (!isOver &&
          (sheet.loadProblem
            ? notice("bad", sentence(`the arguments did not load: ${sheet.loadProblem}. Trying again…`))
            : h("p.loading", "Loading the arguments…"))),
      details(sheet, prompt),
    ),
    h(
      "div.sheet-news",
      { tabindex: -1, after: takeFocus },
      !isOver && shown && !sheet.hasRead && button(".rest", "More below: read on ↓", pageDown),
      !isOver &&
        shown &&
        sheet.hasRead &&
        !shown.isWhole &&
        button(".rest", "A part is not shown: show more to allow", shown.showMore),
      !isOver && !report && state.outage && notice("warn", sentence(state.outage)),
      !isOver &&
        !report &&
        !prompt.decisions.includes("allow") &&
        notice("plain", "This call waits for another operator's approval."),
      report,
      isOver &&
        others.length > 0 &&
        actions(button("", `Next prompt (${others.length} waiting)`, () => openSheet(others[0]))),
    ),
    h(
      "div.answers",
      ANSWERS.map(([decision, label, spec]) =>
        button(spec, label, () => send(sheet, decision, label), { key: decision, disabled: !canGive(decision) }),
      ),
    ),
  );
}
