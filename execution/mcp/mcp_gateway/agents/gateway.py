"""The routes under /agents/, and their life from start to stop."""

import asyncio
import resource
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any

from msgspec import to_builtins
from msgspec.structs import asdict
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from daemon_runtime.audit.trail import read_journals, read_trail
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.dispatch import hook
from daemon_runtime.dispatch.admission import LaunchPolicy, parse_workspace
from daemon_runtime.gate.gate import Gate
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import RecordQuery
from mcp_gateway.agents.limits import Limits, Refusal
from mcp_gateway.agents.responses import on_disconnect
from mcp_gateway.agents.runs import Runs, VerifiedRun, as_http, refusal_of
from mcp_gateway.agents.servers import read_servers
from mcp_gateway.agents.sessions import Sessions
from mcp_gateway.agents.transport import Transport
from mcp_gateway.api.routing import AGENT, SubjectRoute, reply

_SWEEP_SECONDS = 0.5
# Pipes, an event loop, databases and connections.
_DESCRIPTORS_PER_SESSION = 32

JsonReply = dict[str, Any]


class Gateway:
    """Raises InputError for a config or a setting that is wrong. Serves only inside `lifespan`."""

    def __init__(self, location: StoreLocation, mcp_config: str | None) -> None:
        self.limits = Limits.from_environment(location.environ)
        self._servers = read_servers(mcp_config, location) if mcp_config else {}
        self._runs, self.sessions = Runs(location), Sessions(self.limits)
        transport = Transport(self._servers, self._runs, self.sessions)
        self.routes = [
            SubjectRoute(AGENT + "/mcp/servers/{server:path}", transport, methods=["GET", "POST", "DELETE"]),
            SubjectRoute(AGENT + "/mcp/servers", self._route(self._list_servers)),
            SubjectRoute(AGENT + "/hook", self._route(self._hook), methods=["POST"]),
            SubjectRoute(AGENT + "/run", self._route(self._run), methods=["GET", "DELETE"]),
        ]

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        _allow_descriptors(1024 + self.limits.sessions * _DESCRIPTORS_PER_SESSION)
        self._runs.open()
        sweeper = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            sweeper.cancel()
            await self.drain()
            await self._runs.close()

    async def drain(self) -> None:
        """Refuses new requests, withdraws prompts, lets running calls finish and stops every server.

        Call it before the web server waits for its connections to close, as streams of events never would.
        """
        self._runs.stopping = True
        await self.sessions.close("the gateway stopped", drain_seconds=self.limits.drain_seconds)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.sessions.expire()
            await self._runs.expire()

    def _route(
        self, serve: Callable[[Request, VerifiedRun], Awaitable[JsonReply]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            try:
                async with self._runs.serving(request) as run:
                    return reply(await serve(request, run))
            except Refusal as refusal:
                return reply({"error": str(refusal)}, refusal.status, refusal.headers)
            except ClientDisconnect:
                return Response(status_code=400)

        return endpoint

    async def _list_servers(self, request: Request, run: VerifiedRun) -> JsonReply:
        decider = await run.at_gate(Gate.decider)
        if denial := refusal_of(decider):
            raise as_http(denial, decider)
        try:
            workspace = parse_workspace(request.query_params.get("workspace"))
        except InputError as error:
            raise Refusal(400, str(error)) from None
        policy = await run.at_gate(lambda _: LaunchPolicy.of(decider, self._servers, workspace))
        return asdict(policy) | {"view": to_builtins(policy.view)}

    async def _hook(self, request: Request, run: VerifiedRun) -> JsonReply:
        body, gone = await self._runs.read_body(request, run), threading.Event()

        def answer(_: Gate) -> JsonReply | None:
            return run.hooks.answer(hook.parse_event(body), lambda: gone.is_set() or self._runs.stopping)

        with on_disconnect(request.receive, gone.set):
            return await run.at_gate(answer) or {}

    async def _run(self, request: Request, run: VerifiedRun) -> JsonReply:
        if request.method == "DELETE":
            await self.sessions.close("the run ended", run)
        return {"calls": await run.at_gate(partial(_calls, run))}


def _calls(run: VerifiedRun, gate: Gate) -> list[Any]:
    decider, claims, location = gate.decider(), run.claims, gate.location
    if decider.blocked and decider.policy.identity.refusal:
        raise as_http(decider.blocked, decider)
    query = RecordQuery(agent=claims.sub, run=claims.run_id, since=format_time(run.began_at))
    try:
        with closing(open_location(location)) as store:
            return list(read_trail(store, query))
    except GrantgateError:
        return list(read_journals(location.home, query))


def _allow_descriptors(wanted: int) -> None:
    """The usual soft limit of 1,024 would run out long before the limit on sessions."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
