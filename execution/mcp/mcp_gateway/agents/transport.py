"""Streamable HTTP for one agent and one server: sessions for the older revisions, and none for the newest."""

import re
from functools import lru_cache, partial
from typing import Any

from anyio import to_thread
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from daemon_runtime.gate.gate import Gate
from daemon_runtime.mcp.requests import CALLS, read_call
from mcp_gateway.agents import responses
from mcp_gateway.agents.channel import Channel
from mcp_gateway.agents.limits import MOST_BATCH, Refusal
from mcp_gateway.agents.routing import Part, request_id
from mcp_gateway.agents.runs import Runs, VerifiedRun, as_http, refusal_of
from mcp_gateway.agents.servers import ConfiguredServer
from mcp_gateway.agents.sessions import STATELESS, Sessions
from mcp_gateway.agents.streams import Stream
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.messages import Unreadable, member
from mcp_tool_grant_proxy.remote import headers
from mcp_tool_grant_proxy.remote.headers import EVENTS, JSON, SESSION, VERSION

# A larger body is read on a thread, so that other agents' requests go on meanwhile.
_INLINE_BYTES = 256 << 10
_REVISION = re.compile(r"20\d\d-\d\d-\d\d")
# The errors that a stateless revision gives a status of their own.
_STATUSES: dict[object, int] = {messages.METHOD_NOT_FOUND: 404, -32020: 400, -32021: 400, -32022: 400}


def _read_parts(body: bytes) -> tuple[Any, list[Part]]:
    message = messages.read_client_line(body)
    if type(message) is not list or not message:
        return message, [(message, body)]
    if len(message) > MOST_BATCH or any(type(part) is not dict for part in message):
        raise Refusal(400, f"a batch holds up to {MOST_BATCH} JSON-RPC messages, and nothing else; split it")
    return message, [(part, messages.line_of(part)) for part in message]


def _accepts(request: Request, wanted: str) -> bool:
    return _is_among(request.headers.get("accept", "*/*"), wanted)


@lru_cache(maxsize=32)
def _is_among(accepted: str, wanted: str) -> bool:
    offered = {headers.media_type(it) for it in accepted.split(",")}
    return not offered.isdisjoint([wanted, "*/*", wanted.partition("/")[0] + "/*"])


def _check_routing_headers(request: Request, message: messages.Message) -> None:
    """We decide by the body alone. But whatever stands in front of us may have gone by the headers."""
    for name, value in headers.routing_headers(message).items():
        if [headers.header_text(it) for it in request.headers.getlist(name)] != [headers.header_text(value)]:
            raise Refusal(400, f"the header {name} differs from the body; send it once, alike", headers.HEADER_MISMATCH)


def _check_reach(server: str, message: messages.Message, gate: Gate) -> None:
    """No server is started for an agent that can use nothing on it. A call that ends here is recorded all the same."""
    decider = gate.decider()
    if denial := refusal_of(decider, server):
        if message["method"] in CALLS:
            gate.refuse(read_call(server, message["method"], message.get("params"))[0], denial.code, denial.reason)
        raise as_http(denial, decider)


