"""Adds wanted capabilities to an agent's grants without lifting any term that they have. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from daemon_runtime.admin.migration.commands import is_covered
from daemon_runtime.admin.migration.tool_lists import Entry
from daemon_runtime.admin.migration.verdicts import decider_over
from daemon_runtime.policy.capability import Capability, parse_capability
from daemon_runtime.policy.grant import AgentGrant

_CONSTRAINTS = "param_constraints"
_TOOLS = ("tool", "builtin")


def combined(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each op. Rules add up, and a shell listed without any has none."""
    by_op: dict[str, Entry] = {}
    for entry in entries:
        known = by_op.setdefault(entry["op"], dict(entry))
        if "rules" in known and "rules" in entry:
            known["rules"] = list(dict.fromkeys([*known["rules"], *entry["rules"]]))
        else:
            known.pop("rules", None)
    return list(by_op.values())


class Merge:
    """`entries` ends up with each grant's capabilities, in the order of `grants`. New ones go to the first.

    With `tighten`, a wildcard gives way to the wanted entries that it covers, and they take over its terms.
    With `narrow`, an entry that is there already takes on wanted constraints for arguments that it leaves free.
    """

    def __init__(self, grants: Sequence[AgentGrant], wanted: Sequence[Entry], *, tighten: bool, narrow: bool) -> None:
        self.notes: list[str] = []
        self._tighten, self._narrow = tighten, narrow
        self._decider = decider_over(list(grants), "agent")
        self._homes = {id(it): index for index, grant in enumerate(grants) for it in grant.capabilities}
        self._slots: list[dict[int, Mapping[str, Any]]] = [
            {id(it): it.entry for it in grant.capabilities} for grant in grants
        ]
        self._added: list[list[Entry]] = [[] for _ in grants]
        capabilities = [parse_capability(entry) for entry in wanted]
        self._listed = {it.op for it in capabilities}
        held = [it for grant in grants for it in grant.capabilities if it.kind and "*" in it.name]
        self._leaving = self._wildcards_to_drop(held, capabilities) if tighten else set()
        for capability in capabilities:
            self._add(capability)
        for capability in held:
            if capability.op in self._leaving:
                del self._slots[self._homes[id(capability)]][id(capability)]
        self.entries = [[*slots.values(), *added] for slots, added in zip(self._slots, self._added, strict=True)]
        self.notes = list(dict.fromkeys(self.notes))

    def _wildcards_to_drop(self, held: list[Capability], wanted: list[Capability]) -> set[str]:
        servers = {(it.kind, it.server) for it in wanted}
        wildcards = [it for it in held if it.kind in _TOOLS and it.op not in self._listed]
        leaving = {it.op for it in wildcards if (it.kind, it.server) in servers}
        if any(kind != "builtin" for kind, _ in servers):
            leaving |= {it.op for it in wildcards if it.op == "tool:*"}
        for capability in wildcards:
            if capability.op in leaving and (capability.limits or capability.problem):
                cause = "it is malformed" if capability.problem else "its tools share its limits"
                self.notes.append(f"{capability.op} is not tightened, since {cause}; edit it by hand")
                leaving.remove(capability.op)
        # Without its own wildcard, a server would fall to the terms of `tool:*`.
        if "tool:*" in self._listed or any(it.op == "tool:*" and it.op not in leaving for it in held):
            leaving = {op for op in leaving if not op.startswith("tool:")}
        if any(it.kind == "tool" and it.is_bare and it.op in leaving for it in held):
            self.notes.append("a wildcard also opened resources and prompts; `grantgate migrate learn` finds those")
        return leaving

    def _add(self, wanted: Capability) -> None:
        assert wanted.kind
        covering = [it.capability for it in self._decider.route(wanted.kind, wanted.server, wanted.name).entries]
        if not covering:
            self._added[0].append(dict(wanted.entry))
        elif covering[0].op in self._leaving:
            for wildcard in covering:
                inherited = {**wildcard.entry, "op": wanted.op} if wildcard.kind == wanted.kind else {"op": wanted.op}
                self._added[self._homes[id(wildcard)]].append(_narrowed(inherited, wildcard, wanted))
        elif covering[0].op != wanted.op:
            if not self._tighten and wanted.kind == covering[0].kind in _TOOLS and covering[0].op not in self._listed:
                self.notes.append(f"{covering[0].op} covers more than is needed; --tighten replaces it")
        elif len(covering) == 1 and not covering[0].problem:
            self._amend(covering[0], wanted)
        else:
            cause = "has several entries" if len(covering) > 1 else "is malformed"
            self.notes.append(f"{wanted.op} {cause}, and is left as it is")

    def _amend(self, held: Capability, wanted: Capability) -> None:
        entry = dict(held.entry)
        if held.rules is not None and wanted.rules is None:
            self.notes.append(f"{held.op} keeps its rules, though it is listed without any")
        elif held.rules is not None:
            missing = [it for it in wanted.rules or () if it not in held.rules and not is_covered(it, held.rules)]
            entry["rules"] = [*entry["rules"], *missing]
        elif (wanted.rules is not None or wanted.constraints.checks) and not (self._tighten or self._narrow):
            self.notes.append(f"{held.op} allows more than is needed; --tighten narrows it")
        if self._tighten or self._narrow:
            entry = _narrowed(entry, held, wanted)
        self._slots[self._homes[id(held)]][id(held)] = entry


def _narrowed(entry: Entry, held: Capability, wanted: Capability) -> Entry:
    """`entry` with those of the wanted terms that concern arguments which `held` leaves free."""
    bound = {field.name for check in held.constraints.checks for field in check.fields}
    new = {
        check.key: wanted.entry[_CONSTRAINTS][check.key]
        for check in wanted.constraints.checks
        if bound.isdisjoint(field.name for field in check.fields)
    }
    constraints = {_CONSTRAINTS: {**new, **(entry.get(_CONSTRAINTS) or {})}} if new else {}
    rules = {"rules": list(wanted.rules)} if wanted.rules is not None and held.rules is None else {}
    return entry | constraints | rules
