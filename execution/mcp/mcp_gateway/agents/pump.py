"""Moves lines between a session and its server, and keeps its clock. All of it runs on the session's thread."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, cast

from daemon_runtime.base.terminal import printable
from daemon_runtime.gate.gate import Gate
from mcp_gateway.agents.backlog import Backlog
from mcp_gateway.agents.routing import Router
from mcp_gateway.agents.servers import ConfiguredServer
from mcp_tool_grant_proxy.framing import MOST_BYTES, LineSplitter
from mcp_tool_grant_proxy.session import Session

log = logging.getLogger("grantgate.gateway")
_SERVER_STOPPED = "the server stopped"
_DRAIN_POLL_SECONDS = 0.02
# What a server may write while no client is connected. It is then left waiting, as on a pipe that nobody reads.
_MOST_UNHEARD_BYTES = 8 << 20
# One large answer to a call whose client has left is no flood.
_MOST_COUNTED_BYTES = 1 << 20


def _warn(server: str, text: str) -> None:
    log.warning("[%s] %s", server, printable(text))


class _ServerInput(asyncio.Protocol):
    """A session outlives its loop until the garbage collector comes by, and must not keep that loop's 256 kB."""

    _pipe: asyncio.WriteTransport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._pipe = cast(asyncio.WriteTransport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._pipe = None

    def write(self, line: bytes) -> None:
        if self._pipe and not self._pipe.is_closing():
            self._pipe.write(line)

    @property
    def unsent(self) -> int:
        return self._pipe.get_write_buffer_size() if self._pipe and not self._pipe.is_closing() else 0

    def abort(self) -> None:
        if self._pipe:
            self._pipe.abort()


class Pump(asyncio.Protocol):
    def __init__(self, gate: Gate, name: str, router: Router, backlog: Backlog) -> None:
        self._gate, self._name, self._router, self._backlog = gate, name, router, backlog
        self._loop = asyncio.get_running_loop()
        self._input = _ServerInput()
        self._splitter = LineSplitter()
        self._over: asyncio.Future[str] = self._loop.create_future()
        self._tick_at = 0.0
        self._line_bytes = self._unheard_bytes = 0
        self.is_paused = False
        self._is_silent_since_exit = False
        self._timer: asyncio.Handle | None = None
        self._draining: tuple[str, float] | None = None

    async def connect(self, server: ConfiguredServer, cleanup: ExitStack) -> None:
        self._upstream = server.start()
        cleanup.callback(self._upstream.stop)
        self.session = Session(
            self._gate,
            self._name,
            self._router.to_client,
            self._input.write,
            partial(_warn, self._name),
            self._upstream.proxy_key,
            server.tools,
        )
        # uvloop closes a descriptor, and then its file object. By then another thread may have been given the number.
        output = os.fdopen(self._upstream.read_fd, "rb", 0, closefd=False)
        input = os.fdopen(self._upstream.write_fd, "wb", 0, closefd=False)
        await self._loop.connect_write_pipe(lambda: self._input, input)
        self._reader, _ = await self._loop.connect_read_pipe(lambda: self, output)

    async def run(self) -> None:
        self._loop.set_exception_handler(self._failed)
        self._tick()
        cause = await self._over
        self._reader.close()
        self.session.close(f"{cause} before an answer came, so the outcome is unknown; check before you retry")
        self._input.abort()
        self._cancel_tick()
        self._loop.set_exception_handler(None)
        await asyncio.sleep(0)  # The transports close their pipes on the next turn.

    def _failed(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        loop.default_exception_handler(context)
        self.stop("the gateway failed")

    def stop(self, cause: str) -> None:
        if not self._over.done():
            self._over.set_result(cause)

    def drain(self, cause: str, seconds: float) -> None:
        self.session.client_closed(cause)
        self._draining = cause, time.monotonic() + seconds
        self._tick()

    def call_soon(self, action: Callable[..., None], *arguments: object) -> None:
        """The one method for other threads."""
        with suppress(RuntimeError):  # The loop has ended, and its channel then ends every stream.
            self._loop.call_soon_threadsafe(action, *arguments)

    def act(self, action: Callable[[Session], None]) -> None:
        if not self._over.done():
            action(self.session)
            self._unheard_bytes = 0
            self.regulate()
            self._plan_tick()

    def data_received(self, data: bytes) -> None:
        self._is_silent_since_exit = False
        for line in self._splitter.feed(data):
            self.session.from_server(line)
        end = data.rfind(b"\n") + 1
        if end and not self._backlog.streams:
            self._unheard_bytes += min(self._line_bytes + end, _MOST_COUNTED_BYTES)
        self._line_bytes = len(data) - end if end else self._line_bytes + len(data)
        # The splitter keeps nothing of a line that is too long.
        self._backlog.partial = self._line_bytes if self._line_bytes <= MOST_BYTES else 0
        self.regulate()
        self._plan_tick()

    def regulate(self) -> None:
        """The server is read only while both it and the clients keep up."""
        if self._over.done():
            return
        backlog = self._backlog
        backlog.unsent = self._input.unsent
        is_unheard = self._unheard_bytes > _MOST_UNHEARD_BYTES and not backlog.streams and not self._draining
        # A server may be writing before it reads on, so only one that is far behind is left to wait.
        self.is_paused = is_unheard or not backlog.may_read or backlog.unsent > 5 * MOST_BYTES
        if self.is_paused:
            self._reader.pause_reading()
        else:
            self._reader.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if not self._over.done():
            for line in self._splitter.finish():
                self.session.from_server(line)
            _warn(self._name, _SERVER_STOPPED)
            self.stop(_SERVER_STOPPED)

    def _plan_tick(self) -> None:
        """Sooner than planned, if a person is now being asked."""
        due = self._loop.time() + (_DRAIN_POLL_SECONDS if self._draining else self.session.tick_seconds)
        if self._timer and due >= self._tick_at:
            return
        self._cancel_tick()
        self._tick_at, self._timer = due, self._loop.call_at(due, self._tick)

    def _cancel_tick(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _tick(self) -> None:
        self._cancel_tick()
        if self._over.done():
            return
        self.session.tick()
        self.regulate()
        if self._gate.decider().policy.identity.refusal:
            self.stop("the run token expired or its key was revoked")
        elif self._draining and (not self.session.owes_answers or time.monotonic() > self._draining[1]):
            self.stop(self._draining[0])
        elif not self.is_paused:
            # A child of the server may keep the pipe open after the server itself is gone.
            if self._is_silent_since_exit:
                self.stop(_SERVER_STOPPED)
            self._is_silent_since_exit = self._upstream.exit_status() is not None
        self._plan_tick()
