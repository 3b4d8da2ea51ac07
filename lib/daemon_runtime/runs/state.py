"""A run's marks, and which of its sub-agents made each call. All of the run's processes on this host share them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from daemon_runtime.database import Execute, LocalDatabase
from daemon_runtime.home import Home

Chain = tuple[str, ...]
"""The types of sub-agent that lead to a caller, outermost first."""

_CONVERSATIONS = """
CREATE TABLE IF NOT EXISTS conversations (
  name TEXT NOT NULL, run TEXT NOT NULL, at REAL NOT NULL, PRIMARY KEY (name, run));
CREATE INDEX IF NOT EXISTS conversations_of_run ON conversations (run);
CREATE INDEX IF NOT EXISTS conversations_by_age ON conversations (at)"""
_TABLES = f"""{_CONVERSATIONS};
CREATE TABLE marks (
  run TEXT NOT NULL, mark TEXT NOT NULL, set_by TEXT NOT NULL, at REAL NOT NULL, PRIMARY KEY (run, mark));
CREATE TABLE callers (
  run TEXT NOT NULL, use_id TEXT NOT NULL, chain TEXT NOT NULL, at REAL NOT NULL, PRIMARY KEY (run, use_id));
CREATE TABLE subagents (run TEXT NOT NULL, agent_id TEXT, type TEXT NOT NULL, chain TEXT NOT NULL, at REAL NOT NULL);
CREATE INDEX subagents_of_run ON subagents (run, agent_id);
CREATE INDEX marks_by_age ON marks (at);
CREATE INDEX callers_by_age ON callers (at);
CREATE INDEX subagents_by_age ON subagents (at)
"""
_DAY_SECONDS = 24 * 3600
# A forgotten caller denies, but a forgotten mark would allow. A run that is still read keeps its marks.
_KEPT_DAYS = {"marks": 365, "conversations": 365, "callers": 7, "subagents": 30}


class RunState:
    def __init__(self, home: Home) -> None:
        self._database = LocalDatabase(home, "runs.db", _TABLES, additions=_CONVERSATIONS)
        self._pruned_at = 0.0

    @contextmanager
    def _writing(self, now: float) -> Iterator[Execute]:
        with self._database.transaction() as execute:
            yield execute
            if now - self._pruned_at > _DAY_SECONDS:
                self._pruned_at = now
                for table, days in _KEPT_DAYS.items():
                    execute(f"DELETE FROM {table} WHERE at < ?", (now - days * _DAY_SECONDS,))

    def marks(self, run: str, now: float) -> dict[str, str]:
        """Each with the call that first set it. A conversation has those of all the runs that joined it."""
        runs = "run IN (SELECT ? UNION SELECT run FROM conversations WHERE name = ?)"
        rows = self._database.query(f"SELECT mark, set_by, at FROM marks WHERE {runs}", (run, run))
        if any(now - at > _DAY_SECONDS for _, _, at in rows):
            with self._writing(now) as execute:
                for table in ("marks", "conversations"):
                    execute(f"UPDATE {table} SET at = ? WHERE {runs}", (now, run, run))
        return {mark: set_by for mark, set_by, _ in rows}

    def mark(self, run: str, names: Iterable[str], set_by: str, now: float) -> None:
        if new := set(names) - self.marks(run, now).keys():
            with self._writing(now) as execute:
                for name in new:
                    execute("INSERT OR IGNORE INTO marks VALUES (?, ?, ?, ?)", (run, name, set_by, now))

    def join(self, run: str, conversations: Iterable[str], now: float) -> None:
        with self._writing(now) as execute:
            for name in conversations:
                execute("INSERT OR REPLACE INTO conversations VALUES (?, ?, ?)", (name, run, now))

    def note_caller(self, run: str, use_id: str, chain: Chain, now: float) -> None:
        """Should two callers use one id, both narrow it."""
        with self._writing(now) as execute:
            earlier = execute("SELECT chain FROM callers WHERE run = ? AND use_id = ?", (run, use_id))
            merged = _joined([*(_decoded(text) for (text,) in earlier), chain])
            execute("INSERT OR REPLACE INTO callers VALUES (?, ?, ?, ?)", (run, use_id, _encoded(merged), now))

    def caller(self, run: str, use_id: str) -> Chain | None:
        rows = self._database.query("SELECT chain FROM callers WHERE run = ? AND use_id = ?", (run, use_id))
        return _decoded(rows[0][0]) if rows else None

    def note_start(self, run: str, parent: Chain, kind: str, now: float) -> None:
        """A sub-agent of this type is about to start. The client does not say what its id will be."""
        with self._writing(now) as execute:
            execute("INSERT INTO subagents VALUES (?, NULL, ?, ?, ?)", (run, kind, _encoded(parent), now))

    def chain_of(self, run: str, agent_id: str, kind: str, now: float) -> Chain | None:
        """A new id takes one of the starts of its type. Where their parents differ, all of those narrow it."""
        known = "SELECT chain FROM subagents WHERE run = ? AND agent_id = ?"
        if not (rows := self._database.query(known, (run, agent_id))):
            with self._writing(now) as execute:
                unclaimed = "run = ? AND agent_id IS NULL AND type = ?"
                starts = execute(f"SELECT rowid, chain FROM subagents WHERE {unclaimed}", (run, kind))
                if starts and not execute(known, (run, agent_id)):
                    parents = _encoded(_joined([_decoded(text) for _, text in starts]))
                    execute(f"UPDATE subagents SET chain = ? WHERE {unclaimed}", (parents, run, kind))
                    execute("UPDATE subagents SET agent_id = ? WHERE rowid = ?", (agent_id, starts[0][0]))
                rows = execute(known, (run, agent_id))
        return (*_decoded(rows[0][0]), kind) if rows else None

    def close(self) -> None:
        self._database.close()


def _joined(chains: Sequence[Chain]) -> Chain:
    return chains[0] if len(set(chains)) == 1 else tuple(dict.fromkeys(kind for chain in chains for kind in chain))


def _encoded(chain: Chain) -> str:
    return msgspec.json.encode(chain).decode()


def _decoded(text: str) -> Chain:
    return msgspec.json.decode(text, type=Chain)
