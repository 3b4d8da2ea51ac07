"""Ends all the processes of one run. They are in many groups: proxies and the client's shell each start their own."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import psutil

from daemon_runtime.base import environment

# Time for a proxy to stop its server and write down what was cut short.
_TERM_SECONDS = 0.7
_KILL_SECONDS = 5.0


def end_run(run_id: str | None, session: int | None = None) -> None:
    """Ends those in the session, those that inherited the run's mark, and the descendants of both."""
    members = _members(run_id, session, set())
    if not members:
        return
    _signal(members, psutil.Process.terminate)
    deadline = time.monotonic() + _TERM_SECONDS
    while any(map(_runs, members)) and time.monotonic() < deadline:
        time.sleep(0.01)
    deadline += _KILL_SECONDS
    # Again and again: any of them may have started others meanwhile.
    while (members := _members(run_id, session, members)) and time.monotonic() < deadline:
        _signal(members, psutil.Process.kill)
        time.sleep(0.01)


def _signal(members: set[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in members:
        with suppress(psutil.Error):
            send(process)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _members(run_id: str | None, session: int | None, known: set[psutil.Process]) -> set[psutil.Process]:
    ours = psutil.Process()
    children: dict[int, list[psutil.Process]] = defaultdict(list)
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            # What is older than we are is not of our making, and is not looked into.
            if pid == ours.pid or process.create_time() < ours.create_time():
                continue
            children[process.ppid()].append(process)
            belongs = process in known or os.getsid(pid) == session
            if belongs or (run_id and process.environ().get(environment.DISPATCHED) == run_id):
                found.append(process)
    for process in found:
        found += children.pop(process.pid, [])
    return set(filter(_runs, found))
