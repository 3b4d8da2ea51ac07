"""One connection to PostgreSQL that speaks the `Database` protocol, reconnects by itself and never waits for long."""

import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeVar
from weakref import WeakSet

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError, StoreError, StoreUnavailable
from daemon_runtime.database import Execute
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.postgres.link import SCHEMA, Link, NoAnswer, ServerFull, connect

FORMAT_VERSION = 1

T = TypeVar("T")

# After a wait that led nowhere, others fail at once for this long: each would hold up a proxy's relay again.
_REST_SECONDS = 3.0
_SLOW_SECONDS = 1.0
# How long an unused connection is kept. A pooler does not say how full it is, but is quick to connect to.
_IDLE_SECONDS = 5.0
_POOLED_IDLE_SECONDS = 1.0
# On a crowded server a connection is kept this long in all, used or not, so that everyone gets a turn.
_TURN_SECONDS = 0.25


class NotSetUp(StoreError):
    """The database has none of our tables."""


class NotPermitted(StoreError):
    """The role lacks a privilege."""


class Rejected(StoreError):
    """PostgreSQL will never take these values."""


def conninfo_of(location: StoreLocation) -> str:
    """The URL wins over the defaults here."""
    try:
        given = conninfo_to_dict("postgresql://" + str(location.secret_url).partition("://")[2])
    except (psycopg.Error, UnicodeError):
        # libpq's own words quote the URL, password and all.
        raise InputError(
            f"{environment.STORE} is not a URL that PostgreSQL reads;"
            " write postgresql://USER:PASSWORD@HOST/DATABASE, with special characters percent-encoded"
        ) from None
    secrets = {"password": location.environ.get("PGPASSWORD"), "passfile": location.environ.get("PGPASSFILE")}
    defaults = {"application_name": "grantgate", "keepalives_idle": 30, **secrets}
    return make_conninfo("", **{**defaults, **given, "client_encoding": "UTF8"})


@lru_cache(maxsize=256)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


def _fetch(link: Link, sql: str, parameters: Sequence[Any]) -> list[Any]:
    cursor = link.execute(_numbered(sql) if parameters else sql, parameters or None)
    return cursor.fetchall() if cursor.rownumber is not None else []


