"""A session speaks on one line each way, and HTTP on many. These decide which response carries each message."""

import os
from collections import Counter, deque
from itertools import count
from typing import Any

from msgspec import Struct

from daemon_runtime.base import exact_json
from daemon_runtime.mcp.requests import LISTEN
from mcp_gateway.agents.streams import Stream
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.messages import Envelope, Id, member
from mcp_tool_grant_proxy.session import Session

_CANCELLED = "notifications/cancelled"
_PROGRESS = "notifications/progress"
# What a server may say while its client has no stream open. Beyond this the oldest is dropped.
_MOST_UNHEARD = 256
_MOST_UNHEARD_BYTES = 64 << 10

# One message of a request's body: as it was parsed, and as it was written.
Part = tuple[Any, bytes]


def request_id(message: Any) -> Id | None:
    """None for all but a request that can be answered."""
    id = member(message, "id")
    return id if messages.is_id(id) and type(message.get("method")) is str else None


class _Asked(Struct):
    stream: Stream
    method: str
    token: Id | None
    aliases: dict[bytes, bytes] = {}
    """The client's own JSON for each name of ours that stands in for it."""

    def restore(self, line: bytes) -> bytes:
        for ours, theirs in self.aliases.items():
            line = line.replace(ours, theirs)
        return line


class Router:
    """Runs on the session's thread."""

    def __init__(self) -> None:
        self._asked: dict[Id, _Asked] = {}
        self._by_token: dict[Id, _Asked] = {}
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
        asked = _Asked(stream, member(message, "method"), token if messages.is_id(token) else None)
        id, line = self._prepare(asked, message, line)
        answers = self._at_once = []
        try:
            session.from_client(line)
        finally:
            self._at_once = None
        for answer, line in answers:
            self._owed[stream] += 1
            self._answer(asked, answer, line)
        if id is not None and not answers:
            self._owed[stream] += 1
            self._asked[id] = asked
            if asked.token is not None:
                self._by_token[asked.token] = asked
        elif id is None and asked.method == _CANCELLED and not answers:
            cancelled = member(message, "params", "requestId")
            if messages.is_id(cancelled) and (found := self._forget(cancelled)):
                self._settle(found.stream, b"")

    def _prepare(self, asked: _Asked, message: Any, line: bytes) -> tuple[Id | None, bytes]:
        """The request's id and its line, as the session is to see them."""
        return request_id(message), line

    def _forget(self, id: Id) -> _Asked | None:
        asked = self._asked.pop(id, None)
        if asked and asked.token is not None:
            self._by_token.pop(asked.token, None)
        return asked

    def _answer(self, asked: _Asked, answer: Envelope, line: bytes) -> None:
        if answer.error:
            code = messages.read_object(answer.error).get("code")
            asked.stream.error_code = code if type(code) is int else messages.INTERNAL_ERROR
        self._settle(asked.stream, asked.restore(line))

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
            asked = self._by_token.get(messages.read_object(message.params)["progressToken"])
            self._tell(asked, line) if asked else self._unasked(message, line)
        elif message.method is not None:
            self._unasked(message, line)
        elif self._at_once is not None:
            self._at_once.append((message, line))
        elif message.id is not None and (asked := self._forget(message.id)):
            self._answer(asked, message, line)

    def _tell(self, asked: _Asked, line: bytes) -> None:
        if asked.stream.takes_events:
            asked.stream.put(asked.restore(line), is_event=True)

    def _unasked(self, message: Envelope, line: bytes) -> None:
        raise NotImplementedError

    def listen(self, stream: Stream) -> None:
        raise NotImplementedError

    def drop(self, session: Session, stream: Stream) -> None:
        """Its client has gone."""
        self._owed.pop(stream, None)
        for id in [id for id, asked in self._asked.items() if asked.stream is stream]:
            self._forget(id)
            self._left(session, id)

    def _left(self, session: Session, id: Id) -> None:
        raise NotImplementedError


class SessionRouter(Router):
    """Up to revision 2025-11-25: one client, whose ids are its own, and who may keep a stream open just to listen."""

    def __init__(self) -> None:
        super().__init__()
        self._listener: Stream | None = None
        self._unheard: deque[bytes] = deque(maxlen=_MOST_UNHEARD)

    def listen(self, stream: Stream) -> None:
        # The older one is most likely a connection that died unnoticed.
        if self._listener:
            self._listener.put(b"", is_last=True)
        self._listener = stream
        while self._unheard:
            stream.put(self._unheard.popleft(), is_event=True)

    def _unasked(self, message: Envelope, line: bytes) -> None:
        running = next((asked for asked in reversed(self._asked.values()) if asked.stream.takes_events), None)
        # Logs and questions mostly belong to a request, and must not arrive after its answer.
        belongs = message.id is not None or message.method == "notifications/message"
        if running and (belongs or not self._listener):
            self._tell(running, line)
        elif self._listener:
            self._listener.put(line, is_event=True)
        elif len(line) <= _MOST_UNHEARD_BYTES:
            self._unheard.append(line)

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

    def _alias(self, asked: _Asked, theirs: Id) -> str:
        # Nothing else in a message holds this text, so a search and replace undoes it without parsing the result.
        ours = f"{self._prefix}-{next(self._numbers)}"
        asked.aliases[exact_json.encode(ours)] = exact_json.encode(theirs)
        return ours

    def _prepare(self, asked: _Asked, message: Any, line: bytes) -> tuple[Id | None, bytes]:
        if (id := request_id(message)) is None:
            return None, line
        params = message["params"]
        if asked.token is not None:
            asked.token = self._alias(asked, asked.token)
            params = params | {"_meta": params["_meta"] | {"progressToken": asked.token}}
        id = self._alias(asked, id)
        return id, messages.line_of(message | {"id": id, "params": params})

    def _unasked(self, message: Envelope, line: bytes) -> None:
        if message.id is not None:
            return  # These revisions have no requests from a server.
        id = member(messages.read_object(message.params), "_meta", messages.SUBSCRIPTION_ID)
        if messages.is_id(id):
            found = [self._asked[id]] if id in self._asked else []
        elif message.method == "notifications/message":
            # On a pipe, a log line does not say whose request it belongs to.
            found = [asked for asked in self._asked.values() if asked.method != LISTEN]
        else:
            return
        if len(found) == 1:
            self._tell(found[0], line)

    def _left(self, session: Session, id: Id) -> None:
        session.from_client(messages.notification(_CANCELLED, {"requestId": id, "reason": "the client went away"}))
