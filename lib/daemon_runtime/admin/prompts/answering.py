"""A person's answer, wherever it is given."""

import time
from contextlib import closing, nullcontext

from daemon_runtime.admin.acl import exactly, put_row
from daemon_runtime.admin.history.author import acting_as
from daemon_runtime.admin.operators import Operator
from daemon_runtime.base.errors import GrantgateError, InputError, StoreError
from daemon_runtime.base.spelling import loose, snake_case
from daemon_runtime.consent.broker import Broker
from daemon_runtime.consent.prompt import CHOICES, Choice, MayNotAnswer, NoSuchPrompt, Prompt, PromptStatus
from daemon_runtime.gate.gate import POLL_SECONDS
from daemon_runtime.policy.quorum import counted
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.location import StoreLocation

# An operator who has proved itself; or the name that someone at the home's own terminal goes by.
Answerer = Operator | str

# How long an approver waits to hear what became of the call, and how long if its gate may have left.
_OUTCOME_SECONDS = 2.0
_LEFT_SECONDS = 0.3


def parse_choice(text: str) -> Choice:
    """Takes the API's spelling and the command line's."""
    written = snake_case(text[:40]).replace("allow_session", "allow_for_session")
    if written in CHOICES:
        return written
    raise InputError(f"`{text[:40]}` is not an answer; use allow, allow_for_session, deny or deny_forever")


def _is_in_charge(who: Answerer, operator: str, agent: str) -> bool:
    return isinstance(who, str) or who.may_answer(operator, agent)


def may_see(who: Answerer, prompt: Prompt) -> bool:
    """The agent's operator, its admins, and the approvers that the prompt names. Any of them may deny."""
    is_named = isinstance(who, Operator) and any(who.name in panel.approvers for panel in prompt.panels)
    return is_named or _is_in_charge(who, prompt.operator, prompt.agent_sub)


def check_access(who: Answerer, prompt: Prompt) -> None:
    if not may_see(who, prompt):
        raise MayNotAnswer("this prompt is another operator's; ask that operator, or an admin of the agent")


def choices_for(prompt: Prompt, who: Answerer | None = None) -> tuple[Choice, ...]:
    """What `who` may answer, or else what anyone may."""
    barred: set[Choice] = set()
    if prompt.terms and (prompt.panels or not prompt.terms.session):
        barred.add("allow_for_session")
    # An ACL row names an agent and a tool, so nothing else can be denied for good.
    if not (prompt.agent_sub and prompt.kind in ("tool", "builtin")):
        barred.add("deny_forever")
    if who and not _is_in_charge(who, prompt.operator, prompt.agent_sub):
        barred.add("deny_forever")
    if prompt.panels and isinstance(who, str):
        return ()
    if prompt.panels and isinstance(who, Operator):
        is_member = any(counted(panel, [who.name]) for panel in prompt.panels)
        if not is_member or loose(who.name) in map(loose, prompt.approvers):
            barred.add("allow")
    return tuple(choice for choice in CHOICES if choice not in barred)


def answer_prompt(broker: Broker, location: StoreLocation, prompt: Prompt, choice: Choice, who: Answerer) -> str | None:
    """Returns the id of the ACL row that `deny_forever` stores."""
    check_access(who, prompt)
    by, authenticated = (who, False) if isinstance(who, str) else (who.name, True)
    if choice != "deny_forever":
        broker.answer(prompt.consent_id, choice, by, authenticated=authenticated)
        return None
    if choice not in choices_for(prompt):
        raise InputError(
            "only a named agent's tool can be denied forever; answer deny, and change the grant or the ACL"
        )
    if not _is_in_charge(who, prompt.operator, prompt.agent_sub):
        raise MayNotAnswer("only the agent's operator or an admin may deny a tool forever; answer deny")
    with closing(open_location(location)) as store, acting_as(by) if authenticated else nullcontext():
        # The answer comes first: one that loses the race must leave no row.
        broker.answer(prompt.consent_id, choice, by, authenticated=authenticated)
        operator, agent, tool = map(exactly, (prompt.operator, prompt.agent_sub, prompt.label))
        try:
            return put_row(store, operator, agent, tool, "deny", by)[0].id
        except GrantgateError as error:
            raise StoreError(
                f"this call is denied, but later ones are not: no ACL row was stored ({error});"
                " add it with `grantgate acl add`"
            ) from error


def await_outcome(broker: Broker, consent_id: str) -> PromptStatus | None:
    """Gives the gate that holds an approved call a moment to decide on it. None if that cannot be known."""
    started = time.monotonic()
    try:
        while status := broker.status(consent_id):
            is_undecided = status.state == "approved" or (status.state == "used" and status.decision is None)
            has_left = status.state == "approved" and status.left_by and status.left_by == status.run_ids
            if not is_undecided or time.monotonic() - started > (_LEFT_SECONDS if has_left else _OUTCOME_SECONDS):
                return status
            time.sleep(POLL_SECONDS)
    except GrantgateError:
        pass  # The answer was taken, and must not be reported as a failure.
    return None


def end_allowance(broker: Broker, consent_id: str, who: Answerer) -> bool:
    """False if none is in force under that id."""
    allowance = next((it for it in broker.allowances() if it.consent_id == consent_id), None)
    if allowance and not _is_in_charge(who, allowance.operator, allowance.agent_sub):
        raise MayNotAnswer("this allowance is another operator's; ask that operator, or an admin of the agent")
    return allowance is not None and broker.end_allowance(consent_id)


def end_answer(broker: Broker, consent_id: str, who: Answerer) -> PromptStatus:
    """Ends a prompt, an approval that is not used yet, or a denial that stands. Returns what it was."""
    status = broker.status(consent_id)
    if status is None or status.state not in ("pending", "approved", "denied"):
        raise NoSuchPrompt
    check_access(who, status.prompt)
    is_denied = status.state == "denied"
    if is_denied and status.prompt.panels and isinstance(who, str):
        raise MayNotAnswer("only an operator can lift this denial; set GRANTGATE_OPERATOR_TOKEN to your token")
    if (is_denied and not status.prompt.lasts) or not broker.withdraw(consent_id, lifts_denial=is_denied):
        raise NoSuchPrompt
    return status
