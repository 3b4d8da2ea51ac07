"""The `EntityStore` on PostgreSQL."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import msgspec

from daemon_runtime.base.errors import StoreUnavailable
from daemon_runtime.base.findings import Finding
from daemon_runtime.store.entity_table import holder_of
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.postgres.connection import Connection, NotPermitted, NotSetUp, Rejected, conninfo_of
from daemon_runtime.store.protocol import ENFORCED_FLAG, GRANT, RECORD, Entity, Record, RecordQuery, Schema
from daemon_runtime.store.record_sql import stream_records
from daemon_runtime.store.sql_store import ObservationRow, SqlStore, json_text

_TIMEOUT_SECONDS = 30.0
_WATCH_SECONDS = 0.25
# A connection that only listens would never learn that the other end is gone.
_PROBE_SECONDS = 3.0
_POOLED_POLL_SECONDS = 0.5
_STAMP = "SELECT policy_stamp FROM state"
# The broker takes a prompt for abandoned after 5 s, by the clock of whoever looks.
_MOST_SKEW_SECONDS = 2.0
_UNALTERABLE = "the store holds this call already, and an agent's host may only add the end of its own calls"

# `jsonb` cannot hold NUL, which an agent can put in a tool's name. It is kept as this noncharacter and a `0`.
_ESCAPE = "\uffff"


def _pack(records: Sequence[Record]) -> str:
    text = json_text(records).replace(_ESCAPE, _ESCAPE * 2)
    if r"\u0000" not in text:
        return text
    return re.sub(r"\\\\|(\\u0000)", lambda match: _ESCAPE + "0" if match[1] else match[0], text)


def _unpack(text: str) -> Record:
    if _ESCAPE in text:
        text = re.sub(f"{_ESCAPE}([0{_ESCAPE}])", lambda match: r"\u0000" if match[1] == "0" else _ESCAPE, text)
    record: Record = msgspec.json.decode(text)
    return record


class PostgresStore(SqlStore):
    batch_size = 2000

    def __init__(self, location: StoreLocation) -> None:
        self.location = location
        self._conninfo = conninfo_of(location)
        self.connection = Connection(location.url, self._conninfo, _TIMEOUT_SECONDS)
        super().__init__(self.connection)

    def _select(self, where: str, *parameters: object) -> list[Entity]:
        sql = f"SELECT entity_id, entity_type, snapshot FROM entities WHERE {where} ORDER BY rowid"
        return [
            Entity(entity_id, entity_type, msgspec.json.decode(snapshot, type=dict[str, Any]))
            for entity_id, entity_type, snapshot in self.connection.query(sql, parameters)
        ]

    def _of_type(self, entity_type: str) -> list[Entity]:
        return self._select("entity_type = ?", entity_type)

    def _with_ids(self, entity_ids: Sequence[str]) -> list[Entity]:
        return self._select("entity_id IN (SELECT json_array_elements_text(?))", json_text(entity_ids))

    def _grants_and_flags(self, holders: Sequence[str]) -> list[Entity]:
        where = "entity_type IN (?, ?) AND holder IN (SELECT json_array_elements_text(?))"
        return self._select(where, GRANT, ENFORCED_FLAG, json_text(holders))

    def _put(self, entities: Sequence[Entity], observations: Sequence[ObservationRow]) -> None:
        # Rows travel as one JSON array, which is far quicker to encode than arrays of SQL's.
        rows = [
            (it.entity_id, it.entity_type, holder_of(it.entity_type, it.snapshot), json_text(it.snapshot))
            for it in entities
        ]
        self.connection.query(
            "INSERT INTO entities SELECT it->>0, it->>1, it->>2, (it->>3)::json FROM jsonb_array_elements(?) it"
            " ON CONFLICT (entity_id) DO UPDATE SET holder = excluded.holder, snapshot = excluded.snapshot",
            (json_text(rows),),
        )
        self.connection.query(
            "INSERT INTO observations SELECT it->>0, it->>1, it->>2 FROM jsonb_array_elements(?) it",
            (json_text(observations),),
        )

    def entity_types(self) -> list[str]:
        # Asked before a copy, which would otherwise take one host's records for all of them.
        if not self.connection.query("SELECT is_operator()")[0][0]:
            raise NotPermitted(f"this role sees only a part of {self.location.url}; use an operator's credentials")
        return super().entity_types()

    def schema(self, entity_type: str) -> Schema | None:
        try:
            return super().schema(entity_type)
        except NotSetUp:
            return None

    def extend_schema(self, schema: Schema) -> None:
        try:
            self.policy_stamp()
        except NotSetUp:
            # A worker registers this type unasked. It must never make an empty store, in which all are permissive.
            if schema.entity_type == RECORD:
                raise
            self.set_up()
        super().extend_schema(schema)

    def set_up(self) -> None:
        from daemon_runtime.store.postgres.setup import set_up

        set_up(self.connection)

    def deliver(self, records: Sequence[Record]) -> dict[str, str]:
        by_call: dict[str, Record] = {}
        for record in records:
            call_id = record["call_id"]
            by_call[call_id] = by_call[call_id] | record if call_id in by_call else record
        return self._deliver(list(by_call.values()))

    def _deliver(self, records: Sequence[Record]) -> dict[str, str]:
        try:
            return {
                call_id: _UNALTERABLE for (call_id,) in self.connection.query("SELECT deliver(?)", [_pack(records)])
            }
        except Rejected as rejected:
            # One record that can never be stored must not hold back the others.
            if len(records) == 1:
                return {records[0]["call_id"]: str(rejected)}
        half = len(records) // 2
        return self._deliver(records[:half]) | self._deliver(records[half:])

    def _record(self, call_id: str) -> Record | None:
        rows = self.connection.query("SELECT snapshot FROM records WHERE call_id = ?", (call_id,))
        return _unpack(rows[0][0]) if rows else None

    def records(self, query: RecordQuery) -> Iterator[Record]:
        return stream_records(self.connection, "records", query, _unpack)

    def policy_stamp(self) -> str:
        return str(self.connection.query(_STAMP)[0][0])

    def watch(self, stop: threading.Event) -> Iterator[None]:
        with closing(Connection(self.location.url, self._conninfo, _PROBE_SECONDS)) as listener:
            while not stop.is_set():
                try:
                    yield from self._listen(listener, stop)
                except StoreUnavailable:
                    stop.wait(_WATCH_SECONDS)

    def _listen(self, listener: Connection, stop: threading.Event) -> Iterator[None]:
        seen = None
        while not stop.is_set():
            listens = listener.listen("grantgate_policy")
            link = listener.link()
            # A new listener yields too, which tells a worker that an outage is over.
            if seen != (seen := (listener.query(_STAMP), link if listens else None)):
                yield
            if not listens:
                stop.wait(_POOLED_POLL_SECONDS if link.is_pooled else _PROBE_SECONDS)
                continue
            probe_at = time.monotonic() + _PROBE_SECONDS
            while not stop.is_set() and time.monotonic() < probe_at:
                if listener.is_notified(_WATCH_SECONDS):
                    break

    def diagnose(self) -> Iterator[Finding]:
        link, started = self.connection.link(), time.time()
        [(now, role, is_operator, fsync)] = self.connection.query(
            "SELECT seconds_now(), session_user, is_operator(), current_setting('fsync')"
        )
        yield Finding("role", "ok", f"{role}, with the rights of {'an operator' if is_operator else 'an agent host'}")
        if (skew := max(started - now, now - time.time())) > _MOST_SKEW_SECONDS:
            detail = f"this host's clock is {skew:.0f} s from the database's, so prompts may vanish; set both by NTP"
            yield Finding("clock", "fail", detail)
        if self.connection.query("SELECT to_regclass('run_notes') IS NULL")[0][0]:
            detail = "an earlier release set it up, so no call can ask for consent; run `grantgate store setup`"
            yield Finding("store", "fail", detail)
        if fsync != "on":
            yield Finding("store", "warn", "the server runs with fsync off, so a crash can lose records; turn it on")
        if link.is_pooled:
            yield Finding("store", "ok", f"through a pooler, so policy is polled every {_POOLED_POLL_SECONDS:g} s")
        if link.is_crowded:
            detail = "most of its connections are in use, so calls take turns; allow more, or put a pooler in front"
            yield Finding("store", "warn", detail)
        if not link.is_private:
            yield Finding("store", "warn", "the connection is not encrypted; add ?sslmode=verify-full to the URL")

    def close(self) -> None:
        self.connection.close()
