"""Entities in SQLite, indexed by whom they concern. The embedded store and the copy of a remote one are both this."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from daemon_runtime.base import environment
from daemon_runtime.base.environment import EMBEDDED
from daemon_runtime.base.errors import StoreError
from daemon_runtime.base.spelling import visible_form
from daemon_runtime.database import Execute, LocalDatabase
from daemon_runtime.home import LOSS_REMEDY, Home
from daemon_runtime.policy.acl import AclRow, is_glob
from daemon_runtime.policy.grant import AgentGrant, key_holder, mode_of, subject_of, thumbprint_of
from daemon_runtime.policy.role import Role
from daemon_runtime.store.location import FOLLOWS, StoreLocation, followed
from daemon_runtime.store.protocol import ACL, ENFORCED_FLAG, GRANT, KEY, POLICY_TYPES, REVOCATION, ROLE, Entity
from daemon_runtime.store.schemas import name_digest

EVERYONE = ""
# No capital, space, star, comma or bracket, and nothing beyond ASCII.
_PLAIN = b"abcdefghijklmnopqrstuvwxyz0123456789!\"#$%&'()+-./:;<=>?@_`{|}~"
FORMAT_VERSION = 1
STORE_FILE = "store.db"
COPY_PREFIX = "copy-"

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


def _is_unusual(name: str) -> bool:
    return bool(name.encode().translate(None, _PLAIN))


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


def roles_among(entities: Iterable[Entity]) -> dict[str, Role]:
    """By name. Of two with one name, neither can be trusted."""
    roles: dict[str, Role] = {}
    for entity in entities:
        role = Role.from_fields(entity.entity_id, entity.snapshot)
        problem = "the store holds two roles of this name; delete one" if role.name in roles else role.problem
        roles[role.name] = replace(role, problem=problem)
    return roles


def lacking_flags(
    changed: Sequence[Entity], of_type: Callable[[str], list[Entity]], held_by: Callable[[list[str]], list[Entity]]
) -> list[str]:
    """The holders whom these changes leave enforced, and of whom no enforced-once flag says so yet.

    `held_by` gives the grants and flags of some holders.
    """
    touched = [it for it in changed if it.entity_type in (GRANT, ENFORCED_FLAG)]
    if any(it.entity_type == ROLE for it in changed):
        touched += (grant for grant in of_type(GRANT) if grant.snapshot.get("roles"))
    grants: dict[str, list[Entity]] = defaultdict(list)
    flagged = set()
    for entity in held_by(sorted({holder_of(it.entity_type, it.snapshot) for it in touched})):
        if entity.entity_type == GRANT:
            grants[holder_of(GRANT, entity.snapshot)].append(entity)
        elif is_raised_flag(entity):
            flagged.add(holder_of(ENFORCED_FLAG, entity.snapshot))
    roles = roles_among(of_type(ROLE)) if any(it.snapshot.get("roles") for its in grants.values() for it in its) else {}
    # Parsed one holder at a time, since a large fleet's parsed grants take much memory.
    unflagged = ((holder, map(AgentGrant.from_entity, its)) for holder, its in grants.items() if holder not in flagged)
    return [holder for holder, its in unflagged if mode_of(its, roles, time.time()) == "enforced"]


def _has_followed_a_remote_store(home: Home) -> bool:
    return any(name.startswith(COPY_PREFIX) for name in home.manifest()) or any(home.path.glob(f"{COPY_PREFIX}*.db"))


class EntityTable:
    def __init__(self, location: StoreLocation) -> None:
        self._holders: dict[tuple[object, tuple[str, ...]], dict[str, list[str]]] = {}
        self._location = location
        home, remembered = location.home, followed(location.home)
        name = f"{COPY_PREFIX}{name_digest(location.url)[:12]}.db" if location.is_remote else STORE_FILE
        if not location.is_remote and remembered is None and _has_followed_a_remote_store(home):
            raise StoreError(
                f"{home.path / FOLLOWS} is gone, which named this home's store;"
                f" run `grantgate sync` with that store's credentials, or {LOSS_REMEDY}"
            )
        self.database = LocalDatabase(home, name, _TABLES, version=FORMAT_VERSION, disposable=location.is_remote)
        # A home without a manifest shows in these ways that it had a store.
        was_made = remembered == EMBEDDED or location.environ.get(environment.DISPATCHED)
        if was_made and not (location.is_remote or self.database.exists or name in home.manifest()):
            raise StoreError(f"{self.database.path} is gone or empty; {LOSS_REMEDY}")

    def create(self) -> None:
        """Makes the file if need be, and makes its store the one that this home follows."""
        self.database.create()
        location, remembered = self._location, followed(self._location.home)
        # Naming the embedded store once must not make a home forget its remote one.
        if remembered is None or (location.is_remote and (location.has_credentials or remembered == EMBEDDED)):
            location.remember()

    @contextmanager
    def transaction(self, lock: str = "", /) -> Iterator[Execute]:
        self.create()
        with self.database.transaction() as execute:
            yield execute
        self.database.empty_log()

    def query(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        return self.database.query(sql, parameters)

    def state(self) -> dict[str, Any]:
        return dict(self.database.query("SELECT name, value FROM state"))

    def set_state(self, **values: object) -> None:
        rows = ", ".join(["(?, ?)"] * len(values))
        self.database.query(f"INSERT OR REPLACE INTO state VALUES {rows}", [*chain(*values.items())])

    def touch(self) -> None:
        """Makes every gate in the home read its policy again before its next call."""
        # Not a counter, which would come back to the same value after a restore.
        self.database.query("UPDATE state SET value = abs(random() / 2048) WHERE name = 'policy_version'")

    def _select(self, where: str, *parameters: str) -> list[Entity]:
        sql = f"SELECT entity_id, entity_type, snapshot FROM entities WHERE {where} ORDER BY rowid"
        try:
            return [
                Entity(entity_id, entity_type, msgspec.json.decode(snapshot, type=dict[str, Any]))
                for entity_id, entity_type, snapshot in self.database.query(sql, parameters)
            ]
        except msgspec.DecodeError as error:
            raise StoreError(f"{self.database.path} is damaged ({error}); {LOSS_REMEDY}") from error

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

    def holders_like(self, subject: str, *entity_types: str) -> list[str]:
        """The holders that differ from `subject` only in what is easily mistyped, and all lists and patterns."""
        key = self.state()["policy_version"], entity_types
        if key not in self._holders:
            marks = ", ".join("?" * len(entity_types))
            by_form: dict[str, list[str]] = defaultdict(list)
            # A plain holder is found through the index, so only the others need a table.
            # As one value, since SQLite's own GLOB takes several times as long over a large fleet.
            sql = f"SELECT json_group_array(holder) FROM entities WHERE entity_type IN ({marks})"
            [(listed,)] = self.database.query(sql, entity_types)
            holders: list[str] = msgspec.json.decode(listed)
            for holder in dict.fromkeys(filter(_is_unusual, holders)) if _is_unusual("".join(holders)) else ():
                by_form["*" if "*" in holder or "," in holder else visible_form(holder)].append(holder)
            self._holders = {other: it for other, it in self._holders.items() if other[0] == key[0]} | {key: by_form}
        by_form, form = self._holders[key], visible_form(subject)
        return list(dict.fromkeys([subject, form, *by_form.get(form, ()), *by_form.get("*", ())]))

    def grants_and_flags(self, holders: Iterable[str]) -> list[Entity]:
        return [it for holder in holders for kind in (GRANT, ENFORCED_FLAG) for it in self.held_by(kind, holder)]

    def close(self) -> None:
        self.database.close()
