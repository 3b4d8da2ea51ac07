"""The dispatcher's private socket, where proxies collect their servers' entries and the hook gets its answers.

Secrets cross it, and so need no file, no command line and no variable of `claude`'s.
"""

import json
import logging
import os
import select
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from daemon_runtime.dispatch.hook import MOST_EVENT_BYTES

# Takes a question's body, and a function that says whether the asker has left.
TopicHandler = Callable[[bytes, Callable[[], bool]], Mapping[str, Any] | None]

# A socket's path holds about 100 bytes.
_LONGEST_FOLDER = 70
_READ_SECONDS = 30
_CLOSE_SECONDS = 2

log = logging.getLogger(__name__)


class ControlSocket:
    def __init__(self, handlers: Mapping[str, TopicHandler]) -> None:
        self._handlers = handlers
        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
        self._folder = tempfile.TemporaryDirectory(prefix="grantgate-", dir=None if fits else "/tmp")
        self.path = os.path.join(self._folder.name, "control")
        self._listener = socket.create_server(self.path, family=socket.AF_UNIX, backlog=128)
        # Closing one end wakes every thread that polls the other.
        self._closed, self._open = socket.socketpair()
        self._threads: list[threading.Thread] = []
        self._acceptor = threading.Thread(target=self._accept, name="grantgate-control", daemon=True)
        self._acceptor.start()

    def _wait(self, connection: socket.socket, milliseconds: int | None) -> list[int]:
        poller = select.poll()
        for watched in (connection, self._closed):
            poller.register(watched, select.POLLIN)
        return [descriptor for descriptor, _ in poller.poll(milliseconds)]

    def _accept(self) -> None:
        while self._closed.fileno() not in self._wait(self._listener, None):
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(0.05)  # Out of descriptors, for now.
                continue
            thread = threading.Thread(target=self._serve, args=[connection], daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def _serve(self, connection: socket.socket) -> None:
        """Whatever goes wrong, the asker gets no reply, and that denies."""
        connection.settimeout(_READ_SECONDS)
        with connection, connection.makefile("rb") as incoming:
            try:
                topic, size = incoming.readline(64).decode().split()
                handler, body = self._handlers[topic], incoming.read(min(abs(int(size)), MOST_EVENT_BYTES + 1))
            except (OSError, ValueError, KeyError):
                return
            try:
                # An asker sends nothing more, so anything to read is its end.
                reply = handler(body, lambda: bool(self._wait(connection, 0)))
            except Exception:
                log.exception("the control socket could not answer")
                return
            with suppress(OSError):
                connection.sendall(b"" if reply is None else json.dumps(reply).encode() + b"\n")

    def close(self) -> None:
        self._open.close()
        self._acceptor.join()
        self._listener.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._closed.close()
        self._folder.cleanup()
