// One agent: what it may really do, what it has spent, and what was changed.

import { href } from "../address.js";
import { agentPath, fetched } from "../api.js";
import { h } from "../dom.js";
import { actions, badge, button, empty, facts, heading, notice, section, table, whenLoaded } from "../parts.js";
import { ZONE, amount, code, literal, moment, number, plural, prose, sentence } from "../text.js";
import { aclTable } from "./acl.js";
import { allowForAWhile, checkCall, diffLines, editGrant, endTemporary, setStatus, takeStep } from "./changes.js";
import { READINESS, countNote, freeze, whileCounting } from "./fleet.js";
import { recordTable } from "./records.js";

const RECENT_CALLS = 8;
const CHANGES = 20;
// The history costs the server most, so it is asked for last and seldom.
const HISTORY_MS = 30_000;
const MODES = {
  permissive: "It may call any tool. Only denies and the ACL bind it; the entries that allow are not checked yet.",
  shadow: "It may call any tool that the ACL does not deny. What its grant would deny or ask about is only recorded.",
  enforced: "It may make only the calls that an entry below allows, and that no deny or ACL row forbids.",
};

const terms = (pairs) => pairs.map(([name, text]) => h("div", h("span.muted", literal(name), " "), code(text)));

const ENTRY_COLUMNS = [
  { title: "Effect", kind: "badges", cell: (it) => (it.has_ended ? badge("ended", "plain") : badge(it.effect)) },
  { title: "Call", kind: "lead", cell: (it) => code(it.op) },
  { title: "Terms", kind: "wide", cell: (it) => terms(it.terms) },
  { title: "Role", cell: (it) => literal(it.role) },
];

function grantCard(subject, grant, mode) {
  const change = (spec, label, status) =>
    button(spec, label, () => setStatus(subject, [grant], status, label), { key: status });
  const endButton = (it) =>
    it.effect === "temporary" && !it.has_ended && button("", "End", () => endTemporary(subject, it.op));
  const nothing = mode === "enforced" ? "It has no entry, so it allows nothing." : "It has no entry.";
  return h(
    "div.card.grant",
    { key: grant.grant_id },
    h(
      "div.heading",
      h("h3", grant.label && grant.label !== subject ? literal(grant.label) : "Grant"),
      badge(grant.state),
      h("span.muted", code(grant.grant_id)),
      actions(
        grant.status === "active" && change("", "Suspend", "suspended"),
        grant.status === "suspended" && change("", "Restore", "active"),
        grant.status !== "revoked" && change(".danger", "Revoke", "revoked"),
      ),
    ),
    grant.problems.map((problem) => notice("bad", sentence(problem))),
    facts([
      ["Reason", grant.status !== "active" && literal(grant.status_reason).filter(Boolean)],
      [grant.state === "expired" ? "Expired" : "Expires", moment(grant.expires_at, { full: true })],
      ["Only with key", grant.key && code(grant.key)],
      ["Roles", grant.roles.length > 0 && literal(grant.roles.join(", "))],
      ...grant.settings.map(([name, text]) => [name, code(text)]),
    ]),
    grant.entries.length
      ? table([...ENTRY_COLUMNS, { title: "", kind: "end", cell: endButton }], grant.entries)
      : h("p.muted", nothing),
  );
}

const BUDGET_COLUMNS = [
  { title: "Call", kind: "lead", cell: (it) => code(it.op) },
  { title: "Limit", kind: "wide", cell: (it) => prose(it.limit) },
  {
    title: "Used",
    kind: "used",
    cell: ({ used, most, limit }) =>
      used === null
        ? h("span.muted", "Counted in each run")
        : [
            h("meter", { max: most, high: most * 0.8, optimum: 0, value: used, "aria-label": `Used of ${limit}` }),
            `${amount(used)} of ${amount(most)}`,
          ],
  },
];

const BREAKAGE_COLUMNS = [
  { title: "Verdict", kind: "badges", cell: (it) => badge(it.verdict) },
  { title: "Call", kind: "lead", cell: (it) => h("a", { href: href("call", { id: it.call_id }) }, code(it.op)) },
  { title: "Why", kind: "wide", cell: (it) => prose(it.reason) },
  { title: "Calls", kind: "figure", cell: (it) => number(it.calls) },
];

