// The ACL's rows.

import { agentPath, api } from "./api.js";
import { $, badge, confirmed, el, latest, literal, moment, number, onSearch, plural, reporting, toast } from "./dom.js";

const ROWS_AT_ONCE = 100;

const page = $("#acl");
const search = $("[role=search]", page);
let rows = [];
let inView = ROWS_AT_ONCE;

const pathOf = (agent) => `${agentPath(agent)}/mcp/acl`;

function remove(row) {
  reporting(page, async () => {
    const question = `Remove the row that says ${row.effect} for ${row.tool} by ${row.agent}?`;
    if (!(await confirmed(question, "Remove"))) return;
    await api(pathOf(row.agent), { method: "DELETE", query: { id: row.id } });
    toast("The row is removed.");
    await showAcl();
    search.q.focus();
  });
}

function rowOf(row) {
  return el(
    "tr",
    el("td", badge(row.effect)),
    el("td.mono.of-operator", literal(row.operator)),
    el("td.mono.of-agent", literal(row.agent)),
    el("td.mono.of-tool", literal(row.tool)),
    el("td.muted", moment(row.created_at), row.created_by && literal(` by ${row.created_by}`)),
    el("td.end", el("button.danger", { onclick: () => remove(row) }, "Remove")),
  );
}

function render(count = ROWS_AT_ONCE) {
  inView = count;
  const words = search.q.value.toLowerCase().split(/\s+/);
  const found = rows.filter((row) => words.every((word) => row.text.includes(word)));
  const shown = found.slice(0, inView);
  $("tbody", page).replaceChildren(...shown.map(rowOf));
  $("table", page).hidden = !shown.length;
  const none = rows.length ? "No row matches." : "The ACL is empty.";
  $("[role=status]", page).textContent = shown.length
    ? `${number(shown.length)} of ${plural(found.length, "row")}`
    : none;
  $(".more", page).hidden = found.length <= inView;
}

export const showAcl = latest(page, async (signal) => {
  const textOf = (row) =>
    [row.id, row.operator, row.agent, row.tool, row.effect, row.effect.replace("_", "-")].join(" ");
  const listed = await api(pathOf("*"), { signal });
  rows = listed.rows.reverse().map((row) => ({ ...row, text: textOf(row).toLowerCase() }));
  render();
});

$("#new-row").onsubmit = (event) => {
  event.preventDefault();
  const { agent, ...body } = Object.fromEntries(new FormData(event.target));
  reporting(page, async () => {
    await api(pathOf(agent), { method: "POST", body });
    event.target.tool.value = "";
    toast("The row is in force.");
    await showAcl();
  });
};
onSearch(search, () => render());
$(".more", page).onclick = () => render(inView + ROWS_AT_ONCE);
