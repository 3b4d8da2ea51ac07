"""What the decider makes of a recorded call, whose arguments may be partly hidden.

With something hidden it decides twice: once as if every term that looks there held, and once as if none did.
Where the two agree, the hidden part does not matter.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from daemon_runtime.admin.migration.commands import may_become_permitted, visible_commands
from daemon_runtime.admin.migration.history import hides, read_arguments
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.base.redaction import CUT
from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.calls import UNRECORDED, Call, Workspace
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.constraints import Constraint
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.fields import Field, Unmet
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.role import Permissions, Role
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.store.protocol import Record

UNDECIDED = "undecided"
COMMAND = Field("command")
_WHATEVER_THE_ARGUMENTS = ("not_granted", "subagent")
# No constraint holds for this, and none clearly fails.
_UNREADABLE = [[{"": None}]]
# Stands in for hidden conditions: an entry that is left with none would yield to its siblings' caps.
_HOLDS = Constraint("", "forbidden", (Field("\0"),))


def decider_over(grants: Iterable[AgentGrant], subject: str, roles: Mapping[str, Role] = {}) -> Decider:
    """Decides by these grants' permissions alone, as if they were live and enforced."""
    bare = [AgentGrant(grant.grant_id, subject, permissions=grant.permissions, roles=grant.roles) for grant in grants]
    return _enforcing(bare, subject, roles)


def _enforcing(grants: list[AgentGrant], subject: str, roles: Mapping[str, Role] = {}) -> Decider:
    policy = SubjectPolicy(identity=Identity(subject=subject), grants=grants, roles=roles, was_enforced=True)
    return Decider(policy, 0.0, resolve_path)


