"""Claude Code's built-in tools at the gate: what a PreToolUse hook says, and `grantgate hook` itself."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import EncodeError

from daemon_runtime.base import exact_json
from daemon_runtime.gate.gate import Gate, Ticket
from daemon_runtime.gate.guard_files import ProtectedFiles
from daemon_runtime.policy.builtins import MCP_PREFIX
from daemon_runtime.policy.calls import BUILTIN, Call, Workspace
from daemon_runtime.policy.decider import Decider

HookEvent = Mapping[str, Any]

# These only send requests to servers, whose proxies decide and record them.
RESOURCE_TOOLS = ("ListMcpResourcesTool", "ReadMcpResourceTool")
MOST_EVENT_BYTES = 64 << 20

# The agent's host knows what the gate may not, such as which of its files are protected. It can only deny.
_REFUSAL = "grantgate_refusal"
_REFUSAL_CODES = ("protected", "ungated", "client_refused")
_USAGE = """usage: grantgate hook

A PreToolUse hook for Claude Code: reads one event on standard input, decides it under the grant of AGENT_SUB,
and records it. Any failure exits with 2, which denies the call."""


def answer(gate: Gate, event: HookEvent, has_left: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
    """What the hook prints for one PreToolUse event; None is silence. Waits for a person where the grant says to."""
    ticket = settle(gate, event, has_left)
    return None if ticket is None else verdict(gate, ticket)


def settle(gate: Gate, event: HookEvent, has_left: Callable[[], bool]) -> Ticket | None:
    ticket = _begin(gate, event)
    return None if ticket is None else gate.wait(ticket, has_left)


def refused(event: HookEvent, code: str, reason: str, *, server: str | None = None) -> dict[str, Any]:
    """The event, marked so that the gate records a denial. With `server`, its `tool_name` is that server's."""
    return {**event, _REFUSAL: {"code": code, "reason": reason, "server": server}}


def _begin(gate: Gate, event: HookEvent) -> Ticket | None:
    """Returns at once. None for a call that a proxy will decide."""
    name, arguments, refusal = event.get("tool_name"), event.get("tool_input"), event.get(_REFUSAL)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        return _malformed(gate, name, "the event lacks `tool_name` or `tool_input`; send a PreToolUse event")
    if refusal is None and (name.startswith(MCP_PREFIX) or name in RESOURCE_TOOLS):
        return None
    try:
        name, arguments, refusal = exact_json.decode(exact_json.encode([name, arguments, refusal]))
    except (TypeError, EncodeError, *exact_json.DECODE_ERRORS):
        return _malformed(gate, name, "the call holds text that is not Unicode, or nests too deeply; send plain JSON")
    call = Call(BUILTIN, name, arguments, kind="builtin", cwd=cwd if isinstance(cwd := event.get("cwd"), str) else None)
    call.workspace = Workspace(call.cwd, os.path.expanduser("~")) if call.cwd else None
    if refusal is not None:
        return _refuse(gate, call, refusal)
    if reason := ProtectedFiles([gate.location.home.path]).touched_by(event):
        return gate.refuse(call, "protected", reason)
    return gate.begin(call)


def _malformed(gate: Gate, name: object, reason: str) -> Ticket:
    return gate.refuse(Call(BUILTIN, ascii(name).strip("'"), {}, kind="builtin"), "malformed", reason)


def _refuse(gate: Gate, call: Call, refusal: object) -> Ticket:
    if not isinstance(refusal, dict) or refusal.get("code") not in _REFUSAL_CODES:
        return _malformed(gate, call.name, f"`{_REFUSAL}` is malformed; leave it out")
    if server := refusal.get("server"):
        call = Call(str(server)[:256], call.name, call.arguments)
    # The policy's own reason comes first: it names the remedy.
    decision = gate.decider().decide(call)
    if not decision.allowed:
        return gate.refuse(call, decision.code, decision.reason)
    return gate.refuse(call, refusal["code"], str(refusal.get("reason")))


def verdict(gate: Gate, ticket: Ticket) -> dict[str, Any] | None:
    if not ticket.allowed:
        final = final_reason(gate.decider())
        return denial(ticket.reason) | ({"continue": False, "stopReason": final} if final else {})
    # An allow would overrule the client's own permission rules.
    if ticket.decision.mode != "enforced":
        return None
    return _output("allow", ticket.reason)


def final_reason(decider: Decider) -> str | None:
    """Why the agent should stop altogether. An outage denies its calls too, but may pass."""
    return decider.blocked.reason if decider.blocked and decider.blocked.code != "no_policy" else None


def denial(reason: str) -> dict[str, Any]:
    return _output("deny", f"grantgate denied this call: {reason}")


def _output(decision: str, reason: str) -> dict[str, Any]:
    fields = {"hookEventName": "PreToolUse", "permissionDecision": decision, "permissionDecisionReason": reason}
    return {"hookSpecificOutput": fields}


def json_object(text: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def parse_event(data: bytes) -> HookEvent:
    """An unreadable event reads as an empty one, which is denied and recorded."""
    try:
        event = exact_json.decode(data) if len(data) <= MOST_EVENT_BYTES else None
    except exact_json.DECODE_ERRORS:
        event = None
    return event if isinstance(event, dict) else {}


def main(arguments: list[str]) -> int:
    if arguments:
        print(_USAGE, file=sys.stdout if arguments[0] in ("-h", "--help") else sys.stderr)
        return 0 if arguments[0] in ("-h", "--help") else 2
    try:
        event = parse_event(sys.stdin.buffer.read(MOST_EVENT_BYTES + 1))
        with Gate() as gate:
            # No rules of ours thin out the results of a search here, as they do in a dispatched run.
            reason = ProtectedFiles([gate.location.home.path]).touched_by(event, above=True)
            output = answer(gate, refused(event, "protected", reason) if reason else event)
    except (Exception, KeyboardInterrupt) as error:
        # To the client, every status but 2 means "no opinion".
        print(f"grantgate: {error or type(error).__name__}", file=sys.stderr)
        return 2
    if output:
        print(json.dumps(output))
    return 0
