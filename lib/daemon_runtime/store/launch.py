"""Starts the home's worker when it is needed. Light enough for the proxy to import."""

import fcntl
import os
import sys
import threading
import time

from daemon_runtime import environment
from daemon_runtime.home import Home
from daemon_runtime.store.location import StoreLocation

WORKER_LOCK = "worker"
USERS_LOCK = "users"
WORKER_LOG = "worker.log"
# A worker that died at once is not started again at the pace of the caller's checks.
_RESTART_SECONDS = 3


class Presence:
    """While one is open, the home's worker keeps running."""

    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        self._started_at = -float(_RESTART_SECONDS)
        self._descriptor = location.home.open_lock(USERS_LOCK)
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def ensure_worker(self) -> bool:
        """Whether one had to be started."""
        location = self._location
        too_soon = time.monotonic() - self._started_at < _RESTART_SECONDS
        if too_soon or not location.has_credentials or location.home.is_locked(WORKER_LOCK):
            return False
        self._started_at = time.monotonic()
        # Many proxies start together. The worker inherits the lock, so that only one of them starts it.
        lock = location.home.open_lock(WORKER_LOCK)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            pid = _spawn(location, lock)
        except BlockingIOError:
            return False
        finally:
            os.close(lock)
        threading.Thread(target=_reap, args=(pid,), daemon=True).start()
        return True

    def close(self) -> None:
        os.close(self._descriptor)


def _reap(pid: int) -> None:
    try:
        os.waitpid(pid, 0)
    except ChildProcessError:
        return


def _spawn(location: StoreLocation, lock: int) -> int:
    home: Home = location.home
    environ = {**location.environ, environment.HOME: str(home.path), environment.STORE: str(location.secret_url)}
    # Found again even where the library is run from a checkout, uninstalled.
    library = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    program = f"import sys; sys.path.append({library!r}); from daemon_runtime.store.worker import main; main()"
    log = (os.POSIX_SPAWN_OPEN, 2, str(home.path / WORKER_LOG), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    return os.posix_spawn(
        sys.executable,
        # -P: the working folder is the agent's, and may hold modules of its making.
        [sys.executable, "-P", "-c", program, "grantgate-worker"],
        environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, lock, 0), log, (os.POSIX_SPAWN_DUP2, 2, 1)],
        setsid=True,
        setsigmask=(),
    )
