"""The default store: one SQLite file in the home. Gates read it directly, so a change binds the very next call."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from math import inf
from operator import itemgetter

import msgspec

from daemon_runtime.base.findings import Finding
from daemon_runtime.home import LOSS_REMEDY
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import Entity, Record, RecordQuery
from daemon_runtime.store.record_sql import LATER_INDEXES, count_records, stream_records
from daemon_runtime.store.sql_store import ObservationRow, SqlStore, json_text

_WATCH_SECONDS = 0.1


class EmbeddedStore(SqlStore):
    batch_size = 2000

    def __init__(self, location: StoreLocation) -> None:
        self.location = location
        self._table = EntityTable(location)
        self._file = self._table.database
        super().__init__(self._table)

    def _of_type(self, entity_type: str) -> list[Entity]:
        return self._table.of_type(entity_type)

    def _with_ids(self, entity_ids: Sequence[str]) -> list[Entity]:
        return [*filter(None, map(self._table.get, entity_ids))]

    def _grants_and_flags(self, holders: Sequence[str]) -> list[Entity]:
        return self._table.grants_and_flags(holders)

    def _put(self, entities: Sequence[Entity], observations: Sequence[ObservationRow]) -> None:
        for entity in entities:
            self._table.put(entity)
        self._file.connection.executemany("INSERT INTO observations VALUES (?, ?, ?)", observations)

    def _remove(self, entity_id: str) -> None:
        self._table.remove(entity_id)

    def _record(self, call_id: str) -> Record | None:
        rows = self._file.query("SELECT snapshot FROM records WHERE call_id = ?", (call_id,))
        return msgspec.json.decode(rows[0][0]) if rows else None

    def deliver(self, records: Sequence[Record]) -> dict[str, str]:
        refused = {}
        with self._table.transaction():
            for statement in LATER_INDEXES:
                self._file.connection.execute(statement)
            for record in records:
                indexed = record.get("observed_at", ""), record.get("agent_sub"), record.get("operator")
                try:
                    self._file.connection.execute(
                        "INSERT INTO records VALUES (?, ?, ?, ?, ?) ON CONFLICT (call_id) DO UPDATE SET"
                        " observed_at = max(observed_at, excluded.observed_at),"
                        " agent_sub = coalesce(excluded.agent_sub, agent_sub),"
                        " operator = coalesce(excluded.operator, operator),"
                        " snapshot = json_patch(snapshot, excluded.snapshot)",
                        (record["call_id"], *indexed, json_text(record)),
                    )
                except (sqlite3.ProgrammingError, sqlite3.IntegrityError, OverflowError) as error:
                    refused[record["call_id"]] = f"a field has the wrong type ({error})"
            self._table.set_state(deliveries=self.deliveries() + 1)
        return refused

    def deliveries(self) -> int:
        """Counts the batches of records, and so goes back when the file is restored."""
        return int(self._table.state().get("deliveries", 0))

    def records(self, query: RecordQuery) -> Iterator[Record]:
        return stream_records(self._file, "records", query)

    def count(self, query: RecordQuery) -> int:
        return count_records(self._file, query)

    def record_texts(self) -> Iterator[tuple[str, bytes]]:
        """Each record's time and JSON, in the order in which they lie on the disk."""
        sql = "SELECT rowid, observed_at, CAST(snapshot AS BLOB) FROM records WHERE rowid > ? ORDER BY rowid LIMIT ?"
        last: float = -inf
        while rows := self._file.query(sql, (last, self.batch_size)):
            last = rows[-1][0]
            yield from map(itemgetter(1, 2), rows)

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
        if (verdict := self._file.query("PRAGMA quick_check(entities)")[0][0]) != "ok":
            yield Finding("store", "fail", f"{self._file.path} is damaged ({verdict}); {LOSS_REMEDY}")

    def close(self) -> None:
        self._table.close()


def open_store(location: StoreLocation) -> EmbeddedStore:
    return EmbeddedStore(location)
