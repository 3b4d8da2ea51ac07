"""Opens one socket to PostgreSQL, and finds out whether a pooler answers it and how full the server is."""

import math
import random
import re
import time
from ipaddress import ip_address
from typing import Any

import psycopg
from psycopg.abc import RV, PQGen
from psycopg.conninfo import make_conninfo
from psycopg.types.string import TextLoader

SCHEMA = "grantgate"

# The server gives up first, and says why. We give up this much later, on a server that says nothing.
_GRACE_SECONDS = 0.5
# Connections that are kept take at most this share, and the spare ones an eighth. The rest is for taking turns.
_CROWDED_SHARE = 2 / 3
# PostgreSQL's words and PgBouncer's. A failure to connect has no SQLSTATE.
_FULL = re.compile("too many (clients|connections)|connection slots|no more connections")

# Whatever the role's or the database's defaults are. A lock orders only statements that take a new snapshot, and
# a journal's cursor may move only past records that are on disk.
_SETTINGS = """
SET {scope} search_path = {schema}, pg_temp; SET {scope} default_transaction_isolation = 'read committed';
SET {scope} statement_timeout = {timeout}; SET {scope} idle_in_transaction_session_timeout = {timeout};
SET {scope} jit = off;
SET {scope} enable_bitmapscan = off; /* else, after a large delivery, each page sorts all of an agent's records */
SELECT set_config('synchronous_commit', 'on', {is_local}) WHERE current_setting('synchronous_commit') = 'off'
"""
# For the server, the database and the role: the connections that it allows, and those that are open.
_USE = """
WITH client AS (SELECT datid, usesysid FROM pg_stat_get_activity(NULL) WHERE datid IS NOT NULL AND usesysid IS NOT NULL)
SELECT pg_backend_pid(), current_setting('max_connections')::int
  - current_setting('superuser_reserved_connections')::int
  - coalesce(current_setting('reserved_connections', true)::int, 0), count(*) FROM client
UNION ALL SELECT NULL, datconnlimit, (SELECT count(*) FROM client WHERE datid = pg_database.oid)
FROM pg_database WHERE datname = current_database() AND datconnlimit > 0
UNION ALL SELECT NULL, rolconnlimit, (SELECT count(*) FROM client WHERE usesysid = pg_roles.oid)
FROM pg_roles WHERE rolname = session_user AND rolconnlimit > 0
"""


class NoAnswer(psycopg.OperationalError):
    pass


class ServerFull(psycopg.OperationalError):
    pass


class Link(psycopg.Connection[Any]):
    timeout = math.inf
    """TCP's own timeouts miss a server that is frozen while its kernel still answers."""
    is_pooled = False
    """Each transaction may then run on another of the server's connections, and must leave nothing on it."""
    is_crowded = False
    is_private = False
    """Encrypted, or within this host. Through a pooler, that speaks only of the way to it."""
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"

    def wait(self, gen: PQGen[RV], *arguments: Any, **options: Any) -> RV:
        return super().wait(self._until(gen, time.monotonic() + self.timeout), *arguments, **options)

    def _until(self, steps: PQGen[RV], deadline: float) -> PQGen[RV]:
        try:
            wanted = next(steps)
            while True:
                if not (ready := (yield wanted)) and time.monotonic() > deadline:
                    self.close()
                    raise NoAnswer(f"no answer within {self.timeout:g} s")
                wanted = steps.send(ready)
        except StopIteration as done:
            result: RV = done.value
            return result

    def configure(self, timeout: float, spare: int) -> None:
        self.timeout = timeout + _GRACE_SECONDS
        address = self.info.hostaddr
        self.is_private = self.pgconn.ssl_in_use or not address or ip_address(address).is_loopback
        for json_type in ("json", "jsonb"):
            self.adapters.register_loader(json_type, TextLoader)
        rows = self.execute(_USE).fetchall()
        # A pooler has no one process of the server's to name, and makes up an id.
        self.is_pooled = self.info.backend_pid not in [pid for pid, _, _ in rows]
        scope = "LOCAL" if self.is_pooled else "SESSION"
        settings = _SETTINGS.format(scope=scope, is_local=self.is_pooled, schema=SCHEMA, timeout=int(timeout * 1000))
        if self.is_pooled:
            self.begin, self.prepare_threshold = f"{self.begin}; {settings}", None
            return
        if any(allowed - used < min(spare, allowed // 8) for _, allowed, used in rows):
            raise ServerFull("its last ones are kept for operators")
        self.is_crowded = any(used > allowed * _CROWDED_SHARE for _, allowed, used in rows)
        self.execute(settings)


def connect(conninfo: str, timeout: float, spare: int) -> Link:
    """Waits up to `timeout` for a server that is full, or that would be left with fewer than `spare` connections."""
    if "connect_timeout" not in conninfo:
        conninfo = make_conninfo(conninfo, connect_timeout=int(min(timeout, 5)))
    deadline = time.monotonic() + timeout
    while True:
        try:
            return _connect(conninfo, timeout, spare)
        except ServerFull:
            if time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(0.05, 0.3))


def _connect(conninfo: str, timeout: float, spare: int) -> Link:
    try:
        link = Link.connect(conninfo, autocommit=True, cursor_factory=psycopg.RawCursor)
    except psycopg.OperationalError as error:
        if _FULL.search(str(error)):
            raise ServerFull(str(error)) from error
        raise
    try:
        link.configure(timeout, spare)
    except BaseException:
        link.close()
        raise
    return link
