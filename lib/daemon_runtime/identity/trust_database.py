"""What this host knows of keys: whom it trusts, and the verdict on each statement that it has met.

It is a file of its own, beside the store, and a statement with a good signature never leaves it.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from daemon_runtime.database import LocalDatabase
from daemon_runtime.home import Home

_NAME = "keys.db"
_TABLES = """
CREATE TABLE roots (fingerprint TEXT PRIMARY KEY, armored TEXT NOT NULL);
CREATE TABLE signers (
  fingerprint TEXT PRIMARY KEY, root TEXT NOT NULL, name TEXT NOT NULL, expires_at REAL NOT NULL,
  revoked INTEGER NOT NULL);
CREATE TABLE statements (
  digest TEXT PRIMARY KEY, entity_type TEXT NOT NULL, subject TEXT NOT NULL, thumbprint TEXT NOT NULL,
  text TEXT NOT NULL, signature TEXT NOT NULL, verdict TEXT NOT NULL, detail TEXT NOT NULL);
CREATE INDEX statements_by_subject ON statements (subject);
CREATE INDEX statements_by_thumbprint ON statements (thumbprint);
CREATE TABLE stamp (value TEXT NOT NULL);
INSERT INTO stamp VALUES ('')
"""
# Held by whoever changes the database.
LOCK = "keys"

SignatureVerdict = Literal["unchecked", "signed", "refused"]


class Signer(Struct, frozen=True):
    """An operator's primary key, or a subkey of it. A subkey ends no later than its root."""

    fingerprint: str
    root: str
    name: str
    expires_at: float
    revoked: bool

    def state(self, now: float) -> str:
        return "revoked" if self.revoked else "expired" if now >= self.expires_at else "active"


class CheckedStatement(Struct, frozen=True):
    digest: str
    entity_type: str
    subject: str
    thumbprint: str
    text: str
    signature: str
    verdict: SignatureVerdict = "unchecked"
    detail: str = ""
    """The signer's fingerprint, why it was refused, or why it could not be checked."""


class TrustDatabase:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._database = LocalDatabase(home, _NAME, _TABLES)

    @staticmethod
    def exists(home: Home) -> bool:
        return home.has_had(_NAME)

    def roots(self) -> dict[str, str]:
        """The pinned public keys, by fingerprint."""
        return dict(self._database.query("SELECT fingerprint, armored FROM roots"))

    def signers(self) -> dict[str, Signer]:
        rows = self._database.query("SELECT * FROM signers WHERE root IN (SELECT fingerprint FROM roots)")
        return {row[0]: Signer(row[0], row[1], row[2], row[3], bool(row[4])) for row in rows}

    def pin(self, roots: dict[str, str], signers: Iterable[Signer]) -> None:
        """Replaces the pinned keys. A signer that was once revoked stays so, also if it is unpinned in between."""
        with self._database.transaction() as execute:
            execute("DELETE FROM roots", ())
            for root in roots.items():
                execute("INSERT INTO roots VALUES (?, ?)", root)
            for it in signers:
                execute(
                    "INSERT INTO signers VALUES (?, ?, ?, ?, ?) ON CONFLICT (fingerprint) DO UPDATE SET"
                    " root = excluded.root, name = excluded.name, expires_at = excluded.expires_at,"
                    " revoked = max(revoked, excluded.revoked)",
                    (it.fingerprint, it.root, it.name, it.expires_at, it.revoked),
                )
            execute("UPDATE statements SET verdict = 'unchecked', detail = '' WHERE verdict = 'refused'", ())
            self.set_stamp("")

    def knows(self, subject: str) -> bool:
        return bool(self._database.query("SELECT 1 FROM statements WHERE subject = ? LIMIT 1", (subject,)))

    def statements(self, subject: str | None = None) -> list[CheckedStatement]:
        """All, or those about any key of one subject, whichever subject they name."""
        if subject is None:
            rows = self._database.query("SELECT * FROM statements")
        else:
            keys = "SELECT thumbprint FROM statements WHERE subject = ?"
            rows = self._database.query(f"SELECT * FROM statements WHERE thumbprint IN ({keys})", (subject,))
        return [CheckedStatement(*row) for row in rows]

    def save(self, statements: Sequence[CheckedStatement], forget: Sequence[str] = ()) -> None:
        with self._database.transaction() as execute:
            for it in statements:
                execute(
                    "INSERT INTO statements VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (digest) DO UPDATE SET"
                    " verdict = excluded.verdict, detail = excluded.detail WHERE verdict != 'signed'",
                    astuple(it),
                )
            for digest in forget:
                execute("DELETE FROM statements WHERE digest = ? AND verdict != 'signed'", (digest,))

    def stamp(self) -> str:
        """Names the entities that were last checked."""
        return str(self._database.query("SELECT value FROM stamp")[0][0])

    def set_stamp(self, stamp: str) -> None:
        self._database.query("UPDATE stamp SET value = ?", (stamp,))

    def close(self) -> None:
        self._database.close()
