"""The order in which a store without transactions is given a plan.

Wherever the writing stops, each agent is no wider than it was before the plan, or no wider than it is after it. What
narrows is written first. An agent for which that is not enough is denied everything until the last write.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import combinations

from msgspec.structs import replace

from daemon_runtime.admin.acl import exactly, new_row
from daemon_runtime.admin.grants.plan import ApplyPlan, PlannedItem
from daemon_runtime.admin.grants.review import Review
from daemon_runtime.admin.grants.stored_format import with_format
from daemon_runtime.admin.history.writing import commit_policy
from daemon_runtime.base.errors import GrantgateError, StoreError
from daemon_runtime.base.progress import tracked
from daemon_runtime.gate.agents import policy_of, read_agents, read_roles
from daemon_runtime.policy.comparison import compare, effect_of
from daemon_runtime.policy.grant import FORMAT_KEY, key_holder
from daemon_runtime.policy.role import Role
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.store.protocol import ACL, ROLE, Change, Entity
from daemon_runtime.store.schemas import name_digest
from daemon_runtime.sync.refresh import refresh

# Each order of an agent's writes is tried, so there cannot be many.
_MOST_TRIED = 4


class Phase(IntEnum):
    """Within one, the store may take the writes in any order."""

    HOLDS = 0
    GUARDS = 1
    """ACL rows that narrow."""
    NARROWING = 2
    """And new roles."""
    REST = 3
    LAST = 4
    """ACL rows that widen, and roles that go."""


def write_in_order(plan: ApplyPlan, changes: Mapping[str, Change], reason: str) -> dict[str, Entity]:
    """Takes the changes, and returns what was written, by the id of the plan's item."""
    store, phases = plan.store, _phases_of(plan) if len(plan.changed) > 1 else {}
    completed = with_format(plan.before, [*changes.values()])
    batches: dict[Phase, dict[str, Change]] = {phase: {} for phase in Phase}
    for entity_id, change in zip(changes, completed, strict=False):
        batches[phases.get(entity_id, Phase.REST)][entity_id] = change
    for change in completed[len(changes) :]:
        batches[Phase.GUARDS if change.fields[FORMAT_KEY] else Phase.LAST][str(change.entity_id)] = change
    holds = {str(it.fields["rule_id"]): it for it in _holds_for(plan, phases)} if phases else {}
    # One that an earlier try left is among the plan's removals.
    earlier = {it.snapshot.get("rule_id") for it in plan.removed}
    batches[Phase.HOLDS] = {key: it for key, it in holds.items() if key not in earlier}
    written: dict[str, Entity] = {}
    try:
        for phase, batch in batches.items():
            removed = [it for it in plan.removed if phases.get(it.entity_id, Phase.REST) == phase]
            if batch or removed:
                entities = commit_policy(store, [*batch.values()], "apply", reason, removed=removed)
                written |= zip(batch, entities, strict=True)
        if left := [written[key] for key in batches[Phase.HOLDS]]:
            commit_policy(store, [], "apply", reason, removed=left)
    except GrantgateError as error:
        if not (written or isinstance(error, StoreError)):
            raise
        # What was written holds on other hosts, and so must on this one.
        with suppress(StoreError):
            refresh(store)
        held = f", and until then {len(holds):,} of the agents may be denied everything" if holds else ""
        error.args = (f"the apply may be unfinished ({error}); run the same command again to finish it{held}",)
        raise
    return {entity_id: written[entity_id] for entity_id in changes}


def _phases_of(plan: ApplyPlan) -> dict[str, Phase]:
    """By the id of each item that changes."""
    changes = Review(plan).changes

    def phase(item: PlannedItem) -> Phase:
        kind, narrows = item.revision.entity_type, changes[item.entity_id].effect == "narrows"
        if kind == ACL:
            return Phase.GUARDS if narrows else Phase.LAST
        if kind == ROLE and item.action != "updated":
            return Phase.NARROWING if item.action == "created" else Phase.LAST
        return Phase.NARROWING if narrows else Phase.REST

    return {item.entity_id: phase(item) for item in plan.changed}


def _holds_for(plan: ApplyPlan, phases: dict[str, Phase]) -> list[Change]:
    """An ACL row for each agent that some of its writes, without the others, might leave wider than both policies."""
    states, now = (plan.before, plan.after), time.time()
    old_agents, new_agents = map(read_agents, states)
    old_roles, new_roles = map(read_roles, states)
    holds = []
    for subject in tracked(list(new_agents), "Ordering the changes"):
        old, new = (
            replace(policy_of(state, Identity(subject=subject), agent, []), roles=roles)
            for state, agent, roles in [
                (plan.before, old_agents.get(subject) or read_agents(plan.before, [subject])[subject], old_roles),
                (plan.after, new_agents[subject], new_roles),
            ]
        )
        names = {name for grant in (*old.grants, *new.grants) for name in grant.named_roles}
        ids = {grant.grant_id for grant in new.grants}
        ids |= {roles[name].entity_id for roles in (old_roles, new_roles) for name in names if name in roles}
        own = sorted(ids & phases.keys())
        if len(own) < 2:
            continue
        old, new = (replace(it, roles={n: it.roles[n] for n in names if n in it.roles}) for it in (old, new))
        midway = (_midway(old, new, written) for written in _stops(own, phases))
        if len(own) > _MOST_TRIED or any(_is_wider(it, old, now) and _is_wider(it, new, now) for it in midway):
            holds.append(_hold(subject, plan.hold_mark))
    return holds


def _stops(ids: Sequence[str], phases: dict[str, Phase]) -> Iterator[set[str]]:
    """Each set of some, but not all, of these that may have been written when the writing stops."""
    by_phase = defaultdict(list)
    for it in ids:
        by_phase[phases[it]].append(it)
    written: set[str] = set()
    for _, its in sorted(by_phase.items()):
        parts = (written.union(part) for count in range(len(its)) for part in combinations(its, count))
        yield from filter(None, parts)
        written = written.union(its)


def _midway(old: SubjectPolicy, new: SubjectPolicy, written: set[str]) -> SubjectPolicy:
    grants = [it for it in old.grants if it.grant_id not in written]
    roles: dict[str, Role] = {name: it for name, it in old.roles.items() if it.entity_id not in written}
    return replace(
        old,
        grants=[*grants, *(it for it in new.grants if it.grant_id in written)],
        roles=roles | {name: it for name, it in new.roles.items() if it.entity_id in written},
    )


def _is_wider(policy: SubjectPolicy, than: SubjectPolicy, now: float) -> bool:
    return effect_of(compare(than, policy, now)) in ("widens", "may widen")


def _hold(subject: str, mark: str) -> Change:
    # A grant that names only a key binds whichever subject proves it.
    agent = "*" if subject.startswith(key_holder("")) else exactly(subject)
    parts = {"operator": "*", "agent": agent, "tool": "*:*", "effect": "deny"}
    return new_row({"rule_id": name_digest(mark, agent), **parts}, mark)
