// One call's story, as `grantgate audit show` tells it, and what can be done about a denial.

import { fetched } from "../api.js";
import { h } from "../dom.js";
import { agentLink, button, facts, heading, notice, runLink, whenLoaded } from "../parts.js";
import { code, labelOf, literal, moment, prose } from "../text.js";
import { allowForAWhile, checkCall, editGrant } from "./changes.js";
import { resultOf } from "./records.js";

// Another entry would change nothing for a call that is denied on other grounds, such as a deny or a suspension.
const ALLOWABLE = ["not_granted", "constraint"];

const RUNNING_MS = 15_000;

function story(lines) {
  const groups = [];
  for (const [label, text] of lines) {
    if (label) groups.push([label, []]);
    groups.at(-1)[1].push(h("div", literal(text)));
  }
  return h("div.card.story", facts(groups));
}

function callView({ record, op, lines }) {
  const { agent_sub: subject, args_summary: args, operator } = record;
  const isDenied = record.result === "denied";
  const isCall = subject && record.kind !== "network";
  return [
    heading(code(labelOf(record)), resultOf(record)),
    h(
      "p",
      "By ",
      agentLink(subject),
      ", ",
      moment(record.observed_at, { full: true }),
      record.run_id && [", in the run ", runLink(record)],
    ),
    notice(isDenied ? "bad" : "plain", h("strong", "Why: "), prose(record.reason)),
    subject &&
      h(
        "div.toolbar",
        isCall &&
          ALLOWABLE.includes(record.decision) &&
          button(".primary", "Allow for an hour", () => allowForAWhile(subject, op, record.commands)),
        isCall && button("", "Check under today's policy", () => checkCall(subject, { call: op, args, operator })),
        button("", "Edit grant", () => editGrant(subject)),
      ),
    story(lines),
  ];
}

// Only a call that is still running has more to tell.
const whileRunning = (story) => story?.record.outcome === "unknown" && RUNNING_MS;

export function callPage({ id = "" }) {
  const path = `/calls/${encodeURIComponent(id)}`;
  // The policy of that time takes long to read in a large fleet, so the rest is shown first.
  const brief = fetched(`${path}/brief`, {}, () => null);
  const whole = brief.data && fetched(path, {}, whileRunning);
  if (whole?.data) return whenLoaded(whole, callView);
  return [whenLoaded(brief, callView), whole && whenLoaded(whole)];
}
