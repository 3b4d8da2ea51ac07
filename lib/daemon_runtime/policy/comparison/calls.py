"""Compares two deciders call by call. Tools that no entry names are all alike, so one stands for them."""

from collections.abc import Iterable, Iterator, Sequence

from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.calls import BUILTIN, Kind
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.comparison.conditions import Scope
from daemon_runtime.policy.comparison.differences import Difference, may_widen, widens
from daemon_runtime.policy.comparison.permission import newly_permitted
from daemon_runtime.policy.comparison.terms import shed_terms
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.entries import Entry, Levels
from daemon_runtime.policy.routes import Route

_UNNAMED = "unnamed 7c1f0b5e"
_LISTED: tuple[Kind, ...] = ("resource", "prompt")

# What a difference is about, and the kind, server and name of a call that shows it.
_Probe = tuple[str, Kind, str, str]


def lifted_denies(before: Decider, after: Decider) -> Iterator[Difference]:
    kept = [entry.capability for entry in after.held.denials.entries]
    for old in (entry.capability for entry in before.held.denials.entries):
        above = [new for new in kept if new.op == old.op or _is_wildcard_above(new, old)]
        marks = frozenset() if old.problem else old.after
        for part in _scope_of_deny(old).parts():
            if not any(new.problem or (new.after <= marks and Scope.of(new).holds(part)) for new in above):
                is_reworded = any(
                    new.rules is None or part.rules is None or part.rules <= set(new.rules.texts) for new in above
                )
                text = "covers fewer calls" if is_reworded else "is gone"
                yield (may_widen if is_reworded else widens)(f"the deny of {old.op}{part} {text}")


def _scope_of_deny(denial: Capability) -> Scope:
    return Scope() if denial.problem else Scope.of(denial)


def _is_wildcard_above(wide: Capability, narrow: Capability) -> bool:
    return wide.kind == narrow.kind and wide.name == "*" and wide.server in ("*", narrow.server)


def looser_calls(before: Decider, after: Decider, *, marks_only: bool) -> Iterator[Difference]:
    if marks_only and not before.held.marking.entries:
        return
    entries = [entry for decider in (before, after) for entry in decider.held.capabilities.entries]

    def differences(probes: Iterable[_Probe]) -> Iterator[Difference]:
        for about, kind, server, name in dict.fromkeys(probes):
            old, new = before.route(kind, server, name), after.route(kind, server, name)
            if not marks_only:
                yield from (it.about(about) for it in _looser_route(old, new))
            if marks_only or not _is_closed(new):
                yield from (it.about(about) for it in _lost_marks(old, new))

    yield from list(differences(_named(entries))) or differences(_implied(entries))
    if not marks_only:
        yield from _overlapping_globs(before, after)


def probe_for(capability: Capability) -> _Probe:
    """A call that only this op, and the wildcards above it, speak of."""
    assert capability.kind
    server, name = (_UNNAMED if it == "*" else it for it in (capability.server, capability.name))
    return capability.op, capability.kind, server, name


def _named(entries: Sequence[Entry]) -> Iterator[_Probe]:
    return (probe_for(entry.capability) for entry in entries)


def _implied(entries: Sequence[Entry]) -> Iterator[_Probe]:
    """What a wildcard gives besides, and which is worth saying only where nothing else is said."""
    for op, kind, server, name in _named(entries):
        if name == _UNNAMED and kind == "builtin":
            yield from ((f"builtin:{tool}", kind, BUILTIN, tool) for tool in sorted(COMMAND_TOOLS))
        elif name == _UNNAMED:
            yield from ((f"the {listed}s under {op}", listed, server, f"{name}/..") for listed in _LISTED)


def _is_closed(route: Route) -> bool:
    return not route.readings or any(entry.capability.problem for entry in route.all_entries)


def _looser_route(old: Route, new: Route) -> Iterator[Difference]:
    if _is_closed(new):
        return
    if _is_closed(old):
        yield widens("may now be called")
        return
    # A call must pass under every reading, so each of the old ones needs a new one that is as strict.
    for reading in old.readings:
        tries = [_looser_levels(reading.levels, it.levels) for it in new.readings]
        if all(tries):
            yield from min(tries, key=len)


def _looser_levels(before: Levels, after: Levels) -> list[Difference]:
    old, new = ([[_said(entry) for entry in level] for level in levels] for levels in (before, after))
    return [] if old == new else [*newly_permitted(before, after), *shed_terms(before, after)]


def _said(entry: Entry) -> object:
    """Equal only for entries that mean the same. What is parsed has the grant's `recipients` in it."""
    capability = entry.capability
    return capability.entry, capability.constraints, capability.consent, [it.purse for it in capability.limits]


def _lost_marks(old: Route, new: Route) -> Iterator[Difference]:
    kept = [entry.capability for entry in new.marking]
    for capability in (entry.capability for entry in old.marking):
        for mark in sorted(capability.marks):
            setting = [Scope.of(it) for it in kept if mark in it.marks]
            if not all(any(scope.holds(part) for scope in setting) for part in Scope.of(capability).parts()):
                yield (
                    may_widen(f"fewer calls may set the mark `{mark}`")
                    if setting
                    else widens(f"no longer sets the mark `{mark}`")
                )


def _overlapping_globs(before: Decider, after: Decider) -> Iterator[Difference]:
    """A resource that two globs match is under the terms of both, and no single probe shows that."""
    old, new = (
        [it for it in decider.held.capabilities.entries if it.capability.kind in _LISTED] for decider in (before, after)
    )
    for server in dict.fromkeys(entry.capability.server for entry in (*old, *new)):
        was, now = ([it for it in side if it.capability.server == server] for side in (old, new))
        globs = {it.capability.op for it in (*was, *now) if "*" in it.capability.name}
        has_terms = any(it.ended or it.capability.entry.keys() - {"op", "expires_at"} for it in (*was, *now))
        if (
            len(globs) > 1
            and has_terms
            and [(_said(it), it.ended) for it in was] != [(_said(it), it.ended) for it in now]
        ):
            yield may_widen(f"the globs for the resources or prompts of {server} change, and may overlap")