function readiness({ status, counted }) {
  const figure = (count, label, isRisk) =>
    h("div", h(isRisk && count ? "strong.risk" : "strong", number(count)), h("span.muted", label));
  return [
    status &&
      h(
        counted.is_current ? "div.stack" : "div.stack.outdated",
        h(
          "div.card.figures",
          figure(status.calls, "calls"),
          figure(status.denied, "denied"),
          figure(status.would_deny, "would deny", true),
          figure(status.would_ask, "would ask"),
          figure(status.undecided, "undecided", true),
        ),
        h("p", h("strong", READINESS[status.next_step] ?? status.next_step, ". "), sentence(status.advice)),
        status.breakages.length > 0 && table(BREAKAGE_COLUMNS, status.breakages),
        status.unused.length > 0 &&
          h(
            "details",
            h("summary", `${plural(status.unused.length, "granted call")} never made`),
            status.unused.map((op) => h("div", code(op))),
          ),
      ),
    countNote(counted),
  ];
}

const HISTORY_COLUMNS = [
  { title: `Time (${ZONE})`, kind: "time", cell: (it) => moment(it.changed_at) ?? "Unknown" },
  { title: "By", cell: (it) => literal(it.by) },
  {
    title: "Change",
    kind: "wide",
    cell: (it) => [
      h("div", h("strong", literal(it.action)), it.reason && [": ", literal(it.reason)]),
      it.lines.length > 0 &&
        h(
          "details",
          h("summary", literal(`${it.kind} ${it.name}, ${plural(it.lines.length, "line")}`)),
          diffLines(it.lines),
        ),
    ],
  },
];

function whatItMayDo(subject, { mode, stopped, grants, keys }) {
  return [
    stopped
      ? notice(
          "bad",
          h(
            "span",
            h("strong", "Every call is denied: "),
            prose(stopped.reason),
            ". ",
            stopped.decision === "frozen" && h("a", { href: href("agents") }, "See the freezes"),
          ),
        )
      : h("p", MODES[mode]),
    keys.map((key) =>
      h("p", "Key ", code(key.thumbprint), " ", badge(key.state), " ", h("span.muted", prose(key.problem))),
    ),
    grants.length ? grants.map((grant) => grantCard(subject, grant, mode)) : empty("It has no grant."),
  ];
}

export function agentPage({ name: subject = "", changes }) {
  const path = agentPath(subject);
  const profile = fetched(`${path}/profile`);
  const { mode, stopped, grants = [] } = profile.data ?? {};
  const title = heading(literal(subject), mode && badge(mode), stopped && badge(stopped.decision, "bad"));
  if (!subject || profile.error?.status < 500) return [title, whenLoaded(profile, () => null)];
  const live = grants.filter((grant) => grant.status === "active");
  const rows = fetched(`${path}/mcp/acl`);
  const budgets = fetched(`${path}/budgets`);
  const limit = Number(changes) || CHANGES;
  const step = (label, name) => button("", label, () => takeStep(subject, name), { key: name });
  return [
    title,
    mode &&
      h(
        "div.toolbar",
        button("", "Edit grant", () => editGrant(subject)),
        button("", "Allow for a while", () => allowForAWhile(subject, "")),
        button("", "Check a call", () => checkCall(subject, {})),
        actions(
          live.length > 1 && button("", "Suspend all", () => setStatus(subject, live, "suspended", "Suspend")),
          button(".danger", "Freeze…", () => freeze(subject)),
        ),
      ),
    section(
      "What it may do",
      whenLoaded(profile, (data) => whatItMayDo(subject, data)),
    ),
    (rows.error || rows.data?.rows.length > 0) &&
      section(
        "ACL rows that bind it",
        whenLoaded(rows, (data) => aclTable(data.rows)),
      ),
    (budgets.error || budgets.data?.budgets.length > 0) &&
      section(
        "Budgets",
        whenLoaded(budgets, (data) => table(BUDGET_COLUMNS, data.budgets)),
      ),
    section(
      "Migration",
      whenLoaded(fetched(`${path}/readiness`, {}, whileCounting), readiness),
      mode &&
        actions(
          mode !== "shadow" && step("Shadow", "shadow"),
          mode !== "enforced" && step("Enforce", "enforce"),
          step("Roll back", "rollback"),
        ),
    ),
    section(
      "Recent calls",
      whenLoaded(fetched(`${path}/mcp/audit`, { limit: RECENT_CALLS }), ({ records }) =>
        records.length ? recordTable(records, "Agent") : empty("It has no recorded call."),
      ),
      actions(h("a", { href: href("audit", { agent: subject, period: "all" }) }, "All calls")),
    ),
    (profile.data || profile.error) &&
      section(
        "History",
        whenLoaded(
          fetched(`${path}/history`, { limit }, () => HISTORY_MS),
          ({ changes }) => [
            changes.length ? table(HISTORY_COLUMNS, changes, (it) => it.changed_at) : empty("No change is recorded."),
            changes.length >= limit &&
              h("a", { href: href("agent", { name: subject, changes: limit * 5 }) }, "Show older changes"),
          ],
        ),
      ),
  ];
}
