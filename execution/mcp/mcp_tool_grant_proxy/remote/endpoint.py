"""One URL and its credentials. No call is sent twice, none goes to another origin, and no error holds a credential."""

import os
import re
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

import httpx2

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.mcp.plain_http import check_transport
from daemon_runtime.mcp.remote.access import Access
from daemon_runtime.mcp.remote.credentials import HEADER_NAME, Credentials, NoCredentials, is_challenge, is_header_value
from daemon_runtime.store.token import is_loopback
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.framing import MOST_BYTES
from mcp_tool_grant_proxy.messages import Message
from mcp_tool_grant_proxy.remote.headers import EVENTS, JSON

_CONNECT_SECONDS = 10.0
# Node and uvicorn close an idle connection after 5 s, and a call that crosses that would be lost.
_KEEP_ALIVE_SECONDS = 3.0
_MOST_REDIRECTS = 3
_MOST_ERROR_BYTES = 64 << 10
# Shorter values, such as `true` or `Bearer`, would match by chance.
_SHORTEST_SECRET = 8
_REMEDIES = {
    403: "check that its credentials allow this",
    404: "check its URL",
    405: "check its URL",
    413: "send less at once",
}


class TooLarge(Exception):
    pass


class RemoteFailure(Exception):
    """A message got no answer. `error` is the JSON-RPC error to give in place of one."""

    def __init__(self, text: str, code: int = messages.INTERNAL_ERROR, status: int = 0) -> None:
        super().__init__(text)
        self.status = status
        self.said = ""
        """The start of the server's own words, to be searched and never shown."""
        self.error: Message = {"code": code, "message": f"grantgate: {text}"}


class Unauthorized(RemoteFailure):
    """Only a person can mend it, so it is also logged."""


