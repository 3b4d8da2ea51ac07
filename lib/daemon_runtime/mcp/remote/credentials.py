"""The headers that change while a server is in use: those of `headersHelper`, and an OAuth token."""

import asyncio
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress

import msgspec

from daemon_runtime.base import environment
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.home import Home
from daemon_runtime.mcp.environment import server_environment
from daemon_runtime.mcp.plain_http import check_transport
from daemon_runtime.mcp.remote.access import Access, OAuthClient
from daemon_runtime.mcp.remote.shared_token import AccessToken, SharedToken

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

# As in Claude Code.
_HELPER_SECONDS = 10.0
_RENEWAL_SECONDS = 120.0
# After a failure, requests get the same answer for this long, unless someone signs in.
_PAUSE_SECONDS = 5.0
_RENEW = (sys.executable, "-E", "-P", "-m", "daemon_runtime.mcp.remote.renew")
_SECRET_HEADER = re.compile("auth|token|key|secret|cookie|password|jwt|assertion")
# A shorter value could stand in a result by chance.
_SHORTEST_TOKEN = 12
_REMEMBERED_TOKENS = 8


class NoCredentials(GrantgateError):
    """The request was not sent, or was turned away."""


def is_challenge(status: int, www_authenticate: str) -> bool:
    return status == 401 or (status == 403 and "insufficient_scope" in www_authenticate)


def is_header_value(value: str) -> bool:
    return value.isascii() and value.strip().isprintable()


async def _output(command: Sequence[str], env: Mapping[str, str], input: bytes, seconds: float) -> tuple[int, bytes]:
    """On a thread that nothing waits for, so that the program outlives a cancelled request, and holds up no exit."""
    outcome: Future[tuple[int, bytes]] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        pipe = subprocess.PIPE
        try:
            # What it says on standard error may hold a token.
            with subprocess.Popen(
                command, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
            ) as process:
                try:
                    output, _ = process.communicate(input, seconds)
                except subprocess.TimeoutExpired:
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
                    raise TimeoutError(f"no answer within {seconds:g} s") from None
            outcome.set_result((process.returncode, output))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="grantgate-credentials", daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Credentials:
    """Header names are in lower case. Its coroutines raise NoCredentials."""

    def __init__(self, url: str, fixed: Mapping[str, str], access: Access, environ: Mapping[str, str]) -> None:
        self._url, self._access, self._environ = url, access, environ
        self._has_fixed = bool(fixed)
        self._has_authorization = any(name.lower() == "authorization" for name in fixed)
        self._shared = SharedToken(Home.from_environment(environ), url, access)
        self._from_helper: dict[str, str] | None = None if access.headers_helper else {}
        self._turn = asyncio.Lock()
        self._failure: tuple[float, AccessToken | None, str] = (0.0, None, "")
        self._tokens: deque[bytes] = deque(maxlen=_REMEMBERED_TOKENS)
        if access.headers_helper or access.oauth != OAuthClient():
            check_transport(url, {"": ""}, environ)

    @property
    def _uses_oauth(self) -> bool:
        is_authorized = self._has_authorization or "authorization" in (self._from_helper or ())
        return not is_authorized or self._access.oauth != OAuthClient()

    async def headers(self, rejected: Mapping[str, str] | None = None) -> dict[str, str]:
        """`rejected` are those that the server has just answered with 401."""
        async with self._turn:
            if self._from_helper is None or (
                self._access.headers_helper and rejected is not None and self._from_helper.items() <= rejected.items()
            ):
                self._from_helper = await self._ask_helper()
            refused = (rejected or {}).get("authorization", "").removeprefix("Bearer ")
            if not self._uses_oauth or (token := await self._token(refused or None)) is None:
                return dict(self._from_helper)
            self._remember(token)
            return self._from_helper | {"authorization": f"Bearer {token}"}

    async def _ask_helper(self) -> dict[str, str]:
        own = {"CLAUDE_CODE_MCP_SERVER_NAME": self._access.name, "CLAUDE_CODE_MCP_SERVER_URL": self._url}
        command, env = ["/bin/sh", "-c", self._access.headers_helper], server_environment(own, self._environ, None)
        try:
            status, output = await _output(command, env, b"", _HELPER_SECONDS)
            cause = f"it exited with status {status}"
            if not status:
                printed = msgspec.json.decode(output, type=dict[str, str])
                cause = "it printed a header with a line break or another odd character"
                if all(HEADER_NAME.fullmatch(name) and is_header_value(it) for name, it in printed.items()):
                    headers = {name.lower(): value.strip() for name, value in printed.items()}
                    for name, value in headers.items():
                        if _SECRET_HEADER.search(name):
                            self._remember(value.rpartition(" ")[2])
                    return headers
        except OSError as error:
            cause = error.strerror or str(error)
        except ValueError:
            cause = "it printed no JSON object of strings"
        raise NoCredentials(f"the `headersHelper` of server `{self._access.name}` failed ({cause}); try it in a shell")

    async def _token(self, rejected: str | None) -> str | None:
        token = self._shared.read()
        if token is None and not self._access.oauth.is_headless:
            return None
        if token is None or not token.serves(rejected):
            until, failed_on, cause = self._failure
            if time.monotonic() >= until or failed_on != token:
                cause = await self._renew(rejected)
                if not cause and (token := self._shared.read()):
                    return token.value
                self._failure = time.monotonic() + _PAUSE_SECONDS, token, cause
            raise NoCredentials(cause or self.refusal("it was signed out"))
        return token.value

    async def _renew(self, rejected: str | None) -> str:
        """Returns why not."""
        renewal = msgspec.json.encode({"url": self._url, "access": self._access, "rejected": rejected})
        env = environment.without_store_credentials(self._environ) | {environment.HOME: str(self._shared.home.path)}
        try:
            status, output = await _output(_RENEW, env, renewal, _RENEWAL_SECONDS)
        except OSError:
            status, output = 1, b""
        usual = f"the token of server `{self._access.name}` could not be renewed; run `{self._access.login_command}`"
        return (output.decode(errors="replace").strip() or usual) if status else ""

    def refusal(self, cause: str, challenge: str = "") -> str:
        """What to say when the server turns the credentials down. `challenge` is its `WWW-Authenticate`."""
        access = self._access
        wanted = re.search(r'\bscope="([!#-\[\]-~ ]{1,300})"', challenge) if "insufficient_scope" in challenge else None
        remedy = f"run `{access.login_command}{f' --scope {shlex.quote(wanted[1])}' if wanted else ''}`"
        if access.oauth.is_headless:
            remedy = "check the `scopes` and the `resource` in its `oauth`"
        elif self._has_fixed or access.headers_helper:
            key = "headersHelper" if access.headers_helper else "headers"
            remedy = (
                f"check the credentials in its `{key}`, or {'' if self._uses_oauth else 'remove them and '}{remedy}"
            )
        return f"{f'server `{access.name}`' if access.name else 'the server'} needs sign-in ({cause}); {remedy}"

    def _remember(self, token: str) -> None:
        if len(token) >= _SHORTEST_TOKEN and token.encode() not in self._tokens:
            self._tokens.append(token.encode())

    def scrubbed(self, data: bytes) -> bytes:
        """A server may repeat the token that it was sent, in an error or in a result."""
        for token in self._tokens:
            data = data.replace(token, b"[redacted]")
            if b"/" in token:
                data = data.replace(token.replace(b"/", b"\\/"), b"[redacted]")
        return data
