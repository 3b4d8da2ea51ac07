"""Grants as rows and as JSON, for `grant` to print."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from daemon_runtime.admin.acl import PARTS
from daemon_runtime.admin.grants.plan import PlannedItem
from daemon_runtime.admin.grants.registry import StoredGrant
from daemon_runtime.admin.grants.review import Review
from daemon_runtime.gate.agents import read_agents
from daemon_runtime.policy.acl import names_match
from daemon_runtime.store.protocol import ACL, GRANT, ROLE, Entity
from grantgate.shell import emit, hint, note, print_table, say

if TYPE_CHECKING:
    from daemon_runtime.admin.migration.replay import Breakage


def grant_fields(stored: StoredGrant) -> dict[str, Any]:
    grant = stored.grant
    return stored.entity.snapshot | {
        "grant_id": grant.grant_id,
        "match_sub": grant.match_sub,
        "status": grant.status,
        "state": grant.state(time.time()),
        "mode": stored.mode,
        "capabilities": [capability.entry for capability in grant.capabilities],
        "problems": stored.problems,
    }


def grant_row(stored: StoredGrant) -> list[object]:
    grant = stored.grant
    return [grant.holder, grant.state(time.time()), stored.mode, len(stored.capabilities), grant.grant_id]


# Beyond so many, `apply` only counts what is unchanged.
_MOST_ROWS = 50
HEADINGS = ["subject", "state", "mode", "capabilities", "grant id"]


def print_items(review: Review, written: Mapping[str, Entity], denied: Sequence["Breakage"], as_json: bool) -> None:
    plan = review.plan
    is_whole = as_json or len(plan.items) <= _MOST_ROWS
    items = plan.items if is_whole else plan.changed
    agents = read_agents(plan.after, {it.revision.name for it in items if it.revision.entity_type == GRANT})
    stored = {grant.grant_id: StoredGrant(grant, agent) for agent in agents.values() for grant in agent.grants}
    denied_by_agent = defaultdict(list)
    for breakage in denied:
        denied_by_agent[breakage.agent_sub or ""].append(breakage)

    def id_of(item: PlannedItem) -> str | None:
        """None for what is yet to be created."""
        entity = written.get(item.entity_id) or plan.before.get(item.entity_id)
        return entity.entity_id if entity else None

    def fields_of(item: PlannedItem) -> dict[str, Any]:
        revision, change = item.revision, review.changes.get(item.entity_id)
        own = (
            grant_fields(stored[item.entity_id]) | {"grant_id": id_of(item)}
            if item.entity_id in stored
            else revision.fields
        )
        reached = change.agents if change else []
        if change and change.kind == "acl":
            reached = [it for it in denied_by_agent if names_match(it, revision.name, generous=True)]
        return own | {
            "action": item.action, "kind": revision.kind, "name": revision.name,
            "impact": change.effect if change else "none",
            "diff": change.lines if change else [], "findings": review.findings(item.entity_id) if change else [],
            "would_deny": [breakage for agent in reached for breakage in denied_by_agent.get(agent, ())],
        }  # fmt: skip

    emit(map(fields_of, items))
    grants = [(item, stored[item.entity_id]) for item in items if item.entity_id in stored]
    if not as_json:
        roles, rows = (
            [(it.action, it.revision.fields) for it in items if it.revision.entity_type == kind] for kind in (ROLE, ACL)
        )
        print_table(
            ["action", "role", "capabilities"],
            ([action, it.get("role"), len(it.get("capabilities", ()))] for action, it in roles),
        )
        print_table(["action", *HEADINGS], ([item.action, *grant_row(it)[:-1], id_of(item)] for item, it in grants))
        print_table(["action", *PARTS], ([action, *map(it.get, PARTS)] for action, it in rows))
    if unchanged := len(plan.items) - len(items):
        say(f"{unchanged:,} unchanged")
    for _, it in grants:
        for problem in it.problems:
            note(f"warning: {it.agent.subject} is denied, since {problem}")
    if any(it.mode == "permissive" and it.grant.is_active for _, it in grants):
        hint("A permissive agent may call any tool. List its tools, or set `enforcement: enforced`.")
