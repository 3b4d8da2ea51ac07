"""Keeps an agent from editing its own policy, or the record, through a server that can reach our store.

`guard_for` says which servers those are. Which of their calls pass is in store_calls.py.
"""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from daemon_runtime.base import environment
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.token import is_loopback, remembered_token

if TYPE_CHECKING:
    from daemon_runtime.gate.gate import Guard

_URL = re.compile(r"\b(?:https?|postgres(?:ql)?)://[^\s\"']+", re.IGNORECASE)
_PORTS = {"http": 80, "https": 443, "postgres": 5432, "postgresql": 5432}
# The ways in which Neotoma's own server is started.
_RUNS_NEOTOMA = re.compile(r"\bneotoma(@\S+)? mcp\b|\bneotoma@\w|\bneotoma/dist/|\brun_neotoma_mcp")
# A shorter secret may occur in an unrelated string by chance, so it counts only as a whole word.
_LONG_SECRET = 12


def guard_for(location: StoreLocation, *, url: str | None, given: Iterable[str]) -> "Guard | None":
    """For `Gate(guard=...)`, or None if the server has no way to the store.

    `url` is a remote server's address. `given` is every string that the server is handed: its command and arguments,
    and the values of its variables and headers.
    """
    if not location.is_remote:
        return None
    texts = [*filter(None, [url]), *given]
    if location.is_neotoma and not location.has_credentials and (token := remembered_token(location, texts)):
        # The guard then asks the store with the token that the server holds anyway.
        environ = {**location.environ, environment.NEOTOMA_TOKEN: token}
        location = replace(location, secret_url=location.url, environ=environ)
    origin, secrets = _origin(location.url), _secrets(location)
    reaches = any(
        any(secret in (text if len(secret) >= _LONG_SECRET else text.split()) for secret in secrets)
        or any(_origin(found) == origin for found in _URL.findall(text))
        for text in texts
    )
    # Neotoma's own server can find the token in its config file, or open the database itself.
    command = " ".join(texts).lower() if location.is_neotoma else ""
    if not (reaches or "neotoma" in command):
        return None
    from daemon_runtime.gate.store_calls import StoreGuard

    # The name alone may be a folder's or a repository's, so then only tools that are named as Neotoma's are suspect.
    return StoreGuard(location, only_neotoma_tools=not (reaches or _RUNS_NEOTOMA.search(command))).objection


def _secrets(location: StoreLocation) -> list[str]:
    credentials = environment.store_credentials(location.environ).values()
    password = urlsplit(location.secret_url or "").password or ""
    secrets = (value.strip() for value in (*credentials, unquote(password)))
    return [secret for secret in secrets if secret.rstrip("/") not in ("", location.url)]


def _origin(url: str) -> tuple[str, int | None] | None:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "localhost").rstrip(".")
        return "localhost" if is_loopback(host) else host, parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return None
