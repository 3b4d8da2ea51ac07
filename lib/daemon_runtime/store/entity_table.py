"""Entities in SQLite, indexed by whom they concern. The embedded store and the copy of a remote one are both this."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import chain
from typing import Any

import msgspec

from daemon_runtime.base.environment import EMBEDDED
from daemon_runtime.base.errors import StoreError
from daemon_runtime.database import LocalDatabase
from daemon_runtime.policy.acl import AclRow, is_glob
from daemon_runtime.policy.grant import AgentGrant, key_holder, mode_of, subject_of, thumbprint_of
from daemon_runtime.store.location import StoreLocation, followed
from daemon_runtime.store.protocol import ACL, ENFORCED_FLAG, GRANT, KEY, POLICY_TYPES, REVOCATION, Entity
from daemon_runtime.store.schemas import name_digest

EVERYONE = ""
FORMAT_VERSION = 1

# Records have a table of their own, as there are millions, and are read by time.
_TABLES = """
CREATE TABLE state (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
INSERT INTO state VALUES ('policy_version', 0);
CREATE TABLE schemas (entity_type TEXT PRIMARY KEY, schema TEXT NOT NULL);
CREATE TABLE entities (
  entity_id TEXT PRIMARY KEY, entity_type TEXT NOT NULL, holder TEXT NOT NULL, snapshot TEXT NOT NULL);
CREATE INDEX entities_by_holder ON entities (entity_type, holder);
CREATE TABLE observations (entity_id TEXT NOT NULL, fields TEXT NOT NULL, observed_at TEXT NOT NULL);
CREATE INDEX observations_by_entity ON observations (entity_id);
CREATE TABLE records (
  call_id TEXT NOT NULL UNIQUE, observed_at TEXT NOT NULL, agent_sub TEXT, operator TEXT, snapshot TEXT NOT NULL);
CREATE INDEX records_by_time ON records (observed_at, call_id);
CREATE INDEX records_by_agent ON records (agent_sub, observed_at, call_id);
CREATE INDEX records_by_operator ON records (operator, observed_at, call_id)
"""


def holder_of(entity_type: str, fields: Mapping[str, Any]) -> str:
    """The one agent that an entity concerns, so that a gate need not read the others'."""
    if entity_type == GRANT:
        return subject_of(fields) or key_holder(thumbprint_of(fields) or "")
    if entity_type == ACL:
        agent = AclRow.from_fields("", fields).agent
        return EVERYONE if is_glob(agent) else agent
    subject = fields.get("agent_sub")
    return subject if entity_type in (ENFORCED_FLAG, KEY, REVOCATION) and isinstance(subject, str) else EVERYONE


def flag_fields(holder: str, enforced: bool = True) -> dict[str, Any]:
    return {"mark_id": name_digest(holder), "agent_sub": holder, "enforced": enforced}


def is_raised_flag(entity: Entity) -> bool:
    """Only an explicit `false` lifts an enforced-once flag."""
    return entity.entity_type == ENFORCED_FLAG and entity.snapshot.get("enforced") is not False


def lacks_flag(held: Sequence[Entity]) -> bool:
    """Of one holder's grants and flags: whether the grants enforce it, and no enforced-once flag says so yet."""
    grants = (AgentGrant.from_entity(entity) for entity in held if entity.entity_type == GRANT)
    return not any(map(is_raised_flag, held)) and mode_of(grants) == "enforced"


class EntityTable:
    def __init__(self, location: StoreLocation) -> None:
        home = location.home
        name = f"copy-{name_digest(location.url)[:12]}.db" if location.is_remote else "store.db"
        path, remembered = home.path / name, followed(home)
        if not location.is_remote and remembered == EMBEDDED and not (path.exists() and path.stat().st_size):
            raise StoreError(
                f"the embedded store {path} is gone; restore it,"
                f" or remove {home.path / 'follows'} to start an empty one"
            )
        self.database = LocalDatabase(home, name, _TABLES, version=FORMAT_VERSION)
        # Naming the embedded store once must not make a home forget its remote one.
        if remembered is None or (location.is_remote and (location.has_credentials or remembered == EMBEDDED)):
            location.remember()

    def state(self) -> dict[str, Any]:
        return dict(self.database.query("SELECT name, value FROM state"))

    def set_state(self, **values: object) -> None:
        rows = ", ".join(["(?, ?)"] * len(values))
        self.database.query(f"INSERT OR REPLACE INTO state VALUES {rows}", [*chain(*values.items())])

    def touch(self) -> None:
        """Makes every gate in the home read its policy again before its next call."""
        self.database.query("UPDATE state SET value = value + 1 WHERE name = 'policy_version'")

    def _select(self, where: str, *parameters: str) -> list[Entity]:
        sql = f"SELECT entity_id, entity_type, snapshot FROM entities WHERE {where} ORDER BY rowid"
        try:
            return [
                Entity(entity_id, entity_type, msgspec.json.decode(snapshot, type=dict[str, Any]))
                for entity_id, entity_type, snapshot in self.database.query(sql, parameters)
            ]
        except msgspec.DecodeError as error:
            raise StoreError(f"{self.database.path} is damaged ({error}); restore it from a backup") from error

    def get(self, entity_id: str) -> Entity | None:
        return next(iter(self._select("entity_id = ?", entity_id)), None)

    def of_type(self, entity_type: str) -> list[Entity]:
        return self._select("entity_type = ?", entity_type)

    def held_by(self, entity_type: str, *holders: str) -> list[Entity]:
        return self._select(f"entity_type = ? AND holder IN ({', '.join('?' * len(holders))})", entity_type, *holders)

    def digest_of(self, *entity_types: str) -> str | None:
        """Differs whenever any entity of these types does, and costs no decoding. None if there are none."""
        sql = "SELECT entity_id || entity_type || snapshot FROM entities WHERE entity_type = ? ORDER BY rowid"
        texts = [row[0] for entity_type in entity_types for row in self.database.query(sql, (entity_type,))]
        return sha256("\n".join(texts).encode()).hexdigest() if texts else None

    def put(self, entity: Entity) -> None:
        holder, text = holder_of(entity.entity_type, entity.snapshot), msgspec.json.encode(entity.snapshot).decode()
        self.database.query(
            "INSERT INTO entities VALUES (?, ?, ?, ?)"
            " ON CONFLICT (entity_id) DO UPDATE SET holder = excluded.holder, snapshot = excluded.snapshot",
            (entity.entity_id, entity.entity_type, holder, text),
        )
        if entity.entity_type in POLICY_TYPES:
            self.touch()

    def remove(self, entity_id: str) -> None:
        self.database.query("DELETE FROM entities WHERE entity_id = ?", (entity_id,))
        self.touch()

    def lacking_flags(self, holders: Iterable[str]) -> list[str]:
        """Those of `holders` whom their grants enforce, and no enforced-once flag says so yet."""
        return [holder for holder in dict.fromkeys(holders) if lacks_flag(self.grants_and_flags(holder))]

    def grants_and_flags(self, holder: str) -> list[Entity]:
        return [*self.held_by(GRANT, holder), *self.held_by(ENFORCED_FLAG, holder)]

    def close(self) -> None:
        self.database.close()
