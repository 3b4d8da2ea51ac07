"""Asks the servers of an MCP config for their tools. Loads the `mcp` SDK, so keep it off the path of a call."""

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, suppress
from functools import partial
from typing import IO, Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED, METHOD_NOT_FOUND, ErrorData, ListToolsRequest, PaginatedRequestParams
from msgspec.structs import replace
from pydantic import RootModel, ValidationError

from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.base.terminal import printable
from daemon_runtime.mcp.config import Config, HttpServer, Server, StdioServer
from daemon_runtime.mcp.environment import server_environment
from daemon_runtime.mcp.plain_http import check_transport
from daemon_runtime.mcp.remote.access import NOT_STREAMABLE
from daemon_runtime.mcp.remote.credentials import Credentials, NoCredentials, is_challenge
from daemon_runtime.mcp.requests import Message, member
from daemon_runtime.mcp.tool_pages import LISTING_SECONDS, ToolPages, long_name_warning
from daemon_runtime.store.token import is_loopback

Definitions = list[Message]
Confine = Callable[[StdioServer, list[str], Mapping[str, str]], AbstractContextManager[StdioServer]]
"""Puts a server in the sandbox that its entry asks for, without the given files."""

_AT_ONCE = 16
_LONGEST_CAUSE = 200
_MOST_EVENT_BYTES = 64 << 20
_AS_SENT = RootModel[dict[str, Any]]

log = logging.getLogger(__name__)
# Without a handler, Python prints the SDK's traceback for each stray line on a server's output.
logging.getLogger("mcp").addHandler(logging.NullHandler())


def list_tools(
    servers: Mapping[str, Server],
    environ: Mapping[str, str],
    timeout: float = LISTING_SECONDS,
    *,
    only: Iterable[str] | None = None,
    others: Iterable[Server] = (),
    confine: Confine | None = None,
) -> dict[str, Definitions | GrantgateError]:
    """Each server's definitions as it sent them, less those that its entry switches off, or why it sent none.

    `servers` is the whole config, also with `only`, and `others` are the entries that do not start: no server may
    inherit another's secrets. An entry that gives its server longer than `timeout` is waited for. Without
    `confine`, one that asks for a `sandbox` is not started.
    """
    names, config = list(servers if only is None else only), [*servers.values(), *others]

    async def ask(server: Server, turns: asyncio.Semaphore) -> Definitions | GrantgateError:
        async with turns:
            with ExitStack() as stack:
                try:
                    ready = _ready(server, config, environ, confine, stack)
                except GrantgateError as error:
                    return error
                return await _tools_or_error(ready, environ, max(timeout, server.start_seconds))

    async def ask_all() -> list[Definitions | GrantgateError]:
        turns = asyncio.Semaphore(_AT_ONCE)
        return await asyncio.gather(*(ask(servers[name], turns) for name in names))

    return dict(zip(names, asyncio.run(ask_all()), strict=True))


def list_config(
    config: Config, environ: Mapping[str, str], only: Iterable[str] | None = None, confine: Confine | None = None
) -> dict[str, Definitions | GrantgateError]:
    """The same for a whole config, in which an entry that cannot be gated costs no other."""
    names = [*config.servers, *config.ungated] if only is None else list(only)
    asked = [name for name in names if name in config.servers]
    listed = list_tools(config.servers, environ, only=asked, others=config.secret_holders(), confine=confine)
    return listed | {name: config.ungated[name] for name in names if name in config.ungated}


def _ready(
    server: Server, config: list[Server], environ: Mapping[str, str], confine: Confine | None, stack: ExitStack
) -> Server:
    """Expanded, and with all the variables that its process gets."""
    server = server.expanded(environ)
    if isinstance(server, HttpServer):
        return server
    if server.cwd and not os.path.isdir(server.cwd):
        raise InputError(f"the folder {server.cwd} of server `{server.name}` does not exist; correct its `cwd`")
    if server.client_options.get("sandbox", False) is not False:
        if confine is None:
            raise InputError(f"server `{server.name}` asks for a `sandbox`; list its tools with `grantgate pin`")
        secrets = [path for it in config for path in (it.origin.file, *it.secret_files(environ)) if path]
        return stack.enter_context(confine(server, secrets, environ))
    env = server_environment(server.env, environ, config)
    return replace(server, env={name: value for name, value in env.items() if name not in server.unset})


