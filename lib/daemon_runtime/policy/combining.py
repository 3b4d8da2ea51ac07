"""Weighs one call against the entries that speak of it: whether they permit it, and on which terms.

- The most specific level permits, and one satisfied entry suffices. An entry without conditions masks no sibling's cap.
- An entry inherits the terms of the levels above it, less those that it replaces or drops.
- The consent and limits of an entry apply unless the call falls clearly outside its conditions.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from daemon_runtime.base.redaction import redact_text, shorten
from daemon_runtime.policy.builtins import ARGUMENTS
from daemon_runtime.policy.calls import Call, ResolvePath, ToolInfo
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.consent import Approval, Consent
from daemon_runtime.policy.constraints import Constraints
from daemon_runtime.policy.entries import Entry, Levels
from daemon_runtime.policy.fields import Field, Unmet
from daemon_runtime.policy.limits import ONE_CALL, Limit
from daemon_runtime.policy.marks import after_marks

if TYPE_CHECKING:
    from daemon_runtime.policy.shell.commands import Command, CommandLine

_UNLISTED = ToolInfo()
# The entries on the way up from the most specific level.
Heirs = tuple[Capability, ...]


class Unsatisfied(Struct, frozen=True):
    entry: Entry
    reason: str


class Weighing:
    """`asking` and `costs` gather the terms of every reading that is weighed."""

    def __init__(
        self, call: Call, arguments: dict[str, Any], line: "CommandLine | None", resolve: ResolvePath,
        trace: list[str] | None = None,
    ) -> None:  # fmt: skip
        """`arguments` are the call's, with defaults. `trace` is given a line for each term that applies."""
        self._call, self._arguments, self._line, self._resolve, self._trace = call, arguments, line, resolve, trace
        self._tool = call.tool or _UNLISTED
        self._commands: Sequence[Command | None] = (line.judged() if line else ()) or [None]
        self.asking: dict[Entry, Approval] = {}
        self.approvals: list[Approval] = []
        """Of every `consent` that applies, asking or not: a limit that asks has the same approvers."""
        self.costs: dict[Limit, int] = {}

    def denies(self, denial: Capability) -> bool:
        """A deny matches unless the call clearly falls outside it."""
        return bool(denial.problem) or (self._has(denial.after) and self.speaks_of(denial))

    def speaks_of(self, capability: Capability) -> bool:
        return any(self._applies(capability, capability.constraints, command) for command in self._commands)

    def _has(self, marks: frozenset[str]) -> bool:
        return marks.issubset(self._call.marks or ())

    def weigh(self, levels: Levels, *, has_terms: bool) -> Entry | Unsatisfied:
        """The entry that permits the call, or why none does. Raises Unmet for a cost that cannot be counted."""
        for command in self._commands:
            if type(found := self._permit(levels, command, ())) is Unsatisfied:
                return found
        if has_terms:
            counts: dict[Limit, int] = {}
            for command in self._commands:
                applying: dict[Limit, Entry] = {}
                self._gather(levels, command, (), applying, consent=True, limits=True)
                for limit, entry in applying.items():
                    # A limit on some commands counts each of them, and any other the call.
                    counts[limit] = counts.get(limit, 0) + 1 if entry.capability.rules and not limit.fields else 1
                    self.costs[limit] = max(self.costs.get(limit, 0), counts[limit] * self._cost(limit, entry))
        return found

    def _permit(self, levels: Levels, command: "Command | None", heirs: Heirs) -> Entry | Unsatisfied:
        level = levels[0]
        unsatisfied = bare = None
        for entry in level:
            if entry.capability.problem:
                return Unsatisfied(entry, f"the grant's entry is malformed: {entry.capability.problem}")
        for entry in level:
            if (found := self._satisfy(entry, levels, command, heirs)) is not None:
                unsatisfied = unsatisfied or found
            elif entry.capability.has_conditions or len(level) == 1:
                return self._traced(entry, heirs)
            else:
                bare = bare or entry
        if bare is None:
            assert unsatisfied is not None
            return unsatisfied
        for entry in level:
            if self._is_cap(entry.capability, command, heirs) and (
                found := self._satisfy(entry, levels, command, heirs)
            ):
                return found
        return self._traced(bare, heirs)

    def _satisfy(self, entry: Entry, levels: Levels, command: "Command | None", heirs: Heirs) -> Unsatisfied | None:
        capability = entry.capability
        if failure := self._failure(capability, self._inherited(capability, heirs), command):
            return Unsatisfied(entry, f"{failure} (inherited from `{capability.op}`)" if heirs else failure)
        if len(levels) > 1 and type(found := self._permit(levels[1:], command, (*heirs, capability))) is Unsatisfied:
            return found
        return None

    def _failure(self, capability: Capability, constraints: Constraints, command: "Command | None") -> str | None:
        rules = capability.rules
        if rules is not None and command is not None and not command.is_free:
            if self._line and self._line.unknown:
                return self._line.unknown
            if not rules.permits(command):
                return f"no rule permits `{shorten(redact_text(command.text), 80)}`; use {rules}"
        return (
            constraints.failure(self._arguments, self._tool.properties, self._resolve) if constraints.checks else None
        )

    def _is_cap(self, capability: Capability, command: "Command | None", heirs: Heirs) -> bool:
        """The conditions of an entry that asks say when to ask. But to go over its maximum is no way to avoid that."""
        if not capability.asks:
            return capability.has_conditions
        constraints = self._inherited(capability, heirs)
        maxima, others = ([it for it in constraints.checks if (it.kind == "max") is wanted] for wanted in (True, False))
        is_over = self._failure(capability, constraints.keeping(maxima), None) is not None
        return is_over and self._applies(capability, constraints.keeping(others), command)

    def _inherited(self, capability: Capability, heirs: Heirs) -> Constraints:
        """What is left of its constraints for the entries below it."""
        constraints = capability.constraints
        if not (heirs and constraints.checks):
            return constraints
        replaced, optional = set[str](), set[str]()
        for heir in heirs:
            if heir.drops_constraints:
                return Constraints()
            replaced |= heir.constraints.keys
            optional |= heir.constraints.optional
        kept = [it for it in constraints.checks if it.key not in replaced and not self._lacks(it.all_fields)]
        return constraints.keeping(kept, optional) if optional or len(kept) < len(constraints.checks) else constraints

    def _lacks(self, fields: Sequence[Field]) -> bool:
        """Whether the tool has none of these arguments, and the call does not send them all the same."""
        known = ARGUMENTS.get(self._call.name) if self._call.kind == "builtin" else None
        for field in fields:
            is_lacking = (
                self._tool.lacks(field.root) and self._tool.lacks(field.name)
                if known is None
                else field.root not in known
            )
            if not is_lacking or field.may_occur(self._arguments):
                return False
        return bool(fields)

    def _applies(self, capability: Capability, constraints: Constraints, command: "Command | None") -> bool:
        if capability.rules is not None and (command is None or not capability.rules.catching(command)):
            return False
        return not constraints.excludes(self._arguments, self._tool.properties, self._resolve)

    def _gather(
        self, levels: Levels, command: "Command | None", heirs: Heirs, applying: dict[Limit, Entry], *,
        consent: bool, limits: bool,
    ) -> None:  # fmt: skip
        for entry in levels[0]:
            capability = entry.capability
            if len(levels) == 1 and not (capability.asks or capability.limits):
                continue
            if not self._applies(capability, self._inherited(capability, heirs), command):
                continue
            if consent and capability.consent and capability.asks:
                self._consider(entry, capability.consent)
            for limit in capability.limits if limits else ():
                if not (heirs and self._lacks(limit.fields)):
                    applying[limit] = entry
            if len(levels) > 1:
                self._gather(
                    levels[1:], command, (*heirs, capability), applying,
                    consent=consent and capability.consent is None, limits=limits and not capability.drops_limits,
                )  # fmt: skip

    def _consider(self, entry: Entry, consent: Consent) -> None:
        self.approvals.append(Approval.of(consent))
        reads = self._tool.read_only or self._call.kind in ("resource", "prompt")
        if (consent.when == "mutating" and reads) or not self._has(consent.after):
            return
        why = f"{entry} asks for consent"
        if consent.after:
            why += f" {after_marks(consent.after, self._call)}"
        if unless := consent.unless:
            # A server may read an argument that it does not declare, so that must meet them too.
            failures = (unless.failure(self._arguments, it, self._resolve) for it in (self._tool.properties, None))
            if (failure := next(filter(None, failures), None)) is None:
                return
            why += f", since {failure.partition('; ')[0]}"
        self.asking[entry] = Approval.of(consent, why)
        self._note("consent" + (f": {consent.when}" if consent == Consent(consent.when) else ""), entry)

    def _cost(self, limit: Limit, entry: Entry) -> int:
        self._note(f"the limit of {limit}", entry)
        if not limit.fields:
            return ONE_CALL
        try:
            return limit.cost(self._arguments, self._tool.properties, entry.capability.constraints.optional)
        except Unmet as unmet:
            raise Unmet(f"{unmet}, for the limit of {limit}") from None

    def _traced(self, entry: Entry, heirs: Heirs) -> Entry:
        if self._trace is not None:
            if not heirs and not entry.ended:
                self._note("permitted", entry)
            for check in self._inherited(entry.capability, heirs).checks:
                self._note(f"`{check.key}`", entry)
        return entry

    def _note(self, term: str, entry: Entry) -> None:
        if self._trace is not None and (text := f"{term}, by {entry}") not in self._trace:
            self._trace.append(text)
