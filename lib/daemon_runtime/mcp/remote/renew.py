"""The program that renews a shared token. It prints why, and exits 1, if it cannot.

It is a process of its own for two reasons. A proxy stays without the SDK. And a refresh token may work only once, so
the new one must be stored even if the client kills the proxy meanwhile.
"""

import asyncio
import os
import sys

import msgspec
from msgspec import Struct

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.home import Home
from daemon_runtime.mcp.remote.access import Access
from daemon_runtime.mcp.remote.shared_token import SharedToken


class Renewal(Struct):
    url: str
    access: Access
    rejected: str | None


def main() -> int:
    renewal = msgspec.json.decode(sys.stdin.buffer.read(), type=Renewal)
    shared = SharedToken(Home.from_environment(), renewal.url, renewal.access)
    try:
        with shared.locked():
            # Of many proxies that ask at once, only the first pays for the SDK.
            if not ((token := shared.read()) and token.serves(renewal.rejected)):
                from daemon_runtime.mcp.remote.sign_in import SignIn

                asyncio.run(SignIn(renewal.url, renewal.access, os.environ).renew(renewal.rejected))
    except GrantgateError as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
