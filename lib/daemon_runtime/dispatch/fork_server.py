"""Starts proxies by forking one process that has loaded their code, so that each costs little time and memory.

The dispatcher cannot fork them itself: it has threads and open databases. One fork server serves all of a process's
runs, holds no run's secrets, and ends when that process does.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import IO, NoReturn, Self

from daemon_runtime.mcp.config import PROXY_MODULE

# The last two are for `argparse` and for reading text, which load them only when they are first used.
_PRELOADED = (
    PROXY_MODULE, f"{PROXY_MODULE.rpartition('.')[0]}.relay", "daemon_runtime.dispatch.control_client",
    "shutil", "encodings.utf_8_sig",
)  # fmt: skip
_INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH")
_KILL_SECONDS = 1.0

_lock = threading.Lock()
# By user and group, since an orchestrator may give up its privileges.
_channels: dict[tuple[int, int], socket.socket] = {}


def start_by_forking() -> None:
    """For a command that has no thread and no open database yet. It saves loading the library a second time."""
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(nothing, descriptor)
        _serve(theirs)
    theirs.close()
    _channels[os.getuid(), os.getgid()] = ours


def ensure_started(*, replacing: socket.socket | None = None) -> socket.socket:
    """Returns at once, while it loads."""
    with _lock:
        key = os.getuid(), os.getgid()
        if _channels.get(key) is replacing:
            _channels[key], theirs = socket.socketpair()
            with theirs:
                server = subprocess.Popen(
                    [sys.executable, "-E", "-P", "-m", __name__], cwd="/", start_new_session=True,
                    env={name: os.environ[name] for name in _INHERITED if name in os.environ},
                    stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                )  # fmt: skip
            threading.Thread(target=server.wait, name="grantgate-fork-server", daemon=True).start()
        return _channels[key]


class ForkedProxy:
    """As much of `Popen` as a dispatcher needs."""

    def __init__(
        self, arguments: Sequence[str], env: Mapping[str, str], cwd: str, *, stdin: int, stdout: int, stderr: IO[bytes]
    ) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            descriptors, channel = [stdin, stdout, stderr.fileno(), theirs.fileno()], ensure_started()
            try:
                socket.send_fds(channel, [b"."], descriptors)
            except BrokenPipeError:
                socket.send_fds(ensure_started(replacing=channel), [b"."], descriptors)
        self._link.sendall(json.dumps([arguments, env, cwd]).encode() + b"\n")
        self._replies, self._ended = self._link.makefile("rb"), threading.Event()
        self._pid = int(self._replies.readline())

    def wait(self) -> int:
        status = self._replies.read()
        self._ended.set()
        return int(status or 1)

    def terminate(self) -> None:
        """For another thread than the one that waits."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not self._ended.is_set():
                with suppress(ProcessLookupError):
                    os.kill(self._pid, number)
                self._ended.wait(_KILL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._replies.close()
        self._link.close()


def _serve(channel: socket.socket) -> NoReturn:
    try:
        for name in _PRELOADED:
            import_module(name)
        # A collection would write to every object, and each child would then need its own copy.
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while descriptors := socket.recv_fds(channel, 1, 4)[1]:
            with suppress(OSError):
                if os.fork() == 0:
                    channel.close()
                    _become_proxy(descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
    finally:
        os._exit(0)


def _become_proxy(descriptors: list[int]) -> NoReturn:
    try:
        *streams, link = descriptors
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(link, False)
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
            os.close(descriptor)
        with open(link, "rb", closefd=False) as request:
            arguments, env, cwd = json.loads(request.readline())
        os.write(link, b"%d\n" % os.getpid())
        os.environ.clear()
        os.environ.update(env)
        os.chdir(cwd)
        status = import_module(PROXY_MODULE).main(arguments)
        sys.stderr.flush()
        os.write(link, b"%d" % status)
    except Exception as error:
        os.write(2, f"grantgate: the proxy failed ({error!r})\n".encode())
    finally:
        os._exit(0)


if __name__ == "__main__":
    # Standard input stays open, so that no descriptor that arrives takes its number.
    _serve(socket.socket(fileno=os.dup(0)))
