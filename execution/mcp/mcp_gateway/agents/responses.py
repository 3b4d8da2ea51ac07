"""Sends a stream to its client: as JSON if the answer is all that comes, and else as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import Receive, Send

from mcp_gateway.agents.backlog import FREE_BYTES
from mcp_gateway.agents.streams import Stream
from mcp_tool_grant_proxy.remote.headers import EVENTS, JSON

# Well below the 60 s after which nginx, and many clients, give up on a silent response.
KEEP_ALIVE_SECONDS = 10.0
# The web server waits for a slow client only between pieces.
_PIECE_BYTES = 256 << 10
_UNWATCHED_SECONDS = 0.02


@contextmanager
def on_disconnect(receive: Receive, action: Callable[[], None]) -> Iterator[None]:
    """For a request whose body has been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        action()

    # Most answers come sooner than this, and are spared the cost of a task.
    loop = asyncio.get_running_loop()
    pending: list[asyncio.Handle | asyncio.Task[None]] = []
    pending.append(loop.call_later(_UNWATCHED_SECONDS, lambda: pending.append(loop.create_task(watch()))))
    try:
        yield
    finally:
        pending[-1].cancel()


async def is_whole(stream: Stream, is_batch: bool) -> bool:
    """Waits to see whether one JSON body will do."""
    deadline = time.monotonic() + KEEP_ALIVE_SECONDS
    while not (stream.ended or stream.has_events):
        left = deadline - time.monotonic() if stream.takes_events else KEEP_ALIVE_SECONDS
        # The rest of a batch's answers may not be read until the client has taken these.
        if left <= 0 or (is_batch and sum(map(len, stream.lines)) > FREE_BYTES):
            return False
        await stream.wait(left)
    return not stream.has_events


async def _start(send: Send, status: int, headers: Mapping[str, str]) -> None:
    await send({"type": "http.response.start", "status": status, "headers": Headers(headers).raw})


async def _write(send: Send, body: bytes, is_last: bool) -> None:
    for start in range(0, len(body) or 1, _PIECE_BYTES):
        more = not is_last or start + _PIECE_BYTES < len(body)
        await send({"type": "http.response.body", "body": body[start : start + _PIECE_BYTES], "more_body": more})


async def send_json(send: Send, status: int, body: bytes, headers: Mapping[str, str]) -> None:
    media_type = {"content-type": JSON} if body else {}
    await _start(send, status, {**headers, **media_type, "content-length": str(len(body))})
    await _write(send, body, True)


async def send_events(send: Send, stream: Stream, headers: Mapping[str, str]) -> None:
    await _start(send, 200, {**headers, "content-type": EVENTS, "cache-control": "no-store", "x-accel-buffering": "no"})
    while stream.lines or not stream.ended:
        if stream.lines:
            await _write(send, b"event: message\ndata: %b\n" % stream.lines[0], False)
            stream.take()
            continue
        await stream.wait(KEEP_ALIVE_SECONDS)
        if not (stream.lines or stream.ended):
            await _write(send, b": waiting\n\n", False)
    await _write(send, b"", True)


async def send_array(send: Send, stream: Stream, headers: Mapping[str, str]) -> None:
    """A batch's answers as they come, for a client that takes no events. The first has come."""
    await _start(send, 200, {**headers, "content-type": JSON})
    separator = b"["
    while stream.lines or not stream.ended:
        if stream.lines:
            await _write(send, separator + stream.lines[0], False)
            stream.take()
            separator = b","
        else:
            await stream.wait(KEEP_ALIVE_SECONDS)
    await _write(send, b"]", True)
