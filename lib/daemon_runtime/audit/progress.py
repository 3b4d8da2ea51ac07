"""How far each journal has been shipped, and the records that were set aside."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import astuple

from daemon_runtime.database import LocalDatabase
from daemon_runtime.home import Home

PROGRESS_FILE = "shipping.db"
_TABLES = """
CREATE TABLE cursors (
  chain_id TEXT PRIMARY KEY, offset INTEGER NOT NULL, lines INTEGER NOT NULL, hash BLOB NOT NULL, store TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE set_aside (
  chain_id TEXT NOT NULL, line INTEGER NOT NULL, call_id TEXT, reason TEXT NOT NULL, PRIMARY KEY (chain_id, line));
CREATE INDEX set_aside_by_call ON set_aside (call_id)
"""
# Added to a file that lacks it.
_DELIVERIES = "CREATE TABLE IF NOT EXISTS deliveries (store TEXT PRIMARY KEY, count INTEGER NOT NULL)"


class Cursor(Struct, frozen=True):
    chain_id: str
    offset: int = 0
    lines: int = 0
    hash: bytes = b""
    """Of the last line shipped: a journal that is later cut short no longer reaches it."""
    store: str = ""


class SetAside(Struct, frozen=True):
    """The line itself stays in its journal, which is then never pruned."""

    chain_id: str
    line: int
    call_id: str | None
    reason: str


class Progress:
    def __init__(self, home: Home) -> None:
        self._database = LocalDatabase(home, PROGRESS_FILE, _TABLES, disposable=True)

    def cursor(self, chain_id: str) -> Cursor:
        rows = self._database.query("SELECT * FROM cursors WHERE chain_id = ?", (chain_id,))
        return Cursor(*rows[0]) if rows else Cursor(chain_id)

    def cursors(self) -> dict[str, Cursor]:
        return {row[0]: Cursor(*row) for row in self._database.query("SELECT * FROM cursors")}

    def set_aside(self) -> list[SetAside]:
        return [SetAside(*row) for row in self._database.query("SELECT * FROM set_aside ORDER BY chain_id, line")]

    def advance(self, cursors: Iterable[Cursor], set_aside: Iterable[SetAside]) -> None:
        with self._database.transaction() as execute:
            for cursor in cursors:
                execute("INSERT OR REPLACE INTO cursors VALUES (?, ?, ?, ?, ?)", astuple(cursor))
            for row in set_aside:
                execute("INSERT OR REPLACE INTO set_aside VALUES (?, ?, ?, ?)", astuple(row))

    def settle(self, offered: Iterable[str], refused: Mapping[str, str]) -> None:
        """After calls that were set aside were offered again."""
        with self._database.transaction() as execute:
            for call_id in offered:
                if call_id in refused:
                    execute("UPDATE set_aside SET reason = ? WHERE call_id = ?", (refused[call_id], call_id))
                else:
                    execute("DELETE FROM set_aside WHERE call_id = ?", (call_id,))

    def name_call(self, chain_id: str, lines: range, call_id: str) -> None:
        """For lines that were set aside as unreadable, and can now be read."""
        sql = "UPDATE set_aside SET call_id = ? WHERE chain_id = ? AND line >= ? AND line < ? AND call_id IS NULL"
        self._database.query(sql, (call_id, chain_id, lines.start, lines.stop))

    def deliveries(self, store: str) -> int | None:
        """The store's count of deliveries when this file last saw it."""
        self._database.query(_DELIVERIES)
        rows = self._database.query("SELECT count FROM deliveries WHERE store = ?", (store,))
        return int(rows[0][0]) if rows else None

    def note_deliveries(self, store: str, count: int) -> None:
        with self._database.transaction() as execute:
            execute(_DELIVERIES, ())
            execute("INSERT OR REPLACE INTO deliveries VALUES (?, ?)", (store, count))

    def rewind(self, chain_ids: Iterable[str]) -> None:
        with self._database.transaction() as execute:
            for chain_id in chain_ids:
                execute("DELETE FROM cursors WHERE chain_id = ?", (chain_id,))
                execute("DELETE FROM set_aside WHERE chain_id = ?", (chain_id,))

    def close(self) -> None:
        self._database.close()
