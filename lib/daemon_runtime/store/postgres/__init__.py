"""PostgreSQL: one policy, one audit trail, and one set of budgets and prompts for many hosts."""

from functools import cache

from daemon_runtime.database import Database
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.postgres.connection import Connection, conninfo_of
from daemon_runtime.store.postgres.store import PostgresStore

# Budgets and prompts are on the path of a call, and a proxy's relay waits for them.
_CALL_TIMEOUT_SECONDS = 2.0
# Calls leave these connections free, so that an operator can revoke a grant and the workers can hear of it.
_SPARE_CONNECTIONS = 5


def open_store(location: StoreLocation) -> PostgresStore:
    return PostgresStore(location)


def open_shared(location: StoreLocation) -> Database:
    return _shared(location.url, conninfo_of(location))


@cache
def _shared(url: str, conninfo: str) -> Connection:
    """One for the process, however many gates it has: a server allows few connections."""
    return Connection(url, conninfo, _CALL_TIMEOUT_SECONDS, _SPARE_CONNECTIONS)
