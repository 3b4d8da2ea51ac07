"""The one process in a home that talks to the store: it refreshes the copy, ships the journals and exports spans.

Gates start it (keep_alive.py). It holds the worker lock as its standard input, and ends when no gate is left and the
journals are shipped.
"""

import fcntl
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from math import inf

import msgspec

from daemon_runtime.audit.held import record_abandoned
from daemon_runtime.audit.shipper import ship, unshipped_lines
from daemon_runtime.base.errors import GrantgateError, StoreUnavailable
from daemon_runtime.base.settings import policy_max_age
from daemon_runtime.consent.broker import restore_shared_prompts, sweep_local_prompts
from daemon_runtime.home import is_open_as, try_lock
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation, followed, locate
from daemon_runtime.store.protocol import EntityStore
from daemon_runtime.sync.keep_alive import STANDBY, USERS_LOCK, WORKER_LOCK, standby_lock
from daemon_runtime.sync.refresh import PolicyRefresher, follow_up, note_failure
from daemon_runtime.sync.telemetry import TELEMETRY_LOCK, wants_spans
from daemon_runtime.sync.telemetry.export import SpanExport

POLL_SECONDS = 3.0
_SHIP_SECONDS = 1.0
_LONGEST_PAUSE = 8.0
_TICK_SECONDS = 0.25
# A hook is a process for one call. With a remote store, each would wait for a new worker's first refresh.
_LINGER_SECONDS = 10.0
# How long a worker with no gate left waits for the store. What remains goes with the next worker, or `sync`.
_OUTAGE_SECONDS = 300.0
# A refresh that takes longer no longer holds up the first decision of a gate whose copy may still serve. A copy that
# nobody has tried to refresh lately is worth the gate's whole patience.
_OVERDUE_SECONDS = 1.5
_LATELY_SECONDS = 60.0
# A long write holds up the store, and with it the next revocation. The next refresh names the rest.
_MOST_FLAGS = 200
_LOG_BYTES = 1 << 20

log = logging.getLogger(__name__)

_Task = Callable[[EntityStore], None]


