"""Who may use this home's console and API. Of each secret only its hash is kept.

Operators live in the home and not in the store, so that no credential for the store leads to one for the console.
"""

import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from math import inf
from typing import Any, Literal

import msgspec
from msgspec import Struct

from daemon_runtime.admin.history.author import Author, current_author
from daemon_runtime.admin.history.changes import OPERATOR, HistoryEntry, Revision, from_stored, to_stored
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.consent.rights import OPERATOR_TABLES, OPERATORS_FILE
from daemon_runtime.database import Execute, LocalDatabase
from daemon_runtime.home import Home
from daemon_runtime.policy.acl import is_glob, listed, matches

LINK_SECONDS = 15 * 60
SESSION_SECONDS = 12 * 3600
_LONGEST_NAME = 256

# A token is for programs and lasts. A link's code is traded once for a session, which a browser keeps.
SecretKind = Literal["token", "link", "session"]
_LIFETIMES: dict[SecretKind, float] = {"token": inf, "link": LINK_SECONDS, "session": SESSION_SECONDS}
# Made with its first row, so that the file keeps the format of the first release.
_HISTORY = "CREATE TABLE IF NOT EXISTS history (change TEXT NOT NULL)"


class Operator(Struct, frozen=True):
    name: str
    admin_of: tuple[str, ...]
    """Globs of the agents that it administers."""
    created_at: str
    revoked_at: str | None

    def administers(self, agent: str) -> bool:
        return any(matches(agent, glob) for glob in self.admin_of)

    def administers_all(self, pattern: str) -> bool:
        """Whether every agent that `pattern` could match is its own. When in doubt, no."""
        # A row's `agent` may be a list, and `team-*` would match all of `team-a,other`.
        return all(map(self._covers, [pattern, *listed(pattern)]))

    def _covers(self, pattern: str) -> bool:
        if not is_glob(pattern):
            return self.administers(pattern)
        # Each wildcard becomes a character that only a `*` of ours matches: `team-*` is not within `team-?`.
        opaque = re.sub(r"\[!?\]?[^\]]*\]|[*?]", "\0", pattern)
        starry = (glob for glob in self.admin_of if not is_glob(glob.replace("*", "")))
        return pattern in self.admin_of or any(matches(opaque, glob) for glob in starry)

    def may_answer(self, operator: str, agent: str) -> bool:
        """A prompt that this agent raised while it ran for that operator."""
        return operator == self.name or self.administers(agent)


def _digest(secret: str) -> str:
    # A secret holds 256 random bits, so a slow hash would add nothing.
    return sha256(secret.encode(errors="replace")).hexdigest()


def _clean(what: str, text: str) -> str:
    text = text.strip()
    if not text or len(text) > _LONGEST_NAME or not text.isprintable():
        raise InputError(f"{what} cannot be {text[:40]!r}; give 1 to {_LONGEST_NAME} visible characters")
    return text


def _operator(row: Sequence[Any]) -> Operator:
    return Operator(row[0], msgspec.json.decode(row[1], type=tuple[str, ...]), row[2], row[3])


def _put(execute: Execute, conflict: str, name: str, admin_of: Sequence[str]) -> None:
    row = name, msgspec.json.encode(admin_of).decode(), format_time(time.time())
    execute(f"INSERT OR {conflict} INTO operators VALUES (?, ?, ?, NULL)", row)


def _mint(execute: Execute, name: str, kind: SecretKind) -> str:
    secret, now = f"gg_{kind}_{secrets.token_urlsafe(32)}", time.time()
    execute("DELETE FROM secrets WHERE expires_at <= ?", (now,))
    execute("INSERT INTO secrets VALUES (?, ?, ?, ?)", (_digest(secret), name, kind, now + _LIFETIMES[kind]))
    return secret


