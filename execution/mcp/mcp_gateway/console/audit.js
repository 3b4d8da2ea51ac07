// The audit trail, and its chart.

import { agentPath, api } from "./api.js";
import { $, badge, el, latest, literal, moment, number, onSearch, pairs, plural } from "./dom.js";

const PAGE = 50;
const UNREMARKABLE = ["granted", "permissive", "advisory"];

const page = $("#audit");
const form = $("form", page);
const body = $("tbody", page);
const status = $("[role=status]", page);
let selection;
let cursor;

function rowOf(record) {
  const gist = [!UNREMARKABLE.includes(record.decision) && record.reason, record.args_summary].filter(Boolean);
  const details = el("details", el("summary", literal(gist.join("  "))));
  details.addEventListener("toggle", () => details.append(el("dl.facts", pairs(Object.entries(record)))), {
    once: true,
  });
  return el(
    "tr",
    el("td.muted", moment(record.observed_at)),
    el("td", badge(record.result), record.outcome && record.outcome !== "ok" && [" ", badge(record.outcome)]),
    el("td.name", literal(record.agent_sub ?? "(no subject)")),
    el("td.mono.name", literal(`${record.mcp_server}:${record.tool_name}`)),
    el("td.detail", details),
  );
}

function drawChart({ since, until, complete, buckets }) {
  const total = (result) => buckets.reduce((sum, bucket) => sum + bucket[result], 0);
  const tallest = Math.max(1, ...buckets.map((bucket) => bucket.allowed + bucket.denied));
  const part = (bucket, result) => {
    const node = el(`span.${result}`);
    node.style.height = `${(100 * bucket[result]) / tallest}%`;
    return bucket[result] > 0 && node;
  };
  const bars = buckets.map((bucket) => {
    const title = `From ${new Date(bucket.start).toLocaleString()}: ${bucket.allowed} allowed, ${bucket.denied} denied`;
    return el("div", { title }, part(bucket, "denied"), part(bucket, "allowed"));
  });
  $("#chart").replaceChildren(
    el(
      "figcaption",
      ["allowed", "denied"].map((result) => el("span.key", el(`i.${result}`), `${number(total(result))} ${result}`)),
      !complete && el("span.muted", "in the newest part of the period"),
    ),
    el("div.bars", { role: "img", ariaLabel: "Allowed and denied calls over time" }, bars),
    el("div.axis", moment(since), moment(until)),
  );
}

/** A search may need many requests, as the server reads only so far in each. The next search stops it. */
const load = latest(page, async (signal, isNew) => {
  $(".more", page).hidden = true;
  let wanted = PAGE;
  do {
    const query = { ...selection.query, limit: wanted, cursor: isNew ? null : cursor };
    const found = await api(selection.path, { query, signal });
    if (isNew) body.replaceChildren();
    body.append(...found.records.map(rowOf));
    $("table", page).hidden = !body.children.length;
    [cursor, wanted, isNew] = [found.next_cursor, wanted - found.records.length, false];
    status.replaceChildren("Searching, now at ", moment(found.read_back_to));
  } while (cursor && wanted);
  const count = body.children.length;
  status.textContent = count ? `${cursor ? "The newest " : ""}${plural(count, "call")}` : "No recorded call matches.";
  $(".more", page).hidden = !cursor;
});

const loadChart = latest(page, async (signal) => {
  drawChart(await api(`${selection.path}/summary`, { query: selection.query, signal }));
});

function search() {
  const { agent, ...query } = Object.fromEntries(new FormData(form));
  selection = { path: `${agentPath(agent.trim() || "*")}/mcp/audit`, query };
  load(true);
  loadChart();
}

export function showAudit(query) {
  if (query.has("agent")) form.agent.value = query.get("agent");
  search();
}

onSearch(form, search);
$(".more", page).onclick = () => load(false);
