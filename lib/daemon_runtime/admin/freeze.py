"""One stop for many agents. A freeze is an ACL row of its own, so lifting it leaves all else as it was."""

from contextlib import closing

from msgspec import Struct

from daemon_runtime.admin.acl import checked_pattern, is_freeze, new_row
from daemon_runtime.admin.grants.registry import with_reason
from daemon_runtime.admin.history.writing import changing, commit_policy
from daemon_runtime.admin.prompts.upkeep import end_lapsed
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.acl import AclRow, listed, names_match
from daemon_runtime.store.entity_table import EntityTable, holder_of
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import ACL, ENFORCED_FLAG, GRANT, KEY, Change, Entity, EntityStore
from daemon_runtime.store.schemas import name_digest


class NotFrozen(InputError):
    pass


class Freeze(Struct, frozen=True):
    agents: str
    """A subject or a glob."""
    reason: str
    frozen_by: str | None
    frozen_at: str | None

    @classmethod
    def from_entity(cls, entity: Entity) -> "Freeze":
        fields = entity.snapshot
        row = AclRow.from_fields(entity.entity_id, fields)
        return cls(row.agent, row.freeze, fields.get("created_by"), fields.get("created_at"))

    def covers(self, agent: str) -> bool:
        return names_match(agent, self.agents, generous=True)


def local_freezes(location: StoreLocation) -> list[Freeze]:
    """As the home last saw them."""
    with closing(EntityTable(location)) as table:
        return [Freeze.from_entity(entity) for entity in table.of_type(ACL) if is_freeze(entity)]


def stops_a_known_agent(location: StoreLocation, frozen: Freeze) -> bool:
    """It stops any agent that matches, but one that matches none with a grant is most likely mistyped."""
    with closing(EntityTable(location)) as table:
        entities = (entity for entity_type in (GRANT, ENFORCED_FLAG, KEY) for entity in table.of_type(entity_type))
        return any(frozen.covers(holder_of(it.entity_type, it.snapshot)) for it in entities)


def _rows_of(store: EntityStore, glob: str) -> list[Entity]:
    rows = filter(is_freeze, store.entities(ACL))
    return [row for row in rows if Freeze.from_entity(row).agents.casefold() == glob.casefold()]


def freeze(store: EntityStore, glob: str, reason: str, by: str) -> Freeze:
    """Freezing the same agents again adds the reason to the first."""
    glob, reason = checked_pattern("agent", glob), reason.strip()
    if not listed(glob):
        raise InputError("the agent is only commas; give a name or a glob")
    if not reason:
        raise InputError("a freeze needs a reason, which its agents are told; give one")
    with changing(store):
        if row := next(iter(_rows_of(store, glob)), None):
            change = Change(ACL, {"freeze": with_reason(Freeze.from_entity(row).reason, reason)}, row.entity_id)
        else:
            parts = {"operator": "*", "agent": glob, "tool": "*", "effect": "deny"}
            change = new_row({"rule_id": name_digest("freeze", glob), **parts, "freeze": reason}, by)
        [written] = commit_policy(store, [change], "freeze", reason, urgent=True)
    end_lapsed(store.location)
    return Freeze.from_entity(written)


def unfreeze(store: EntityStore, glob: str, reason: str = "") -> Freeze:
    """Lifts the freeze of exactly that glob. Any other stays, whomever it covers."""
    glob = checked_pattern("agent", glob)
    with changing(store):
        if not (rows := _rows_of(store, glob)):
            raise NotFrozen(f"there is no freeze of `{glob}`; name one as `grantgate freeze --list` shows it")
        commit_policy(store, [], "unfreeze", reason, removed=rows)
    return Freeze.from_entity(rows[0])
