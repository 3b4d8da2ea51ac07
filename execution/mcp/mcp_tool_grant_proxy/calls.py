"""Takes each call through the gate without ever blocking: it waits for a schema or a person while others flow."""

import re
import time
from collections.abc import Callable

from daemon_runtime.base import exact_json
from daemon_runtime.gate.gate import Gate, Outcome, Ticket
from daemon_runtime.mcp import results
from daemon_runtime.mcp.requests import checked_params
from daemon_runtime.mcp.tasks import Tasks
from daemon_runtime.mcp.tool_pages import LISTING_SECONDS, RECHECK_SECONDS, ListingFailed
from daemon_runtime.policy.calls import ToolInfo
from daemon_runtime.policy.decider import Decider
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.catalog import Catalog
from mcp_tool_grant_proxy.exchanges import Exchange, Exchanges, Send
from mcp_tool_grant_proxy.messages import Envelope, Id

_PROGRESS_SECONDS = 5.0


class Calls:
    """`crashed` is told of a call that met an unexpected error, while that is being handled. The others go on."""

    def __init__(
        self, gate: Gate, catalog: Catalog, tasks: Tasks, exchanges: Exchanges, to_server: Send,
        crashed: Callable[[Exchange], None],
    ) -> None:  # fmt: skip
        self._gate, self._catalog, self._tasks, self._exchanges = gate, catalog, tasks, exchanges
        self._to_server, self._crashed = to_server, crashed
        self._awaiting_list: dict[Id, Exchange] = {}
        self.awaiting_person: dict[Id, Exchange] = {}
        self._continuations = results.Continuations()
        self.pin_watch = results.PinWatch(gate)

    @property
    def awaits_list(self) -> bool:
        return bool(self._awaiting_list)

    def start(self, exchange: Exchange, decider: Decider) -> None:
        call = exchange.call
        assert call is not None
        if call.kind == "tool":
            call.tool = self._catalog.tools.get(call.name, time.monotonic())
            if call.tool is None and (self._gate.guard or decider.route("tool", call.server, call.name).needs_tool):
                self._await_list(exchange)
                return
        self._begin(exchange, decider)

    def refuse(self, exchange: Exchange, code: str, reason: str) -> None:
        assert exchange.call is not None
        self._advance(exchange, self._gate.refuse(exchange.call, code, reason))

    def _begin(self, exchange: Exchange, decider: Decider) -> None:
        assert exchange.call is not None
        continues = self._continuations.take(exchange.call, exchange.message["params"])
        self._advance(exchange, self._gate.begin(exchange.call, decider, continues))

    def _advance(self, exchange: Exchange, ticket: Ticket) -> None:
        exchange.ticket, params = ticket, exchange.message["params"]
        if ticket.question:
            self.awaiting_person[exchange.id] = exchange
        elif exchange.forwarded:
            self._answer_frames(exchange, ticket.confirmed)
        elif ticket.allowed:
            line = messages.line_of(exchange.message | {"params": checked_params(params, ticket.call)})
            exchange.forwarded = True
            self._to_server(line)
        else:
            decision = self.pin_watch.explained(ticket.decision, ticket.call, self._catalog.tools.definition)
            denial = results.denial(ticket.call, params, decision, ticket.call_id)
            self._exchanges.end(exchange, messages.reply(exchange.id, denial))

    def _await_list(self, exchange: Exchange) -> None:
        self._awaiting_list[exchange.id] = exchange
        if self._catalog.request_id is None:
            self._to_server(self._catalog.start_listing(exchange.message["params"], time.monotonic()))

    def list_answered(self, answer: Envelope) -> None:
        try:
            next_page = self._catalog.continue_listing(answer, now := time.monotonic())
        except ListingFailed:
            # Where the bridge says why, as that the server needs sign-in, trying again will not do.
            said = str(messages.read_object(answer.error).get("message"))
            cause = said.removeprefix("grantgate: ")
            self.list_ended(None, results.NO_SCHEMA if cause == said else f"the tools cannot be listed: {cause[:1000]}")
            return
        if next_page:
            self._to_server(next_page)
        else:
            self.list_ended(now)

    def list_ended(self, whole_at: float | None = None, failure: str = results.NO_SCHEMA) -> None:
        """Without `whole_at`, the listing failed."""
        self._catalog.request_id = None
        waiting, self._awaiting_list = self._awaiting_list, {}
        for exchange in waiting.values():
            try:
                self._resume(exchange, whole_at, failure)
            except Exception:
                self._crashed(exchange)

    def _resume(self, exchange: Exchange, whole_at: float | None, failure: str) -> None:
        call = exchange.call
        assert call is not None
        tool = None if whole_at is None else self._catalog.tools.get(call.name, whole_at)
        if exchange.ticket is not None:
            # An approval is decided on again, and a tool that is not listed fits no pin.
            exchange.ticket.call.tool = tool or ToolInfo()
            exchange.recheck_due = time.monotonic() + RECHECK_SECONDS
        elif tool is None and results.needs_schema(self._gate.decider(), call):
            self.refuse(exchange, "no_schema", failure)
        else:
            call.tool = tool
            self._begin(exchange, self._gate.decider())

    def tick(self) -> None:
        now = time.monotonic()
        if self._catalog.request_id and now > self._catalog.deadline:
            # A server that takes one request at a time lists its tools only after the call that it is running.
            if any(exchange.call and exchange.forwarded for exchange in self._exchanges.open.values()):
                self._catalog.deadline = now + LISTING_SECONDS
            else:
                self.list_ended()
        for exchange in list(self.awaiting_person.values()):
            try:
                self._poll(exchange, now)
            except Exception:
                self._crashed(exchange)

    def _poll(self, exchange: Exchange, now: float) -> None:
        ticket = exchange.ticket
        assert ticket is not None
        if not exchange.forwarded and results.is_pinned(self._gate.decider(), ticket.call):
            if tool := self._catalog.tools.get(ticket.call.name, now):
                ticket.call.tool = tool
            elif now >= exchange.recheck_due:
                self._await_list(exchange)
        if exchange.id not in self._awaiting_list and self._gate.poll(ticket):
            del self.awaiting_person[exchange.id]
            self._advance(exchange, ticket)
        elif now >= exchange.progress_due:
            exchange.progress_due = now + _PROGRESS_SECONDS
            self._exchanges.report_waiting(exchange, "Waiting for an operator's consent")

    def server_asks(self, call_id: Id | None) -> None:
        """A consent frame. It counts only for a call in flight, whose tool is then the one that is asked about."""
        exchange = self._in_flight(call_id)
        if exchange is None or exchange.ticket is None or call_id is None:
            self._to_server(_consent_response(call_id, False))
            return
        exchange.consent_frames += (call_id,)
        if exchange.ticket.question is None:
            try:
                self._gate.confirm(exchange.ticket)
                self._advance(exchange, exchange.ticket)
            except Exception:
                self._crashed(exchange)

    def _in_flight(self, call_id: Id | None) -> Exchange | None:
        # Servers often hand on the request's id as text.
        as_number = int(call_id) if type(call_id) is str and re.fullmatch("[0-9]{1,29}", call_id) else None
        found = (self._exchanges.open.get(id) for id in (call_id, as_number) if id is not None)
        return next((exchange for exchange in found if exchange and exchange.forwarded), None)

    def _answer_frames(self, exchange: Exchange, allowed: bool) -> None:
        frames, exchange.consent_frames = exchange.consent_frames, ()
        for call_id in frames:
            self._to_server(_consent_response(call_id, allowed))

    def answered(self, exchange: Exchange, ticket: Ticket, answer: Envelope, line: bytes) -> None:
        outcome: Outcome = "error"
        if answer.result:
            try:
                result = messages.decode_call_result(answer.result)
            except exact_json.DECODE_ERRORS:
                result = messages.CallResult(result_type="unreadable")
            outcome = results.outcome_of(result.result_type, result.is_error, bool(result.task))
            if result.result_type == "input_required":
                self._continuations.expect(ticket, exchange.message["params"], result.request_state)
            elif outcome == "unknown":
                self._tasks.note(messages.read_object(answer.result), ticket.call)
            if ticket.call.kind != "tool":
                # A read from the client's cache would be neither decided nor recorded.
                line = messages.overwritten(exchange.id, answer.result, results.NOT_CACHEABLE) or line
        elif messages.read_object(answer.error).get("code") == messages.LOST:
            outcome = "unknown"
        self._exchanges.end(exchange, line)
        self.ended(exchange, outcome, answer.result or answer.error or None)

    def ended(self, exchange: Exchange, outcome: Outcome, result: object = None) -> None:
        """The request is over. A call that was still held will never run."""
        ticket, awaited_list = exchange.ticket, self._awaiting_list.pop(exchange.id, None)
        if ticket is None:
            if awaited_list and exchange.call:
                self._gate.refuse(exchange.call, "withdrawn", results.WITHDRAWN)
            return
        if self.awaiting_person.pop(exchange.id, None):
            self._answer_frames(exchange, False)
            self._gate.withdraw(ticket)
        self._gate.finish(ticket, outcome, result)

    def drop(self, exchange: Exchange) -> None:
        """Ends a request after an unexpected error, at whichever step, and records it if the gate still can."""
        self._awaiting_list.pop(exchange.id, None)
        self.awaiting_person.pop(exchange.id, None)
        self._answer_frames(exchange, False)
        if exchange.call:
            results.record_crash(self._gate, exchange.call, exchange.ticket, exchange.forwarded)


def _consent_response(call_id: Id | None, allowed: bool) -> bytes:
    return messages.line_of(
        {"vervain": "consent_response", "call_id": call_id, "decision": "allow" if allowed else "deny"}
    )
