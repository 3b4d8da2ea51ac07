"""Turns each line for a server into an HTTP request, and what comes back into lines. Every request gets an answer."""

import asyncio
import re
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing, suppress

import httpx2

from daemon_runtime.base import exact_json
from daemon_runtime.mcp.remote.access import NOT_STREAMABLE
from daemon_runtime.mcp.requests import LISTEN, LISTS, OPENINGS, protocol_meta
from daemon_runtime.mcp.tool_pages import LISTING_SECONDS, ListingFailed, ToolPages, named_tools
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.framing import MOST_BYTES
from mcp_tool_grant_proxy.messages import Envelope, Id, Message
from mcp_tool_grant_proxy.remote import headers
from mcp_tool_grant_proxy.remote.answers import AnswerLine, as_answer, parse
from mcp_tool_grant_proxy.remote.endpoint import Endpoint, Lost, RemoteFailure, TooLarge, Unauthorized, read_body
from mcp_tool_grant_proxy.remote.headers import EVENTS, SESSION, VERSION
from mcp_tool_grant_proxy.remote.older_transport import EventStream

# Each takes a connection. Further requests wait their turn.
MOST_IN_FLIGHT = 128
_MOST_NOTICES = 32
_NOTICE_SECONDS = 10.0
_OPENING_SECONDS = 60.0
_LINGER_SECONDS = 0.02
_MOST_IDLE_RESUMPTIONS = 3
_LONGEST_PAUSE_SECONDS = 30.0
_INITIALIZED = "notifications/initialized"
_TOOLS_CHANGED = "notifications/tools/list_changed"
# They change nothing, so they may be sent again, with a new token or in a new session.
_REPEATABLE = frozenset([*OPENINGS, *LISTS, LISTEN, "ping"])
_ABOUT_SESSION = re.compile(r"(?i)session|not (yet )?initiali[sz]ed")
_SESSION_GONE = re.compile(
    r"(?i)(invalid|unknown|expired|no valid|no such) session|not (yet )?initiali[sz]ed"
    r"|session\b.{0,60}\b(not found|expired|invalid|unknown|terminated|ended)"
)

BridgeTask = asyncio.Task[None]


class _Position:
    """How to take a stream of events up again after it breaks."""

    last_id = b""
    retry_seconds = 1.0


