// One run, in order: its calls, sub-agents, marks, connections and approvals.

import { href } from "../address.js";
import { h } from "../dom.js";
import { actions, agentLink, empty, facts, heading, section, whenLoaded } from "../parts.js";
import { promptCards } from "../prompts/list.js";
import { state } from "../state.js";
import { code, literal, moment, plural } from "../text.js";
import { recordTable, recordsOf } from "./records.js";

const ROWS = 200;

function overview(records) {
  const distinct = (valueOf) => [...new Set(records.flatMap(valueOf).filter(Boolean))];
  const listed = (valueOf, view = literal) => distinct(valueOf).map((value, index) => [index > 0 && ", ", view(value)]);
  const counted = (some, noun) =>
    some.length > 0 && `${plural(some.length, noun)}, ${some.filter((it) => it.result === "denied").length} denied`;
  const connections = records.filter((it) => it.kind === "network");
  return facts([
    ["Agent", listed((it) => it.agent_sub, agentLink)],
    ["Operator", listed((it) => it.operator)],
    [
      "Time",
      [moment(records[0].observed_at, { full: true }), " to ", moment(records.at(-1).observed_at, { full: true })],
    ],
    [
      "Calls",
      counted(
        records.filter((it) => it.kind !== "network"),
        "call",
      ),
    ],
    ["Connections", counted(connections, "connection")],
    ["Sub-agents", listed((it) => it.subagent)],
    ["Marks", listed((it) => it.marks ?? [])],
    ["Answered by", listed((it) => it.consent_by)],
    ["Sandbox", distinct((it) => it.sandbox).includes("off") && h("strong.risk", "Off")],
  ]);
}

export function runPage({ id = "", cursor }) {
  const waiting = state.prompts?.filter((prompt) => prompt.run_id === id) ?? [];
  const pageLink = (label, to) => h("a.button", { key: label, href: href("run", { id, cursor: to }) }, label);
  return [
    heading(["Run ", code(id)]),
    id &&
      whenLoaded(recordsOf("*", { run: id, order: "oldest", limit: ROWS, cursor }), ({ records, cursor: next }) =>
        records.length
          ? [
              h(
                "div.card.stack",
                (cursor || next) && h("p.note", `Of the ${plural(records.length, "record")} on this page:`),
                overview(records),
              ),
              recordTable(records, "Agent", "Run"),
              h("div.foot", actions(cursor && pageLink("Start"), next && pageLink("Later", next))),
            ]
          : empty("No call of this run is recorded for an agent of yours."),
      ),
    waiting.length > 0 && section("Waiting for an answer", promptCards(waiting)),
  ];
}
