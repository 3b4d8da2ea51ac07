"""Reads and writes JSON-RPC messages.

A client's message is parsed whole, since a fresh serialisation of what was checked is what gets forwarded. Of a
server's message only the envelope is parsed, and its own bytes go on.
"""

import os
import re
from collections.abc import Set
from typing import Any

import msgspec

from daemon_runtime.base import exact_json
from daemon_runtime.base.exact_json import MOST_DEPTH, is_too_deep
from daemon_runtime.mcp.requests import INVALID_PARAMS as INVALID_PARAMS
from daemon_runtime.mcp.requests import META_PREFIX as META_PREFIX
from daemon_runtime.mcp.requests import METHOD_NOT_FOUND as METHOD_NOT_FOUND
from daemon_runtime.mcp.requests import Message as Message
from daemon_runtime.mcp.requests import member as member
from mcp_tool_grant_proxy.framing import EDGE_BYTES, MOST_BYTES, Oversize

Id = int | str

_SHORT_BYTES = 4096

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
INTERNAL_ERROR = -32603
# Ours: a remote server may have got the request, but its answer never came.
LOST = 5020
SUBSCRIPTION_ID = META_PREFIX + "subscriptionId"

ENVELOPE_KEYS = frozenset(["jsonrpc", "id", "method", "params", "result", "error"])
_PARAMS_KEYS = frozenset([
    "name", "arguments", "uri", "ref", "type", "notifications", "resourceSubscriptions", "_meta", "capabilities",
    "inputResponses", "requestState", "task", "taskId", "taskIds",
])  # fmt: skip

_TOO_LARGE = f"the message is larger than {MOST_BYTES >> 20} MiB, the most that grantgate relays; send less at once"
_TOO_DEEP = f"the message is nested more than {MOST_DEPTH} deep, the most that grantgate relays; flatten it"
_ID = rb'"id"\s*:\s*(-?\d{1,30}|"[^"\\]{0,200}")'
_SCALAR_MEMBER = rb'"\w+"\s*:\s*"[^"\\]*"'


class Unreadable(Exception):
    """The peer's fault. `id` is that of the request or response, where it could be made out."""

    def __init__(self, code: int, text: str, id: Id | None = None) -> None:
        super().__init__(text)
        self.code, self.id = code, id


class Junk(Exception):
    """A server's line that is not JSON-RPC at all."""


def _edge_id(line: bytes | Oversize) -> Id | None:
    """Writers put the id before the large member or after it, among other scalars."""
    head, tail = (line.head, line.tail) if isinstance(line, Oversize) else (line[:EDGE_BYTES], line[-EDGE_BYTES:])
    found = re.match(rb"\s*\{\s*(?:%b\s*,\s*)*%b\s*," % (_SCALAR_MEMBER, _ID), head) or re.search(
        rb",\s*%b(?:\s*,\s*%b)*\s*\}\s*$" % (_ID, _SCALAR_MEMBER), tail
    )
    try:
        return msgspec.json.decode(found[1], type=Id) if found else None
    except exact_json.DECODE_ERRORS:
        return None


def read_client_line(line: bytes | Oversize) -> Any:
    if isinstance(line, Oversize):
        raise Unreadable(INVALID_REQUEST, _TOO_LARGE, _edge_id(line))
    try:
        value = exact_json.decode(line)
    except RecursionError:
        raise Unreadable(INVALID_REQUEST, _TOO_DEEP, _edge_id(line)) from None
    except exact_json.DECODE_ERRORS:
        text = (
            "the message is not JSON in UTF-8, or holds half of a surrogate pair; send one whole message on each line"
        )
        raise Unreadable(PARSE_ERROR, text, _edge_id(line)) from None
    # Counting brackets clears a short line sooner than a walk does. In a long one the walk is the quicker.
    may_be_deep = len(line) > _SHORT_BYTES or line.count(b"{") + line.count(b"[") > MOST_DEPTH
    if may_be_deep and type(value) in (dict, list) and is_too_deep(value):
        raise Unreadable(INVALID_REQUEST, _TOO_DEEP, _edge_id(line))
    return value


