"""The stdio transport: one poll loop that moves bytes between the pipes and the session, and never blocks on either."""

import fcntl
import gc
import os
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from daemon_runtime.base.terminal import printable
from daemon_runtime.gate.gate import Gate
from daemon_runtime.mcp.roots import Roots
from daemon_runtime.mcp.tool_filter import ToolFilter
from mcp_tool_grant_proxy.framing import MOST_BYTES, LineSplitter, Oversize
from mcp_tool_grant_proxy.server_process import STOP_SIGNALS
from mcp_tool_grant_proxy.session import Session

_READ_BYTES = 1 << 16
_WIDE_PIPE_BYTES = 1 << 20
# After the client's input ends: how long the server may stay silent with answers owed, and without.
_ANSWER_SECONDS = 10.0
_EXIT_SECONDS = 1.0
_FLUSH_SECONDS = 2.0


class Upstream(Protocol):
    """A server behind two descriptors. The relay closes `write_fd` to say that no more will come."""

    read_fd: int
    write_fd: int
    proxy_key: str | None
    """What the session stamps its messages with, for a server that cannot see our pipe."""

    def exit_status(self) -> int | None: ...

    def stop(self) -> None: ...


def _widen(descriptor: int) -> None:
    """Large messages then cross in one step. Not done up front, as each user has a quota of pipe memory."""
    with suppress(OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)


class _Outlet:
    def __init__(self, descriptor: int, on_change: Callable[[], None]) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor, self._on_change = descriptor, on_change
        self._queue: deque[memoryview] = deque()
        self._widened = False
        self.backlog = 0
        self.closed = False

    def send(self, line: bytes) -> None:
        written = 0 if self.backlog else self._write(line)
        if written < len(line) and not self.closed:
            if not self._widened:
                self._widened = True
                _widen(self.descriptor)
            self._queue.append(memoryview(line)[written:])
            self.backlog += len(line) - written
            self._on_change()

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return 0 if self.closed else os.write(self.descriptor, data)
        except BlockingIOError:
            return 0
        except OSError:
            self.closed, self.backlog = True, 0
            self._queue.clear()
            self._on_change()
            return 0

    def flush(self) -> None:
        while self._queue and (written := self._write(self._queue[0])):
            self.backlog -= written
            if rest := self._queue.popleft()[written:]:
                self._queue.appendleft(rest)
        self._on_change()


class _Inlet:
    def __init__(
        self, descriptor: int, on_line: Callable[[bytes | Oversize], None], on_end: Callable[[], None]
    ) -> None:
        self.descriptor, self._on_line, self._on_end = descriptor, on_line, on_end
        self._splitter = LineSplitter()
        self._size = _READ_BYTES
        self.ended = False

    def read(self) -> None:
        try:
            chunk = os.read(self.descriptor, self._size)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        # A large buffer costs more than a small message does, so it is used only while large ones come.
        if len(chunk) < _READ_BYTES:
            self._size = _READ_BYTES
        elif self._size == _READ_BYTES:
            self._size = _WIDE_PIPE_BYTES
            _widen(self.descriptor)
        for line in self._splitter.feed(chunk) if chunk else self._splitter.finish():
            self._on_line(line)
        if not chunk:
            self.ended = True
            self._on_end()


