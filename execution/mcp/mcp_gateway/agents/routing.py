"""A session speaks on one line each way, and HTTP on many. These decide which response carries each message."""

import os
from collections import Counter, deque
from itertools import count
from typing import Any

from msgspec import Struct

from daemon_runtime.base import exact_json
from daemon_runtime.mcp.requests import LISTEN
from mcp_gateway.agents.backlog import FREE_BYTES
from mcp_gateway.agents.streams import Stream
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.messages import Envelope, Id, member
from mcp_tool_grant_proxy.session import Session

_CANCELLED = "notifications/cancelled"
_PROGRESS = "notifications/progress"
# What a server may say while its client has no stream open. Beyond this the oldest is dropped.
_MOST_QUEUED = 256

# One message of a request's body: as it was parsed, and as it was written.
Part = tuple[Any, bytes]


def request_id(message: Any) -> Id | None:
    """None for all but a request that can be answered."""
    id = member(message, "id")
    return id if messages.is_id(id) and type(message.get("method")) is str else None


class _PendingRequest(Struct):
    stream: Stream
    method: str
    token: Id | None
    aliases: dict[bytes, bytes] = {}
    """The client's own JSON for each name of ours that stands in for it."""

    def restore(self, line: bytes) -> bytes:
        for ours, theirs in self.aliases.items():
            line = line.replace(ours, theirs)
        return line

    def tell(self, line: bytes) -> None:
        if self.stream.takes_events:
            self.stream.put(self.restore(line), is_event=True)


class Router:
    """Runs on the session's thread."""

    def __init__(self) -> None:
        self._pending: dict[Id, _PendingRequest] = {}
        self._by_token: dict[Id, _PendingRequest] = {}
        self._owed: Counter[Stream] = Counter()
        # Holds what the session answers at once, so that a refused twin id does not end the request that has it.
        self._at_once: list[tuple[Envelope, bytes]] | None = None

    def post(self, session: Session, stream: Stream, parts: list[Part]) -> None:
        self._owed[stream] += 1
        for message, line in parts:
            self._feed(session, stream, message, line)
        self._settle(stream, b"")

    def _feed(self, session: Session, stream: Stream, message: Any, line: bytes) -> None:
        token = member(message, "params", "_meta", "progressToken")
        request = _PendingRequest(stream, member(message, "method"), token if messages.is_id(token) else None)
        id, line = self._prepare(request, message, line)
        answers = self._at_once = []
        try:
            session.from_client(line)
        finally:
            self._at_once = None
        for answer, line in answers:
            self._owed[stream] += 1
            self._answer(request, answer, line)
        if id is not None and not answers:
            self._owed[stream] += 1
            self._pending[id] = request
            if request.token is not None:
                self._by_token[request.token] = request
        elif id is None and request.method == _CANCELLED and not answers:
            cancelled = member(message, "params", "requestId")
            if messages.is_id(cancelled) and (found := self._forget(cancelled)):
                self._settle(found.stream, b"")

    def _prepare(self, request: _PendingRequest, message: Any, line: bytes) -> tuple[Id | None, bytes]:
        """The request's id and its line, as the session is to see them."""
        return request_id(message), line

    def _forget(self, id: Id) -> _PendingRequest | None:
        request = self._pending.pop(id, None)
        if request and request.token is not None:
            self._by_token.pop(request.token, None)
        return request

    def _answer(self, request: _PendingRequest, answer: Envelope, line: bytes) -> None:
        if answer.error:
            code = messages.read_object(answer.error).get("code")
            request.stream.error_code = code if type(code) is int else messages.INTERNAL_ERROR
        self._settle(request.stream, request.restore(line))

    def _settle(self, stream: Stream, line: bytes) -> None:
        self._owed[stream] -= 1
        if is_last := not self._owed[stream]:
            del self._owed[stream]
        if line or is_last:
            stream.put(line, is_last=is_last)

    def to_client(self, line: bytes) -> None:
        message = messages.read_server_line(line)
        assert isinstance(message, Envelope)  # The session is never given a batch.
        if message.method == _PROGRESS:
            request = self._by_token.get(messages.read_object(message.params)["progressToken"])
            request.tell(line) if request else self._server_initiated(message, line)
        elif message.method is not None:
            self._server_initiated(message, line)
        elif self._at_once is not None:
            self._at_once.append((message, line))
        elif message.id is not None and (request := self._forget(message.id)):
            self._answer(request, message, line)

    def _server_initiated(self, message: Envelope, line: bytes) -> None:
        raise NotImplementedError

    def listen(self, stream: Stream) -> None:
        raise NotImplementedError

    def drop(self, session: Session, stream: Stream) -> None:
        """Its client has gone."""
        self._owed.pop(stream, None)
        for id in [id for id, request in self._pending.items() if request.stream is stream]:
            self._forget(id)
            self._left(session, id)

    def _left(self, session: Session, id: Id) -> None:
        raise NotImplementedError


