"""What this server says of its own tools, exactly as a client would hear it."""

import time
from dataclasses import replace
from typing import Any

from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.types import METHOD_NOT_FOUND
from pydantic import BaseModel

from daemon_runtime.mcp.requests import Message, member
from daemon_runtime.policy.calls import ToolInfo

# A server can change its tools without a word, and listing a thousand for each call would be slow.
_FRESH_SECONDS = 1.0


def as_message(result: HandlerResult) -> Message:
    """Only a middleware that answers by itself returns a model."""
    if isinstance(result, BaseModel):
        return result.model_dump(by_alias=True, mode="json", exclude_none=True)
    return result or {}


class Listing:
    def __init__(self) -> None:
        self._by_version: dict[str, tuple[float, dict[str, Message]]] = {}

    async def tool(self, name: str, ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> ToolInfo:
        listed_at, definitions = self._by_version.get(ctx.protocol_version, (0.0, {}))
        if name not in definitions or time.monotonic() - listed_at > _FRESH_SECONDS:
            definitions = await _list_tools(ctx, call_next)
            self._by_version[ctx.protocol_version] = time.monotonic(), definitions
        return ToolInfo.from_definition(definitions[name]) if name in definitions else ToolInfo()


async def _list_tools(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> dict[str, Message]:
    meta = member(ctx.params, "_meta")
    params: Message = {"_meta": meta} if meta else {}
    definitions: dict[str, Message] = {}
    while True:
        try:
            page = as_message(await call_next(replace(ctx, method="tools/list", params=params)))
        except MCPError as error:
            if error.code == METHOD_NOT_FOUND:
                return {}
            raise
        definitions |= {tool["name"]: tool for tool in page["tools"]}
        if page.get("nextCursor") is None:
            return definitions
        params = params | {"cursor": page["nextCursor"]}
