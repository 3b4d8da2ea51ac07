"""A run's marks, and which of its sub-agents made each call. All of the run's processes on this host share them."""

from collections.abc import Iterable

import msgspec

from daemon_runtime.database import LocalDatabase
from daemon_runtime.home import Home

_TABLES = """
CREATE TABLE marks (
  run TEXT NOT NULL, mark TEXT NOT NULL, set_by TEXT NOT NULL, set_at REAL NOT NULL, PRIMARY KEY (run, mark));
CREATE TABLE callers (
  run TEXT NOT NULL, use_id TEXT NOT NULL, subagents TEXT NOT NULL, noted_at REAL NOT NULL, PRIMARY KEY (run, use_id))
"""


class RunState:
    def __init__(self, home: Home) -> None:
        self._database = LocalDatabase(home, "runs.db", _TABLES)

    def marks(self, run: str) -> dict[str, str]:
        """Each with the call that first set it."""
        return dict(self._database.query("SELECT mark, set_by FROM marks WHERE run = ?", (run,)))

    def mark(self, run: str, names: Iterable[str], set_by: str, now: float) -> None:
        if new := set(names) - self.marks(run).keys():
            with self._database.transaction() as execute:
                for name in new:
                    execute("INSERT OR IGNORE INTO marks VALUES (?, ?, ?, ?)", (run, name, set_by, now))

    def note_caller(self, run: str, use_id: str, subagents: tuple[str, ...], now: float) -> None:
        with self._database.transaction() as execute:
            row = (run, use_id, msgspec.json.encode(subagents).decode(), now)
            execute("INSERT OR IGNORE INTO callers VALUES (?, ?, ?, ?)", row)

    def caller(self, run: str, use_id: str) -> tuple[str, ...] | None:
        rows = self._database.query("SELECT subagents FROM callers WHERE run = ? AND use_id = ?", (run, use_id))
        return msgspec.json.decode(rows[0][0], type=tuple[str, ...]) if rows else None

    def close(self) -> None:
        self._database.close()
