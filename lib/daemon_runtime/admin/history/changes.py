"""What the history holds, in one form for every store."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from daemon_runtime.admin.history.author import Author
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.exact_json import canonical
from daemon_runtime.policy.capability import NEOTOMA_OPS, entries_of
from daemon_runtime.policy.grant import FORMAT_KEY, identity_of, subject_of, thumbprint_of
from daemon_runtime.store.entity_table import holder_of
from daemon_runtime.store.protocol import ACL, ENFORCED_FLAG, GRANT, KEY, PIN, REVOCATION, ROLE, SETTING, Entity
from daemon_runtime.store.schemas import our_schemas
from daemon_runtime.store.sql_store import json_text

HISTORY, STEP = "policy_change", "migration_step"
# These two are kept in the home.
OPERATOR, TRUSTED_KEY = "operator", "trusted_key"
# No entity: a note that policy came from another store.
STORE_COPY = "store_copy"
# For each type, what people call it, and the field that names one.
_KINDS = {
    GRANT: ("grant", "match_sub"), ROLE: ("role", "role"), ACL: ("acl", "agent"), PIN: ("pin", "mcp_server"),
    KEY: ("key", "agent_sub"), REVOCATION: ("revocation", "agent_sub"), SETTING: ("setting", "setting"),
    ENFORCED_FLAG: ("enforced-once flag", "agent_sub"), STEP: ("migration step", "agent_sub"),
    OPERATOR: ("operator", "name"), TRUSTED_KEY: ("trusted key", "fingerprint"), STORE_COPY: ("from", "source"),
}  # fmt: skip
# How a store or a release keeps an entity, and what only a rollback or a review of pins reads.
_BOOKKEEPING = frozenset([
    FORMAT_KEY, "aauth_sub", "bound_thumbprint", "grantgate_removed", "last_used_at", "edits", "definitions",
    "former_ops",
])  # fmt: skip
_REVISIONS_IN_ONE_ENTITY = 100

Fields = dict[str, Any]


def plain_fields(entity_type: str, stored: Mapping[str, Any]) -> Fields:
    """The same for two entities that say the same, whichever store holds them."""
    fields = {name: value for name, value in stored.items() if name not in _BOOKKEEPING}
    if entity_type == GRANT:
        fields |= {"match_sub": subject_of(stored), "match_thumbprint": thumbprint_of(stored)}
        if (entries := all_capabilities(stored)) is not None:
            fields |= {"capabilities": entries, "tool_capabilities": None}
    return {name: value for name, value in fields.items() if value is not None}


def all_capabilities(stored: Mapping[str, Any]) -> list[Mapping[str, Any]] | None:
    """Neotoma's ops first. None if they cannot be read."""
    listed, apart = stored.get("capabilities"), stored.get("tool_capabilities")
    try:
        entries = entries_of([] if listed is None else listed)
        ours = entries if apart is None else entries_of(apart)
    except InputError:
        return None
    return [*(it for it in entries if it["op"] in NEOTOMA_OPS), *(it for it in ours if it["op"] not in NEOTOMA_OPS)]


def is_same(one: object, other: object) -> bool:
    """To Python, `1` equals `true`."""
    return one == other and (json_text(one) == json_text(other) or canonical(one) == canonical(other))


def key_of(entity_type: str, fields: Mapping[str, Any]) -> tuple[object, ...]:
    """Tells one entity from all others. Unlike its id, it is known before the write, and survives `store copy`."""
    if entity_type == GRANT:
        return GRANT, *identity_of(fields)
    if entity_type == ROLE:
        return ROLE, str(fields.get("role", "")).strip()
    schema = our_schemas().get(entity_type)
    return entity_type, str(fields.get(schema.identity[0] if schema else _KINDS[entity_type][1]))


class Revision(Struct, frozen=True):
    """One entity before and after, as `plain_fields` gives it. None where it did not exist."""

    entity_type: str
    before: Fields | None
    after: Fields | None

    @property
    def fields(self) -> Fields:
        return self.after or self.before or {}

    @property
    def kind(self) -> str:
        return "freeze" if self.entity_type == ACL and self.fields.get("freeze") else _KINDS[self.entity_type][0]

    @property
    def name(self) -> str:
        if self.entity_type == GRANT:
            return holder_of(GRANT, self.fields)
        return str(self.fields.get(_KINDS[self.entity_type][1], "*"))

    @property
    def key(self) -> tuple[object, ...]:
        return key_of(self.entity_type, self.fields)


def revisions_between(before: Sequence[Entity], after: Sequence[Entity]) -> list[Revision]:
    old, new = ({it.entity_id: plain_fields(it.entity_type, it.snapshot) for it in side} for side in (before, after))
    types = {entity.entity_id: entity.entity_type for entity in (*before, *after)}
    revisions = (Revision(kind, old.get(entity_id), new.get(entity_id)) for entity_id, kind in types.items())
    return [revision for revision in revisions if not is_same(revision.before, revision.after)]


class HistoryEntry(Struct, frozen=True):
    changed_at: str | None
    """None where the store kept no trace of when."""
    action: str
    reason: str
    author: Author | None
    """None for a change that was made directly in the store."""
    revision: Revision

    def as_json(self) -> dict[str, Any]:
        revision = self.revision
        return {
            "changed_at": self.changed_at, "action": self.action, "kind": revision.kind, "name": revision.name,
            "by": str(self.author or "unknown"), "author": self.author, "reason": self.reason,
            "before": revision.before, "after": revision.after,
        }  # fmt: skip


def to_stored(revisions: Sequence[Revision], changed_at: str, action: str, reason: str, author: Author) -> list[Fields]:
    """The fields of the `policy_change` entities for one command."""
    shared = {"changed_at": changed_at, "action": action, "reason": reason, **msgspec.structs.asdict(author)}
    shared = {name: value for name, value in shared.items() if value}
    size = _REVISIONS_IN_ONE_ENTITY
    return [
        {"change_id": os.urandom(12).hex(), **shared, "revisions": json_text(revisions[start : start + size])}
        for start in range(0, len(revisions), size)
    ]


class _StoredChange(Author, frozen=True, kw_only=True):
    changed_at: str
    action: str
    reason: str = ""
    revisions: str


def from_stored(fields: Mapping[str, Any]) -> list[HistoryEntry]:
    try:
        stored = msgspec.convert(fields, _StoredChange)
        revisions = msgspec.json.decode(stored.revisions, type=list[Revision])
    except msgspec.DecodeError as error:
        raise StoreError(
            f"the {HISTORY} {fields.get('change_id')} is damaged ({error}); correct or delete it"
        ) from None
    author = Author(stored.operator, stored.system_user, stored.system_host, stored.claimed_name)
    known = (it for it in revisions if it.entity_type in _KINDS)
    return [HistoryEntry(stored.changed_at, stored.action, stored.reason, author, it) for it in known]
