"""One client's conversation with one server, in any MCP revision. It takes lines and gives lines, and owns no pipe.

The revision is never assumed: each request is judged by itself, from the first line on.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from daemon_runtime.base import exact_json
from daemon_runtime.base.redaction import shorten
from daemon_runtime.gate.gate import POLL_SECONDS, Gate, Outcome
from daemon_runtime.mcp import requests, tasks
from daemon_runtime.mcp.results import CRASHED, DENIED, filtered
from daemon_runtime.mcp.roots import Roots, is_about_roots
from daemon_runtime.mcp.tool_filter import SWITCHED_OFF, ToolFilter
from daemon_runtime.mcp.tool_pages import long_name_warning, named_tools
from daemon_runtime.policy.decider import Decider
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.calls import Calls
from mcp_tool_grant_proxy.catalog import Catalog
from mcp_tool_grant_proxy.exchanges import BatchAnswer, Exchange, Exchanges, Send
from mcp_tool_grant_proxy.framing import Oversize
from mcp_tool_grant_proxy.list_changes import ACKNOWLEDGED, ListChanges
from mcp_tool_grant_proxy.messages import Envelope, Id, Junk, Message, Unreadable

MOST_JUNK_LINES = 1024
_IDLE_TICK_SECONDS = 0.25
_MOST_WARNINGS = 20
_CANCELLED = "notifications/cancelled"


class Session:
    """Each line that it sends ends in a line feed. Call `tick` at least every `tick_seconds`. Not thread-safe."""

    def __init__(
        self,
        gate: Gate,
        server: str,
        to_client: Send,
        to_server: Send,
        log: Callable[[str], None],
        proxy_key: str | None = None,
        tools: ToolFilter | None = None,
        roots: Roots | None = None,
    ) -> None:
        if proxy_key:
            to_server = partial(self._send_stamped, to_server, proxy_key)
        self._gate, self._server = gate, server
        self._to_client, self._to_server, self._log = to_client, to_server, log
        self._tool_filter, self._roots = tools or None, roots or Roots()
        self._catalog = Catalog()
        self._exchanges = Exchanges(to_client)
        self._list_changes = ListChanges(server)
        self._tasks = tasks.Tasks(gate, server)
        self._calls = Calls(gate, self._catalog, self._tasks, self._exchanges, to_server, self._crashed)
        self._known_decider: Decider | None = None
        self._junk_lines = 0
        self._warnings: set[str] = set()

    def _send_stamped(self, send: Send, key: str, line: bytes) -> None:
        from daemon_runtime.mcp.stamps import Stamp, stamped, terms_of

        message, terms = exact_json.decode(line), ""
        exchange = self._exchanges.open.get(message["id"]) if message.get("method") in requests.CALLS else None
        if exchange and exchange.ticket is not None:
            # Not the ticket's decision, which no longer holds the terms that have been met.
            terms = terms_of(self._gate.decider().decide(exchange.ticket.call))
        send(messages.line_of(stamped(message, key, Stamp(self._server, terms))))

    @property
    def tick_seconds(self) -> float:
        return POLL_SECONDS if self._calls.awaiting_person else _IDLE_TICK_SECONDS

    @property
    def owes_answers(self) -> bool:
        return any(exchange.method != requests.LISTEN for exchange in self._exchanges.open.values())

    @property
    def has_more_for_server(self) -> bool:
        return self._calls.awaits_list

    def tick(self) -> None:
        try:
            if self._known_decider:
                self._decider()
        except Exception:
            self._known_decider = None  # Not tried again before the next request.
            self._crashed(None)
        self._calls.tick()

    def _crashed(self, exchange: Exchange | None) -> None:
        """An unexpected error is being handled. It costs the request that met it, and no other."""
        import traceback

        for line in traceback.format_exc().splitlines():
            self._log(shorten(line, 4096))
        if exchange is not None and self._exchanges.open.get(exchange.id) is exchange:
            self._calls.drop(exchange)
            text = f"the server may have acted, but {CRASHED}" if exchange.forwarded else CRASHED
            self._end(exchange, messages.error(exchange.id, messages.INTERNAL_ERROR, text))

    def _decider(self) -> Decider:
        decider = self._gate.decider()
        if decider is not self._known_decider:
            self._known_decider = decider
            for notice in self._list_changes.notices(decider):
                self._to_client(notice)
        return decider

    def from_client(self, line: bytes | Oversize) -> None:
        try:
            message = messages.read_client_line(line)
        except Unreadable as unreadable:
            if isinstance(line, Oversize) or line.strip():
                self._to_client(messages.error(unreadable.id, unreadable.code, str(unreadable)))
            return
        assert isinstance(line, bytes)
        if type(message) is not list or not message:
            self._client_message(message, len(line), None)
            return
        # Servers differ in what they do with an array, so they only ever get its parts.
        batch = BatchAnswer(self._to_client)
        for part in message:
            self._client_message(part, len(line) // len(message), batch)
        batch.done()

    def _client_message(self, message: Any, size: int, batch: BatchAnswer | None) -> None:
        try:
            if type(message) is not dict or messages.has_twin_key(message, messages.ENVELOPE_KEYS):
                raise Unreadable(messages.INVALID_REQUEST, "this is no JSON-RPC message; send an object with `method`")
            # A consent frame is ours to send. Beside a method it would be forwarded, and might pass for one.
            message.pop("vervain", None)
            method = message.get("method")
            if type(method) is not str:
                self._client_response(message)
            elif "id" in message:
                self._client_request(message, method, size, batch)
            else:
                self._client_notification(message, method)
        except Unreadable as unreadable:
            id = messages.member(message, "id")
            answer = messages.error(id if messages.is_id(id) else None, unreadable.code, str(unreadable))
            (batch.add if batch else self._to_client)(answer)
        except Exception:
            self._crashed(None)

    def _client_response(self, message: Message) -> None:
        if "method" in message or not message.keys() & {"result", "error"}:
            raise Unreadable(messages.INVALID_REQUEST, "send `method` as a string")
        self._roots.narrow_answer(message.get("result"), self._decider())
        self._to_server(messages.line_of(message))

    def _client_request(self, message: Message, method: str, size: int, batch: BatchAnswer | None) -> None:
        id, params = message["id"], message.get("params")
        call, fault = requests.read_call(self._server, method, params) if method in requests.CALLS else (None, "")
        exchange = Exchange(id, method, message, size, batch, self._junk_lines, None, call)
        code = messages.INVALID_PARAMS
        if type(params) is dict:
            if messages.has_twin_param(params):
                fault = "send each member of `params` once, in its usual letter case"
            if "_meta" in params and messages.is_id(token := messages.member(params, "_meta", "progressToken")):
                exchange.token = token
        if not messages.is_id(id):
            code, fault = messages.INVALID_REQUEST, "send `id` as a string or an integer"
        elif not fault:
            code, fault = messages.INVALID_REQUEST, self._exchanges.begin(exchange) or ""
        if fault:
            try:
                if call:
                    self._gate.refuse(call, "malformed", fault)
            except Exception:
                self._crashed(None)
            raise Unreadable(code, fault)
        try:
            self._start(exchange, params)
        except Exception:
            self._crashed(exchange)

    def _start(self, exchange: Exchange, params: Any) -> None:
        id, method = exchange.id, exchange.method
        decider = self._decider()
        if type(params) is dict:
            if decider.mode == "enforced":
                self._roots.narrow_request(params, decider)
            if type(meta := params.get("_meta")) is dict:
                self._tasks.withhold_related(meta)
        if call := exchange.call:
            if self._tool_filter is not None and call.kind == "tool" and not self._tool_filter.offers(call.name):
                self._calls.refuse(exchange, "switched_off", SWITCHED_OFF)
            else:
                self._calls.start(exchange, decider)
        elif reason := requests.refusal(decider, self._server, method, params):
            self._exchanges.end(exchange, messages.error(id, DENIED, reason))
        elif reason := self._tasks.refusal(method, params):
            self._exchanges.end(exchange, messages.error(id, messages.INVALID_PARAMS, reason))
        else:
            if method == requests.LISTEN:
                self._list_changes.listen(id, messages.member(params, "notifications"))
            exchange.forwarded = True
            self._to_server(messages.line_of(exchange.message))

    def _client_notification(self, message: Message, method: str) -> None:
        params = message.get("params")
        if method in requests.CALLS:
            call, _ = requests.read_call(self._server, method, params)
            self._gate.refuse(call, "malformed", "the call has no `id`; send it as a request")
            return
        if method == _CANCELLED:
            if exchange := self._cancelled(params):
                self._abandon(exchange, None, "cancelled")
                if exchange.forwarded:
                    self._to_server(messages.line_of(message))
            return
        if method == "notifications/initialized":
            self._list_changes.initialized()
        decider = self._decider()
        if is_about_roots(method) and self._roots.are_withheld(decider):
            return
        # Some servers run a request that has no id.
        if method.startswith("notifications/") or (decider.opens(self._server) and not method.startswith("tasks/")):
            self._to_server(messages.line_of(message))

    def _cancelled(self, params: Any) -> Exchange | None:
        id = messages.member(params, "requestId")
        return self._exchanges.open.get(id) if messages.is_id(id) else None

    def withdraw(self, id: Id) -> None:
        """Ends a request that is still held, without an answer. One that is running goes on."""
        if (exchange := self._exchanges.open.get(id)) and not exchange.forwarded:
            self._abandon(exchange, None, "cancelled")

    def client_closed(self, cause: str = "the client left") -> None:
        """Nobody is left to want what is being asked about. Calls that are running may still finish."""
        for exchange in list(self._calls.awaiting_person.values()):
            self._fail(exchange, f"{cause} before anyone consented", "cancelled")

    def from_server(self, line: bytes | Oversize) -> None:
        try:
            message = messages.read_server_line(line)
            assert isinstance(line, bytes)
            # Some clients end a line at a carriage return. In valid JSON one can only be white space.
            clean = line.replace(b"\r", b"")
            if isinstance(message, Envelope):
                self._server_message(message, clean)
            elif message and all(bytes(part).startswith(b"{") for part in message):
                for part in message:
                    self.from_server(bytes(part) + b"\n")
            else:
                raise Junk
        except Junk:
            assert isinstance(line, bytes)
            self._junk(line)
        except Unreadable as unreadable:
            self._log(str(unreadable))
            if unreadable.id is not None and unreadable.id == self._catalog.request_id:
                self._calls.list_ended()
            # Where the id cannot be made out, any open request may be the one that will never be answered.
            for exchange in list(self._exchanges.open.values()):
                if exchange.forwarded and exchange.method != requests.LISTEN and unreadable.id in (None, exchange.id):
                    self._fail(exchange, str(unreadable), "unknown")
        except Exception:
            self._crashed(None)

    def _server_message(self, message: Envelope, line: bytes) -> None:
        if message.vervain is not None:
            if message.vervain == "consent_request":
                self._calls.server_asks(message.call_id)
        elif message.jsonrpc != "2.0" or (message.method is None) != bool(message.result or message.error):
            raise Junk
        elif message.method is not None:
            self._server_request(message, line)
        elif message.id is None:
            self._to_client(line)
        elif message.id == self._catalog.request_id:
            self._calls.list_answered(message)
        elif (exchange := self._exchanges.open.get(message.id)) and exchange.forwarded:
            try:
                if exchange.ticket is not None:
                    self._calls.answered(exchange, exchange.ticket, message, line)
                else:
                    self._server_response(exchange, message, line)
            except Exception:
                self._crashed(exchange)

    def _server_response(self, exchange: Exchange, message: Envelope, line: bytes) -> None:
        method, amended = exchange.method, None
        if message.result and method in requests.LISTS:
            page = messages.read_object(message.result)
            if method == "tools/list":
                self._catalog.tools.learn_page(page, time.monotonic())
                self._calls.pin_watch.listed(self._decider(), self._server, page)
                self._warn_of_long_names(page)
                if (switched := self._tool_filter) is not None:
                    amended = page = page | {"tools": [it for it in named_tools(page) if switched.offers(it["name"])]}
            amended = filtered(method, page, self._decider(), self._server) or amended
        elif message.result and method == tasks.LIST:
            amended = self._tasks.filtered(messages.read_object(message.result))
        elif message.result and method in requests.OPENINGS:
            amended = self._list_changes.declare_changes(method, messages.read_object(message.result))
        elif method == requests.LISTEN:
            self._list_changes.stop_listening(exchange.id)
        elif b'"taskId"' in line and not method.startswith("tasks/"):
            self._tasks.note(messages.read_object(message.result), None)
        self._exchanges.end(exchange, line if amended is None else messages.response(exchange.id, amended))

    def _warn_of_long_names(self, page: Message) -> None:
        for warning in filter(None, (long_name_warning(self._server, it["name"]) for it in named_tools(page))):
            if warning not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
                self._warnings.add(warning)
                self._log(warning)

    def _server_request(self, message: Envelope, line: bytes) -> None:
        """Notifications too."""
        method = message.method
        if method == "notifications/progress":
            self._exchanges.relay_progress(messages.read_object(message.params), line)
            return
        if method == "roots/list" and self._roots.are_withheld(self._decider()):
            self._to_server(messages.error(message.id, messages.METHOD_NOT_FOUND, "an enforced agent offers no roots"))
            return
        if method == "notifications/resources/updated":
            uri = messages.read_object(message.params).get("uri")
            if type(uri) is not str or not self._decider().shows("resource", self._server, uri):
                return
        elif method in tasks.NOTICES:
            if not self._tasks.reaches(messages.read_object(message.params).get("taskId")):
                return
        elif method == "notifications/tools/list_changed":
            self._catalog.forget()
        elif method == _CANCELLED:
            # This is how a server ends a subscription.
            exchange = self._cancelled(messages.read_object(message.params))
            if exchange and exchange.method == requests.LISTEN:
                self._abandon(exchange, None, "cancelled")
        elif method == ACKNOWLEDGED:
            line = self._list_changes.acknowledge(messages.read_object(message.params)) or line
        self._to_client(line)

    def _junk(self, line: bytes) -> None:
        if not line.strip():
            return
        self._log(shorten(line[:8192].decode(errors="replace").rstrip(), 4096))
        self._junk_lines += 1
        flooded = []
        for exchange in self._exchanges.open.values():
            if self._junk_lines - exchange.junk_before <= MOST_JUNK_LINES:
                break
            if exchange.call and exchange.forwarded:
                flooded.append(exchange)
        for exchange in flooded:
            reason = f"the server wrote over {MOST_JUNK_LINES} lines that are not JSON-RPC; make it log to stderr"
            self._fail(exchange, reason, "unknown")
            self._to_server(messages.notification(_CANCELLED, {"requestId": exchange.id, "reason": reason}))

    def close(self, reason: str) -> None:
        """The server is gone, or is about to be. Every open request gets an error."""
        for exchange in list(self._exchanges.open.values()):
            if exchange.method == requests.LISTEN:
                self._abandon(exchange, None, "unknown")
            else:
                self._fail(exchange, reason, "unknown")

    def _fail(self, exchange: Exchange, reason: str, outcome: Outcome) -> None:
        self._abandon(exchange, messages.error(exchange.id, messages.INTERNAL_ERROR, reason), outcome)

    def _abandon(self, exchange: Exchange, answer: bytes | None, outcome: Outcome) -> None:
        try:
            self._calls.ended(exchange, outcome)
        except Exception:
            self._crashed(None)
            self._calls.drop(exchange)
        self._end(exchange, answer)

    def _end(self, exchange: Exchange, answer: bytes | None) -> None:
        self._list_changes.stop_listening(exchange.id)
        self._exchanges.silence(exchange)
        self._exchanges.end(exchange, answer)
