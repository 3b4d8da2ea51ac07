"""Compares all that one agent holds: for each way in which it may call, now and after each expiry."""

from collections.abc import Iterator
from math import inf
from typing import Any

from msgspec.structs import replace

from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.comparison.calls import lifted_denies, looser_calls
from daemon_runtime.policy.comparison.differences import Difference, may_widen, widens
from daemon_runtime.policy.comparison.surroundings import opened_files, wider_reach
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import MODES, Mode
from daemon_runtime.policy.subject import Identity, SubjectPolicy

_FREED = {"expired": "its grant is still live", "missing_role": "it is no longer denied for a missing role"}


def compare(before: SubjectPolicy, after: SubjectPolicy, now: float) -> list[Difference]:
    """What widens or may widen; else one difference that says that it narrows; else none. Ignores rows and pins."""
    before, after = (replace(policy, acl=(), pins={}) for policy in (before, after))
    found: dict[str, Difference] = {}
    for difference, when in _widenings(before, after, now):
        found.setdefault(difference.text, replace(difference, text=difference.text + when))
    if found:
        return list(found.values())
    return [Difference("narrows", "it may do less")] if any(_widenings(after, before, now)) else []


def _widenings(before: SubjectPolicy, after: SubjectPolicy, now: float) -> Iterator[tuple[Difference, str]]:
    """Each with the time and the situation in which it holds."""
    for old, new, when in _situations(before, after):
        moment = now
        while moment < inf:
            deciders = _as_enforced(old, moment), _as_enforced(new, moment)
            later = f" after {format_time(moment)[:19]}Z" if moment > now else ""
            yield from ((it, later + when) for it in _looser(*deciders, old.mode(moment), new.mode(moment)))
            moment = min(decider.valid_until for decider in deciders)


def _situations(before: SubjectPolicy, after: SubjectPolicy) -> Iterator[tuple[SubjectPolicy, SubjectPolicy, str]]:
    grants = [*before.grants, *after.grants]
    keys = dict.fromkeys([None, *(it.match_thumbprint for it in grants)])
    issuers = dict.fromkeys([None, *(it.match_iss for it in grants)])
    proofs = [(key, issuer) for key in keys for issuer in issuers if key] + [
        ("any", it) for it in issuers if len(issuers) > 1
    ]
    lasting = [it.grant_id for it in before.grants if any(it.grant_id == other.grant_id for other in after.grants)]
    ids = [None, *lasting] if max(len(before.grants), len(after.grants)) > 1 else [None]
    # An edit of a suspended grant takes effect later, when nobody reviews it.
    suspended = set.intersection(*({it.grant_id for it in side.grants if it.is_suspended} for side in (before, after)))
    for restored in ((), suspended) if suspended else ((),):
        for key, issuer in [(None, None), *proofs]:
            for grant_id in ids:
                identity = Identity(subject=before.identity.subject, grant_id=grant_id, thumbprint=key, issuer=issuer)
                old, new = (
                    replace(
                        side,
                        identity=identity,
                        grants=[replace(it, status="active") if it.grant_id in restored else it for it in side.grants],
                    )
                    for side in (before, after)
                )
                yield (
                    old,
                    new,
                    f", with GRANT_ID {grant_id}" * bool(grant_id) + ", once it is restored" * bool(restored),
                )


def _as_enforced(policy: SubjectPolicy, now: float) -> Decider:
    grants = [replace(grant, enforcement="enforced") for grant in policy.grants]
    return Decider(replace(policy, grants=grants, was_enforced=True), now, str)


def _looser(before: Decider, after: Decider, old_mode: Mode, new_mode: Mode) -> Iterator[Difference]:
    if after.blocked:
        return
    if before.blocked:
        yield widens(_FREED.get(before.blocked.code, f"it is no longer denied everything ({before.blocked.code})"))
        return
    if MODES.index(new_mode) < MODES.index(old_mode):
        yield widens(f"its mode goes from {old_mode} to {new_mode}")
    held = before.held
    if (old_mode, new_mode) == ("permissive", "shadow") and (
        held.denials.entries or held.denies_files or held.subagents
    ):
        yield widens("in shadow its denies and `subagents` are only rehearsed")
    yield from lifted_denies(before, after)
    yield from opened_files(held, after.held)
    yield from looser_calls(before, after, marks_only=old_mode == "permissive")
    if old_mode != "permissive" or any(it.held.states_reach for it in before.narrowing.all_deciders):
        yield from wider_reach(held, after.held)
    yield from _looser_subagents(before, after)
    had = _foreign_entries(before)
    yield from (widens(f"{it['op']}: it gains rights in Neotoma") for it in _foreign_entries(after) if it not in had)


def _foreign_entries(decider: Decider) -> list[dict[str, Any]]:
    """Neotoma's own ops, one entry for each type or repository."""
    roles = decider.policy.roles
    sources = [grant.permissions for grant in decider.live]
    sources += (roles[name].permissions for grant in decider.live for name in grant.roles if name in roles)
    entries = (it.entry for source in sources for it in source.capabilities if it.kind is None)
    return [
        {"op": entry["op"], key: item}
        for entry in entries
        for key, value in entry.items()
        for item in (value if isinstance(value, list) else [value])
    ]


def _looser_subagents(before: Decider, after: Decider) -> Iterator[Difference]:
    if not before.held.subagents:
        return
    if not after.held.subagents:
        yield widens("`subagents` is gone, so any sub-agent has all that the agent has")
        return
    old_types, new_types = (
        [name for _, is_live, types in it.held.subagents if is_live for name in types] for it in (before, after)
    )
    for name in dict.fromkeys(new_types):
        if name not in old_types:
            yield widens(f"the sub-agent {name} may now start")
        for old in before.narrowing.deciders((name,)):
            tries = [list(_looser_part(old, new)) for new in after.narrowing.deciders((name,))]
            yield from (it.about(f"the sub-agent {name}") for it in min(tries, key=len))


def _looser_part(before: Decider, after: Decider) -> Iterator[Difference]:
    yield from lifted_denies(before, after)
    yield from looser_calls(before, after, marks_only=False)
    if before.held.states_reach and before.held.reach != after.held.reach:
        yield may_widen("its `files` or `hosts` change")
