"""One connection to PostgreSQL that speaks the `Database` protocol, reconnects by itself and never waits for long."""

import itertools
import math
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from hashlib import sha256
from typing import Any

import psycopg
from psycopg import errors
from psycopg.abc import RV, PQGen
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.types.string import TextLoader

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError, StoreError, StoreUnavailable
from daemon_runtime.database import Execute
from daemon_runtime.store.location import StoreLocation

SCHEMA = "grantgate"
FORMAT_VERSION = 1

# The server gives up first, and says why. We give up this much later, on a server that says nothing.
_GRACE_SECONDS = 0.5
# After a wait that led nowhere, others fail at once for this long: each would hold up a proxy's relay again.
_REST_SECONDS = 3.0
_SLOW_SECONDS = 1.0
# Whatever the role's or the database's defaults are. A lock orders only statements that take a new snapshot, and
# a journal's cursor may move only past records that are on disk.
_SESSION = """
SET search_path = {schema}, pg_temp; SET default_transaction_isolation = 'read committed'; SET jit = off;
SET statement_timeout = {timeout}; SET idle_in_transaction_session_timeout = {timeout};
SET enable_bitmapscan = off; /* else, after a large delivery, each page sorts all of an agent's records */
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""


class NotSetUp(StoreError):
    """The database has none of our tables."""


class NotPermitted(StoreError):
    """The role lacks a privilege."""


class Rejected(StoreError):
    """PostgreSQL will never take these values."""


class _NoAnswer(psycopg.OperationalError):
    pass


class _DeadlineConnection(psycopg.Connection[Any]):
    """TCP's own timeouts miss a server that is frozen while its kernel still answers."""

    timeout = math.inf

    def wait(self, gen: PQGen[RV], *arguments: Any, **options: Any) -> RV:
        return super().wait(self._until(gen, time.monotonic() + self.timeout), *arguments, **options)

    def _until(self, steps: PQGen[RV], deadline: float) -> PQGen[RV]:
        try:
            wanted = next(steps)
            while True:
                if not (ready := (yield wanted)) and time.monotonic() > deadline:
                    self.close()
                    raise _NoAnswer(f"no answer within {self.timeout:g} s")
                wanted = steps.send(ready)
        except StopIteration as done:
            result: RV = done.value
            return result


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


class Connection:
    """Connects on first use, and again after `close`. JSON comes back as text. Safe to share between threads."""

    def __init__(self, url: str, conninfo: str, timeout: float) -> None:
        """`timeout` is the seconds that one statement may take."""
        self.url, self._conninfo, self._timeout = url, conninfo, timeout
        self._lock = threading.RLock()
        self._link: _DeadlineConnection | None = None
        self._pid = 0
        self._in_transaction = False
        self._resting_until, self._last_failure = 0.0, ""

    def query(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        """Outside a transaction, a statement is sent again if its connection was lost, and must be safe to repeat."""
        with self._lock, self._translating():
            was_open = self._is_open()
            try:
                return self._run(sql, parameters)
            except psycopg.Error as error:
                if self._in_transaction or self._is_open() or not was_open or isinstance(error, _NoAnswer):
                    raise
            return self._run(sql, parameters)

    @contextmanager
    def transaction(self, lock: str = "", /) -> Iterator[Execute]:
        key = int.from_bytes(sha256(f"{SCHEMA}:{lock}".encode()).digest()[:8], signed=True)
        with self._lock:
            try:
                self.query(f"BEGIN; SELECT pg_advisory_xact_lock({key})")
                self._in_transaction = True
                yield self.query
                self.query("COMMIT")
            finally:
                self._in_transaction = False
                self._roll_back()

    def is_notified(self, seconds: float) -> bool:
        """Waits for word on a channel that this connection listens to."""
        with self._lock, self._translating():
            return bool(list(self._connected().notifies(timeout=seconds, stop_after=1)))

    def password_verifier(self, role: str, password: str) -> str:
        """What to send in place of a new password, so that the server's log never holds it."""
        with self._lock, self._translating():
            return self._connected().pgconn.encrypt_password(password.encode(), role.encode()).decode()

    def close(self) -> None:
        with self._lock:
            if self._link and self._is_open():
                self._link.close()

    def _is_open(self) -> bool:
        # A forked child must not speak on its parent's socket.
        return self._link is not None and not self._link.closed and self._pid == os.getpid()

    def _run(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        cursor = self._connected().execute(_numbered(sql) if parameters else sql, parameters or None)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def _roll_back(self) -> None:
        if self._link and self._is_open():
            try:
                self._link.rollback()
            except psycopg.Error:
                self._link.close()

    def _connected(self) -> _DeadlineConnection:
        if self._link and self._is_open():
            return self._link
        if self._in_transaction:
            raise psycopg.OperationalError("the connection was lost in the middle of a transaction")
        limit = {} if "connect_timeout" in self._conninfo else {"connect_timeout": int(min(self._timeout, 5))}
        link = _DeadlineConnection.connect(
            make_conninfo(self._conninfo, **limit), autocommit=True, cursor_factory=psycopg.RawCursor
        )
        link.timeout = self._timeout + _GRACE_SECONDS
        for json_type in ("json", "jsonb"):
            link.adapters.register_loader(json_type, TextLoader)
        try:
            link.execute(_SESSION.format(schema=SCHEMA, timeout=int(self._timeout * 1000)))
            self._check_format(link)
        except BaseException:
            link.close()
            raise
        self._link, self._pid = link, os.getpid()
        return link

    def _check_format(self, link: _DeadlineConnection) -> None:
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
