"""Runs `grantgate serve` for a `Host`, on a free port of loopback.

with serving(host, "--mcp-config", path) as server:
    server.client(admin=True).get("/metrics")
"""

import contextlib
import re

import httpx

from daemon_runtime.admin.operators import Operators
from tests.support.host import OPERATOR
from tests.support.peers import GRANTGATE
from tests.support.wire import PATIENCE


class Server:
    def __init__(self, host, arguments, env):
        self._host = host
        self._clients = contextlib.ExitStack()
        link = [] if "--no-link" in arguments else ["--link"]
        self._wire = host.wire([GRANTGATE, "serve", "--port", "0", *link, *map(str, arguments)], **env)
        self.process = self._wire.process
        self.url = self._printed_url()
        self.link = self._printed_url() if link else None

    def _printed_url(self):
        return re.search(r"https?://\S+", self._wire.read_line().decode())[0]

    @property
    def stderr(self):
        return self._wire.stderr

    def token(self, name=OPERATOR, admin=False):
        """Adds an operator. `admin` is True, or a glob of agents."""
        with contextlib.closing(Operators(self._host.home)) as operators:
            return operators.add(name, ["*" if admin is True else admin] if admin else [], replace=True)

    def client(self, name=OPERATOR, admin=False):
        """An HTTP client for a new operator of that name, or with no token if the name is None."""
        headers = {"Authorization": f"Bearer {self.token(name, admin)}"} if name else {}
        client = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False, verify=False)
        return self._clients.enter_context(client)

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        status = self.process.wait(PATIENCE)
        self._clients.close()
        return status


@contextlib.contextmanager
def serving(host, *arguments, **env):
    server = Server(host, arguments, env)
    try:
        yield server
    finally:
        server.stop()
    assert "Traceback" not in server.stderr, server.stderr
