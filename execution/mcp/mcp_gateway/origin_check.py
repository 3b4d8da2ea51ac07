"""Keeps other sites' pages away from every route, and limits what our own page may do."""

from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none';"
    " form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]
_CHECKED = (b"host", b"origin", b"sec-fetch-site")
_WRONG_HOST = "this server does not answer to that host name; start it with --public-url and the URL that you use"
_WRONG_ORIGIN = "requests from another site's pages are refused; use the console at this server's own URL"


class OriginCheck:
    def __init__(self, app: ASGIApp, url: str) -> None:
        """`url` is the origin at which people reach the server."""
        self._app = app
        self._origin = url
        self._names = {"localhost", urlsplit(url).hostname}
        self._is_ours = lru_cache(maxsize=32)(self._names_us)

    def _names_us(self, host: str) -> bool:
        """DNS rebinding needs a name that the attacker owns, so any bare address is safe."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return "@" not in host and (name in self._names or bool(ip_address(name)))
        except ValueError:
            return False

    def _refusal(self, scope: Scope) -> str | None:
        # Of a repeated header, the first counts.
        headers = {name: value.decode("latin-1") for name, value in reversed(scope["headers"]) if name in _CHECKED}
        host, origin = headers.get(b"host", "").lower(), headers.get(b"origin")
        if not self._is_ours(host):
            return _WRONG_HOST
        if origin is not None and origin.lower() not in (self._origin, f"http://{host}", f"https://{host}"):
            return _WRONG_ORIGIN
        # A link from a chat message may open the page itself, which holds no data.
        if headers.get(b"sec-fetch-site") in ("cross-site", "same-site") and scope["path"] != "/":
            return _WRONG_ORIGIN
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        refusal = self._refusal(scope)
        app = JSONResponse({"error": refusal}, 403) if refusal else self._app
        await app(scope, receive, send_with_headers)
