"""Asks the servers of an MCP config for their tools. Loads the `mcp` SDK, so keep it off the path of a call."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import IO, Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED, METHOD_NOT_FOUND, ErrorData, ListToolsRequest, PaginatedRequestParams
from msgspec.structs import replace
from pydantic import RootModel, ValidationError

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.mcp.config import HttpServer, Server
from daemon_runtime.mcp.environment import server_environment
from daemon_runtime.mcp.plain_http import check_transport
from daemon_runtime.mcp.requests import Message
from daemon_runtime.mcp.tool_pages import LISTING_SECONDS, ToolPages
from daemon_runtime.store.token import is_loopback

Definitions = list[Message]

_AT_ONCE = 16
_LONGEST_CAUSE = 200
# The SDK's own models would add defaults and drop what they do not know.
_AS_SENT = RootModel[dict[str, Any]]

# Without a handler, Python prints the SDK's traceback for each stray line on a server's output.
logging.getLogger("mcp").addHandler(logging.NullHandler())


def list_tools(
    servers: Mapping[str, Server],
    environ: Mapping[str, str],
    timeout: float = LISTING_SECONDS,
    *,
    only: Iterable[str] | None = None,
) -> dict[str, Definitions | GrantgateError]:
    """Each server's definitions as it sent them, or why it sent none.

    `servers` is the whole config as `read_config` gives it, also with `only`: no server may inherit another's secrets.
    """
    names = list(servers if only is None else only)

    async def ask(server: Server, turns: asyncio.Semaphore) -> Definitions | GrantgateError:
        async with turns:
            return await _tools_or_error(_ready(server, servers, environ), environ, timeout)

    async def ask_all() -> list[Definitions | GrantgateError]:
        turns = asyncio.Semaphore(_AT_ONCE)
        return await asyncio.gather(*(ask(servers[name], turns) for name in names))

    return dict(zip(names, asyncio.run(ask_all()), strict=True))


def _ready(server: Server, config: Mapping[str, Server], environ: Mapping[str, str]) -> Server:
    """Expanded, and with all the variables that its process gets."""
    server = server.expanded(environ)
    if isinstance(server, HttpServer):
        return server
    return replace(server, env=server_environment(server.env, environ, config.values()))


async def _tools_or_error(server: Server, environ: Mapping[str, str], timeout: float) -> Definitions | GrantgateError:
    tools = None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            with anyio.fail_after(timeout):
                async with _connect(server, environ, log) as client:
                    tools = await _read_pages(client)
        except Exception as error:
            # A server that fails to stop has still answered.
            if tools is None:
                cause = _cause(error, timeout) + _last_words(log)
                remedy = "check its entry in the config"
                return GrantgateError(f"cannot list the tools of `{server.name}` ({cause}); {remedy}")
    return tools


async def _decline(*_: object, **__: object) -> ErrorData:
    return ErrorData(code=METHOD_NOT_FOUND, message="this client only lists tools")


def _client(transport: Any) -> Client:
    """It declares every capability, since a server may list some tools only to a client that has one."""
    return Client(transport, sampling_callback=_decline, elicitation_callback=_decline, list_roots_callback=_decline)


@asynccontextmanager
async def _connect(server: Server, environ: Mapping[str, str], log: Any) -> AsyncIterator[Client]:
    if isinstance(server, HttpServer):
        check_transport(server.url, server.headers, environ)
        # HTTP_PROXY would take what is meant for this machine onto the network.
        is_local = is_loopback(httpx2.URL(server.url).host)
        async with (
            httpx2.AsyncClient(headers=dict(server.headers), timeout=None, trust_env=not is_local) as http,
            _client(streamable_http_client(server.url, http_client=http, max_sse_event_size=64 << 20)) as client,
        ):
            yield client
    else:
        launch = StdioServerParameters(command=server.command, args=list(server.args), env=dict(server.env))
        async with _client(stdio_client(launch, log)) as client:
            yield client


async def _read_pages(client: Client) -> Definitions:
    async def ask(cursor: Message) -> Message:
        request = ListToolsRequest(params=PaginatedRequestParams(**cursor) if cursor else None)
        return (await client.session.send_request(request, _AS_SENT)).root

    return await ToolPages().read(ask)


def _cause(error: BaseException, timeout: float) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"no whole answer within {timeout:g} s"
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return shorten(f"its answer is not MCP: {'.'.join(map(str, first['loc']))}: {first['msg']}", _LONGEST_CAUSE)
    if isinstance(error, MCPError) and error.code == CONNECTION_CLOSED:
        return "it closed the connection"
    return shorten(getattr(error, "strerror", None) or str(error) or type(error).__name__, _LONGEST_CAUSE)


def _last_words(log: IO[str]) -> str:
    log.seek(max(0, log.seek(0, 2) - 4096))
    lines = log.read().strip().splitlines()
    return f", and last said: {shorten(lines[-1], _LONGEST_CAUSE)}" if lines else ""
