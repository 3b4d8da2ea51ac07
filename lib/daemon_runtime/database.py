"""Local SQLite databases, and the little of SQL that budgets and prompts need from a shared one."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from daemon_runtime.base.durable_files import replacing
from daemon_runtime.base.errors import StoreError
from daemon_runtime.home import LOSS_REMEDY, SETUP_LOCK, Home, Manifest, current_id

# Runs one statement, with `?` for its parameters, and returns its rows.
Execute = Callable[[str, Sequence[Any]], list[Any]]

_BUSY_SECONDS = 15
_SMALLEST_PAGE = 512
# What SQLite keeps beside a database.
SIDE_FILES = ("-wal", "-shm", "-journal")


class Database(Protocol):
    """Both methods raise StoreError when the database fails."""

    def query(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]: ...

    def transaction(self, lock: str = "", /) -> AbstractContextManager[Execute]:
        """Commits on leaving. Transactions that name the same `lock` run one at a time, on every host."""

    def close(self) -> None: ...


def connect(path: Path) -> sqlite3.Connection:
    """Never makes the file."""
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode=rw", uri=True, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
    )
    connection.execute("PRAGMA fullfsync = ON")  # Only macOS needs it, or has it.
    return connection


def stat_database(path: Path) -> os.stat_result | None:
    """None if it is missing or empty. SQLite itself would read a cut page as if it ended in zeros."""
    try:
        file = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if file.st_size % _SMALLEST_PAGE:
        raise sqlite3.DatabaseError("it ends in the middle of a page")
    return file if file.st_size else None


class LocalDatabase:
    """A private file in the home that carries its format version. Safe to share between threads.

    Until the first write there is no file, and it reads as empty. Each use goes to the file that has the name now.
    One that the home once had is never made again in silence, since an empty one would forget what it forbade.
    """

    def __init__(
        self, home: Home, name: str, tables: str, *, version: int = 1, erasable: bool = False, disposable: bool = False,
        additions: str = "",
    ) -> None:  # fmt: skip
        """With `erasable`, deleted text leaves the disk at once, at the price of readers waiting for writers.

        With `disposable`, losing it allows nothing, so a new one is made.

        `additions` are those of `tables` that an older file of this format lacks. They must be safe to repeat.
        """
        self.path = home.path / name
        self._home, self._tables, self._version = home, tables, version
        self._erasable, self._disposable, self._additions = erasable, disposable, additions
        self._lock = threading.RLock()
        self._file: os.stat_result | None = None
        """The file as it was last seen; None while `connection` is an empty stand-in."""
        self._is_registered = self._is_closed = False
        self.connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        with self._failing_clearly():
            self._open()

    def _open(self) -> None:
        # Read first: a database is listed only once it is there.
        ids = self._ids(self._home.manifest())
        file = stat_database(self.path)
        if file:
            self._remember(ids)
        connection = self._connect() if file else None
        if connection is None and ids:
            if self._home.path.is_dir():
                self._home.register_databases()  # Tells other processes, if only this one still knows.
            raise StoreError(f"{self.path} is gone or empty; {LOSS_REMEDY}")
        if connection is None:
            file, connection = None, sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
            connection.executescript(f"{self._tables}; PRAGMA query_only = ON")
        self.connection.close()
        self.connection, self._file, self._is_registered = connection, file, False

    def _connect(self) -> sqlite3.Connection | None:
        """None if the file has no tables."""
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(closing(connect(self.path)))
            found = connection.execute("PRAGMA user_version").fetchone()[0]
            if found == 0:
                return None
            if found != self._version:
                raise StoreError(
                    f"{self.path} has format {found} and this grantgate reads {self._version}; upgrade grantgate"
                )
            if self._erasable:
                connection.execute("PRAGMA secure_delete = ON")
            connection.executescript(self._additions)
            on_failure.pop_all()
        return connection

    def _ids(self, manifest: Manifest) -> list[str]:
        """Empty where a new file may be made."""
        return manifest[self.path.name] if current_id(manifest, self.path.name) and not self._disposable else []

    def _remember(self, ids: list[str]) -> None:
        if ids and self._home.seen.get(self.path.name, ids)[-1] not in ids:
            raise StoreError(
                f"{self.path} is not the one that this process had; restore that with `grantgate home restore FILE`,"
                " or restart the process"
            )
        if ids:
            self._home.seen[self.path.name] = ids

    def _follow_file(self) -> None:
        """An open connection does not notice that its file was removed, replaced or overwritten."""
        if self._is_closed:
            raise sqlite3.ProgrammingError("it is closed")
        was, now = self._file, stat_database(self.path)
        if was and now and os.path.samestat(was, now):
            if was.st_mtime_ns != now.st_mtime_ns:
                self.connection.execute("PRAGMA shrink_memory")  # Drops the cached pages.
                self._file = now
        elif was or now or self._ids(self._home.manifest()):
            self._open()

    def create(self) -> None:
        """Makes the file if this home never had it, and sees that its loss will be noticed."""
        with self._failing_clearly():
            self._follow_file()
            if self._file is None:
                with self._home.locked(SETUP_LOCK):
                    self._write_empty_file()
                self._open()
            if not self._is_registered:
                self._remember(self._ids(self._home.register_databases()))
                self._is_registered = True

    def _write_empty_file(self) -> None:
        if stat_database(self.path) and (made_meanwhile := self._connect()):
            made_meanwhile.close()
            return
        for suffix in SIDE_FILES:  # SQLite would lay an old log over the new file.
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)
        with closing(sqlite3.connect(":memory:")) as empty, replacing(self.path) as file:
            empty.executescript(f"{self._tables}; PRAGMA user_version = {self._version}")
            image = bytearray(empty.serialize())
            # These bytes of the header select the journal mode, which SQLite cannot change while others connect.
            image[18:20] = b"\1\1" if self._erasable else b"\2\2"
            file.write(image)

    @property
    def exists(self) -> bool:
        return self._file is not None

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise self.failure(error) from error

    def failure(self, error: Exception) -> StoreError:
        if type(error) is sqlite3.DatabaseError:
            return StoreError(f"{self.path} is damaged ({error}); {LOSS_REMEDY}")
        return StoreError(f"cannot use {self.path} ({error}); check the folder's free space and permissions")

    def query(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        try:
            with self._lock:
                if not self.connection.in_transaction:
                    self._follow_file()
                    if self._file is None:
                        # The stand-in refuses writes.
                        with suppress(sqlite3.OperationalError):
                            return self.connection.execute(sql, parameters).fetchall()
                        self.create()
                return self.connection.execute(sql, parameters).fetchall()
        except (sqlite3.Error, OSError) as error:
            raise self.failure(error) from error

    def transaction(self, lock: str = "", /) -> AbstractContextManager[Execute]:
        return self._between("BEGIN IMMEDIATE", self.create)

    def snapshot(self) -> AbstractContextManager[Execute]:
        """Reads that all see one state, and keep no writer waiting."""
        return self._between("BEGIN", self._follow_file)

    @contextmanager
    def _between(self, begin: str, prepare: Callable[[], None]) -> Iterator[Execute]:
        with self._lock:
            with self._failing_clearly():
                prepare()
                self.connection.execute(begin)
            try:
                yield self.query
                self.query("COMMIT")
            except sqlite3.Error as error:
                raise self.failure(error) from error
            finally:
                if self.connection.in_transaction:
                    self.connection.rollback()

    def empty_log(self) -> None:
        """Leaves the file whole by itself, if no reader is in the way, so that it can be copied or replaced."""
        with self._failing_clearly():
            self.connection.execute("PRAGMA busy_timeout = 20")
            with suppress(sqlite3.OperationalError):  # What was committed is safe in the log.
                self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self.connection.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.connection.close()
