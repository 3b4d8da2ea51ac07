"""Where the server is reached. Imports no web framework, so that commands can use it."""

from urllib.parse import urlsplit

from daemon_runtime.base.errors import InputError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8787
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
PUBLIC_URL = "GRANTGATE_PUBLIC_URL"

_DEFAULT_PORTS = {"http": 80, "https": 443}


def url_of(host: str, port: int, scheme: str = "http") -> str:
    name = f"[{host}]" if ":" in host else host
    return f"{scheme}://{name}" if port == _DEFAULT_PORTS[scheme] else f"{scheme}://{name}:{port}"


def origin_of(url: str) -> str:
    """As a browser writes it in `Origin`."""
    try:
        parts = urlsplit(url.strip())
        bare = parts.path in ("", "/") and not (parts.query or parts.fragment or "@" in parts.netloc)
        if parts.scheme in _DEFAULT_PORTS and parts.hostname and bare:
            host = parts.hostname.encode("idna").decode()
            return url_of(host, parts.port or _DEFAULT_PORTS[parts.scheme], parts.scheme)
    except ValueError:
        pass
    raise InputError("the server's URL must be a scheme and a host, with no path; write it as https://gate.example.org")
