"""Claude Code's built-in tools at the gate: what a PreToolUse hook says, and `grantgate hook` itself."""

import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, get_args

import msgspec
from msgspec.structs import replace

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.gate.gate import Gate, Outcome, Ticket
from daemon_runtime.gate.guard_files import ProtectedFiles
from daemon_runtime.identity.claim import Claim
from daemon_runtime.policy.builtins import MCP_PREFIX, current_name
from daemon_runtime.policy.calls import BUILTIN, NETWORK, Call, ToolInfo, Workspace
from daemon_runtime.policy.decider import Decider

HookEvent = Mapping[str, Any]
_SessionIds = Annotated[list[str], msgspec.Meta(max_length=16)]

# These only send requests to servers, whose proxies decide and record them.
RESOURCE_TOOLS = ("ListMcpResourcesTool", "ReadMcpResourceTool", "ReadMcpResourceDirTool")
MOST_EVENT_BYTES = 64 << 20
PENDING = "consent_pending"

# What a dispatcher adds to an event. A refusal can only deny: the agent's host knows what the gate may not.
_OURS = _REFUSAL, _WORKSPACE, _CONNECTION, _OUTCOME, _PARKING, _CONVERSATION = (
    "grantgate_refusal", "grantgate_workspace", "grantgate_connection", "grantgate_outcome", "grantgate_parking",
    "grantgate_conversation",
)  # fmt: skip
_REFUSAL_CODES = ("protected", "ungated", "client_refused", "outside")
# Not every call's end is reported. Past this many, the oldest keeps the outcome `unknown`.
_MOST_OPEN_CALLS = 256
_USAGE = """usage: grantgate hook

A PreToolUse hook for Claude Code: reads one event on standard input, decides it under the grant of AGENT_SUB,
and records it. Any failure exits with 2, which denies the call."""


class HookGate:
    """One run's gate as its hook sees it. It remembers the allowed calls until it hears how they ended."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._open: dict[str, Ticket] = {}
        self._lock = threading.Lock()

    def answer(self, event: HookEvent, has_left: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
        """What the hook prints; None is silence. Waits for a person where the grant says to."""
        use_id = event.get("tool_use_id")
        if _OUTCOME in event:
            with self._lock:
                ticket = self._open.pop(str(use_id), None)
            if ticket and event[_OUTCOME] in get_args(Outcome):
                self._gate.finish(ticket, event[_OUTCOME], event.get("tool_response"))
            return None
        if _CONVERSATION in event:
            try:
                continues, joins = msgspec.convert(event[_CONVERSATION], tuple[_SessionIds, _SessionIds])
                self._gate.run_facts().follow(continues, joins, self._gate.decider())
            except (GrantgateError, msgspec.ValidationError) as error:
                return _output("deny", str(error))
            return None
        if (ticket := _begin(self._gate, event)) is None:
            return _output("defer", "it waits for approval") if _stays_pending(self._gate, event, has_left) else None
        if self._gate.wait(ticket, has_left).decision.code == PENDING and _PARKING in event:
            return _output("defer", ticket.reason)
        if ticket and current_name(ticket.call.name) == "Agent" and (decider := self._gate.decider()).held.subagents:
            # Without the note, all of the sub-agent's calls are denied.
            with suppress(GrantgateError):
                self._gate.run_facts().note_start(ticket.call, decider)
        if ticket and isinstance(use_id, str):
            with self._lock:
                # Without the arguments, which may be large.
                self._open[use_id[:256]] = replace(ticket, call=replace(ticket.call, arguments={}))
                if len(self._open) > _MOST_OPEN_CALLS:
                    del self._open[next(iter(self._open))]
        return _verdict(self._gate, ticket)


def in_workspace(event: HookEvent, workspace: Workspace) -> dict[str, Any]:
    """The client's event, with where it runs. Whatever it says in a dispatcher's name is dropped."""
    transcript = event.get("transcript_path")
    if isinstance(transcript, str) and transcript.endswith(f"/{event.get('session_id')}.jsonl"):
        # The client saves long results there, and tells the model to read them.
        results = f"{transcript.removesuffix('.jsonl')}/tool-results"
        workspace = replace(workspace, provided=(*workspace.provided, results))
    return {key: it for key, it in event.items() if key not in _OURS} | {_WORKSPACE: msgspec.to_builtins(workspace)}


def refused(event: HookEvent, code: str, reason: str, *, server: str | None = None) -> dict[str, Any]:
    """The event, marked so that the gate records a denial. With `server`, its `tool_name` is that server's."""
    return {**event, _REFUSAL: {"code": code, "reason": reason, "server": server}}


