// The calls that wait, and the session allowances in force.

import { api, fetched } from "../api.js";
import { h } from "../dom.js";
import { openForm } from "../form.js";
import { badge, button, empty, heading, section, table, whenLoaded } from "../parts.js";
import { state } from "../state.js";
import { ZONE, code, labelOf, literal, moment, prose, subjectOf } from "../text.js";
import { countdown } from "./feed.js";
import { openSheet } from "./sheet.js";

const LONGEST_LISTED = 200;

const card = (prompt) =>
  h(
    "li.card.waiting",
    { key: prompt.consent_id },
    h(
      "div",
      h(
        "p.title",
        h("strong", code(labelOf(prompt).slice(0, LONGEST_LISTED))),
        prompt.lasting && badge("lasting", "plain"),
        prompt.panels.map((it) => badge(`${it.approved_by.length} of ${it.quorum} approved`, "plain")),
      ),
      h("p.preview", code(prompt.preview)),
      h("p.muted", literal(`${subjectOf(prompt.agent_sub)}, for ${prompt.operator}`)),
    ),
    countdown(prompt),
    button(".primary", "Review", () => openSheet(prompt)),
  );

export const promptCards = (prompts) => h("ul.stack", prompts.map(card));

const end = (allowance) =>
  openForm({
    title: "End this allowance",
    body: h(
      "p",
      "The next call of ",
      code(labelOf(allowance)),
      " by ",
      code(subjectOf(allowance.agent_sub)),
      " asks again.",
    ),
    action: "End",
    async submit() {
      await api(`/allowances/${allowance.consent_id}`, { method: "DELETE" });
      return "The allowance has ended.";
    },
  });

const ALLOWANCE_COLUMNS = [
  { title: "Call", kind: "lead", cell: (it) => code(labelOf(it)) },
  { title: "Agent", cell: (it) => literal(subjectOf(it.agent_sub)) },
  { title: "Covers", kind: "wide", cell: (it) => prose(it.covers) },
  { title: "Given by", cell: (it) => literal(it.by) },
  { title: `Until (${ZONE})`, kind: "time", cell: (it) => moment(it.expires_at) },
  { title: "", kind: "end", cell: (it) => button("", "End", () => end(it)) },
];

const takeBack = (prompt) =>
  openForm({
    title: "Take this answer back",
    body: h(
      "p",
      "When ",
      code(subjectOf(prompt.agent_sub)),
      " sends this call of ",
      code(labelOf(prompt)),
      " again, it is asked about anew.",
    ),
    action: "Take back",
    async submit() {
      await api(`/consent/${prompt.consent_id}`, { method: "DELETE" });
      return "The answer no longer stands.";
    },
  });

const ANSWERED_COLUMNS = [
  { title: "Call", kind: "lead", cell: (it) => code(labelOf(it)) },
  { title: "Agent", cell: (it) => literal(subjectOf(it.agent_sub)) },
  { title: "Answer", kind: "badges", cell: (it) => badge(it.state) },
  { title: "By", cell: (it) => literal(it.answers.map((answer) => answer.by).join(", ")) },
  { title: `Until (${ZONE})`, kind: "time", cell: (it) => moment(it.expires_at) },
  { title: "", kind: "end", cell: (it) => button("", "Take back", () => takeBack(it)) },
];

function waitingCalls() {
  if (state.prompts?.length) return promptCards(state.prompts);
  if (state.outage) return empty("Calls may be waiting: this page cannot tell now.");
  return state.prompts
    ? empty("No call is waiting. New prompts appear here as they come.")
    : h("p.loading", "Loading…");
}

export function promptsPage() {
  const standing = fetched("/allowances");
  const listing = (title, columns, name) =>
    standing.data?.[name].length > 0 &&
    section(
      title,
      whenLoaded(standing, (data) => table(columns, data[name], (it) => it.consent_id)),
    );
  return [
    heading("Prompts"),
    h("div.prompts", waitingCalls()),
    listing("Answered, until the agent sends the call again", ANSWERED_COLUMNS, "answered"),
    listing("Allowed for a session", ALLOWANCE_COLUMNS, "allowances"),
  ];
}
