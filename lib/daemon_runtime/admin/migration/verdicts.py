"""What the decider makes of a recorded call, whose arguments may be partly hidden.

With something hidden it decides twice: once as if every term that looks there held, and once as if none did.
Where the two agree, the hidden part does not matter.
"""

from typing import Any

from msgspec.structs import replace

from daemon_runtime.admin.migration.commands import COMMAND, command_parts, is_covered
from daemon_runtime.admin.migration.history import hides, visible_start
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.capability import Capability, starts_with_rule
from daemon_runtime.policy.constraints import Constraints
from daemon_runtime.policy.decision import Decider, Decision
from daemon_runtime.policy.fields import Field, Unmet
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.subject import Identity, SubjectPolicy

UNDECIDED = "undecided"


def decider_over(grants: list[AgentGrant], subject: str) -> Decider:
    """Decides by these grants' capabilities alone, as if they were live and enforced."""
    bare = [AgentGrant(grant.grant_id, subject, capabilities=grant.capabilities) for grant in grants]
    policy = SubjectPolicy(identity=Identity(subject=subject), grants=bare, was_enforced=True)
    return Decider(policy, 0.0, resolve_path)


class Judge:
    """Judges the calls of one tool by one caller."""

    def __init__(self, decider: Decider, call: Call) -> None:
        self._decider, self._call = decider, call
        route = decider.route(call.kind, call.server, call.name)
        self.entries = route.entries
        self.used = False
        self._capabilities = [entry.capability for entry in route.entries]
        self._fields = [field for capability in self._capabilities for field in _fields_of(capability)]
        self._rules = [rule for capability in self._capabilities for rule in capability.rules or ()]
        self._bounds: dict[tuple[frozenset[str], bool], tuple[Decider, Decider]] = {}
        self.constant = None if self._fields or self._rules else self._for_any_arguments()
        """The decision, where arguments play no part in it."""

    def _for_any_arguments(self) -> Decision:
        decision = self._decider.decide(self._call)
        if decision.code == "not_granted" and hides(self._call.name):
            return decision.denied(UNDECIDED, "the record hides part of its name")
        return decision

    def decide(self, arguments: dict[str, Any], complete: bool) -> Decision:
        call = self._call
        call.arguments = arguments
        decision = self._decider.decide(call) if complete else self._decide_partial(arguments)
        return self._check_parts(decision, arguments[COMMAND]) if decision.defers else decision

    def _decide_partial(self, arguments: dict[str, Any]) -> Decision:
        hidden = frozenset(field.name for field, by_value in self._fields if _is_hidden(field, by_value, arguments))
        key = hidden, bool(self._rules) and self._rules_unknown(arguments)
        if not any(key):
            return self._decider.decide(self._call)
        if key not in self._bounds:
            self._bounds[key] = self._assuming(*key, holds=True), self._assuming(*key, holds=False)
        at_best, at_worst = (decider.decide(self._call) for decider in self._bounds[key])
        if not at_best.allowed:
            return at_best
        if at_worst.allowed:
            return at_worst
        names = ", ".join(f"`{name}`" for name in sorted(hidden) or [COMMAND])
        return at_worst.denied(UNDECIDED, f"the record hides {names}, which the grant checks")

    def _rules_unknown(self, arguments: dict[str, Any]) -> bool:
        command = arguments.get(COMMAND)
        if not isinstance(command, str) or not hides(command):
            return command is None and any(map(hides, arguments))
        start = visible_start(command).lstrip()
        # A letter is the continuation that ends a rule's last word least of all.
        return not starts_with_rule(start + "x", self._rules) and any(rule.startswith(start) for rule in self._rules)

    def _assuming(self, hidden: frozenset[str], rules_unknown: bool, *, holds: bool) -> Decider:
        def adjusted(capability: Capability) -> Capability:
            checks = [it for it in capability.constraints.checks if hidden.isdisjoint(_names(it.fields, it.stand_in))]
            known = replace(
                capability,
                constraints=Constraints(tuple(checks)),
                limits=tuple(limit for limit in capability.limits if hidden.isdisjoint(_names((), limit.field))),
                rules=None if rules_unknown else capability.rules,
            )
            is_whole = len(checks) == len(capability.constraints.checks) and known.limits == capability.limits
            return known if holds or (is_whole and known.rules == capability.rules) else replace(known, problem="?")

        grant = AgentGrant("", capabilities=tuple(map(adjusted, self._capabilities)))
        return decider_over([grant], self._decider.policy.identity.subject or "")

    def _check_parts(self, decision: Decision, command: str) -> Decision:
        for part in command_parts(command):
            if not is_covered(part, self._rules):
                program = shorten(part.split()[0], 40)
                reason = f"the client checks each part of a command, and no rule covers all of its `{program}`"
                return replace(decision.denied(UNDECIDED, reason), defers=True)
        return decision


def _names(fields: tuple[Field, ...], other: Field | None) -> list[str]:
    return [field.name for field in (*fields, other) if field]


def _fields_of(capability: Capability) -> list[tuple[Field, bool]]:
    """Each with whether its value counts, or only its presence."""
    checks = capability.constraints.checks
    checked = [(field, check.test is not None) for check in checks for field in (*check.fields, check.stand_in)]
    summed = [(limit.field, True) for limit in capability.limits]
    return [(field, by_value) for field, by_value in (*checked, *summed) if field]


def _is_hidden(field: Field, by_value: bool, arguments: dict[str, Any]) -> bool:
    try:
        values = field.find(arguments, None)
    except Unmet:
        return False
    if values is not None:
        return by_value and hides(values)
    return hides(arguments[field.root]) if field.root in arguments else any(map(hides, arguments))