class Relay:
    def __init__(self, gate: Gate, server_name: str, server: Upstream, tools: ToolFilter, roots: Roots) -> None:
        self._server, self._server_name = server, server_name
        self._stale = True
        self._signal = 0
        self._heard_at = 0.0
        self._to_client, self._to_server = _Outlet(1, self._rethink), _Outlet(server.write_fd, self._rethink)
        self._session = Session(
            gate, server_name, self._to_client.send, self._to_server.send, self._log, server.proxy_key, tools, roots
        )
        self._from_client = _Inlet(0, self._session.from_client, self._client_ended)
        self._from_server = _Inlet(server.read_fd, self._session.from_server, self._rethink)

    def _log(self, text: str) -> None:
        with suppress(OSError):
            print(f"[{self._server_name}] {printable(text)}", file=sys.stderr, flush=True)

    def _rethink(self) -> None:
        self._stale = True

    def _client_ended(self) -> None:
        self._session.client_closed()
        self._stale = True

    def _on_signal(self, number: int, frame: object) -> None:
        self._signal, self._stale = number, True

    def run(self) -> int:
        """Returns the proxy's exit status."""
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        gc.freeze()  # Collections then skip all that was imported.
        gc.enable()
        try:
            self._loop(woken)
            return self._finish()
        except Exception:
            self._session.close("the proxy failed before the server answered, so the outcome is unknown; see its log")
            raise
        finally:
            os.set_blocking(1, True)

    def _loop(self, woken: int) -> None:
        session, next_tick = self._session, 0.0
        while True:
            if self._stale:
                self._stale = False
                if self._is_over():
                    return
                poller, actions = self._arrange(woken)
            for descriptor, _ in (events := poller.poll(session.tick_seconds * 1000)):
                actions[descriptor]()
            now = time.monotonic()
            if self._from_client.ended:
                self._stale, self._heard_at = True, now if events else self._heard_at
            if now >= next_tick or not events:
                session.tick()
                next_tick = now + session.tick_seconds
                # A child of the server may keep the pipe open after the server itself is gone.
                if not events and self._server.exit_status() is not None and self._to_client.backlog <= MOST_BYTES:
                    return

    def _is_over(self) -> bool:
        if self._signal or self._from_server.ended or self._to_client.closed:
            return True
        if not self._from_client.ended:
            return False
        if not (self._to_server.closed or self._to_server.backlog or self._session.owes_answers):
            self._close_server_input()
        silence = time.monotonic() - self._heard_at
        if silence > _EXIT_SECONDS and not (self._to_server.backlog or self._session.has_more_for_server):
            # Some servers answer only once their input ends.
            self._close_server_input()
        return silence > (_ANSWER_SECONDS if self._session.owes_answers else _EXIT_SECONDS)

    def _close_server_input(self) -> None:
        if not self._to_server.closed:
            self._to_server.closed = True
            os.close(self._to_server.descriptor)

    def _arrange(self, woken: int) -> tuple["select.poll", dict[int, Callable[[], None]]]:
        """A side is read only while the other keeps up, which bounds our memory."""
        poller = select.poll()
        actions: dict[int, Callable[[], None]] = {woken: self._rethink}
        to_client, to_server = self._to_client, self._to_server
        if not self._from_client.ended and to_server.backlog <= MOST_BYTES and to_client.backlog <= 2 * MOST_BYTES:
            actions[0] = self._from_client.read
        if to_client.backlog <= MOST_BYTES and to_server.backlog <= 3 * MOST_BYTES:
            actions[self._from_server.descriptor] = self._from_server.read
        for descriptor in actions:
            poller.register(descriptor, select.POLLIN)
        for outlet in (to_client, to_server):
            if outlet.backlog:
                actions[outlet.descriptor] = outlet.flush
                poller.register(outlet.descriptor, select.POLLOUT)
        return poller, actions

    def _finish(self) -> int:
        owed = self._session.owes_answers
        if self._signal:
            self._session.close("the proxy was told to stop before the server answered")
            return 128 + self._signal
        self._session.close("the server stopped before it answered, so the outcome is unknown; check before you retry")
        while self._to_client.backlog and select.select([], [1], [], _FLUSH_SECONDS)[1] and not self._signal:
            self._to_client.flush()
        deadline = time.monotonic() + (_EXIT_SECONDS if self._from_server.ended else 0)
        while (status := self._server.exit_status()) is None and time.monotonic() < deadline and not self._signal:
            time.sleep(0.002)
        if not self._from_client.ended and not self._to_client.closed:
            self._log(f"the server stopped{f' with status {status}' if status else ''}")
        return status or int(owed)
