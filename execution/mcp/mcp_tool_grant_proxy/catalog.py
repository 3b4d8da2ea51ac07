"""What the server says of its tools: learned from the client's listings, or from one of our own."""

import os
from typing import Any

from daemon_runtime.policy.calls import ToolInfo
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.messages import Envelope, Message

# Servers under `npx` are slow to start, and a call may be the first thing that they are sent.
LISTING_SECONDS = 30.0
# For this long after a whole listing, a tool that was not in it is taken to have no schema.
_UNLISTED_SECONDS = 5.0
_MOST_TOOLS = 100_000


class ListingFailed(Exception):
    pass


class Catalog:
    def __init__(self) -> None:
        self.tools: dict[str, ToolInfo] = {}
        self.request_id: str | None = None
        """Of our own `tools/list` that is under way."""
        self.deadline = 0.0
        self._params: Message = {}
        self._outdated = False
        self._whole_at = -_UNLISTED_SECONDS

    def unlisted(self, now: float) -> ToolInfo | None:
        return ToolInfo() if now - self._whole_at < _UNLISTED_SECONDS else None

    def learn(self, definition: Any) -> ToolInfo | None:
        if type(messages.member(definition, "name")) is not str:
            return None
        if len(self.tools) >= _MOST_TOOLS:
            self.forget()
        tool = self.tools[definition["name"]] = ToolInfo.from_definition(definition)
        return tool

    def forget(self) -> None:
        self.tools.clear()
        self._outdated, self._whole_at = True, -_UNLISTED_SECONDS

    def start_listing(self, call_params: Message, now: float) -> bytes:
        """Speaks in the era of the call that needs the list: a server may refuse any other."""
        meta = call_params.get("_meta")
        era = (
            {key: value for key, value in meta.items() if key.startswith(messages.META_PREFIX)}
            if type(meta) is dict
            else {}
        )
        self._params, self.deadline = (
            {"_meta": era} if messages.META_PREFIX + "protocolVersion" in era else {},
            now + LISTING_SECONDS,
        )
        return self._first_page()

    def _first_page(self) -> bytes:
        self._outdated = False
        return self._page({})

    def _page(self, cursor: Message) -> bytes:
        self.request_id = f"grantgate-{os.urandom(8).hex()}"
        return messages.request(self.request_id, "tools/list", self._params | cursor)

    def continue_listing(self, answer: Envelope, now: float) -> bytes | None:
        """The request for the next page, or None once the list is whole."""
        self.request_id = None
        result = messages.read_object(answer.result)
        # A server without `tools/list` has no schemas.
        if messages.read_object(answer.error).get("code") != messages.METHOD_NOT_FOUND:
            if type(result.get("tools")) is not list:
                raise ListingFailed
            for definition in result["tools"]:
                self.learn(definition)
        if self._outdated:
            return self._first_page()
        if type(result.get("nextCursor")) is str:
            return self._page({"cursor": result["nextCursor"]})
        self._whole_at = now
        return None
