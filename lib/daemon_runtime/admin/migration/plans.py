"""What `derive` and `learn` would change for each agent, and making those changes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.merge import GrantMerge
from daemon_runtime.admin.migration.steps import Entries, Move, move_agent, take
from daemon_runtime.admin.migration.tool_lists import GrantEntry
from daemon_runtime.base.exact_json import canonical
from daemon_runtime.policy.grant import AgentGrant, Mode


class Plan(Struct, frozen=True):
    agent_sub: str
    from_mode: Mode
    to_mode: Mode
    added: list[Mapping[str, Any]] = []
    removed: list[Mapping[str, Any]] = []
    """An entry that changes is in both."""
    notes: list[str] = []
    move: Move | None = None
    """None where nothing would change."""


def plan_for(
    fleet: Fleet, action: str, agent: str, wanted: Sequence[GrantEntry], *, tighten: bool, narrow: bool = False
) -> Plan:
    """A permissive agent goes into shadow; any other keeps its mode."""
    mode, state = fleet.mode(agent), fleet.stopped(agent)
    grants = [it.grant for it in fleet.editable(agent) if state or it.grant.state(fleet.now) == "active"]
    if state and not grants:
        return Plan(agent, mode, mode, notes=[f"its grant is {state}, and is left as it is"])
    grants = grants or [AgentGrant("")]
    merge = GrantMerge(grants, wanted, tighten=tighten, narrow=narrow)
    added, removed, changed = [], [], {}
    for grant, after in zip(grants, merge.entries(), strict=True):
        before = [capability.entry for capability in grant.capabilities]
        added += _without(after, before)
        removed += _without(before, after)
        if after != before:
            changed[grant.grant_id] = after
    new_mode: Mode = "shadow" if mode == "permissive" else mode
    notes = [*dict.fromkeys(merge.notes), *([f"its grant is {state}, and stays so"] if state else [])]
    if changed and mode == "enforced":
        notes.append("it is enforced, so this binds its very next call")
    move = move_agent(fleet, action, agent, new_mode, changed) if changed or new_mode != mode else None
    return Plan(agent, mode, new_mode, added, removed, notes, move)


def _without(entries: Entries, others: Entries) -> list[Mapping[str, Any]]:
    known = set(map(canonical, others))
    return [entry for entry in entries if canonical(entry) not in known]


def apply_plans(fleet: Fleet, plans: Iterable[Plan], by: str) -> None:
    """All or none."""
    moves = [plan.move for plan in plans if plan.move]
    take(fleet, moves, by, for_all=len(moves) > 1)
