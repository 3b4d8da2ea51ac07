// What came of an answer and of its call. Success is told only once the server has said so.

import { h } from "../dom.js";
import { notice } from "../parts.js";
import { state } from "../state.js";
import { literal, prose, sentence } from "../text.js";
import { secondsLeft } from "./feed.js";

const GIVEN = {
  allow: "Allowed once",
  allow_for_session: "Allowed for the session",
  deny: "Denied",
  deny_forever: "Denied forever",
};

export const isSettled = ({ state, call }) => !["pending", "approved"].includes(state) && call?.result !== "waiting";

/** A tone, a headline and the rest. Null while there is nothing to tell. */
function outcomeOf({ state: stage, answers = [], call, lasting }) {
  const denials = answers.filter((it) => it.decision.startsWith("deny"));
  const approvals = answers.filter((it) => it.decision.startsWith("allow"));
  const nameOf = ({ by }) => (by === state.operator.name ? "you" : by);
  const by = (votes) => [votes.length > 0 && [" by ", literal(votes.map(nameOf).join(", "))], ". "];
  const approved = (tone, ...fate) => [tone, "Approved", [by(approvals), fate]];
  if (stage === "expired") return ["warn", "Timed out", ". The call did not run."];
  if (stage === "withdrawn") return ["warn", "Withdrawn", ". The call no longer waits, and did not run."];
  if (stage === "denied")
    return ["plain", GIVEN[denials[0]?.decision ?? "deny"], [by(denials), "The call did not run."]];
  if (stage === "pending")
    return approvals.some((it) => nameOf(it) === "you") ? approved("plain", "The call needs more approvals.") : null;
  if (call?.result === "denied")
    return approved(
      "bad",
      "But the gate then denied the call: ",
      prose(call.reason ?? call.decision.replaceAll("_", " ")),
      ".",
    );
  if (call?.result === "allowed")
    return ["good", GIVEN[approvals.at(-1)?.decision ?? "allow"], [by(approvals), "The gate let the call through."]];
  return approved(
    "plain",
    lasting && !call
      ? "The call runs once, when the agent sends it again."
      : "The gate has yet to let the call through…",
  );
}

/** `status` is the prompt as the server last told it, if it has. */
export function ending({ prompt, answer }, status, hasLeft) {
  if (answer?.state === "sending") return notice("plain", "Sending…");
  const [tone, headline, rest] = (status && outcomeOf(status)) ?? [];
  const outcome = headline && [h("strong", headline), rest];
  // A reply can be lost after the answer was taken.
  const hasArrived = status?.answers?.some((it) => it.by === state.operator.name && it.decision === answer?.decision);
  if (answer?.state === "refused" || (answer?.state === "unsent" && !hasArrived)) {
    const verdict =
      answer.state === "refused"
        ? `Your "${answer.label}" was not taken: `
        : "Not sent, as far as this page can tell: ";
    return notice(
      "bad",
      h("strong", verdict),
      prose(answer.problem),
      ". ",
      outcome || (!hasLeft && answer.state === "unsent" && "Try again."),
    );
  }
  // The answer stands, and what should follow it failed, such as the row of "Deny forever".
  if (answer?.isFailure) return notice("bad", outcome, " ", sentence(answer.problem));
  if (outcome) return notice(tone, outcome);
  if (answer) return notice("plain", "Your answer was taken. What became of the call is not known yet…");
  if (!hasLeft) return null;
  return notice(
    "warn",
    secondsLeft(prompt) < 1
      ? "The time to answer is over."
      : "This prompt is over: it was answered elsewhere or withdrawn.",
  );
}
