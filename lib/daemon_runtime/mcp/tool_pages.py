"""Follows a server's `tools/list` through its pages."""

from collections.abc import Awaitable, Callable

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.mcp.requests import METHOD_NOT_FOUND, Message, member

MOST_TOOLS = 100_000
# As long as Claude Code gives a server to start, which a call may have to wait for.
LISTING_SECONDS = 30.0


class ListingFailed(GrantgateError):
    pass


def named_tools(page: Message) -> list[Message]:
    tools = page.get("tools")
    return [tool for tool in tools if type(member(tool, "name")) is str] if type(tools) is list else []


class ToolPages:
    def __init__(self) -> None:
        self.definitions: list[Message] = []
        self.next_params: Message | None = {}
        """What to ask for next. None once the list is whole."""

    def add(self, page: Message, error_code: object = None) -> None:
        # A server without `tools/list` has no tools to describe.
        if type(page.get("tools")) is not list and (error_code != METHOD_NOT_FOUND or self.next_params):
            raise ListingFailed("its answer holds no list of tools")
        self.definitions += named_tools(page)
        if len(self.definitions) > MOST_TOOLS:
            raise ListingFailed(f"it lists more than {MOST_TOOLS:,}")
        # An empty cursor is a valid one.
        self.next_params = {"cursor": cursor} if type(cursor := page.get("nextCursor")) is str else None

    async def read(self, ask: Callable[[Message], Awaitable[Message]]) -> list[Message]:
        """For callers on the SDK, whose `ask` raises an error that has a JSON-RPC `code`."""
        while self.next_params is not None:
            try:
                self.add(await ask(self.next_params))
            except Exception as error:
                if getattr(error, "code", None) != METHOD_NOT_FOUND:
                    raise
                self.add({}, METHOD_NOT_FOUND)
        return self.definitions
