"""The servers of the gateway's config, and all that each is given."""

import os
import shutil

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.gate.gate import Guard
from daemon_runtime.gate.guard_store import guard_for
from daemon_runtime.mcp import config
from daemon_runtime.mcp.config import HttpServer
from daemon_runtime.mcp.environment import server_environment
from daemon_runtime.store.location import StoreLocation
from mcp_tool_grant_proxy.relay import Upstream
from mcp_tool_grant_proxy.remote import RemoteServer
from mcp_tool_grant_proxy.remote.endpoint import Endpoint
from mcp_tool_grant_proxy.server_process import ServerProcess


class ConfiguredServer:
    """Raises InputError for an entry that could never start."""

    def __init__(self, entry: config.Server, location: StoreLocation) -> None:
        self.name, self._location = entry.name, location
        self._entry = expanded = entry.expanded(location.environ)
        self.tools = entry.tools
        if unset := sorted(expanded.variables() & entry.variables() - location.environ.keys()):
            raise InputError(f"{unset[0]} is not set; set it for `grantgate serve`, or write ${{{unset[0]}:-DEFAULT}}")
        if "sandbox" in entry.client_options:
            raise InputError("the gateway confines no server; remove `sandbox`, and start the server in a container")
        if isinstance(expanded, HttpServer):
            Endpoint(expanded.url, expanded.headers, location.environ, expanded.access)
        elif not shutil.which(
            os.path.join(expanded.cwd or "", command) if "/" in (command := expanded.command) else command
        ):
            raise InputError(f"the command {entry.strings()[0]!r} is not found; install it, or give its full path")

    def guard(self) -> Guard | None:
        url = self._entry.url if isinstance(self._entry, HttpServer) else None
        return guard_for(self._location, url=url, given=[self.name, *self._entry.strings()])

    def start(self) -> Upstream:
        entry, environ = self._entry, self._location.environ
        if isinstance(entry, HttpServer):
            return RemoteServer(entry.url, entry.headers, entry.access, environ)
        # A server that checks grants itself would take these for its caller's.
        own = {name: value for name, value in entry.env.items() if name not in environment.IDENTITY}
        # The rest of our environment holds other servers' secrets, and many servers will show theirs to a caller.
        given = server_environment(own, environ, (), minimal=True)
        given = {name: value for name, value in given.items() if name not in entry.unset}
        return ServerProcess([entry.command, *entry.args], given | {environment.PROXIED_SERVER: self.name}, entry.cwd)


def read_servers(path: str, location: StoreLocation) -> dict[str, ConfiguredServer]:
    servers = {}
    for name, entry in config.read_config(path).items():
        try:
            servers[name] = ConfiguredServer(entry, location)
        except InputError as error:
            raise InputError(f"{path}: server `{name}`: {error}") from None
    return servers
