"""What a plan means: its diff, and for each agent that it reaches, whether it widens."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from operator import is_

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.admin.grants.diff import diff_lines
from daemon_runtime.admin.grants.plan import ApplyPlan, PlannedItem
from daemon_runtime.admin.history.policy_state import PolicyState
from daemon_runtime.admin.policy_reader import RowsByAgent
from daemon_runtime.base.exact_json import encode
from daemon_runtime.base.progress import tracked
from daemon_runtime.gate.agents import Agent, default_ended, read_agents, read_policy, subjects_by_key
from daemon_runtime.policy.acl import AclRow, names_match
from daemon_runtime.policy.comparison import Difference, Impact, compare, compare_rows, effect_of
from daemon_runtime.policy.comparison.differences import IMPACTS
from daemon_runtime.policy.grant import AgentGrant, is_pattern
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.store.entity_table import holder_of, is_raised_flag
from daemon_runtime.store.protocol import ACL, ENFORCED_FLAG, GRANT, KEY, ROLE, Change, EntityStore

# They change no decision.
_DESCRIPTIVE = frozenset(["match_sub", "aauth_sub", "label", "notes", "status_reason"])


class ReviewedChange(Struct, frozen=True):
    kind: str
    name: str
    action: str
    effect: Impact
    lines: list[str]
    agents: list[str]
    """Those that it reaches. An ACL row also reaches any that match and have no grant."""


class ReviewFinding(Struct, frozen=True):
    effect: Impact
    text: str
    agents: list[str]


class _Shares(Struct, frozen=True):
    """The differences for one agent, by what causes them."""

    grants: list[Difference]
    roles: list[Difference]


def _share_out(before: SubjectPolicy, after: SubjectPolicy) -> _Shares:
    now = time.time()
    found = compare(before, after, now)
    roles_differ = any(after.roles[it].fields != role.fields for it, role in before.roles.items() if it in after.roles)
    if not roles_differ or [it.fields for it in before.grants] == [it.fields for it in after.grants]:
        return _Shares(found, found)
    own = compare(replace(before, roles={**before.roles, **after.roles}), after, now)
    return _Shares(
        [it for it in own if it in found or it.effect == "narrows"],
        [it for it in found if it not in own or it.effect == "narrows"],
    )


class Review:
    def __init__(self, plan: ApplyPlan) -> None:
        self.plan = plan
        self._subjects = subjects_by_key(plan.before)
        self._keys: dict[str, list[str]] = defaultdict(list)
        for holder, subject in self._subjects.items():
            self._keys[subject].append(holder)
        reached = [(item, self._reached_by(item)) for item in plan.changed]
        by_agent = self._compare({it for item, agents in reached if item.revision.entity_type != ACL for it in agents})
        self.changes: dict[str, ReviewedChange] = {}
        """By the id of the plan's item."""
        self._found: dict[str, dict[Difference, list[str]]] = {}
        for item, agents in tracked(reached, "Listing the changes"):
            revision, found = item.revision, defaultdict[Difference, list[str]](list)
            if revision.entity_type == ACL:
                rows = (None if it is None else AclRow.from_fields("", it) for it in (revision.before, revision.after))
                found |= dict.fromkeys(compare_rows(*rows), agents)
            for agent in agents if revision.entity_type != ACL else ():
                for difference in by_agent[agent].roles if revision.entity_type == ROLE else by_agent[agent].grants:
                    found[difference].append(agent)
            self._found[item.entity_id] = found
            self.changes[item.entity_id] = ReviewedChange(
                revision.kind, revision.name, item.action, effect_of(found), diff_lines(revision), agents
            )
        self.effect = effect_of(difference for found in self._found.values() for difference in found)

    @property
    def widens(self) -> bool:
        return self.effect in ("widens", "may widen")

    def findings(self, entity_id: str | None = None) -> list[ReviewFinding]:
        """Of one item, or of all; the gravest first."""
        merged: dict[Difference, set[str]] = defaultdict(set)
        for found in self._found.values() if entity_id is None else [self._found.get(entity_id, {})]:
            for difference, agents in found.items():
                merged[difference].update(agents)
        findings = (ReviewFinding(it.effect, it.text, sorted(agents)) for it, agents in merged.items())
        return sorted(findings, key=lambda it: IMPACTS.index(it.effect))

    def _reached_by(self, item: PlannedItem) -> list[str]:
        revision = item.revision
        holders: Iterable[str]
        if revision.entity_type == ACL:
            holders = self._holders_by_row.get(item.entity_id, ())
        elif revision.entity_type == ROLE:
            holders = self._holders_by_role.get(revision.name, ())
        elif revision.entity_type in (GRANT, ENFORCED_FLAG):
            holders = (holder_of(revision.entity_type, it) for it in (revision.before, revision.after) if it)
        else:
            holders = ()
        return sorted({self._subjects.get(holder, holder) for holder in holders})

    @cached_property
    def _holders_by_row(self) -> dict[str, list[str]]:
        changed = (it for it in self.plan.changed if it.revision.entity_type == ACL)
        rows, holders = (
            RowsByAgent(AclRow.from_fields(it.entity_id, it.revision.fields) for it in changed),
            defaultdict(list),
        )
        for holder in self.plan.after.holders(GRANT):
            for row in rows.near(holder):
                if names_match(holder, row.agent, generous=row.effect == "deny"):
                    holders[row.entity_id].append(holder)
        return holders

    @cached_property
    def _holders_by_role(self) -> dict[str, list[str]]:
        holders, names_by_text = defaultdict(list), {}
        for entity in self.plan.after.of_type(GRANT):
            naming: dict[str, object] = {
                key: entity.snapshot[key] for key in ("roles", "subagents") if key in entity.snapshot
            }
            if (text := encode(naming)) not in names_by_text:
                names_by_text[text] = AgentGrant.from_entity(naming).named_roles
            for name in names_by_text[text]:
                holders[name].append(holder_of(GRANT, entity.snapshot))
        return holders

    def _compare(self, subjects: Collection[str]) -> dict[str, _Shares]:
        """Most agents of a fleet are alike, and one stands for each kind."""
        before, after = self.plan.before, self.plan.after
        near = {subject: self._near_subject(subject) for subject in subjects}
        first: dict[object, str] = {}
        stand_ins = {it: first.setdefault((near[it], self._likeness(it)), it) for it in subjects}
        old, new = (read_agents(state, first.values()) for state in (before, after))
        compared = {
            it: _share_out(_policy_of(old[it], before, near[it]), _policy_of(new[it], after, None))
            for it in tracked(first.values(), "Comparing agents")
        }
        return {subject: compared[stand_in] for subject, stand_in in stand_ins.items()}

    def _likeness(self, subject: str) -> bytes:
        holders = [subject, *self._keys.get(subject, ())]
        old, new = (state.held_by(GRANT, *holders) for state in (self.plan.before, self.plan.after))
        said = [
            [
                ({k: v for k, v in it.snapshot.items() if k not in _DESCRIPTIVE}, len(side) > 1 and it.entity_id)
                for it in side
            ]
            for side in ([old] if old == new and all(map(is_, old, new)) else [old, new])
        ]
        flags = [
            [*map(is_raised_flag, it.held_by(ENFORCED_FLAG, *holders))] for it in (self.plan.before, self.plan.after)
        ]
        return encode([said, flags, is_pattern(subject)])

    def _near_subject(self, subject: str) -> str | None:
        """Without a grant, an agent is denied if its name is close to that of a restricted one."""
        state = self.plan.before
        if state.held_by(GRANT, subject) or state.holders_like(subject, GRANT, ENFORCED_FLAG, KEY) == [subject]:
            return None
        return read_policy(state, Identity(subject=subject)).near_subject


def _policy_of(agent: Agent, state: PolicyState, near_subject: str | None) -> SubjectPolicy:
    return SubjectPolicy(
        identity=Identity(subject=agent.subject), grants=agent.grants, roles=agent.roles,
        was_enforced=bool(agent.flagged), default_ended=default_ended(state), near_subject=near_subject,
    )  # fmt: skip


def review_changes(store: EntityStore, changes: Sequence[Change]) -> Review:
    """For a writer that has made its changes itself. Those of stored entities carry their ids."""
    plan = ApplyPlan(store)
    for change in changes:
        plan.add(change)
    return Review(plan)
