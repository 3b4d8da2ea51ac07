"""What the client gets back: denials and filtered lists; and what a server's result says of its call."""

import time
from collections.abc import Callable
from typing import Any

from daemon_runtime.base import exact_json
from daemon_runtime.gate.gate import Outcome, Ticket
from daemon_runtime.mcp.requests import LISTS, Message, member
from daemon_runtime.policy.calls import Call, ToolInfo
from daemon_runtime.policy.decision import Decider

# The JSON-RPC error for a denied request that is no tool call. It lies outside the range that MCP reserves.
DENIED = 4030

_MOST_CONTINUATIONS = 256
_CONTINUATION_SECONDS = 3600
_MOST_ROUNDS = 10


def denial_result(code: str, reason: str, call_id: str | None) -> Message:
    """A result, not an error, so that the model reads it. Clients of every revision accept this one shape."""
    return {
        "content": [{"type": "text", "text": f"grantgate denied this call: {reason}"}],
        "isError": True,
        "resultType": "complete",
        "_meta": {"grantgate/decision": {"code": code, "call_id": call_id}},
    }


def filtered(
    method: str, result: Message, decider: Decider, server: str, tool_of: Callable[[Any], ToolInfo | None]
) -> Message | None:
    """The page to send in place of the server's, or None where the server's may pass."""
    kind, key, name_key = LISTS[method]
    items = result.get(key)
    shown = []
    for item in items if type(items) is list else ():
        tool = tool_of(item) if kind == "tool" else None
        name = member(item, name_key)
        if type(name) is str and decider.shows(kind, server, name, tool):
            shown.append(item)
    if decider.mode != "enforced" and type(items) is list and len(shown) == len(items):
        return None
    # Clients really do cache, and this page holds for one agent until its grant next changes.
    hints = {"ttlMs": 0, "cacheScope": "private"} if result.keys() & {"ttlMs", "cacheScope", "resultType"} else {}
    return result | {key: shown} | hints


def outcome_of(result_type: str | None, is_error: bool | None, has_task: bool) -> Outcome:
    if has_task or result_type not in (None, "complete"):
        return "unknown"  # The work goes on, in a task or in another request.
    return "error" if is_error else "ok"


class Continuations:
    """Lets a call that was approved or paid for be sent again when its server answers `input_required`."""

    def __init__(self) -> None:
        self._expected: dict[str, Ticket] = {}

    def expect(self, ticket: Ticket, state: str | None) -> None:
        """One retry may follow, with these arguments and the state that the server really gave."""
        if (ticket.confirmed or ticket.paid) and ticket.round < _MOST_ROUNDS:
            self._expected[_key(ticket.call, state)] = ticket
            if len(self._expected) > _MOST_CONTINUATIONS:
                del self._expected[next(iter(self._expected))]

    def take(self, call: Call, params: Message) -> Ticket | None:
        if not self._expected or not params.keys() & {"requestState", "inputResponses"}:
            return None
        found = self._expected.pop(_key(call, params.get("requestState")), None)
        return found if found and time.monotonic() - found.allowed_at < _CONTINUATION_SECONDS else None


def _key(call: Call, state: object) -> str:
    return exact_json.digest([call.op, call.arguments, state])
