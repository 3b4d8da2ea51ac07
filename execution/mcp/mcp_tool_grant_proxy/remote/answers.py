"""Finds JSON-RPC messages in what a remote server sends."""

from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.messages import Envelope, Id, Junk, Unreadable
from mcp_tool_grant_proxy.remote.endpoint import RemoteFailure

AnswerLine = tuple[Envelope, bytes]


def as_answer(message: Envelope, line: bytes, id: Id) -> AnswerLine | None:
    if message.method is not None or message.vervain is not None:
        return None
    if message.id is None and message.error:
        return message, messages.reply(id, {"error": messages.read_object(message.error)})
    is_answer = message.id == id and message.jsonrpc == "2.0" and (message.result or message.error)
    return (message, line) if is_answer else None


def parse(data: bytes) -> list[tuple[Envelope, bytes]]:
    # In valid JSON a line break can only be white space.
    line = data.replace(b"\n", b" ") + b"\n"
    try:
        message = messages.read_server_line(line)
    except Junk:
        return []
    except Unreadable as unreadable:
        raise RemoteFailure(str(unreadable), messages.LOST) from None
    if isinstance(message, Envelope):
        return [(message, line)]
    return [found for part in map(bytes, message) if part.startswith(b"{") for found in parse(part)]
