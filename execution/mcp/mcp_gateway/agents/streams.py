"""The way from a session's thread to one HTTP response."""

import asyncio
from collections import deque
from collections.abc import Callable

from mcp_gateway.agents.backlog import Backlog


class Stream:
    """`put` is for the session's thread, and the rest for the web server's loop."""

    def __init__(self, backlog: Backlog, takes_events: bool, on_caught_up: Callable[[], None]) -> None:
        self.takes_events = takes_events
        """The client accepts server-sent events, and so more than its answers."""
        self.lines: deque[bytes] = deque()
        self.ended = self.has_events = self.abandoned = False
        self.error_code: int | None = None
        self._backlog, self._on_caught_up = backlog, on_caught_up
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    def put(self, line: bytes, *, is_event: bool = False, is_last: bool = False) -> None:
        self._backlog.put += len(line)
        self._loop.call_soon_threadsafe(self._arrive, line, is_event, is_last)

    def _arrive(self, line: bytes, is_event: bool, is_last: bool) -> None:
        if self.ended:
            self._backlog.taken += len(line)
            return
        if line:
            self.lines.append(line)
        self.ended, self.has_events = is_last, self.has_events or is_event
        self._changed.set()

    async def wait(self, seconds: float) -> None:
        """Until anything changes."""
        self._changed.clear()
        timer = self._loop.call_later(seconds, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()

    def take(self, count: int = 1) -> None:
        """The first lines have been sent."""
        for _ in range(count):
            self._backlog.taken += len(self.lines.popleft())
        if not self._backlog.unread:
            self._on_caught_up()

    def end(self) -> None:
        self.ended = True
        self._changed.set()

    def abandon(self) -> None:
        """The client has gone."""
        self.abandoned = not self.ended
        self.end()