async def _tools_or_error(server: Server, environ: Mapping[str, str], timeout: float) -> Definitions | GrantgateError:
    tools, auth = None, None
    with tempfile.TemporaryFile("w+", errors="replace") as said:
        try:
            with anyio.fail_after(timeout):
                if isinstance(server, HttpServer):
                    auth = _ServerAuth(server, environ)
                async with AsyncExitStack() as stack:
                    tools = await _read_pages(server, auth, said, stack)
        except Exception as error:
            # A server that fails to stop has still answered.
            if tools is None:
                if auth and auth.refusal:
                    return auth.refusal
                cause = _cause(error, timeout) + _last_words(said)
                cause = auth.credentials.scrubbed(cause.encode(errors="replace")).decode() if auth else cause
                remedy = "check its entry in the config"
                return GrantgateError(f"cannot list the tools of `{server.name}` ({cause}); {remedy}")
    tools = [tool for tool in tools if server.tools.offers(tool["name"])]
    for tool in tools:
        if warning := long_name_warning(server.alias or server.name, tool["name"]):
            log.warning("grantgate: %s", printable(warning))
        if member(tool, "inputSchema", "type") != "object":
            label = printable(shorten(f"{server.name}:{tool['name']}", _LONGEST_CAUSE))
            log.warning("grantgate: %s has no `inputSchema` of type object, so clients may refuse it", label)
    return tools


class _ServerAuth(httpx2.Auth):
    """A listing changes nothing, so it is asked for again with renewed credentials."""

    def __init__(self, server: HttpServer, environ: Mapping[str, str]) -> None:
        check_transport(server.url, server.headers, environ)
        self.credentials = Credentials(server.url, server.headers, server.access, environ)
        self.refusal: NoCredentials | None = None
        """Kept here, since the SDK puts an error of its own in place of the cause."""
        self.last_status = 0
        self._url = httpx2.URL(server.url.strip())

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        if self._url.userinfo:
            request = next(httpx2.BasicAuth(self._url.username, self._url.password).auth_flow(request))
        try:
            request.headers.update(proof := await self.credentials.headers())
            response = yield request
            if response.status_code == 401 and (renewed := await self.credentials.headers(proof)) != proof:
                request.headers.update(renewed)
                response = yield request
        except NoCredentials as error:
            self.refusal = error
            raise
        self.last_status, challenge = response.status_code, response.headers.get("www-authenticate", "")
        if is_challenge(response.status_code, challenge):
            self.refusal = NoCredentials(self.credentials.refusal(f"HTTP {response.status_code}", challenge))


async def _decline(*_: object, **__: object) -> ErrorData:
    return ErrorData(code=METHOD_NOT_FOUND, message="this client only lists tools")


async def _read_pages(server: Server, auth: _ServerAuth | None, said: Any, stack: AsyncExitStack) -> Definitions:
    pages: list[Message] = []

    async def keep_page(message: Any, call_next: Any) -> Any:
        """As it was sent. The SDK would add defaults, and refuse a whole page for one faulty tool."""
        result = await call_next(message)
        if message.method != "tools/list":
            return result
        pages.append(result)
        return result | {"tools": []}

    async def connect(transport: Any, **options: Any) -> Client:
        """It declares every capability, since a server may list some tools only to a client that has one."""
        callbacks: dict[str, Any] = {f"{it}_callback": _decline for it in ("sampling", "elicitation", "list_roots")}
        return await stack.enter_async_context(Client(transport, middleware=[keep_page], **callbacks, **options))

    async def ask(cursor: Message) -> Message:
        request = ListToolsRequest(params=PaginatedRequestParams(**cursor) if cursor else None)
        await client.session.send_request(request, _AS_SENT)
        return pages.pop()

    if isinstance(server, StdioServer):
        launch = StdioServerParameters(
            command=server.command, args=list(server.args), env=dict(server.env), cwd=server.cwd
        )
        client = await connect(stdio_client(launch, said))
    else:
        assert auth is not None
        client = await _connect_remote(server, auth, connect, stack)
    return await ToolPages().read(ask)


async def _connect_remote(
    server: HttpServer, auth: _ServerAuth, connect: Callable[..., Awaitable[Client]], stack: AsyncExitStack
) -> Client:
    url = server.url.strip()

    def new_http(*_: Any, **__: Any) -> httpx2.AsyncClient:
        # HTTP_PROXY would take what is meant for this machine onto the network.
        is_local = is_loopback(httpx2.URL(url).host)
        return httpx2.AsyncClient(headers=dict(server.headers), auth=auth, timeout=None, trust_env=not is_local)

    older = partial(sse_client, url, httpx_client_factory=new_http, max_sse_event_size=_MOST_EVENT_BYTES)
    if server.access.sse:
        return await connect(older(), mode="legacy")
    http = await stack.enter_async_context(new_http())
    try:
        return await connect(streamable_http_client(url, http_client=http, max_sse_event_size=_MOST_EVENT_BYTES))
    except Exception:
        if auth.last_status in NOT_STREAMABLE:
            with suppress(Exception):
                return await connect(older(), mode="legacy")
        raise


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


def _last_words(said: IO[str]) -> str:
    said.seek(max(0, said.seek(0, 2) - 4096))
    lines = said.read().strip().splitlines()
    return f", and last said: {shorten(lines[-1], _LONGEST_CAUSE)}" if lines else ""
