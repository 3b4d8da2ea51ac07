"""When a person is asked, who may answer, and what came of it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import loose, suggestion
from daemon_runtime.base.timestamps import parse_duration
from daemon_runtime.policy.constraints import Constraints, parse_constraints
from daemon_runtime.policy.marks import parse_marks

When = Literal["never", "mutating", "always"]
_WHENS: tuple[When, ...] = ("always", "mutating", "never")
_KEYS = ("when", "unless", "after", "approvers", "quorum", "wait", "session")
LONGEST_WAIT = 30 * 86400


class Panel(Struct, frozen=True):
    """`quorum` different, authenticated operators among `approvers`, or else among all who may answer the agent."""

    approvers: tuple[str, ...]
    quorum: int


class Consent(Struct, frozen=True):
    """An entry's `consent`."""

    when: When = "always"
    unless: Constraints | None = None
    after: frozenset[str] = frozenset()
    panel: Panel | None = None
    wait: float | None = None
    session: bool = True


class Approval(Struct, frozen=True):
    """What it takes to approve one call, by all the entries that speak of it."""

    why: tuple[str, ...] = ()
    """For the person who is asked."""
    panels: tuple[Panel, ...] = ()
    """Each must agree. Without any, whoever may answer the agent's prompts can."""
    wait: float | None = None
    """How long the prompt outlives the call that raised it."""
    session: bool = True
    """Whether "allow for session" may be offered."""

    @classmethod
    def of(cls, consent: Consent, *why: str) -> "Approval":
        panels = (consent.panel,) if consent.panel else ()
        return cls(why, panels, consent.wait, consent.session and not panels)

    @classmethod
    def of_all(cls, approvals: Iterable["Approval"]) -> "Approval":
        each = list(approvals)
        return cls(
            tuple(dict.fromkeys(text for it in each for text in it.why)),
            tuple(dict.fromkeys(panel for it in each for panel in it.panels)),
            min((it.wait for it in each if it.wait), default=None),
            all(it.session for it in each),
        )


def parse_consent(raw: object, recipients: Sequence[str] = ()) -> Consent:
    if not isinstance(raw, Mapping):
        return Consent(_when("consent", raw))
    for key in raw:
        if key not in _KEYS:
            hint = suggestion(str(key), _KEYS)
            raise InputError(f"`consent` has no key `{key}`{hint}; it takes {', '.join(_KEYS)}")
    if not isinstance(session := raw.get("session", True), bool):
        raise InputError("`consent` takes `session: false` to switch off allowing for a session; write it so")
    return Consent(
        _when("when", raw.get("when", "always")),
        _unless(raw["unless"], recipients) if "unless" in raw else None,
        parse_marks("after", raw["after"]) if "after" in raw else frozenset(),
        _panel(raw) if "approvers" in raw or "quorum" in raw else None,
        _wait(raw["wait"]) if "wait" in raw else None,
        session,
    )


def _when(key: str, value: object) -> When:
    for choice in _WHENS:
        if str(value).strip().lower() == choice:
            return choice
    raise InputError(f"`{key}` cannot be {value!r}; write always, mutating or never")


def _unless(raw: object, recipients: Sequence[str]) -> Constraints:
    constraints = parse_constraints(raw, recipients) if isinstance(raw, Mapping) else Constraints()
    if constraints.ignored:
        raise InputError(f"`consent` has the unknown constraint `{constraints.ignored[0]}` under `unless`; correct it")
    if not constraints.checks:
        raise InputError(
            "`consent` with no constraint under `unless` could mean that every call asks, or that none does;"
            " write one, as in {max_amount_sats: 1000}"
        )
    return constraints


def _panel(raw: Mapping[str, Any]) -> Panel:
    names, quorum = raw.get("approvers"), raw.get("quorum", 1)
    if "approvers" in raw and not (
        isinstance(names, list) and names and all(isinstance(it, str) and it.strip() for it in names)
    ):
        raise InputError('`consent` takes `approvers` as a list of operators, as in ["finance-1", "lead"]')
    approvers = tuple(dict.fromkeys(name.strip() for name in names or ()))
    if type(quorum) is not int or not 1 <= quorum <= (len(set(map(loose, approvers))) or 100):
        raise InputError("`consent` takes `quorum` as a whole number from 1 up to the number of different `approvers`")
    return Panel(approvers, quorum)


def _wait(value: object) -> float:
    try:
        if 0 < (seconds := parse_duration(value)) <= LONGEST_WAIT:
            return seconds
    except InputError as error:
        raise InputError(f"`consent` cannot read its `wait`: {error}") from None
    raise InputError("`consent` takes a `wait` of up to 30d; shorten it")


class ConsentOutcome(Struct, frozen=True):
    answer: str
    by: str | None = None
    latency_ms: float = 0.0
    consent_id: str | None = None
    """The prompt, or the one whose answer stood in for it."""
    approvers: tuple[str, ...] = ()
    """Those who approved and proved who they are."""

    def fields(self) -> dict[str, Any]:
        named = {"consent_by": self.by, "consent_id": self.consent_id, "approvers": list(self.approvers) or None}
        return {"consent": self.answer, **named, "consent_latency_ms": round(self.latency_ms, 3)}