def parkable(event: HookEvent, server: str | None = None, tool: str | None = None) -> dict[str, Any]:
    """The event, marked so that a call whose approval stays pending is put off. For an MCP tool, with its names."""
    return {**event, _PARKING: [server, tool]}


def connection(call: Call, workspace: Workspace) -> dict[str, Any]:
    """An event for a connection out of the sandbox."""
    return in_workspace({"tool_name": call.name, "tool_input": call.arguments}, workspace) | {_CONNECTION: True}


def ended(use_id: str, outcome: Outcome, result: object = None) -> dict[str, Any]:
    """An event that says how an allowed call ended."""
    return {"tool_use_id": use_id, _OUTCOME: outcome, "tool_response": result}


def conversation(continues: list[str], joins: list[str]) -> dict[str, Any]:
    """An event that ties the run's marks to conversations. It can only add marks."""
    return {_CONVERSATION: [continues, joins]}


def _begin(gate: Gate, event: HookEvent) -> Ticket | None:
    """Returns at once. None for a call that a proxy will decide."""
    name, arguments, refusal = event.get("tool_name"), event.get("tool_input"), event.get(_REFUSAL)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        return _malformed(gate, name, "the event lacks `tool_name` or `tool_input`; send a PreToolUse event")
    is_proxied = refusal is None and _CONNECTION not in event and is_for_server(name)
    if is_proxied and event.get("agent_id") is None and not gate.decider().held.subagents:
        return None
    try:
        name, arguments, refusal = exact_json.decode(exact_json.encode([name, arguments, refusal]))
        workspace, cwd = msgspec.convert([event.get(_WORKSPACE), event.get("cwd")], tuple[Workspace | None, str | None])
    except (TypeError, msgspec.MsgspecError, *exact_json.DECODE_ERRORS):
        return _malformed(gate, name, "the call holds text that is not Unicode, or nests too deeply; send plain JSON")
    if workspace is None and cwd:
        # The client's own event, sent straight to a gateway.
        workspace = Workspace(cwd, os.path.expanduser("~"))
    call = Call(BUILTIN, name, arguments, kind="builtin", workspace=workspace, cwd=cwd or None)
    call.session_id = event.get("session_id")
    if _CONNECTION in event:
        call = replace(call, server=NETWORK, kind="network")
    decider = gate.decider()
    try:
        call.subagents = _caller(gate, decider, call, event)
        if is_proxied:
            from daemon_runtime.gate.run_facts import resource_use

            use_id = resource_use(arguments.get("uri")) if name in RESOURCE_TOOLS else str(event.get("tool_use_id"))
            # Unless the proxy finds this note, it denies the call.
            gate.run_facts().note_caller(call, use_id, decider)
            return None
    except GrantgateError as error:
        return gate.refuse(call, "no_policy", f"this call cannot be decided: {error}")
    return gate.begin(call, decider) if refusal is None else _refuse(gate, call, refusal)


def _stays_pending(gate: Gate, event: HookEvent, has_left: Callable[[], bool]) -> bool:
    """Holds an MCP call here, where it can be put off, rather than at its proxy, where it can only be denied."""
    try:
        server, tool = msgspec.convert(event.get(_PARKING), tuple[str, str])
        call = Call(server, tool, exact_json.decode(exact_json.encode(event["tool_input"])))
    except (TypeError, msgspec.MsgspecError, *exact_json.DECODE_ERRORS):
        return False
    call.session_id, decider = event.get("session_id"), gate.decider()
    # Only the proxy knows whether the tool is read-only, so a call that asks unless it is waits there.
    as_read_only = replace(call, tool=ToolInfo(read_only=True, digest=decider.route("tool", server, tool).pin or ""))
    if decider.decide(call).asks and not decider.decide(as_read_only).asks:
        return False
    return gate.foresee(call, has_left) is not None


