"""What applying some grants, roles and ACL rows would write. It only reads."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct

from daemon_runtime.admin.acl import ANSWERED, PARTS, is_freeze, new_row
from daemon_runtime.admin.grants.declared import type_of
from daemon_runtime.admin.grants.renaming import with_renames
from daemon_runtime.admin.history.changes import Fields, Revision, is_same, key_of, plain_fields
from daemon_runtime.admin.history.policy_state import PolicyState
from daemon_runtime.admin.history.writing import fields_after
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.exact_json import digest
from daemon_runtime.base.progress import tracked
from daemon_runtime.gate.agents import read_agents
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.policy.acl import AclRow
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.store.entity_table import holder_of
from daemon_runtime.store.protocol import ACL, GRANT, POLICY_TYPES, ROLE, Change, Entity, EntityStore

# Applying a grant sets these, or removes them where it has none.
_DECLARED = ("enforcement", "expires_at", "recipients", "roles", "deny", "files", "hosts", "env", "subagents")
_UNFINISHED = "unfinished apply"


class PlannedItem(Struct, frozen=True):
    action: str
    """created, updated, unchanged, or for what `--prune` ends, revoked or removed."""
    entity_id: str
    """In the plan's `after`. One that is yet to be created has a stand-in."""
    revision: Revision
    change: Change | None = None


class ApplyPlan:
    def __init__(self, store: EntityStore) -> None:
        self.store = store
        self.before = PolicyState(entity for kind in POLICY_TYPES for entity in store.entities(kind))
        self.items: list[PlannedItem] = []
        self.notes: list[str] = []
        self.declared: Sequence[Fields] = ()

    @cached_property
    def hold_mark(self) -> str:
        """The `created_by` of the rows that deny an agent while these very items are half written."""
        return f"{_UNFINISHED} {digest(sorted(map(digest, self.declared)))[:12]}"

    @property
    def changed(self) -> list[PlannedItem]:
        return [item for item in self.items if item.action != "unchanged"]

    @property
    def removed(self) -> list[Entity]:
        return [self.before.by_id[item.entity_id] for item in self.items if item.action == "removed"]

    @cached_property
    def after(self) -> PolicyState:
        entities = dict(self.before.by_id)
        for item in self.changed:
            if (fields := item.revision.after) is None:
                del entities[item.entity_id]
            else:
                entities[item.entity_id] = Entity(item.entity_id, item.revision.entity_type, fields)
        return PolicyState(entities.values())

    def add(self, change: Change, action: str = "updated") -> None:
        kind, current = change.entity_type, self.before.get(change.entity_id or "")
        if current and is_same({**current.snapshot, **change.fields}, current.snapshot):
            # Most of a large folder, so its fields are not worked out twice.
            fields = plain_fields(kind, current.snapshot)
            self.items.append(PlannedItem("unchanged", current.entity_id, Revision(kind, fields, fields), change))
            return
        before = plain_fields(kind, current.snapshot) if current else None
        after = fields_after(self.store, kind, current.snapshot if current else {}, change.fields)
        action = "created" if current is None else "unchanged" if is_same(before, after) else action
        entity_id = change.entity_id or f"new-{len(self.items)}"
        self.items.append(PlannedItem(action, entity_id, Revision(kind, before, after), change))

    def remove(self, entity: Entity) -> None:
        revision = Revision(entity.entity_type, plain_fields(entity.entity_type, entity.snapshot), None)
        self.items.append(PlannedItem("removed", entity.entity_id, revision))


def plan_apply(store: EntityStore, declared: Iterable[Fields], *, prune: bool = False, reason: str = "") -> ApplyPlan:
    """`declared` have been cleaned. A grant keeps its status and capabilities unless new ones are given."""
    plan = ApplyPlan(store)
    plan.declared = declared = list(declared)
    by = operator_name(store.location.environ)
    stored = [it for kind in (GRANT, ROLE, ACL) for it in plan.before.of_type(kind) if kind != ACL or not is_freeze(it)]
    by_key = {_key(entity.entity_type, entity.snapshot): entity for entity in stored}
    # Roles first: a store that writes one entity at a time then never shows a grant without its role.
    typed = sorted(((type_of(fields), fields) for fields in declared), key=lambda pair: pair[0] != ROLE)
    for kind, fields in tracked(typed, "Planning"):
        current = by_key.get(_key(kind, fields))
        if kind == GRANT:
            plan.add(_grant_change(plan, current, fields, reason))
        elif current:
            plan.add(Change(kind, {} if kind == ACL else _update(plan, current.snapshot, fields), current.entity_id))
        else:
            plan.add(new_row(fields, by) if kind == ACL else Change(ROLE, fields))
    named = {item.entity_id for item in plan.items}
    unnamed = [entity for entity in stored if entity.entity_id not in named]
    if prune:
        if all(kind != GRANT for kind, _ in typed):
            raise InputError("nothing here is a grant, so --prune would end every agent; name the folder of all grants")
        _prune(plan, unnamed, reason)
    for row in () if prune else unnamed:
        if (mark := str(row.snapshot.get("created_by"))).startswith(_UNFINISHED) and mark == plan.hold_mark:
            plan.remove(row)
    return plan


