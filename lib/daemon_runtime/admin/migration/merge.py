"""Adds wanted capabilities to an agent's grants without lifting any term that they have. Pure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import Any

from msgspec.structs import replace

from daemon_runtime.admin.migration.commands import is_covered
from daemon_runtime.admin.migration.tool_lists import GrantEntry
from daemon_runtime.base.spelling import loose
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.capability import Capability, parse_capability
from daemon_runtime.policy.entries import Entry
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.holdings import Holdings
from daemon_runtime.policy.role import Role
from daemon_runtime.policy.routes import make_route
from daemon_runtime.policy.subject import Identity, SubjectPolicy

_CONSTRAINTS = "param_constraints"


def one_per_op(entries: Iterable[GrantEntry]) -> list[GrantEntry]:
    """Rules and lists of values add up, and a tool that is listed without any has none."""
    by_op: dict[str, GrantEntry] = {}
    for entry in entries:
        known = by_op.setdefault(entry["op"], dict(entry))
        if "rules" in known and "rules" in entry:
            known["rules"] = list(dict.fromkeys([*known["rules"], *entry["rules"]]))
        else:
            known.pop("rules", None)
        if _CONSTRAINTS in known and _CONSTRAINTS in entry:
            lists = known[_CONSTRAINTS].items()
            known[_CONSTRAINTS] = {key: list(dict.fromkeys([*its, *entry[_CONSTRAINTS][key]])) for key, its in lists}
        else:
            known.pop(_CONSTRAINTS, None)
    return list(by_op.values())


def holdings_of(editable: Sequence[AgentGrant], others: Sequence[AgentGrant], roles: Mapping[str, Role]) -> Holdings:
    """The editable grants count as live, and the others as ended. An entry counts even once it has expired."""
    live = [AgentGrant(it.grant_id, "agent", permissions=it.permissions, roles=it.roles) for it in editable]
    ended = [it if it.status != "active" else replace(it, expires_at=0.0) for it in others]
    return Holdings(SubjectPolicy(identity=Identity(subject="agent"), grants=[*live, *ended], roles=roles), 0.0)


class GrantMerge:
    """Works out each grant's new capabilities, and notes for the operator on what was left alone.

    With `tighten`, a wildcard gives way to the wanted entries that it covers, and they take over its terms.
    With `narrow`, an entry that is there already takes on wanted constraints for arguments that it leaves free.

    Even a constraint can lift a term: it replaces an inherited one, and frees its entry from a sibling's cap.
    """

    def __init__(
        self, grants: Sequence[AgentGrant], held: Holdings, wanted: Sequence[GrantEntry], *, tighten: bool, narrow: bool
    ) -> None:
        """`grants` may be changed. `held` has all of the agent's entries, with those of roles and of ended grants."""
        self.notes: list[str] = []
        self._grants, self._held = grants, held
        self._tighten, self._narrow = tighten, tighten or narrow
        self._amended: dict[Capability, GrantEntry] = {}
        self._added: dict[str, list[GrantEntry]] = {grant.grant_id: [] for grant in grants}
        capabilities = [parse_capability(entry) for entry in wanted]
        self._wanted_ops = {it.op for it in capabilities}
        self._spellings = {loose(op): op for op in self._wanted_ops}
        self._dropped_ops = self._wildcards_to_drop(capabilities) if tighten else set()
        for capability in capabilities:
            self._add(capability)

    def entries(self) -> Iterator[list[Mapping[str, Any]]]:
        """The capabilities of each grant in turn."""
        for grant in self._grants:
            kept = [it for it in grant.capabilities if it.op not in self._dropped_ops]
            yield [*(self._amended.get(it, it.entry) for it in kept), *self._added[grant.grant_id]]

    def add_asking(self, entry: GrantEntry) -> None:
        """It goes beside the others, whose calls then ask too. But its `consent` would replace an inherited one."""
        wanted = parse_capability(entry)
        assert wanted.kind
        speaking = self._held.capabilities.catching(Call(wanted.server, wanted.name, {}, kind=wanted.kind))
        if any(it.capability.entry == entry for it in speaking):
            return
        above = (it for it in speaking if it.capability.op != wanted.op and it.capability.asks)
        if other := next((it for it in (*above, *(it for it in speaking if it.ended))), None):
            self.notes.append(f"{wanted.op} is to ask, and {other} has terms of its own; add the consent by hand")
        else:
            self._added[self._grants[0].grant_id].append(entry)

    def _wildcards_to_drop(self, wanted: list[Capability]) -> set[str]:
        """The wildcards over the servers of the wanted entries, where dropping them lifts no term."""
        wildcards = [it for it in self._held.capabilities.entries if _is_tool_wildcard(it.capability)]
        servers = {(it.kind, it.server) for it in wanted}
        if any(it.kind != "builtin" for it in wanted):
            servers.add(("tool", "*"))
        all_ops = {it.capability.op for it in wildcards}
        dropped = {it.capability.op for it in wildcards if (it.capability.kind, it.capability.server) in servers}
        dropped -= self._wanted_ops
        for wildcard in wildcards:
            if (op := wildcard.capability.op) in dropped and (cause := self._cause_to_keep(wildcard)):
                self.notes.append(f"{op} is not tightened, since {cause}; edit it by hand")
                dropped.remove(op)
        if "tool:*" in self._wanted_ops | (all_ops - dropped):
            # Without its own wildcard, a server would fall to the terms of `tool:*`.
            dropped = {op for op in dropped if not op.startswith("tool:")}
        if any(it.kind == "tool" and it.is_bare and it.op in dropped for it in _capabilities(wildcards)):
            self.notes.append("a wildcard also opened resources and prompts; `grantgate migrate learn` finds those")
        return dropped

    def _cause_to_keep(self, entry: Entry) -> str:
        wildcard = entry.capability
        if entry.role or entry.ended:
            return f"{entry.source} has it"
        if wildcard.problem:
            return "it is malformed"
        if wildcard.limits:
            return "its tools share its limits"
        for other in self._held.capabilities.entries:
            it = other.capability
            if it.kind == wildcard.kind and it.op != wildcard.op and wildcard.server in ("*", it.server):
                if other.ended or self._spellings.get(loose(it.op), it.op) != it.op:
                    return f"a new entry would change what {other} restricts"
                if not wildcard.is_bare or wildcard.marks:
                    return f"{it.op} inherits its terms"
        return ""

    def _add(self, wanted: Capability) -> None:
        assert wanted.kind
        call = Call(wanted.server, wanted.name, {}, kind=wanted.kind)
        if denial := next((it for it in self._held.denials.catching(call) if not it.capability.has_conditions), None):
            self.notes.append(f"{wanted.op} is not added, since it is denied by {denial}")
            return
        route = make_route(None, (), self._held.capabilities.readings(call), None, None, ())
        covering = route.entries if route.readings[0].levels else ()
        # Entries of ended grants, or with another spelling of the name. They only restrict.
        first_reading = {it for level in route.readings[0].levels for it in level}
        restricting = [it for it in route.all_entries if it not in first_reading and not _is_other_shell(it, wanted)]
        if restricting:
            wanted = parse_capability({key: it for key, it in wanted.entry.items() if key != _CONSTRAINTS})
        if not covering:
            if ended := next((it for it in restricting if it.ended), None):
                remedy = f"restore that grant, or run `grantgate grant delete {ended.grant_id}`"
                self.notes.append(f"{wanted.op} is not added, since it ended with {ended}; {remedy}")
            else:
                self._added[self._grants[0].grant_id].append(dict(wanted.entry))
            return
        held = covering[0].capability
        if held.op in self._dropped_ops:
            for wildcard in covering:
                self._replace(wildcard, wanted, is_alone=len(covering) == 1)
        elif held.op != wanted.op:
            is_too_wide = _is_tool_wildcard(held) and held.kind == wanted.kind and held.op not in self._wanted_ops
            if is_too_wide and not self._tighten:
                self.notes.append(f"{held.op} covers more than is needed; --tighten replaces it")
        elif capped := [it for it in restricting if it.capability.op == held.op and it.capability.constraints.checks]:
            self._add_beside([*covering, *capped], wanted)
        elif len(covering) == 1 and not (held.problem or covering[0].role or held.expires_at < inf):
            self._amend(held, wanted, _capabilities(route.all_entries))
        else:
            self._add_beside(covering, wanted)

    def _replace(self, entry: Entry, wanted: Capability, *, is_alone: bool) -> None:
        """The new entry goes into the wildcard's own grant, so that it ends when that grant does."""
        wildcard = entry.capability
        terms = {key: it for key, it in wildcard.entry.items() if wildcard.kind == wanted.kind or key == "expires_at"}
        new = {**terms, "op": wanted.op}
        self._added[entry.grant_id].append(_narrowed(new, wanted, [wildcard]) if is_alone else new)

    def _amend(self, held: Capability, wanted: Capability, binding: Sequence[Capability]) -> None:
        entry = dict(held.entry)
        if held.rules is None:
            if wanted.has_conditions and not self._narrow:
                self.notes.append(f"{held.op} allows more than is needed; --tighten narrows it")
        elif wanted.rules is None:
            self.notes.append(f"{held.op} keeps its rules, though it is listed without any")
        else:
            entry["rules"] = [*entry["rules"], *_missing_rules(wanted, [held])]
        self._amended[held] = _narrowed(entry, wanted, binding) if self._narrow else entry

    def _add_beside(self, siblings: Sequence[Entry], wanted: Capability) -> None:
        """For an op with several entries, or with one that is a role's, temporary or malformed."""
        held = _capabilities(siblings)
        is_open = all(not (it.problem or it.constraints.checks) and it.expires_at == inf for it in held)
        # A command that a sibling asks about or counts keeps those terms, whichever entry permits it.
        plain = [it for it in siblings if it.capability.rules and not (it.capability.asks or it.capability.limits)]
        if is_open and plain and wanted.rules is not None:
            missing = _missing_rules(wanted, held)
            if own := next((it.capability for it in plain if not it.role), None):
                self._amended[own] = {**own.entry, "rules": [*own.entry["rules"], *missing]}
            elif missing:
                self._added[plain[0].grant_id].append({"op": wanted.op, "rules": missing})
        elif len(held) > 1 or held[0].problem or held[0].expires_at < inf:
            cause = "has several entries" if len(held) > 1 else "is malformed" if held[0].problem else "is temporary"
            self.notes.append(f"{wanted.op} {cause}, and is left as it is")
        elif wanted.has_conditions:
            self.notes.append(f"{wanted.op} comes from {siblings[0].source}, and is left as it is")


