"""A private socket of the dispatcher's, where proxies collect their servers' entries and the hook gets its answers.

Secrets cross it, and so need no file, no command line and no variable of `claude`'s. A sandbox is shown a second
one, whose handlers give away none.
"""

import json
import logging
import os
import select
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.hook import MOST_EVENT_BYTES

_READ_SECONDS = 30
_CLOSE_SECONDS = 2
_MOST_ASKERS = 128
# The most that Linux passes in one message.
_MOST_DESCRIPTORS = 253

log = logging.getLogger(__name__)


def runtime_folder() -> Path:
    """Holds the sockets and temporary folders of all of this user's runs, so that each sandbox can hide the others'.

    It is not in the home, since a socket's path holds only about 100 bytes.
    """
    path = Path(os.path.realpath("/tmp"), f"grantgate-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise InputError(f"{path} is not a private folder of this user's; remove it")
    return path


class ControlRequest:
    def __init__(self, body: bytes, descriptors: list[int], connection: socket.socket, closed: socket.socket) -> None:
        self.body = body
        self.descriptors = descriptors
        """Sent along by the asker, and closed when the handler returns."""
        self._connection, self._closed = connection, closed

    def has_left(self) -> bool:
        # An asker sends nothing more, so anything to read is its end.
        return bool(_readable(self._connection, self._closed, milliseconds=0))

    @contextmanager
    def on_leaving(self, callback: Callable[[], object]) -> Iterator[None]:
        """Calls back, on another thread, if the asker leaves or the socket closes during the block."""
        done, running = socket.socketpair()

        def watch() -> None:
            if done.fileno() not in _readable(self._connection, self._closed, done):
                callback()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            running.close()
            watcher.join()
            done.close()


# Returns what is sent back as JSON, or None for no reply.
TopicHandler = Callable[[ControlRequest], object]


class ControlSocket:
    def __init__(self, address: Path | socket.socket, handlers: Mapping[str, TopicHandler]) -> None:
        """`address` is a path to listen at, or a socket that already listens."""
        if isinstance(address, Path):
            address = socket.create_server(str(address), family=socket.AF_UNIX, backlog=128)
        self._handlers, self._listener, self.path = handlers, address, address.getsockname()
        # Closing one end wakes every thread that polls the other.
        self._closed, self._open = socket.socketpair()
        self._threads: list[threading.Thread] = []
        self._acceptor = threading.Thread(target=self._accept, name="grantgate-control", daemon=True)
        self._acceptor.start()

    def _accept(self) -> None:
        while self._closed.fileno() not in _readable(self._listener, self._closed):
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(0.05)  # Out of descriptors, for now.
                continue
            self._threads = list(filter(threading.Thread.is_alive, self._threads))
            if len(self._threads) >= _MOST_ASKERS:
                connection.close()
                continue
            self._threads.append(threading.Thread(target=self._serve, args=[connection], daemon=True))
            self._threads[-1].start()

    def _serve(self, connection: socket.socket) -> None:
        """Whatever goes wrong, the asker gets no reply, and that denies."""
        connection.settimeout(_READ_SECONDS)
        descriptors: list[int] = []
        with connection, connection.makefile("rb") as incoming:
            try:
                first, descriptors, _, _ = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                topic, size = (first + incoming.readline(64)).decode().split()
                handler, body = self._handlers[topic], incoming.read(min(abs(int(size)), MOST_EVENT_BYTES + 1))
            except (OSError, ValueError, KeyError):
                return
            else:
                with suppress(OSError):
                    connection.sendall(_reply(handler, ControlRequest(body, descriptors, connection, self._closed)))
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)

    def close(self) -> None:
        self._open.close()
        self._acceptor.join()
        self._listener.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._closed.close()


class HttpControlSocket(ControlSocket):
    """Takes the topic as the path of a POST. A hook that asks so need not start a process for each call."""

    def _serve(self, connection: socket.socket) -> None:
        import h11

        http, topic, pieces, size = h11.Connection(h11.SERVER), "", list[bytes](), 0
        with connection, suppress(OSError, KeyError, h11.ProtocolError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not isinstance(event := http.next_event(), h11.ConnectionClosed):
                if event is h11.NEED_DATA:
                    if self._closed.fileno() in _readable(connection, self._closed):
                        return
                    http.receive_data(connection.recv(1 << 16))
                elif isinstance(event, h11.Request):
                    topic, pieces, size = event.target.decode().lstrip("/"), [], 0
                elif isinstance(event, h11.Data) and size <= MOST_EVENT_BYTES:
                    pieces.append(bytes(event.data))
                    size += len(event.data)
                elif isinstance(event, h11.EndOfMessage):
                    request = ControlRequest(b"".join(pieces), [], connection, self._closed)
                    if not (body := _reply(self._handlers[topic], request)):
                        return
                    headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
                    events = (h11.Response(status_code=200, headers=headers), h11.Data(body), h11.EndOfMessage())
                    connection.sendall(b"".join(http.send(it) or b"" for it in events))
                    http.start_next_cycle()


def _reply(handler: TopicHandler, request: ControlRequest) -> bytes:
    try:
        reply = handler(request)
    except Exception:
        log.exception("the control socket could not answer")
        return b""
    return b"" if reply is None else json.dumps(reply).encode() + b"\n"


def _readable(*watched: socket.socket, milliseconds: int | None = None) -> list[int]:
    poller = select.poll()
    for connection in watched:
        poller.register(connection, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]
