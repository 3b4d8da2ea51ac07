"""Checks this home's journals against their hash chains, against what was shipped, and against the store."""

import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from hashlib import sha256

from msgspec import Struct

from daemon_runtime.audit.chain import Line, all_journal_ids, open_journal, read_journal, read_lines
from daemon_runtime.audit.progress import Cursor, Progress
from daemon_runtime.audit.tally import Cleared, awaits_outcome, clear_intact, clear_journals, comparable, journal_of
from daemon_runtime.base.progress import report_progress, tracked
from daemon_runtime.home import SHIPPING_LOCK, Home
from daemon_runtime.store.protocol import PRUNED_BEFORE, SETTING, EntityStore, Record, RecordQuery, position, setting_of

_MOST_PROBLEMS = 1000


class TrailProblem(Struct, frozen=True):
    chain_id: str
    line: int | None
    """From 1, as an editor counts."""
    problem: str


class VerifyReport(Struct):
    journals: int = 0
    records: int = 0
    problems: list[TrailProblem] = []

    def add(self, chain_id: str, number: int | None, problem: str) -> None:
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(TrailProblem(chain_id, None if number is None else number + 1, problem))


def verify(home: Home, store: EntityStore | None, processes: int = 1) -> VerifyReport:
    """Without a store, only the journals are checked. Shipping waits meanwhile; calls do not.

    With several `processes` this one may fork, so it must have no other threads.
    """
    # Only reads, so it makes no lock. Without one, nothing was ever shipped, unless that began meanwhile.
    if not home.lock_path(SHIPPING_LOCK).exists():
        report = _verify(home, store, processes)
        if not home.lock_path(SHIPPING_LOCK).exists():
            return report
    with home.locked(SHIPPING_LOCK):
        return _verify(home, store, processes)


def _verify(home: Home, store: EntityStore | None, processes: int, *, in_bulk: bool = True) -> VerifyReport:
    report = VerifyReport()
    # A temporary database holds each call's possible states, so memory does not grow with the trail.
    with closing(Progress(home)) as progress, closing(sqlite3.connect("")) as states:
        states.execute("CREATE TABLE states (call_id, digest, chain_id, line, observed_at, shipped, seen)")
        cursors = {chain_id: Cursor(chain_id) for chain_id in all_journal_ids(home)} | progress.cursors()
        since = (store and setting_of(store.entities(SETTING), PRUNED_BEFORE)) or ""
        if store is None:
            cleared = clear_intact(home, cursors, processes)
        else:
            cleared = clear_journals(store, cursors, since, processes) if in_bulk else Cleared({}, since)
        report.journals, report.records = len(cleared.calls), sum(cleared.calls.values())
        cursors = {chain_id: cursor for chain_id, cursor in cursors.items() if chain_id not in cleared.calls}
        calls = _CallStates(states, store.location.url if store else None)
        for _, cursor in tracked(sorted(cursors.items()), "Checking journals line by line"):
            lines = _checked_lines(home, cursor, report)
            if store:
                calls.add(cursor, lines)
            else:
                deque(lines, maxlen=0)
        if store:
            if cleared.calls and any(
                journal_of(store, it) in cleared.calls for it in calls.amended_late - cleared.amended
            ):
                # A journal was cleared without one of its calls' ends.
                return _verify(home, store, processes, in_bulk=False)
            states.execute("CREATE INDEX by_call ON states (call_id)")
            if calls.amended_late:
                states.executemany("DELETE FROM states WHERE call_id = ?", [(it,) for it in calls.amended_late])
                for chain_id, cursor in sorted(cursors.items()):
                    calls.add(cursor, read_journal(home, chain_id), late_only=True)
            states.executemany("DELETE FROM states WHERE call_id = ?", [(row.call_id,) for row in progress.set_aside()])
            if cleared.rest_since is not None:
                stored = store.records(RecordQuery(since=cleared.rest_since or None))
                rest = (record for record in stored if str(record.get("chain_id")) not in cleared.calls)
                _compare(rest, home, states, set(cursors), report)
            _find_missing(states, since, report)
    return report