def _capabilities(entries: Iterable[Entry]) -> list[Capability]:
    return [entry.capability for entry in entries]


def _is_tool_wildcard(capability: Capability) -> bool:
    return capability.kind in ("tool", "builtin") and "*" in capability.name


def _is_other_shell(entry: Entry, wanted: Capability) -> bool:
    """The terms of Bash also bind Monitor, whatever Monitor's own entry says."""
    return entry.capability.op == "builtin:Bash" != wanted.op


def _missing_rules(wanted: Capability, held: Sequence[Capability]) -> list[str]:
    sets = [it.rules for it in held if it.rules is not None]
    return [rule.text for rule in (wanted.rules.rules if wanted.rules else ()) if not is_covered(rule, sets)]


def _narrowed(entry: GrantEntry, wanted: Capability, binding: Sequence[Capability]) -> GrantEntry:
    """`entry` with those of the wanted terms that concern arguments which the `binding` entries leave free."""
    constrained = {field.name for it in binding for check in it.constraints.checks for field in check.all_fields}
    keys = [it.key for it in wanted.constraints.checks if constrained.isdisjoint(field.name for field in it.all_fields)]
    # Empty constraints say that the inherited ones are dropped.
    if keys and entry.get(_CONSTRAINTS) != {}:
        new = {key: wanted.entry[_CONSTRAINTS][key] for key in keys}
        entry = entry | {_CONSTRAINTS: {**new, **(entry.get(_CONSTRAINTS) or {})}}
    if wanted.rules is not None and "rules" not in entry and sum(it.op == wanted.op for it in binding) <= 1:
        entry = entry | {"rules": list(wanted.rules.texts)}
    return entry
