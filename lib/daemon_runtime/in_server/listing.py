"""What this server says of its own tools, exactly as a client would hear it."""

import logging
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

import anyio
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from pydantic import BaseModel

from daemon_runtime.mcp.requests import Message, protocol_meta
from daemon_runtime.mcp.tool_pages import LISTING_SECONDS, ToolCache, ToolPages
from daemon_runtime.policy.calls import ToolInfo

log = logging.getLogger(__name__)
# The most, whatever `ttlMs` says: no notice of a change passes through a middleware.
_FRESH_SECONDS = 1.0


def as_message(result: HandlerResult) -> Message:
    """Only a middleware that answers by itself returns a model."""
    if isinstance(result, BaseModel):
        return result.model_dump(by_alias=True, mode="json", exclude_none=True)
    return result or {}


class OwnTools:
    def __init__(self) -> None:
        self._by_version: defaultdict[str, ToolCache] = defaultdict(lambda: ToolCache(_FRESH_SECONDS))

    def definition(self, version: str, name: str) -> Message | None:
        return self._by_version[version].definition(name)

    async def tool(self, name: str, ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> ToolInfo | None:
        """None if the server fails to list its tools."""

        async def ask(cursor: Message) -> Message:
            params = protocol_meta(ctx.params) | cursor
            return as_message(await call_next(replace(ctx, method="tools/list", params=params)))

        cache, pages = self._by_version[ctx.protocol_version], ToolPages()
        if tool := cache.get(name, time.monotonic()):
            return tool
        try:
            with anyio.fail_after(LISTING_SECONDS):
                await pages.read(ask)
        except Exception:
            log.exception("the server did not list its tools")
            return None
        cache.learn_all(pages, now := time.monotonic())
        return cache.get(name, now)
