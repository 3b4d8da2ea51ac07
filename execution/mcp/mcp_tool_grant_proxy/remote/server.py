"""The bridge on a thread of its own, behind the two pipes that a stdio server would have."""

import asyncio
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from daemon_runtime.mcp.remote.access import Access
from mcp_tool_grant_proxy.framing import LineSplitter
from mcp_tool_grant_proxy.remote.bridge import Bridge
from mcp_tool_grant_proxy.remote.endpoint import Endpoint

# `claude` kills us 500 ms after it asks us to stop.
_FAREWELL_SECONDS = 0.25
# When its input simply ends, the relay gives a server this long to exit.
_UNHURRIED_SECONDS = 1.0


class RemoteServer:
    """An `Upstream`. Raises InputError for a bad URL or header; sends nothing until it is given a message."""

    proxy_key: str | None = None

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        access: Access | None = None,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        endpoint = Endpoint(url, headers, environ, access)
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._input, self.write_fd = os.pipe()
        self.read_fd, self._output = os.pipe()
        self._status: int | None = None
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[endpoint], name="grantgate-remote", daemon=True)
        self._thread.start()

    def _run(self, endpoint: Endpoint) -> None:
        status = 1
        try:
            with self._runner:
                self._runner.run(self._serve(endpoint))
            status = 0
        finally:
            self._status = status

    async def _serve(self, endpoint: Endpoint) -> None:
        lines, room = asyncio.StreamReader(), asyncio.streams.FlowControlMixin()
        inlet, _ = await self._loop.connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), os.fdopen(self._input, "rb", 0)
        )
        outlet, _ = await self._loop.connect_write_pipe(lambda: room, os.fdopen(self._output, "wb", 0))
        writer = asyncio.StreamWriter(outlet, room, None, self._loop)

        async def emit(line: bytes) -> None:
            if not writer.is_closing():
                writer.write(line)
                with suppress(ConnectionError):
                    await writer.drain()

        async def pump() -> None:
            # The session has refused what is too long.
            splitter = LineSplitter(sys.maxsize)
            while chunk := await lines.read(1 << 20):
                for line in splitter.feed(chunk):
                    assert isinstance(line, bytes)
                    await bridge.take(line)
            await bridge.finish()
            # From here `drain` waits until all is written.
            outlet.set_write_buffer_limits(0)
            await emit(b"")

        bridge = Bridge(endpoint, emit)
        pumping = asyncio.create_task(pump())
        try:
            await asyncio.wait([pumping, asyncio.create_task(self._stopping.wait())], return_when="FIRST_COMPLETED")
            if not pumping.cancel():
                pumping.result()
        finally:
            await bridge.close(_FAREWELL_SECONDS if self._stopping.is_set() else _UNHURRIED_SECONDS)
            inlet.close()
            if not outlet.is_closing():
                outlet.abort()

    def exit_status(self) -> int | None:
        return self._status

    def stop(self) -> None:
        """Ends the server's session too, if it answers at once."""
        with suppress(RuntimeError):  # The loop has ended already.
            self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join(_FAREWELL_SECONDS + 0.1)