class SessionRouter(Router):
    """Up to revision 2025-11-25: one client, whose ids are its own, and who may keep a stream open just to listen."""

    def __init__(self) -> None:
        super().__init__()
        self._listener: Stream | None = None
        self._queued: deque[bytes] = deque(maxlen=_MOST_QUEUED)

    def listen(self, stream: Stream) -> None:
        # The older one is most likely a connection that died unnoticed.
        if self._listener:
            self._listener.put(b"", is_last=True)
        self._listener = stream
        while self._queued:
            stream.put(self._queued.popleft(), is_event=True)

    def _server_initiated(self, message: Envelope, line: bytes) -> None:
        running = next((request for request in reversed(self._pending.values()) if request.stream.takes_events), None)
        # Logs and questions mostly belong to a request, and must not arrive after its answer.
        belongs = message.id is not None or message.method == "notifications/message"
        if running and (belongs or not self._listener):
            running.tell(line)
        elif self._listener:
            self._listener.put(line, is_event=True)
        elif len(line) <= FREE_BYTES:
            self._queued.append(line)
            while sum(map(len, self._queued)) > FREE_BYTES:
                self._queued.popleft()

    def drop(self, session: Session, stream: Stream) -> None:
        if stream is self._listener:
            self._listener = None
        super().drop(session, stream)

    def _left(self, session: Session, id: Id) -> None:
        # Here a lost connection is no cancellation. But nobody should be asked about a call that nobody awaits.
        session.withdraw(id)


class StatelessRouter(Router):
    """From revision 2026-07-28: the clients of one run share a server, so their ids and tokens get aliases."""

    def __init__(self) -> None:
        super().__init__()
        self._prefix, self._numbers = os.urandom(8).hex(), count()

    def _alias(self, request: _PendingRequest, theirs: Id) -> str:
        # Nothing else in a message holds this text, so a search and replace undoes it without parsing the result.
        ours = f"{self._prefix}-{next(self._numbers)}"
        request.aliases[exact_json.encode(ours)] = exact_json.encode(theirs)
        return ours

    def _prepare(self, request: _PendingRequest, message: Any, line: bytes) -> tuple[Id | None, bytes]:
        if (id := request_id(message)) is None:
            return None, line
        params = message["params"]
        if request.token is not None:
            request.token = self._alias(request, request.token)
            params = params | {"_meta": params["_meta"] | {"progressToken": request.token}}
        id = self._alias(request, id)
        return id, messages.line_of(message | {"id": id, "params": params})

    def _server_initiated(self, message: Envelope, line: bytes) -> None:
        if message.id is not None:
            return  # These revisions have no requests from a server.
        params = messages.read_object(message.params)
        if message.method == _CANCELLED:
            self._end_subscription(params.get("requestId"))
            return
        id = member(params, "_meta", messages.SUBSCRIPTION_ID)
        if messages.is_id(id):
            found = [self._pending[id]] if id in self._pending else []
        elif message.method == "notifications/message":
            # On a pipe, a log line does not say whose request it belongs to.
            found = [request for request in self._pending.values() if request.method != LISTEN]
        else:
            return
        if len(found) == 1:
            found[0].tell(line)

    def _end_subscription(self, id: Any) -> None:
        """A server on a pipe ends one by cancelling it. Over HTTP, an answer says that the end was meant."""
        if messages.is_id(id) and (request := self._pending.get(id)) and request.method == LISTEN:
            self._forget(id)
            result = {"resultType": "complete", "_meta": {messages.SUBSCRIPTION_ID: id}}
            self._settle(request.stream, request.restore(messages.response(id, result)))

    def _left(self, session: Session, id: Id) -> None:
        session.from_client(messages.notification(_CANCELLED, {"requestId": id, "reason": "the client went away"}))
