"""A home's copies of the arguments of the lasting prompts that it raised in a shared database.

That database keeps arguments out of its log, and so loses them in a crash or a failover.
"""

import time

from daemon_runtime.database import Database

KEPT = """
CREATE TABLE IF NOT EXISTS kept_arguments (
  consent_id TEXT PRIMARY KEY, arguments TEXT NOT NULL, expires_at REAL NOT NULL)
"""


class KeptArguments:
    def __init__(self, database: Database) -> None:
        self._database = database

    def keep(self, consent_id: str, arguments: str, expires_at: float) -> None:
        self._database.query("INSERT INTO kept_arguments VALUES (?, ?, ?)", (consent_id, arguments, expires_at))

    def ids(self) -> set[str]:
        return {consent_id for (consent_id,) in self._database.query("SELECT consent_id FROM kept_arguments")}

    def get(self, consent_id: str) -> str | None:
        rows = self._database.query("SELECT arguments FROM kept_arguments WHERE consent_id = ?", (consent_id,))
        return str(rows[0][0]) if rows else None

    def erase(self, consent_id: str) -> None:
        self._database.query("DELETE FROM kept_arguments WHERE consent_id = ?", (consent_id,))

    def erase_expired(self) -> None:
        expired = self._database.query("SELECT consent_id FROM kept_arguments WHERE expires_at < ?", (time.time(),))
        for (consent_id,) in expired:
            self.erase(consent_id)

    def close(self) -> None:
        self._database.close()
