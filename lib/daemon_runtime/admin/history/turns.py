"""Keeps two writers apart in a store that has no transactions.

Each announces itself, and only then looks for others. Of two that overlap, at least one sees the other and steps back.
"""

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from daemon_runtime.base.errors import StoreError, StoreUnavailable
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.store.protocol import SETTING, Change, EntityStore
from daemon_runtime.store.schemas import name_digest, register_schemas

# How the name of a home's `gate_setting` starts. Its value is when the turn lapses, in case its holder has died.
TURN = "applying:"
_TURN_SECONDS = 600
_PATIENCE_SECONDS = 60


@contextmanager
def taking_turns(store: EntityStore) -> Iterator[None]:
    home = store.location.home
    own = TURN + name_digest(os.uname().nodename, str(home.path))

    def announce(until: str | None) -> None:
        store.write([Change(SETTING, {"setting": own, "value": until})])

    def others_until() -> str | None:
        turns = (it.snapshot for it in store.entities(SETTING) if str(it.snapshot.get("setting")).startswith(TURN))
        latest = max((str(it.get("value") or "") for it in turns if it["setting"] != own), default="")
        return latest if latest > format_time(time.time()) else None

    register_schemas(store, SETTING)
    with home.locked("policy"):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while True:
                if not (until := others_until()):
                    announce(format_time(time.time() + _TURN_SECONDS))
                    if not (until := others_until()):
                        break
                    announce(None)
                if time.monotonic() > deadline:
                    raise StoreUnavailable(f"another host is applying policy; try again, at the latest after {until}")
                time.sleep(random.uniform(0.05, 0.5))
            yield
        finally:
            with suppress(StoreError):
                announce(None)
