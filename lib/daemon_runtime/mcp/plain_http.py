"""Keeps a remote server's credentials off the network in plain text."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.store.token import is_loopback

# Hosted servers put a key in the path. No ordinary part of a path is this long.
_SHORTEST_KEY = 16


def check_transport(url: str, headers: Mapping[str, str], environ: Mapping[str, str]) -> None:
    """Raises InputError. Any header or query counts as a credential, since each server names its own."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        raise InputError("the server's address is not an HTTP URL; write it as https://HOST/PATH") from None
    if parts.scheme != "http" or is_loopback(parts.hostname or ""):
        return
    has_key = any(len(part) >= _SHORTEST_KEY for part in parts.path.split("/"))
    is_allowed = environment.is_on(environ, environment.ALLOW_HTTP)
    if (headers or "@" in parts.netloc or parts.query or has_key) and not is_allowed:
        raise InputError(
            f"credentials would go to {parts.hostname} in plain text;"
            f" use https, or set {environment.ALLOW_HTTP}=1 on a private network"
        )
