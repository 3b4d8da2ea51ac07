"""What the terminal, the API and the console show of a prompt."""

import time
from contextlib import closing
from typing import Any

import msgspec

from daemon_runtime.admin.prompts.answering import Answerer, choices_for
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.budget.accounts import Spender
from daemon_runtime.budget.ledger import Ledger
from daemon_runtime.consent.broker import Broker
from daemon_runtime.consent.prompt import SESSION_SECONDS, Allowance, Prompt, PromptStatus, Scoped, Terms
from daemon_runtime.policy.limits import from_units
from daemon_runtime.policy.quorum import counted, describe
from daemon_runtime.store.location import StoreLocation

_SHORT_VALUE = 120
_PREVIEW_CHARACTERS = 200
# Indenting deeply nested values makes them up to 200 times as long.
_MOST_INDENTED_BYTES = 64 * 1024
_NAMES = Scoped.__struct_fields__


def prompt_fields(prompt: Prompt, who: Answerer | None = None) -> dict[str, Any]:
    """Nothing of its arguments."""
    terms = prompt.terms or Terms()
    panels = [
        {"approvers": it.approvers, "quorum": it.quorum, "approved_by": counted(it, prompt.approvers)}
        for it in terms.panels
    ]
    return {name: getattr(prompt, name) for name in (*_NAMES, "asked_by")} | {
        "created_at": format_time(prompt.created_at),
        "expires_at": format_time(prompt.expires_at),
        "decisions": choices_for(prompt, who),
        "why": [*terms.why, "approving lets this call pass the limit"] if terms.past_limit else terms.why,
        "lasting": terms.lasts,
        "folder": terms.folder or None,
        "panels": panels,
        "approved_by": prompt.approvers,
    }


def detail_fields(prompt: Prompt, arguments: dict[str, Any], location: StoreLocation) -> dict[str, Any]:
    coverage = prompt.coverage(arguments)
    covers = coverage and coverage.text if prompt.terms else "all later calls of this tool in this run"
    return {"budgets": _budgets(prompt, location), "session_covers": covers and f"{covers}, for up to an hour"}


def _budgets(prompt: Prompt, location: StoreLocation) -> list[str]:
    """What is left now, before this call."""
    if not (prompt.terms and prompt.terms.budgets):
        return []
    spender = Spender(prompt.agent_sub, prompt.run_id)
    try:
        with closing(Ledger.open(location)) as ledger:
            limits = [budget.limit() for budget in prompt.terms.budgets]
            left = [max(limit.most - ledger.used(spender, limit, time.time()), 0) for limit in limits]
    except (GrantgateError, ValueError) as error:
        return [f"what is left cannot be read: {error}"]
    return [f"{from_units(units):f} left of {limit}" for limit, units in zip(limits, left, strict=True)]


def progress(prompt: Prompt) -> list[str]:
    """A line for each panel."""
    return [
        f"{describe(panel)}; approved by {', '.join(counted(panel, prompt.approvers)) or 'nobody yet'}"
        for panel in prompt.panels
    ]


def status_fields(status: PromptStatus) -> dict[str, Any]:
    """A prompt and what has come of it, with nothing left to answer."""
    result = "waiting" if status.decision is None else "allowed" if status.decision == "allowed" else "denied"
    call = {"call_id": status.call_id, "result": result, "decision": status.decision, "outcome": status.outcome}
    return prompt_fields(status.prompt) | {
        "decisions": [],
        "state": status.state,
        "answers": [{"by": vote.by, "decision": vote.choice} for vote in status.votes],
        "call": call if status.call_id else None,
        "run_ids": status.run_ids or [status.prompt.run_id],
        "summary": summary(status),
    }


def summary(status: PromptStatus) -> str:
    """Where the prompt and its call stand, as a sentence."""
    prompt, by = status.prompt, ", ".join(status.by)
    until = f"{format_time(prompt.expires_at)[:19]}Z"
    if status.state == "pending":
        return "the call still waits for " + (" and for ".join(progress(prompt)) or "an answer")
    if status.state == "approved" and prompt.lasts:
        return f"approved by {by}; the call runs once when the agent sends it again, until {until}"
    if status.state == "approved":
        return f"approved by {by}; its gate has not taken the answer, and the call has not run"
    if status.state == "denied":
        return f"denied by {by}; the call has not run"
    if status.state != "used":
        return f"the prompt {'timed out' if status.state == 'expired' else 'was withdrawn'}, and approves nothing"
    if status.decision is None:
        return f"call {status.call_id} took the approval; see `grantgate audit` for whether it ran"
    if status.decision != "allowed":
        return f"approved by {by}, but the gate then stopped call {status.call_id} ({status.decision})"
    ending = f", with the outcome {status.outcome}" if status.outcome else ""
    return f"approved by {by}; call {status.call_id} was let through{ending}"


def allowance_fields(allowance: Allowance) -> dict[str, Any]:
    return {name: getattr(allowance, name) for name in _NAMES} | {
        "covers": allowance.coverage.text,
        "by": allowance.by,
        "expires_at": format_time(allowance.given_at + SESSION_SECONDS),
    }


def arguments_of(broker: Broker, prompt: Prompt) -> dict[str, Any] | None:
    """None once the prompt has ended."""
    text = broker.arguments(prompt.consent_id)
    return None if text is None else dict(exact_json.decode(text))


def preview(prompt: Prompt, arguments: dict[str, Any]) -> str:
    """The checked and the short arguments, on one line. A value is whole or left out: a cut one could mislead."""
    checked = prompt.terms.checked if prompt.terms else ()
    texts = {name: exact_json.encode({name: value}).decode()[1:-1] for name, value in arguments.items()}
    shown: list[str] = []
    for name in sorted(texts, key=lambda name: (name not in checked, len(texts[name]))):
        if sum(map(len, shown)) + len(texts[name]) <= _PREVIEW_CHARACTERS:
            shown.append(texts[name])
    return ", ".join([*shown, f"and {len(texts) - len(shown)} more"] if len(shown) < len(texts) else shown)


def shortest_first(arguments: dict[str, Any]) -> list[tuple[str, str]]:
    """Each argument's name, and its value as indented JSON. A padded one cannot push the others out of sight."""
    encoded = {name: exact_json.encode(value) for name, value in arguments.items()}
    indent = 2 if sum(map(len, encoded.values())) <= _MOST_INDENTED_BYTES else 0
    texts = ((name, msgspec.json.format(value, indent=indent).decode()) for name, value in encoded.items())
    return sorted(texts, key=lambda pair: max(len(pair[0]) + len(pair[1]), _SHORT_VALUE))
