"""The one process in a home that talks to the store: it refreshes the copy and ships the journals.

Gates start it (see launch.py). It holds the worker lock as its standard input, and ends when no gate is left.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing

from daemon_runtime.audit.shipper import ship
from daemon_runtime.consent.broker import sweep_local_prompts
from daemon_runtime.errors import GrantgateError
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.launch import USERS_LOCK, WORKER_LOG
from daemon_runtime.store.location import StoreLocation, locate
from daemon_runtime.store.protocol import EntityStore
from daemon_runtime.store.refresh import refresh

POLL_SECONDS = 3.0
_SHIP_SECONDS = 1.0
_LOG_BYTES = 1 << 20

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        self._stop = threading.Event()
        self._changed = threading.Event()

    def run(self) -> None:
        for task in (self._keep_fresh, self._listen):
            threading.Thread(target=self._repeat, args=(task,), daemon=True).start()
        self._repeat(self._ship)

    def _repeat(self, task: Callable[[EntityStore], None]) -> None:
        """Each task has a connection of its own, so that a slow delivery never delays a revocation."""
        last_error = ""
        while not self._stop.is_set():
            try:
                with closing(open_location(self._location)) as store:
                    task(store)
            except (GrantgateError, OSError) as error:
                if str(error) != last_error:
                    log.warning("%s", error)
                last_error = str(error)
            if task == self._ship and self._is_alone():
                self._stop.set()
            self._stop.wait(_SHIP_SECONDS)

    def _keep_fresh(self, store: EntityStore) -> None:
        while not self._stop.is_set():
            self._changed.clear()
            refresh(store)
            self._changed.wait(POLL_SECONDS if self._location.is_remote else None)

    def _listen(self, store: EntityStore) -> None:
        for _ in store.watch(self._stop):
            self._changed.set()

    def _ship(self, store: EntityStore) -> None:
        while True:
            last_round = self._is_alone()
            if self._location.home.path.exists():
                sweep_local_prompts(self._location.home)
                ship(store)
            if last_round and self._is_alone():
                return
            time.sleep(_SHIP_SECONDS)

    def _is_alone(self) -> bool:
        home = self._location.home
        return not home.path.exists() or not home.is_locked(USERS_LOCK)


def main() -> None:
    os.nice(10)
    os.chdir("/")
    location = locate(os.environ)
    if (location.home.path / WORKER_LOG).stat().st_size > _LOG_BYTES:
        os.ftruncate(2, 0)
    logging.basicConfig(format="%(asctime)s %(message)s")
    Worker(location).run()
