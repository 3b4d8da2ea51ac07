"""The transport of revision 2024-11-05: messages are posted to one address, and all answers come on one stream."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import httpx2

from mcp_tool_grant_proxy.framing import MOST_BYTES
from mcp_tool_grant_proxy.messages import Id
from mcp_tool_grant_proxy.remote.answers import AnswerLine, as_answer, parse
from mcp_tool_grant_proxy.remote.endpoint import Endpoint, Lost, RemoteFailure, read_body
from mcp_tool_grant_proxy.remote.headers import EVENTS, media_type

_OPENING_SECONDS = 30.0


class EventStream:
    """One session, which ends with its stream."""

    def __init__(self, endpoint: Endpoint, emit: Callable[[bytes], Awaitable[None]]) -> None:
        self._endpoint, self._emit = endpoint, emit
        self._inbox: httpx2.URL | None = None
        self._ready = asyncio.Event()
        self._awaited: dict[Id, asyncio.Future[AnswerLine]] = {}
        self._failure = RemoteFailure("the server's SSE stream names no address to post to; check its URL")
        self._reader = asyncio.create_task(self._read())

    @property
    def is_over(self) -> bool:
        return self._reader.done()

    def close(self) -> None:
        self._reader.cancel()

    async def opened(self) -> httpx2.URL:
        try:
            await asyncio.wait_for(self._ready.wait(), _OPENING_SECONDS)
        except TimeoutError:
            self.close()
        if self._inbox is None:
            raise self._failure
        return self._inbox

    async def _read(self) -> None:
        try:
            async with self._endpoint.send("GET", {"accept": EVENTS}) as response:
                if media_type(response.headers.get("content-type", "")) != EVENTS:
                    raise self._failure
                response.encoding = "utf-8-sig"
                async for event in httpx2.EventSource(response, MOST_BYTES):
                    if event.event == "endpoint" and self._inbox is None:
                        self._inbox = self._endpoint.beside(event.data)
                        self._ready.set()
                    for found in parse(event.data.encode()) if event.event == "message" else ():
                        await self._deliver(found)
        except RemoteFailure as failure:
            self._failure = failure
        finally:
            self._ready.set()

    async def _deliver(self, found: AnswerLine) -> None:
        id = found[0].id
        if id is not None and id in self._awaited and (answer := as_answer(*found, id)):
            self._awaited.pop(id).set_result(answer)
        else:
            await self._emit(found[1])

    async def post(self, line: bytes, repeatable: bool = False) -> None:
        inbox = await self.opened()
        async with self._endpoint.send("POST", {}, line, repeatable=repeatable, to=inbox) as response:
            await read_body(response)

    async def ask(self, id: Id, line: bytes, repeatable: bool) -> AnswerLine:
        answer = self._awaited[id] = asyncio.Future[AnswerLine]()
        try:
            await self.post(line, repeatable)
            endings: list[asyncio.Future[Any]] = [answer, self._reader]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._awaited.pop(id, None)
        if not answer.done():
            raise Lost("the server's stream ended before its answer came")
        return answer.result()
