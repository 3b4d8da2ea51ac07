"""What the server says of its tools: learned from the client's listings, or from one of our own."""

from daemon_runtime.mcp.requests import protocol_meta
from daemon_runtime.mcp.tool_pages import LISTING_SECONDS, ToolCache, ToolPages
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.messages import Envelope, Message

_MOST_FRESH_SECONDS = 60.0


class Catalog:
    def __init__(self) -> None:
        self.tools = ToolCache(_MOST_FRESH_SECONDS)
        self.request_id: str | None = None
        """Of our own `tools/list` that is under way."""
        self.deadline = 0.0
        self._params: Message = {}
        self._pages: ToolPages | None = None
        self._last_page: tuple[bytes, Message] = b"", {}

    def forget(self) -> None:
        self.tools.forget()
        self._pages = None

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
            # A server whose `ttlMs` is 0 is asked before each call, and mostly says the same.
            if (text := bytes(answer.result)) != self._last_page[0]:
                self._last_page = text, messages.read_object(answer.result)
            self._pages.add(self._last_page[1], answer.error and messages.read_object(answer.error).get("code"))
        if self._pages.next_params is not None:
            return self._page(self._pages.next_params)
        self.tools.learn_all(self._pages, now)
        self._pages = None
        return None