class Judge:
    """Judges the calls of one tool by one caller."""

    def __init__(self, decider: Decider, call: Call) -> None:
        self._decider, self.call = decider, replace(call, workspace=UNRECORDED)
        self._route = route = decider.route(call.kind, call.server, call.name)
        self.entries = route.all_entries
        self.identity, self.used = decider.policy.identity, False
        narrower = [it.route(call.kind, call.server, call.name) for it in decider.narrowing.all_deciders]
        self.follows_marks = decider.reads_marks
        speaking = (entry for it in (route, *narrower) for entry in (*it.all_entries, *it.denials, *it.marking))
        capabilities = [entry.capability for entry in speaking]
        self._fields = [field for capability in capabilities for field in _fields_of(capability)]
        self._relaxed: dict[frozenset[str], Decider] = {}
        looks = (
            self._fields
            or call.kind in ("builtin", "network")
            or decider.narrowing.applies
            or any(
                it.has_conditions or it.marks or it.after or (it.consent and it.consent.after) for it in capabilities
            )
        )
        self.constant = (
            None if looks and (route.settled is None or route.settled.allowed) else self._for_any_arguments()
        )
        """The decision, where neither the arguments nor the run play a part in it."""

    def _for_any_arguments(self) -> Decision:
        decision = self._decider.decide(self.call)
        if decision.code == "not_granted" and hides(self.call.name):
            return decision.denied(UNDECIDED, "the record hides part of its name")
        return decision

    def decide_record(self, record: Record, marks: Mapping[str, str] | None = None) -> Decision:
        """`marks` are those that the record's run had by then."""
        arguments, complete = read_arguments(record)
        subagent = record.get("subagent")
        self.call.marks, self.call.subagents = marks, tuple(str(subagent).split("/")) if subagent else ()
        if self.call.kind != "builtin":
            return self.decide(arguments, complete)
        folder = record.get("folder")
        # A record does not name the user's home, so this host's stands in.
        self.call.workspace = Workspace(folder, os.path.expanduser("~")) if folder else UNRECORDED
        self.call.cwd = record.get("cwd")
        decision = self.decide(arguments, complete)
        if decision.code == "out_of_reach" and not complete and (hides(decision.reason) or CUT in arguments):
            return decision.denied(UNDECIDED, "the record hides the file or host that it touched")
        return decision

    def decide(self, arguments: dict[str, Any], complete: bool) -> Decision:
        call = self.call
        call.arguments = arguments
        hidden = (
            {} if complete else {it.name: it for it, by_value in self._fields if _is_hidden(it, by_value, arguments)}
        )
        if not hidden:
            return self._decider.decide(call)
        at_worst = self._decider.decide(
            replace(call, arguments=arguments | {it.root: _UNREADABLE for it in hidden.values()})
        )
        if at_worst.allowed or at_worst.code in _WHATEVER_THE_ARGUMENTS:
            return at_worst
        if not (at_best := self._assuming_terms_hold(frozenset(hidden)).decide(call)).allowed:
            return at_best
        if COMMAND.name in hidden and (denial := self._denial_of_visible_part(arguments)):
            return denial
        names = ", ".join(f"`{name}`" for name in sorted(hidden))
        undecided = at_worst.denied(UNDECIDED, f"the record hides {names}, which the grant checks")
        # It may well run, and would then mark its run.
        return replace(undecided, marks=at_best.marks)

    def _denial_of_visible_part(self, arguments: dict[str, Any]) -> Decision | None:
        commands = visible_commands(str(arguments.get(COMMAND.name, "")))
        held = [it.capability.rules for it in self.entries if it.capability.rules is not None]
        for command in commands:
            # The body of a here-document is not part of a command's text.
            text = command.text.partition("<<")[0]
            decision = self._decider.decide(replace(self.call, arguments=arguments | {COMMAND.name: text}))
            may_go_on = command is commands[-1] and may_become_permitted(command, held)
            if decision.code == "denied" or (decision.code == "constraint" and not may_go_on):
                return decision
        return None

    def _assuming_terms_hold(self, hidden: frozenset[str]) -> Decider:
        def looks_there(fields: Iterable[Field]) -> bool:
            return any(field.name in hidden for field in fields)

        def relaxed(capability: Capability) -> Capability:
            checks = [it for it in capability.constraints.checks if not looks_there(it.all_fields)]
            return replace(
                capability,
                constraints=capability.constraints.keeping([*checks, _HOLDS] if capability.has_conditions else ()),
                limits=tuple(limit for limit in capability.limits if not looks_there(limit.fields)),
                rules=None if COMMAND.name in hidden else capability.rules,
            )

        if hidden not in self._relaxed:
            # What only restricts, such as an ended grant, is left out: this is the best case.
            by_grant = defaultdict(list)
            for entry in (it for it in self.entries if not it.ended):
                by_grant[entry.grant_id].append(relaxed(entry.capability))
            denials = [it.capability for it in self._route.denials]
            deny = tuple(it for it in denials if not looks_there(field for field, _ in _fields_of(it)))
            grants = [AgentGrant(name, permissions=Permissions(tuple(its), deny)) for name, its in by_grant.items()]
            reaches = [AgentGrant("", permissions=Permissions(reach=it)) for it in self._decider.held.reach]
            self._relaxed[hidden] = _enforcing([*grants, *reaches], self._decider.policy.identity.subject or "")
        return self._relaxed[hidden]


def _fields_of(capability: Capability) -> list[tuple[Field, bool]]:
    """Each with whether its value counts, or only its presence."""
    unless = capability.consent.unless.checks if capability.consent and capability.consent.unless else ()
    checks = (*capability.constraints.checks, *unless)
    checked = [(it, check.kind != "forbidden") for check in checks for it in check.all_fields]
    summed = [(field, True) for limit in capability.limits for field in limit.fields]
    ruled = [(COMMAND, True)] if capability.rules is not None and capability.name in COMMAND_TOOLS else []
    return [*checked, *summed, *ruled]


def _is_hidden(field: Field, by_value: bool, arguments: dict[str, Any]) -> bool:
    try:
        values = field.find(arguments, None)
    except Unmet:
        return False
    if values is not None:
        return by_value and hides(values)
    return hides(arguments[field.root]) if field.root in arguments else any(map(hides, arguments))
