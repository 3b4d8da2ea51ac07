"""Lists and changes the grants in a store. Each change binds this host's next call."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

from msgspec import Struct

from daemon_runtime.admin.grants.declared import clean_item
from daemon_runtime.admin.grants.plan import ApplyPlan, plan_apply, revoked_for_good
from daemon_runtime.admin.grants.stored_format import with_format
from daemon_runtime.admin.history.changes import Fields
from daemon_runtime.admin.history.writing import changing, commit_policy
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.gate.agents import Agent, read_agents, read_roles
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.grant import AgentGrant, Mode, Status
from daemon_runtime.policy.role import Role
from daemon_runtime.store.backends import open_store
from daemon_runtime.store.entity_table import EntityTable, flag_fields, holder_of
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import ACL, ENFORCED_FLAG, GRANT, Change, Entity, EntityStore
from daemon_runtime.store.sql_store import SqlStore
from daemon_runtime.sync.refresh import refresh

_STATUS_WORDS = {
    "active": ("restored", "restore"),
    "suspended": ("suspended", "suspend"),
    "revoked": ("revoked", "revoke"),
}


class StoredGrant(Struct, frozen=True):
    grant: AgentGrant
    agent: Agent

    @property
    def entity(self) -> Entity:
        return Entity(self.grant.grant_id, GRANT, dict(self.grant.fields))

    @property
    def capabilities(self) -> list[Capability]:
        """Its own, and those of its roles."""
        roles = (self.agent.roles[name] for name in self.grant.roles if name in self.agent.roles)
        return [*self.grant.capabilities, *(it for role in roles for it in role.permissions.capabilities)]

    @property
    def problems(self) -> list[str]:
        """What denies for being malformed or missing."""
        grant, roles = self.grant, self.agent.roles
        entries = (*self.capabilities, *grant.permissions.deny)
        return [
            *filter(None, [grant.problem]),
            *(f"the role `{name}` is missing; apply it" for name in grant.named_roles if name not in roles),
            *(
                f"the role `{name}` is unreadable: {roles[name].problem}"
                for name in grant.roles
                if name in roles and roles[name].problem
            ),
            *(f"{entry.op}: {entry.problem}" for entry in entries if entry.problem),
        ]

    @property
    def mode(self) -> Mode:
        return self.agent.mode


class Applied(Struct, frozen=True):
    stored: StoredGrant | Role
    action: str
    """created, updated or unchanged."""


def local_grants(location: StoreLocation, holders: Iterable[str] | None = None) -> list[StoredGrant]:
    """As the home last saw them: all, or those of some agents."""
    with closing(EntityTable(location)) as table, table.database.snapshot():
        agents = read_agents(table, None if holders is None else dict.fromkeys(holders))
    return [StoredGrant(grant, agent) for agent in agents.values() for grant in agent.grants]


def list_grants(store: EntityStore) -> list[StoredGrant]:
    refresh(store)
    return local_grants(store.location)


def find_grants(store: EntityStore, name: str) -> list[StoredGrant]:
    """The grant with that id, or every grant of that subject or key. It reads no other agent's, if it can help it."""
    refresh(store)
    with closing(EntityTable(store.location)) as table:
        by_id = table.get(name.strip())
    likely = local_grants(store.location, [holder_of(GRANT, by_id.snapshot) if by_id else name.strip()])
    return select(likely or local_grants(store.location), name)


def select(grants: Iterable[StoredGrant], name: str) -> list[StoredGrant]:
    grants = list(grants)
    found = [it for it in grants if name.strip() in (it.grant.grant_id, it.agent.subject, it.grant.match_thumbprint)]
    if not found:
        hint = suggestion(name, {it.agent.subject for it in grants})
        raise InputError(f"no grant has the id or subject `{name}`{hint}; see `grantgate grant list`")
    return found


def list_roles(store: EntityStore) -> dict[str, Role]:
    refresh(store)
    with closing(EntityTable(store.location)) as table:
        return read_roles(table)


def commit_grants(
    store: EntityStore, changes: Sequence[Change], action: str, reason: str = "", *,
    removed: Sequence[Entity] = (), table: EntityTable | None = None,
) -> list[Entity]:  # fmt: skip
    """As `commit_policy`, for changes that may give a grant new fields. `table` replaces the home's copy."""
    with nullcontext(table) if table else closing(EntityTable(store.location)) as policy:
        completed = with_format(policy, changes)
    return commit_policy(store, completed, action, reason, removed=removed)[: len(changes)]