class Worker:
    def __init__(self, location: StoreLocation, lock: int | None = None) -> None:
        """`lock` is the descriptor of the worker lock, which is let go on leaving."""
        self._location, self._home, self._lock = location, location.home, lock
        self._stop, self._changed, self._drain = threading.Event(), threading.Event(), threading.Event()
        self._refreshed = threading.Event()
        self._unsent_flags: list[str] = []
        self._following_up = threading.Lock()
        self._recovery = threading.Condition()
        """Ends the other tasks' pauses when the store answers again."""
        self._errors: dict[_Task, Exception] = {}
        self._refreshing_since: float | None = None
        self._needed_at = time.monotonic()
        """When a gate, or a record of one, was last seen."""
        self._has_users = False
        self._shipped_from = 0.0
        """When the last whole round of shipping began."""
        self._exports = wants_spans(location.environ)
        self._exported_from = 0.0 if self._exports else inf
        """When the last round of exporting began, whether or not the collector took it."""
        self._export_now = threading.Event()

    def run(self) -> None:
        # Each has a connection of its own, so that a slow delivery never delays a revocation.
        for task in (self._keep_fresh, self._follow_up, self._listen, self._ship):
            longest_pause = _SHIP_SECONDS if task == self._keep_fresh else _LONGEST_PAUSE
            threading.Thread(target=self._repeat, args=(task, longest_pause), daemon=True).start()
        if self._exports:
            threading.Thread(target=self._export, daemon=True).start()
        try:
            while not self._stop.wait(_TICK_SECONDS) and self._is_running() and not self._should_give_way():
                with suppress(GrantgateError):
                    self._release_waiting_gates()
                if self._leave():
                    return
        finally:
            self._stop.set()
            self._refreshed.set()

    def _repeat(self, task: _Task, longest_pause: float) -> None:
        pause = _SHIP_SECONDS
        while self._is_running():
            try:
                with closing(open_location(self._location)) as store:
                    task(store)
            except Exception as error:  # A task that died would leave the lock held, and nobody doing its work.
                pause = min(2 * pause, longest_pause) if task in self._errors else _SHIP_SECONDS
                self._note(task, error)
            with self._recovery:
                self._recovery.wait(pause)

    def _note(self, task: _Task, error: Exception) -> None:
        if str(error) != str(self._errors.get(task, "")):
            log.warning("%s", error, exc_info=not isinstance(error, GrantgateError | OSError))
        self._errors[task] = error
        if task == self._keep_fresh and self._location.is_remote and not self._has_lost_home():
            with suppress(GrantgateError, OSError):
                note_failure(self._location, error)

    def _keep_fresh(self, store: EntityStore) -> None:
        refresher = PolicyRefresher(store)
        while self._is_running():
            self._changed.clear()
            self._refreshing_since = time.monotonic()
            try:
                self._unsent_flags = refresher.update()
            finally:
                self._refreshing_since = None
            self._refreshed.set()
            if self._errors.pop(self._keep_fresh, None):
                with self._recovery:
                    self._recovery.notify_all()
            self._changed.wait(POLL_SECONDS if self._location.is_remote else None)

    def _follow_up(self, store: EntityStore) -> None:
        while self._refreshed.wait() and self._is_running():
            self._refreshed.clear()
            with self._following_up:
                follow_up(store, self._unsent_flags[:_MOST_FLAGS])
            restore_shared_prompts(self._location)

    def _listen(self, store: EntityStore) -> None:
        for _ in store.watch(self._stop):
            self._errors.pop(self._listen, None)
            self._changed.set()

    def _ship(self, store: EntityStore) -> None:
        while self._is_running():
            self._drain.clear()
            began = time.monotonic()
            sweep_local_prompts(self._home)
            record_abandoned(self._home)
            if ship(store):
                self._needed_at = max(self._needed_at, began)
            self._errors.pop(self._ship, None)
            self._shipped_from = began
            self._drain.wait(_SHIP_SECONDS)

    def _export(self) -> None:
        """Needs no store. What a collector does not take waits for the next round, or the next worker."""
        export, last_error = None, ""
        while self._is_running():
            self._export_now.clear()
            began = time.monotonic()
            try:
                export = export or SpanExport(self._home)
                export.run()
                last_error = ""
            except Exception as error:
                if last_error != (last_error := str(error)):
                    log.warning("%s", error, exc_info=not isinstance(error, GrantgateError | OSError))
            self._exported_from = began
            self._export_now.wait(_LONGEST_PAUSE if last_error else _SHIP_SECONDS)

    def _is_running(self) -> bool:
        return not self._stop.is_set() and not self._has_lost_home()

    def _has_lost_home(self) -> bool:
        if self._lock is None:
            return not self._home.path.exists()
        return not is_open_as(self._home.lock_path(WORKER_LOCK), self._lock)

    def _should_give_way(self) -> bool:
        """To a gate with other credentials, as after a new token, if ours fail or the home follows another store.

        And to a gate that wants spans, if we were started without its variables.
        """
        if not self._exports and self._home.is_locked(TELEMETRY_LOCK):
            return True
        if self._keep_fresh not in self._errors and followed(self._home) in (None, self._location.url):
            return False
        locks = (f"{STANDBY}/{path.stem}" for path in (self._home.path / STANDBY).glob("*.lock"))
        return any(name != standby_lock(self._location) and self._home.is_locked(name) for name in locks)

    def _release_waiting_gates(self) -> None:
        since = self._refreshing_since
        if self._location.is_remote and since is not None and time.monotonic() - since > _OVERDUE_SECONDS:
            max_age = policy_max_age(self._location.environ)
            with closing(EntityTable(self._location)) as table:
                state, now = table.state(), time.time()
                if now - state.get("refreshed_at", 0) < max_age and now - state["attempted_at"] < _LATELY_SECONDS:
                    table.set_state(attempted_at=now)

    def _leave(self) -> bool:
        """A gate that arrives meanwhile waits for the users' lock, and then finds the worker's free."""
        users = self._home.open_lock(USERS_LOCK)
        try:
            had_users, self._has_users = self._has_users, not try_lock(users)
            # Also once after the last has left, since a round that began before that puts no journal away.
            if had_users or self._has_users:
                self._needed_at = time.monotonic()
            if self._has_users or not self._is_done():
                return False
            self._stop.set()
            if self._lock is not None:
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            return True
        finally:
            os.close(users)

    def _is_done(self) -> bool:
        idle = time.monotonic() - self._needed_at
        if self._following_up.locked() or (self._location.is_remote and idle < _LINGER_SECONDS):
            return False
        if self._exported_from < self._needed_at:
            self._export_now.set()
            return False
        if error := self._errors.get(self._ship):
            if not isinstance(error, StoreUnavailable) or idle > _OUTAGE_SECONDS:
                return True
        elif self._shipped_from < self._needed_at:
            # One more round, which also puts away the journals of the gates that have just ended.
            self._drain.set()
            return False
        with suppress(GrantgateError):
            return next(unshipped_lines(self._home), None) is None
        return True


def main() -> None:
    # The thread that started us may have had signals blocked.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.nice(10)
    with open(int(sys.argv[-1]), "rb") as pipe:
        credentials = msgspec.json.decode(pipe.readline(), type=dict[str, str])
    location = locate({**os.environ, **credentials})
    if os.fstat(2).st_size > _LOG_BYTES:
        os.ftruncate(2, 0)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # It warns of every retry.
    Worker(location, lock=0).run()