def is_for_server(tool_name: str) -> bool:
    return tool_name.startswith(MCP_PREFIX) or tool_name in RESOURCE_TOOLS


def _caller(gate: Gate, decider: Decider, call: Call, event: HookEvent) -> tuple[str, ...] | None:
    """Under `--agent` the main agent has a type too, but no id."""
    if event.get("agent_id") is None:
        return ()
    agent_id, kind = ascii(event["agent_id"])[:256], event.get("agent_type")
    if not isinstance(kind, str) or not kind.isprintable():
        return None
    return gate.run_facts().chain_of(call, agent_id, kind, decider) if decider.held.subagents else (kind[:256],)


def _malformed(gate: Gate, name: object, reason: str) -> Ticket:
    return gate.refuse(Call(BUILTIN, ascii(name).strip("'"), {}, kind="builtin"), "malformed", reason)


def _refuse(gate: Gate, call: Call, refusal: object) -> Ticket:
    if not isinstance(refusal, dict) or refusal.get("code") not in _REFUSAL_CODES:
        return _malformed(gate, call.name, f"`{_REFUSAL}` is malformed; leave it out")
    if server := refusal.get("server"):
        call = replace(call, server=str(server)[:256], kind="tool", workspace=None, cwd=None)
    # The policy's own reason comes first: it names the remedy.
    decision = gate.decider().decide(call)
    if not decision.allowed:
        return gate.refuse(call, decision.code, decision.reason)
    return gate.refuse(call, refusal["code"], str(refusal.get("reason")))


def _verdict(gate: Gate, ticket: Ticket) -> dict[str, Any] | None:
    if not ticket.allowed:
        final = final_reason(gate.decider())
        return denial(ticket.reason) | ({"continue": False, "stopReason": final} if final else {})
    # An agent that is not enforced keeps the client's own permission rules, which an allow would overrule.
    if ticket.decision.mode != "enforced":
        return None
    return _output("allow", ticket.reason)


def final_reason(decider: Decider) -> str | None:
    """Why the agent should stop altogether. An outage denies its calls too, but may pass."""
    return decider.blocked.reason if decider.blocked and decider.blocked.code != "no_policy" else None


def denial(reason: str) -> dict[str, Any]:
    return _output("deny", f"grantgate denied this call: {reason}")


def denial_reason(output: Mapping[str, Any] | None) -> str | None:
    fields = (output or {}).get("hookSpecificOutput", {})
    return str(fields.get("permissionDecisionReason")) if fields.get("permissionDecision") == "deny" else None


def lets_run(output: Mapping[str, Any]) -> bool:
    return output.get("hookSpecificOutput", {}).get("permissionDecision") not in ("deny", "defer")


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


def _claim_of(event: HookEvent) -> Claim:
    """Each event has a process of its own, so the client's session stands for the run."""
    claim, session = Claim.from_environment(os.environ, of_client=True), event.get("session_id")
    if claim.run_id or not isinstance(session, str) or not session:
        return claim
    return replace(claim, run_id=f"session-{ascii(session)[1:-1][:64]}")


def main(arguments: list[str]) -> int:
    if arguments:
        print(_USAGE, file=sys.stdout if arguments[0] in ("-h", "--help") else sys.stderr)
        return 0 if arguments[0] in ("-h", "--help") else 2
    try:
        event = parse_event(sys.stdin.buffer.read(MOST_EVENT_BYTES + 1))
        folder = os.environ.get("CLAUDE_PROJECT_DIR") or str(event.get("cwd") or os.getcwd())
        event = in_workspace(event, Workspace(folder, os.path.expanduser("~")))
        with Gate(claim=_claim_of(event)) as gate:
            # No rules of ours thin out the results of a search here, as they do in a dispatched run.
            reason = ProtectedFiles([gate.location.home.path]).touched_by(event, above=True)
            output = HookGate(gate).answer(refused(event, "protected", reason) if reason else event)
    except (Exception, KeyboardInterrupt) as error:
        # To the client, every status but 2 means "no opinion".
        print(f"grantgate: {error or type(error).__name__}", file=sys.stderr)
        return 2
    if output:
        print(json.dumps(output))
    return 0