class _CallStates:
    """Notes each call as it stands after each of its lines. Only the calls that await an outcome stay in memory."""

    def __init__(self, states: sqlite3.Connection, store_url: str | None) -> None:
        self._states, self._store_url = states, store_url
        self._running: dict[str, Record] = {}
        self.amended_late: set[str] = set()
        """Calls with a line after they seemed over, such as a second outcome. They take a second pass."""

    def add(self, cursor: Cursor, lines: Iterable[Line], *, late_only: bool = False) -> None:
        shipped_lines = cursor.lines if cursor.store == self._store_url else 0
        rows = (
            (record["call_id"], _digest(record), cursor.chain_id, number, position(record)[0], number < shipped_lines)
            for number, record in self._merged(lines, late_only)
        )
        self._states.executemany("INSERT INTO states VALUES (?, ?, ?, ?, ?, ?, 0)", rows)

    def _merged(self, lines: Iterable[Line], late_only: bool) -> Iterator[tuple[int, Record]]:
        for line in lines:
            if line.record is None or (late_only and line.record["call_id"] not in self.amended_late):
                continue
            call_id = line.record["call_id"]
            record = {**self._running.pop(call_id, {}), **line.record}
            if "result" not in record:
                self.amended_late.add(call_id)
                continue
            if late_only or awaits_outcome(record):
                self._running[call_id] = record
            yield line.number, record


def _digest(record: Record) -> bytes:
    return sha256(comparable(record)).digest()[:16]


def _checked_lines(home: Home, cursor: Cursor, report: VerifyReport) -> Iterator[Line]:
    chain_id = cursor.chain_id
    file = open_journal(home, chain_id)
    if file is None:
        report.add(chain_id, None, "the journal was removed")
        return
    report.journals += 1
    previous, reached_cursor = b"", cursor.lines == 0
    with file:
        for line in read_lines(file, chain_id):
            if not line.follows(previous) or (line.number == 0 and chain_id.encode() not in line.text):
                report.add(chain_id, line.number, "the line was edited or moved, or the one before it was removed")
            previous = line.hash
            reached_cursor = reached_cursor or (line.number + 1, line.hash) == (cursor.lines, cursor.hash)
            report.records += "result" in (line.record or ())
            yield line
    if not reached_cursor:
        report.add(chain_id, cursor.lines - 1, "the journal was cut short or rewritten after this line was shipped")


def _compare(
    stored: Iterable[Record], home: Home, states: sqlite3.Connection, chain_ids: set[str], report: VerifyReport
) -> None:
    home_id = f"-{home.id}-"
    for count, record in enumerate(stored):
        if count % 1000 == 0:
            report_progress(f"Comparing the store: {count:,} records")
        chain_id, call_id = str(record.get("chain_id")), record["call_id"]
        known = states.execute(
            "UPDATE states SET seen = 1 WHERE call_id = ? RETURNING rowid, digest, shipped, chain_id, line", (call_id,)
        ).fetchall()
        if not known:
            if chain_id in chain_ids or home_id in chain_id:
                report.add(chain_id, None, f"the store holds call {call_id}, which is in no journal")
            continue
        known.sort()
        # The store holds the last state that was shipped, or a later one if a crash came before the cursor moved.
        first = max((index for index, state in enumerate(known) if state[2]), default=0)
        if _digest(record) not in [state[1] for state in known[first:]]:
            report.add(known[0][3], known[0][4], f"the store's record of call {call_id} differs from the journal's")


def _find_missing(states: sqlite3.Connection, since: str, report: VerifyReport) -> None:
    missing = states.execute(
        "SELECT call_id, chain_id, min(line) FROM states"
        " WHERE shipped AND NOT seen AND observed_at >= ? GROUP BY call_id",
        (since,),
    )
    for call_id, chain_id, number in missing:
        report.add(chain_id, number, f"call {call_id} was shipped, and the store no longer holds it")
