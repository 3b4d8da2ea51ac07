"""Takes each call through the gate without ever blocking: it waits for a schema or a person while others flow."""

import re
import time

from daemon_runtime.base import exact_json
from daemon_runtime.gate.gate import Gate, Outcome, Ticket
from daemon_runtime.mcp.results import DENIED, Continuations, denial_result, outcome_of
from daemon_runtime.mcp.tool_pages import ListingFailed
from daemon_runtime.policy.decision import Decider
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.catalog import Catalog
from mcp_tool_grant_proxy.exchanges import Exchange, Exchanges, Send
from mcp_tool_grant_proxy.messages import Envelope, Id

_PROGRESS_SECONDS = 5.0
_NO_LIST = "the server did not list its tools, so this call cannot be checked against its schema; try again"


class Calls:
    def __init__(self, gate: Gate, catalog: Catalog, exchanges: Exchanges, to_server: Send) -> None:
        self._gate, self._catalog, self._exchanges, self._to_server = gate, catalog, exchanges, to_server
        self._awaiting_list: dict[Id, Exchange] = {}
        self.awaiting_person: dict[Id, Exchange] = {}
        self._continuations = Continuations()

    @property
    def awaits_list(self) -> bool:
        return bool(self._awaiting_list)

    def start(self, exchange: Exchange, decider: Decider) -> None:
        call, catalog = exchange.call, self._catalog
        assert call is not None
        if call.kind == "tool" and (tool := catalog.tools.get(call.name)):
            call.tool = tool
        elif call.kind == "tool" and (self._gate.guard or decider.route("tool", call.server, call.name).needs_tool):
            call.tool = catalog.unlisted(time.monotonic())
            if call.tool is None:
                self._awaiting_list[exchange.id] = exchange
                if catalog.request_id is None:
                    self._to_server(catalog.start_listing(exchange.message["params"], time.monotonic()))
                return
        continues = self._continuations.take(call, exchange.message["params"])
        ticket = exchange.ticket = self._gate.begin(call, decider, continues)
        self._advance(exchange, ticket)

    def _advance(self, exchange: Exchange, ticket: Ticket) -> None:
        if ticket.question:
            self.awaiting_person[exchange.id] = exchange
        elif exchange.forwarded:
            self._answer_frames(exchange, ticket.confirmed)
        elif ticket.allowed:
            exchange.forwarded = True
            self._to_server(messages.line_of(exchange.message))
        elif ticket.call.kind == "tool":
            denial = denial_result(ticket.decision.code, ticket.reason, ticket.call_id)
            self._exchanges.end(exchange, messages.response(exchange.id, denial))
        else:
            self._exchanges.end(exchange, messages.error(exchange.id, DENIED, ticket.reason))

    def list_answered(self, answer: Envelope) -> None:
        try:
            next_page = self._catalog.continue_listing(answer, time.monotonic())
        except ListingFailed:
            self.list_failed()
            return
        if next_page:
            self._to_server(next_page)
            return
        waiting, self._awaiting_list = self._awaiting_list, {}
        for exchange in waiting.values():
            self.start(exchange, self._gate.decider())

    def list_failed(self) -> None:
        self._catalog.request_id = None
        waiting, self._awaiting_list = self._awaiting_list, {}
        for exchange in waiting.values():
            assert exchange.call is not None
            decider = self._gate.decider()
            call = exchange.call
            if decider.mode == "enforced" or decider.route("tool", call.server, call.name).pin:
                exchange.ticket = self._gate.refuse(call, "no_schema", _NO_LIST)
            else:
                exchange.ticket = self._gate.begin(call, decider)
            self._advance(exchange, exchange.ticket)

    def tick(self) -> None:
        now = time.monotonic()
        if self._catalog.request_id and now > self._catalog.deadline:
            self.list_failed()
        for exchange in list(self.awaiting_person.values()):
            assert exchange.ticket is not None
            if self._gate.poll(exchange.ticket):
                del self.awaiting_person[exchange.id]
                self._advance(exchange, exchange.ticket)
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
            self._gate.confirm(exchange.ticket)
            self._advance(exchange, exchange.ticket)

    def _in_flight(self, call_id: Id | None) -> Exchange | None:
        # Servers often hand on the request's id as text.
        as_number = int(call_id) if type(call_id) is str and re.fullmatch("[0-9]{1,29}", call_id) else None
        found = (self._exchanges.open.get(id) for id in (call_id, as_number) if id is not None)
        return next((exchange for exchange in found if exchange and exchange.forwarded), None)

    def _answer_frames(self, exchange: Exchange, allowed: bool) -> None:
        frames, exchange.consent_frames = exchange.consent_frames, ()
        for call_id in frames:
            self._to_server(_consent_response(call_id, allowed))

    def answered(self, exchange: Exchange, ticket: Ticket, answer: Envelope) -> None:
        outcome: Outcome = "error"
        if answer.result:
            try:
                result = messages.decode_call_result(answer.result)
            except exact_json.DECODE_ERRORS:
                result = messages.CallResult(result_type="unreadable")
            outcome = outcome_of(result.result_type, result.is_error, bool(result.task))
            if result.result_type == "input_required":
                self._continuations.expect(ticket, result.request_state)
        elif messages.read_object(answer.error).get("code") == messages.LOST:
            outcome = "unknown"
        self.ended(exchange, outcome)

    def ended(self, exchange: Exchange, outcome: Outcome) -> None:
        """The request is over. A call that was still held will never run."""
        ticket = exchange.ticket
        if ticket is None:
            if self._awaiting_list.pop(exchange.id, None) and exchange.call:
                self._gate.refuse(exchange.call, "withdrawn", "the call ended before it could be decided")
            return
        if self.awaiting_person.pop(exchange.id, None):
            self._gate.withdraw(ticket)
            self._answer_frames(exchange, False)
        self._gate.finish(ticket, outcome)


def _consent_response(call_id: Id | None, allowed: bool) -> bytes:
    return messages.line_of(
        {"vervain": "consent_response", "call_id": call_id, "decision": "allow" if allowed else "deny"}
    )
