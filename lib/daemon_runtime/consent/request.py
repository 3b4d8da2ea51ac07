"""What a gate wants approved: one call, as a person will see it, on the terms of this moment."""

import os
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.redaction import mask_keys
from daemon_runtime.base.redaction.names import words_of
from daemon_runtime.consent.prompt import Budget, Prompt, Terms
from daemon_runtime.policy.allowance import AMOUNT_WORDS, PAYEE_WORDS, words_in
from daemon_runtime.policy.builtins import COMMAND_TOOLS, current_name
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.consent import Approval
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.fields import Field

# A time that a date can still be made of, however long the timeout is set.
LATEST = 2e11
# Every list of prompts carries their names, many times a second.
_LONGEST_LABEL = 4096
_SECRET_WORDS = words_of("password passwd passphrase secret private api access auth pin otp cvv mnemonic seed")
# What follows this in a reason may quote an argument, and reasons outlive the arguments.
_SCHEMA = "`json_schema`"

_Steps = Sequence[str | int | None]


class Request(Struct, frozen=True):
    prompt: Prompt
    """The one to raise, unless another can be joined."""
    terms: Terms
    shown: dict[str, Any]
    call_digest: str
    wait: float | None

    @classmethod
    def of(
        cls, decider: Decider, call: Call, decision: Decision, timeout: float, *, by_server: bool, past_limit: bool
    ) -> "Request":
        if len(call.label) > _LONGEST_LABEL:
            raise InputError(f"its name is too long to show; use one of at most {_LONGEST_LABEL} characters")
        if exact_json.is_too_deep(call.arguments):
            raise InputError("its arguments are nested too deeply to show; flatten them")
        approval, identity = decision.approval or Approval(), decider.policy.identity
        deciders = decider, *decider.narrowing.deciders(call.subagents or ())
        fields = [field for it in deciders for field in it.route(call.kind, call.server, call.name).fields]
        if call.kind == "builtin" and current_name(call.name) in COMMAND_TOOLS:
            fields.append(Field("command"))
        # A call that its server is already running cannot be sent again later.
        wait = None if by_server else approval.wait
        terms = Terms(
            why=("its server asks for consent",) if by_server else tuple(map(_without_values, approval.why)),
            panels=approval.panels,
            lasts=wait is not None,
            session=approval.session,
            past_limit=past_limit,
            checked=tuple(sorted({name for field in fields for name in (field.root, field.name)})),
            folder=(call.cwd or call.workspace.folder) if call.kind == "builtin" and call.workspace else "",
            budgets=tuple(Budget.of(it.limit) for it in decision.bill.charges) if decision.bill else (),
        )
        # As the wire would carry them, so that every interface takes one digest.
        arguments = exact_json.decode(exact_json.encode(call.arguments))
        paths = [steps for field in fields for steps in (field.steps, [field.name])]
        shown, now = _reveal(arguments, mask_keys(arguments), paths), time.time()
        prompt = Prompt(
            os.urandom(8).hex(), identity.operator, identity.subject or "", identity.run_id, call.kind, call.server,
            call.name, "server" if by_server else "grant", now, min(now + (wait or timeout), LATEST), terms,
        )  # fmt: skip
        if terms.session and prompt.coverage(shown) is None:
            terms = replace(terms, session=False)
        return cls(replace(prompt, terms=terms), terms, shown, prompt.digest_with(arguments), wait)

    @property
    def shown_text(self) -> str:
        return exact_json.encode(self.shown).decode()

    def can_join(self, prompt: Prompt) -> bool:
        """Whether that open prompt asks all that this one would."""
        theirs = prompt.terms or Terms()
        is_in_time = self.wait is None or time.time() < prompt.created_at + self.wait
        return (
            is_in_time and set(theirs.panels) == set(self.terms.panels) and theirs.past_limit >= self.terms.past_limit
        )


def _without_values(why: str) -> str:
    before, schema, _ = why.partition(f"{_SCHEMA}: ")
    return before + _SCHEMA if schema else why


def _reveal(value: Any, masked: Any, paths: Sequence[_Steps], name: str = "") -> Any:
    """`masked`, with every payee, amount and checked argument put back."""
    if value == masked or any(not steps for steps in paths):
        return value
    if isinstance(value, dict):
        return {
            key: _reveal(item, masked[key], [steps[1:] for steps in paths if steps[0] == key], key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            _reveal(item, masked[at], [steps[1:] for steps in paths if steps[0] in (at, None)], name)
            for at, item in enumerate(value)
        ]
    words = words_in(name)
    return value if words & (PAYEE_WORDS | AMOUNT_WORDS) and not words & _SECRET_WORDS else masked
