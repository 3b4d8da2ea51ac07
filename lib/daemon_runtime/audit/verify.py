"""Checks this home's journals against their hash chains, against what was shipped, and against the store."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from hashlib import sha256

from msgspec import Struct

from daemon_runtime.audit.chain import all_journal_ids, open_journal, read_lines
from daemon_runtime.audit.progress import Cursor, Progress
from daemon_runtime.base.exact_json import canonical
from daemon_runtime.home import Home
from daemon_runtime.store.protocol import PRUNED_BEFORE, SETTING, EntityStore, Record, RecordQuery, position, setting_of
from daemon_runtime.store.schemas import our_schemas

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


def verify(home: Home, store: EntityStore | None) -> VerifyReport:
    """Without a store, only the journals are checked. Shipping waits meanwhile; calls do not."""
    report = VerifyReport()
    # A temporary database holds each call's possible states, so memory does not grow with the trail.
    with home.locked("shipping"), closing(Progress(home)) as progress, closing(sqlite3.connect("")) as states:
        states.execute("CREATE TABLE states (call_id, digest, chain_id, line, observed_at, shipped, seen)")
        cursors = progress.cursors()
        chain_ids = sorted({*all_journal_ids(home), *cursors})
        running: dict[str, Record] = {}
        for chain_id in chain_ids:
            cursor = cursors.get(chain_id, Cursor(chain_id))
            in_store = cursor.lines if store and cursor.store == store.location.url else 0
            rows = (
                (record["call_id"], _digest(record), chain_id, number, position(record)[0], number < in_store)
                for number, record in _states(home, cursor, running, report)
            )
            states.executemany("INSERT INTO states VALUES (?, ?, ?, ?, ?, ?, 0)", rows)
        if store:
            states.execute("CREATE INDEX by_call ON states (call_id)")
            states.executemany("DELETE FROM states WHERE call_id = ?", [(row.call_id,) for row in progress.set_aside()])
            _compare(store, states, set(chain_ids), report)
    return report


def _digest(record: Record) -> bytes:
    known = our_schemas()["tool_call_observation"].fields
    # Some stores write 2.0 as 2.
    fields = {name: float(value) if type(value) is int else value for name, value in record.items() if name in known}
    return sha256(canonical(fields)).digest()[:16]


def _states(
    home: Home, cursor: Cursor, running: dict[str, Record], report: VerifyReport
) -> Iterator[tuple[int, Record]]:
    """Checks one chain, and yields each call as it stands after each of its lines."""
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
            if line.record is None:
                continue
            call_id = line.record["call_id"]
            report.records += "result" in line.record
            record = {**running.pop(call_id, {}), **line.record}
            if record.get("outcome") == "unknown" and "latency_ms" not in record:
                running[call_id] = record
            if "result" in record:
                yield line.number, record
    if not reached_cursor:
        report.add(chain_id, cursor.lines - 1, "the journal was cut short or rewritten after this line was shipped")


def _compare(store: EntityStore, states: sqlite3.Connection, chain_ids: set[str], report: VerifyReport) -> None:
    since = setting_of(store.entities(SETTING), PRUNED_BEFORE)
    home_id = f"-{store.location.home.id}-"
    for record in store.records(RecordQuery(since=since)):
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
    missing = states.execute(
        "SELECT call_id, chain_id, min(line) FROM states"
        " WHERE shipped AND NOT seen AND observed_at >= ? GROUP BY call_id",
        (since or "",),
    )
    for call_id, chain_id, number in missing:
        report.add(chain_id, number, f"call {call_id} was shipped, and the store no longer holds it")
