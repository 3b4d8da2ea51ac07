"""The open sessions. Each belongs to one run token and one server, and is invisible to every other."""

import asyncio
import secrets
import time

from mcp_gateway.agents import limits
from mcp_gateway.agents.backlog import Backlog
from mcp_gateway.agents.channel import Channel
from mcp_gateway.agents.limits import Limits, Refusal
from mcp_gateway.agents.routing import SessionRouter, StatelessRouter
from mcp_gateway.agents.runs import VerifiedRun
from mcp_gateway.agents.servers import ConfiguredServer

# In place of an id, for the one session that all of a run's stateless requests to a server share.
STATELESS = None


class Sessions:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._by_key: dict[tuple[bytes, str, str | None], Channel] = {}
        # Those that are closing too, as their servers still run.
        self._owners: dict[Channel, VerifiedRun] = {}
        self._backlogs: set[Backlog] = set()
        # A backlog counts on after its session, for as long as a response holds a part of it.
        self._ended: set[Backlog] = set()

    def __len__(self) -> int:
        return len(self._owners)

    def find(self, run: VerifiedRun, server: str, session_id: str | None) -> Channel | None:
        channel = self._by_key.get((run.key, server, session_id))
        return channel if channel and not channel.closing else None

    def open(self, run: VerifiedRun, server: ConfiguredServer, *, stateless: bool) -> tuple[str | None, Channel]:
        if stateless and (channel := self.find(run, server.name, STATELESS)):
            return STATELESS, channel
        self._make_room(run)
        session_id = STATELESS if stateless else secrets.token_urlsafe(24)
        key = run.key, server.name, session_id
        backlog = Backlog(run.claims.sub, self._backlogs)
        channel = Channel(run.open_gate, server, StatelessRouter() if stateless else SessionRouter(), backlog)
        self._backlogs.add(backlog)
        self._by_key[key], self._owners[channel] = channel, run

        def forget(_: object) -> None:
            backlog.partial = backlog.unsent = 0
            self._ended.add(backlog)
            del self._owners[channel]
            if self._by_key.get(key) is channel:
                del self._by_key[key]

        channel.closed.add_done_callback(forget)
        return session_id, channel

    def _of(self, run: VerifiedRun | None) -> list[Channel]:
        return [channel for channel, owner in self._owners.items() if run is None or owner.key == run.key]

    def _make_room(self, run: VerifiedRun) -> None:
        """Many clients never end a session, so a run's oldest idle one makes way. No run ends another's."""
        most, subject = self._limits, run.claims.sub
        if len(self._owners) >= most.sessions:
            raise Refusal(503, f"the gateway has {most.sessions} sessions open; wait, or raise {limits.SESSIONS}")
        if sum(owner.claims.sub == subject for owner in self._owners.values()) >= most.agent_sessions:
            text = f"{subject} has {most.agent_sessions} sessions open; end some, or raise {limits.AGENT_SESSIONS}"
            raise Refusal(429, text)
        if len(own := [channel for channel in self._of(run) if not channel.closing]) >= most.run_sessions:
            if not (idle := [channel for channel in own if channel.is_idle]):
                text = f"this run has {most.run_sessions} sessions in use; end some, or raise {limits.RUN_SESSIONS}"
                raise Refusal(429, text)
            min(idle, key=lambda channel: channel.used_at).close("the session made way for a newer one")

    def expire(self) -> None:
        drained = {backlog for backlog in self._ended if not backlog.streams}
        self._ended -= drained
        self._backlogs -= drained
        horizon = time.monotonic() - self._limits.idle_seconds
        for channel in self._owners:
            if channel.is_idle and channel.used_at < horizon and not channel.closing:
                channel.close("the session expired")

    async def close(self, cause: str, run: VerifiedRun | None = None, drain_seconds: float = 0) -> None:
        """All of them, or one run's. Returns once their servers have stopped."""
        channels = self._of(run)
        for channel in channels:
            channel.close(cause, drain_seconds)
        if channels:
            # A thread that hangs in the gate must not keep us for ever.
            await asyncio.wait([channel.closed for channel in channels], timeout=drain_seconds + 20)
