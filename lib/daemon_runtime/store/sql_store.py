"""What the embedded store and PostgreSQL have in common: the meaning of a write, in SQL that both read."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from daemon_runtime.base.errors import StoreError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.database import Database
from daemon_runtime.store.entity_table import flag_fields, lacking_flags
from daemon_runtime.store.protocol import (
    ENFORCED_FLAG,
    RECORD,
    Change,
    Entity,
    Observation,
    Record,
    RecordQuery,
    Schema,
)
from daemon_runtime.store.record_sql import count_records, recorded_subjects
from daemon_runtime.store.schemas import entity_id_for, merged, our_schemas

POLICY_LOCK = "policy"
_PRUNE_BATCH = 10_000

# (entity_id, the fields as JSON text, observed_at)
ObservationRow = tuple[str, str, str]


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


class SqlStore(ABC):
    """A record's entity id is its `call_id`. Its observations are the journal's lines, and are not kept twice.

    A write reads and stores its entities in bulk, so that its round trips do not grow with its size.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._writer: int | None = None

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """All that this thread reads and writes inside is one transaction, which no other writer of policy overlaps."""
        if self._writer == threading.get_ident():
            yield
            return
        with self._database.transaction(POLICY_LOCK):
            self._writer = threading.get_ident()
            try:
                yield
            finally:
                self._writer = None

    @abstractmethod
    def records(self, query: RecordQuery) -> Iterator[Record]: ...

    @abstractmethod
    def _record(self, call_id: str) -> Record | None: ...

    @abstractmethod
    def _of_type(self, entity_type: str) -> list[Entity]: ...

    @abstractmethod
    def _with_ids(self, entity_ids: Sequence[str]) -> list[Entity]: ...

    @abstractmethod
    def _grants_and_flags(self, holders: Sequence[str]) -> list[Entity]: ...

    @abstractmethod
    def _put(self, entities: Sequence[Entity], observations: Sequence[ObservationRow]) -> None: ...

    def entities(self, entity_type: str) -> list[Entity]:
        if entity_type == RECORD:
            return [Entity(record["call_id"], RECORD, record) for record in self.records(RecordQuery())]
        return self._of_type(entity_type)

    def count(self, query: RecordQuery) -> int:
        return count_records(self._database, query)

    def recorded_subjects(self) -> list[str]:
        return recorded_subjects(self._database)

    def get(self, entity_id: str) -> Entity | None:
        if record := self._record(entity_id):
            return Entity(entity_id, RECORD, record)
        return next(iter(self._with_ids([entity_id])), None)

    def write(self, changes: Sequence[Change]) -> list[Entity]:
        with self.exclusive():
            written = self._observe(changes)
            grants_and_roles = [entity for entity in written if entity.entity_type != ENFORCED_FLAG]
            unflagged = lacking_flags(grants_and_roles, self._of_type, self._grants_and_flags)
            self._observe([Change(ENFORCED_FLAG, flag_fields(holder)) for holder in unflagged])
        return written

    def remove(self, entity_ids: Sequence[str]) -> None:
        with self.exclusive():
            for entity_id in entity_ids:
                self._remove(entity_id)

    def delete(self, entity_id: str) -> None:
        self.remove([entity_id])

    def _remove(self, entity_id: str) -> None:
        self._database.query("DELETE FROM entities WHERE entity_id = ?", (entity_id,))

    def _observe(self, changes: Sequence[Change]) -> list[Entity]:
        schemas = {kind: self._writable_schema(kind) for kind in {change.entity_type for change in changes}}
        entity_ids = [it.entity_id or entity_id_for(schemas[it.entity_type], it.fields) for it in changes]
        known = {entity.entity_id: entity for entity in self._with_ids(entity_ids)}
        now = format_time(time.time())
        written, changed, observations = [], {}, []
        for entity_id, change in zip(entity_ids, changes, strict=True):
            current, text = known.get(entity_id), json_text(change.fields)
            if change.entity_id and (current is None or current.entity_type != change.entity_type):
                raise StoreError(f"there is no {change.entity_type} {entity_id}; list them to find its id")
            fields: dict[str, Any] = {**(current.snapshot if current else {}), **msgspec.json.decode(text)}
            snapshot = {key: value for key, value in fields.items() if value is not None}
            entity = Entity(entity_id, change.entity_type, snapshot)
            # As text, because to Python `1` equals `true`.
            if current is None or json_text(snapshot) != json_text(current.snapshot):
                known[entity_id] = changed[entity_id] = entity
                observations.append((entity_id, text, now))
            written.append(entity)
        if changed:
            self._put(list(changed.values()), observations)
        return written

    def _writable_schema(self, entity_type: str) -> Schema:
        schema = self.schema(entity_type)
        if schema is None or entity_type == RECORD:
            raise StoreError(f"cannot write a {entity_type}; register its schema, or use `deliver` for records")
        return schema

    def history(self, entity_id: str) -> list[Observation]:
        sql = "SELECT fields, observed_at FROM observations WHERE entity_id = ? ORDER BY rowid"
        return [Observation(msgspec.json.decode(fields), at) for fields, at in self._database.query(sql, (entity_id,))]

    def entity_types(self) -> list[str]:
        return [name for (name,) in self._database.query("SELECT entity_type FROM schemas ORDER BY entity_type")]

    def schema(self, entity_type: str) -> Schema | None:
        rows = self._database.query("SELECT schema FROM schemas WHERE entity_type = ?", (entity_type,))
        stored = msgspec.json.decode(rows[0][0], type=Schema) if rows else None
        ours = our_schemas().get(entity_type)
        return merged(stored, ours) if ours else stored

    def extend_schema(self, schema: Schema) -> None:
        with self.exclusive():
            self._database.query(
                "INSERT INTO schemas VALUES (?, ?) ON CONFLICT (entity_type) DO UPDATE SET schema = excluded.schema",
                (schema.entity_type, json_text(merged(self.schema(schema.entity_type), schema))),
            )

    def prune(self, before: str) -> int:
        # In steps, so that other writers get their turn.
        old = "SELECT call_id FROM records WHERE observed_at < ? LIMIT ?"
        sql = f"DELETE FROM records WHERE call_id IN ({old}) RETURNING 1"
        total = 0
        while removed := len(self._database.query(sql, (before, _PRUNE_BATCH))):
            total += removed
        return total
