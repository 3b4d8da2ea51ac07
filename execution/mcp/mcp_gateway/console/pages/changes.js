// The forms that change what an agent may do, and the one that tries a call.

import { agentPath, api, fetched } from "../api.js";
import { h } from "../dom.js";
import { openForm, reasonField } from "../form.js";
import { badge, button, choice, field, notice, whenLoaded } from "../parts.js";
import { update } from "../state.js";
import { code, literal, moment, plural, prose, sentence } from "../text.js";

// These replay the agent's recent calls.
const REPLAY_MS = 120_000;

const post = (subject, path, body, patience) =>
  api(`${agentPath(subject)}/${path}`, { method: "POST", body, patience });
const editor = (label, name, value, rows, more = {}) =>
  h("label", label, h("textarea", { name, value, rows, spellcheck: "false", autocapitalize: "none", ...more }));

const STATUS_EFFECTS = {
  suspended: "allows nothing until it is restored.",
  active: "allows again what it did before.",
  revoked: "ends for good. This cannot be undone.",
};

/** Names each grant by its id, so that no other grant of the agent changes with it. */
export const setStatus = (subject, grants, status, verb) =>
  openForm({
    title: `${verb} ${grants.length > 1 ? `${grants.length} grants` : "this grant"}`,
    body: [
      h("p", grants.length > 1 ? "Each live grant of " : "This grant of ", code(subject), ` ${STATUS_EFFECTS[status]}`),
      reasonField(),
    ],
    action: verb,
    isDangerous: status === "revoked",
    async submit({ reason }) {
      const states = new Set();
      for (const { grant_id } of grants) {
        const agent = await post(subject, "status", { status, reason, grant_id });
        states.add(agent.grants.find((grant) => grant.grant_id === grant_id).state);
      }
      return `${grants.length > 1 ? "The grants are" : "The grant is"} now ${[...states].join(" or ")}.`;
    },
  });

const STEPS = {
  shadow: ["Shadow", "Its grant then denies nothing and asks nobody: what it would have done is only recorded."],
  enforce: [
    "Enforce",
    "Its recent calls are replayed against its grant, which is enforced only if none of them would break.",
  ],
  rollback: ["Roll back", "Its last migration step is undone, which may leave it less restricted."],
};

export function takeStep(subject, step) {
  const [verb, effect] = STEPS[step];
  openForm({
    title: verb,
    body: (form) => [
      h("p", code(subject)),
      h("p", effect),
      form.wasRefused &&
        h(
          "label.check",
          h("input", { type: "checkbox", name: "force" }),
          "Go on in spite of the refusal. The step is recorded as forced.",
        ),
    ],
    action: verb,
    async submit({ force }, form) {
      const { steps } = await post(subject, "steps", { step, force: Boolean(force) }, REPLAY_MS).catch((error) => {
        form.wasRefused ||= error.status === 409 || error.message.includes("--force");
        throw error;
      });
      return steps.length
        ? `It was ${steps[0].from_mode}, and is now ${steps[0].to_mode}.`
        : "It is in that mode already.";
    },
  });
}

/** The constraints go in as they were typed, since parsing them here would round a large number. */
function withConstraints(body, constraints) {
  if (!constraints) return body;
  try {
    JSON.parse(constraints);
  } catch {
    throw Object.assign(new Error('the constraints are not JSON; write them as {"max_amount": 500}'), { status: 400 });
  }
  return `{"param_constraints": ${constraints}, ${JSON.stringify(body).slice(1)}`;
}

/** `commands` are those of a shell's denied call. */
export const allowForAWhile = (subject, op, commands = []) =>
  openForm({
    title: "Allow for a while",
    body: [
      h(
        "p",
        "This adds an entry for ",
        code(subject),
        " that ends by itself, and lifts no deny. Without constraints or rules it covers every call of the tool, but passes no cap that the grant has.",
      ),
      field("Call", "op", { value: op, required: true, placeholder: "tool:wallet:send" }),
      field("Constraints as JSON, to bound it or to raise a cap", "constraints", {
        placeholder: '{"max_amount": 500}',
      }),
      (!op || commands.length > 0) && editor("Rules for a shell, one on each line", "rules", commands.join("\n"), 2),
      choice("For", "for", [
        ["1h", "1 hour"],
        ["15m", "15 minutes"],
        ["8h", "8 hours"],
        ["24h", "24 hours"],
      ]),
      reasonField({ autofocus: Boolean(op) }),
    ],
    action: "Allow",
    async submit({ constraints, rules = "", ...body }) {
      if (rules.trim()) body.rules = rules.trim().split(/\s*\n\s*/);
      const { op, expires_at: end, notes } = await post(subject, "allow", withConstraints(body, constraints.trim()));
      return [
        code(op),
        " is allowed until ",
        moment(end, { full: true }),
        ". ",
        notes.map((note) => [sentence(note), " "]),
      ];
    },
  });

