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
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.mcp.config import PROXY_MODULE

# The last two are for `argparse` and for reading text, which load them only when they are first used.
_PRELOADED = (
    PROXY_MODULE, f"{PROXY_MODULE.rpartition('.')[0]}.relay", "daemon_runtime.dispatch.control_client",
    "shutil", "encodings.utf_8_sig",
)  # fmt: skip
_INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH")
_KILL_SECONDS = 1.0
_KEYED = b"k"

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
    """As much of `Popen` as a dispatcher needs. It starts its server at once, and serves once it is lent a client."""

    def __init__(self, arguments: Sequence[str], env: Mapping[str, str], cwd: str, log: Path, *, keyed: bool) -> None:
        """A `keyed` one verifies a token."""
        self._link, theirs = socket.socketpair()
        with theirs, open(log, "ab") as stderr:
            request, channel = ([_KEYED if keyed else b"."], [stderr.fileno(), theirs.fileno()]), ensure_started()
            try:
                socket.send_fds(channel, *request)
            except BrokenPipeError:
                socket.send_fds(ensure_started(replacing=channel), *request)
        self._link.sendall(json.dumps([arguments, env, cwd]).encode() + b"\n")
        self._replies, self._ended = self._link.makefile("rb"), threading.Event()

    def lend(self, stdin: int, stdout: int) -> None:
        self._pid = int(self._replies.readline())
        # It has ended already if its server could not start.
        with suppress(ConnectionError):
            socket.send_fds(self._link, [b"."], [stdin, stdout])

    def wait(self) -> int:
        status = b""
        with suppress(ConnectionError):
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

    def close(self) -> None:
        """One that was lent no client then stops its server, and ends."""
        with suppress(OSError), self._link, self._replies:
            self._link.shutdown(socket.SHUT_WR)
            self._link.settimeout(_KILL_SECONDS)
            self._replies.read()


def _serve(channel: socket.socket) -> NoReturn:
    try:
        for name in _PRELOADED:
            import_module(name)
        # A collection would write to every object, and each child would then need its own copy.
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while descriptors := (request := socket.recv_fds(channel, 1, 2))[1]:
            if request[0] == _KEYED:
                _load_signatures()
            with suppress(OSError):
                if os.fork() == 0:
                    channel.close()
                    _become_proxy(descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
    finally:
        os._exit(0)


@cache
def _load_signatures() -> None:
    """OpenSSL builds its tables on first use, so that is done here too."""
    from joserfc import jwk, jws

    import_module("daemon_runtime.identity.proof")
    key = jwk.ECKey.generate_key()
    token = jws.serialize_compact({"alg": "ES256"}, b"", key)
    jws.deserialize_compact(token, jwk.ECKey.import_key(key.as_dict(private=False)))
    gc.freeze()


def _become_proxy(descriptors: list[int]) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _take(descriptors[:1], first=2)
        link = socket.socket(fileno=descriptors[1])
        link.set_inheritable(False)
        with link.makefile("rb") as request:
            arguments, env, cwd = json.loads(request.readline())
        link.sendall(b"%d\n" % os.getpid())
        os.environ.clear()
        os.environ.update(env)
        os.chdir(cwd)
        status = import_module(PROXY_MODULE).main(arguments, partial(_await_client, link))
        sys.stderr.flush()
        link.sendall(b"%d" % status)
    except Exception as error:
        os.write(2, f"grantgate: the proxy failed ({error!r})\n".encode())
    finally:
        os._exit(0)


def _await_client(link: socket.socket) -> None:
    if not (streams := socket.recv_fds(link, 1, 2)[1]):
        raise GrantgateError("the run ended before its agent asked for this server")
    _take(streams, first=0)


def _take(descriptors: list[int], *, first: int) -> None:
    for number, descriptor in enumerate(descriptors, first):
        os.dup2(descriptor, number)
        os.close(descriptor)


if __name__ == "__main__":
    # Standard input stays open, so that no descriptor that arrives takes its number.
    _serve(socket.socket(fileno=os.dup(0)))
