"""A prompt, the terms on which it asks, and what has come of it."""

from typing import Any, Literal

from msgspec import Struct

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.policy.allowance import Coverage
from daemon_runtime.policy.consent import Panel
from daemon_runtime.policy.fields import Field
from daemon_runtime.policy.limits import Limit, Purse

Choice = Literal["allow", "allow_for_session", "deny", "deny_forever"]
CHOICES: tuple[Choice, ...] = ("allow", "allow_for_session", "deny", "deny_forever")
State = Literal["pending", "approved", "denied", "expired", "withdrawn", "used"]

SESSION_SECONDS = 3600


def allows(choice: str | None) -> bool:
    return choice in ("allow", "allow_for_session")


class Budget(Struct, frozen=True):
    """A limit that the call counts toward, so that whoever answers can look up what is left by then."""

    op: str
    fields: tuple[str, ...]
    most: str
    window: float | None
    per: str
    condition: str
    purse: Purse
    asks: bool
    former_ops: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, limit: Limit) -> "Budget":
        names = tuple(field.name for field in limit.fields)
        terms = limit.window, limit.per, limit.condition, limit.purse, limit.asks, limit.former_ops
        return cls(limit.op, names, str(limit.most), *terms)

    def limit(self) -> Limit:
        terms = self.window, self.per, self.condition, self.purse, self.asks, self.former_ops
        return Limit(self.op, tuple(map(Field, self.fields)), int(self.most), *terms)


class Terms(Struct, frozen=True, omit_defaults=True):
    """As they were when the prompt was raised. The gate that uses an approval goes by its own, of that moment."""

    why: tuple[str, ...] = ()
    panels: tuple[Panel, ...] = ()
    lasts: bool = False
    session: bool = True
    past_limit: bool = False
    """The person is told that a limit is used up, and so may let the call pass it."""
    checked: tuple[str, ...] = ()
    """The arguments that the grant reads."""
    folder: str = ""
    """Where a built-in would run."""
    budgets: tuple[Budget, ...] = ()


class Scoped(Struct, frozen=True):
    """Of one tool, in one run of an agent."""

    consent_id: str
    operator: str
    agent_sub: str
    run_id: str
    kind: str
    mcp_server: str
    tool_name: str

    @property
    def label(self) -> str:
        return f"{self.mcp_server}:{self.tool_name}"

    @property
    def scope(self) -> tuple[str, ...]:
        return self.operator, self.agent_sub, self.run_id, self.kind, self.mcp_server, self.tool_name


class Prompt(Scoped, frozen=True):
    asked_by: str
    """`grant` or `server`."""
    created_at: float
    expires_at: float
    terms: Terms | None = None
    """None from a host of the first release."""
    approvers: tuple[str, ...] = ()
    """Those who have approved so far, proved who they are, and still have their rights."""

    @property
    def panels(self) -> tuple[Panel, ...]:
        return self.terms.panels if self.terms else ()

    @property
    def lasts(self) -> bool:
        return self.terms is not None and self.terms.lasts

    def digest_with(self, arguments: dict[str, Any]) -> str:
        """Of this call, in whichever run."""
        terms = self.terms or Terms()
        call = self.operator, self.agent_sub, self.kind, self.mcp_server, self.tool_name, terms.folder, arguments
        return exact_json.digest([terms.lasts, *call])

    def coverage(self, shown: dict[str, Any]) -> Coverage | None:
        """What allowing it for the session would cover, where that may be done."""
        terms = self.terms
        if terms is None or terms.panels or not terms.session:
            return None
        is_builtin = self.kind == "builtin"
        return Coverage.of(self.tool_name, shown, terms.checked, terms.why, terms.folder, is_builtin=is_builtin)


class Vote(Struct, frozen=True):
    by: str
    choice: str
    """`struck` for an approval whose operator has since lost its rights."""
    authenticated: bool
    at: float
    seen: str
    """The digest of the call as the operator was shown it. It counts for no other, whatever a host says."""

    @property
    def approves(self) -> bool:
        return allows(self.choice)


class PromptStatus(Struct, frozen=True):
    prompt: Prompt
    state: State
    choice: str | None = None
    """The answer that settled it."""
    by: tuple[str, ...] = ()
    votes: tuple[Vote, ...] = ()
    run_ids: tuple[str, ...] = ()
    """The runs that sent the call of a lasting prompt."""
    left_by: tuple[str, ...] = ()
    """Those of them that were told that the approval is pending."""
    call_id: str | None = None
    """The call that used the approval."""
    decision: str | None = None
    """`allowed`, or the code with which the gate then denied that call."""
    outcome: str | None = None


class Allowance(Scoped, frozen=True):
    by: str
    authenticated: bool
    given_at: float
    coverage: Coverage


class TooManyPrompts(GrantgateError):
    pass


class NoSuchPrompt(GrantgateError):
    """It never existed, or it ended unanswered."""

    def __init__(self) -> None:
        super().__init__(
            "no such prompt is pending: it may have timed out or been withdrawn; see `grantgate consent list`"
        )


class AlreadyAnswered(GrantgateError):
    def __init__(self, message: str, prompt: Prompt) -> None:
        super().__init__(message)
        self.prompt = prompt


class MayNotAnswer(GrantgateError):
    pass
