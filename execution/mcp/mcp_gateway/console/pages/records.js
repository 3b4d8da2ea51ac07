// Recorded calls, as the audit, agent and run pages list them.

import { href } from "../address.js";
import { agentPath, api, searchOf } from "../api.js";
import { h } from "../dom.js";
import { agentLink, badge, runLink, table } from "../parts.js";
import { loaded } from "../state.js";
import { ZONE, code, labelOf, literal, moment, prose } from "../text.js";

const UNREMARKABLE = ["granted", "permissive", "advisory"];

/** One page of the trail. A search may need many requests, as the server reads only so far in each. */
export const recordsOf = (agent, query, wait) =>
  loaded(
    `records ${agent} ${searchOf(query)}`,
    async (signal) => {
      const records = [];
      let { cursor } = query;
      do {
        const found = await api(`${agentPath(agent)}/mcp/audit`, {
          query: { ...query, limit: query.limit - records.length, cursor },
          signal,
        });
        records.push(...found.records);
        cursor = found.next_cursor;
      } while (cursor && records.length < query.limit);
      return { records, cursor };
    },
    wait,
  );

export const resultOf = (record) => [
  badge(record.result ?? "unknown"),
  record.decision === "shadow_deny" && badge("would deny"),
  record.outcome &&
    record.outcome !== "ok" &&
    (record.outcome === "unknown" ? badge("outcome unknown", "plain") : badge(record.outcome)),
];

export const approvalOf = ({ consent, consent_by: by }) =>
  consent && literal(consent.replaceAll("_", " ") + (by ? ` by ${by}` : ""));

function detailOf(record) {
  return [
    !UNREMARKABLE.includes(record.decision) && h("div", prose(record.reason)),
    record.args_summary !== "{}" && h("div.muted", code(record.args_summary)),
    h(
      "div.tags",
      record.consent && h("span", "Consent: ", approvalOf(record)),
      record.subagent && h("span", "Sub-agent: ", literal(record.subagent)),
      record.marks?.length > 0 && h("span", "Marks the run: ", literal(record.marks.join(", "))),
    ),
  ];
}

const COLUMNS = [
  { title: `Time (${ZONE})`, kind: "time", cell: (it) => moment(it.observed_at) },
  { title: "Result", kind: "badges", cell: resultOf },
  {
    title: "Call",
    kind: "lead",
    cell: (it) => (it.kind === "network" ? ["Connection to ", code(it.tool_name)] : code(labelOf(it))),
  },
  { title: "Agent", kind: "name", cell: (it) => agentLink(it.agent_sub) },
  { title: "Detail", kind: "wide", cell: detailOf },
];

/** `without` names what the page says already: "Agent", "Run" or both. */
export function recordTable(records, ...without) {
  const links = (it) => [
    h("a", { href: href("call", { id: it.call_id }) }, it.result === "denied" ? "Why" : "Details"),
    !without.includes("Run") && runLink(it, "Run"),
  ];
  const columns = [...COLUMNS.filter((it) => !without.includes(it.title)), { title: "", kind: "end", cell: links }];
  return h(
    "div.records",
    table(columns, records, (it) => it.call_id),
  );
}
