"""What the client gets back: denials and filtered lists; and what a server's result says of its call."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from daemon_runtime.base import exact_json
from daemon_runtime.gate.gate import Gate, Outcome, Ticket
from daemon_runtime.mcp.requests import LISTS, Message, member
from daemon_runtime.mcp.tool_pages import named_tools
from daemon_runtime.policy.calls import Call, ToolInfo
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision

if TYPE_CHECKING:
    from daemon_runtime.mcp.pin_changes import PinChanges

# The JSON-RPC error for a denied request that is no tool call. It lies outside the range that MCP reserves.
DENIED = 4030

# Clients really do cache, and what we let through holds for one agent until its grant next changes.
NOT_CACHEABLE = {"ttlMs": 0, "cacheScope": "private"}
CRASHED = "an unexpected error stopped this request; an operator can find it in the log"

_MOST_CONTINUATIONS = 256
_CONTINUATION_SECONDS = 3600
WITHDRAWN = "the call ended before it could be decided"
NO_SCHEMA = "the server did not list its tools, so this call cannot be checked against its schema; try again"


def denial(call: Call, params: Message, decision: Decision, call_id: str | None) -> Message:
    """The `result` or the `error` of the response. Clients of every revision accept these shapes."""
    details = {"grantgate/decision": {"code": decision.code, "call_id": call_id}}
    # A client that asks for a task takes no result but a task's handle.
    if call.kind != "tool" or params.get("task") is not None:
        return {"error": {"code": DENIED, "message": f"grantgate: {decision.reason}", "data": details}}
    # A result, not an error, so that the model reads it.
    opening = "grantgate" if decision.code == "consent_pending" else "grantgate denied this call"
    content = [{"type": "text", "text": f"{opening}: {decision.reason}"}]
    return {"result": {"content": content, "isError": True, "resultType": "complete", "_meta": details}}


def needs_schema(decider: Decider, call: Call) -> bool:
    """Whether the call is denied when its server fails to list its tools."""
    return decider.mode == "enforced" or is_pinned(decider, call)


def record_crash(gate: Gate, call: Call, ticket: Ticket | None, has_run: bool) -> None:
    """For a call that met an unexpected error. The gate may be what fails, and the client still needs its answer."""
    with suppress(Exception):
        if ticket is not None and ticket.allowed:
            gate.finish(ticket, "unknown" if has_run else "error")
            return
        if ticket is not None and ticket.question:
            ticket.question.withdraw()
        gate.refuse(call, "internal_error", CRASHED)


def is_pinned(decider: Decider, call: Call) -> bool:
    return decider.route(call.kind, call.server, call.name).pin is not None


class PinWatch:
    """Finds out how a tool has changed, where it meets one that no longer fits its pin."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    @cached_property
    def _changes(self) -> "PinChanges":
        from daemon_runtime.mcp.pin_changes import PinChanges

        return PinChanges(self._gate.location)

    def _explain(self, decider: Decider, server: str, definition: Message) -> str:
        pin = decider.route("tool", server, definition["name"]).pin
        return self._changes.explain(server, definition, pin) if pin else ""

    def listed(self, decider: Decider, server: str, page: Message) -> None:
        """A changed tool is hidden, so there may never be a denial that tells of it."""
        for definition in named_tools(page):
            self._explain(decider, server, definition)

    def explained(self, decision: Decision, call: Call, definition_of: Callable[[str], Message | None]) -> Decision:
        if decision.code != "tool_changed" or (definition := definition_of(call.name)) is None:
            return decision
        change = self._explain(self._gate.decider(), call.server, definition)
        problem, _, remedy = decision.reason.rpartition("; ")
        return replace(decision, reason=f"{problem}: {change}; {remedy}") if change else decision


def filtered(method: str, result: Message, decider: Decider, server: str) -> Message | None:
    """The page to send in place of the server's, or None where the server's may pass."""
    kind, key, name_key = LISTS[method]
    items = result.get(key)
    shown = []
    for item in items if type(items) is list else ():
        if type(name := member(item, name_key)) is not str:
            continue
        if decider.shows(kind, server, name, ToolInfo.from_definition(item) if kind == "tool" else None):
            shown.append(item)
    if decider.mode != "enforced" and type(items) is list and len(shown) == len(items):
        return None
    hints = NOT_CACHEABLE if result.keys() & {*NOT_CACHEABLE, "resultType"} else {}
    return result | {key: shown} | hints


def outcome_of(result_type: str | None, is_error: bool | None, has_task: bool) -> Outcome:
    if has_task or result_type not in (None, "complete"):
        return "unknown"  # The work goes on, in a task or in another request.
    return "error" if is_error else "ok"


class Continuations:
    """Lets a call that was approved or paid for be sent again when its server answers `input_required`."""

    def __init__(self) -> None:
        # Calls that run side by side may be alike in all, the server's state included.
        self._expected: list[tuple[str, Ticket]] = []

    def expect(self, ticket: Ticket, params: Message, state: str | None) -> None:
        """One retry may follow, with the arguments that the client sent and the state that the server really gave."""
        if ticket.confirmed or ticket.paid:
            self._expected.append((_key(ticket.call, params, state), ticket))
            del self._expected[:-_MOST_CONTINUATIONS]

    def take(self, call: Call, params: Message) -> Ticket | None:
        if not self._expected or not params.keys() & {"requestState", "inputResponses"}:
            return None
        wanted, oldest = _key(call, params, params.get("requestState")), time.monotonic() - _CONTINUATION_SECONDS
        for index, (key, ticket) in enumerate(self._expected):
            if key == wanted and ticket.allowed_at > oldest:
                del self._expected[index]
                return ticket
        return None


def _key(call: Call, params: Message, state: object) -> str:
    return exact_json.digest([call.op, params.get("arguments") or {}, state])
