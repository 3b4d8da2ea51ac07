"""Entries that can never bind, whatever tools the servers have."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from daemon_runtime.admin.lint.problems import Note
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.entries import Entry
from daemon_runtime.policy.fields import as_number


def idle_entries(decider: Decider) -> Iterator[tuple[Entry, Note]]:
    """Of one agent, over all of its live grants and roles."""
    deciders = [decider, *decider.narrowing.all_deciders]
    marks = {mark for it in deciders for entry in it.held.marking.entries for mark in entry.capability.marks}
    siblings: dict[str, list[Capability]] = defaultdict(list)
    permitting = [it for it in decider.held.capabilities.entries if not (it.ended or it.capability.problem)]
    for entry in permitting:
        siblings[entry.capability.op].append(entry.capability)
    for entry in permitting:
        capability = entry.capability
        why = (
            _denied(decider, capability)
            or _unsatisfiable(capability)
            or _outweighed(capability, siblings[capability.op])
        )
        if why := why or _never_after(capability.consent.after if capability.consent else frozenset(), marks):
            yield entry, ("warn", "never_binds", why)
    for entry in decider.held.denials.entries:
        if decider.mode == "shadow":
            yield (
                entry,
                ("warn", "never_binds", "in shadow a deny is only rehearsed; add an ACL row, or enforce the agent"),
            )
        elif why := _never_after(entry.capability.after, marks) or _unsatisfiable(entry.capability):
            yield entry, ("warn", "never_binds", why)


def _denied(decider: Decider, capability: Capability) -> str | None:
    assert capability.kind is not None
    if not decider.held.denials.entries:
        return None
    denials = decider.held.denials.catching(Call(capability.server, capability.name, {}, kind=capability.kind))
    whole = next((it for it in denials if not it.capability.has_conditions), None)
    return f"every call of it is denied by {whole}; remove one of the two" if whole else None


def _unsatisfiable(capability: Capability) -> str | None:
    if capability.rules is not None and not capability.rules.rules:
        return "`rules` is empty, so it speaks of no command; list some, or remove the entry"
    stated = capability.entry.get("param_constraints") or {}
    for check in capability.constraints.checks:
        field = check.key.partition("_")[2]
        if check.kind == "allowed" and stated[check.key] == []:
            return f"`{check.key}` is empty, so no call meets it; list a value"
        low, high = as_number(stated[check.key]), as_number(stated.get(f"max_{field}"))
        if check.kind == "min" and low is not None and high is not None and low > high:
            return f"`{check.key}` is above `max_{field}`, so no call meets both; correct one"
        if check.test and stated.get(f"forbidden_{field}") is True and field not in capability.constraints.optional:
            return f"`{check.key}` needs the argument that `forbidden_{field}` forbids; remove one"
    return None


def _outweighed(capability: Capability, siblings: Sequence[Capability]) -> str | None:
    others = [it for it in siblings if it is not capability and it.has_conditions and not it.asks]
    if capability.is_bare and others:
        return "an entry without conditions lifts no cap of the entry beside it; remove one of the two"
    fields = _constrained(capability)
    if (
        fields
        and not capability.asks
        and any(it.rules is None and fields.isdisjoint(_constrained(it)) for it in others)
    ):
        return (
            "one satisfied entry suffices, so a call that meets another entry for this op is not held to"
            f" `{capability.constraints.checks[0].key}`; to require both, put them in one entry"
        )
    return None


def _constrained(capability: Capability) -> set[str]:
    return {field.root for check in capability.constraints.checks for field in check.all_fields}


def _never_after(after: frozenset[str], marks: set[str]) -> str | None:
    if missing := after - marks:
        return f"`after` waits for the mark `{min(missing)}`, which no entry sets; add it to an entry's `marks`"
    return None
