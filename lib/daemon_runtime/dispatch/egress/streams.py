"""Moves bytes: HTTP messages over one socket, and a tunnel between two."""

import select
import socket
import ssl
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from http import HTTPStatus

import h11

Headers = list[tuple[bytes, bytes]]

IDLE_SECONDS = 3600
# As much as common servers take.
_MOST_HEAD_BYTES = 64 << 10
_HEAD_CHUNK, _CHUNK = 16 << 10, 256 << 10
_LINGER_SECONDS = 2
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_HOP_BY_HOP = frozenset(
    b"connection proxy-connection keep-alive proxy-authorization proxy-authenticate te upgrade expect".split()
)


class EgressError(Exception):
    """What the client is told in place of an answer."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class HttpPeer:
    """One request and its response. Nothing is kept alive, so each request is decided by itself."""

    def __init__(
        self, connection: socket.socket, role: type[h11.CLIENT] | type[h11.SERVER], client: socket.socket | None = None
    ) -> None:
        """Reading ends when `client` leaves, so that a server stops work that nobody waits for."""
        self.socket, self._watched = connection, {client: select.POLLRDHUP} if client else {}
        self.http = h11.Connection(role, max_incomplete_event_size=_MOST_HEAD_BYTES)

    def head(self, seconds: float) -> h11.Request | h11.Response:
        deadline = time.monotonic() + seconds
        while not isinstance(event := self.http.next_event(), h11.Request | h11.Response):
            if event is h11.NEED_DATA:
                self._receive(_HEAD_CHUNK, max(deadline - time.monotonic(), 0))
            elif not isinstance(event, h11.InformationalResponse):
                raise ConnectionResetError("the connection was closed")
        return event

    def body(self) -> Iterable[h11.Data]:
        if self.http.our_role is h11.SERVER and self.http.they_are_waiting_for_100_continue:
            self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while not isinstance(event := self.http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                yield event
            else:
                self._receive(_CHUNK, IDLE_SECONDS)

    def _receive(self, size: int, seconds: float) -> None:
        self.socket.setblocking(False)
        try:
            while True:
                with suppress(*_WOULD_BLOCK):
                    return self.http.receive_data(self.socket.recv(size))
                if _ready({self.socket: select.POLLIN, **self._watched}, seconds) != [self.socket.fileno()]:
                    raise TimeoutError("no answer came while the client waited")
        finally:
            self.socket.settimeout(IDLE_SECONDS)

    def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            self.socket.sendall(data)

    def send_error(self, error: EgressError) -> None:
        """Too late once a response has begun: the client then sees it cut short."""
        text = f"grantgate: {error}\n".encode(errors="replace")
        headers = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(text)))]
        # Of a refused CONNECT, most programs show the status line at most.
        phrase = f"{HTTPStatus(error.status).phrase} (grantgate: {str(error)[:300]})".encode("unicode_escape")
        with suppress(OSError, h11.ProtocolError):
            self.send(
                h11.Response(status_code=error.status, reason=phrase, headers=[*headers, ("Connection", "close")])
            )
            self.send(h11.Data(text))

    def linger(self) -> None:
        """Closing with unread bytes would reset the connection, and lose the client its response."""
        deadline = time.monotonic() + _LINGER_SECONDS
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
            self.socket.settimeout(_LINGER_SECONDS)
            while self.socket.recv(_CHUNK) and time.monotonic() < deadline:
                pass


def passed_on(message: h11.Request | h11.Response, *without: bytes) -> Headers:
    """The headers for the next hop."""
    listed = (
        it.strip() for name, value in message.headers if name == b"connection" for it in value.lower().split(b",")
    )
    dropped = {*_HOP_BY_HOP, *without, *listed} - {b"content-length", b"transfer-encoding"}
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        # With both, two hops could disagree on where the body ends.
        dropped.add(b"content-length")
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    return [*kept, (b"Connection", b"close")]


def exchange(client: HttpPeer, request: h11.Request, connection: socket.socket, body: bytes | None = None) -> None:
    """Sends the request with the client's body, which may have been read already, and streams the response back."""
    server = HttpPeer(connection, h11.CLIENT, client.socket)
    server.send(request)
    # A server may answer, and hang up, before it has read the body.
    with suppress(ConnectionError, ssl.SSLEOFError):
        for data in client.body() if body is None else [h11.Data(body)]:
            server.send(data)
        server.send(h11.EndOfMessage())
    response = server.head(IDLE_SECONDS)
    assert isinstance(response, h11.Response)
    client.send(h11.Response(status_code=response.status_code, reason=response.reason, headers=passed_on(response)))
    for data in server.body():
        client.send(data)
    client.send(h11.EndOfMessage())


def tunnel(left: socket.socket, right: socket.socket, for_left: bytes = b"", for_right: bytes = b"") -> None:
    """Until both sides have ended. One thread does it, because a TLS socket cannot be shared by two."""
    waiting = {left: memoryview(for_left), right: memoryview(for_right)}
    directions = [(left, right), (right, left)]
    left.setblocking(False)
    right.setblocking(False)
    while directions:
        awaited, moved = dict[socket.socket, int](), False
        for source, sink in tuple(directions):
            try:
                if not waiting[sink]:
                    waiting[sink] = memoryview(source.recv(_CHUNK))
                if waiting[sink]:
                    waiting[sink] = waiting[sink][sink.send(waiting[sink]) :]
                else:
                    directions.remove((source, sink))
                    with suppress(OSError):
                        socket.socket.shutdown(sink, socket.SHUT_WR)
                moved = True
            except _WOULD_BLOCK:
                side, event = (sink, select.POLLOUT) if waiting[sink] else (source, select.POLLIN)
                awaited[side] = awaited.get(side, 0) | event
            except ConnectionError:
                # What the other direction still holds may say why.
                directions.remove((source, sink))
                moved = True
                if not waiting[sink]:
                    return
        if not moved and not _ready(awaited, IDLE_SECONDS):
            return


def _ready(awaited: Mapping[socket.socket, int], seconds: float) -> list[int]:
    poller = select.poll()
    for side, events in awaited.items():
        poller.register(side, events)
    return [descriptor for descriptor, _ in poller.poll(seconds * 1000)]
