"""A server's current access token, in a private file that all of a home's proxies read before each request."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

import msgspec
from msgspec import Struct

from daemon_runtime.base.durable_files import open_private
from daemon_runtime.home import Home, write_atomically
from daemon_runtime.mcp.remote.access import Access

FOLDER = "oauth"


class AccessToken(Struct, frozen=True):
    value: str
    renew_at: float | None = None

    def __repr__(self) -> str:
        return "AccessToken()"

    def serves(self, rejected: str | None) -> bool:
        return self.value != rejected and (self.renew_at is None or time.time() < self.renew_at)


class SharedToken:
    """A sign-in holds for one name, URL and client, so a second entry for the same URL can use another account."""

    def __init__(self, home: Home, url: str, access: Access) -> None:
        client = access.oauth
        holder = [access.name, url.strip(), client.client_id, client.issuer, client.scopes, client.resource]
        if client.is_headless:
            # An entry with the wrong secret must not live on the token of one that has the right one.
            holder += [client.token_url, client.client_secret, client.private_key_file]
        self.id = sha256(msgspec.json.encode(holder)).hexdigest()[:32]
        self.home, self._path = home, home.path / FOLDER / f"{self.id}.json"

    def read(self) -> AccessToken | None:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=AccessToken)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError):
            return AccessToken("", 0)  # Renewing writes it again.

    def write(self, token: AccessToken | None) -> None:
        if token is None:
            self._path.unlink(missing_ok=True)
        else:
            write_atomically(self._path, msgspec.json.encode(token))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held by whoever writes, so that an older token never replaces a newer one."""
        descriptor = open_private(self.home.folder(FOLDER) / f"{self.id}.lock", os.O_RDWR)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
