"""The decision: steps 1 to 6, and whether 7 and 8 are needed.

1. Policy at hand. 2. Identity. 3. Status. 4. Denies, the ACL and pins. 5. Mode. 6. Capability, files and hosts.
7. Consent and 8. limits need a person and a ledger, so the gate takes them as the `Decision` says.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.acl import AclIndex
from daemon_runtime.policy.builtins import COMMAND_TOOLS, SUBAGENT_TOOLS, current_name
from daemon_runtime.policy.calls import BUILTIN, UNRECORDED, Call, FileUse, Kind, ResolvePath, ToolInfo, Workspace
from daemon_runtime.policy.combining import Unsatisfied, Weighing
from daemon_runtime.policy.consent import Approval
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.entries import MOST_ENDED, Entry, Reading, TooManyEnded
from daemon_runtime.policy.fields import Unmet
from daemon_runtime.policy.holdings import Holdings
from daemon_runtime.policy.limits import Bill, Charge
from daemon_runtime.policy.marks import after_marks
from daemon_runtime.policy.narrowing import Narrowing
from daemon_runtime.policy.routes import Route, make_route
from daemon_runtime.policy.subject import SubjectPolicy

if TYPE_CHECKING:  # Only built-ins and connections need these.
    from daemon_runtime.policy.confinement import Confinement, Walk
    from daemon_runtime.policy.shell.commands import CommandLine

_CACHED_ROUTES = 4096
_LONGEST_CACHED_NAME = 512
_CACHED_WORKSPACES = 16
# A built-in's call that says nothing of where it runs has no working folder to touch.
_NOWHERE = Workspace("/nonexistent", "/nonexistent")


class Decider:
    """Decides for one subject, under one version of the policy, until `valid_until`."""

    def __init__(
        self, policy: SubjectPolicy, now: float, resolve_path: ResolvePath, walk: "Walk | None" = None
    ) -> None:
        self.policy = policy
        self.mode = policy.mode(now)
        self.held = held = Holdings(policy, now)
        self.counted, self.live = held.counted, held.live
        self.grant_id = next((grant.grant_id for grant in self.live or self.counted), None)
        self.blocked = self.deny(*held.obstacle) if held.obstacle else None
        """The denial that steps 1 to 3 give to every call, if any."""
        self.narrowing = Narrowing(policy, held, lambda narrower: Decider(narrower, now, resolve_path, walk))
        if self.narrowing.problem and not self.blocked:
            self.blocked = self.deny("bad_only", self.narrowing.problem)
        self.valid_until = min(held.valid_until, self.narrowing.valid_until)
        self._resolve_path, self._walk = resolve_path, walk
        self._routes: dict[tuple[str, str, str], Route] = {}
        self._granted: dict[Entry, Decision] = {}
        self._confinements: dict[object, Confinement] = {}

    @cached_property
    def reads_marks(self) -> bool:
        """Whether a call's `marks` can change its decision."""
        return any(it.held.reads_marks for it in (self, *self.narrowing.all_deciders))

    @cached_property
    def starts_subagents(self) -> bool:
        """By its grant. Any agent that is not enforced could, and is spared the cost of finding out."""
        return self.mode == "enforced" and any(self.shows("builtin", BUILTIN, name) for name in SUBAGENT_TOOLS)

    @cached_property
    def _acl(self) -> AclIndex:
        return AclIndex(self.policy.acl)

    @cached_property
    def shares_budgets(self) -> bool:
        return any(it.held.shares_budgets for it in (self, *self.narrowing.all_deciders))

    def deny(self, code: str, reason: str) -> Decision:
        return Decision(False, code, reason, self.mode, self.grant_id)

    def in_mode(self, decision: Decision) -> Decision:
        return decision.shadowed() if self.mode == "shadow" and (decision.asks or not decision.allowed) else decision

    def _granted_by(self, entry: Entry) -> Decision:
        if (granted := self._granted.get(entry)) is None:
            reason = f"granted by {entry.capability.op}" + (f" of the role {entry.role}" if entry.role else "")
            granted = Decision(True, "granted", reason, self.mode, entry.grant_id, ignored=entry.capability.ignored)
            self._granted[entry] = granted
        return granted

    def route(self, kind: Kind, server: str, name: str) -> Route:
        route = self._routes.get((kind, server, name))
        if route is None:
            route = self._find_route(Call(server, current_name(name) if kind == "builtin" else name, {}, kind=kind))
            if len(self._routes) >= _CACHED_ROUTES:
                self._routes.clear()
            if len(name) <= _LONGEST_CACHED_NAME:
                self._routes[kind, server, name] = route
        return route

    def _find_route(self, call: Call) -> Route:
        if self.blocked:
            return Route(self.blocked)
        label = shorten(call.label, 200)
        # 4. The ACL and pins bind in every mode.
        row = self._acl.strongest(call)
        if row and row.effect == "deny":
            reason = f"the ACL denies {label}; an operator can run `grantgate acl remove {row.entity_id}`"
            return Route(self.deny("acl_deny", reason))
        pins = self.policy.pins.get(call.server) if call.kind == "tool" else None
        if pins is not None and call.name not in pins:
            return Route(self._unpinned(label, "is new"))
        settled, readings = self._before_arguments(call, label)
        denials = self.held.denials.catching(call)
        if whole := next((it for it in denials if it.capability.problem or not it.capability.has_conditions), None):
            settled, denials, readings = self.in_mode(self._denied_by(whole, call)), [], []
        approver = row.entity_id if row and row.effect == "pre_approve" else None
        route = make_route(settled, denials, readings, approver, pins[call.name] if pins else None, self._marking(call))
        return replace(route, needs_tool=call.kind == "tool" and (route.needs_tool or self.narrowing.applies))

    def _marking(self, call: Call) -> list[Entry]:
        """The entries that may mark the run. Those of the tool itself drop the wildcards' with `marks: []`."""
        entries = self.held.marking.catching(call)
        own = [it for it in entries if it.capability.op == call.op and not it.ended]
        if own and not any(it.capability.marks for it in own):
            entries = [it for it in entries if it.capability.name != "*"]
        return [it for it in entries if it.capability.marks]

    def _before_arguments(self, call: Call, label: str) -> tuple[Decision | None, Sequence[Reading]]:
        # 5.
        subject = self.policy.identity.subject
        if subject is None:
            return Decision(True, "advisory", "AGENT_SUB is not set, and no agent is enforced yet", self.mode), ()
        if self.mode == "permissive":
            return Decision(True, "permissive", "the agent is not enforced yet", self.mode, self.grant_id), ()
        # 6.
        if call.kind == "network":
            return Decision(True, "granted", "the host is granted", self.mode, self.grant_id), ()
        try:
            readings = self.held.capabilities.readings(call)
        except TooManyEnded:
            reason = f"over {MOST_ENDED} ended grants speak of {label}; an operator can run `grantgate grant delete`"
            return self.in_mode(self.deny("malformed_grant", reason)), ()
        if (empty := next((it for it in readings if not it.levels), None)) is None:
            return None, readings
        remedy = empty.note or f"an operator can add `{shorten(call.op, 200)}` to its grant"
        return self.in_mode(self.deny("not_granted", f"{label} is not granted to {subject}; {remedy}")), ()

    def _unpinned(self, label: str, change: str) -> Decision:
        reason = f"{label} {change} since its server was pinned; an operator must review it with `grantgate pin`"
        return self.deny("tool_changed", reason)

    def _denied_by(self, entry: Entry, call: Call) -> Decision:
        denial = entry.capability
        terms = [
            *([f"the rules {denial.rules}"] if denial.rules else []),
            *(f"`{it}`" for it in denial.constraints.keys),
        ]
        why = f", which is malformed: {denial.problem}" if denial.problem else ""
        why = why or (f", since the call does not clearly fall outside {' and '.join(sorted(terms))}" if terms else "")
        why += f", {after_marks(denial.after, call)}" if denial.after else ""
        reason = f"{shorten(call.label, 200)} is denied by {entry}{why}; do not try it another way"
        return Decision(False, "denied", reason, self.mode, entry.grant_id)

    def decide(self, call: Call, trace: list[str] | None = None) -> Decision:
        """`trace` is given a line for each term that applies, naming the entry behind it."""
        route = self.route(call.kind, call.server, call.name)
        if route.pin is not None and call.tool is not None and call.tool.digest != route.pin:
            return self._unpinned(shorten(call.label, 200), "has changed")
        if call.kind == "builtin":
            call = replace(call, name=current_name(call.name))
            if call.name in COMMAND_TOOLS:
                line = _command_line(call)
                commands = tuple(command.text for command in line.judged())
                return replace(self._decide(route, call, line, trace), commands=commands)
        return self._decide(route, call, None, trace)

    def _decide(self, route: Route, call: Call, line: "CommandLine | None", trace: list[str] | None) -> Decision:
        decision = self._by_entries(route, call, line, trace)
        if decision.allowed and call.kind in ("builtin", "network"):
            decision = self._confine(call, line.files if line else (), decision)
        if decision.allowed and self.narrowing.applies:
            decision = self._narrow(call, line, trace, decision)
        return _pre_approved(route, decision) if decision.asks else decision

    def _by_entries(self, route: Route, call: Call, line: "CommandLine | None", trace: list[str] | None) -> Decision:
        settled = route.settled
        if settled is not None and not (settled.allowed and (route.denials or route.marking)):
            return settled
        defaults = _defaults(call, route) if call.tool and call.tool.defaults else {}
        if (sole := route.sole) and not defaults and trace is None:
            constraints, properties = sole.capability.constraints, call.tool.properties if call.tool else None
            if not (constraints.checks and constraints.failure(call.arguments, properties, self._resolve_path)):
                return self._granted_by(sole)
        weighing = Weighing(
            call, call.arguments | defaults if defaults else call.arguments, line, self._resolve_path, trace
        )
        denial = next((it for it in route.denials if weighing.denies(it.capability)), None) if route.denials else None
        decision = self._denied_by(denial, call) if denial else settled or self._weigh(route, call, weighing)
        if self.mode == "shadow":
            decision = self.in_mode(_pre_approved(route, decision) if decision.asks else decision)
        elif defaults and decision.allowed:
            decision = replace(decision, defaults=tuple(defaults))
        if route.marking and decision.allowed:
            marks = {mark for it in route.marking if weighing.speaks_of(it.capability) for mark in it.capability.marks}
            decision = replace(decision, marks=tuple(sorted(marks)))
        return decision

    def _narrow(self, call: Call, line: "CommandLine | None", trace: list[str] | None, decision: Decision) -> Decision:
        """`--only` binds in every mode. `subagents` is part of the grant, and so is rehearsed in shadow."""

        def by(narrower: "Decider", whose: str) -> Decision:
            found = narrower._by_entries(narrower.route(call.kind, call.server, call.name), call, line, trace)
            if found.code == "not_granted":
                return found.denied(found.code, f"{shorten(call.label, 200)} is not among the capabilities of {whose}")
            return found if found.allowed else found.denied(found.code, f"{found.reason} (under {whose})")

        parts = self.narrowing.for_subagents(call)
        if isinstance(parts, str):
            inner = self.deny("subagent", f"{shorten(call.label, 200)}: {parts}")
        else:
            inner = Decision(True, "granted", "granted to the sub-agent", self.mode)
            for narrower, whose in parts:
                inner = inner.narrowed_by(by(narrower, whose))
        if self.mode == "shadow" and (inner.asks or not inner.allowed):
            inner = inner.shadowed()
            if decision.code != "shadow_deny":
                decision = replace(decision, code=inner.code, reason=inner.reason)
        decision = decision.narrowed_by(inner)
        return decision.narrowed_by(by(only, "this run's --only")) if (only := self.narrowing.only) else decision

    def _weigh(self, route: Route, call: Call, weighing: Weighing) -> Decision:
        granted = None
        for reading in route.readings:
            try:
                found = weighing.weigh(reading.levels, has_terms=route.has_terms)
            except Unmet as unmet:
                found = Unsatisfied(reading.levels[0][0], str(unmet))
            if isinstance(found, Unsatisfied):
                code = "malformed_grant" if found.entry.capability.problem else "constraint"
                reason = f"{shorten(call.label, 200)}: {found.reason}" + (f"; {reading.note}" if reading.note else "")
                return self._granted_by(found.entry).denied(code, reason)
            granted = granted or self._granted_by(found)
        assert granted is not None
        if weighing.costs:
            charges = tuple(Charge(limit, units) for limit, units in weighing.costs.items())
            others = tuple(limit for limit in route.limits if limit not in weighing.costs)
            granted = replace(granted, bill=Bill(charges, _ops_above(call), others))
        # A limit that asks, or the server itself, may come to ask the approvers of a consent that did not.
        may_ask_later = any(limit.asks for limit in weighing.costs)
        if weighing.approvals or may_ask_later:
            waiting = weighing.approvals if may_ask_later or not weighing.asking else ()
            approval = Approval.of_all([*weighing.asking.values(), *waiting])
            granted = replace(granted, asks=bool(weighing.asking), approval=approval)
        return granted

    def confinement(self, workspace: Workspace, subagents: tuple[str, ...] = ()) -> "Confinement":
        """What the agent's own tools may touch there."""
        if (confinement := self._confinements.get((workspace, subagents))) is None:
            from daemon_runtime.policy.confinement import Confinement

            if len(self._confinements) >= _CACHED_WORKSPACES:
                self._confinements.clear()
            held, narrowers = self.held, self.narrowing.deciders(subagents)
            confinement = self._confinements[workspace, subagents] = Confinement(
                workspace, self._resolve_path, walk=self._walk, stated=held.reach, ended=held.ended_reach,
                builtins=self.builtins, narrowing=[reach for it in narrowers for reach in it.held.reach],
            )  # fmt: skip
        return confinement

    @cached_property
    def builtins(self) -> dict[str, list[str]]:
        """The built-ins that this run may use, or `*`, each with the folders of its `paths_` constraints."""
        own = self.held.builtins if self.mode != "permissive" else {"*": []}
        if (only := self.narrowing.only) is None or "*" in (wanted := only.held.builtins):
            return own
        return {name: own.get(name, own.get("*", [])) for name in wanted if name in own or "*" in own}

    def _confine(self, call: Call, uses: Sequence[FileUse], decision: Decision) -> Decision:
        is_held = self.mode != "permissive" and self.policy.identity.subject is not None
        narrows = self.narrowing.applies and any(
            it.held.states_reach for it in self.narrowing.deciders(call.subagents or ())
        )
        if not (is_held or narrows or self.held.denies_files):
            return decision
        confinement = self.confinement(call.workspace or _NOWHERE, call.subagents or ())
        code, reason = "denied", confinement.denial(call, uses)
        if not reason and (is_held or narrows) and call.workspace is not UNRECORDED:
            code, reason = "out_of_reach", confinement.refusal(call, uses)
        if not reason:
            return decision
        denial = decision.denied(code, f"{shorten(call.label, 200)}: {reason}")
        # A run that was given `files` or `hosts` of its own is held to them, as an enforced one is.
        binds = self.narrowing.only and self.narrowing.only.held.states_reach
        if binds or self.mode != "shadow":
            return denial
        return decision if decision.code == "shadow_deny" else replace(denial.shadowed(), marks=decision.marks)

    def shows(self, kind: Kind, server: str, name: str, tool: ToolInfo | None = None) -> bool:
        """Whether a list may show this: some call of it could be allowed."""
        route = self.route(kind, server, name)
        if (only := self.narrowing.only) and not only.shows(kind, server, name):
            return False
        if route.pin is not None and tool is not None and tool.digest != route.pin:
            return False
        if route.settled is not None:
            return route.settled.allowed
        return self.mode != "enforced" or not any(entry.capability.problem for entry in route.all_entries)

    def opens(self, server: str) -> bool:
        """Whether requests that we do not know may reach the server."""
        whole = Call(server, "*", {}, kind="prompt")
        # Nobody can say which sub-agent sent such a request.
        if self.held.subagents or ((only := self.narrowing.only) and not only.opens(server)):
            return False
        if self.blocked or any(row.effect == "deny" and row.covers_call(whole) for row in self.policy.acl):
            return False
        if self.mode != "shadow" and any(it.capability.kind == "tool" for it in self.held.denials.catching(whole)):
            return False
        try:
            return self.mode != "enforced" or self.held.capabilities.opens(server)
        except TooManyEnded:
            return False

    def reaches(self, server: str) -> bool:
        """Whether anything at all on the server could be allowed."""
        if (only := self.narrowing.only) and not only.reaches(server):
            return False
        if self.blocked or self.mode != "enforced":
            return not self.blocked
        granted = (entry.capability for entry in self.held.capabilities.entries if not entry.ended)
        return any(it.kind != "builtin" and it.server in (server, "*") for it in granted)

    def outline(self, server: str) -> object:
        """Differs between two deciders whenever their lists of the server's tools, prompts or resources may."""
        entries = self.held.capabilities.entries if self.mode == "enforced" else ()
        granted = {
            (it.op, bool(entry.ended), bool(it.problem), it.name == "*" and (it.is_bare, *sorted(it.entry)))
            for entry in entries
            if (it := entry.capability).server in (server, "*")
        }
        denials = self.held.denials.entries if self.mode != "shadow" else ()
        denied = {it.op for entry in denials if (it := entry.capability).problem or not it.has_conditions}
        rows = {row.tool for row in self.policy.acl if row.effect == "deny"}
        only = self.narrowing.only and self.narrowing.only.outline(server)
        return only, self.blocked is None, self.mode == "enforced", granted, denied, rows, self.policy.pins.get(server)


def _pre_approved(route: Route, decision: Decision) -> Decision:
    if (row := route.approver_of(decision)) is None:
        return decision
    return replace(decision, asks=False, code="pre_approved", reason=f"pre-approved by ACL row {row}")


def _defaults(call: Call, route: Route) -> dict[str, Any]:
    """For the checked arguments that the call leaves to the server."""
    known = call.tool.defaults if call.tool else {}
    absent = (field.root for field in route.fields if field.root in known and field.root not in call.arguments)
    return {name: known[name] for name in absent}


def _command_line(call: Call) -> "CommandLine":
    from daemon_runtime.policy.shell.commands import CommandLine
    from daemon_runtime.policy.shell.parser import parse_command_line

    command = call.arguments.get("command")
    if call.name == "PowerShell":
        return CommandLine((), (), "rules cannot read PowerShell; use Bash")
    return (
        parse_command_line(command) if isinstance(command, str) else CommandLine((), (), "send `command` as a string")
    )


def _ops_above(call: Call) -> tuple[str, ...]:
    if call.kind == "tool":
        return call.op, f"tool:{call.server}:*", "tool:*"
    return (call.op, "builtin:*") if call.kind == "builtin" else ()
