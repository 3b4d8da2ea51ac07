"""What the server says of its tools: learned from the client's listings, or from one of our own."""

from typing import Any

from daemon_runtime.mcp.requests import protocol_meta
from daemon_runtime.mcp.tool_pages import LISTING_SECONDS, MOST_TOOLS, ToolPages
from daemon_runtime.policy.calls import ToolInfo
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.messages import Envelope, Message

# For this long after a whole listing, a tool that was not in it is taken to have no schema.
_UNLISTED_SECONDS = 5.0


class Catalog:
    def __init__(self) -> None:
        self.tools: dict[str, ToolInfo] = {}
        self.request_id: str | None = None
        """Of our own `tools/list` that is under way."""
        self.deadline = 0.0
        self._params: Message = {}
        self._pages: ToolPages | None = None
        self._whole_at = -_UNLISTED_SECONDS

    def unlisted(self, now: float) -> ToolInfo | None:
        return ToolInfo() if now - self._whole_at < _UNLISTED_SECONDS else None

    def learn(self, definition: Any) -> ToolInfo | None:
        if type(messages.member(definition, "name")) is not str:
            return None
        if len(self.tools) >= MOST_TOOLS:
            self.forget()
        tool = self.tools[definition["name"]] = ToolInfo.from_definition(definition)
        return tool

    def forget(self) -> None:
        self.tools.clear()
        self._pages, self._whole_at = None, -_UNLISTED_SECONDS

    def start_listing(self, call_params: Message, now: float) -> bytes:
        self._params, self.deadline, self._pages = protocol_meta(call_params), now + LISTING_SECONDS, ToolPages()
        return self._page({})

    def _page(self, cursor: Message) -> bytes:
        self.request_id = messages.own_id()
        return messages.request(self.request_id, "tools/list", self._params | cursor)

    def continue_listing(self, answer: Envelope, now: float) -> bytes | None:
        """The request for the next page, or None once the list is whole. Raises ListingFailed."""
        self.request_id = None
        if self._pages is None:  # The list changed meanwhile.
            self._pages = ToolPages()
        else:
            self._pages.add(messages.read_object(answer.result), messages.read_object(answer.error).get("code"))
        if self._pages.next_params is not None:
            return self._page(self._pages.next_params)
        for definition in self._pages.definitions:
            self.learn(definition)
        self._pages, self._whole_at = None, now
        return None
