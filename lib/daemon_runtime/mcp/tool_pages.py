"""Follows a server's `tools/list` through its pages, and keeps what it says for as long as the server allows."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from math import inf

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.mcp.requests import METHOD_NOT_FOUND, Message, member
from daemon_runtime.policy.calls import ToolInfo

MOST_TOOLS = 100_000
# Of mcp__SERVER__TOOL. `claude` drops a tool with a longer name.
LONGEST_TOOL_NAME = 128
# As long as Claude Code gives a server to start, which a call may have to wait for.
LISTING_SECONDS = 30.0
# While a person is asked about a pinned tool, its definition is fetched again once it has been stale for this long.
RECHECK_SECONDS = 1.0
# For this long after a whole listing, a tool that was not in it is taken to have no schema.
_UNLISTED_SECONDS = 5.0


class ListingFailed(GrantgateError):
    pass


def named_tools(page: Message) -> list[Message]:
    tools = page.get("tools")
    return [tool for tool in tools if type(member(tool, "name")) is str] if type(tools) is list else []


def long_name_warning(server: str, tool: str) -> str | None:
    if len(f"mcp__{server}__{tool}") <= LONGEST_TOOL_NAME:
        return None
    cause = f"its full name is over {LONGEST_TOOL_NAME} characters"
    return f"claude will not offer the tool {server}:{tool[:200]}, since {cause}; shorten the server's name"


def _fresh_seconds(page: Message) -> float:
    """Revisions before 2026-07-28 give no `ttlMs`. One that cannot be read counts as 0."""
    ttl = page.get("ttlMs", inf)
    return float(max(0, min(ttl, 10**12))) / 1000 if isinstance(ttl, int | float | Decimal) else 0.0


class ToolPages:
    def __init__(self) -> None:
        self.definitions: list[Message] = []
        self.fresh_seconds = inf
        self.next_params: Message | None = {}
        """What to ask for next. None once the list is whole."""

    def add(self, page: Message, error_code: object = None) -> None:
        # A server without `tools/list` has no tools to describe.
        if type(page.get("tools")) is not list and (error_code != METHOD_NOT_FOUND or self.next_params):
            raise ListingFailed("its answer holds no list of tools")
        self.definitions += named_tools(page)
        self.fresh_seconds = min(self.fresh_seconds, _fresh_seconds(page))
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


class ToolCache:
    """A server can change its tools without a notice, so nothing is kept for longer than `most_seconds`."""

    def __init__(self, most_seconds: float) -> None:
        self._most_seconds = most_seconds
        # By name: until when it is fresh, its definition, and what that says, which is read when a call first needs it.
        self._tools: dict[str, tuple[float, Message, ToolInfo | None]] = {}
        self._whole_until = -inf

    def get(self, name: str, now: float) -> ToolInfo | None:
        """None if the server has to be asked. What was learned at `now` counts, also with a `ttlMs` of 0."""
        if name not in self._tools:
            return ToolInfo() if now <= self._whole_until else None
        until, definition, tool = self._tools[name]
        if now > until:
            return None
        if tool is None:
            self._tools[name] = until, definition, (tool := ToolInfo.from_definition(definition))
        return tool

    def definition(self, name: str) -> Message | None:
        """The last that was heard, fresh or not."""
        return self._tools[name][1] if name in self._tools else None

    def learn_page(self, page: Message, now: float) -> None:
        if len(self._tools) > MOST_TOOLS:
            self.forget()
        self._keep(named_tools(page), now + min(_fresh_seconds(page), self._most_seconds))

    def learn_all(self, pages: ToolPages, now: float) -> None:
        seconds = min(pages.fresh_seconds, self._most_seconds)
        before, self._tools, self._whole_until = self._tools, {}, now + min(seconds, _UNLISTED_SECONDS)
        self._keep(pages.definitions, now + seconds)
        for name, (_, definition, tool) in before.items():
            if tool and self.definition(name) is definition:
                self._tools[name] = now + seconds, definition, tool

    def _keep(self, definitions: list[Message], until: float) -> None:
        self._tools |= {definition["name"]: (until, definition, None) for definition in definitions}

    def forget(self) -> None:
        self._tools, self._whole_until = {}, -inf
