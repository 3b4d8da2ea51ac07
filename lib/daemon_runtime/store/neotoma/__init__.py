"""The Neotoma back end. docs/neotoma.md lists the habits of the server that shape it."""

from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import EntityStore


def open_store(location: StoreLocation) -> EntityStore:
    from daemon_runtime.store.neotoma.store import NeotomaStore  # the store guard needs only the client

    return NeotomaStore(location)