def apply_declared(
    store: EntityStore, declared: Iterable[Fields], *, prune: bool = False, reason: str = "",
    check: Callable[[ApplyPlan], object] = lambda plan: None,
) -> tuple[ApplyPlan, dict[str, Entity]]:  # fmt: skip
    """`check` may refuse the plan by raising. Also returns what was written, by the id of its item."""
    with changing(store, alone=True):
        check(plan := plan_apply(store, declared, prune=prune, reason=reason))
        changes = {item.entity_id: item.change for item in plan.items if item.change}
        if isinstance(store, SqlStore):
            entities = commit_grants(
                store, [*changes.values()], "apply", reason, removed=plan.removed, table=plan.before
            )
            written = dict(zip(changes, entities, strict=True))
        else:
            from daemon_runtime.admin.grants.write_order import write_in_order

            written = write_in_order(plan, changes, reason)
    if any(it.revision.fields.get("status", "active") != "active" for it in plan.changed):
        _end_approvals(store)
    return plan, written


def apply_grants(store: EntityStore, items: Iterable[Mapping[str, Any]]) -> list[Applied]:
    """Checks and upserts grants, roles and ACL rows. Returns the roles, then the grants."""
    plan, written = apply_declared(store, [*map(clean_item, items)])
    holders = (holder_of(GRANT, it.snapshot) for it in written.values() if it.entity_type == GRANT)
    stored = {it.grant.grant_id: it for it in local_grants(store.location, holders)}
    return [
        Applied(stored.get(entity.entity_id) or Role.from_fields(entity.entity_id, entity.snapshot), item.action)
        for item in plan.items
        if (entity := written[item.entity_id]).entity_type != ACL
    ]


def set_status(store: EntityStore, name: str, status: Status, reason: str = "", by: str = "") -> list[StoredGrant]:
    """Of one grant by id, or of all of a subject's. A revoked grant stays revoked.

    A second reason for the same status is added to the first. Without any, the grant says that `by` set it.
    """
    chosen, reason = find_grants(store, name), reason.strip()
    with changing(store):
        # Read again: another writer may have revoked it since the copy was made.
        grants = [AgentGrant.from_entity(it) for it in (store.get(it.grant.grant_id) for it in chosen) if it]
        changeable = [grant for grant in grants if grant.status != "revoked" or status == "revoked"]
        if not changeable:
            raise revoked_for_good(chosen[0].grant)
        verb, action = _STATUS_WORDS[status]
        changes = []
        for grant in changeable:
            earlier = str(grant.fields.get("status_reason") or "") if grant.status == status else ""
            stated = with_reason(earlier, reason) or f"{verb} by {by or operator_name(store.location.environ)}"
            changes.append(Change(GRANT, {"status": status, "status_reason": stated}, grant.grant_id))
        for entity in commit_policy(store, changes, action, reason, urgent=status != "active"):
            if entity.snapshot.get("status") != status:
                raise StoreError(f"the store still shows {entity.entity_id} as not {status}; run `grantgate doctor`")
    if status != "active":
        _end_approvals(store)
    return select(local_grants(store.location, (it.grant.holder for it in chosen)), name)


def _end_approvals(store: EntityStore) -> None:
    from daemon_runtime.admin.prompts.upkeep import end_lapsed  # loads the whole gate

    end_lapsed(store.location)


def with_reason(earlier: str, reason: str) -> str:
    return earlier if f"; {reason}; " in f"; {earlier}; " else "; ".join(filter(None, [earlier, reason]))


def delete_grants(store: EntityStore, name: str, reason: str = "") -> list[StoredGrant]:
    """The ended ones among the grants of that name. What they restricted is then restricted no longer."""
    chosen, now = find_grants(store, name), time.time()
    ended = [it for it in chosen if it.grant.state(now) != "active"]
    if not ended:
        raise InputError(f"the grant of {chosen[0].agent.subject} is live; end it first with `grantgate grant revoke`")
    # An agent without any grant would be permissive.
    gone = {it.grant.grant_id for it in ended}
    emptied = {it.agent.subject for it in ended if gone >= {grant.grant_id for grant in it.agent.grants}}
    flags = [Change(ENFORCED_FLAG, flag_fields(subject)) for subject in emptied]
    with changing(store):
        current = [*filter(None, map(store.get, gone))]
        if any(AgentGrant.from_entity(it).state(now) == "active" for it in current):
            raise InputError(f"the grant of {name} has just been made live again; see `grantgate grant history`")
        commit_grants(store, flags, "delete", reason, removed=current)
    return ended


def suspend_grant(entity_id: str, reason: str = "", *, store: EntityStore | None = None) -> bool:
    """Takes a grant's id, or a subject for all of its grants. Returns True, or raises GrantgateError."""
    return _set_status(store, entity_id, "suspended", reason)


def restore_grant(entity_id: str, reason: str = "", *, store: EntityStore | None = None) -> bool:
    return _set_status(store, entity_id, "active", reason)


def revoke_grant(entity_id: str, reason: str = "", *, store: EntityStore | None = None) -> bool:
    return _set_status(store, entity_id, "revoked", reason)


def _set_status(store: EntityStore | None, name: str, status: Status, reason: str) -> bool:
    with nullcontext(store) if store else closing(open_store()) as opened:
        return bool(set_status(opened, name, status, reason))
