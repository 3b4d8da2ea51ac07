"""Whose answers no longer count, by this home's operators."""

from daemon_runtime.base.spelling import visible_form
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.database import LocalDatabase
from daemon_runtime.home import Home

OPERATORS_FILE = "operators.db"
OPERATOR_TABLES = """
CREATE TABLE operators (name TEXT PRIMARY KEY, admin_of TEXT NOT NULL, created_at TEXT NOT NULL, revoked_at TEXT);
CREATE TABLE secrets (digest TEXT PRIMARY KEY, name TEXT NOT NULL, kind TEXT NOT NULL, expires_at REAL NOT NULL)
"""


class Rights:
    def __init__(self, home: Home, *, knows_all: bool) -> None:
        """Without `knows_all`, answers may also come from operators of other homes."""
        self._home, self._knows_all = home, knows_all
        self._database: LocalDatabase | None = None

    def _operators(self) -> list[tuple[str, str, str | None]]:
        self._database = self._database or LocalDatabase(self._home, OPERATORS_FILE, OPERATOR_TABLES)
        return self._database.query("SELECT name, created_at, revoked_at FROM operators")

    def is_revoked(self, name: str) -> bool:
        alike = {it: revoked for it, _, revoked in self._operators() if visible_form(it) == visible_form(name)}
        return bool(alike[name]) if name in alike else any(alike.values())

    def hold(self, name: str, authenticated: bool, since: float) -> bool:
        """A new token ends what was approved with the old one, which may have been stolen."""
        if not authenticated:
            return not self.is_revoked(name)
        for known, added_at, revoked_at in self._operators():
            if known == name:
                return not revoked_at and added_at <= format_time(since)
        return not self._knows_all

    def close(self) -> None:
        if self._database:
            self._database.close()