class Connection:
    """Connects when it is used, and lets go when it is not. JSON comes back as text. Safe to share between threads."""

    def __init__(self, url: str, conninfo: str, timeout: float, spare: int = 0) -> None:
        """`timeout` is the seconds that one statement may take. It leaves the server `spare` free connections."""
        self.url, self._conninfo, self._timeout, self._spare = url, conninfo, timeout, spare
        self._lock = threading.RLock()
        self._link: Link | None = None
        self._pid = 0
        self._in_transaction = False
        self._resting_until, self._last_failure = 0.0, ""
        self._kept_until = 0.0
        self._is_listening = False
        _connections.add(self)

    def query(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        """Outside a transaction, a statement is sent again if its connection was lost, and must be safe to repeat."""
        return self._use(lambda link: self._run(link, sql, parameters))

    @contextmanager
    def transaction(self, lock: str = "", /) -> Iterator[Execute]:
        key = int.from_bytes(sha256(f"{SCHEMA}:{lock}".encode()).digest()[:8], signed=True)
        with self._lock:
            try:
                self._use(lambda link: link.execute(f"{link.begin}; SELECT pg_advisory_xact_lock({key})"))
                self._in_transaction = True
                yield self.query
                self.query("COMMIT")
            finally:
                self._in_transaction = False
                self._roll_back()

    def link(self) -> Link:
        """To read what is known of it."""
        return self._use(lambda link: link)

    def listen(self, channel: str) -> bool:
        """False through a pooler, which passes on no notice, and on a crowded server, where none may stay connected."""

        def subscribe(link: Link) -> bool:
            if not (self._is_listening or link.is_pooled or link.is_crowded):
                link.execute(f"LISTEN {channel}")
                self._is_listening = True
            return self._is_listening

        return self._use(subscribe)

    def is_notified(self, seconds: float) -> bool:
        """Waits for word on its channel. A lost connection counts, as word may have been lost with it."""
        return self._use(
            lambda link: not self._is_listening or bool(list(link.notifies(timeout=seconds, stop_after=1)))
        )

    def password_verifier(self, role: str, password: str) -> str:
        """What to send in place of a new password, so that the server's log never holds it."""
        return self._use(lambda link: link.pgconn.encrypt_password(password.encode(), role.encode()).decode())

    def close(self) -> None:
        with self._lock:
            if self._link and self._is_open():
                self._link.close()

    def _is_open(self) -> bool:
        # A forked child must not speak on its parent's socket.
        return self._link is not None and not self._link.closed and self._pid == os.getpid()

    def _use(self, action: Callable[[Link], T]) -> T:
        with self._lock, self._translating():
            was_open = self._is_open()
            try:
                return action(self._connected())
            except psycopg.Error as error:
                if self._in_transaction or self._is_open() or not was_open or isinstance(error, NoAnswer):
                    raise
                return action(self._connected())
            finally:
                if self._link and not self._link.is_crowded:
                    idle = _POOLED_IDLE_SECONDS if self._link.is_pooled else _IDLE_SECONDS
                    self._kept_until = time.monotonic() + idle

    def _run(self, link: Link, sql: str, parameters: Sequence[Any]) -> list[Any]:
        if self._in_transaction or not link.is_pooled:
            return _fetch(link, sql, parameters)
        try:
            link.execute(link.begin)
            rows = _fetch(link, sql, parameters)
            link.execute("COMMIT")
            return rows
        finally:
            self._roll_back()

    def _roll_back(self) -> None:
        if self._link and self._is_open():
            try:
                self._link.rollback()
            except psycopg.Error:
                self._link.close()

    def _connected(self) -> Link:
        if self._link and self._is_open():
            return self._link
        if self._in_transaction:
            raise psycopg.OperationalError("the connection was lost in the middle of a transaction")
        link = connect(self._conninfo, self._timeout, self._spare)
        try:
            self._check_format(link)
        except BaseException:
            link.close()
            raise
        self._link, self._pid, self._is_listening = link, os.getpid(), False
        self._kept_until = time.monotonic() + _TURN_SECONDS
        threading.Thread(target=self._let_go, args=[link], name="grantgate-postgres", daemon=True).start()
        return link

    def _let_go(self, link: Link) -> None:
        while True:
            with self._lock:
                if (left := self._kept_until - time.monotonic()) <= 0:
                    link.close()
                if link.closed:
                    return
            time.sleep(left)

    def _check_format(self, link: Link) -> None:
        try:
            [(found,)] = link.execute(f"SELECT format FROM {SCHEMA}.state").fetchall()
        except errors.UndefinedTable:
            return  # Each statement then says so, but for those that set it up.
        if found != FORMAT_VERSION:
            raise StoreError(
                f"{self.url} has format {found} and this grantgate reads {FORMAT_VERSION}; upgrade grantgate"
            )

    @contextmanager
    def _translating(self) -> Iterator[None]:
        started = time.monotonic()
        if started < self._resting_until:
            raise StoreUnavailable(self._last_failure)
        try:
            yield
        except UnicodeError as error:
            raise Rejected(f"{self.url} cannot hold text that is not valid Unicode; correct the text") from error
        except psycopg.Error as error:
            failure = self._failure(error)
            if isinstance(failure, StoreUnavailable) and time.monotonic() - started > _SLOW_SECONDS:
                self._resting_until, self._last_failure = time.monotonic() + _REST_SECONDS, str(failure)
            raise failure from error

    def _failure(self, error: psycopg.Error) -> StoreError:
        # Only the first line: the others may quote values.
        words = error.diag.message_primary or str(error).partition("\n")[0]
        _, refused, cause = (part.strip() for part in words.rpartition("FATAL:"))
        if isinstance(error, ServerFull):
            remedy = "try again, and allow more connections or put a pooler in front"
            return StoreUnavailable(f"{self.url} has no connection to spare ({cause}); {remedy}")
        if "statement pooling" in cause:
            return StoreError(f"the pooler at {self.url} allows no transactions; set its pool_mode to transaction")
        if isinstance(error, errors.UndefinedTable | errors.UndefinedFunction):
            return NotSetUp(f"{self.url} is not set up; check the address, or run `grantgate store setup` as its owner")
        if isinstance(error, errors.InsufficientPrivilege):
            return NotPermitted(f"{self.url} does not let this role do that ({cause}); use an operator's credentials")
        if isinstance(error, errors.RaiseException):
            return StoreError(cause)
        if isinstance(error, psycopg.DataError | errors.NotNullViolation | errors.ProgramLimitExceeded):
            return Rejected(f"{self.url} cannot hold a value ({cause}); correct it")
        if "password" in cause or (refused and re.search("does not exist|pg_hba|permi", cause)):
            return StoreError(f"{self.url} refuses this login ({cause}); correct {environment.STORE}")
        if isinstance(error, psycopg.OperationalError | errors.ReadOnlySqlTransaction) or not self._is_open():
            return StoreUnavailable(f"cannot reach {self.url} ({cause}); check that the database is up, and try again")
        return StoreError(f"{self.url} failed ({cause}); run `grantgate doctor`")


def _unlock_after_fork() -> None:
    """The thread that held a lock is not in the child."""
    for connection in _connections:
        connection._lock = threading.RLock()


_connections: WeakSet[Connection] = WeakSet()
os.register_at_fork(after_in_child=_unlock_after_fork)
