"""Local SQLite databases, and the little of SQL that budgets and prompts need from a shared one."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from daemon_runtime.base.errors import StoreError
from daemon_runtime.home import Home

# Runs one statement, with `?` for its parameters, and returns its rows.
Execute = Callable[[str, Sequence[Any]], list[Any]]

_BUSY_SECONDS = 15


class Database(Protocol):
    """Both methods raise StoreError when the database fails."""

    def query(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]: ...

    def transaction(self, lock: str = "", /) -> AbstractContextManager[Execute]:
        """Commits on leaving. Transactions that name the same `lock` run one at a time, on every host."""

    def close(self) -> None: ...


class LocalDatabase:
    """A private file in the home that carries its format version. Safe to share between threads."""

    def __init__(self, home: Home, name: str, tables: str, *, version: int = 1, erasable: bool = False) -> None:
        """With `erasable`, deleted text leaves the disk at once, at the price of readers waiting for writers."""
        self.path = home.folder() / name
        self._lock = threading.RLock()
        try:
            # Only when new: opening and closing an existing file would drop this process's SQLite locks on it.
            if not self.path.exists():
                with home.locked("setup"):
                    if not self.path.exists():
                        self.path.touch(0o600)
            self.connection = sqlite3.connect(
                self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            if erasable:
                self.connection.execute("PRAGMA secure_delete = ON")
            if self._version() == 0:
                # SQLite does not wait for others when it changes the journal mode.
                with home.locked("setup"):
                    if self._version() == 0:
                        mode = "DELETE" if erasable else "WAL"
                        self.connection.executescript(
                            f"PRAGMA journal_mode = {mode}; BEGIN IMMEDIATE; {tables};"
                            f" PRAGMA user_version = {version}; COMMIT"
                        )
            found = self._version()
        except (sqlite3.Error, OSError) as error:
            raise self.failure(error) from error
        if found != version:
            raise StoreError(f"{self.path} has format {found} and this grantgate reads {version}; upgrade grantgate")

    def _version(self) -> int:
        return int(self.connection.execute("PRAGMA user_version").fetchone()[0])

    def failure(self, error: Exception) -> StoreError:
        if type(error) is sqlite3.DatabaseError:
            return StoreError(f"{self.path} is damaged ({error}); restore it from a backup")
        return StoreError(f"cannot use {self.path} ({error}); check the folder's free space and permissions")

    def query(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        try:
            with self._lock:
                return self.connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self.failure(error) from error

    def transaction(self, lock: str = "", /) -> AbstractContextManager[Execute]:
        return self._between("BEGIN IMMEDIATE")

    def snapshot(self) -> AbstractContextManager[Execute]:
        """Reads that all see one state, and keep no writer waiting."""
        return self._between("BEGIN")

    @contextmanager
    def _between(self, begin: str) -> Iterator[Execute]:
        with self._lock:
            self.query(begin)
            try:
                yield self.query
                self.query("COMMIT")
            except sqlite3.Error as error:
                raise self.failure(error) from error
            finally:
                if self.connection.in_transaction:
                    self.connection.rollback()

    def inode(self) -> int | None:
        """Changes when the file is replaced or removed, which an open connection does not notice."""
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return None

    def close(self) -> None:
        with self._lock:
            self.connection.close()
