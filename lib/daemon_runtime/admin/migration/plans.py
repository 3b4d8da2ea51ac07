"""What `derive` and `learn` would change for each agent, and making those changes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from daemon_runtime.admin.grants.review import Review, review_changes
from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.merge import GrantMerge, holdings_of
from daemon_runtime.admin.migration.steps import Entries, Move, move_agent, take
from daemon_runtime.admin.migration.tool_lists import GrantEntry
from daemon_runtime.base.exact_json import canonical
from daemon_runtime.policy.capability import entries_of
from daemon_runtime.policy.entries import TooManyEnded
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
    appended: Mapping[str, Any] = {}
    """What is added to `deny`, `files` and `hosts`."""


def plan_for(
    fleet: Fleet, action: str, agent: str, wanted: Sequence[GrantEntry], *,
    asking: Sequence[GrantEntry] = (), appended: Mapping[str, Any] = {}, tighten: bool, narrow: bool = False,
) -> Plan:  # fmt: skip
    """A permissive agent goes into shadow; any other keeps its mode. `appended` holds items for its other lists."""
    mode, state = fleet.mode(agent), fleet.stopped(agent)
    grants = [it.grant for it in fleet.editable(agent) if state or it.grant.state(fleet.now) == "active"]
    if state and not grants:
        return Plan(agent, mode, mode, notes=[f"its grant is {state}, and is left as it is"])
    ids = {grant.grant_id for grant in grants}
    grants = grants or [AgentGrant("")]
    held = holdings_of(grants, [it.grant for it in fleet.grants(agent) if it.grant.grant_id not in ids], fleet.roles)
    if held.obstacle:
        return Plan(agent, mode, mode, notes=[f"it is left as it is, since {held.obstacle[1]}"])
    try:
        merge = GrantMerge(grants, held, wanted, tighten=tighten, narrow=narrow)
    except TooManyEnded:
        return Plan(agent, mode, mode, notes=["it has too many ended grants; run `grantgate grant delete` on some"])
    for entry in asking:
        merge.add_asking(entry)
    appended = _missing(grants[0].fields, appended)
    added, removed, changed = [], [], {}
    for grant, after in zip(grants, merge.entries(), strict=True):
        before = [capability.entry for capability in grant.capabilities]
        added += _without(after, before)
        removed += _without(before, after)
        if after != before:
            changed[grant.grant_id] = after
    notes = [*dict.fromkeys(merge.notes), *([f"its grant is {state}, and stays so"] if state else [])]
    new_mode: Mode = mode
    if mode == "permissive" and fleet.has_denies(agent):
        notes.append("it stays permissive, since in shadow its denies would stop nothing")
    elif mode == "permissive":
        new_mode = "shadow"
    lists = {key: _extended(grants[0].fields.get(key), items) for key, items in appended.items()}
    if (changed or lists) and mode == "enforced":
        notes.append("it is enforced, so this binds its very next call")
    move = move_agent(fleet, action, agent, new_mode, changed, lists) if changed or lists or new_mode != mode else None
    return Plan(agent, mode, new_mode, added, removed, notes, move, appended)


def _missing(stored: Any, items: Any) -> Any:
    if isinstance(items, Mapping):
        return {key: new for key, its in items.items() if (new := _missing((stored or {}).get(key), its))}
    known = set(map(canonical, _extended(stored, [])))
    return list({canonical(it): it for it in items if canonical(it) not in known}.values())


def _extended(stored: Any, items: Any) -> Any:
    if isinstance(items, Mapping):
        return {**(stored or {}), **{key: _extended((stored or {}).get(key), it) for key, it in items.items()}}
    return [*(entries_of(stored) if isinstance(stored, str) else stored or ()), *items]


def _without(entries: Entries, others: Entries) -> list[Mapping[str, Any]]:
    known = set(map(canonical, others))
    return [entry for entry in entries if canonical(entry) not in known]


def review_plans(fleet: Fleet, plans: Iterable[Plan]) -> Review:
    """Whether they widen or narrow, in the words of `grant apply`."""
    return review_changes(fleet.store, [change for plan in plans if plan.move for change in plan.move.changes])


def apply_plans(fleet: Fleet, plans: Iterable[Plan], by: str) -> None:
    """All or none."""
    moves = [plan.move for plan in plans if plan.move]
    take(fleet, moves, by, for_all=len(moves) > 1)
