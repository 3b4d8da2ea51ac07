"""The sockets of a run, so that its end can wake every thread that waits on one."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        # Below TLS, whose state belongs to the thread that reads.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class OpenSockets:
    def __init__(self) -> None:
        self._open: set[socket.socket] = set()
        self._lock = threading.Lock()
        self.is_closed = False

    @contextmanager
    def holding(self, connection: socket.socket) -> Iterator[socket.socket]:
        """Closes it afterwards."""
        with connection:
            with self._lock:
                if self.is_closed:
                    raise ConnectionAbortedError("the run has ended")
                self._open.add(connection)
            try:
                yield connection
            finally:
                with self._lock:
                    self._open.remove(connection)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            for connection in self._open:
                hang_up(connection)