class Lost(RemoteFailure):
    """The message may have arrived."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(f"{cause}, so the outcome is unknown; check before you retry", messages.LOST, status)


@cache
def _trusted_authorities() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _cause(error: BaseException) -> str:
    """The system's word for it. The text of httpx2's own errors may quote a header."""
    while not isinstance(error, ssl.SSLError) and (inner := error.__cause__ or error.__context__):
        error = inner
    if isinstance(error, BaseExceptionGroup):
        return _cause(error.exceptions[0])
    if isinstance(error, ssl.SSLError):
        return f"TLS: {getattr(error, 'verify_message', None) or error.reason}"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return "no usable reply"


async def read_body(response: httpx2.Response, most_bytes: int = MOST_BYTES) -> bytes:
    pieces, size = [], 0
    async for piece in response.aiter_bytes():
        if (size := size + len(piece)) > most_bytes:
            raise TooLarge
        pieces.append(piece)
    return b"".join(pieces)


class Endpoint:
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        environ: Mapping[str, str] = os.environ,
        access: Access | None = None,
    ) -> None:
        try:
            self._url = httpx2.URL(url.strip())
        except (httpx2.InvalidURL, ValueError):
            self._url = httpx2.URL()
        is_named = re.fullmatch(rb"[\w.:-]+", self._url.raw_host) and 0 <= (self._url.port or 0) <= 65535
        if self._url.scheme not in ("http", "https") or not is_named:
            raise InputError("the server's address is not an HTTP URL; write it as https://HOST/PATH")
        for name, value in headers.items():
            if not HEADER_NAME.fullmatch(name):
                raise InputError("a header's name holds a space or another odd character; write it as `X-Api-Key`")
            if not is_header_value(value):
                raise InputError(f"the header {name} holds a line break or is not ASCII; mend its value")
        check_transport(str(self._url), headers, environ)
        self.access = access or Access()
        self.credentials = Credentials(url, headers, self.access, environ)
        self._name = f"the server at {self._url.netloc.decode()}"
        given = [*headers.values(), *self._url.params.values(), *self._url.path.split("/"), self._url.password]
        self._secrets = [word for value in given for word in value.split() if len(word) >= _SHORTEST_SECRET]
        fixed = {name.lower(): value.strip() for name, value in headers.items()}
        try:
            self._client = httpx2.AsyncClient(
                headers=fixed | {"accept": f"{JSON}, {EVENTS}", "accept-encoding": "identity"},
                # Loading the authorities is slow, and a plain URL never leads to TLS.
                verify=_trusted_authorities()
                if self._url.scheme == "https"
                else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                limits=httpx2.Limits(max_keepalive_connections=16, keepalive_expiry=_KEEP_ALIVE_SECONDS),
                trust_env=not is_loopback(self._url.host),
            )
        except (OSError, ValueError, ImportError, httpx2.InvalidURL):
            raise InputError("cannot set up HTTP; check SSL_CERT_FILE, HTTPS_PROXY and ALL_PROXY") from None

    @asynccontextmanager
    async def send(
        self, method: str, headers: Mapping[str, Any], body: bytes = b"", *, repeatable: bool = False,
        to: httpx2.URL | None = None,
    ) -> AsyncIterator[httpx2.Response]:  # fmt: skip
        """Yields a successful response, with its body unread. Raises RemoteFailure, also while the body is read.

        A server may answer 401 after it has acted, so only a `repeatable` message is sent again with a new token.
        """
        if body:
            headers = {**headers, "content-type": JSON}
        try:
            proof, is_renewed = await self.credentials.headers(), False
            for _ in range(_MOST_REDIRECTS + 2):
                sent = {**proof, **headers}
                async with self._client.stream(method, to or self._url, headers=sent, content=body) as response:
                    if response.is_success:
                        yield response
                        return
                    if moved := self._moved(response):
                        self._url, to = (self._url, moved) if to else (moved, None)
                        continue
                    failure = await self._refusal(response)
                if failure.status != 401 or is_renewed or (renewed := await self.credentials.headers(proof)) == proof:
                    raise failure
                if body and not repeatable:
                    text = f"{self._name} refused this request's credentials, which are now renewed; send it again"
                    raise RemoteFailure(text, status=401)
                proof, is_renewed = renewed, True
            raise RemoteFailure(f"{self._name} redirects without end; check its URL")
        except NoCredentials as error:
            raise Unauthorized(str(error)) from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise RemoteFailure(
                f"cannot reach {self._name} ({_cause(error)}); check its URL, and that it runs"
            ) from None
        except (TooLarge, httpx2.SSEError):
            raise Lost(f"{self._name} sent over {MOST_BYTES >> 20} MiB, the most that grantgate relays") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise Lost(f"the connection to {self._name} broke ({_cause(error)})") from None

    def _is_own(self, url: httpx2.URL) -> bool:
        return (url.scheme, url.netloc) == (self._url.scheme, self._url.netloc)

    def beside(self, address: str) -> httpx2.URL:
        """An address that the server has named, which gets its credentials too."""
        if not self._is_own(url := self._url.join(address.strip())):
            raise RemoteFailure(f"{self._name} wants its messages sent to another origin; give the final URL")
        return self._url.copy_with(raw_path=url.raw_path)

    def _moved(self, response: httpx2.Response) -> httpx2.URL | None:
        """Servers commonly move /mcp to /mcp/. These two statuses say that the request was not acted on."""
        target = response.next_request.url if response.status_code in (307, 308) and response.next_request else None
        return self._url.copy_with(raw_path=target.raw_path) if target and self._is_own(target) else None

    async def _refusal(self, response: httpx2.Response) -> RemoteFailure:
        status = response.status_code
        said = f"{self._name} answered HTTP {status}"
        if response.is_redirect:
            return RemoteFailure(f"{said}, a redirect that is not followed; give the final URL", status=status)
        body, error = b"", None
        with suppress(TooLarge, *exact_json.DECODE_ERRORS):
            body = await read_body(response, _MOST_ERROR_BYTES)
            given = messages.member(exact_json.decode(body), "error")
            if type(messages.member(given, "code")) is int and type(given.get("message")) is str:
                # Servers like to quote the token that they refuse.
                text = self.credentials.scrubbed(exact_json.encode(given))
                for secret in self._secrets:
                    text = text.replace(exact_json.encode(secret)[1:-1], b"[redacted]")
                error = exact_json.decode(text)
        challenge = response.headers.get("www-authenticate", "")
        failure: RemoteFailure
        if is_challenge(status, challenge):
            cause = f"HTTP {status}: {error['message'][:200]}" if error else f"HTTP {status}"
            failure = Unauthorized(self.credentials.refusal(cause, challenge), status=status)
        else:
            remedy = _REMEDIES.get(status, "try again later, or see its log")
            failure = Lost(said, status) if status >= 500 else RemoteFailure(f"{said}; {remedy}", status=status)
            failure.error = error or failure.error
        failure.said = body[:1024].decode(errors="replace")
        return failure

    async def close(self) -> None:
        await self._client.aclose()
