"""A company's own proxy, as the dispatcher's variables name it."""

from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_network
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.hosts import SCHEME_PORTS, Destination, parse_destination


class CompanyProxy(Struct, frozen=True):
    at: Destination
    is_tls: bool
    headers: tuple[tuple[bytes, bytes], ...]
    """Its credentials."""

    def __repr__(self) -> str:
        return f"CompanyProxy({self.at})"


class CompanyProxies:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._plain = _named(environ, "http_proxy")
        self._tunnels = _named(environ, "https_proxy") or self._plain
        self._exempt = (environ.get("no_proxy") or environ.get("NO_PROXY", "")).lower().replace(",", " ").split()

    def towards(self, to: Destination, *, is_plain_http: bool) -> CompanyProxy | None:
        if to.is_loopback or any(_exempts(entry, to) for entry in self._exempt):
            return None
        return self._plain if is_plain_http else self._tunnels


def _named(environ: Mapping[str, str], variable: str) -> CompanyProxy | None:
    variable = variable if environ.get(variable) else variable.upper()
    if not (text := environ.get(variable, "").strip()):
        return None
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        user_info, _, authority = url.netloc.rpartition("@")
        at = parse_destination(authority, SCHEME_PORTS[url.scheme])
    except (KeyError, ValueError):
        raise InputError(
            f"{variable} is not the URL of an HTTP proxy; write it as http://user:password@proxy.example.org:3128,"
            " with special characters percent-encoded"
        ) from None
    credentials = b64encode(unquote_to_bytes(user_info if ":" in user_info else f"{user_info}:"))
    headers = ((b"Proxy-Authorization", b"Basic " + credentials),) if user_info else ()
    return CompanyProxy(at, url.scheme == "https", headers)


def _exempts(entry: str, to: Destination) -> bool:
    if to.address is not None:
        with suppress(ValueError):
            return to.address in ip_network(entry, strict=False)
    suffix = "." + entry.lstrip("*.")
    return entry == "*" or f".{to.host}".endswith(suffix) or f".{to}".endswith(suffix)
