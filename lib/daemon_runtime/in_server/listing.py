"""What this server says of its own tools, exactly as a client would hear it."""

import time
from dataclasses import replace
from typing import Any

from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from pydantic import BaseModel

from daemon_runtime.mcp.requests import Message, protocol_meta
from daemon_runtime.mcp.tool_pages import ToolPages
from daemon_runtime.policy.calls import ToolInfo

# A server can change its tools without a word, and listing a thousand for each call would be slow.
_FRESH_SECONDS = 1.0


def as_message(result: HandlerResult) -> Message:
    """Only a middleware that answers by itself returns a model."""
    if isinstance(result, BaseModel):
        return result.model_dump(by_alias=True, mode="json", exclude_none=True)
    return result or {}


class OwnTools:
    def __init__(self) -> None:
        self._by_version: dict[str, tuple[float, dict[str, Message]]] = {}

    async def tool(self, name: str, ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> ToolInfo:
        listed_at, definitions = self._by_version.get(ctx.protocol_version, (0.0, {}))
        if name not in definitions or time.monotonic() - listed_at > _FRESH_SECONDS:

            async def ask(cursor: Message) -> Message:
                params = protocol_meta(ctx.params) | cursor
                return as_message(await call_next(replace(ctx, method="tools/list", params=params)))

            definitions = {tool["name"]: tool for tool in await ToolPages().read(ask)}
            self._by_version[ctx.protocol_version] = time.monotonic(), definitions
        return ToolInfo.from_definition(definitions[name]) if name in definitions else ToolInfo()
