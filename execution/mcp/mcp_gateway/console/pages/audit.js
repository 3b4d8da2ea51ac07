// The audit trail, and its chart.

import { href } from "../address.js";
import { agentPath, fetched } from "../api.js";
import { h } from "../dom.js";
import { actions, button, choice, empty, field, filters, heading, whenLoaded } from "../parts.js";
import { refresh } from "../state.js";
import { ZONE, moment, number, plural } from "../text.js";
import { recordTable, recordsOf } from "./records.js";

const ROWS = 50;
const RESULTS = ["allowed", "denied"];
const PERIODS = [
  ["24h", "Last 24 hours"],
  ["1h", "Last hour"],
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
  ["all", "All time"],
  ["dates", "Choose dates"],
];

// Rows that moved by themselves would move under the pointer.
const never = () => null;

function chart({ since, until, complete, buckets }) {
  const total = (result) => buckets.reduce((sum, bucket) => sum + bucket[result], 0);
  const tallest = Math.max(1, ...buckets.map((bucket) => bucket.allowed + bucket.denied));
  const part = (bucket, result) =>
    bucket[result] > 0 && h(`span.${result}`, { style: `height: ${(100 * bucket[result]) / tallest}%` });
  const bar = (bucket) =>
    h(
      "div",
      { title: `From ${new Date(bucket.start).toLocaleString()}: ${bucket.allowed} allowed, ${bucket.denied} denied` },
      part(bucket, "denied"),
      part(bucket, "allowed"),
    );
  return [
    h(
      "figcaption",
      RESULTS.map((result) => h("span.key", h(`i.${result}`), `${number(total(result))} ${result}`)),
      !complete && h("span.muted", "in the newest part of the period"),
    ),
    h("div.bars", { role: "img", "aria-label": "Allowed and denied calls over time" }, buckets.map(bar)),
    h("div.axis", moment(since, { full: true }), moment(until, { full: true })),
  ];
}

function spanOf({ period = "24h", from, to }) {
  const instant = (local) => new Date(local ?? NaN).toJSON();
  return period === "dates" ? { since: instant(from), until: instant(to) } : { since: period !== "all" && period };
}

export function auditPage(query) {
  const { q, agent, operator, result, period, cursor } = query;
  const agents = agent?.trim() || "*";
  const selection = { q, operator, result, ...spanOf(query) };
  const pageLink = (label, to) => h("a.button", { key: label, href: href("audit", { ...query, cursor: to }) }, label);
  const found = recordsOf(agents, { ...selection, cursor, limit: ROWS }, never);
  const summary = fetched(`${agentPath(agents)}/mcp/audit/summary`, selection, never);
  return [
    heading("Audit trail", actions(button("", "Refresh", refresh))),
    filters(
      {},
      field("Search", "q", { type: "search", maxlength: 200, placeholder: "Tool, argument, reason or id", value: q }),
      field("Agent", "agent", { placeholder: "Subject or glob", value: agent }),
      field("Operator", "operator", { placeholder: "Any", value: operator }),
      choice("Result", "result", [["", "Any"], ...RESULTS.map((it) => [it, it])], result),
      choice("Period", "period", PERIODS, period),
      period === "dates" && [
        field(`From (${ZONE})`, "from", { type: "datetime-local", value: query.from }),
        field(`Before (${ZONE})`, "to", { type: "datetime-local", value: query.to }),
      ],
    ),
    !(found.error && summary.error) && h("figure.card.chart", whenLoaded(summary, chart)),
    whenLoaded(found, ({ records, cursor: next }) => [
      records.length ? recordTable(records) : empty("No recorded call matches."),
      h(
        "div.foot",
        h("span.muted", { role: "status" }, plural(records.length, "call"), next && ", and older ones"),
        actions(cursor && pageLink("Newest"), next && pageLink("Older", next)),
      ),
    ]),
  ];
}
