// The ACL's rows.

import { agentPath, api, fetched } from "../api.js";
import { h } from "../dom.js";
import { openForm } from "../form.js";
import { actions, badge, button, choice, empty, field, filters, heading, pager, table, whenLoaded } from "../parts.js";
import { ZONE, code, literal, moment, sentence } from "../text.js";

const ROWS = 100;

const pathOf = (agent) => `${agentPath(agent)}/mcp/acl`;

const add = () =>
  openForm({
    title: "Add an ACL row",
    body: [
      field("Agent", "agent", { required: true, placeholder: "Subject or glob" }),
      field("Tool", "tool", { required: true, placeholder: "wallet:send*" }),
      field("Operator", "operator", { required: true, value: "*" }),
      choice("Effect", "effect", [
        ["deny", "deny"],
        ["pre_approve", "pre-approve: skip the prompt"],
        ["allow", "allow: still ask"],
      ]),
    ],
    action: "Add",
    async submit({ agent, ...body }) {
      await api(pathOf(agent), { method: "POST", body });
      return "The row is in force.";
    },
  });

const remove = (row) =>
  openForm({
    title: "Remove this row",
    body: h(
      "p",
      badge(row.effect),
      " ",
      code(row.tool),
      " by ",
      code(row.agent),
      ", for the operator ",
      code(row.operator),
    ),
    action: "Remove",
    isDangerous: true,
    async submit() {
      await api(pathOf(row.agent), { method: "DELETE", query: { id: row.id } });
      return "The row is removed.";
    },
  });

const COLUMNS = [
  { title: "Effect", kind: "badges", cell: (row) => badge(row.effect) },
  { title: "Tool", kind: "lead", cell: (row) => [code(row.tool), row.problem && h("div.risk", sentence(row.problem))] },
  { title: "Agent", cell: (row) => code(row.agent) },
  { title: "Operator", cell: (row) => code(row.operator) },
  {
    title: `Added (${ZONE})`,
    kind: "time",
    cell: (row) => [moment(row.created_at), row.created_by && literal(` by ${row.created_by}`)],
  },
  {
    title: "",
    kind: "end",
    cell: (row) =>
      row.removable ? button(".danger", "Remove", () => remove(row)) : h("span.muted", "Reaches beyond your agents"),
  },
];

export const aclTable = (rows) => table(COLUMNS, rows, (row) => row.id);

export function aclPage({ q = "", offset = 0 }) {
  const words = q.toLowerCase().split(/\s+/);
  const textOf = (row) =>
    [row.id, row.operator, row.agent, row.tool, row.effect, row.effect.replace("_", "-")].join(" ").toLowerCase();
  return [
    heading("ACL", actions(button(".primary", "Add a row", add))),
    h("p.muted", "Deny beats pre-approve, which skips the prompt. Allow still asks. No row widens a grant."),
    filters({}, field("Search", "q", { type: "search", placeholder: "Tool, agent, operator or effect", value: q })),
    whenLoaded(fetched(pathOf("*")), ({ rows }) => {
      const found = (q ? rows.filter((row) => words.every((word) => textOf(row).includes(word))) : rows).toReversed();
      const shown = found.slice(Number(offset), Number(offset) + ROWS);
      if (!found.length) return empty(rows.length ? "No row matches." : "The ACL is empty.");
      return [aclTable(shown), pager(shown.length, found.length, ROWS, "row")];
    }),
  ];
}
