"""The headers of Streamable HTTP, as the bridge writes them and the gateway checks them."""

from base64 import b64decode, b64encode
from decimal import Decimal
from typing import Any

from daemon_runtime.mcp.remote.credentials import HEADER_NAME
from daemon_runtime.mcp.requests import CALLS
from mcp_tool_grant_proxy.messages import META_PREFIX, Message, member

SESSION = "mcp-session-id"
VERSION = "mcp-protocol-version"
METHOD = "mcp-method"
NAME = "mcp-name"
JSON = "application/json"
EVENTS = "text/event-stream"
HEADER_MISMATCH = -32020

VERSION_KEY = META_PREFIX + "protocolVersion"

# Where an argument is, and the header that repeats it.
Mirror = tuple[tuple[str, ...], str]


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def is_stateless(message: Any) -> bool:
    """From revision 2026-07-28 on, each request names its own version and belongs to no session."""
    return member(message, "params", "_meta", VERSION_KEY) is not None


def header_value(text: str) -> str:
    is_plain = text.isascii() and text.isprintable() and text == text.strip()
    if is_plain and not (text.startswith("=?base64?") and text.endswith("?=")):
        return text
    return f"=?base64?{b64encode(text.encode()).decode()}?="


def header_text(value: str) -> str | None:
    """Undoes `header_value`. None for a broken one."""
    if not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return b64decode(value[len("=?base64?") : -2], validate=True).decode()
    except ValueError:
        return None


def routing_headers(message: Message) -> dict[str, str]:
    """What a stateless request repeats of its body."""
    method, params = message["method"], message["params"]
    values = {VERSION: params["_meta"][VERSION_KEY], METHOD: method}
    if method in CALLS:
        values[NAME] = params.get(CALLS[method][1])
    elif method.startswith("tasks/"):
        values[NAME] = params.get("taskId")
    return {name: header_value(value) for name, value in values.items() if type(value) is str}


def mirrors(schema: Any, path: tuple[str, ...] = ()) -> list[Mirror]:
    """The arguments that a schema wants repeated in headers, so that a load balancer can route by them."""
    name, properties = member(schema, "x-mcp-header"), member(schema, "properties")
    found = [(path, f"mcp-param-{name.lower()}")] if path and type(name) is str and HEADER_NAME.fullmatch(name) else []
    for key, inner in properties.items() if type(properties) is dict else ():
        found += mirrors(inner, (*path, key))
    return found


def mirror_headers(params: Message, wanted: list[Mirror]) -> dict[str, str]:
    values = {name: member(params, "arguments", *path) for path, name in wanted}
    return {
        name: str(value).lower() if type(value) is bool else header_value(str(value))
        for name, value in values.items()
        if isinstance(value, str | int | Decimal)
    }
