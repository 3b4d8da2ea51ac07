"""Reads the journals for calls that have ended, with cursors of its own: a collector and the store fail apart.

The cursors move only after the collector has taken a batch, so an outage delays spans and loses none.
"""

import os
import time
from collections.abc import Callable
from contextlib import closing

import msgspec

from daemon_runtime.audit.chain import all_journal_ids, is_finished, open_journal, read_lines, time_prefix
from daemon_runtime.audit.follower import is_running
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.database import LocalDatabase
from daemon_runtime.home import Home
from daemon_runtime.store.protocol import Record, position
from daemon_runtime.sync.telemetry import SPANS_FILE

_TABLES = """
CREATE TABLE cursors (chain_id TEXT PRIMARY KEY, offset INTEGER NOT NULL, lines INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE running (call_id TEXT PRIMARY KEY, record BLOB NOT NULL)
"""
_LOCK = "spans"
_BATCH = 512
# Older calls are left out: tracing back ends refuse them, and a home may hold years.
_OLDEST_SECONDS = 86400
# A gateway never hears how a built-in ended, and its journal goes on for a day.
_LONGEST_CALL_SECONDS = 3600
# A journal takes records for a day at most.
_OLDEST_JOURNAL_SECONDS = _OLDEST_SECONDS + 2 * 86400


class ExportFailed(GrantgateError):
    pass


class SpanExport:
    def __init__(self, home: Home) -> None:
        try:
            from daemon_runtime.sync.telemetry.spans import SpanSender

            self._sender = SpanSender()
        except ImportError as error:
            raise ExportFailed(f"spans need {error.name}; run `pip install 'grantgate[otel]'`") from None
        except ValueError as error:
            raise ExportFailed(f"an OTEL_ variable cannot be read ({error}); correct it") from None
        self._home = home
        self._done: set[str] = set()
        """Journals that have no writer, and were exported to their end."""

    def run(self) -> int:
        """Exports every call that has ended, and says how many. Raises ExportFailed."""
        now = time.time()
        first = time_prefix(format_time(now - _OLDEST_JOURNAL_SECONDS))
        chain_ids = [it for it in all_journal_ids(self._home) if it >= first and it not in self._done]
        if not chain_ids:
            return 0
        with (
            self._home.locked(_LOCK),
            closing(LocalDatabase(self._home, SPANS_FILE, _TABLES, disposable=True)) as notes,
        ):
            exporting = _ExportRound(notes, self._send, format_time(now - _OLDEST_SECONDS), first)
            finished = {it for it in chain_ids if exporting.read(self._home, it)}
            exporting.close(set(chain_ids) - finished, format_time(now - _LONGEST_CALL_SECONDS))
        self._done |= finished
        return exporting.exported

    def _send(self, records: list[Record]) -> None:
        if not self._sender.send(records):
            raise ExportFailed("the collector did not take the spans, which wait; check OTEL_EXPORTER_OTLP_ENDPOINT")

    def close(self) -> None:
        self._sender.close()


class _ExportRound:
    def __init__(self, notes: LocalDatabase, send: Callable[[list[Record]], None], since: str, first: str) -> None:
        """`since` is the time of the oldest call to export, and `first` the id of the oldest journal that is read."""
        self._notes, self._send, self._since, self._first = notes, send, since, first
        self._cursors = {row[0]: row[1:] for row in notes.query("SELECT * FROM cursors")}
        self._running = {row[0]: msgspec.json.decode(row[1]) for row in notes.query("SELECT * FROM running")}
        self._saved = dict(self._running)
        self._moved: set[str] = set()
        self._ended: list[Record] = []
        self.exported = 0

    def read(self, home: Home, chain_id: str) -> bool:
        """Whether the journal is finished."""
        if (file := open_journal(home, chain_id)) is None:
            return True
        with file:
            finished = is_finished(file)
            size = os.fstat(file.fileno()).st_size
            for line in read_lines(file, chain_id, *self._cursors.get(chain_id, (0, 0))):
                if line.end > size:
                    break
                if line.record:
                    self._add(line.record)
                self._cursors[chain_id] = line.end, line.number + 1
                self._moved.add(chain_id)
                if len(self._ended) >= _BATCH:
                    self._flush()
        return finished

    def _add(self, line: Record) -> None:
        record = self._running.pop(line["call_id"], {}) | line
        if "result" in record and is_running(record):
            self._running[record["call_id"]] = record
        elif "result" in record and position(record)[0] >= self._since:
            self._ended.append(record)

    def close(self, live: set[str], awaited_since: str) -> None:
        """A call that is older than that, or whose journal is not among the `live`, is exported as it stands."""
        for call_id, record in list(self._running.items()):
            if record["chain_id"] not in live or position(record)[0] < awaited_since:
                self._moved.add(record["chain_id"])
                self._add({"call_id": call_id, "latency_ms": 0})
        if self._moved:
            self._flush()

    def _flush(self) -> None:
        for start in range(0, len(self._ended), _BATCH):
            self._send(self._ended[start : start + _BATCH])
        with self._notes.transaction() as execute:
            for chain_id in self._moved & self._cursors.keys():
                execute("INSERT OR REPLACE INTO cursors VALUES (?, ?, ?)", (chain_id, *self._cursors[chain_id]))
            execute("DELETE FROM cursors WHERE chain_id < ?", (self._first,))
            for call_id in self._saved.keys() - self._running.keys():
                execute("DELETE FROM running WHERE call_id = ?", (call_id,))
            for call_id, record in self._running.items():
                if record is not self._saved.get(call_id):
                    execute("INSERT OR REPLACE INTO running VALUES (?, ?)", (call_id, msgspec.json.encode(record)))
        self.exported += len(self._ended)
        self._ended, self._moved, self._saved = [], set(), dict(self._running)
