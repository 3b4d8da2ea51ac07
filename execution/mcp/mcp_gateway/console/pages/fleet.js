// Every agent, with its mode and how ready it is to be enforced.

import { href } from "../address.js";
import { agentPath, api, fetched } from "../api.js";
import { h } from "../dom.js";
import { openForm, reasonField } from "../form.js";
import {
  actions,
  agentLink,
  badge,
  button,
  choice,
  empty,
  field,
  filters,
  heading,
  notice,
  pager,
  table,
  whenLoaded,
} from "../parts.js";
import { state } from "../state.js";
import { ZONE, code, literal, moment, number, sentence } from "../text.js";

const ROWS = 50;
const MODES = ["permissive", "shadow", "enforced"];
// By the next step of `grantgate migrate status`.
export const READINESS = {
  identify: "Needs a subject",
  derive: "Needs a grant",
  learn: "Grant can be learnt",
  shadow: "Ready for shadow",
  observe: "No calls in shadow yet",
  review: "Needs review",
  enforce: "Ready to enforce",
  finish: "Migrated",
  none: "Nothing to do",
};

/** Asks often while the server is counting. */
export const whileCounting = (data) => (data?.counted.is_current === false ? 1000 : 5000);

export function countNote({ period, at, is_current: isCurrent, error }) {
  if (error) return notice("bad", sentence(error));
  const days = `the last ${period.replace("d", " days")}`;
  if (!at) return h("p.note", `Counting the calls of ${days}…`);
  return h(
    "p.note",
    `Calls of ${days}, counted `,
    moment(at, { full: true }),
    isCurrent ? "." : ". The policy has changed since; counting again…",
  );
}

export const freeze = (agents) =>
  openForm({
    title: "Freeze",
    body: [
      h(
        "p",
        "Every call of the matching agents is denied at once, on every host and in every mode. Their prompts are withdrawn and their runs end. Unfreezing puts back what was there.",
      ),
      field("Agents", "agents", { value: agents, required: true, placeholder: "Subject or glob" }),
      reasonField({ autofocus: true }),
    ],
    action: "Freeze",
    isDangerous: true,
    async submit({ agents, reason }) {
      await api(`${agentPath(agents.trim())}/freeze`, { method: "POST", body: { reason } });
      return ["Frozen: ", code(agents)];
    },
  });

const unfreeze = ({ agents }) =>
  openForm({
    title: "Unfreeze",
    body: [
      h("p", "The agents that match ", code(agents), " can call again, as far as their grants allow."),
      reasonField(),
    ],
    action: "Unfreeze",
    async submit({ reason }) {
      await api(`${agentPath(agents)}/freeze`, { method: "DELETE", body: { reason } });
      return ["Unfrozen: ", code(agents)];
    },
  });

const freezeNotice = (it) =>
  notice(
    "bad",
    h(
      "span",
      h("strong", "Frozen: "),
      code(it.agents),
      " by ",
      literal(it.frozen_by),
      ", ",
      moment(it.frozen_at, { full: true }),
      ". ",
      literal(it.reason),
    ),
    it.removable && button("", "Unfreeze", () => unfreeze(it)),
  );

function columns(query, isCurrent) {
  const sortable = (sort, title, kind, cell) => {
    const isSorted = (query.sort ?? "agent") === sort;
    const descending = isSorted ? !query.descending : kind === "figure" || sort === "last_call";
    const head = h("a", { href: href("agents", { ...query, sort, descending, offset: 0 }) }, title);
    return { title, kind, cell, head, order: isSorted && (query.descending ? "descending" : "ascending") };
  };
  const counted =
    (view) =>
    ({ status }) =>
      status && h(isCurrent ? "span" : "span.outdated", view(status));
  const figure = (name, isRisk) =>
    counted((it) => (it[name] ? h(isRisk ? "strong.risk" : "span", number(it[name])) : h("span.muted", "0")));
  return [
    sortable("agent", "Agent", "lead", (it) => agentLink(it.agent_sub)),
    sortable("mode", "Mode", "badges", (it) => [
      badge(it.mode),
      it.stopped && h("span", { title: it.stopped.reason }, badge(it.stopped.decision, "bad")),
      it.has_acl_deny && badge("ACL deny", "bad"),
      it.agent_sub && !it.has_grant && badge("no grant", "plain"),
    ]),
    sortable(
      "next_step",
      "Readiness",
      "name",
      counted((it) => READINESS[it.next_step] ?? it.next_step),
    ),
    sortable("calls", "Calls", "figure", figure("calls")),
    sortable("denied", "Denied", "figure", figure("denied")),
    sortable("would_deny", "Would deny", "figure", figure("would_deny", true)),
    sortable("undecided", "Undecided", "figure", figure("undecided", true)),
    sortable(
      "last_call",
      "Last call",
      "time",
      counted((it) => moment(it.last_call)),
    ),
  ];
}

export function fleetPage(query) {
  const { q, mode, next_step, sort, descending, offset } = query;
  const fleet = fetched("/fleet", { q, mode, next_step, sort, descending, offset, limit: ROWS }, whileCounting);
  const withCount = (label, count) => (count ? `${label} (${number(count)})` : label);
  const none =
    q || mode || next_step
      ? "No agent matches."
      : ["No agent has a grant or a recent call. Start with ", code("grantgate grant apply FILE"), "."];
  return [
    heading("Agents", actions(button(".danger", "Freeze…", () => freeze(state.operator.admin_of[0])))),
    fetched("/freezes").data?.freezes.map(freezeNotice),
    filters(
      { sort, descending },
      field("Search", "q", { type: "search", placeholder: "Subject", value: q }),
      choice("Mode", "mode", [["", "Any"], ...MODES.map((it) => [it, withCount(it, fleet.data?.modes[it])])], mode),
      choice(
        "Readiness",
        "next_step",
        [
          ["", "Any"],
          ...Object.entries(READINESS).map(([it, label]) => [it, withCount(label, fleet.data?.next_steps[it])]),
        ],
        next_step,
      ),
    ),
    whenLoaded(fleet, ({ agents, total, counted }) => [
      total
        ? h(
            "div.fleet",
            table(columns(query, counted.is_current), agents, (it) => it.agent_sub),
          )
        : (counted.at || counted.error) && empty(none),
      pager(agents.length, total, ROWS, "agent"),
      countNote(counted),
      h(
        "p.note",
        `"Would deny" counts the calls that ran and that the grant as it is now would deny. "Undecided" counts those whose records show too little to say. Times are in ${ZONE}.`,
      ),
    ]),
  ];
}
