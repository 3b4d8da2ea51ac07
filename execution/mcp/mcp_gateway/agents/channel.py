"""One session, its gate and its server, on a thread of their own: a call that blocks in the gate stalls no other."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

import uvloop

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.terminal import printable
from daemon_runtime.gate.gate import Gate
from mcp_gateway.agents.backlog import Backlog
from mcp_gateway.agents.limits import Refusal
from mcp_gateway.agents.pump import Pump, log
from mcp_gateway.agents.routing import Part, Router
from mcp_gateway.agents.servers import ConfiguredServer
from mcp_gateway.agents.streams import Stream
from mcp_tool_grant_proxy import messages


class Channel:
    """Used from the web server's loop."""

    def __init__(
        self, open_gate: Callable[[], Gate], server: ConfiguredServer, router: Router, backlog: Backlog
    ) -> None:
        self._name = server.name
        self.used_at = time.monotonic()
        self.is_established = False
        """Its opening succeeded, or its client did without one."""
        self._router, self._backlog = router, backlog
        self._streams: set[Stream] = set()
        self._web_loop = asyncio.get_running_loop()
        self._started = asyncio.Event()
        self._pump: Pump | None = None
        self.closing = False
        self.closed: asyncio.Future[None] = self._web_loop.create_future()
        self._ending: Callable[[Pump], None] | None = None
        threading.Thread(target=self._run, args=[open_gate, server], name="grantgate-session", daemon=True).start()

    def _run(self, open_gate: Callable[[], Gate], server: ConfiguredServer) -> None:
        try:
            with ExitStack() as cleanup:
                uvloop.run(self._serve(cleanup.enter_context(open_gate()), server, cleanup))
        except (GrantgateError, OSError) as error:
            # The cause may quote the config, which is not the agent's to read.
            log.error("[%s] %s", server.name, printable(str(error)))
        finally:
            with suppress(RuntimeError):
                self._web_loop.call_soon_threadsafe(self._on_closed)

    async def _serve(self, gate: Gate, server: ConfiguredServer, cleanup: ExitStack) -> None:
        gate.guard = server.guard()
        pump = Pump(gate, server.name, self._router, self._backlog)
        await pump.connect(server, cleanup)
        self._web_loop.call_soon_threadsafe(self._on_started, pump)
        try:
            await pump.run()
        finally:
            self._web_loop.call_soon_threadsafe(self._on_stopped)

    def _on_started(self, pump: Pump) -> None:
        self._pump = pump
        self._started.set()
        if self._ending:
            pump.call_soon(self._ending, pump)

    def _on_stopped(self) -> None:
        self.closing, self._pump = True, None
        self._started.set()
        for stream in self._streams:
            stream.end()

    def _on_closed(self) -> None:
        self._on_stopped()
        self.closed.set_result(None)

    def _on_caught_up(self) -> None:
        if self._pump and self._pump.is_paused:
            self._pump.call_soon(self._pump.regulate)

    @property
    def is_idle(self) -> bool:
        return not self._streams

    @asynccontextmanager
    async def stream(self, takes_events: bool, parts: list[Part] | None) -> AsyncIterator[Stream]:
        """What comes back for these messages; without any, what the server says unasked."""
        stream, router = Stream(self._backlog, takes_events, self._on_caught_up), self._router
        self._streams.add(stream)
        self._backlog.streams += 1
        try:
            await self._started.wait()
            if self._pump is None or self.closing:
                text = f"the server {self._name} is not running; try again, or see the gateway's log"
                raise Refusal(502, text, messages.INTERNAL_ERROR)
            if parts and not self._backlog.may_write:
                raise Refusal(429, "the server has yet to read what it was sent; wait for its answers")
            if parts is None:
                self._pump.call_soon(self._pump.act, lambda session: router.listen(stream))
            else:
                self._pump.call_soon(self._pump.act, partial(router.post, stream=stream, parts=parts))
            yield stream
        finally:
            if self._pump and (stream.abandoned or not stream.ended):
                self._pump.call_soon(self._pump.act, partial(router.drop, stream=stream))
            stream.end()
            stream.take(len(stream.lines))
            self._streams.discard(stream)
            self._backlog.streams -= 1
            self.used_at = time.monotonic()

    def close(self, cause: str, drain_seconds: float = 0) -> None:
        """Prompts are withdrawn. Calls that run get `drain_seconds` to finish, and then an error."""
        self.closing = True
        self._ending = partial(Pump.drain, cause=cause, seconds=drain_seconds)
        if self._pump:
            self._pump.call_soon(self._ending, self._pump)
