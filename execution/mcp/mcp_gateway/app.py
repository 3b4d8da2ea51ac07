"""The console, the operators' API and the agents' gateway, as one ASGI application."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.gate.live_policy import LivePolicy
from daemon_runtime.identity.claim import Claim
from daemon_runtime.store.location import StoreLocation
from mcp_gateway.agents.gateway import Gateway
from mcp_gateway.api import acl, agents, audit, consent, fleet, policy, profile, session
from mcp_gateway.api.routing import ApiCall, explain, reply, route
from mcp_gateway.feed import Feed
from mcp_gateway.metrics import Metrics
from mcp_gateway.migration_report import MigrationReport
from mcp_gateway.origin_check import OriginCheck
from mcp_gateway.services import Services
from mcp_gateway.webhook import Webhook

_CONSOLE = Path(__file__).with_name("console")
_API = (session, consent, acl, audit, policy, agents, fleet, profile)
API_ROUTES = [each for module in _API for each in module.ROUTES]


def create_app(
    location: StoreLocation, url: str, mcp_config: str | None = None, webhook: Webhook | None = None
) -> Starlette:
    """`url` is the origin at which people reach it. Await `app.state.drain()` before waiting for its connections."""
    gateway = Gateway(location, mcp_config)
    services = Services(location)
    feed = Feed(services)
    migration = MigrationReport(location)
    metrics = Metrics(services, lambda: len(gateway.sessions))
    live = LivePolicy(location, Claim(subject="health check", operator=""))
    stopping = asyncio.Event()

    async def drain() -> None:
        stopping.set()
        migration.close()
        await gateway.drain()
        feed.close()

    def health(request: Request) -> Response:
        """Needs no token, and so tells nothing but whether a gate here has a policy to decide by."""
        if stopping.is_set():
            return reply({"status": "stopping"}, 503)
        if live.current(time.time()).policy.unavailable:
            return reply({"status": "no_policy"}, 503)
        return reply({"status": "ok"})

    def scrape(call: ApiCall) -> Response:
        return Response(metrics.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[dict[str, float]]:
        with closing(services), closing(live):
            async with gateway.lifespan(), asyncio.TaskGroup() as group:
                jobs = [feed.run(), *([webhook.run(feed, url)] if webhook else [])]
                tasks = [group.create_task(job) for job in jobs]
                yield {"stall_seconds": gateway.limits.stall_seconds}
                for task in tasks:
                    task.cancel()

    app = Starlette(
        routes=[
            *gateway.routes,
            *API_ROUTES,
            Route("/health", health),
            route("GET", "/metrics", scrape, "operator"),
            Route("/", lambda request: FileResponse(_CONSOLE / "index.html")),
            Mount("/console", StaticFiles(directory=_CONSOLE)),
        ],
        middleware=[Middleware(OriginCheck, url)],
        exception_handlers=dict.fromkeys([GrantgateError, HTTPException, ClientDisconnect], explain),
        lifespan=lifespan,
    )
    app.state.services, app.state.feed, app.state.migration, app.state.drain = services, feed, migration, drain
    return app