export const endTemporary = (subject, op) =>
  openForm({
    title: "End this entry now",
    body: h("p", code(subject), " loses its temporary entry for ", code(op), "."),
    action: "End",
    async submit() {
      await api(`${agentPath(subject)}/allow`, { method: "DELETE", body: { op } });
      return "The entry has ended.";
    },
  });

export const checkCall = (subject, { call, args, operator }) =>
  openForm({
    title: "Check a call",
    body: ({ found }) => [
      h(
        "p",
        "Says what the policy of now would do with a call of ",
        code(subject),
        ". Nothing is run, spent or recorded.",
      ),
      field("Call", "call", { value: call, required: true, placeholder: "wallet:send" }),
      editor("Arguments, as JSON", "arguments", args ?? "{}", 4),
      field("For the operator", "operator", { value: operator, placeholder: "You" }),
      found &&
        h(
          "div.card.stack",
          { role: "status" },
          h("p", badge(found.verdict), " ", prose(found.reason)),
          [...found.terms, ...found.notes].map((text) => h("p.note", prose(text))),
        ),
    ],
    action: "Check",
    oninput: (form) => update(form, { found: null }),
    async submit(values, form) {
      update(form, { found: null });
      update(form, { found: await post(subject, "check", values) });
    },
  });

export const diffLines = (lines) =>
  h(
    "div.diff",
    lines.map((line) => h({ "+": "ins", "-": "del" }[line[0]] ?? "div", literal(line))),
  );

function reviewOf({ effect, changes, findings, notes, denied }) {
  if (!changes.some((change) => change.lines.length)) return notice("plain", "This changes nothing.");
  return [
    notice(
      effect.includes("widen") ? "warn" : "good",
      h(
        "strong",
        {
          widens: "This widens what may be done.",
          "may widen": "This may widen what may be done.",
          narrows: "This only narrows what may be done.",
        }[effect] ?? "This changes no verdict.",
      ),
    ),
    findings.map((it) => h("p", badge(it.effect), " ", prose(it.text))),
    changes
      .filter((it) => it.lines.length)
      .map((it) => [h("h3", literal(`${it.kind} ${it.name}`)), diffLines(it.lines)]),
    notes.map((note) => h("p.note", sentence(note))),
    denied.length > 0 && [
      h("h3", "Recent calls that would now break"),
      denied.map((it) =>
        h("p", badge(it.verdict), " ", code(it.op), `, ${plural(it.calls, "call")}: `, prose(it.reason)),
      ),
    ],
  ];
}

/** Saves only the text that was reviewed, and only over the policy that it was compared with. */
export function editGrant(subject) {
  const stored = () => fetched(`${agentPath(subject)}/grant`, {}, () => null);
  openForm({
    title: "Edit the grant",
    isWide: true,
    oninput: (form) => (form.hasEdits = true),
    body(form) {
      if (form.review)
        return [
          reviewOf(form.review),
          reasonField({ autofocus: true }),
          button("", "Back to the text", () => update(form, { review: null, problem: null })),
        ];
      form.start ??= stored().data;
      if (!form.start) return whenLoaded(stored(), () => null);
      return editor("In YAML, as grantgate grant apply takes it", "text", form.text ?? form.start.text, 18, {
        required: true,
        wrap: "off",
      });
    },
    action: (form) => (form.review ? "Save" : "Review the change"),
    async submit({ text, reason }, form) {
      if (!form.review) return update(form, { text, review: await post(subject, "grant/review", { text }, REPLAY_MS) });
      await post(subject, "grant/apply", { text: form.text, reason, digest: form.review.digest }).catch((error) => {
        if (error.status === 409) update(form, { review: null });
        throw error;
      });
      return "The grant is saved.";
    },
  });
}
