"""Watches the broker once for all who follow it, and ends the lasting prompts that must not last."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from daemon_runtime.admin.operators import Operator
from daemon_runtime.admin.prompts.upkeep import end_lapsed, withdraw_stopped
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.consent.prompt import Prompt, PromptStatus
from daemon_runtime.gate.gate import POLL_SECONDS
from mcp_gateway.services import Services

_HEARTBEAT_SECONDS = 1.0
_LATELY_SECONDS = 3600

# The pending prompts, or why they cannot be read.
FeedState = tuple[list[Prompt], str | None]


class Feed:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._state: FeedState | None = None
        self._followers: set[asyncio.Event] = set()
        self._wanted = asyncio.Event()
        self._closed = False
        self._operators: list[Operator] = []
        self.lasting: list[PromptStatus] = []
        """As of a second ago, with those that have lately expired."""

    def _read(self) -> FeedState:
        try:
            return self._services.broker.pending(), None
        except GrantgateError as error:
            return [], str(error)

    def _keep_up(self) -> None:
        services = self._services
        with suppress(GrantgateError):
            # Makes up for a command that revoked an operator and then could not reach the database.
            if (operators := services.operators.all()) != self._operators:
                end_lapsed(services.location)
                self._operators = operators
        with suppress(GrantgateError):
            services.broker.pending()  # Erases the arguments of those that have expired.
            withdraw_stopped(services.broker, services.location, refreshes=False)
            self.lasting = services.broker.lasting(_LATELY_SECONDS)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch())
            while True:
                await asyncio.to_thread(self._keep_up)
                await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _watch(self) -> None:
        """Rests while nobody follows."""
        while True:
            await self._wanted.wait()
            state = await asyncio.to_thread(self._read)
            if not self._followers:
                self._state = None
                self._wanted.clear()
            elif state != self._state:
                self._state = state
                self._wake()
            await asyncio.sleep(_HEARTBEAT_SECONDS if state[1] else POLL_SECONDS)

    def _wake(self) -> None:
        for changed in self._followers:
            changed.set()

    async def follow(self) -> AsyncGenerator[FeedState, None]:
        """The state now, at each change, and once a second. A slow follower skips to the newest."""
        changed = asyncio.Event()
        self._followers.add(changed)
        self._wanted.set()
        try:
            while not self._closed:
                changed.clear()
                if self._state is not None:
                    yield self._state
                with suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_SECONDS):
                        await changed.wait()
        finally:
            self._followers.discard(changed)

    def close(self) -> None:
        """Ends every `follow`."""
        self._closed = True
        self._wake()
