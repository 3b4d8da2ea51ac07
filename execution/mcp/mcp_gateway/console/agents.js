// Agents, with their mode, grants, limits and migration status.

import { agentPath, api } from "./api.js";
import { $, badge, confirmed, el, latest, literal, number, onSearch, plural, reporting, toast } from "./dom.js";

const CAPABILITIES_IN_VIEW = 6;
const MOST_UNGRANTED = 50;

const page = $("#agents");
const form = $("form", page);
const list = $("#granted");
// By subject. It can take seconds, so the cards never wait for it.
let migration = new Map();

const withCode = (text) => text.split("`").map((part, index) => el(index % 2 ? "code" : "span", literal(part)));
const capability = ({ op, terms }) => el("li", el("code", literal(op)), el("span.muted", literal(terms.join(" · "))));

function capabilities(entries) {
  if (!entries.length) return el("p.muted", "No capabilities.");
  const rest = entries.slice(CAPABILITIES_IN_VIEW);
  const more = rest.length > 0 && el("details", el("summary", `${number(rest.length)} more`));
  if (more) more.addEventListener("toggle", () => more.append(el("ul.ops", rest.map(capability))), { once: true });
  return el("div", el("ul.ops", entries.slice(0, CAPABILITIES_IN_VIEW).map(capability)), more);
}

function limit({ op, limit, most, used }) {
  return el(
    "div.limit",
    el("span", el("code", literal(op)), " · ", withCode(limit)),
    used !== null &&
      el("meter", { max: most, high: most * 0.8, optimum: 0, value: used, ariaLabel: `Used of ${limit}` }),
    el("span.muted", used === null ? "counted in each run" : `${number(used)} used`),
  );
}

function grantOf(grant, isOneOfMany) {
  const notes = [
    isOneOfMany && `${grant.grant_id} is ${grant.state}`,
    grant.expires_at && `Expires ${new Date(grant.expires_at).toLocaleString()}`,
    grant.roles.length > 0 && `Roles: ${grant.roles.join(", ")}`,
    grant.state !== "active" && !grant.problems.includes(grant.status_reason) && grant.status_reason,
  ].filter(Boolean);
  return el(
    "div.grant",
    notes.length > 0 && el("p.muted", literal(notes.join(" · "))),
    grant.problems.map((problem) => el("p", withCode(problem))),
    capabilities(grant.capabilities),
    grant.deny.length > 0 && el("div", el("p.muted", "Denied:"), capabilities(grant.deny)),
    grant.usage?.map(limit) ?? el("p.muted", "The use of its limits cannot be read now."),
  );
}

function migrationOf(subject) {
  const status = migration.get(subject);
  if (!status) return [];
  const counts = `Last 7 days: ${plural(status.calls, "call")}, ${number(status.denied)} denied`;
  const risk = status.would_deny ? `; its grant would deny ${number(status.would_deny)} that ran` : "";
  const advice = status.next_step === "none" ? [] : [el("p", "Next: ", withCode(status.advice))];
  return [el("p", `${counts}${risk}.`), ...advice];
}

function heading(subject, badges, buttons = []) {
  const trail = subject && el("a", { href: `#audit?${new URLSearchParams({ agent: subject })}` }, "Calls");
  return el(
    "div.card-head",
    el("h3", literal(subject ?? "(no subject)")),
    badges.map(badge),
    el("div.actions", trail, buttons),
  );
}

function cardOf({ agent_sub: subject, mode, grants }) {
  const states = new Set(grants.map((grant) => grant.state));
  const action = (spec, label, status, question) => {
    const onclick = () =>
      reporting(page, async () => {
        if (question && !(await confirmed(question, label))) return;
        const changed = cardOf(await api(`${agentPath(subject)}/status`, { method: "POST", body: { status } }));
        card.replaceWith(changed);
        $("button, a", changed).focus();
        toast(`${subject} is now ${status}.`);
        loadMigration();
      });
    return el(spec, { onclick }, label);
  };
  const canEnd = [...states].some((state) => state !== "revoked");
  const canRun = [...states].some((state) => state !== "revoked" && state !== "suspended");
  const card = el(
    "li.card",
    { subject },
    heading(
      subject,
      [mode, ...states],
      [
        canRun && action("button", "Suspend", "suspended"),
        states.has("suspended") && action("button", "Restore", "active"),
        canEnd && action("button.danger", "Revoke", "revoked", `Revoke ${subject}? This cannot be undone.`),
      ],
    ),
    grants.map((grant) => grantOf(grant, grants.length > 1)),
    el("div.migration", migrationOf(subject)),
  );
  return card;
}

function showMigration() {
  for (const card of list.children) $(".migration", card).replaceChildren(...migrationOf(card.subject));
  const sought = form.q.value.trim().toLowerCase();
  const ungranted = [...migration.values()].filter(
    (status) => !status.has_grant && (status.agent_sub ?? "").toLowerCase().includes(sought),
  );
  const cards = ungranted
    .slice(0, MOST_UNGRANTED)
    .map((it) => el("li.card", heading(it.agent_sub, [it.mode]), el("div.migration", migrationOf(it.agent_sub))));
  if (ungranted.length > cards.length)
    cards.push(el("li.muted", `${number(ungranted.length - cards.length)} more; search to find one.`));
  $("#ungranted ul").replaceChildren(...cards);
  $("#ungranted").hidden = !cards.length;
}

const loadMigration = latest(page, async (signal) => {
  const { agents } = await api(`${agentPath("*")}/migration`, { signal });
  migration = new Map(agents.map((status) => [status.agent_sub, status]));
  showMigration();
});

const load = latest(page, async (signal, offset = 0) => {
  const { agents, total } = await api("/agents", { query: { q: form.q.value, offset }, signal });
  if (!offset) list.replaceChildren();
  list.append(...agents.map(cardOf));
  const none = form.q.value
    ? "No agent with a grant matches."
    : "No agent has a grant. Add one with grantgate grant apply.";
  $("[role=status]", page).textContent = total ? `${number(list.children.length)} of ${plural(total, "agent")}` : none;
  $(".more", page).hidden = list.children.length >= total;
  showMigration();
});

export async function showAgents() {
  await load();
  if (!$(".problem", page).textContent) await loadMigration();
}

onSearch(form, () => load());
$(".more", page).onclick = () => load(list.children.length);