class Bridge:
    def __init__(self, endpoint: Endpoint, emit: Callable[[bytes], Awaitable[None]]) -> None:
        self._endpoint, self._write = endpoint, emit
        self._tasks: set[BridgeTask] = set()
        self._requests: dict[Id, tuple[BridgeTask, Message]] = {}
        # What later messages must not overtake: the opening, and notifications.
        self._barrier: BridgeTask | None = None
        self._turns, self._notices = asyncio.Semaphore(MOST_IN_FLIGHT), asyncio.Semaphore(_MOST_NOTICES)
        self._stateless = False
        self._mirrors: dict[str, list[headers.Mirror]] = {}
        self._listing = asyncio.Lock()
        # Of the older revisions' session.
        self._session: dict[str, str] = {}
        self._opening: Message = {}
        self._expired, self._reopening = False, asyncio.Lock()
        self._is_in_doubt = False
        self._listener: BridgeTask | None = None
        self._is_sse = endpoint.access.sse
        self._stream: EventStream | None = None

    async def _emit(self, line: bytes) -> None:
        await self._write(self._endpoint.credentials.scrubbed(line))

    async def take(self, line: bytes) -> None:
        """`line` is a message that the session has checked and written."""
        message = exact_json.decode(line)
        method, barrier = message.get("method"), self._barrier
        if method is not None and "id" in message:
            self._stateless = headers.is_stateless(message) and not self._is_sse
            task = self._spawn(self._request(message, line, barrier))
            self._requests[message["id"]] = task, message
            if method == "initialize":
                self._barrier = task
            return
        if method == "notifications/cancelled" and (found := self._requests.pop(message["params"]["requestId"], None)):
            # Closing its stream is how a stateless request is cancelled. One that still waits is never sent.
            found[0].cancel()
        if method is None or not self._stateless:
            await self._notices.acquire()
            # The server may be waiting for a response before it ends the opening.
            task = self._spawn(self._notify(method, line, barrier if method else None))
            task.add_done_callback(lambda _: self._notices.release())
            if method:
                self._barrier = task

    def _spawn(self, work: Coroutine[None, None, None]) -> BridgeTask:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _notify(self, method: str | None, line: bytes, barrier: BridgeTask | None) -> None:
        if barrier:
            await asyncio.wait([barrier])
        try:
            async with asyncio.timeout(_NOTICE_SECONDS):
                await self._post(line, repeatable=method is None or method.startswith("notifications/"))
        except (RemoteFailure, TimeoutError) as failure:
            # The session logs what is not JSON-RPC.
            await self._emit(f"a notification or response was not taken: {str(failure) or 'timed out'}\n".encode())
        if method == _INITIALIZED and not self._is_sse:
            if self._listener:
                self._listener.cancel()
            self._listener = self._spawn(self._listen(self._session))

    async def _post(self, line: bytes, repeatable: bool) -> None:
        if self._stream:
            await self._stream.post(line, repeatable)
        elif not self._is_sse:
            async with self._endpoint.send("POST", self._session, line, repeatable=repeatable) as response:
                await read_body(response)

    async def _request(self, message: Message, line: bytes, barrier: BridgeTask | None) -> None:
        id = message["id"]
        try:
            if barrier and not barrier.done():
                await asyncio.wait([barrier])
            async with self._turns:
                if headers.is_stateless(message) and not self._is_sse:
                    answer = await self._ask_stateless(message, line)
                elif message["method"] == "initialize":
                    answer = await self._open(message)
                else:
                    answer = await self._ask_in_session(message, line, message["method"] in _REPEATABLE)
        except RemoteFailure as failure:
            answer = messages.reply(id, {"error": failure.error})
            if isinstance(failure, Unauthorized):
                await self._emit(" ".join(str(failure).split()).encode() + b"\n")
        except Exception as error:
            # Its text may quote a credential.
            lost = Lost(f"an unexpected {type(error).__name__} stopped the exchange with the server")
            answer = messages.reply(id, {"error": lost.error})
        self._requests.pop(id, None)
        await self._emit(answer)

    async def _ask_stateless(self, message: Message, line: bytes) -> bytes:
        sent, params = headers.routing_headers(message), message["params"]
        if message["method"] == "tools/call":
            await self._learn_mirrors(params, sent.get(VERSION, ""))
            sent |= headers.mirror_headers(params, self._mirrors.get(params["name"], []))
        try:
            answer, line = await self._ask(message["id"], message["method"], line, sent)
        except RemoteFailure as failure:
            if failure.error["code"] == headers.HEADER_MISMATCH:
                self._mirrors.clear()
            raise
        if message["method"] == "tools/list":
            self._mirrors |= _mirrors_of(named_tools(messages.read_object(answer.result)))
        return line

    async def _learn_mirrors(self, params: Message, version: str) -> None:
        """Without them the call is sent all the same: a server that misses a header refuses it, and says so."""

        async def ask(cursor: Message) -> Message:
            line = messages.request(id := messages.own_id(), "tools/list", protocol_meta(params) | cursor)
            answer, _ = await self._ask(id, "tools/list", line, {VERSION: version, headers.METHOD: "tools/list"})
            return messages.read_object(answer.result)

        if (name := params["name"]) not in self._mirrors:
            with suppress(RemoteFailure, ListingFailed, TimeoutError):
                async with asyncio.timeout(LISTING_SECONDS), self._listing:
                    if name not in self._mirrors:
                        self._mirrors = {name: []} | _mirrors_of(await ToolPages().read(ask))

    async def _open(self, message: Message) -> bytes:
        session: dict[str, str] = {}
        try:
            async with asyncio.timeout(_OPENING_SECONDS):
                answer, line = await self._ask_to_open(message, session)
        except TimeoutError:
            raise RemoteFailure(
                f"the server did not answer `initialize` in {_OPENING_SECONDS:.0f} s; see its log"
            ) from None
        if type(version := messages.read_object(answer.result).get("protocolVersion")) is str:
            session[VERSION] = headers.header_value(version)
            self._opening, self._expired, self._is_in_doubt = message, False, False
        return line

    async def _ask_to_open(self, message: Message, session: dict[str, str]) -> AnswerLine:
        id, line = message["id"], messages.line_of(message)
        if self._stream:
            self._stream.close()
            self._stream = None
        try:
            return await self._ask(id, "initialize", line, session)
        except RemoteFailure as failure:
            if self._is_sse or self._opening or failure.status not in NOT_STREAMABLE:
                raise
            stream = EventStream(self._endpoint, self._emit)
            try:
                await stream.opened()
            except RemoteFailure as second:
                raise (second if isinstance(second, Unauthorized) else failure) from None
        self._is_sse, self._stream = True, stream
        return await self._ask(id, "initialize", line, session)

    async def _ask_in_session(self, message: Message, line: bytes, may_repeat: bool) -> bytes:
        async with self._reopening:
            if self._opening and (self._expired or await self._is_forgotten()):
                self._expired = True
                await self._reopen()
        session = self._session
        try:
            answer, line = await self._ask(message["id"], message["method"], line, session)
        except RemoteFailure as failure:
            if session is not self._session or not (SESSION in session or self._is_sse):
                raise
            # The specification says 404, but servers say it with any status.
            is_gone = failure.status == 404 or bool(_SESSION_GONE.search(failure.said))
            self._is_in_doubt, self._expired = True, self._expired or is_gone
            if is_gone and may_repeat:
                return await self._ask_in_session(message, line, False)
            if not is_gone or failure.status >= 500 or isinstance(failure, Unauthorized):
                raise
            text = "the server had ended its session, and did not run this request; send it again"
            raise RemoteFailure(text) from None
        self._is_in_doubt = self._is_in_doubt or _is_about_session(answer)
        return line

    async def _is_forgotten(self) -> bool:
        """After a failure that may have had another cause, a ping decides. A new session would lose its state."""
        if self._stream and self._stream.is_over:
            return True
        if not self._is_in_doubt:
            return False
        self._is_in_doubt, id = False, messages.own_id()
        try:
            async with asyncio.timeout(_NOTICE_SECONDS):
                answer, _ = await self._ask(id, "ping", messages.request(id, "ping", {}), self._session)
        except RemoteFailure as failure:
            return failure.status >= 400 and failure.status != 429
        except TimeoutError:
            return False
        return _is_about_session(answer)

    async def _reopen(self) -> None:
        """A stdio client opens only once, so its opening is said again for it."""
        await self._open(self._opening | {"id": messages.own_id()})
        if self._expired:
            raise RemoteFailure("the server ended its session and refuses a new one; see its log")
        await self._notify(_INITIALIZED, messages.notification(_INITIALIZED), None)
        # It may be another version of the server.
        await self._emit(messages.notification(_TOOLS_CHANGED))

    async def _ask(self, id: Id, method: str, line: bytes, sent: dict[str, str]) -> AnswerLine:
        """Posts a request. Returns its answer, and passes on all that comes before that."""
        if self._is_sse:
            if self._stream is None or (self._stream.is_over and not self._opening):
                self._stream = EventStream(self._endpoint, self._emit)
            return await self._stream.ask(id, line, method in _REPEATABLE)
        position = _Position()
        try:
            async with self._endpoint.send("POST", sent, line, repeatable=method in _REPEATABLE) as response:
                if method == "initialize":
                    if (session_id := response.headers.get(SESSION, "")).isascii() and session_id:
                        sent[SESSION] = session_id
                    self._session = sent
                if answer := await self._relay(response, position, id):
                    return answer
        except Lost:
            if SESSION not in sent or not position.last_id:
                raise
        # A server may close the stream, and keep the rest of it for a client that asks.
        idle = 0
        while SESSION in sent and position.last_id and idle < _MOST_IDLE_RESUMPTIONS:
            before = position.last_id
            await asyncio.sleep(position.retry_seconds)
            with suppress(RemoteFailure):
                if answer := await self._resume(sent, position, id):
                    return answer
            idle = idle + 1 if position.last_id == before else 0
        raise Lost("the server's reply held no answer")

    async def _resume(self, session: Mapping[str, str], position: _Position, id: Id | None) -> AnswerLine | None:
        sent = {**session, "accept": EVENTS, **({"last-event-id": position.last_id} if position.last_id else {})}
        async with self._endpoint.send("GET", sent) as response:
            if headers.media_type(response.headers.get("content-type", "")) != EVENTS:
                raise RemoteFailure("the server offers no stream", status=405)
            return await self._relay(response, position, id)

    async def _listen(self, session: Mapping[str, str]) -> None:
        """The stream for what the server says unasked, for as long as it offers one."""
        position, failures = _Position(), 0
        while True:
            try:
                await self._resume(session, position, None)
                failures = 0
            except RemoteFailure as failure:
                if 300 <= failure.status < 500 and failure.status not in (409, 429):
                    return
                failures = min(failures + 1, 10)
            await asyncio.sleep(min(max(position.retry_seconds, 0.1) * 2**failures, _LONGEST_PAUSE_SECONDS))

    async def _relay(self, response: httpx2.Response, position: _Position, id: Id | None) -> AnswerLine | None:
        async with aclosing(_messages(response, position)) as found:
            async for message, line in found:
                if id is not None and (answer := as_answer(message, line, id)):
                    # Only a connection that was read to its end serves another request.
                    with suppress(httpx2.HTTPError, TooLarge, RemoteFailure, TimeoutError):
                        async with asyncio.timeout(_LINGER_SECONDS):
                            await anext(found, None)
                    return answer
                if message.method == _TOOLS_CHANGED:
                    self._mirrors.clear()
                await self._emit(line)
        return None

    async def finish(self) -> None:
        """No more will come. Waits for the answers that are owed."""
        endless = [task for task, message in self._requests.values() if message["method"] == LISTEN]
        if owed := self._tasks - {self._listener, *endless}:
            await asyncio.wait(owed)

    async def close(self, seconds: float) -> None:
        for task in self._tasks:
            task.cancel()
        if self._stream:
            self._stream.close()
        with suppress(RemoteFailure, TimeoutError):
            async with asyncio.timeout(seconds):
                if SESSION in self._session and not self._expired:
                    async with self._endpoint.send("DELETE", self._session):
                        pass
        await self._endpoint.close()


def _is_about_session(answer: Envelope) -> bool:
    return bool(answer.error and _ABOUT_SESSION.search(str(messages.read_object(answer.error).get("message"))))


def _mirrors_of(tools: list[Message]) -> dict[str, list[headers.Mirror]]:
    return {tool["name"]: headers.mirrors(tool.get("inputSchema")) for tool in tools}


async def _messages(response: httpx2.Response, position: _Position) -> AsyncGenerator[tuple[Envelope, bytes], None]:
    if headers.media_type(response.headers.get("content-type", "")) != EVENTS:
        for found in parse((await read_body(response)).removeprefix(BOM_UTF8)):
            yield found
        return
    response.encoding = "utf-8-sig"
    async for event in httpx2.EventSource(response, MOST_BYTES):
        position.last_id = event.id.encode() or position.last_id
        if event.retry is not None:
            position.retry_seconds = min(max(event.retry, 0), _LONGEST_PAUSE_SECONDS * 1000) / 1000
        for found in parse(event.data.encode()) if event.event == "message" else ():
            yield found
