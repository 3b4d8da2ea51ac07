"""Starts the home's worker when it is needed. Light enough for the proxy to import."""

import fcntl
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

import msgspec

from daemon_runtime.base import environment
from daemon_runtime.base.durable_files import open_private
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.home import is_open_as
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.sync.telemetry import TELEMETRY_LOCK, wants_spans

WORKER_LOCK = "worker"
USERS_LOCK = "users"
WORKER_LOG = "worker.log"
# In this folder, each gate that has credentials holds a lock that is named after them.
STANDBY = "standby"
# A worker that died at once is not started again at the pace of the caller's checks.
_RESTART_SECONDS = 3


def _credentials(location: StoreLocation) -> dict[str, str]:
    return environment.store_credentials(location.environ) | {environment.STORE: str(location.secret_url)}


def standby_lock(location: StoreLocation) -> str:
    """The same for all who open one store in the same way."""
    opened_by = sorted(_credentials(location).items())
    return f"{STANDBY}/{sha256(ascii(opened_by).encode()).hexdigest()[:8]}"


class WorkerKeepAlive:
    """From the first `ensure_worker` until `close`, the home's worker keeps running."""

    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        self._started_at = -float(_RESTART_SECONDS)
        self._lock = threading.Lock()
        self._descriptors: list[int] = []

    def ensure_worker(self) -> bool:
        """Whether one had to be started. Calls do not depend on it, so a failure here denies none."""
        with self._lock, suppress(OSError, GrantgateError):
            # The locks are taken again in a home that was restored.
            if not (self._descriptors and is_open_as(self._location.home.lock_path(USERS_LOCK), self._descriptors[0])):
                self._leave()
                self._join()
            return self._start_if_absent()
        return False

    def _join(self) -> None:
        location = self._location
        location.home.folder(STANDBY)
        # If the home was emptied, a new worker must not take that for a first run.
        location.home.register_databases()
        names = [USERS_LOCK]
        if location.has_credentials:
            names += [standby_lock(location), *([TELEMETRY_LOCK] if wants_spans(location.environ) else [])]
        for name in names:
            self._descriptors.append(location.home.open_lock(name))
            fcntl.flock(self._descriptors[-1], fcntl.LOCK_SH)

    def _leave(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _start_if_absent(self) -> bool:
        location = self._location
        too_soon = time.monotonic() - self._started_at < _RESTART_SECONDS
        if too_soon or not location.has_credentials:
            return False
        # Many proxies start together. The worker inherits the lock, so that only one of them starts it.
        lock = location.home.open_lock(WORKER_LOCK)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._started_at = time.monotonic()
            reap = _spawn(location, lock)
        except BlockingIOError:
            return False
        finally:
            os.close(lock)
        threading.Thread(target=reap, daemon=True).start()
        return True

    def close(self) -> None:
        with self._lock:
            self._leave()


def _spawn(location: StoreLocation, lock: int) -> Callable[[], int]:
    """Returns what waits for the worker's end."""
    import subprocess  # slow to load, and most gates find a worker running

    home = location.home
    environ = environment.without_store_credentials(location.environ) | {environment.HOME: str(home.path)}
    # Found again even where the library is run from a checkout, uninstalled.
    library = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    program = f"import sys; sys.path.append({library!r}); from daemon_runtime.sync.worker import main; main()"
    log = open_private(home.path / WORKER_LOG, os.O_WRONLY | os.O_APPEND)
    # The credentials go by pipe, since other programs can read a process's environment.
    reading, writing = os.pipe()
    try:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", program, "grantgate-worker", str(reading)],
            # Our own folder may be the agent's, which holds modules of its making and which the worker outlives.
            cwd="/",
            env=environ,
            stdin=lock,
            stdout=log,
            stderr=log,
            pass_fds=[reading],
            start_new_session=True,
        )
        os.write(writing, msgspec.json.encode(_credentials(location)) + b"\n")
        return worker.wait
    finally:
        for descriptor in (log, reading, writing):
            os.close(descriptor)