class Transport:
    """An ASGI app, since a response may change from JSON to a stream while it waits."""

    def __init__(self, servers: dict[str, ConfiguredServer], runs: Runs, sessions: Sessions) -> None:
        self._servers, self._runs, self._sessions = servers, runs, sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, message = Request(scope, receive), None
        try:
            async with self._runs.serving(request) as run:
                if (server := self._servers.get(request.path_params["server"])) is None:
                    raise Refusal(404, "the gateway has no server of this name; list them at .../mcp/servers")
                if request.method != "POST":
                    await self._without_body(request, send, run, server)
                    return
                if headers.media_type(request.headers.get("content-type", "")) != JSON:
                    raise Refusal(415, f"the body must be JSON; send `Content-Type: {JSON}`")
                body = await self._runs.read_body(request, run)
                message, parts = (
                    _read_parts(body) if len(body) < _INLINE_BYTES else await to_thread.run_sync(_read_parts, body)
                )
                if not _accepts(request, JSON):
                    raise Refusal(406, f"answers come as JSON or as events; send `Accept: {JSON}, {EVENTS}`")
                await self._post(request, send, run, server, message, parts)
        except Refusal as refusal:
            error = messages.error(request_id(message), refusal.code, str(refusal))
            await responses.send_json(send, refusal.status, error, refusal.headers)
        except Unreadable as unreadable:
            await responses.send_json(send, 400, messages.error(unreadable.id, unreadable.code, str(unreadable)), {})
        except ClientDisconnect:
            await responses.send_json(send, 400, b"", {})

    def _session(self, request: Request, run: VerifiedRun, server: ConfiguredServer) -> Channel:
        if SESSION not in request.headers:
            text = f"send `initialize` and then its `Mcp-Session-Id`, or `{headers.VERSION_KEY}` in each `_meta`"
            raise Refusal(400, f"the request names no session and no revision; {text}")
        if VERSION in request.headers and not _REVISION.fullmatch(request.headers[VERSION]):
            raise Refusal(400, "`MCP-Protocol-Version` is no revision; send the one that `initialize` returned")
        if channel := self._sessions.find(run, server.name, request.headers[SESSION]):
            return channel
        raise Refusal(404, "this run has no such session, or it has ended; send `initialize` again")

    async def _without_body(self, request: Request, send: Send, run: VerifiedRun, server: ConfiguredServer) -> None:
        if SESSION not in request.headers or request.method == "HEAD":
            raise Refusal(405, "outside a session there is only POST; send that")
        channel = self._session(request, run, server)
        if request.method == "DELETE":
            channel.close("the client ended the session")
            await responses.send_json(send, 200, b"", {})
            return
        if not _accepts(request, EVENTS):
            raise Refusal(406, f"this is a stream of events; send `Accept: {EVENTS}`")
        async with channel.stream(True, None) as stream:
            with responses.on_disconnect(request.receive, stream.abandon):
                await responses.send_events(send, stream, {})

    async def _post(
        self, request: Request, send: Send, run: VerifiedRun, server: ConfiguredServer, message: Any, parts: list[Part]
    ) -> None:
        method, session_id = member(message, "method"), None
        stateless = type(method) is str and headers.is_stateless(message) and method != "initialize"
        opens = method == "initialize" and request_id(message) is not None
        if stateless and "id" in message:
            _check_routing_headers(request, message)
        elif SESSION not in request.headers and type(method) is str and method.startswith("notifications/"):
            # Without a session they mean nothing: a stateless request is cancelled by closing its response.
            await responses.send_json(send, 202, b"", {})
            return
        channel = self._sessions.find(run, server.name, STATELESS) if stateless else None
        if not (stateless or opens):
            channel = self._session(request, run, server)
        elif channel is None:
            await run.at_gate(partial(_check_reach, server.name, message))
            self._runs.check_running()
            session_id, channel = self._sessions.open(run, server, stateless=stateless)
        channel.is_established |= not (opens or method == "server/discover")
        try:
            async with channel.stream(_accepts(request, EVENTS), parts) as stream:
                await _reply(request, send, stream, {SESSION: session_id} if session_id else {}, message, stateless)
                channel.is_established |= stream.error_code is None and not stream.abandoned
        finally:
            # A client whose probe fails goes on to `initialize`, and would leave this server running.
            if not channel.is_established and channel.is_idle:
                channel.close("the session failed to open")


async def _reply(
    request: Request, send: Send, stream: Stream, named: dict[str, str], message: Any, stateless: bool
) -> None:
    with responses.on_disconnect(request.receive, stream.abandon):
        if await responses.is_whole(stream, type(message) is list):
            status, body = _whole_reply(stream, message, stateless)
            await responses.send_json(send, status, body, named if stream.error_code is None else {})
        elif stream.takes_events:
            await responses.send_events(send, stream, named)
        else:
            await responses.send_array(send, stream, named)


def _whole_reply(stream: Stream, message: Any, stateless: bool) -> tuple[int, bytes]:
    if type(message) is list and message:
        return (200, b"[%b]" % b",".join(stream.lines)) if stream.lines else (202, b"")
    id = request_id(message)
    if id is None:
        return (400, stream.lines[0]) if stream.lines else (202, b"")
    if not stream.lines:
        # HTTP needs some reply, where a pipe would stay silent.
        return 200, messages.error(id, messages.INTERNAL_ERROR, "the request was cancelled, or its session ended")
    return _STATUSES.get(stream.error_code, 200) if stateless else 200, stream.lines[0]
