"""Where a store's token may be sent, and how a process that was not given it tells it from other strings."""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from ipaddress import ip_address
from os import fsencode
from pathlib import Path

from daemon_runtime.home import write_atomically
from daemon_runtime.store.location import StoreLocation


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(text: str) -> str:
    return sha256(fsencode(text)).hexdigest()


def _path(location: StoreLocation) -> Path:
    return location.home.path / f"token-{_digest(location.url)[:12]}.sha256"


def _remembered(location: StoreLocation) -> str:
    with suppress(OSError):
        return _path(location).read_text(errors="replace")
    return ""


def remember_token(location: StoreLocation, token: str) -> None:
    """Keeps only a digest."""
    if _remembered(location) != _digest(token):
        location.home.folder()
        write_atomically(_path(location), _digest(token).encode())


def remembered_token(location: StoreLocation, texts: Iterable[str]) -> str | None:
    """The store's token, if it is one of `texts` or ends one, as in `Bearer TOKEN` and `--token=TOKEN`."""
    digest = _remembered(location)
    words = (text.strip().rpartition(" ")[2] for text in texts)
    candidates = (candidate for word in words for candidate in (word, word.partition("=")[2]))
    return next((candidate for candidate in candidates if _digest(candidate) == digest), None)
