"""The default store: one SQLite file in the home. Gates read it directly, so a change binds the very next call."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from daemon_runtime.errors import StoreError
from daemon_runtime.findings import Finding
from daemon_runtime.store.entity_table import EntityTable, holder_of, mark_fields
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import GRANT, MARK, RECORD, Change, Entity, Observation, Record, RecordQuery, Schema
from daemon_runtime.store.record_sql import stream_records
from daemon_runtime.store.schemas import entity_id_for, merged, our_schemas
from daemon_runtime.timestamps import format_time

_WATCH_SECONDS = 0.1
_PRUNE_BATCH = 10_000


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()


class EmbeddedStore:
    """A record's entity id is its `call_id`. Its observations are the journal's lines, and are not kept twice."""

    batch_size = 2000

    def __init__(self, location: StoreLocation) -> None:
        self.location = location
        self._table = EntityTable(location)
        self._database = self._table.database

    def entities(self, entity_type: str) -> list[Entity]:
        if entity_type == RECORD:
            return [Entity(record["call_id"], RECORD, record) for record in self.records(RecordQuery())]
        return self._table.of_type(entity_type)

    def get(self, entity_id: str) -> Entity | None:
        rows = self._database.query("SELECT snapshot FROM records WHERE call_id = ?", (entity_id,))
        return Entity(entity_id, RECORD, msgspec.json.decode(rows[0][0])) if rows else self._table.get(entity_id)

    def write(self, changes: Sequence[Change]) -> list[Entity]:
        with self._database.transaction():
            written = [self._observe(change) for change in changes]
            holders = (holder_of(GRANT, entity.snapshot) for entity in written if entity.entity_type == GRANT)
            for holder in self._table.lacking_marks(holders):
                self._observe(Change(MARK, mark_fields(holder)))
        return written

    def _observe(self, change: Change) -> Entity:
        schema = self.schema(change.entity_type)
        if schema is None or change.entity_type == RECORD:
            raise StoreError(f"cannot write a {change.entity_type}; register its schema, or use `deliver` for records")
        entity_id = change.entity_id or entity_id_for(schema, change.fields)
        current = self._table.get(entity_id)
        if change.entity_id and (current is None or current.entity_type != change.entity_type):
            raise StoreError(f"there is no {change.entity_type} {entity_id}; list them to find its id")
        fields: dict[str, Any] = {**(current.snapshot if current else {}), **msgspec.json.decode(_text(change.fields))}
        entity = Entity(
            entity_id, change.entity_type, {key: value for key, value in fields.items() if value is not None}
        )
        if entity != current:
            self._table.put(entity)
            self._database.query(
                "INSERT INTO observations VALUES (?, ?, ?)", (entity_id, _text(change.fields), format_time(time.time()))
            )
        return entity

    def delete(self, entity_id: str) -> None:
        with self._database.transaction():
            self._table.remove(entity_id)

    def history(self, entity_id: str) -> list[Observation]:
        sql = "SELECT fields, observed_at FROM observations WHERE entity_id = ? ORDER BY rowid"
        return [Observation(msgspec.json.decode(fields), at) for fields, at in self._database.query(sql, (entity_id,))]

    def schema(self, entity_type: str) -> Schema | None:
        rows = self._database.query("SELECT schema FROM schemas WHERE entity_type = ?", (entity_type,))
        stored = msgspec.json.decode(rows[0][0], type=Schema) if rows else None
        ours = our_schemas().get(entity_type)
        return merged(stored, ours) if ours else stored

    def extend_schema(self, schema: Schema) -> None:
        with self._database.transaction() as execute:
            extended = merged(self.schema(schema.entity_type), schema)
            execute("INSERT OR REPLACE INTO schemas VALUES (?, ?)", (schema.entity_type, _text(extended)))

    def deliver(self, records: Sequence[Record]) -> dict[str, str]:
        rows = [
            (
                record["call_id"],
                record.get("observed_at", ""),
                record.get("agent_sub"),
                record.get("operator"),
                _text(record),
            )
            for record in records
        ]
        refused = {}
        with self._database.transaction():
            for row in rows:
                try:
                    self._database.connection.execute(
                        "INSERT INTO records VALUES (?, ?, ?, ?, ?) ON CONFLICT (call_id) DO UPDATE SET"
                        " observed_at = max(observed_at, excluded.observed_at),"
                        " agent_sub = coalesce(excluded.agent_sub, agent_sub),"
                        " operator = coalesce(excluded.operator, operator),"
                        " snapshot = json_patch(snapshot, excluded.snapshot)",
                        row,
                    )
                except (sqlite3.ProgrammingError, sqlite3.IntegrityError, OverflowError) as error:
                    refused[row[0]] = f"a field has the wrong type ({error})"
        return refused

    def records(self, query: RecordQuery) -> Iterator[Record]:
        return stream_records(self._database, "records", query)

    def prune(self, before: str) -> int:
        # In steps, so that other writers get their turn.
        sql = "DELETE FROM records WHERE rowid IN (SELECT rowid FROM records WHERE observed_at < ? LIMIT ?) RETURNING 1"
        total = 0
        while removed := len(self._database.query(sql, (before, _PRUNE_BATCH))):
            total += removed
        return total

    def policy_stamp(self) -> str:
        return str(self._table.state()["policy_version"])

    def watch(self, stop: threading.Event) -> Iterator[None]:
        seen = None
        while not stop.is_set():
            if (version := self.policy_stamp()) != seen:
                seen = version
                yield
            stop.wait(_WATCH_SECONDS)

    def diagnose(self) -> Iterator[Finding]:
        # Not the records: there may be millions, and `audit verify` reads them all.
        if (verdict := self._database.query("PRAGMA quick_check(entities)")[0][0]) != "ok":
            yield Finding("store", "fail", f"{self._database.path} is damaged ({verdict}); restore it from a backup")

    def close(self) -> None:
        self._table.close()


def open_store(location: StoreLocation) -> EmbeddedStore:
    return EmbeddedStore(location)
