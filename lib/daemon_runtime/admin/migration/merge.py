"""Adds wanted capabilities to an agent's grants without lifting any term that they have. Pure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from daemon_runtime.admin.migration.commands import is_covered
from daemon_runtime.admin.migration.tool_lists import GrantEntry
from daemon_runtime.admin.migration.verdicts import decider_over
from daemon_runtime.policy.capability import Capability, parse_capability
from daemon_runtime.policy.grant import AgentGrant

_CONSTRAINTS = "param_constraints"
_TOOLS = ("tool", "builtin")


def one_per_op(entries: Iterable[GrantEntry]) -> list[GrantEntry]:
    """Rules add up, and a shell listed without any has none."""
    by_op: dict[str, GrantEntry] = {}
    for entry in entries:
        known = by_op.setdefault(entry["op"], dict(entry))
        if "rules" in known and "rules" in entry:
            known["rules"] = list(dict.fromkeys([*known["rules"], *entry["rules"]]))
        else:
            known.pop("rules", None)
    return list(by_op.values())


class GrantMerge:
    """Works out each grant's new capabilities, and notes for the operator on what was left alone.

    With `tighten`, a wildcard gives way to the wanted entries that it covers, and they take over its terms.
    With `narrow`, an entry that is there already takes on wanted constraints for arguments that it leaves free.
    """

    def __init__(
        self, grants: Sequence[AgentGrant], wanted: Sequence[GrantEntry], *, tighten: bool, narrow: bool
    ) -> None:
        self.notes: list[str] = []
        self._grants = grants
        self._tighten, self._narrow = tighten, tighten or narrow
        self._decider = decider_over(list(grants), "agent")
        self._amended: dict[str, GrantEntry] = {}
        self._added: list[list[GrantEntry]] = [[] for _ in grants]
        capabilities = [parse_capability(entry) for entry in wanted]
        self._wanted_ops = {it.op for it in capabilities}
        self._dropped_ops = self._wildcards_to_drop(capabilities) if tighten else set()
        for capability in capabilities:
            self._add(capability)

    def entries(self) -> Iterator[list[Mapping[str, Any]]]:
        """The capabilities of each grant in turn."""
        for grant, added in zip(self._grants, self._added, strict=True):
            kept = [it for it in grant.capabilities if it.op not in self._dropped_ops]
            yield [*(self._amended.get(it.op, it.entry) for it in kept), *added]

    def _wildcards_to_drop(self, wanted: list[Capability]) -> set[str]:
        """The wildcards over the servers of the wanted entries, where dropping them lifts no term."""
        wildcards = [it for grant in self._grants for it in grant.capabilities if it.kind in _TOOLS and "*" in it.name]
        servers = {(it.kind, it.server) for it in wanted}
        if any(it.kind != "builtin" for it in wanted):
            servers.add(("tool", "*"))
        dropped = {it.op for it in wildcards if (it.kind, it.server) in servers} - self._wanted_ops
        for wildcard in wildcards:
            if wildcard.op in dropped and (wildcard.limits or wildcard.problem):
                cause = "it is malformed" if wildcard.problem else "its tools share its limits"
                self.notes.append(f"{wildcard.op} is not tightened, since {cause}; edit it by hand")
                dropped.remove(wildcard.op)
        remaining = self._wanted_ops | ({it.op for it in wildcards} - dropped)
        if "tool:*" in remaining:
            # Without its own wildcard, a server would fall to the terms of `tool:*`.
            dropped = {op for op in dropped if not op.startswith("tool:")}
        if any(it.kind == "tool" and it.is_bare and it.op in dropped for it in wildcards):
            self.notes.append("a wildcard also opened resources and prompts; `grantgate migrate learn` finds those")
        return dropped

    def _add(self, wanted: Capability) -> None:
        assert wanted.kind
        covering = [it.capability for it in self._decider.route(wanted.kind, wanted.server, wanted.name).entries]
        if not covering:
            self._added[0].append(dict(wanted.entry))
            return
        held = covering[0]
        if held.op in self._dropped_ops:
            for wildcard in covering:
                self._replace(wildcard, wanted)
        elif held.op != wanted.op:
            is_tool_wildcard = held.kind in _TOOLS and held.kind == wanted.kind
            if is_tool_wildcard and not self._tighten and held.op not in self._wanted_ops:
                self.notes.append(f"{held.op} covers more than is needed; --tighten replaces it")
        elif len(covering) > 1 or held.problem:
            cause = "has several entries" if len(covering) > 1 else "is malformed"
            self.notes.append(f"{wanted.op} {cause}, and is left as it is")
        else:
            self._amend(held, wanted)

    def _replace(self, wildcard: Capability, wanted: Capability) -> None:
        """The new entry goes into the wildcard's own grant, so that it ends when that grant does."""
        terms = wildcard.entry if wildcard.kind == wanted.kind else {}
        for grant, added in zip(self._grants, self._added, strict=True):
            if any(it is wildcard for it in grant.capabilities):
                added.append(_narrowed({**terms, "op": wanted.op}, wildcard, wanted))

    def _amend(self, held: Capability, wanted: Capability) -> None:
        entry = dict(held.entry)
        if held.rules is None:
            if (wanted.rules is not None or wanted.constraints.checks) and not self._narrow:
                self.notes.append(f"{held.op} allows more than is needed; --tighten narrows it")
        elif wanted.rules is None:
            self.notes.append(f"{held.op} keeps its rules, though it is listed without any")
        else:
            missing = [
                it for it in wanted.rules.texts if it not in held.rules.texts and not is_covered(it, held.rules.texts)
            ]
            entry["rules"] = [*entry["rules"], *missing]
        self._amended[held.op] = _narrowed(entry, held, wanted) if self._narrow else entry


def _narrowed(entry: GrantEntry, held: Capability, wanted: Capability) -> GrantEntry:
    """`entry` with those of the wanted terms that concern arguments which `held` leaves free."""
    constrained = {field.name for check in held.constraints.checks for field in check.fields}
    keys = [it.key for it in wanted.constraints.checks if constrained.isdisjoint(field.name for field in it.fields)]
    if new := {key: wanted.entry[_CONSTRAINTS][key] for key in keys}:
        entry = entry | {_CONSTRAINTS: {**new, **(entry.get(_CONSTRAINTS) or {})}}
    if wanted.rules is not None and held.rules is None:
        entry = entry | {"rules": list(wanted.rules.texts)}
    return entry
