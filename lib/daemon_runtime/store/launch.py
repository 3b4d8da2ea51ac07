"""Starts the home's worker when it is needed. Light enough for the proxy to import."""

import fcntl
import os
import sys
import threading
import time
from collections.abc import Callable
from hashlib import sha256

import msgspec

from daemon_runtime import environment
from daemon_runtime.store.location import StoreLocation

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


class Presence:
    """While one is open, the home's worker keeps running."""

    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        self._started_at = -float(_RESTART_SECONDS)
        location.home.folder(STANDBY)
        locks = [USERS_LOCK, *([standby_lock(location)] if location.has_credentials else [])]
        self._descriptors = [location.home.open_lock(name) for name in locks]
        for descriptor in self._descriptors:
            fcntl.flock(descriptor, fcntl.LOCK_SH)

    def ensure_worker(self) -> bool:
        """Whether one had to be started."""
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
        for descriptor in self._descriptors:
            os.close(descriptor)


def _spawn(location: StoreLocation, lock: int) -> Callable[[], int]:
    """Returns what waits for the worker's end."""
    import subprocess  # slow to load, and most gates find a worker running

    home = location.home
    environ = environment.without_store_credentials(location.environ) | {environment.HOME: str(home.path)}
    # Found again even where the library is run from a checkout, uninstalled.
    library = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    program = f"import sys; sys.path.append({library!r}); from daemon_runtime.store.worker import main; main()"
    log = os.open(home.path / WORKER_LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    # The credentials go by pipe, since other programs can read a process's environment.
    reading, writing = os.pipe()
    try:
        worker = subprocess.Popen(
            # -P: the working folder is the agent's, and may hold modules of its making.
            [sys.executable, "-P", "-c", program, "grantgate-worker", str(reading)],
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
