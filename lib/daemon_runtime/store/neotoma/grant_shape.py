"""Grants as Neotoma can hold them without harm. Pure.

Neotoma reads the same entity to admit agents to itself. It drops a grant that has an op which it does not know, and
admits whoever any other active grant names. So our ops go to `tool_capabilities`, and an agent that Neotoma should
not admit is named only in fields that it does not read.
"""

from collections.abc import Mapping
from typing import Any

from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.capability import NEOTOMA_OPS, entries_of
from daemon_runtime.policy.grant import NO_KEY, STATUSES, AgentGrant, identity_of, subject_of, thumbprint_of
from daemon_runtime.store.schemas import name_digest

GrantFields = Mapping[str, Any]

BOUND_KEY = "bound_thumbprint"
_MATCHED = ("match_sub", "match_thumbprint")
_NAMES = ("aauth_sub", "match_iss", BOUND_KEY)
# How many steps `in_safe_order` gives, and the one whose fields must change together.
STEPS, POLICY_STEP = 6, 3


def without_nulls(fields: GrantFields) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def plain(stored: GrantFields) -> dict[str, Any]:
    """With the agent's key back under its usual name."""
    fields = {name: value for name, value in stored.items() if name != BOUND_KEY}
    return fields | ({"match_thumbprint": key} if (key := thumbprint_of(stored)) else {})


def _admitted_key(stored: GrantFields) -> str | None:
    return thumbprint_of({"match_thumbprint": stored.get("match_thumbprint")})


def placeholder(fields: GrantFields) -> str:
    """An identity that no key has. Unlike a subject, it keeps apart names that differ only in case."""
    return NO_KEY + name_digest(*(part or "" for part in identity_of(fields)))


def _entries(fields: GrantFields) -> list[Mapping[str, Any]]:
    try:
        return entries_of(fields.get("capabilities", []))
    except InputError:
        return []


def foreign_ops(stored: GrantFields) -> list[str]:
    """The ops in `capabilities` for which Neotoma drops the grant."""
    return [entry["op"] for entry in _entries(stored) if entry["op"] not in NEOTOMA_OPS]


def neotoma_entries(fields: GrantFields) -> list[Mapping[str, Any]]:
    return [entry for entry in _entries(fields) if entry["op"] in NEOTOMA_OPS]


def is_well_formed(stored: GrantFields) -> bool:
    """In Neotoma's eyes."""

    def is_text(value: object) -> bool:
        return isinstance(value, str) and bool(value.strip())

    def is_valid(entry: object) -> bool:
        if not isinstance(entry, Mapping) or entry.get("op") not in NEOTOMA_OPS:
            return False
        scope = entry.get("repos" if entry["op"].startswith("github_harness") else "entity_types")
        return isinstance(scope, list) and bool(scope) and all(map(is_text, scope))

    entries = stored.get("capabilities", [])
    is_valid_list = isinstance(entries, list) and all(map(is_valid, entries))
    return is_valid_list and stored.get("status") in STATUSES and is_text(stored.get("label"))


def admits(stored: GrantFields) -> bool:
    """Whether Neotoma lets the agent in while the grant is active."""
    return is_well_formed(stored) and bool(stored.get("match_sub") or _admitted_key(stored))


def to_stored(stored: GrantFields, change: GrantFields) -> dict[str, Any]:
    """What Neotoma should hold after a change that was written as for any store."""
    fields = without_nulls({**plain(stored), **change})
    if "capabilities" in change:
        fields |= _split(stored, change)
    if admits(stored) and not is_well_formed(fields):
        raise InputError(
            f"Neotoma would drop the grant of {AgentGrant.from_entity(fields).holder} and lock the agent out;"
            " give the grant a `label`, and each Neotoma op its `entity_types` or `repos`"
        )
    if admits(stored) or neotoma_entries(fields):
        return _admitted(stored, fields)
    # A broken grant admits nobody, and is left as it is until its ops are written.
    return _hidden(stored, fields) if is_well_formed(fields) or not stored or BOUND_KEY in stored else fields


def _admitted(stored: GrantFields, fields: dict[str, Any]) -> dict[str, Any]:
    # With a `match_sub`, Neotoma would admit any key that claims the subject.
    is_tied_to_key = admits(stored) and not stored.get("match_sub") and thumbprint_of(fields)
    if subject := subject_of(fields):
        fields.pop("match_sub", None)
        fields["aauth_sub" if is_tied_to_key else "match_sub"] = subject
    # Kept: removing it in a step of its own would leave the grant unbound for a moment.
    return fields | ({BOUND_KEY: key} if BOUND_KEY in stored and (key := thumbprint_of(fields)) else {})


def _split(stored: GrantFields, change: GrantFields) -> dict[str, Any]:
    given = {name: value for name in ("capabilities", "tool_capabilities") if (value := change.get(name)) is not None}
    grant = AgentGrant.from_entity(given)
    if grant.problem:
        return {}
    entries = [dict(capability.entry) for capability in grant.capabilities]
    theirs = [entry for entry in entries if entry["op"] in NEOTOMA_OPS]
    ours = [entry for entry in entries if entry["op"] not in NEOTOMA_OPS]
    # A list that says nothing of Neotoma leaves the agent's rights in Neotoma as they are.
    split: dict[str, Any] = {"capabilities": theirs or neotoma_entries(stored)}
    return split | ({"tool_capabilities": ours} if ours or "tool_capabilities" in stored or foreign_ops(stored) else {})


def _hidden(stored: GrantFields, fields: dict[str, Any]) -> dict[str, Any]:
    held = stored.get("match_thumbprint")
    hidden = fields | {
        "aauth_sub": subject_of(fields),
        BOUND_KEY: thumbprint_of(fields),
        "match_sub": None,
        "match_thumbprint": held if held and not _admitted_key(stored) else placeholder(fields),
    }
    return without_nulls(hidden)


def in_safe_order(changed: GrantFields, stored: GrantFields, wanted: GrantFields) -> list[dict[str, Any]]:
    """The steps of an edit, some of them empty. Gates see the state after each, and none is looser than both ends.

    All that says what the agent may do changes in one step, with `capabilities_v`. No order would do: an old `deny`
    beside new `roles` may allow what neither grant does, and so may a new `deny` beside the old `roles`.
    """

    def step(name: str) -> int:
        if name in ("status", "status_reason"):
            return 5 if name == "status" and changed[name] == "active" else 0
        if name in _MATCHED:
            # Neotoma begins to admit an agent, or lets go of its key, only once the ops are the new ones.
            return 4 if admits(wanted) and (changed[name] is None or not admits(stored)) else 2
        if name in _NAMES:
            return 4 if changed[name] is None else 1
        return POLICY_STEP

    return [{name: changed[name] for name in changed if step(name) == at} for at in range(STEPS)]
