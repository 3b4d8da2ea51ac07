"""Listens, serves, and stops in good order."""

import asyncio
import signal
import socket
from collections.abc import Callable
from math import inf

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from daemon_runtime.base.errors import InputError

# How long the API's requests may go on once the gateway has drained.
_GRACE_SECONDS = 10
_MOST_HEAD_BYTES = 64 << 10
# Longer than clients and load balancers keep an idle connection (5 to 60 s). A request sent as we close it is lost.
_KEEP_ALIVE_SECONDS = 75


class _BoundedHttp(HttpToolsProtocol):
    """uvicorn's quick parser. By itself it would gather headers without end, and wait for ever for a reader."""

    _head_bytes = 0
    _stall_timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_progress(inf)

    def _check_progress(self, unsent_before: float) -> None:
        if (unsent := self.transport.get_write_buffer_size()) >= unsent_before:
            self.transport.abort()
        else:
            self._stall_timer = self.loop.call_later(self.app_state["stall_seconds"], self._check_progress, unsent)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer:
            self._stall_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._stall_timer:
            self._stall_timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MOST_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are over {_MOST_HEAD_BYTES >> 10} KiB; send fewer")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"cannot listen on {host} port {port} ({error}); choose another --port or --host") from error
    # asyncio sets this only on sockets of its own making; without it, each answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: Starlette, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in flight are answered."""

    class DrainingServer(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                on_ready()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # Streams never end by themselves, and would use up the grace.
            await app.state.drain()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=_BoundedHttp,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = DrainingServer(config)
    # uvicorn raises the signal again once it has stopped. With its own handler in place, the exit is a clean one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    server.run([listener])
