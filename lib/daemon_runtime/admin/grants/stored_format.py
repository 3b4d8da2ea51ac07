"""Keeps a host that runs the first release from reading a grant as wider than it is."""

from collections.abc import Mapping, Sequence
from typing import Any

from daemon_runtime.admin.history.changes import all_capabilities
from daemon_runtime.gate.agents import subjects_by_key
from daemon_runtime.policy.capability import parse_op
from daemon_runtime.policy.constraints import JSON_SCHEMA, OPTIONAL
from daemon_runtime.policy.grant import FORMAT, FORMAT_KEY, AgentGrant
from daemon_runtime.store.entity_table import EntityTable, holder_of
from daemon_runtime.store.protocol import GRANT, Change

_NEW_FIELDS = ("deny", "roles", "files", "hosts", "env", "subagents")
_FIRST_ENTRY_KEYS = frozenset(["op", "param_constraints", "consent", "limits", "rules"])


def with_format(table: EntityTable, changes: Sequence[Change]) -> list[Change]:
    """The changes, then those that keep the format key on all of an agent's grants or on none.

    Were only one of them unreadable to that host, the others would still permit what it denies.
    """
    snapshots = {
        at: {**(stored.snapshot if (stored := table.get(change.entity_id or "")) else {}), **change.fields}
        for at, change in enumerate(changes)
        if change.entity_type == GRANT
    }
    subjects, changed = subjects_by_key(table), {changes[at].entity_id for at in snapshots}
    owners = {at: subjects.get(holder := holder_of(GRANT, fields), holder) for at, fields in snapshots.items()}
    holders = {subject: [subject] for subject in owners.values()}
    for key, subject in subjects.items():
        holders.get(subject, []).append(key)
    others = [
        (subject, AgentGrant.from_entity(it))
        for subject, its in holders.items()
        for it in table.held_by(GRANT, *its)
        if it.entity_id not in changed
    ]
    new = {owners[at] for at, fields in snapshots.items() if _is_new(fields)}
    new |= {subject for subject, grant in others if _is_new(grant.fields)}

    def format_of(subject: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        wanted = FORMAT if subject in new else None
        return {} if fields.get(FORMAT_KEY) == wanted else {FORMAT_KEY: wanted}

    result = list(changes)
    for at, fields in snapshots.items():
        result[at] = Change(GRANT, {**changes[at].fields, **format_of(owners[at], fields)}, changes[at].entity_id)
    for subject, grant in others:
        if not grant.problem and (fields := format_of(subject, grant.fields)):
            result.append(Change(GRANT, fields, grant.grant_id))
    return result


def _is_new(fields: Mapping[str, Any]) -> bool:
    if any(fields.get(name) is not None for name in _NEW_FIELDS):
        return True
    entries = all_capabilities(fields) or ()
    return any(_is_new_entry(entry) and parse_op(entry["op"])[1] for entry in entries)


def _is_new_entry(entry: Mapping[str, Any]) -> bool:
    constraints, limits = entry.get("param_constraints"), entry.get("limits")
    return (
        not entry.keys() <= _FIRST_ENTRY_KEYS
        or (isinstance(constraints, Mapping) and not constraints.keys().isdisjoint([OPTIONAL, JSON_SCHEMA]))
        or isinstance(entry.get("consent"), Mapping)
        or (isinstance(limits, list) and any(isinstance(it, Mapping) and "then" in it for it in limits))
    )
