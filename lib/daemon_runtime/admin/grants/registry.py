"""Lists and changes the grants in a store. Each change binds this host's next call."""

from collections.abc import Iterable, Mapping
from contextlib import closing, nullcontext
from typing import Any

from msgspec import Struct

from daemon_runtime.admin.grants.validation import clean_grant
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.gate.agents import Agent, read_agents
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.policy.grant import AgentGrant, Mode, Status, identity_of
from daemon_runtime.store.backends import open_store
from daemon_runtime.store.entity_table import EntityTable, holder_of
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import GRANT, Change, Entity, EntityStore
from daemon_runtime.sync.refresh import commit, refresh

# Applying a grant sets these, or removes them where it has none.
_DECLARED = ("enforcement", "expires_at", "recipients")


class StoredGrant(Struct, frozen=True):
    grant: AgentGrant
    agent: Agent

    @property
    def entity(self) -> Entity:
        return Entity(self.grant.grant_id, GRANT, dict(self.grant.fields))

    @property
    def mode(self) -> Mode:
        return self.agent.mode


class Applied(Struct, frozen=True):
    stored: StoredGrant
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


def apply_grants(store: EntityStore, grants: Iterable[Mapping[str, Any]]) -> list[Applied]:
    """Upserts by identity, all or none. A grant keeps its status and its capabilities unless new ones are given."""
    refresh(store)
    with closing(EntityTable(store.location)) as table:
        existing = {identity_of(entity.snapshot): entity for entity in table.of_type(GRANT)}
    changes, before = [], []
    for fields in map(clean_grant, grants):
        current = existing.get(identity_of(fields))
        if current is None:
            defaults = {"label": holder_of(GRANT, fields), "status": "active", "capabilities": []}
            changes.append(Change(GRANT, defaults | fields))
        elif (grant := AgentGrant.from_entity(current)).status == "revoked" and fields.get("status") != "revoked":
            raise _revoked(grant)
        else:
            changes.append(Change(GRANT, _update(current.snapshot, fields), current.entity_id))
        before.append(current)
    written = commit(store, changes)
    stored = {
        it.grant.grant_id: it for it in local_grants(store.location, (holder_of(GRANT, it.snapshot) for it in written))
    }
    return [
        Applied(stored[entity.entity_id], "created" if old is None else "unchanged" if old == entity else "updated")
        for old, entity in zip(before, written, strict=True)
    ]


def _update(current: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    replaced = [*_DECLARED, *(["tool_capabilities"] if "capabilities" in fields else [])]
    return {key: None for key in replaced if key in current} | dict(fields)


def set_status(store: EntityStore, name: str, status: Status, reason: str) -> list[StoredGrant]:
    """Of one grant by id, or of all of a subject's. A revoked grant stays revoked."""
    chosen = find_grants(store, name)
    changeable = [it for it in chosen if it.grant.status != "revoked"]
    if not changeable and status != "revoked":
        raise _revoked(chosen[0].grant)
    changes = [Change(GRANT, {"status": status, "status_reason": reason}, it.grant.grant_id) for it in changeable]
    for entity in commit(store, changes):
        if entity.snapshot.get("status") != status:
            raise StoreError(f"the store still shows {entity.entity_id} as not {status}; run `grantgate doctor`")
    return select(local_grants(store.location, (it.grant.holder for it in chosen)), name)


def suspend_grant(entity_id: str, reason: str = "", *, store: EntityStore | None = None) -> bool:
    """Takes a grant's id, or a subject for all of its grants. Returns True, or raises GrantgateError."""
    return _set_status(store, entity_id, "suspended", reason)


def restore_grant(entity_id: str, reason: str = "", *, store: EntityStore | None = None) -> bool:
    return _set_status(store, entity_id, "active", reason)


def revoke_grant(entity_id: str, reason: str = "", *, store: EntityStore | None = None) -> bool:
    return _set_status(store, entity_id, "revoked", reason)


def _set_status(store: EntityStore | None, name: str, status: Status, reason: str) -> bool:
    with nullcontext(store) if store else closing(open_store()) as opened:
        return bool(set_status(opened, name, status, reason or f"set to {status} by {operator_name()}"))


def _revoked(grant: AgentGrant) -> InputError:
    return InputError(
        f"the grant of {grant.holder} is revoked, and that is final;"
        " write a new one under another `match_sub` or `match_iss`"
    )