class Operators:
    def __init__(self, home: Home, environ: Mapping[str, str] = os.environ) -> None:
        self._home, self._environ = home, environ
        self._database = LocalDatabase(home, OPERATORS_FILE, OPERATOR_TABLES)

    def history(self) -> list[HistoryEntry]:
        """The changes of whom this home trusts: its operators, and their signing keys."""
        if not self._database.query("SELECT 1 FROM sqlite_master WHERE name = 'history'"):
            return []
        rows = self._database.query("SELECT change FROM history ORDER BY rowid")
        return [entry for (text,) in rows for entry in from_stored(msgspec.json.decode(text))]

    def record(self, revisions: Sequence[Revision], action: str, reason: str, author: Author) -> None:
        for fields in to_stored(revisions, format_time(time.time()), action, reason.strip(), author):
            self._database.query(_HISTORY)
            self._database.query("INSERT INTO history VALUES (?)", (msgspec.json.encode(fields).decode(),))

    @contextmanager
    def _changing(self, name: str, action: str, reason: str = "") -> Iterator[Execute]:
        author = current_author(self._home, self._environ)

        def fields() -> dict[str, Any] | None:
            rows = self._database.query("SELECT * FROM operators WHERE name = ?", (name,))
            return msgspec.to_builtins(_operator(rows[0])) if rows else None

        with self._database.transaction() as execute:
            before = fields()
            yield execute
            if (after := fields()) != before:
                self.record([Revision(OPERATOR, before, after)], action, reason, author)

    def close(self) -> None:
        self._database.close()

    def all(self) -> list[Operator]:
        return [_operator(row) for row in self._database.query("SELECT * FROM operators ORDER BY name")]

    def find(self, name: str) -> Operator:
        rows = self._database.query("SELECT * FROM operators WHERE name = ?", (_clean("an operator's name", name),))
        if not rows:
            raise InputError(f"there is no operator `{name}`; see `grantgate operator list`")
        return _operator(rows[0])

    def add(self, name: str, admin_of: Sequence[str] = (), *, replace: bool = False, reason: str = "") -> str:
        """Returns the token, which cannot be read again. Earlier secrets of that name stop working."""
        name = _clean("an operator's name", name)
        globs = [_clean("a glob of agents", glob) for glob in admin_of]
        with self._changing(name, "operator add", reason) as execute:
            if not replace and execute("SELECT 1 FROM secrets WHERE name = ? AND kind = 'token'", (name,)):
                raise InputError(f"{name} has a token already; to end it and set new rights, pass --replace")
            rows = execute("SELECT * FROM operators WHERE name = ? AND revoked_at IS NULL", (name,))
            if not replace and rows and set(held := _operator(rows[0]).admin_of) != set(globs):
                rights = f"an admin of {' '.join(held)}" if held else "no admin"
                raise InputError(f"{name} is {rights}; give the same rights, or pass --replace to change them")
            execute("DELETE FROM secrets WHERE name = ?", (name,))
            _put(execute, "REPLACE", name, globs)
            return _mint(execute, name, "token")

    def enrol_owner(self, name: str) -> Operator:
        """The home's owner can do anything at a shell, so starts as an admin. A known name keeps its rights."""
        name = _clean("an operator's name", name)
        with self._changing(name, "serve") as execute:
            _put(execute, "IGNORE", name, ["*"])
        return self.find(name)

    def revoke(self, name: str, reason: str = "") -> Operator:
        """Ends the operator's token, links and sessions."""
        name = self.find(name).name
        with self._changing(name, "operator revoke", reason) as execute:
            execute("DELETE FROM secrets WHERE name = ?", (name,))
            sql = "UPDATE operators SET revoked_at = coalesce(revoked_at, ?) WHERE name = ?"
            execute(sql, (format_time(time.time()), name))
        return self.find(name)

    def link(self, name: str, base_url: str) -> str:
        """Signs a browser in, once. The code is in the fragment, which reaches no log and no referrer."""
        with self._database.transaction() as execute:
            operator = self.find(name)
            if operator.revoked_at:
                raise InputError(f"{operator.name} is revoked; add the operator again with `grantgate operator add`")
            return f"{base_url}/#sign-in={_mint(execute, operator.name, 'link')}"

    def sign_in(self, secret: str) -> str | None:
        """Trades a link's code, or a token, for a session."""
        with self._database.transaction() as execute:
            operator = self._holder(secret, "link", "token")
            self.end(secret, "link")
            return _mint(execute, operator.name, "session") if operator else None

    def end(self, secret: str, kind: SecretKind) -> None:
        self._database.query("DELETE FROM secrets WHERE digest = ? AND kind = ?", (_digest(secret), kind))

    def authenticate(self, secret: str) -> Operator | None:
        return self._holder(secret, "token", "session")

    def _holder(self, secret: str, *kinds: SecretKind) -> Operator | None:
        rows = self._database.query(
            "SELECT operators.*, kind FROM secrets JOIN operators USING (name) WHERE digest = ? AND expires_at > ?",
            (_digest(secret), time.time()),
        )
        return _operator(rows[0]) if rows and rows[0][-1] in kinds else None
