"""The proxy or gateway in front of this server: which messages came from it, and asking it for consent.

It names the pipe that carries its checked calls. That is believed only by a process whose own standard input is that
pipe, and only for the messages that are read from it. So a variable that a grandchild or an HTTP server has
inherited means nothing, and no client has a say. Where a wrapper copies the stream, it is each message's stamp that
is believed, and again only on standard input.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream
from mcp.server.lowlevel import Server
from mcp.shared.message import ServerMessageMetadata, SessionMessage
from pydantic import RootModel, ValidationError

from daemon_runtime.base import environment
from daemon_runtime.mcp import PROXY_KEY
from daemon_runtime.mcp.stamps import take_stamp
from daemon_runtime.policy.calls import Call


def _stdin() -> str | None:
    try:
        stdin = os.fstat(0)
    except OSError:
        return None
    return f"{stdin.st_dev}:{stdin.st_ino}"


# Looked up on import: the SDK moves the pipe later.
_FIRST_STDIN = _stdin()
_SEES_PROXY = _FIRST_STDIN is not None and os.environ.get(environment.PROXIED_STDIN) == _FIRST_STDIN
_KEY = os.environ.get(PROXY_KEY)
# The process that the pipe leads to, until a connection takes it.
_unclaimed_by = {os.getpid()} if _SEES_PROXY or _KEY else set()


def _claim_pipe() -> bool:
    """True for one connection: the first to start after the SDK's stdio transport has taken the pipe off stdin."""
    if os.getpid() not in _unclaimed_by or _stdin() == _FIRST_STDIN:
        return False
    _unclaimed_by.clear()
    return True


def watch_for_proxy(server: Server[Any]) -> None:
    """Makes `ctx.request` a `FromProxy` for each message that came from one."""
    run = server.run

    async def run_behind_proxy(read_stream: Any, write_stream: Any, *arguments: Any, **options: Any) -> None:
        stream = ProxyStream(read_stream, write_stream) if _claim_pipe() else read_stream
        await run(stream, write_stream, *arguments, **options)

    server.run = run_behind_proxy  # type: ignore[method-assign]


@dataclass
class FromProxy:
    stream: "ProxyStream"
    server_name: str | None
    """The name that the grants know this server by."""
    terms: str | None = None
    """From a stamp."""


@dataclass
class _ConsentReply:
    given: anyio.Event = field(default_factory=anyio.Event)
    allows: bool = False


def _unreadable_object(item: object) -> Mapping[str, Any]:
    """The SDK hands on a line that is not JSON-RPC only as the error that it raised, which quotes the line."""
    for error in item.errors() if isinstance(item, ValidationError) else ():
        # Any other error may quote a part of the line, and a client chooses those.
        if error["type"] == "missing" and error["loc"][1:] == ("jsonrpc",):
            whole: Mapping[str, Any] = error["input"]
            return whole
    return {}


class ProxyStream(ObjectReceiveStream[SessionMessage | Exception]):
    """Stands in for the SDK's read stream: it marks each message, and takes the answers to consent frames out."""

    def __init__(self, read_stream: Any, write_stream: Any) -> None:
        self._read_stream, self._write_stream = read_stream, write_stream
        self._awaited: dict[int | str, _ConsentReply] = {}

    async def ask(self, request_id: int | str, call: Call) -> bool:
        """The proxy answers every frame, at the latest when its prompt times out. If it dies, the answer is no."""
        answer = self._awaited.setdefault(request_id, _ConsentReply())
        frame: Any = RootModel[Any](
            {"vervain": "consent_request", "call_id": request_id, "tool": call.name, "args": call.arguments}
        )
        try:
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                await self._write_stream.send(SessionMessage(frame))
                await answer.given.wait()
        finally:
            self._awaited.pop(request_id, None)
        return answer.allows

    async def receive(self) -> SessionMessage | Exception:
        while True:
            try:
                item: SessionMessage | Exception = await self._read_stream.receive()
            except anyio.EndOfStream:
                for awaited in self._awaited.values():
                    awaited.given.set()
                raise
            if isinstance(item, SessionMessage):
                origin = self._origin(item.message)
                return SessionMessage(item.message, ServerMessageMetadata(request_context=origin)) if origin else item
            frame = _unreadable_object(item)
            if frame.get("vervain") != "consent_response":
                return item
            if isinstance(call_id := frame.get("call_id"), int | str) and (answer := self._awaited.pop(call_id, None)):
                answer.allows = frame.get("decision") == "allow"
                answer.given.set()

    def _origin(self, message: Any) -> FromProxy | None:
        stamp = None
        if _KEY and hasattr(message, "method"):
            stamp = take_stamp(_KEY, getattr(message, "id", None), message.method, message.params)
        if _SEES_PROXY:
            return FromProxy(self, os.environ.get(environment.PROXIED_SERVER))
        return FromProxy(self, stamp.server, stamp.terms) if stamp else None

    # The rest of what the SDK expects of a read stream.

    @property
    def last_context(self) -> Any:
        return getattr(self._read_stream, "last_context", None)

    async def aclose(self) -> None:
        await self._read_stream.aclose()
