"""The Neotoma back end. docs/neotoma.md lists the habits of the server that shape it."""

import sys
from typing import TYPE_CHECKING

from daemon_runtime.store.location import StoreLocation

if TYPE_CHECKING:
    from daemon_runtime.store.neotoma.store import NeotomaStore

# Keeps httpx from loading its own command line, and with it `rich`.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def open_store(location: StoreLocation) -> "NeotomaStore":
    from daemon_runtime.store.neotoma.store import NeotomaStore  # the store guard needs only the client

    return NeotomaStore(location)