def _key(entity_type: str, fields: Mapping[str, Any]) -> object:
    if entity_type == ACL:
        row = AclRow.from_fields("", fields)
        return tuple(getattr(row, part) for part in PARTS)
    return key_of(entity_type, fields)


def _grant_change(plan: ApplyPlan, current: Entity | None, fields: Fields, reason: str) -> Change:
    fields, holder = dict(fields), holder_of(GRANT, fields)
    if "roles" in fields:
        # To move entries into a role is to take them out of the grant.
        fields = {"capabilities": [], **fields, "roles": fields["roles"] or None}
    was = str(current.snapshot.get("status")).strip().lower() if current else "active"
    if current and was == "revoked" != fields.get("status"):
        raise revoked_for_good(AgentGrant.from_entity(current))
    if was == "suspended" and fields.get("status") == "active":
        del fields["status"]
        plan.notes.append(
            f"{holder} stays suspended, although its file says active; only `grantgate grant restore` lifts that"
        )
    stated = fields.pop("status_reason", None)
    if fields.get("status", "active") not in (was, "active"):
        fields["status_reason"] = stated or reason or f"{fields['status']} by its file"
    if current is None:
        return Change(GRANT, {"label": holder, "status": "active", "capabilities": []} | fields)
    if "capabilities" not in fields and AgentGrant.from_entity(current).permissions.grants_anything:
        plan.notes.append(
            f"{holder} keeps its capabilities, since its file lists none; write `capabilities: []` for none"
        )
    return Change(GRANT, _update(plan, current.snapshot, fields), current.entity_id)


def _update(plan: ApplyPlan, current: Mapping[str, Any], fields: Mapping[str, Any]) -> Fields:
    replaced = [*_DECLARED, *(["tool_capabilities"] if "capabilities" in fields else [])]
    return with_renames(current, {key: None for key in replaced if key in current} | dict(fields), plan.notes)


def _prune(plan: ApplyPlan, unnamed: Sequence[Entity], reason: str) -> None:
    """A grant is revoked and not deleted, so that its agent is denied, and what it restricted stays restricted."""
    roles = {str(it.snapshot.get("role")).strip(): it for it in unnamed if it.entity_type == ROLE}
    kept = [
        AgentGrant.from_entity(it.revision.fields) for it in plan.items if roles and it.revision.entity_type == GRANT
    ]
    for grant in (grant for grant in kept if not grant.is_revoked):
        if lost := roles.keys() & grant.named_roles:
            raise InputError(
                f"{grant.holder} names the role `{min(lost)}`, which --prune would remove; add the role's file"
            )
    # An agent that goes on is denied everything if an ended grant of its own loses a role.
    going_on = read_agents(plan.before, {grant.holder for grant in kept if not grant.is_revoked})
    ending = {entity.entity_id for entity in unnamed}
    ended = (it for agent in going_on.values() for it in agent.grants if it.is_revoked or it.grant_id in ending)
    needed = {name: grant.holder for grant in ended for name in grant.named_roles}
    for entity in unnamed:
        if entity.entity_type == GRANT:
            if not AgentGrant.from_entity(entity).is_revoked:
                fields = {"status": "revoked", "status_reason": ": ".join(filter(None, ["pruned", reason]))}
                plan.add(Change(GRANT, fields, entity.entity_id), "revoked")
        elif entity.snapshot.get(ANSWERED):
            plan.notes.append(f"the ACL row {entity.entity_id} stays, since a person answered a prompt with it")
        elif entity.entity_type == ROLE and (name := str(entity.snapshot.get("role")).strip()) in needed:
            plan.notes.append(f"the role {name} stays until the ended grant of {needed[name]} is deleted")
        else:
            plan.remove(entity)


def revoked_for_good(grant: AgentGrant) -> InputError:
    return InputError(
        f"the grant of {grant.holder} is revoked, and that is final;"
        f" run `grantgate grant delete {grant.grant_id}`, then apply a new one"
    )