def has_twin_key(holder: Message, known: Set[str]) -> bool:
    """Go's JSON readers ignore case, so they would take `Name` in place of the `name` that we checked."""
    if holder.keys() <= known:
        return False
    folded = {key.casefold() for key in known}
    return any(key.casefold() in folded for key in holder.keys() - known)


def has_twin_param(params: Message) -> bool:
    if has_twin_key(params, _PARAMS_KEYS):
        return True
    inner = params.get("ref"), params.get("notifications")
    return inner != (None, None) and any(type(it) is dict and has_twin_key(it, _PARAMS_KEYS) for it in inner)


class Envelope(msgspec.Struct, gc=False):
    jsonrpc: str = ""
    id: Id | None = None
    method: str | None = None
    params: msgspec.Raw = msgspec.Raw()
    result: msgspec.Raw = msgspec.Raw()
    error: msgspec.Raw = msgspec.Raw()
    vervain: str | None = None
    call_id: Id | None = None


class CallResult(msgspec.Struct, rename="camel", gc=False):
    is_error: bool | None = None
    result_type: str | None = None
    request_state: str | None = None
    task: msgspec.Raw = msgspec.Raw()


_decode_envelope = msgspec.json.Decoder(Envelope).decode
_decode_server_line = msgspec.json.Decoder(Envelope | list[msgspec.Raw]).decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
decode_call_result = msgspec.json.Decoder(CallResult).decode


def _mend_surrogates(line: bytes) -> bytes:
    """Node cuts strings in the middle of a pair, which msgspec refuses. Only our own reading is mended."""
    escape = rb"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F]..)"
    return re.sub(escape, lambda match: rb"\ufffd" if match[1] else match[0], line)


def read_server_line(line: bytes | Oversize) -> Envelope | list[msgspec.Raw]:
    if isinstance(line, Oversize):
        raise Unreadable(INTERNAL_ERROR, f"the server's answer: {_TOO_LARGE}", _edge_id(line))
    try:
        try:
            return _decode_server_line(line)
        except msgspec.DecodeError:
            return _decode_envelope(_mend_surrogates(line))
    except RecursionError:
        raise Unreadable(
            INTERNAL_ERROR, "the server's answer is nested too deeply to read; mend the server", _edge_id(line)
        ) from None
    except exact_json.DECODE_ERRORS:
        if b'"jsonrpc"' in line and (id := _edge_id(line)) is not None and b'"method"' not in line[:EDGE_BYTES]:
            raise Unreadable(INTERNAL_ERROR, "the server's answer is not valid JSON; mend the server", id) from None
        raise Junk from None


def read_object(raw: msgspec.Raw) -> Message:
    """A server's `params`, `result` or `error`, for the few that we look into. Empty if it is no object."""
    try:
        value = exact_json.decode(bytes(raw).decode(errors="replace"))
    except exact_json.DECODE_ERRORS:
        return {}
    return value if type(value) is dict and not is_too_deep(value) else {}


def overwritten(id: Id, result: msgspec.Raw, members: Message) -> bytes | None:
    """A response with other values for those of `members` that `result` has. None if it has none of them."""
    try:
        present = _decode_members(result)
    except msgspec.ValidationError:
        return None
    if not present.keys() & members:
        return None
    return response(id, present | members).replace(b"\r", b"")


def is_id(value: object) -> bool:
    return type(value) is int or type(value) is str


def own_id() -> str:
    return f"grantgate-{os.urandom(8).hex()}"


def line_of(message: Message) -> bytes:
    return exact_json.encode_lines((message,))


def request(id: Id, method: str, params: Message) -> bytes:
    return line_of({"jsonrpc": "2.0", "id": id, "method": method, "params": params})


def notification(method: str, params: Message | None = None) -> bytes:
    return line_of({"jsonrpc": "2.0", "method": method, **({"params": params} if params else {})})


def reply(id: Id | None, body: Message) -> bytes:
    """`body` holds the `result` or the `error`."""
    return line_of({"jsonrpc": "2.0", "id": id, **body})


def response(id: Id, result: Message) -> bytes:
    return reply(id, {"result": result})


def error(id: Id | None, code: int, text: str) -> bytes:
    return reply(id, {"error": {"code": code, "message": f"grantgate: {text}"}})
